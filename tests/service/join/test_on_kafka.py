"""The joiner on a real broker."""

import json
import random
import time
from collections import Counter

import pytest

from streamnb import SettingsError
from tests.harness.events import events, labelled_events
from tests.harness.witness import headers

HOUR = 3_600_000
MAPPING = """
window = "1h"
[mapping]
id = "payment.ref"
features = { amount = "payment.amount", price = "items[0].price" }
"""


def send_shuffled(kafka, topic, timed, partitions, shuffler):
    """Unkeyed, to any partition, and up to half of the grace out of time order."""
    producer = kafka.producer()
    for at, value in sorted(timed, key=lambda each: each[0] + shuffler.uniform(0, 30_000)):
        partition = shuffler.randrange(partitions)
        producer.produce(topic, json.dumps(value), partition=partition, timestamp=at)
        if len(producer) > 50_000:
            producer.flush(60)
    assert producer.flush(60) == 0


@pytest.mark.long
def test_a_backlog_is_learned_exactly_once_through_kills_and_empty_disks(
    kafka, name, launch, serve, command, tmp_path
):
    shuffler, start = random.Random(0), int(time.time() * 1000) - 30 * HOUR
    payments, labels, truth = [], [], {}
    for n, example in enumerate(labelled_events(100_000, features=2)):
        at, (amount, price) = start + 360 * n, example["features"].values()
        payments.append(
            (at, {"payment": {"ref": n, "amount": amount}, "items": [{"price": price}]})
        )
        if n % 10:
            truth[str(n)] = {"amount": amount, "price": price}, example["label"]
            at += shuffler.randrange(-HOUR // 4, HOUR // 2)
            labels.append((at, {"id": n, "label": example["label"]}))
        if n % 10 == 1:
            labels.append((at + 100_000, {"id": n, "label": example["label"]}))
        if n % 100 == 2:
            labels.append((at + 100_000, {"id": n, "label": "another"}))
        if n % 100 == 3:
            labels.append((at, {"id": f"unknown {n}", "label": "low"}))
    payments.append((start + 20 * HOUR, {"payment": {"ref": "closes every window", "amount": 1}}))
    for topic, timed, partitions in (("events", payments, 4), ("labels", labels, 3)):
        kafka.create(f"{name}.{topic}", partitions)
        send_shuffled(kafka, f"{name}.{topic}", timed, partitions, shuffler)
    (tmp_path / "streamnb.toml").write_text(MAPPING)
    learner = serve(role="learner")

    def joined():
        return (json.loads(command("status", "--json"))["join"] or {}).get("outcomes", {})

    def launch_on(disk):
        return launch("join", "-c", tmp_path / "streamnb.toml", "--state-dir", tmp_path / disk,
                      "-X", "session_timeout_ms=3000")  # fmt: skip

    for disk, goal in (("first", 5_000), ("second", 30_000)):
        joiner = launch_on(disk)
        learner.until(lambda goal=goal: joined().get("joined", 0) > goal, "some joins")
        joiner.kill()
        assert joined()["joined"] < len(truth), "it must be killed part of the way through"
    launch_on("third")
    outcomes = {
        "joined": 90_000,
        "repeated_label": 10_000,
        "dead_lettered:conflicting_label": 1000,
        "dead_lettered:unmatched_label": 1000,
    }
    assert sum(outcomes.values()) == len(labels)
    learner.until(lambda: joined().get("expired", 0) >= 10_000, "every window to close")
    assert joined() == outcomes | {"expired": 10_000}

    written = kafka.read_json(f"{name}.labelled")
    assert len(written) == len(truth)
    assert {each["id"]: (each["features"], each["label"]) for each in written} == truth
    learned = learner.until_learned(len(truth)).manifest.class_counts
    assert learned == Counter(label for _, label in truth.values())
    reasons = Counter(headers(each)["streamnb.reason"] for each in kafka.read(f"{name}.dead"))
    assert reasons == {"conflicting_label": 1000, "unmatched_label": 1000}


def test_a_standby_takes_over_the_pending_events(kafka, name, serve):
    leader = serve("join")
    kafka.send(f"{name}.events", events(50))
    leader.until(lambda: leader.metric("join_pending", kind="event") == 50, "pending events")
    standby = serve("join")
    standby.until(lambda: standby.metric("ready"), "the standby")
    assert (leader.metric("active"), standby.metric("active")) == (1, 0)

    leader.stop()
    kafka.send(f"{name}.labels", [{"id": each["id"], "label": "a"} for each in events(50)])
    standby.until_counted(50, outcome="joined")
    assert len(kafka.read(f"{name}.labelled", 50)) == 50


def test_a_window_longer_than_retention_is_refused(kafka, name, serve):
    kafka.create(f"{name}.events", retention_ms=24 * HOUR)
    with pytest.raises(SettingsError, match=r"window 2d .* retention.ms .* has 86400000"):
        serve("join", window="2d")


def test_topics_that_may_lose_events_or_labels_are_warned_of(kafka, name, serve, caplog):
    kafka.create(f"{name}.events", cleanup_policy="compact")
    serve("join", default_label="fine")
    assert "needs a key of its own" in caplog.text
    assert "whose labels are gone get the default label" in caplog.text

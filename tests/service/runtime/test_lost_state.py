"""Missing state is never empty state, on a real broker."""

import json
from contextlib import closing
from functools import cache

import pytest
from msgspec.structs import replace

from streamnb import History, LiveModel, ServiceError
from streamnb.model.engine import Engine
from streamnb.service.versions import snapshots
from streamnb.transport import kafka_internals
from streamnb.transport.records import Partition
from tests.harness.events import events, labelled_events
from tests.harness.processes import eventually
from tests.harness.threads import trained
from tests.history.samples import payments
from tests.service.enrich.samples import TABLE, native


def forget_offsets(kafka, group):
    """As Kafka does a week after a group's last member has left."""
    kafka.admin.delete_consumer_groups([group])[group].result()


def assert_stops(service, topic):
    failure = service.failure()
    assert isinstance(failure, ServiceError)
    assert f"gone from topic '{topic}'" in str(failure)
    assert "--on-lost-state restart" in str(failure)


@pytest.mark.parametrize("sign", ["its offsets", "the posteriors"])
def test_a_learner_whose_model_is_gone_stops_and_scorers_keep_theirs(
    kafka, name, serve, command, sign
):
    scorer = serve(role="scorer", partitions=1)
    with serve(role="learner") as learner:
        kafka.send(f"{name}.labelled", labelled_events(1000))
        learner.until_learned(1000)
        for action in ("pause", "resume", "pause"):
            command("learning", action)
        version = learner.snapshot().manifest.version
    scorer.until(lambda: scorer.metric("model_version") == version, "the last version")
    kafka.send(f"{name}.events", events(1))
    scorer.until_counted(1)
    kafka.send(f"{name}.labelled", labelled_events(150, seed=1))
    kafka.truncate(f"{name}.labelled", 0, 1000)
    kafka.delete(f"{name}.model")
    if sign == "the posteriors":
        forget_offsets(kafka, f"{name}.learner")

    assert_stops(serve(role="learner"), f"{name}.model")
    kafka.send(f"{name}.events", events(1))
    assert [each["model"] for each in kafka.read_json(f"{name}.posteriors", 2)] == [version] * 2
    assert not kafka.read(f"{name}.model")

    with serve(role="learner", on_lost_state="restart") as learner:
        first = learner.until_learned(150).versions()[0]
    assert (first.version, first.note) == (version + 1, "restarted")
    scorer.until(lambda: scorer.metric("model_version") > version, "the new model")
    learner = serve(role="learner")  # Once is enough.
    learner.until(lambda: learner.metric("tasks", state="running"), "the learner")


@pytest.mark.parametrize("sign", ["its offsets", "its copies"])
def test_an_enricher_whose_history_is_gone_stops_and_servers_keep_theirs(
    kafka, bootstrap, name, serve, tmp_path, sign
):
    past, settings = payments(300), {"history": TABLE, "partitions": 1}
    lessons = History(**TABLE).extend_many(past)
    labelled = [{"features": it, "label": (it["recent"] or 0) > 1} for it in lessons]
    trained(labelled).save(tmp_path / "model.snb")
    serve(role="learner", model=str(tmp_path / "model.snb")).until_learned(300)
    with serve(role="enricher", **settings) as enricher:
        kafka.send(f"{name}.events", native(past))
        enricher.until_counted(300)
    with LiveModel(bootstrap, name, history=TABLE) as live:
        probe = {"features": past[-1] | {"time": past[-1]["time"] + 1}}
        before = live.score(probe)
        kafka.truncate(f"{name}.events", 0, 300)
        kafka.delete(f"{name}.history")
        if sign == "its copies":
            forget_offsets(kafka, f"{name}.enricher")
        assert_stops(serve(role="enricher", **settings), f"{name}.history")
        assert live.score(probe) == before

    enricher = serve(role="enricher", on_lost_state="restart", **settings)
    kafka.send(f"{name}.events", native(past[-1:], 300))
    assert kafka.read_json(f"{name}.enriched", 301)[-1]["features"]["gap"] is None


@pytest.mark.parametrize(("role", "purpose"), [("enricher", "history"), ("joiner", "join")])
def test_a_write_that_is_retried_into_a_new_state_topic_does_not_pass_for_the_state(
    kafka, name, serve, monkeypatch, role, purpose
):
    topic, send_batch, late = f"{name}.{purpose}", kafka_internals.send_batch, []

    def send_once_made_again(producer, partition, batch):
        @cache
        def confirm(seconds):
            if not late:
                late.append(batch)
                kafka.delete(topic)
                kafka.create(topic, 1, cleanup_policy="compact")
            return send_batch(producer, partition, batch)(seconds)

        return confirm if partition.topic == topic else send_batch(producer, partition, batch)

    service = serve(role=role, partitions=1, history=TABLE if role == "enricher" else None)
    kafka.send(f"{name}.events", native(payments(50)))
    kafka.read(topic, 1)
    monkeypatch.setattr(kafka_internals, "send_batch", send_once_made_again)
    kafka.send(f"{name}.events", native(payments(1), 50))
    assert_stops(service, topic)


def test_a_joiner_that_begins_again_gives_no_default_to_what_it_had_joined(kafka, name, serve):
    settings = {"default_label": "fine", "label_order": "arrival", "window": "1h"}
    with serve("join", **settings) as joiner:
        kafka.send(f"{name}.events", events(2))
        kafka.send(f"{name}.labels", [{"id": "e0", "label": "fraud"}])
        joiner.until_counted(1, outcome="joined")
    kafka.delete(f"{name}.join")
    assert_stops(serve("join", **settings), f"{name}.join")
    with serve("join", on_lost_state="restart", **settings) as joiner:
        kafka.send(f"{name}.events", events(1, prefix="new"))
        joiner.until(lambda: joiner.metric("join_pending", kind="event") == 1, "the new event")
    joiner = serve("join", **settings)  # On an empty disk, it reads pending events back.
    joiner.until(lambda: joiner.metric("tasks", state="running"), "the joiner")
    joiner.until(lambda: joiner.series("join_pending", kind="event") == [1], "one pending event")


def test_from_the_latest_event_nothing_is_skipped_when_the_offsets_expire(kafka, name, serve):
    kafka.create(f"{name}.events", 2)
    kafka.send(f"{name}.events", events(30, prefix="before"), partition=1)
    serve(role="learner")
    kafka.send(f"{name}.labelled", labelled_events(200))
    settings = {"role": "scorer", "start_from": "latest", "partitions": 2}
    with serve(**settings) as scorer:
        kafka.send(f"{name}.events", events(10), partition=0)
        scorer.until_counted(10)
    forget_offsets(kafka, f"{name}.scorer")
    for partition in (0, 1):  # One of them has no posterior so far.
        kafka.send(f"{name}.events", events(50, prefix=f"outage{partition}-"), partition=partition)
    with serve(**settings) as scorer:
        scorer.until_counted(100)
    ids = [each["id"] for each in kafka.read_json(f"{name}.posteriors")]
    assert len(ids) == len(set(ids)) == 110

    forget_offsets(kafka, f"{name}.scorer")
    kafka.send(f"{name}.events", events(5, prefix="given up"), partition=0)
    scorer = serve(on_lost_state="restart", **settings)
    kafka.send(f"{name}.events", events(1, prefix="after"), partition=0)
    assert len(ids := kafka.read_json(f"{name}.posteriors", 111)) == 111
    assert "after0" in [each["id"] for each in ids]


@pytest.mark.parametrize("damage", ["model", "manifest", "chunk"])
def test_a_version_that_cannot_be_read_is_passed_over(kafka, name, serve, command, caplog, damage):
    lessons = labelled_events(400)
    with serve(partitions=1) as service:
        kafka.send(f"{name}.labelled", lessons[:200])
        good = service.until_served(200).manifest.version
        kafka.send(f"{name}.labelled", lessons[200:300])
        newest = service.until_served(300)
    last, running = newest.manifest.version, serve(role="scorer")
    running.until(lambda: running.metric("model_version") == last, "the scorer")
    bad = replace(newest.manifest, version=last + 1, chunks=1)
    records = snapshots.encode(bad, [newest.model[: -(damage == "model") or None]], [])
    records = records.without([0] if damage == "chunk" else [])
    if damage == "manifest":
        records = records._replace(contents=records.contents ^ 1)
    with closing(running.connect()) as cluster, closing(cluster.writer(None)) as writer:
        writer.send(Partition(f"{name}.model", 0), records)
        writer.commit({}, None)

    running.until(lambda: f"version {last + 1} cannot be read" in caplog.text, "the error")
    fresh = serve(role="both")
    kafka.send(f"{name}.events", events(5))
    assert {each["model"] for each in kafka.read_json(f"{name}.posteriors", 5)} == {last}
    assert json.loads(command("status", "--json"))["model"]["events"] == 300
    command("model", "rollback", good)
    kafka.send(f"{name}.labelled", lessons[300:])
    expected = trained(lessons[:200] + lessons[300:]).to_bytes()
    eventually(lambda: fresh.snapshot().model == expected, "the rollback, and later labels")
    running.until(lambda: running.metric("model_version") > last + 1, "a later version")


def test_a_learner_publishes_nothing_that_cannot_be_read_back(kafka, name, serve, monkeypatch):
    learner = serve(role="learner")
    kafka.send(f"{name}.labelled", labelled_events(10))
    good = learner.until_learned(10)
    monkeypatch.setattr(Engine, "to_bytes", lambda _: good.model[:-1])
    kafka.send(f"{name}.labelled", labelled_events(10))
    assert "cannot be read back" in str(learner.failure())
    monkeypatch.undo()
    keys = {each.key().partition(b"/")[0] for each in kafka.read(f"{name}.model")}
    assert max(map(int, keys)) == good.manifest.version

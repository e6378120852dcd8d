"""`dead replay` where the letters have been through a joiner or a history."""

import math
from pathlib import Path

import pytest

from tests.harness.chargebacks import (
    PLAIN,
    START,
    done,
    manifest,
    service,
    set_job,
)

pytestmark = pytest.mark.usefixtures("in_folder")


@pytest.mark.parametrize(
    ("x", "label", "order"), [("oops", "fraud", "arrival"), (1, "frod", "provisional")]
)
def test_a_replayed_label_counts_once_in_the_rates(x, label, order):
    history = {"features": {"rate": {"statistic": "rate", "of": "fraud", "by": "card"}}}
    options = PLAIN | {"classes": ("0", "1", "fine", "fraud")}
    with service(history=history, label_order=order, model_options=options) as driver:
        driver.send("labelled", [{"features": {"x": n}, "label": n % 2} for n in range(100)])
        driver.send("events", [{"id": "a", "features": {"x": x, "card": "z"}}], at=START)
        driver.send("labels", [{"id": "a", "label": label}], at=START + 1)
        driver.settle()
        letters = done(driver, "dead", "list", "--json")
        Path("letters.json").write_text(letters.replace("oops", "1").replace("frod", "fraud"))
        done(driver, "dead", "replay", "--mended", "letters.json")
        driver.send("events", [{"features": {"x": 1, "card": "z"}}], at=START + 1000)
        driver.settle()
        assert manifest(driver).class_counts["fraud"] == 1
        found = driver.read_json("enriched")[-1]["features"]["rate"]
    assert found == pytest.approx(math.log(1 + 1 / 1.5))  # One label, against it and a half.


def test_a_pair_that_was_held_under_a_bad_mapping_is_learned_after_a_second_replay():
    rules = {"label_order": "event", "window": "10s", "grace": "0s"}
    with service(mapping={"features": {"x": "old"}}, **rules) as driver:
        driver.send("labelled", [{"old": n, "label": n % 2} for n in range(100)], at=START)
        driver.send("events", [{"id": "a", "new": 1}], at=START)
        driver.send("labels", [{"id": "a", "label": "fraud"}], at=START + 1)
        driver.settle()
        set_job(driver, '[mapping.features]\nx = ["new", "old"]')
        done(driver, "dead", "replay")
        driver.send("events", [{"id": "b", "new": 2}], at=START + 20_000)
        driver.settle()
        done(driver, "dead", "replay")
        assert manifest(driver).class_counts["fraud"] == 1
        assert [it["id"] for it in driver.read_json("posteriors")] == ["a", "b"]


def test_an_event_that_the_joiner_refused_for_its_key_is_joined_when_replayed():
    with service(partition_by="card", window="10s") as driver:
        rows = [{"id": n, "features": {"card": "b"}, "row": {"card": "ab"[n]}} for n in (0, 1)]
        driver.send("events", rows[:1], keys=[b"a"], at=START)
        driver.send("events", rows[1:], keys=[b"b"], at=START + 100_000)
        driver.settle(["joiner", "learner"])
        Path("job.toml").write_text('[mapping]\nfeatures = "row"')
        assert driver.command("model", "set", "--job", "job.toml").code == 0
        assert driver.command("dead", "replay").code == 0
        driver.settle(["joiner"])
        assert [it["id"] for it in driver.read_json("labelled")] == ["1", "0"]


def test_a_replayed_copy_brings_the_history_no_field():
    table = {"time": "time", "keys": ["card"], "rates_of": ["fraud"]}
    events = [{"id": n, "time": START + n, "card": f"c{n % 7}", "x": n % 9} for n in range(201)]
    with service(history=table, mapping={"features": "."}) as driver:
        driver.send("events", events[:200])
        driver.send("labels", [{"id": n, "label": "fraud"} for n in range(0, 200, 9)])
        driver.settle()
        driver.send("events", [events[0] | {"id": "bad", "x": [1]}])
        driver.settle()
        Path("l.json").write_text(done(driver, "dead", "list", "--json").replace("[1]", "1"))
        done(driver, "dead", "replay", "--mended", "l.json")
        assert "bad_time" not in driver.command("check").out
        driver.send("events", events[200:])
        driver.settle()
        copies = driver.read_json("enriched")
    assert [it["id"] for it in copies[-3:]] == ["bad", "bad", 200]
    assert copies[-1]["features"].keys() == copies[0]["features"].keys()


def test_a_label_from_before_its_topic_grew_follows_its_event_to_another_partition():
    history = {"features": {"spent": {"statistic": "sum", "of": "x", "by": "card"}}}
    rules = {"window": "10s", "grace": "0s"}
    with service(partition_by="card", partitions=2, history=history, **rules) as driver:
        driver.send("labelled", [{"features": {"x": n}, "label": n % 2} for n in range(100)])
        event = {"id": "a", "features": {"x": "oops", "card": "c"}}
        driver.send("events", [event], 1, START, [b"c"])
        driver.send("labels", [{"id": "a", "label": "fraud"}], 0, START + 1, [b"c"])
        driver.send("events", [{"features": {"x": 1, "card": "d"}}], 0, START + 20_000, [b"d"])
        driver.settle()
        letters = done(driver, "dead", "list", "--json")
        Path("letters.json").write_text(letters.replace("oops", "1"))
        done(driver, "dead", "replay", "--mended", "letters.json")
        assert manifest(driver).class_counts["fraud"] == 1

"""What any release stored in Kafka opens whole."""

import json

import pytest

from streamnb import ModelFileError
from streamnb.service.admin import replay
from streamnb.service.join.rows import JoinCheckpoint
from streamnb.service.runtime.changelog import seal
from streamnb.service.versions import snapshots
from tests.harness.driver import Driver
from tests.harness.events import events
from tests.harness.recordings import JOINER, restore


@pytest.mark.parametrize("version", range(1, snapshots.CONTAINER.version + 1))
def test_a_stored_model_topic_serves_learns_and_rolls_back(version):
    with restore(Driver(), f"model-topic-v{version}.msgpack") as driver:
        driver.send("events", events(10))  # The same as those that were scored then.
        driver.settle(["scorer"])
        answers = [each["posteriors"] for each in driver.read_json("posteriors")]
        assert answers[10:] == [pytest.approx(each, abs=1e-9) for each in answers[:10]]
        assert (driver.status().model.paused, driver.status().model.events) == (True, 120)

        driver.send("control", [{"id": "2", "action": "resume"}])
        driver.settle()
        assert driver.status().model.events == 125
        listed = json.loads(driver.command("model", "list", "--json").out)
        first = next(each["version"] for each in listed if each["events"] == 100)
        driver.send("control", [{"id": "3", "action": "rollback", "version": first}])
        driver.settle()
        assert driver.status().model.events == 100


@pytest.mark.parametrize("version", range(1, JoinCheckpoint.CONTAINER.version + 1))
def test_a_stored_join_state_goes_on_joining(version):
    with restore(Driver(**JOINER), f"join-state-v{version}.msgpack") as driver:
        driver.send("events", [{"id": "label", "features": {"x": 2}}], at=5002)
        labels = [{"id": id_, "label": "a"} for id_ in ("event", "joined", "expired")]
        driver.send("labels", labels, at=5003)
        driver.settle()
        join = driver.status().join
        driver.send("events", [{"id": "later", "features": {"x": 3}}], at=9000)
        driver.settle()
    joined = {"id": "joined", "features": {"x": 1}, "label": "a", "weight": 2}
    others = [
        {"id": "label", "features": {"x": 2}, "label": "a", "weight": 2},
        {"id": "event", "features": {"x": 1}, "label": "a"},
    ]
    # From format 2 on, the recorded pair is held until its window closes.
    assert driver.read_json("labelled") == (
        [joined, *others] if version == 1 else [*others, joined]
    )
    assert join.outcomes == {"expired": 1, "joined": 3, "repeated_label": 1}
    assert (join.pending_events, join.pending_labels) == (0, 1)


@pytest.mark.parametrize("version", range(1, replay.CONTAINER.version + 1))
def test_stored_receipts_still_settle_their_letters(version):
    driver = restore(Driver(), f"receipts-v{version}.msgpack")
    (waiting,) = json.loads(driver.command("dead", "list", "--json").out)
    assert (waiting["reason"], driver.status().dead_letters) == ("missing_label", 1)


def test_a_stored_join_state_knows_whose_turn_has_come():
    joiner = Driver(**JOINER, default_label="fine")
    with restore(joiner, "provisional-join-state-v3.msgpack") as driver:
        before = len(driver.read("labelled"))
        driver.send("labels", [{"id": it, "label": "a"} for it in ("sent", "waiting")], at=1191)
        driver.send("events", [{"id": "later", "features": {"x": 3}}], at=1300)
        driver.settle()
    new = [(it["id"], it["label"], it.get("replaces")) for it in driver.read_json("labelled")]
    assert new[before:] == [("sent", "a", "fine"), ("waiting", "a", None), ("held", "fine", None)]


def test_join_state_of_a_newer_format_is_refused_by_name():
    with Driver(**JOINER) as driver:
        newer = JoinCheckpoint.CONTAINER.version + 1
        driver.send(
            "join",
            [seal(JoinCheckpoint.CONTAINER._replace(version=newer), {})],
            keys=[b"checkpoint"],
        )
        with pytest.raises(ModelFileError, match=f"join state .* has format version {newer}"):
            driver.settle()

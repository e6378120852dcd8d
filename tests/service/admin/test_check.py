"""What `check` says of the latest records, though its samples share no id and have no past."""

import json
import uuid

import pytest

from tests.harness.chargebacks import service, teach
from tests.harness.driver import Driver


def hexadecimal(number):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, str(number)))


@pytest.mark.parametrize(
    ("of_event", "of_label", "fits"),
    [
        (int, str, True),
        (str, float, True),
        (hexadecimal, hexadecimal, True),
        (lambda n: f"web-{n}" if n % 10 else f"POS_{n}", "POS_{}".format, True),
        (lambda _: None, "streamnb.events:0:{}".format, True),
        (int, "{}.0".format, False),
        (hexadecimal, lambda n: hexadecimal(n).upper(), False),
        (hexadecimal, lambda n: hexadecimal(n).replace("-", ""), False),
        ("p-{}".format, int, False),
        (lambda _: None, "p-{}".format, False),
    ],
)
def test_labels_whose_ids_can_meet_no_event_fail(of_event, of_label, fits):
    with Driver(role="all", partitions=1, default_label="fine") as driver:
        driver.send("events", [{"id": of_event(n), "features": {"x": n}} for n in range(50, 100)])
        driver.send("labels", [{"id": of_label(n), "label": "fraud"} for n in range(3)])
        code, _, err = driver.command("check")
    assert (code, "meet no event" in err) == (0 if fits else 1, not fits)


@pytest.mark.parametrize("default_label", [None, "fine"])
def test_events_may_take_a_new_kind_of_id_while_labels_come_but_not_lose_theirs(default_label):
    with Driver(role="all", partitions=1, default_label=default_label) as driver:
        driver.send("events", [{"id": n, "features": {"x": n}} for n in range(50)])
        driver.settle(["joiner", "learner"])
        driver.send("labels", [{"id": n, "label": "fraud"} for n in range(3)])
        driver.settle(["joiner", "learner"])
        driver.send("events", [{"id": f"p-{n}", "features": {"x": n}} for n in range(50)])
        assert "meet no event" not in driver.command("check", "--limit", "40").err
        driver.send("events", [{"ref": n, "features": {"x": n}} for n in range(50)])
        assert "meet no event" in driver.command("check", "--limit", "40").err


def test_integer_keys_that_start_like_json_are_not_split():
    cards = [int.from_bytes(start + b"abc") for start in (b'"', b"{", b"1")]
    with Driver(role="all", partitions=2, partition_by="card") as driver:
        events = [{"id": it, "features": {"card": it}} for it in cards]
        driver.send("events", events, keys=[it.to_bytes(4) for it in cards])
        assert driver.command("check", "--partition-by", "card").code == 0


def test_what_only_a_longer_past_would_give_is_not_missing():
    with service(history={"keys": ["card"]}) as driver:
        teach(driver, 0, 300)
        topics = json.loads(driver.command("check", "--json").out)["topics"]
        assert (topics[1]["accepted"], topics[1]["missing"]) == (300, {})

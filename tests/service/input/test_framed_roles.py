"""Avro through the enricher, the joiner and the commands, with the registry set or forgotten."""

import json
import math

import pytest

from streamnb.errors import SettingsError
from tests.harness.chargebacks import COUNT, START, done, manifest, service, set_job, teach
from tests.harness.driver import Driver
from tests.harness.registries import Gateway, mock_registry, record, serializer

pytestmark = pytest.mark.usefixtures("in_folder")


@pytest.fixture
def registry():
    """Its settings, and a function from a schema to its serializer."""
    client = mock_registry()

    def answer(path):
        return 200, json.dumps(
            {"schema": client.get_schema(int(path.split("?")[0][13:])).schema_str}
        )

    with Gateway(answer) as gateway:
        yield {"url": gateway.url}, lambda schema: serializer(client, schema, schema["name"])


def payments(avro, numbers, x=float):
    event = avro(record("Event", id="long", features=record("Features", x="double", card="string")))
    return [event({"id": n, "features": {"x": x(n), "card": "c"}}) for n in numbers]


@pytest.mark.parametrize("state_dir", [None, "pending"])
def test_a_joiner_without_the_registry_stops_and_then_loses_nothing(registry, state_dir):
    settings, avro = registry
    rules = {"joins": True, "default_label": "fine", "window": "10s", "state_dir": state_dir}
    with Driver(**rules) as forgetful:
        forgetful.send("events", payments(avro, range(60)), at=START)
        forgetful.send("labels", [{"id": n, "label": "fraud"} for n in range(10)], at=START + 1)
        forgetful.settle()
        forgetful.send("events", payments(avro, range(60, 120)), at=START + 2)
        with pytest.raises(SettingsError, match=r"last 120 events .* url under \[registry\]"):
            forgetful.settle()
    with Driver(**rules, cluster=forgetful.cluster, registry=settings) as mended:
        mended.send("events", payments(avro, [-1]), at=START + 100_000)
        mended.settle()
    learned = sorted((int(it["id"]), it["label"]) for it in mended.read_json("labelled"))
    assert learned == [(n, "fraud" if 0 <= n < 10 else "fine") for n in range(120)]


@pytest.mark.parametrize("settings", [{"role": "all"}, {"joins": True, "on_lost_offsets": "skip"}])
def test_a_joiner_may_pass_over_them_if_it_is_told_to_or_its_scorer_does(registry, settings):
    with Driver(**settings) as driver:
        driver.send("events", payments(registry[1], range(120)))
        driver.settle(["joiner"])
        assert driver.status().join.outcomes == {"skipped:no_registry": 120}


def test_a_replay_without_the_registry_sends_nothing(registry, monkeypatch):
    settings, avro = registry
    with service(registry=settings, mapping={"features": {"x": "old"}}) as driver:
        driver.send("labelled", [{"old": n, "label": n % 2} for n in range(100)], at=START)
        driver.send("events", payments(avro, [1]), at=START)
        driver.settle()
        set_job(driver, 'mapping.features.x = ["features.x", "old"]')
        code, _, err = driver.command("dead", "replay")
        assert (code, "url under [registry]" in err) == (2, True)
        monkeypatch.setenv("STREAMNB_REGISTRY_URL", settings["url"])
        done(driver, "dead", "replay")
        assert manifest(driver).class_counts["fine"] == 1


@pytest.mark.parametrize("history", [None, {"features": {"n": COUNT}}], ids=["plain", "history"])
@pytest.mark.parametrize("alone", [False, True], ids=["scanned", "read alone"])
def test_infinity_is_refused_in_every_role(registry, history, alone):
    settings, avro = registry
    uuid = {"type": "fixed", "name": "Uuid", "size": 16, "logicalType": "uuid"}  # Is not scanned.
    event = record("Odd", id="long", features=record("Own", x="double", card=uuid))
    with service(registry=settings, history=history) as driver:
        teach(driver, 0, 100)
        odd = avro(event)({"id": -1, "features": {"x": -math.inf, "card": bytes(16)}})
        driver.send("events", [odd] if alone else payments(avro, [-1], lambda _: math.inf))
        driver.settle()
        assert [it["streamnb.reason"] for _, it in driver.read("dead")] == ["out_of_range"] * 2
        assert manifest(driver).events == 110


@pytest.mark.parametrize("history", [None, {"features": {"n": COUNT}}], ids=["plain", "history"])
def test_infinity_that_is_only_passed_through_is_null(registry, history):
    settings, avro = registry
    event = avro(record("Odd", id="long", limit="double", features=record("Own", x="double")))
    mapping = {"passthrough": {"limit": "limit"}}
    with service(registry=settings, history=history, mapping=mapping) as driver:
        teach(driver, 0, 100)
        driver.send("events", [event({"id": -1, "limit": math.inf, "features": {"x": 1.0}})])
        driver.settle()
        assert driver.read_json("posteriors")[-1]["fields"] == {"limit": None}


@pytest.mark.parametrize(
    ("label_key", "partition", "cause"),
    [("Key", 0, None), ("Key", 1, "two partitioners"), ("Other", 0, "several forms or schemas")],
)
def test_check_sees_a_key_that_falls_to_two_tasks(
    registry, monkeypatch, label_key, partition, cause
):
    settings, avro = registry
    monkeypatch.setenv("STREAMNB_REGISTRY_URL", settings["url"])
    own, other = (avro(record(it, card="string"))({"card": "c"}) for it in ("Key", label_key))
    with service(partition_by="card", partitions=2) as driver:
        driver.send("events", payments(avro, [1]), keys=[own])
        driver.send("labels", [{"id": 1, "label": "fraud"}], partition, keys=[other])
        code, _, err = driver.command("check", "--partition-by", "card")
    assert (code, cause in err) == (1, True) if cause else code == 0

"""Confluent's serializer, a real registry and a real broker."""

import json
import os
from collections import Counter

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient

from tests.harness.events import CLASSES, events, labelled_events
from tests.harness.processes import eventually, free_address, http_get, metric
from tests.harness.registries import API, Gateway, apicurio, record, serializer
from tests.harness.witness import headers

FEATURES = record("Features", x0="double", x1=["null", "double"], x2="double")
EVENT = record("Event", id="string", features=FEATURES)
LABEL = {"type": "enum", "name": "Label", "symbols": list(CLASSES)}
LABELLED = record("Labelled", id="string", features="Features", label=LABEL)  # By reference.
# x1 has gone, x2 and x0 have changed places, and there is a new field.
EVOLVED = record(
    "Event", source="string", id="string", features=record("Features", x2="double", x0="double")
)


@pytest.fixture(scope="module")
def registry():
    with apicurio() as address:
        yield address


@pytest.fixture
def client(registry):
    return SchemaRegistryClient({"url": f"http://{registry}{API}"})


@pytest.fixture
def gateway(registry):
    return Gateway(lambda path: http_get(registry, API + path), credentials="ann:s3cret")


def environment(gateway, password="s3cret"):
    settings = {"URL": gateway.url, "USERNAME": "ann", "PASSWORD": password}
    return os.environ | {f"STREAMNB_REGISTRY_{key}": value for key, value in settings.items()}


def test_avro_scores_like_json_through_an_outage_and_new_schemas(
    kafka, name, launch, client, gateway
):
    topic, http = f"{name}.events", free_address()
    kafka.create(topic)
    kafka.create(f"{name}.labelled")
    client.register_schema("features", Schema(json.dumps(FEATURES), "AVRO"))
    labelled = serializer(client, LABELLED, name, [SchemaReference("Features", "features", 1)])
    kafka.send(f"{name}.labelled", map(labelled, labelled_events(500)))
    first = serializer(client, EVENT, topic)
    kafka.send(topic, map(first, events(50, prefix="avro")))

    service = launch("run", "--http", http, env=environment(gateway))
    service.wait_for("learner: cannot reach the schema registry")
    with gateway:
        kafka.read(f"{name}.posteriors", 50)

    # A schema that has been seen needs no registry, and a new one holds up what follows it.
    kafka.send(topic, [*events(50, prefix="json"), *map(first, events(50, prefix="cached"))])
    kafka.read(f"{name}.posteriors", 150)
    evolved = serializer(client, EVOLVED, topic)
    kafka.send(topic, [evolved(each | {"source": "app"}) for each in events(50, prefix="new")])
    kafka.send(topic, [without_x1(each) for each in events(50, prefix="twin")])
    eventually(lambda: (metric(http, "interruptions_total", role="scorer") or 0) > 2, "retries")
    assert (len(kafka.read(f"{name}.posteriors")), kafka.read(f"{name}.dead")) == (150, [])

    with gateway:
        scored = kafka.read_json(f"{name}.posteriors", 250)
        good = first(events(1)[0])
        kafka.send(topic, [good[:-1], b"\0\0\x10\0\0" + good[5:]])
        dead = kafka.read(f"{name}.dead", 2)

    posteriors = {each["id"]: each["posteriors"] for each in scored}
    assert len(posteriors) == len(scored) == 250
    for n in range(50):
        assert posteriors[f"avro{n}"] == posteriors[f"json{n}"] == posteriors[f"cached{n}"]
        assert posteriors[f"new{n}"] == posteriors[f"twin{n}"]
    assert [headers(each)["streamnb.reason"] for each in dead] == ["bad_avro", "unknown_schema"]
    assert metric(http, "records_total", outcome="learned") == 500
    assert set(Counter(gateway.requests).values()) == {1}
    assert service.stop() == 0
    assert "s3cret" not in service.log


def without_x1(event):
    return event | {"features": event["features"] | {"x1": None}}


def test_a_wrong_password_ends_the_process_and_loses_nothing(kafka, name, launch, client, gateway):
    kafka.create(f"{name}.labelled")
    kafka.send(f"{name}.labelled", map(serializer(client, EVENT), events(10)))
    with gateway:
        denied = launch("run", "--role", "learner", env=environment(gateway, "wr0ng"))
        assert denied.wait() == 1
    assert "denied access" in denied.log.splitlines()[-1]
    assert "wr0ng" not in denied.log
    assert "Traceback" not in denied.log
    assert kafka.read(f"{name}.dead") == kafka.read(f"{name}.model") == []

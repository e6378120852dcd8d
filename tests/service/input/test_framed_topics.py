"""Confluent's serializer, a real registry and a real broker."""

import json
import os
from collections import Counter

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.serialization import SerializationContext

from tests.harness.events import CLASSES, events, labelled_events
from tests.harness.formats import message_classes, protobuf_serializer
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
    # An unknown id is asked for again after a second.
    assert set(Counter(it for it in gateway.requests if "1048576" not in it).values()) == {1}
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


PROTOS = {
    "features.proto": """syntax = "proto3"; package shop;
        message Features { double x0 = 1; optional double x1 = 2; double x2 = 3; }""",
    "events.proto": """syntax = "proto3"; package shop; import "features.proto";
        message Labelled { Features features = 1; string label = 2; }
        message Live { message Event { Features features = 1; } }""",
}
DRAFT = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}


def test_protobuf_and_json_schema_score_like_their_json_twins(
    kafka, name, launch, client, gateway, tmp_path
):
    topic, kinds = f"{name}.events", message_classes(PROTOS)
    kafka.create(topic)
    kafka.create(f"{name}.labelled")
    labelled = protobuf_serializer(client, kinds("shop.Labelled"), f"{name}.labelled")
    kafka.send(
        f"{name}.labelled",
        [labelled({"features": e["features"], "label": e["label"]}) for e in labelled_events(500)],
    )

    # Confluent's Java serializer stores a schema as text, and the Python one as a descriptor.
    protobuf = protobuf_serializer(client, kinds("shop.Live.Event"), topic)
    client.register_schema("as-text", Schema(PROTOS["features.proto"], "PROTOBUF"))
    references = [SchemaReference("features.proto", "as-text", 1)]
    as_text = client.register_schema(name, Schema(PROTOS["events.proto"], "PROTOBUF", references))
    client.register_schema("inner", Schema(json.dumps(DRAFT | {"title": "Features"}), "JSON"))
    outer = DRAFT | {"title": "Event", "properties": {"features": {"$ref": "inner.json"}}}
    outer = Schema(json.dumps(outer), "JSON", [SchemaReference("inner.json", "inner", 1)])
    json_schema = JSONSerializer(outer, client)
    writers = {
        "json": lambda event: event,
        "descriptor": protobuf,
        "text": lambda event: as_text.to_bytes(5) + protobuf(event)[5:],
        "schema": lambda event: json_schema(event, SerializationContext(f"{name}-json", "value")),
    }
    key = serializer(client, record("Key", ref="string"), f"{name}-key")
    for kind, write in writers.items():
        for n, event in enumerate(events(20)):
            value = write({"features": event["features"]})
            kafka.send(topic, [value], key=key({"ref": f"{kind}{n}"}))

    (tmp_path / "streamnb.toml").write_text("[mapping]\nid_from_key = true")
    with gateway:
        launch("run", "-c", str(tmp_path / "streamnb.toml"), env=environment(gateway))
        scored = kafka.read_json(f"{name}.posteriors", 80)
    posteriors = {each["id"]: each["posteriors"] for each in scored}
    for n in range(20):
        assert [posteriors[f"{kind}{n}"] for kind in writers] == [posteriors[f"json{n}"]] * 4
    assert len({each["prediction"] for each in scored}) == len(CLASSES)
    assert kafka.read(f"{name}.dead") == []

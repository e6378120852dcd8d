import json
import math
import sys
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import msgspec
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from hypothesis import given, settings
from hypothesis import strategies as st

from streamnb.errors import Refused, SettingsError
from streamnb.events.avro import AvroParser, Schema, parse_without_registry
from streamnb.events.documents import MAX_DEPTH, MAX_RECORD_BYTES, parse_json
from streamnb.events.mapping import FieldMap, Mapper
from tests.harness.registries import record, serializer

HEADER = b"\0\0\0\0\x01"
ID = uuid.UUID("0f8fad5b-d9cb-469f-a165-70867728950e")
HUGE_COUNT = b"\xfe" + b"\xff" * 8 + b"\x01"
PAYMENT = record(
    "shop.Payment",
    ref={"type": "string", "logicalType": "uuid"},
    amount={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
    channel={"type": "enum", "name": "Channel", "symbols": ["WEB", "SHOP"]},
    billing=record("Address", country="string", distance=["null", "double"]),
    shipping=["null", "Address"],
    items={"type": "array", "items": record("Item", price="float", via="Channel")},
    scores={"type": "map", "values": ["long", "string"]},
    fraud="boolean",
)
A_PAYMENT = {
    "ref": ID,
    "amount": Decimal("12.34"),
    "channel": "SHOP",
    "billing": {"country": "NL", "distance": None},
    "shipping": {"country": "BE", "distance": 140.5},
    "items": [{"price": 2.5, "via": "WEB"}],
    "scores": {"device": 7},
    "fraud": False,
}
CHAIN = record("Link", next=["null", "Link"])


def written(schema, event):
    """As Confluent's serializer writes it."""
    return serializer(SchemaRegistryClient.new_client({"url": "mock://"}), schema)(event)


def parser(schema, format="AVRO"):
    return AvroParser(lambda _: Schema(format, [json.dumps(schema)])).parse


def refusal(parse, value):
    with pytest.raises(Refused) as caught:
        parse(value)
    return caught.value


def test_nested_records_unions_and_enums_are_reached_through_the_mapping():
    paths = {
        "amount": "amount",
        "channel": "channel",
        "near": "billing.distance",
        "far": "shipping.distance",
        "price": "items[0].price",
        "device": "scores.device",
    }
    mapper = Mapper(FieldMap(id="ref", label="fraud", features=paths))
    event = mapper.event(parser(PAYMENT)(written(PAYMENT, A_PAYMENT)))
    assert (event.id, event.label) == (str(ID), False)
    assert list(event.features.values()) == [12.34, "SHOP", None, 140.5, 2.5, 7]


def logical(base, name, /, **more):
    return {"type": base, "logicalType": name, **more}


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (logical("bytes", "decimal", precision=9, scale=3), Decimal("-0.125"), -0.125),
        (logical("bytes", "decimal", precision=19), Decimal(2**60 + 1), 2**60 + 1),
        (logical("fixed", "decimal", name="D", size=8, precision=9, scale=1), Decimal("0.1"), 0.1),
        (logical("long", "timestamp-millis"), datetime(1970, 1, 2, tzinfo=UTC), 86_400_000),
        (logical("long", "timestamp-micros"), 2**63 - 1, 2**63 - 1),  # Beyond any datetime.
        (logical("int", "date"), date(1970, 2, 1), 31),
        (logical("string", "uuid"), ID, str(ID)),
        (logical("fixed", "uuid", name="U", size=16), ID.bytes, str(ID)),
        (logical("string", "not-yet-invented"), "text", "text"),
        ("bytes", b"\xff\x00", "/wA="),
        ({"type": "fixed", "name": "Pair", "size": 2}, b"\xff\x00", "/wA="),
        ({"type": "array", "items": "null"}, [], []),
    ],
)
def test_every_type_becomes_a_json_value(kind, value, expected):
    schema = record("Event", field=["null", kind])
    found = parser(schema)(written(schema, {"field": value}))["field"]
    assert (found, type(found)) == (expected, type(expected))


def test_nan_is_kept_for_the_value_rules_to_call_missing():
    schema = record("Event", x="double")
    assert math.isnan(parser(schema)(written(schema, {"x": math.nan}))["x"])


def test_a_default_of_the_wrong_type_does_not_spoil_a_schema():
    schema = record("Event", x="long")
    schema["fields"][0]["default"] = None
    assert parser(schema)(HEADER + b"\x06") == {"x": 3}


def test_json_shares_the_topic():
    assert parser(PAYMENT)(b' {"a": 1}') == parse_without_registry(b' {"a": 1}') == {"a": 1}


def test_without_a_registry_the_refusal_says_to_set_one():
    refused = refusal(parse_without_registry, written(PAYMENT, A_PAYMENT))
    assert refused.reason == "no_registry"
    assert "STREAMNB_REGISTRY_URL" in refused.message


def test_without_fastavro_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastavro", None)
    monkeypatch.delitem(sys.modules, "streamnb.events.avro_decoder", raising=False)
    with pytest.raises(SettingsError, match=r"fastavro is not installed.*\[avro\]"):
        parser(PAYMENT)


def test_a_schema_is_fetched_once_until_a_thousand_others_displace_it():
    asked = []
    parse = AvroParser(lambda id_: asked.append(id_) or Schema("AVRO", ['"long"'])).parse
    for schema_id in (1, 1, *range(2, 1100), 1099, 1):
        parse(schema_id.to_bytes(5) + b"\x02")
    assert asked == [*range(1, 1100), 1]


@pytest.mark.parametrize(
    ("schema", "format"),
    [
        ({"type": "object"}, "JSON"),
        (record("Event", x="Undefined"), "AVRO"),
        ({"type": "record", "name": "Event", "fields": [7]}, "AVRO"),
        ({"type": "fixed", "name": "Event", "size": "two"}, "AVRO"),
    ],
)
def test_a_schema_that_is_not_avro_refuses_its_events(schema, format):
    assert refusal(parser(schema, format), HEADER).reason == "bad_schema"


@pytest.mark.parametrize("value", [b"\0", b"\0\0\0\x01", b"\0\xff\xff\xff\xff\x02"])
def test_what_cannot_be_an_id_never_reaches_the_registry(value):
    assert refusal(AvroParser(pytest.fail).parse, value).reason == "bad_avro"


def test_a_value_cut_anywhere_or_with_bytes_to_spare_is_refused():
    value, parse = written(PAYMENT, A_PAYMENT), parser(PAYMENT)
    damaged = [value[:size] for size in range(1, len(value))] + [value + b"\0"]
    assert {refusal(parse, each).reason for each in damaged} == {"bad_avro"}


@pytest.mark.parametrize(
    "kind",
    [
        "string",
        "bytes",
        {"type": "array", "items": "long"},
        {"type": "array", "items": "null"},
        {"type": "array", "items": record("Empty")},
        {"type": "array", "items": record("Hollow", a="null", b=record("Empty"))},
        {"type": "array", "items": {"type": "fixed", "name": "Nothing", "size": 0}},
        {"type": "map", "values": "null"},
    ],
)
def test_a_huge_count_costs_no_more_than_the_bytes_that_came(kind):
    assert (
        refusal(parser(record("Event", x=kind)), HEADER + HUGE_COUNT + b"\0").reason == "bad_avro"
    )


def test_a_decimal_too_long_for_any_number_is_refused():
    parse = parser(record("Event", x=logical("bytes", "decimal", precision=9)))
    assert refusal(parse, HEADER + b"\xa0\x1f" + b"\x7f" * 2000).reason == "bad_avro"


def test_the_depth_limit_is_that_of_json():
    def avro(depth):
        return HEADER + b"\x02" * (depth - 1) + b"\0"

    def text(depth):
        return b'{"next":' * depth + b"null" + b"}" * depth

    parse = parser(CHAIN)
    assert parse(avro(MAX_DEPTH)) == parse_json(text(MAX_DEPTH))
    # Left to itself, fastavro crashes the interpreter on the last.
    for value in (text(MAX_DEPTH + 1), avro(MAX_DEPTH + 1), avro(500_000)):
        assert refusal(parse, value).reason == "too_deep"


def test_the_size_limit_is_that_of_json():
    schema = record("Event", x="string")
    value = written(schema, {"x": "x" * MAX_RECORD_BYTES})
    assert refusal(parser(schema), value).reason == "too_large"


_GOOD, _PARSE = written(PAYMENT, A_PAYMENT), parser(PAYMENT)


@settings(max_examples=500)
@given(at=st.integers(0, len(_GOOD)), dropped=st.integers(0, 3), noise=st.binary(max_size=12))
def test_damage_gives_a_refusal_or_a_document_that_json_can_hold(at, dropped, noise):
    try:
        document = _PARSE(_GOOD[:at] + noise + _GOOD[at + dropped :])
    except Refused:
        return
    assert json.dumps(document)
    assert msgspec.json.encode(document)

import base64
import io
import json
import math
import random
import sys
import uuid
from contextlib import suppress
from datetime import date
from decimal import Decimal

import fastavro
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamnb.errors import Refused, SettingsError
from streamnb.events.connect import typed_time
from streamnb.events.documents import MAX_DEPTH, MAX_RECORD_BYTES, parse_json
from streamnb.events.framed import FramedParser, Schema, parse_without_registry
from streamnb.events.mapping import FieldMap, Mapper, key_id
from tests.harness.formats import assert_both_ways_agree, damaged, read_quickly
from tests.harness.registries import mock_registry, record, serializer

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
    return serializer(mock_registry(), schema)(event)


def parser(schema, format="AVRO"):
    return FramedParser(lambda _: Schema(format, [json.dumps(schema)])).parse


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
        (logical("long", "timestamp-millis"), 86_400_000, "1970-01-02T00:00:00.000Z"),
        (logical("long", "timestamp-micros"), -1, "1969-12-31T23:59:59.999999Z"),
        (logical("long", "timestamp-nanos"), 1500, "1970-01-01T00:00:00.000001500Z"),
        (logical("long", "local-timestamp-millis"), 1, "1970-01-01T00:00:00.001"),
        (logical("long", "timestamp-micros"), 2**63 - 1, None),  # Beyond any datetime.
        (logical("int", "date"), date(1970, 2, 1), "1970-02-01"),
        (logical("int", "time-millis"), 5, 5),
        (
            {"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"},
            1_767_259_800_000_000,
            "2026-01-01T09:30:00.000000",
        ),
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
    monkeypatch.delitem(sys.modules, "streamnb.events.avro", raising=False)
    with pytest.raises(SettingsError, match=r"fastavro is not installed.*\[avro\]"):
        parser(PAYMENT)(HEADER)


def test_a_schema_is_fetched_once_until_a_thousand_others_displace_it():
    asked = []
    parse = FramedParser(lambda id_: asked.append(id_) or Schema("AVRO", ['"long"'])).parse
    for schema_id in (1, 1, *range(2, 1100), 1099, 1):
        parse(schema_id.to_bytes(5) + b"\x02")
    assert asked == [*range(1, 1100), 1]


@pytest.mark.parametrize(
    ("schema", "format"),
    [
        ({"type": "object"}, "XML"),
        (record("Event", x="Undefined"), "AVRO"),
        ({"type": "record", "name": "Event", "fields": [7]}, "AVRO"),
        ({"type": "fixed", "name": "Event", "size": "two"}, "AVRO"),
    ],
)
def test_a_schema_that_cannot_be_used_refuses_its_events(schema, format):
    assert refusal(parser(schema, format), HEADER).reason == "bad_schema"


@pytest.mark.parametrize("value", [b"\0", b"\0\0\0\x01", b"\0\xff\xff\xff\xff\x02"])
def test_what_cannot_be_an_id_never_reaches_the_registry(value):
    assert refusal(FramedParser(pytest.fail).parse, value).reason == "bad_avro"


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


@pytest.mark.slow
@settings(max_examples=500)
@given(at=st.integers(0, len(_GOOD)), dropped=st.integers(0, 3), noise=st.binary(max_size=12))
def test_damage_gives_a_refusal_or_a_document_that_json_can_hold(at, dropped, noise):
    try:
        document = _PARSE(_GOOD[:at] + noise + _GOOD[at + dropped :])
    except Refused:
        return
    assert json.dumps(document)
    assert msgspec.json.encode(document)


def framed(schema):
    return FramedParser(lambda _: Schema("AVRO", [json.dumps(schema)]))


EVERY_TYPE = record(
    "Everything",
    payment=PAYMENT,
    whole=logical("bytes", "decimal", precision=19),
    fixed=logical("fixed", "decimal", name="D", size=12, precision=20, scale=4),
    blob=["bytes", {"type": "fixed", "name": "Pair", "size": 2}],
    text="string",
    counts={"type": "array", "items": {"type": "array", "items": "long"}},
    nothing="null",
    chain=["null", CHAIN],
)


def by_fastavro(schema, value):
    """With the types that JSON lacks as the manual gives them."""

    def plain(it):
        if isinstance(it, Decimal):
            return float(it) if it.as_tuple().exponent else int(it)
        return base64.b64encode(it).decode() if isinstance(it, bytes) else str(it)

    read = fastavro.schemaless_reader(io.BytesIO(value[5:]), json.loads(json.dumps(schema)))
    return json.loads(json.dumps(read, default=plain), parse_constant=lambda _: None)


def test_both_ways_read_every_type_as_fastavro_does():
    draw, write = random.Random(0), serializer(mock_registry(), EVERY_TYPE)
    values = [
        write(
            {
                "payment": A_PAYMENT
                | {
                    "amount": Decimal(draw.randrange(-(10**8), 10**8)).scaleb(-2),
                    "billing": {"country": "", "distance": draw.choice([draw.gauss(), math.nan])},
                    "items": [{"price": draw.random(), "via": "WEB"}] * draw.randrange(3),
                    "fraud": draw.random() < 0.5,
                },
                "whole": Decimal(draw.getrandbits(63) - 2**62),
                "fixed": Decimal(draw.getrandbits(50) - 2**49).scaleb(-4),
                "blob": draw.randbytes(draw.randrange(6)),
                "text": "".join(draw.choices('a"\\\n\0\x01é😀,', k=draw.randrange(12))),
                "counts": [[], [-(2**63), 2**63 - 1, draw.getrandbits(draw.randrange(60))]],
                "nothing": None,
                "chain": draw.choice([None, {"next": None}, {"next": {"next": None}}]),
            }
        )
        for _ in range(300)
    ]
    assert assert_both_ways_agree(framed(EVERY_TYPE), values).all()
    expected = [by_fastavro(EVERY_TYPE, value) for value in values]
    assert read_quickly(framed(EVERY_TYPE), values)[1] == expected
    fits = assert_both_ways_agree(framed(EVERY_TYPE), damaged(values, 5000))
    assert 200 < fits.sum() < 4000


@pytest.mark.parametrize(
    ("name", "decimals", "zone"),
    [("date", 0, ""), ("timestamp-millis", 3, "Z"), ("local-timestamp-micros", 6, "")],
)
def test_times_are_written_as_connects_are_or_are_missing(name, decimals, zone):
    def expected(count):
        with suppress(OverflowError, ValueError):
            return typed_time(decimals, count) + zone

    most = 10 ** (12 + decimals if decimals else 7)
    kind = "int" if name == "date" else "long"
    draw, write = random.Random(0), serializer(mock_registry(), record("Event", at=kind))
    counts = [0, -1, 1000, *(draw.randrange(-most, most) for _ in range(500))]
    parser = framed(record("Event", at=logical(kind, name)))
    values = [write({"at": count}) for count in counts]
    assert assert_both_ways_agree(parser, values).all()
    assert [parser.parse(value)["at"] for value in values] == [*map(expected, counts)]


def test_an_infinite_number_is_left_for_the_value_rules_to_refuse():
    schema = record("Event", x="double", y="float")
    values = [written(schema, {"x": x, "y": y}) for x, y in ((math.inf, 0), (0, -math.inf), (1, 2))]
    assert assert_both_ways_agree(framed(schema), values).tolist() == [False, False, True]
    assert parser(schema)(values[1]) == {"x": 0, "y": -math.inf}


def test_a_value_may_not_grow_without_bound():
    schema = record("Event", x={"type": "array", "items": record("Item", **{"y" * 200: "long"})})
    value = written(schema, {"x": [{"y" * 200: 0}] * 10_000})
    assert "times as long in JSON" in refusal(parser(schema), value).message


def test_the_fast_way_takes_json_and_blocks_with_sizes_and_leaves_the_rest():
    schema = record("Event", x={"type": "array", "items": "long"}, chain=CHAIN)
    sized, recursive = HEADER + b"\x03\x04\x02\x04\0\0", HEADER + b"\0\x02\0"
    values = [sized, b'{"x": 1}', recursive, None, b"\0", b'{"x": \x0112345678}', sized]
    fits = assert_both_ways_agree(framed(schema), values)
    assert np.flatnonzero(fits).tolist() == [0, 1, 2, 6]
    assert read_quickly(framed(schema), values)[1][0]["x"] == [1, 2]


def test_many_schemas_and_much_text_in_one_batch():
    def find(schema_id):
        return Schema("AVRO", [json.dumps(record("Event", **{f"x{schema_id}" * 200: "long"}))])

    values = [(n % 100).to_bytes(5) + b"\x02" for n in range(100)]
    assert assert_both_ways_agree(FramedParser(find), values + values[-1:] * 3000).all()


@pytest.mark.parametrize(
    ("scale", "unscaled", "expected"),
    [(127, 1234 * 10**125, 12.34), (127, (2**60 + 1) * 10**127, 2**60 + 1), (-2, 7, 700)],
)
def test_the_scales_of_oracles_numbers(scale, unscaled, expected):
    kind = logical("bytes", "decimal", precision=64, scale=scale)
    value = written(record("Event", x="bytes"), {"x": unscaled.to_bytes(62, signed=True)})
    assert parser(record("Event", x=kind))(value) == {"x": expected}


def test_debeziums_decimal_of_any_scale():
    decimal = record("io.debezium.data.VariableScaleDecimal", scale="int", value="bytes")
    schema = record("Event", x=["null", decimal])
    value = written(schema, {"x": {"scale": 2, "value": b"\x04\xd2"}})
    assert parser(schema)(value) == {"x": 12.34}
    assert_both_ways_agree(framed(schema), [value])


@pytest.mark.parametrize(
    ("schema", "key", "expected"),
    [
        ({"type": "string"}, "a", "a"),
        (record("Key", id="long"), {"id": 1001}, "1001"),
        (record("Key", shop="string", n="int"), {"shop": "a", "n": 7}, '{"shop":"a","n":7}'),
    ],
)
def test_a_key_gives_the_id_inside_or_a_refusal_with_the_cause(schema, key, expected):
    assert key_id(written(schema, key), parser(schema)) == expected
    refused = refusal(lambda it: key_id(it, parse_without_registry), written(schema, key))
    assert (refused.reason, "STREAMNB_REGISTRY_URL" in refused.message) == ("bad_id", True)

"""A model learns the same from the decoder's columns as from the general reader's events."""

import base64
import json
import math
import random

import msgspec
import numpy as np
import pytest

from streamnb.events.documents import parse_json
from streamnb.events.mapping import NATIVE, FieldMap, Mapper
from streamnb.model.engine import Engine
from streamnb.model.input.columns import Columns
from streamnb.model.options import Options
from streamnb.service.input.decoding import Decoder
from streamnb.service.input.native import NATIVE_HEADERS
from streamnb.service.input.reading import EventReader
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Headers, Outgoing

# What people send in place of a clean value: placeholders, flags, codes, times and broken text.
ODD = [
    *(None, math.nan, "", " ", "NA", "null", "NaN", "nan", "n/a", "-", "unknown", "twelve"),
    *(True, False, "True", 1, 0, "1", "12.5", " 12.5", "1.50", "1e3", "007", "10115", "SW1A"),
    *("5 700", "5\xa0700", "BNI=", "2026-01-31T09:30:00Z", "Zürich", 'a\n"b', "😀", "\ud800"),
    *(2**53 + 1, 2**63, -0.0, 1e-200, 1e200, math.inf, [1], {"k": ["é", math.nan]}),
]
DECIMAL = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal"}


def struct(**fields):
    return {"type": "struct", "fields": [it | {"field": name} for name, it in fields.items()]}


def enveloped(features, rest):
    scale = 2 + len(features) % 2  # So that a batch holds two schemas.
    after = struct(
        amount=DECIMAL | {"parameters": {"scale": str(scale)}},
        größe={"type": "int32", "name": "io.debezium.time.Date"},
    )
    amount = base64.b64encode(bytes([len(str(features)) % 256, 7])).decode()
    payload = {"after": {"amount": amount, **features}, **rest}
    return {"schema": struct(after=after), "payload": payload}


MAPPINGS = {
    "native": ({}, lambda features, rest: {"features": features, **rest}),
    "flat": (
        {"features": ".", "ignore": ["unused"], "aliases": {"1": "a"}, "id_from_key": True},
        lambda features, rest: {**features, **rest},
    ),
    "envelope": (
        {part: f"payload.{part}" for part in ("id", "label", "weight")}
        | {"features": "payload.after", "passthrough": {"amount": "payload.after.amount"}},
        enveloped,
    ),
    "renamed": (
        {"features": ".", "named": {"c": ["colour", "c"], "y": ["in.x", "x"]}},
        lambda features, rest: (
            {"colour" if it == "c" and len(features) % 2 else it: features[it] for it in features}
            | rest
        ),
    ),
    "listed": (
        {"features": {"x": "in[1].x", "größe": "in[1].größe"}, "passthrough": {"all": "in"}},
        lambda features, rest: {"in": [0, features], **rest},
    ),
}


def messy_records(draw, shape, count, native_share):
    values, headers = [], []
    for n in range(count):
        features = {"x": draw.gauss(), "größe": draw.randrange(5), "c": draw.choice("rgb")}
        features = {name: it for name, it in features.items() if draw.random() < 0.9}
        rest = {"id": n, "label": draw.choice(["a", "b", 1]), "weight": draw.choice([None, 2])}
        if draw.random() < 0.3:
            part = draw.choice([features, features, rest])
            part[draw.choice([*part, f"new{n % 3}"])] = draw.choice(ODD)
        is_native = draw.random() < native_share
        event = (MAPPINGS["native"][1] if is_native else shape)(features, rest)
        event = dict(draw.sample([*event.items(), ("unused", draw.choice(ODD))], len(event) + 1))
        text = json.dumps(event, ensure_ascii=draw.random() < 0.5, indent=draw.choice([None, 1]))
        value = draw.choice([b"", b"", b"\xef\xbb\xbf"]) + text.encode(errors="backslashreplace")
        doubtful = [None, b"{}", value[:-1], value[:-1] + b', "id": "again"}']
        values.append(draw.choice(doubtful) if draw.random() < 0.1 else value)
        headers.append(NATIVE_HEADERS if is_native else Headers.of([]))
    keys = [draw.choice([b"key"] * 9 + [None, b"\xff", b'{"id":7}']) for _ in values]
    return as_records(Outgoing.of(values, keys, headers))


def present(features, drop=()):
    return {name: it for name, it in features.items() if it is not None and name not in drop}


def reasons(refusals):
    return {row: why.reason for row, why in refusals.items()}


@pytest.mark.parametrize("native_share", [0, 0.1, 0.9])
@pytest.mark.parametrize("name", MAPPINGS)
def test_columns_teach_what_events_do(name, native_share):
    mapping, shape = MAPPINGS[name]
    reader, draw = EventReader(Mapper(msgspec.convert(mapping, FieldMap))), random.Random(0)
    decoder, fast, general = Decoder(reader), Engine(Options()), Engine(Options())
    for count in (1, 3, 200, 1, 50, 400):
        records = messy_records(draw, shape, count, native_share)
        decoded, (by_row, refusals, nulls) = decoder.decode(records), reader.read(records)
        events = list(by_row.values())
        assert (decoded.rows.tolist(), decoded.nulls) == (list(by_row), nulls)
        assert reasons(decoded.refusals) == reasons(refusals)
        assert decoded.ids() == [event.id for event in events]
        assert (decoded.fields() or [None] * len(events)) == [event.fields for event in events]
        for drop in ((), ("x",)):
            objects = map(msgspec.json.decode, decoded.features_json(drop))
            assert [*map(present, objects)] == [present(it.features, drop) for it in events]
        parts = [[getattr(it, part) for it in events] for part in ("features", "label", "weight")]
        refused = fast.learn(decoded.features(), decoded.labels(), decoded.weights())
        assert reasons(refused) == reasons(general.learn(*parts))
    assert isinstance(decoded.features(), Columns)
    assert fast.events > 300
    assert fast.to_bytes() == general.to_bytes()

    predictor = fast.predictor(exact=True)
    rows, refused = predictor.encode(Decoder(reader, predictor.features).decode(records).features())
    expected_rows, expected = predictor.encode(parts[0])
    np.testing.assert_array_equal(rows, expected_rows)
    assert {row: str(why) for row, why in refused.items()} == {
        row: str(why) for row, why in expected.items()
    }


def test_a_few_of_many_names_in_each_event_make_no_vast_table():
    events = [{"features": {f"word{n}": 1}} for n in range(3000)]
    records = as_records(Outgoing.of([json.dumps(each).encode() for each in events]))
    assert Decoder(EventReader(NATIVE)).decode(records).features() == [
        each["features"] for each in events
    ]


def decode(*values, parse=parse_json, **mapping):
    reader = EventReader(Mapper(FieldMap(**mapping)), parse)
    return Decoder(reader).decode(as_records(Outgoing.of(values)))


def test_pythons_nan_and_a_byte_order_mark_take_the_fast_way():
    value = b'\xef\xbb\xbf{"features": {"x": NaN, "k": 1}, "weight": NaN, "more": [NaN]}'
    assert parse_json(value)["features"] == {"x": None, "k": 1}
    decoded = decode(value, parse=pytest.fail, passthrough={"more": "more"})
    np.testing.assert_array_equal(decoded.features().matrix, [[np.nan, 1]])
    assert (decoded.weights()[0], decoded.fields()) == (None, [{"more": [None]}])


def test_half_a_surrogate_pair_matters_only_in_a_field_that_is_used():
    event = {"id": "a", "label": "b", "features": {"x": 1}, "note": "\ud83d"}
    spoiled = [event | {"id": "\ud800"}, event | {"features": {"x": "\udc00"}}]
    decoded = decode(*(json.dumps(each).encode() for each in (event, *spoiled)))
    assert (decoded.ids(), reasons(decoded.refusals)) == (["a"], {1: "bad_json", 2: "bad_json"})

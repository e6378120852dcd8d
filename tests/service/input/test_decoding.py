"""A model learns the same from the decoder's columns as from the general reader's events."""

import json
import random

import msgspec
import pytest

from streamnb.events.mapping import NATIVE, FieldMap, Mapper
from streamnb.model.engine import Engine
from streamnb.model.input.columns import Columns
from streamnb.model.options import Options
from streamnb.service.input.decoding import Decoder
from streamnb.service.input.reading import NATIVE_HEADERS, EventReader
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Headers, Outgoing

ODD = [None, "", "NA", "12.5", "007", "twelve", True, 2**63, 1e200, [1], {"k": "é"}, "Zürich"]
MAPPINGS = {
    "native": ({}, lambda features, rest: {"features": features, **rest}),
    "flat": (
        {"features": ".", "ignore": ["note"], "aliases": {"1": "a"}, "id_from_key": True},
        lambda features, rest: {**features, **rest, "note": "unused"},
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
        value = json.dumps(event, ensure_ascii=draw.random() < 0.5).encode()
        doubtful = [None, b"{}", value[:-1], value[:-1] + b', "id": "again"}']
        values.append(draw.choice(doubtful) if draw.random() < 0.1 else value)
        headers.append(NATIVE_HEADERS if is_native else Headers.of([]))
    keys = [draw.choice([b"key"] * 9 + [None, b"\xff"]) for _ in values]
    return as_records(Outgoing.of(values, keys, headers))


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
        parts = [[getattr(it, part) for it in events] for part in ("features", "label", "weight")]
        refused = fast.learn(decoded.features(), decoded.labels(), decoded.weights())
        assert reasons(refused) == reasons(general.learn(*parts))
    assert isinstance(decoded.features(), Columns)
    assert fast.events > 300
    assert fast.to_bytes() == general.to_bytes()


def test_a_few_of_many_names_in_each_event_make_no_vast_table():
    events = [{"features": {f"word{n}": 1}} for n in range(3000)]
    records = as_records(Outgoing.of([json.dumps(each).encode() for each in events]))
    assert Decoder(EventReader(NATIVE)).decode(records).features() == [
        each["features"] for each in events
    ]

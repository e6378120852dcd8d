"""The scanner decides nothing: with it or without, a batch comes out the same."""

import gc
import json
import weakref
from unittest.mock import patch

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamnb.events.mapping import NATIVE, Event, FieldMap, Mapper
from streamnb.events.posteriors import PosteriorWriter
from streamnb.service.input.reading import EventReader
from streamnb.service.runtime.counts import Counts
from streamnb.service.scorer.scoring import Scoring
from streamnb.service.versions.served import Served
from streamnb.settings import Settings
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Outgoing
from tests.harness.events import labelled_events
from tests.harness.threads import trained

NESTED = {
    "id": "meta.ref",
    "features": {"a": "body.a", "b": "body.items[1].b", "colour": "colour"},
    "passthrough": {"a": "body.a", "extra": "meta.extra"},
}
SAMPLE = (
    b'{"meta": {"ref": "r1", "extra": true}, "body": {"a": 9, "a": -1.5e0, '
    b'"items": [null, {"b": 20}]},\n"colour":"red", "k\\"ey": "x"}'
)
NOISE = [*(bytes([byte]) for byte in b'01-+.eE"\\,: \n\xff{}[]'), b"", b"null", b"false", b"9" * 20]
numbers = st.floats(-5, 5) | st.integers(-300, 300)
odd = st.sampled_from(
    [None, True, "", "NA", "1.5", "red", 2**63, -(2**70), 1e200, [], {"k": [1, "é\n"]}, "x" * 300]
)
leaves = numbers | numbers | odd


def some_of(**fields):
    return st.fixed_dictionaries(fields) | st.fixed_dictionaries({}, optional=fields) | odd


flat = {"a": leaves, "b": leaves, "colour": st.just("red") | leaves, "other": leaves}
SHAPES = {
    "native": ({}, some_of(id=leaves, features=some_of(**flat), label=leaves)),
    "flat": (
        {"features": ".", "id_from_key": True, "aliases": {"CB": "fraud"}},
        some_of(id=leaves, label=leaves, **flat),
    ),
    "nested": (
        NESTED,
        some_of(
            meta=some_of(ref=leaves, extra=leaves),
            body=some_of(a=leaves, items=st.lists(some_of(b=leaves), max_size=3)),
            colour=flat["colour"],
        ),
    ),
}


@pytest.fixture(scope="module")
def served():
    encoded = [
        {
            "features": {"a": n % 5, "b": n % 3, "colour": ["red", "1.5"][n % 2]},
            "label": f'"{n % 2}',
        }
        for n in range(30)
    ]
    return Served(trained(encoded), 1, 0, Settings(exact=True))


def assert_both_ways_agree(served, reader, records):
    with patch("streamnb.events.scanner.MAX_RECORD_BYTES", 0):  # Nothing fits.
        expected = outcome(Scoring(served, reader), records)
    assert outcome(Scoring(served, reader), records) == expected


def outcome(scoring, records):
    posteriors, refusals = scoring.score(records, 10**6, Counts())
    answers = as_records(posteriors).values() if len(posteriors.table) else []
    return list(map(json.loads, answers)), {row: why.args for row, why in refusals.items()}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=150)
@given(data=st.data())
def test_the_quick_path_agrees_with_the_general_one(served, shape, data):
    mapping, documents = SHAPES[shape]
    values = documents.map(lambda it: json.dumps(it).encode()) | st.sampled_from([None, b"{"])
    keys = st.sampled_from([b"key", b"key", None, b"\xff"])
    batch = data.draw(st.lists(st.tuples(values, keys), min_size=1, max_size=6))
    records = as_records(Outgoing.of(*zip(*batch, strict=True)))
    reader = EventReader(Mapper(msgspec.convert(mapping, FieldMap)))
    assert_both_ways_agree(served, reader, records)


@settings(max_examples=600)
@given(st.integers(0, len(SAMPLE)), st.integers(0, 3), st.sampled_from(NOISE))
def test_the_scanner_fits_nothing_that_is_read_otherwise(served, at, length, noise):
    changed = SAMPLE[:at] + noise + SAMPLE[at + length :]
    reader = EventReader(Mapper(msgspec.convert(NESTED, FieldMap)))
    records = as_records(Outgoing.of([SAMPLE, SAMPLE, changed]))
    assert_both_ways_agree(served, reader, records)


def test_mapped_events_of_the_usual_shape_never_need_the_general_path(served):
    event = {"meta": {"ref": "r"}, "body": {"a": 1, "items": [{}, {"b": 2.5}]}, "colour": "red"}
    reader = EventReader(Mapper(msgspec.convert(NESTED, FieldMap)), parse=pytest.fail)
    records = as_records(Outgoing.of([json.dumps(event).encode()]))
    (answer,), _ = outcome(Scoring(served, reader), records)
    assert (answer["id"], answer["fields"]) == ("r", {"a": 1, "extra": None})


def test_refusals_leave_nothing_for_the_garbage_collector(served):
    """The service seldom collects, so a cycle that held a batch would be a leak."""
    bad = [b"{", b"[]", *(b'{"features": {"a": %s}}' % it for it in (b'"x"', b"9" * 400, b"null"))]
    scoring, records = Scoring(served, EventReader(NATIVE)), as_records(Outgoing.of(bad))
    outcome(scoring, records)
    gc.disable()
    try:
        assert len(outcome(scoring, records)[1]) == len(bad)
        batch = weakref.ref(records.table)
        del records
        assert batch() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("exact", [True, False])
def test_a_batch_that_lacks_features_is_scored_as_one_that_has_them(exact):
    X = np.random.default_rng(0).normal(size=(3000, 3))
    learned = [
        {"features": {f"stray{n % 50}": n} | dict(zip("abc", x, strict=True)), "label": f"{y}"}
        for n, (x, y) in enumerate(zip(X.tolist(), X[:, 0] * X[:, 2] > 0, strict=True))
    ]
    engine = trained(learned)
    served = Served(engine, 1, 0, Settings(exact=exact, explain=2, novelty=True))
    assert served.predictor.joint is not None
    few = [{"a": 1, "c": 2}, {"c": -1, "stray7": 3}, {"stray9": "twelve"}, {"unknown": 1}]
    results = []
    for batch in (few, [*few, dict.fromkeys(served.features, 1)]):
        values = [json.dumps({"id": "e", "features": each}).encode() for each in batch]
        scoring, counts = Scoring(served, EventReader(NATIVE)), Counts()
        posteriors, refusals = scoring.score(as_records(Outgoing.of(values)), 10**6, counts)
        reasons = {row: why.args for row, why in refusals.items()}
        results.append((list(as_records(posteriors).values())[:2], reasons, counts.missing))
    assert results[0] == results[1]
    assert (sorted(reasons), counts.missing["stray3"]) == ([2, 3], 2)


def test_a_posterior_too_large_for_its_topic_is_refused(served):
    values = [json.dumps({"id": id_, "features": {"a": 1}}).encode() for id_ in ("a", "a" * 999)]
    scoring = Scoring(served, EventReader(Mapper(FieldMap())))
    posteriors, refusals = scoring.score(as_records(Outgoing.of(values)), 1000, Counts())
    assert (len(posteriors.table), refusals[1].reason) == (1, "too_large")


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("classes", [["only"], ["100%s", 'a "b"', "é,\n"]])
def test_a_batch_is_written_as_its_events_are_one_by_one(classes, exact):
    engine = trained(labelled_events(200, classes=classes))
    writer = PosteriorWriter(engine.predictor(exact=exact), 7, explain=2, novelty=engine.novelty())
    rows = np.array([[0.5, 2, 4], [np.nan, 1, np.nan], [40, 0, 0]])
    ids, fields = ["a\n", 2, None], [{"k": [1]}, {"k": None}, {"k": "é"}]
    lines = writer.write(ids, rows, fields).text.tobytes().splitlines()
    for n, written in enumerate(map(json.loads, lines)):
        (message,), _ = writer.messages([Event(ids[n], {}, None, None, fields[n])], rows[n : n + 1])
        assert list(written) == list(message)
        shares = [each["explanation"].pop("features") for each in (written, message)]
        assert (shares[0], len(shares[0])) == (pytest.approx(shares[1]), 1 if n == 1 else 2)
        assert written.pop("posteriors") == pytest.approx(message.pop("posteriors"))
        assert written == message
    assert (len(lines), len(writer.write([], rows[:0], []).text)) == (3, 0)

"""The five laws, over every family and mode, with the other options drawn at random."""

import gc
import math
import sys
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamnb import Refused
from streamnb.model.engine import Engine
from streamnb.model.input.columns import Columns
from streamnb.model.limits import MAX_MAGNITUDE, MAX_WEIGHT, MIN_WEIGHT
from streamnb.model.options import Options
from tests.model.samples import configurations, engine_of, learned

# For each of 18 configurations.
law = settings(max_examples=12)

other_options = st.fixed_dictionaries(
    {},
    optional={
        "half_life": st.sampled_from([0.5, 7, 200]),
        "reservoir": st.sampled_from([1, 3, 16]),
        "components": st.sampled_from([1, 2]),
        "bandwidth": st.just("scott"),
        "seed": st.integers(0, 2**63 - 1),
        "features": st.sampled_from([{"whole": "categorical"}, {"smooth": "kde"}]),
        "priors": st.just({"a": 5, "b": 3, "c": 1, "late": 1}),
    },
)


class Stream(NamedTuple):
    events: list
    labels: list
    weights: list

    def __getitem__(self, rows):
        return Stream(self.events[rows], self.labels[rows], self.weights[rows])


@st.composite
def streams(draw):
    """Long enough for evictions and refreshes, which drawing each value could not afford."""
    length = draw(st.sampled_from([1, 2, 5, 20, 90, 250]))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    labels = random.choice(["a", "b", "c"], length, p=[0.6, 0.3, 0.1]).tolist()
    if draw(st.booleans()):
        labels.sort()
    gaps, events = draw(st.sampled_from([0, 0.4])), []
    for row in range(length):
        late = row > length // 2
        if late and random.random() < 0.2:
            labels[row] = "late"
        shift = "abcl".index(labels[row][0])
        optional = {
            "whole": int(random.poisson(1 + shift)),
            "colour": f"colour {random.integers(2 + shift)}",
            "constant": 3.5,
            "added": float(random.standard_cauchy()) if late else None,
        }
        kept = {name: value for name, value in optional.items() if random.random() >= gaps}
        events.append(kept | {"smooth": shift + random.normal()})
    weights = random.choice(draw(st.sampled_from([[1.0], [0.0, 0.3, 1.0, 7.0]])), length).tolist()
    return Stream(events, labels, [1.0, *weights[1:]])


def posteriors(engine, events, exact=True):
    predictor = engine.predictor(exact=exact)
    return predictor.posteriors(predictor.encode(events)[0])


def as_columns(events):
    names = sorted({name for event in events for name in event}, reverse=True)
    return Columns({name: [event.get(name) for event in events] for name in names}, len(events))


@configurations()
@law
@given(other=other_options, stream=streams(), cuts=st.lists(st.integers(0, 250), max_size=6))
def test_batching_and_reloading_never_change_the_state(options, other, stream, cuts):
    """Kafka may re-batch a replay, so recovery depends on this."""
    engine = Engine(Options(**options, **other))
    edges = [0, *sorted(cut % (len(stream.events) + 1) for cut in cuts), None]
    for turn in range(len(edges) - 1):
        events, labels, weights = stream[edges[turn] : edges[turn + 1]]
        reordered = [dict(reversed(event.items())) for event in events]
        if turn == 2:
            for event in zip(reordered, labels, weights, strict=True):
                engine.learn_one(*event)
        else:
            batch = as_columns(events) if turn % 2 else reordered
            assert engine.learn(batch, labels, weights) == {}
        if turn % 3 != 1:
            engine = Engine.from_bytes(engine.to_bytes())
    assert engine.to_bytes() == engine_of(*stream, **options, **other).to_bytes()


@configurations()
@law
@given(
    other=other_options.filter(lambda other: "features" not in other),
    stream=streams(),
    name=st.sampled_from(["smooth", "whole", "constant", "added"]),
    scale=st.sampled_from([1e-30, 1e-6, 0.1, 1.0, 3.0, 1e12, 1e60]),
    shift=st.sampled_from([0.0, -7.3, 1000.0]),
)
def test_a_features_unit_and_origin_change_no_posterior(options, other, stream, name, scale, shift):
    moved = [
        event if event.get(name) is None else event | {name: (event[name] + shift) * scale}
        for event in stream.events
    ]
    before = posteriors(engine_of(*stream, **options, **other), stream.events)
    after = posteriors(engine_of(moved, stream.labels, stream.weights, **options, **other), moved)
    np.testing.assert_allclose(after, before, atol=1e-5)


extremes = st.floats(-MAX_MAGNITUDE, MAX_MAGNITUDE) | st.sampled_from([0.0, 1.0, 5e-324, 1e100])
extreme_events = st.fixed_dictionaries({"smooth": extremes}, optional={"added": extremes})
extreme_rows = st.tuples(
    extreme_events, st.sampled_from("abc"), st.sampled_from([MIN_WEIGHT, 1.0, MAX_WEIGHT])
)


@configurations()
@law
@given(
    other=other_options,
    stream=streams(),
    wild=st.lists(extreme_rows, min_size=1, max_size=12),
    alone=st.booleans(),
    queries=st.lists(extreme_events, max_size=5),
)
def test_posteriors_are_finite_and_sum_to_one(options, other, stream, wild, alone, queries):
    engine = Engine(Options(**options, **other))
    refusals = engine.learn(*map(list, zip(*wild, strict=True)))
    assert {why.reason for why in refusals.values()} <= {"bad_weight"}
    if not alone:
        engine.learn(*stream)
    engine = Engine.from_bytes(engine.to_bytes())
    for exact in (True, False):
        found = posteriors(engine, [*stream.events[:20], *queries, wild[0][0], {}], exact)
        assert (found >= 0).all()
        np.testing.assert_allclose(found.sum(axis=1), 1.0, atol=1e-12)


@pytest.mark.slow
@configurations()
@law
@given(other=other_options, stream=streams(), cut=st.integers(1, 250))
def test_predicting_never_changes_what_is_learned(options, other, stream, cut):
    engine = engine_of(*stream[:cut], **options, **other)
    predictor = engine.predictor(exact=True)
    rows, _ = predictor.encode([*stream.events, {"colour": "unseen", "unknown": 1}])
    first = predictor.posteriors(rows)
    predictor.explain(rows)
    engine.summary()
    engine.learn(*stream[cut:])
    assert engine.to_bytes() == engine_of(*stream, **options, **other).to_bytes()
    np.testing.assert_array_equal(predictor.posteriors(rows), first)


bad_rows = st.sampled_from(
    [
        ({"new": 1.0, "smooth": math.inf}, "c", 1.0),
        ({"new": "text", "smooth": b"twelve"}, "late", 1.0),
        ({"smooth": 1e200, "colour": "unseen"}, "a", 1.0),
        ({"smooth": 1.0, "colour": ["list"]}, "a", 1.0),
        ({"smooth": 1.0, "n" * 300: 1.0}, "a", 1.0),
        ({"smooth": "NA", "new": "null"}, "late", 1.0),
        ({"smooth": 1.0, "new": 1.0}, None, 1.0),
        ({"smooth": 1.0, "new": 1.0}, "late", -1.0),
        ({"smooth": 1.0}, "\ud800", 1.0),
    ]
)


@configurations()
@law
@given(other=other_options, stream=streams(), bad=bad_rows, place=st.integers(1, 250))
def test_a_refused_event_or_batch_leaves_no_trace(options, other, stream, bad, place):
    place = min(place, len(stream.events))
    spoiled = [[*good[:place], one, *good[place:]] for good, one in zip(stream, bad, strict=True)]
    engine = Engine(Options(**options, **other))
    assert list(engine.learn(*spoiled)) == [place]
    assert engine.to_bytes() == engine_of(*stream, **options, **other).to_bytes()

    model = learned(*stream[:1], **options, **other)
    before = model.__getstate__()
    with pytest.raises(Refused, match=f"row {place}: "):
        model.learn_many(*spoiled)
    assert model.__getstate__() == before


@pytest.mark.slow
@configurations()
@settings(max_examples=2)
@given(other=other_options, seed=st.integers(0, 2**32))
def test_memory_does_not_grow_with_the_number_of_events(options, other, seed):
    """Every number and every id is new, so nothing is saved by repeats."""
    random = np.random.default_rng(seed)
    other["half_life"] = 1000 if "half_life" in other else None  # A short one refreshes slowly.

    def learn(count):
        for _ in range(count // 4000):
            frame = {"smooth": random.normal(size=4000), "id": random.random(4000)}
            engine.learn(Columns(frame, 4000), random.choice(["a", "b"], 4000))
        return held_bytes(engine)

    other["features"] = {"id": "categorical"}
    engine = Engine(Options(**options, **other))
    assert learn(8000) * 1.2 > learn(16_000)


def held_bytes(engine):
    """The size of all that the engine keeps alive."""
    seen, pending, total = set(), [engine], 0
    while pending:
        thing = pending.pop()
        if id(thing) not in seen and not isinstance(thing, type):
            seen.add(id(thing))
            total += sys.getsizeof(thing)
            pending += [thing.base] if isinstance(thing, np.ndarray) else gc.get_referents(thing)
    return total

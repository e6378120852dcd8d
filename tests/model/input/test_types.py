"""How a feature's values decide its type, and what placeholders and flags mean in each type."""

from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamnb import NaiveBayes, Refused
from streamnb.model.engine import Engine
from streamnb.model.input.columns import Columns
from streamnb.model.input.values import Category
from streamnb.model.options import Options
from tests.harness.ordinary import (
    JUNK,
    STARTS,
    decided_by,
    postcodes,
    regions,
    starting_with,
    two_classes,
)
from tests.model.samples import FAMILIES, accuracy, engine_of, learned, opened

FIXTURES = Path(__file__).parents[2] / "fixtures"


def summary_of(model, name="x"):
    return next(feature for feature in opened(model).summary().features if feature.name == name)


@pytest.mark.parametrize("start", STARTS, ids=str)
@pytest.mark.parametrize("density", ["auto", "gaussian", "mixture", "kde"])
def test_odd_values_at_the_start_do_not_decide_the_type(density, start):
    model, later = learned(*starting_with(start), density=density), two_classes(seed=1)
    clean = learned(*two_classes(), density=density)
    assert summary_of(model).family == density
    assert model.class_counts == clean.class_counts
    assert np.mean(model.predict_many(later[0]) == clean.predict_many(later[0])) >= 0.99


def test_a_few_numbers_at_the_start_do_not_make_text_numeric():
    events, labels = decided_by(["red"], ["green"])
    model = learned([{"x": -1.5}] * 5 + events, ["a"] * 5 + labels)
    assert accuracy(model, events, labels) == 1


@pytest.mark.parametrize("start", [JUNK, [0], ["unknown"]], ids=str)
@pytest.mark.parametrize("spelled", [lambda time: time, datetime.isoformat])
def test_odd_values_at_the_start_do_not_hide_times(start, spelled):
    events, labels = decided_by(*([spelled(datetime(2026, 1, 5, hour))] for hour in (3, 15)))
    model = learned([{"x": x} for x in start] + events, ["a"] * len(start) + labels)
    assert (summary_of(model).family, accuracy(model, events, labels)) == ("time", 1)


@pytest.mark.parametrize("placeholder", ["NaN", "nan", " null", "NULL", "NA", "None", "-", "\\N"])
def test_a_later_placeholder_among_numbers_is_missing(placeholder):
    events, labels = two_classes()
    models = []
    for value in (placeholder, None):
        events[200]["x"] = value
        models.append(learned(events, labels))
    assert models[0].__getstate__() == models[1].__getstate__()
    event = {"x": placeholder, "noise": 1}
    assert models[0].predict_proba_one(event) == models[0].predict_proba_one({"noise": 1})


@pytest.mark.parametrize("word", ["twelve", False])
@pytest.mark.parametrize(("start", "needed"), [([], 16), (JUNK, 5 + 16 + 5 * 8)])
def test_a_numeric_feature_refuses_words_once_it_is_established(start, needed, word):
    event = {"x": word, "noise": 0.5}
    young = engine_of(*starting_with(start, needed - 1))
    assert young.predictor(exact=True).encode([event])[1] == young.learn([event], ["a"]) == {}
    established = engine_of(*starting_with(start, needed))
    assert established.predictor(exact=True).encode([event])[1][0].reason == "not_a_number"
    assert established.learn([event], ["a"])[0].reason == "not_a_number"


@pytest.mark.parametrize(
    "stream",
    [
        postcodes(),
        regions(),
        decided_by(["12e456", "7e999"], ["beef", "c0de"]),
        decided_by([1, 2], [3, "more"]),
    ],
    ids=["postcodes", "NA", "hex", "mostly numbers"],
)
def test_codes_are_categories_and_cost_no_event(stream):
    model = learned(*stream)
    assert model.class_counts == {"a": 200, "b": 200}
    assert accuracy(model, *stream) == 1
    assert summary_of(model).family == "categorical"


def test_na_is_learned_even_when_a_sorted_file_starts_with_nothing_else():
    events = [{"x": "NA", "k": row % 2} for row in range(100)]
    events += [event | {"x": "EU"} for event in events]
    assert accuracy(learned(events, labels := ["a"] * 100 + ["b"] * 100), events, labels) == 1


def test_null_is_a_category_only_where_the_feature_is_declared_categorical():
    events, labels = decided_by(["Null"], ["Smith"])
    assert accuracy(learned(events, labels, features={"x": "categorical"}), events, labels) == 1
    with pytest.raises(Refused, match="row 0: every feature is missing"):
        learned(events, labels)


FLAGS = [(True, False), (1, 0), (1.0, 0.0), ("True", "FALSE"), ("1", "0"), (np.True_, np.False_)]


@pytest.mark.parametrize("features", [None, {"x": "categorical"}])
@pytest.mark.parametrize(("yes", "no"), FLAGS)
def test_a_flag_is_one_value_however_it_is_spelled(yes, no, features):
    model = learned(*decided_by([yes], [no]), features=features)
    expected = model.predict_proba_many([{"x": yes}, {"x": no}])
    assert expected[0, 0] > 0.9 > 0.1 > expected[1, 0]
    for flags in FLAGS:
        found = model.predict_proba_many({"x": list(flags)})
        np.testing.assert_array_equal(found, expected)


def test_spellings_of_a_flag_may_be_mixed_from_the_start():
    for order in (FLAGS, FLAGS[::-1], FLAGS[1:] + FLAGS[:1]):
        stream = decided_by(*zip(*order, strict=True))
        assert accuracy(learned(*stream), *stream) == 1


def test_labels_keep_their_spelling_and_codes_are_shown_as_they_were_written():
    events = [{"x": code, "flag": code == 1} for code in (0, 1, 2)]
    model = learned(events * 2, ["True", 1, "NA"] * 2, features={"x": "categorical"})
    assert model.classes == ["1", "NA", "True"]
    assert summary_of(model).classes["1"].categories == {"1": 1}
    assert summary_of(model, "flag").classes["1"].categories == {"true": 1}


def test_a_format_1_model_keeps_its_types_and_matches_its_categories():
    """streamnb 0.1.0 wrote the file and gave these posteriors. Class a had these values."""
    model = NaiveBayes.load(FIXTURES / "model-v1-spellings.snb")
    spelled = {"flag": "True", "code": "1", "word": "null", "bit": 1}

    def chance(name, value):
        return model.predict_proba_one({name: value})["a"]

    found = [chance(*each) for each in spelled.items()]
    assert found == pytest.approx([0.568251712, 0.687651141, 0.568251712, 0.929514546])
    for _ in range(2):
        assert chance("word", "null") > chance("word", "unseen") > chance("word", "NaN")
        for name in ("flag", "code", "bit"):
            assert chance(name, True) == chance(name, spelled[name]) > chance(name, False)
        with pytest.raises(Refused, match="must be a number"):
            model.learn_one({"bit": "twelve"}, "a")
        model.learn_many([{"code": 1}, {"code": 0}] * 20, ["a", "b"] * 20)
        assert summary_of(model, "code").classes["a"].categories == {"1": 1}
        model.__setstate__(model.__getstate__())


ODD = [None, "NA", "null", "-", "word", "other", True, 0, 1, "7", 2.5, Category("3"), [], 1e200]
ODD += ["2026-01-31T09:30:00Z", datetime(2026, 1, 31, 22)]
runs = st.lists(st.tuples(st.sampled_from(ODD), st.sampled_from([1, 1, 2, 5, 17])), max_size=12)


@pytest.mark.slow
@pytest.mark.slow
@settings(max_examples=25)
@given(
    columns=st.fixed_dictionaries({"x": runs, "y": runs}),
    options=st.sampled_from([{}, {"half_life": 20}, FAMILIES["gaussian"] | {"calibrate": False}]),
    seed=st.integers(0, 2**32),
)
def test_types_depend_on_neither_batching_nor_reloading_nor_refusals(columns, options, seed):
    random, length = np.random.default_rng(seed), 70
    for name, own in columns.items():
        values = [value for value, repeats in own for _ in range(repeats)]
        columns[name] = (values + random.normal(size=length).tolist())[:length]
    events = [{name: own[row] for name, own in columns.items()} for row in range(length)]
    labels = random.choice(["a", "b", ""], length, p=[0.5, 0.45, 0.05]).tolist()
    weights = random.choice([1.0, 0.0], length, p=[0.9, 0.1]).tolist()

    alone, refused = Engine(Options(**options)), {}
    for row, event in enumerate(zip(events, labels, weights, strict=True)):
        before = alone.to_bytes()
        try:
            alone.learn_one(*event)
        except Refused as refusal:
            refused[row] = refusal.reason
            assert alone.to_bytes() == before
        alone = Engine.from_bytes(alone.to_bytes())
    for batch in (events, Columns(columns, length)):
        whole = Engine(Options(**options))
        assert {
            row: why.reason for row, why in whole.learn(batch, labels, weights).items()
        } == refused
        assert whole.to_bytes() == alone.to_bytes()

    model, kept = NaiveBayes(**options), [row for row in range(length) if row not in refused]
    if refused:
        with pytest.raises(Refused):
            model.learn_many(events, labels, weights)
    model.learn_many(*([each[row] for row in kept] for each in (events, labels, weights)))
    assert model.__getstate__() == alone.to_bytes()

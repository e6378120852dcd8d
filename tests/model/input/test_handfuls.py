"""No handful of records spoils a model for good, and a type does not depend on what came first."""

import pickle
from datetime import date
from ipaddress import ip_address
from uuid import UUID

import numpy as np
import pytest

from streamnb import History, NaiveBayes, Refused, SettingsError
from streamnb.model.engine import Engine
from streamnb.model.input.type_rules import is_card_number
from streamnb.model.limits import MAX_FEATURES
from streamnb.model.options import Options
from tests.harness.ordinary import decided_by, two_classes
from tests.model.samples import accuracy, learned, opened

pytestmark = pytest.mark.filterwarnings("ignore::streamnb.HealthWarning")
PLAIN = {"density": "gaussian", "calibrate": False}


def family(model, name="x"):
    return next(each.family for each in opened(model).summary().features if each.name == name)


def after(start, events, labels):
    return [{"x": x, "noise": 0.1} for x in start] + events, ["a"] * len(start) + labels


@pytest.mark.parametrize(
    "start",
    [
        ["pending"] * 19,
        ["pending"] * 20,
        ["pending"] * 12_000,
        ["pending", "error"] * 400,
        [f"test {n}" for n in range(40)],
        ["2026-03-02"] * 10,
    ],
    ids=lambda start: f"{len(start)} {start[-1]}",
)
@pytest.mark.parametrize("spelled", [float, lambda x: round(100 * x), str])
def test_words_first_do_not_make_numbers_categories(start, spelled):
    events, labels = two_classes(2000)
    events = [event | {"x": spelled(event["x"])} for event in events]
    model = learned(*after(start, events, labels), priors={"a": 1, "b": 1}, **PLAIN)
    assert family(model) == "gaussian"
    assert accuracy(model, [{"x": event["x"]} for event in events], labels) > 0.99


@pytest.mark.parametrize("start", [[0] * 50, [-1.5] * 50, [f"101{n}" for n in range(50)]], ids=str)
def test_stand_ins_or_codes_first_do_not_make_words_numbers(start):
    events, labels = decided_by(["red"], ["green"])
    assert accuracy(learned(*after(start, events, labels), **PLAIN), events, labels) == 1


def test_a_word_that_keeps_coming_among_numbers_is_missing_and_others_are_refused():
    events, labels = two_classes()
    events[::3] = [event | {"x": "pending"} for event in events[::3]]
    model = pickle.loads(pickle.dumps(learned(events, labels)))
    assert model.predict_proba_one(events[3]) == model.predict_proba_one(events[3] | {"x": None})
    assert accuracy(model, *two_classes(seed=1)) > 0.99
    with pytest.raises(Refused, match="must be a number"):
        model.learn_one({"x": "twelve"}, "a")


def test_a_burst_of_numbers_does_not_undo_learned_categories():
    events, labels = decided_by(["red"], ["green"], 2000)
    model = learned(events, labels, **PLAIN)
    model.learn_many(*two_classes(500))
    assert accuracy(model, events, labels) == 1


@pytest.mark.parametrize("spelled", [int, str, float])
def test_card_numbers_are_categories_and_other_long_numbers_are_not(spelled):
    numbers = np.random.default_rng(0).integers(4 * 10**15, 5 * 10**15, 3000).tolist()
    cards = [numbers[0] // 10 * 10, *filter(is_card_number, numbers)][:200]
    columns = {"x": list(map(spelled, cards)), "big": list(map(spelled, numbers[:200]))}
    model = learned(columns, ["a", "b"] * 100, **PLAIN)
    assert (family(model), family(model, "big")) == ("categorical", "gaussian")


JUNK_NAMES = [f"junk {n}" for n in range(MAX_FEATURES - 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flood",
    [
        [dict.fromkeys(JUNK_NAMES, 1)],
        [dict.fromkeys(JUNK_NAMES, "text")] * 3,
        [dict.fromkeys(JUNK_NAMES[n::90], 0.5) | {f"more {n}": 1} for n in range(90)],
    ],
    ids=["one event", "three events", "many events"],
)
def test_a_flood_of_names_does_not_shut_out_a_real_field(flood):
    events, labels = two_classes(300)
    stream = [{"noise": 0.5} | event for event in flood] + events, ["a"] * len(flood) + labels
    model, alone = learned(*stream, **PLAIN), Engine(Options(**PLAIN))
    assert sum(model.class_counts.values()) == len(flood) + 300
    assert accuracy(model, *two_classes(seed=1)) > 0.99
    for row, (event, label) in enumerate(zip(*stream, strict=True)):
        alone.learn_one(event, label, 1)
        alone = alone if row % 100 else Engine.from_bytes(alone.to_bytes())
    assert alone.to_bytes() == model.__getstate__()


@pytest.mark.parametrize("wild", [1.7e12, 1.7e9, 99_999_999])
@pytest.mark.parametrize("place", [1, 200])
def test_a_wild_weight_is_refused(wild, place):
    (events, labels), weights = two_classes(), np.ones(400)
    weights[place] = wild
    engine = Engine(Options())
    [(row, why)] = engine.learn(events, labels, weights).items()
    assert (row, why.reason) == (place, "bad_weight")
    weights[place] = 0
    assert engine.to_bytes() == learned(events, labels, weights).__getstate__()
    with pytest.raises(Refused, match="within a million times the mean so far, 1, got"):
        engine.learn_one(events[0], "a", wild)


def test_a_wild_first_weight_shows_at_the_second_event():
    with pytest.raises(Refused, match=r"row 1: .* the mean so far, 1.7e\+12, got 1;"):
        learned(*two_classes(3), [1.7e12, 1, 1])


@pytest.mark.parametrize("weights", [[1e15, 1e14], [1e-15, 1], [1, 1e4]], ids=str)
def test_weights_of_any_one_scale_are_learned(weights):
    model = learned(*two_classes(), weights * 200)
    assert model.class_counts == pytest.approx({"a": 200 * weights[0], "b": 200 * weights[1]})


@pytest.mark.parametrize(
    "names", [[UUID(int=7), UUID(int=8)], [ip_address("10.0.0.1"), ip_address("::1")]], ids=str
)
def test_an_identifier_is_its_text_as_a_category_a_label_and_a_key(names):
    model, texts = learned({"x": names * 30}, names * 30), list(map(str, names))
    assert pickle.dumps(model) == pickle.dumps(learned({"x": texts * 30}, texts * 30))
    history = History(features={"n": {"statistic": "count", "by": "x"}})
    assert history.extend_many({"x": [*names, *texts] * 5})["n"].tolist()[:4] == [0, 0, 1, 1]


def test_a_date_is_its_text_where_it_is_declared_a_category():
    model = learned(*decided_by([date(2026, 1, 1)], ["soon"]), features={"x": "categorical"})
    assert model.predict_one({"x": "2026-01-01"}) == "a"


def test_ambiguous_dates_stop_until_a_value_or_a_format_tells_the_order():
    stream = decided_by(["01/02/2016"], ["02/01/2016"])
    with pytest.raises(Refused, match=r"row 0: .* the day or the month; .* time_formats"):
        learned(*stream)
    told = learned(*after(["31/12/2015"], *stream))
    for model in (told, learned(*stream, time_formats={"x": "%d/%m/%Y"})):
        model = pickle.loads(pickle.dumps(model))
        mondays_and_saturdays = ["2016-02-01", "08/02/2016", "2016-01-02", "09/01/2016"]
        assert model.predict_many({"x": mondays_and_saturdays}).tolist() == [*"aabb"]


def test_a_model_that_has_learned_can_be_given_a_time_format():
    engine, stream = opened(learned(*two_classes())), decided_by([20160201], [20160102])
    engine.change(time_formats={"x": "%Y%m%d", "not yet met": "days"})
    engine = Engine.from_bytes(engine.to_bytes())
    assert engine.learn(*stream) == {}
    assert engine.predictor(exact=True).schema[1].family == "time"
    engine.change(features={"x": "categorical"})
    assert engine.options.time_formats == {"not yet met": "days"}


def test_a_time_format_must_agree_with_the_features_family():
    with pytest.raises(SettingsError, match="option features makes it kde"):
        NaiveBayes(time_formats={"x": "days"}, features={"x": "kde"})

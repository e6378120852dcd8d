"""Each finding names its feature and a remedy, comes once, and never comes for clean data."""

import base64
import warnings

import numpy as np
import pytest
from sklearn import datasets

from streamnb import HealthWarning, NaiveBayes
from streamnb.model.engine import Engine
from streamnb.model.health import Absences
from streamnb.model.options import Options
from tests.harness.ordinary import decided_by, postcodes, regions, two_classes
from tests.model.samples import learned, mixed_events

pytestmark = pytest.mark.filterwarnings("error::streamnb.HealthWarning")


def with_feature(value_of, count=400):
    events, labels = two_classes(count)
    return [event | {"f": value_of(row, event["x"])} for row, event in enumerate(events)], labels


def as_decimal(row, x):
    """How Kafka Connect writes a decimal of scale 2."""
    return base64.b64encode(round(x * 100).to_bytes(2, signed=True)).decode()


@pytest.mark.parametrize(
    ("stream", "options", "reason", "said"),
    [
        (with_feature(lambda row, x: f"id-{row}"), {}, "no_repeats", "feature 'f'.*leave out"),
        (with_feature(lambda row, x: f"id-{row}", 6000), {}, "no_repeats", "feature 'f'"),
        (with_feature(as_decimal), {}, "no_repeats", "feature 'f'.*decode"),
        (with_feature(lambda row, x: 7), {}, "one_value", "feature 'f'.*leave it out"),
        (with_feature(lambda row, x: "web"), {}, "one_value", "feature 'f'"),
        (
            with_feature(lambda row, x: x if row % 3 == 0 else ("low", "high")[row % 2]),
            {},
            "numbers_as_categories",
            "feature 'f'.*option features",
        ),
        (
            with_feature(lambda row, x: x if row != 5 else "twelve", 10),
            {},
            "mixed_types",
            "feature 'f'.*option features",
        ),
        (with_feature(lambda row, x: x if row > 30 else "pending"), {}, "mixed_types", "'f'"),
        (two_classes(6), {"costs": {"A": {"b": 5}}}, "absent_class", "class 'A'.*spelling"),
        (two_classes(), {"costs": {"a": {"fraud": 5}}}, "absent_class", "class 'fraud'"),
        (two_classes(), {"threshold": {"fraud": 0.1}}, "absent_class", "class 'fraud'"),
        (two_classes(), {"features": {"y": "kde"}}, "absent_feature", "feature 'y'"),
    ],
)
def test_a_fault_draws_one_warning_that_names_it(stream, options, reason, said):
    with pytest.warns(HealthWarning, match=said) as caught:
        model = learned(*stream, **options)
    [finding] = model.health()
    assert (finding.reason, [finding.message]) == (reason, [str(each.message) for each in caught])
    model.learn_many(*stream)


@pytest.mark.parametrize("present", [1, True])
def test_a_bag_of_words_draws_a_warning_only_where_presence_is_no_evidence(present):
    random, model = np.random.default_rng(0), NaiveBayes(calibrate=False)
    bags = [dict.fromkeys(map(str, random.choice(50, 3, False)), present) for _ in range(5000)]
    labels = random.integers(2, size=5000)
    with pytest.warns(HealthWarning, match="and 45 more, which therefore predicts") as caught:
        model.learn_many(bags, labels)
    assert [each.filename for each in caught] == [__file__]
    assert not learned(bags, labels).health()


def test_learning_one_event_at_a_time_warns_too():
    model = NaiveBayes()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for event, label in zip(*with_feature(lambda row, x: f"id-{row}"), strict=True):
            model.learn_one(event, label)
    assert [each.category for each in caught] == [HealthWarning]


@pytest.mark.parametrize(
    "stream",
    [
        two_classes(),
        two_classes(4),
        mixed_events(3000),
        postcodes(),
        regions(),
        decided_by([True], [False]),
        with_feature(lambda row, x: f"shop {row * 7919 % 3001}", 40_000),
        datasets.load_wine(return_X_y=True),
        datasets.load_breast_cancer(return_X_y=True),
    ],
)
def test_clean_data_draws_no_warning(stream):
    model = learned(*stream)
    model.predict_many(stream[0][:1000])
    assert model.health() == []


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("singly", [False, True])
def test_many_unseen_categories_draw_a_warning_when_scoring(compiled, singly):
    model = learned(*with_feature(lambda row, x: "red" if x > 3 else "green"))
    scorer = model.compile() if compiled else model
    scorer.predict_many(with_feature(lambda row, x: "red" if x > 3 else "green")[0])
    events, _ = with_feature(lambda row, x: "RED" if x > 3 else "green")
    with pytest.warns(HealthWarning, match="never learned in feature 'f'") as caught:
        list(map(scorer.predict_one, events)) if singly else scorer.predict_many(events)
    assert len(caught) == 1


def test_a_few_unseen_categories_or_new_ids_draw_none():
    model = learned(*with_feature(lambda row, x: "red" if x > 3 else "green"))
    model.predict_many(with_feature(lambda row, x: "red" if row % 10 else "blue")[0])
    with pytest.warns(HealthWarning, match="hardly ever repeats"):
        model = learned(*with_feature(lambda row, x: f"id-{row}"))
    assert len(model.predict_many(with_feature(lambda row, x: f"new-{row}")[0])) == 400


def test_a_keys_share_is_spared_the_finding_of_one_value_and_no_other():
    engine, (events, labels) = Engine(Options()), two_classes(400)
    engine.carry({"history": {"keys": ["card"]}})
    for row, event in enumerate(events):
        event |= {"card.city_share": 0.0, "card.shop_share": f"id-{row}", "market_share": 0.0}
    assert not engine.learn(events, labels)
    found = {each.reason: each.names for each in engine.health()}
    assert found == {"one_value": ("market_share",), "no_repeats": ("card.shop_share",)}


def test_a_lost_feature_is_found_in_events_that_come_one_at_a_time():
    absences, usual = Absences(200), {"x": 1.0, "y": 0.6}
    changes = [absences.count(usual, {"x": 1, "y": n % 2}, 1) for n in range(400)]
    assert (changes.index(True), sum(changes), absences.lost) == (199, 1, ["x"])
    assert (absences.count(usual, {}, 200), absences.lost) == (True, [])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_table_that_lacks_a_usual_column_draws_one_warning(compiled):
    random, model = np.random.default_rng(0), NaiveBayes(calibrate=False)
    columns = {name: random.normal(size=100) for name in ("a", "b", "rare")}
    columns["rare"][20:] = np.nan
    model.learn_many(columns, [0, 1] * 50)
    model = model.compile() if compiled else model
    with pytest.warns(HealthWarning, match="no column for feature 'b',") as caught:
        [model.predict_proba_many({"a": [1.0], " b": [1.0]}) for _ in range(2)]
    assert [it.filename for it in caught] == [__file__]

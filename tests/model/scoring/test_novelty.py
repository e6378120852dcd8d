import numpy as np
import pytest

from streamnb import NaiveBayes, NotReady
from tests.model.samples import blobs, learned

MODES = [{}, {"interactions": False}, {"calibrate": False, "smoothing": 0}]


@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize(("events", "features", "classes"), [(5000, 3, 2), (1200, 40, 10)])
def test_one_ordinary_event_in_a_hundred_is_flagged(options, events, features, classes):
    random = np.random.default_rng(0)
    centres = random.normal(size=(classes, features))
    model = learned(*blobs(random, events, centres), density="gaussian", **options)
    X, _ = blobs(random, 4000, centres)
    novelty = model.novelty_many(X)
    assert 0.004 < (novelty > 0.99).mean() < 0.025
    assert 0.42 < novelty.mean() < 0.58
    for feature in range(features):
        far = X[:1].copy()
        far[0, feature] = 40
        assert model.novelty_many(far) == 1.0


def test_ordinary_values_in_an_impossible_combination_are_novel():
    random = np.random.default_rng(0)
    X, y = blobs(random, 3000, np.array([[0.0, 0, 0], [0, 0, 2]]))
    X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
    model = learned(X, y)
    for each in (model, model.compile()):
        assert each.novelty_one({"x0": 1, "x1": -1, "x2": 0}) > 0.99
        assert each.novelty_one({"x0": 1, "x1": 1, "x2": 0}) < 0.7
        assert each.novelty_one({"x1": -1, "x2": 0}) < 0.9


def test_an_unseen_category_is_novel_but_a_new_id_is_not():
    random, model = np.random.default_rng(0), NaiveBayes(features={"id": "categorical"})
    colours = random.choice(["red", "green", "blue"], 900).tolist()
    events = [{"colour": colour, "id": f"e{n}"} for n, colour in enumerate(colours)]
    model.learn_many(events, random.integers(2, size=900))
    assert model.novelty_one({"colour": "mauve", "id": "new"}) > 0.99
    assert model.novelty_one({"colour": "red", "id": "new"}) < 0.9


def test_what_has_become_usual_is_no_longer_novel():
    random, centres = np.random.default_rng(0), np.array([[0.0, 0], [2, 0]])
    model, (X, _) = learned(*blobs(random, 20_000, centres)), blobs(random, 2000, centres + 8)
    assert (model.novelty_many(X) > 0.99).mean() > 0.99
    model.learn_many(*blobs(random, 1000, centres + 8))
    assert (model.novelty_many(X) > 0.99).mean() < 0.03


def test_it_needs_a_labelled_event():
    with pytest.raises(NotReady):
        NaiveBayes().novelty_one({"x": 1})


def with_codes(random, events, codes=50):
    y = random.integers(2, size=events)
    X = {"a": random.normal(size=events) + y, "b": random.normal(size=events)}
    return X | {"zip": [f"z{n}" for n in random.integers(codes, size=events)]}, y


@pytest.mark.parametrize("codes", [50, 10**9])
def test_a_missing_category_hides_no_outlier(codes):
    model = learned(
        *with_codes(np.random.default_rng(0), 2000, codes), features={"zip": "categorical"}
    )
    assert model.novelty_one({"a": 0.5, "b": 5}) > 0.99


def test_a_category_that_comes_late_makes_few_events_novel():
    random = np.random.default_rng(0)
    X, y = with_codes(random, 2000)
    model = learned({"a": X["a"], "b": X["b"]}, y)
    model.learn_many(*with_codes(random, 15))
    assert (model.novelty_many(with_codes(random, 2000)[0]) > 0.99).mean() < 0.03


def with_times(random, events, first_day=0):
    """One class comes at about 10:00 and the other at about 14:00."""
    y, days = random.integers(2, size=events), first_day + random.integers(3, size=events)
    hours = 24 * days + 10 + 4 * y + random.normal(size=events)
    return {"x": random.normal(size=events) + 4 * y, "when": 1_767_571_200 + 3600 * hours}, y


@pytest.mark.parametrize("options", MODES[:2])
def test_a_time_is_novel_only_if_it_is_another_class_s(options):
    random = np.random.default_rng(0)
    model = learned(*with_times(random, 3000), features={"when": "time"}, **options)
    for first_day in (0, 3):  # No later weekday has been learned.
        novelty = model.novelty_many(with_times(random, 4000, first_day)[0])
        assert 0.42 < novelty.mean() < 0.58
        assert 0.004 < (novelty > 0.99).mean() < 0.025
    assert model.novelty_one({"x": 0, "when": "2026-01-05T10:00"}) < 0.5
    assert model.novelty_one({"x": 0, "when": "2026-01-05T14:00"}) > 0.99

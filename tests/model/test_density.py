import numpy as np
import pandas as pd
import pytest

from streamnb import NaiveBayes, Refused


@pytest.fixture(scope="module", params=["auto", "gaussian", "mixture", "kde"])
def model(request):
    random, y = np.random.default_rng(0), np.arange(3000) % 3
    frame = pd.DataFrame(
        {
            "size": np.where(y == 2, np.nan, random.normal(5 * (y == 0))),
            "colour": np.where(random.random(3000) < np.where(y, 0.2, 0.7), "red", "blue"),
            "at": pd.to_datetime(random.integers(10**9, 2 * 10**9, 3000), unit="s"),
        }
    )
    model = NaiveBayes(request.param)
    model.learn_many(frame, np.array(["z", "a", "without"])[y])
    return model


def test_a_numbers_density_has_area_1_and_follows_the_order_of_classes(model):
    grid = np.linspace(-15, 20, 2001)
    curves = model.density("size", grid)
    np.testing.assert_allclose(np.trapezoid(curves, grid, axis=0), 1, atol=1e-3)
    means = np.trapezoid(curves * grid[:, None], grid, axis=0)
    assert dict(zip(model.classes, means, strict=True)) == pytest.approx(
        {"a": 0, "without": 2.5, "z": 5}, abs=0.2
    )
    np.testing.assert_array_equal(model.compile().density("size", grid), curves)


def test_a_category_gets_its_probability_and_a_missing_value_nan(model):
    found = model.density("colour", ["red", "blue", "unseen", None])
    expected = [[0.2, 0.2, 0.7], [0.8, 0.8, 0.3], [0, 0, 0], [np.nan] * 3]
    np.testing.assert_allclose(found, expected, atol=0.04)


@pytest.mark.parametrize("events", [2, 10, 1000])
def test_the_categories_of_a_class_share_a_probability_of_1(events):
    model = NaiveBayes()
    model.learn_many({"colour": ["red", "blue"] * (events // 2)}, ["a", "b"] * (events // 2))
    found = model.density("colour", ["red", "blue", "unseen"])
    np.testing.assert_allclose(found.sum(axis=0), 1)
    assert found[0, 0] > found[1, 0] > found[2, 0] > 0


def test_what_has_no_density_is_refused_by_name(model):
    for name in ("sise", "at"):
        with pytest.raises(ValueError, match=name):
            model.density(name, [1.0])
    with pytest.raises(Refused, match=r"row 1: .*'size'"):
        model.density("size", [1.0, [2]])


@pytest.mark.parametrize("family", ["auto", "kde"])
def test_the_density_of_a_crowded_feature_fades_beyond_its_values(family):
    values = np.random.default_rng(0).lognormal(0, 3, 2000)
    (model := NaiveBayes(density=family)).learn_many({"x": values}, ["a", "b"] * 1000)
    assert model.density("x", [1e9]).max() * 1e9 < 1e-3


def test_a_time_has_a_contribution_in_the_textbook_classifier():
    hours = np.arange(400) % 2 * 10 + np.random.default_rng(0).normal(0, 2, 400)
    times = np.datetime64("2026-01-05") + ((np.arange(400) % 7 * 24 + hours) * 3600).astype("m8[s]")
    (model := NaiveBayes(calibrate=False, smoothing=0)).learn_many({"t": times}, ["a", "b"] * 200)
    assert model.contributions()["t"] > 1

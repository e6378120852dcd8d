"""The incremental mixture, beside scikit-learn's batch EM and direct sums."""

import numpy as np
import pytest
from scipy import stats
from sklearn.mixture import GaussianMixture

from streamnb.model.densities import mixture
from tests.model.samples import TEXTBOOK, one_feature

PLAIN = {"density": "mixture"} | TEXTBOOK


def modes(random, count, number):
    """Well-separated modes of unequal width and size, one after the other."""
    which = np.sort(
        random.choice(number, count, p=np.arange(2, number + 2) * 2 / (number**2 + 3 * number))
    )
    return 15.0 * which + random.normal(size=count) * np.array([1, 0.3, 2, 0.7, 1, 1.5])[which]


@pytest.mark.slow
@pytest.mark.parametrize("in_turn", [False, True], ids=["shuffled", "in turn"])
@pytest.mark.parametrize(("number", "components"), [(2, 2), (3, 3), (3, 6), (6, 6)])
@pytest.mark.parametrize("smoothing", [0, 1])
def test_it_comes_close_to_batch_em(number, components, in_turn, smoothing):
    for seed in range(3):
        random = np.random.default_rng(seed)
        x, held_out = modes(random, 3000, number), modes(random, 3000, number)
        if not in_turn:
            random.shuffle(x)
        options = PLAIN | {"components": components, "smoothing": smoothing}
        found = np.log(one_feature({"a": x}, **options).density("x", held_out)).mean()
        batch = GaussianMixture(number, random_state=0).fit(x[:, None])
        assert found > batch.score(held_out[:, None]) - 0.05


def test_the_density_is_the_weighted_sum_of_its_components():
    engine = one_feature({"a": modes(np.random.default_rng(0), 500, 3)}, **PLAIN)
    bells = engine.predictor(exact=True).densities.fitted["mixture"].bells[0]
    grid = np.linspace(-20, 60, 200)
    shares = np.exp(bells["log_height"]) * bells["deviation"] * np.sqrt(2 * np.pi)
    expected = stats.norm.pdf(grid[:, None], bells["mean"], bells["deviation"]) @ shares
    assert shares.sum() == pytest.approx(1)
    np.testing.assert_allclose(engine.density("x", grid)[0], expected, rtol=1e-9)


def test_steps_and_merges_conserve_the_first_two_moments():
    x = np.random.default_rng(0).standard_t(2, size=2000)
    parts = one_feature({"a": x}, **PLAIN).statistics.records["components"][0]
    assert parts["count"].sum() == pytest.approx(len(x))
    assert parts["count"] @ parts["mean"] == pytest.approx(x.sum())
    assert parts["m2"].sum() + parts["count"] @ parts["mean"] ** 2 == pytest.approx(x @ x)


def test_an_ordinary_value_is_shared_out_by_responsibility():
    engine = one_feature({"a": modes(np.random.default_rng(0), 500, 2)}, **PLAIN)
    parts, value = engine.statistics.records["components"][0], 0.4
    before = parts.copy()
    engine.learn([{"x": value}], ["a"])
    typical = (before["m2"].sum() - before["m2"].max()) / before["count"].sum()
    deviations = np.sqrt((before["m2"] + typical) / (before["count"] + 1))
    shares = before["count"] * stats.norm.pdf(value, before["mean"], deviations)
    np.testing.assert_allclose(parts["count"] - before["count"], shares / shares.sum(), atol=1e-6)


def test_a_stray_value_does_not_merge_two_real_modes():
    x = np.random.default_rng(0).normal(np.tile([0, 15], 500))
    engine = one_feature({"a": [*x[:500], 1e3, *x[500:]]}, **PLAIN | {"components": 2})
    parts = engine.statistics.records["components"][0]
    assert len(parts) == 2 + mixture.SPARE
    assert not ((parts["mean"] > 4) & (parts["mean"] < 11)).any()


def test_one_component_is_the_gaussian():
    x, grid = {"a": np.random.default_rng(0).exponential(size=300)}, np.linspace(-3, 8, 50)
    single = one_feature(x, **PLAIN | {"components": 1}).density("x", grid)
    normal = one_feature(x, **PLAIN | {"density": "gaussian"}).density("x", grid)
    np.testing.assert_allclose(single, normal, rtol=1e-9)

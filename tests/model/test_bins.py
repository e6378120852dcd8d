import numpy as np
import pytest

from streamnb.jit import loop
from streamnb.model import bins


@loop
def locate(index, feature, values, found):
    bins.locate(index, feature, values, found)


@pytest.mark.parametrize(
    "draw",
    [
        lambda random: random.normal(size=300),
        lambda random: random.lognormal(0, 20, size=300),  # Most share one slot of the grid.
        lambda random: 1.7e9 + random.normal(size=300) * 1e-5,
        lambda random: random.normal(size=2),
        lambda random: np.array([3.0]),
    ],
)
def test_the_grid_finds_what_a_binary_search_finds(draw):
    random = np.random.default_rng(0)
    knots = np.unique(draw(random))
    index = bins.indexed([np.array([0.0, 1.0, np.inf]), np.append(knots, np.inf)])
    values = np.r_[draw(random), knots, np.nextafter(knots, -np.inf), -1e100, 1e100]
    along, found = np.append(values, np.nan), np.empty(len(values) + 1, np.uint32)
    locate(index, 1, along, found)
    np.testing.assert_array_equal(found[:-1] - 3, knots.searchsorted(values, "right").clip(1) - 1)
    places = np.interp(values, knots, np.arange(len(knots)))
    np.testing.assert_allclose(found[:-1] - 3 + along[:-1], places, atol=1e-9)
    assert np.isnan(along[-1])


def test_quantiles_pass_over_missing_values():
    rows = np.array([[4, np.nan, 0, 2], [np.nan] * 4, [3, 2, 1, 0]])
    np.testing.assert_array_equal(bins.quantiles(rows, 3), [[0, 2, 4], [np.nan] * 3, [0, 2, 3]])

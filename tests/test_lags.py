"""How long provisional labels wait, given the real labels so far."""

import numpy as np
import pytest

from streamnb.lags import STRATA, Lags, stratum

MIDDLES = (np.arange(STRATA) + 0.5) / STRATA


def tell(lags, start, stop, **delays):
    """An event a millisecond, whose classes take turns. Each has a range of delays."""
    draw, times = np.random.default_rng(start), np.arange(start, stop)
    names = np.array([*delays])[times % len(delays)].tolist()
    arrivals = times + [draw.integers(*delays[name]) for name in names]
    for at in np.argsort(arrivals, kind="stable")[: (arrivals < stop).sum()].tolist():
        lags.note(names[at], int(times[at]), int(arrivals[at]))
    return lags


@pytest.mark.parametrize("start", [Lags, lambda: Lags.guessed(9000)], ids=["new", "guessed"])
def test_the_lags_are_the_quantiles_of_the_delays(start):
    lags = tell(start(), 0, 20_000, fraud=(200, 1200))
    assert lags.by_stratum() == pytest.approx(200 + 1000 * MIDDLES, abs=100)


@pytest.mark.parametrize(("low", "high"), [(1, 20), (2000, 3000)])
def test_they_follow_a_change(low, high):
    lags = tell(tell(Lags(), 0, 9000, fraud=(200, 400)), 9000, 40_000, fraud=(low, high))
    assert lags.by_stratum() == pytest.approx(low + (high - low) * MIDDLES, abs=high / 10)


@pytest.mark.parametrize("first", [0, 5000], ids=["first", "later"])
@pytest.mark.parametrize("count", [1, 50])
def test_slow_labels_of_a_misspelt_class_do_not_last(first, count):
    lags = tell(Lags(), 0, first, fraud=(2, 9))
    for _ in range(count):
        lags.note("frod", first - 3000, first)
    assert max(tell(lags, first, first + 30_000, fraud=(2, 9)).by_stratum()) < 9


def test_a_prompt_class_does_not_shorten_the_lags():
    prompt = dict.fromkeys(("refund", "void", "test"), (1, 20))
    lags = tell(Lags(), 0, 30_000, fraud=(500, 1500), **prompt)
    assert [name for name in lags.classes if not lags.is_prompt(name)] == ["fraud"]
    assert lags.by_stratum()[1:] == pytest.approx(500 + 1000 * MIDDLES[1:], abs=150)


def test_a_flood_of_classes_takes_no_room():
    assert len(tell(Lags(), 0, 3000, **{f"c{n}": (1, 9) for n in range(999)}).classes) < 40


@pytest.mark.parametrize(("age", "is_early"), [(100, True), (1000, True), (3000, False)])
def test_labels_are_early_until_long_delays_have_had_time_to_show(age, is_early):
    assert tell(Lags(), 0, age, fraud=(200, 1200)).are_early(age) == is_early


def test_counted_ids_spread_over_the_strata():
    counts = np.bincount([stratum(f"p-{n}") for n in range(0, 32_000, 10)], minlength=STRATA)
    assert 60 < counts.min() <= counts.max() < 140

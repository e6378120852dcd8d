"""Simulated payments that are nine times as many at noon as at midnight, with late chargebacks."""

import numpy as np

SHARE = 0.1


def by_day_and_night(days, seed, a_day=10_000, longest=3, halves_at=np.inf):
    """Each payment's day, one weak feature, whether it is fraud, and when that would be known."""
    draw = np.random.default_rng(seed)
    times = np.sort(draw.uniform(0, days, round(1.8 * a_day * days)))
    times = times[1.8 * draw.random(len(times)) < 1 - 0.8 * np.cos(2 * np.pi * times)]
    is_fraud = draw.random(len(times)) < np.where(times < halves_at, SHARE, SHARE / 2)
    arrivals = times + draw.uniform(longest / 5, longest, len(times))
    return times, draw.normal(is_fraud).round(3), is_fraud, arrivals

"""Simulated card payments. Fraud comes in bursts that are unusual mostly for their own card."""

from typing import NamedTuple

import numpy as np

from streamnb.jit import Flags, Ints

DAY = 86_400
DAYS = 30
# The `[history]` table of docs/history.md.
HISTORY = {
    "time": "time",
    "drop": ["card"],
    "features": {
        "recent": {"statistic": "count", "by": "card", "half_life": "1h"},
        "gap": {"statistic": "since_last", "by": "card"},
        "usual": {"statistic": "deviation", "of": "amount", "by": "card", "log": True},
        "here": {"statistic": "count", "by": ["card", "country"]},
    },
}
_COUNTRIES = np.array(["US", "GB", "DE", "FR", "BR", "IN", "JP", "NL"])
_PAYMENTS_PER_CARD, _PAYMENTS_PER_BURST, _BURST = 50, 800, 4
_SHARE_ABROAD, _SHARE_REPEATED = 0.04, 0.08


class Payments(NamedTuple):
    """In order of time, which is in seconds since 1970."""

    events: list[dict[str, object]]
    times: Ints
    is_fraud: Flags


def simulate(count: int, start: int) -> Payments:
    """`count` payments over the DAYS from `start`, which should be a midnight."""
    random = np.random.default_rng(0)
    holders = max(count // _PAYMENTS_PER_CARD, 2)
    usual, home = random.normal(3.4, 0.9, holders), random.integers(len(_COUNTRIES), size=holders)
    cards = random.integers(holders, size=count)
    hours = random.normal(15, 4, count) % 24
    times = DAY * random.integers(DAYS, size=count) + 3600 * hours
    repeats = np.flatnonzero(random.random(count - 1) < _SHARE_REPEATED)
    cards[repeats] = cards[repeats + 1]  # A second shop on the same trip.
    times[repeats] = times[repeats + 1] + random.exponential(1800, len(repeats))
    sizes = random.normal(usual[cards], 0.5)
    elsewhere = random.integers(len(_COUNTRIES), size=count)
    countries = np.where(random.random(count) < _SHARE_ABROAD, elsewhere, home[cards])

    bursts = min(max(count // _PAYMENTS_PER_BURST, 10), count // (4 * _BURST))
    fraud = np.arange(bursts * _BURST).reshape(bursts, _BURST)
    begins = (np.arange(bursts) + random.random(bursts)) * DAYS * DAY / max(bursts, 1)
    cards[fraud] = cards[fraud[:, :1]]
    times[fraud] = begins[:, None] + random.exponential(600, fraud.shape).cumsum(axis=1)
    sizes[fraud] = random.normal(usual[cards[fraud]] + 1, 0.7)
    countries[fraud] = elsewhere[fraud[:, :1]]

    order = np.argsort(times)
    seconds = start + np.minimum(times[order].astype(np.int64), DAYS * DAY - 1)
    columns = {
        "time": np.datetime_as_string(seconds.astype("M8[s]"), timezone="UTC").tolist(),
        "card": [f"c-{card}" for card in cards[order].tolist()],
        "country": _COUNTRIES[countries[order]].tolist(),
        "amount": np.exp(sizes[order]).round(2).tolist(),
    }
    events = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return Payments(events, seconds, order < fraud.size)

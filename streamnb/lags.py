"""When provisional labels are learned: as long after their events as real labels are.

Were they learned at once, the newest events would all have the default label. A model would learn
that of whatever marks an event as new, such as its hour, and changes of traffic would move its
level. So each event falls in a stratum by its id, and waits for that stratum's quantile of the real
labels' delays. The joiner and the replay of a file both do this. Times are in milliseconds.
"""

import math
import zlib
from bisect import insort
from typing import NamedTuple, Self

from msgspec import Struct

STRATA, _EACH = 32, 8  # The sample has so many delays for each stratum.
_SAMPLE = STRATA * _EACH
# The sample remembers this many of its longest delays, or if less this share of the stream's age,
# since a young stream has shown only its short delays. But it remembers at least so many labels.
_DELAYS, _OF_AGE, _FEWEST = 2.0, 0.5, 64.0
# The delays are known once the stream is this many times as old as this quantile of them.
_KNOWN, _LONG = 2, 0.9
_GUESSED = 8.0  # What a guess is worth, in labels.
# A class's mean delay is over this many labels. Others wait for it once it has had half of them.
_LATELY = 16
_MOST_CLASSES = 32
_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly, and need no random state.


def stratum(id_: str) -> int:
    """Not by time, or events with coarse timestamps would have their turns in lumps."""
    return zlib.crc32(id_.encode()) % STRATA


class _Class(NamedTuple):
    delay: float
    labels: int
    latest: int


class Lags(Struct):
    """A sorted sample of recent delays. Until a real label has come, there is no lag."""

    sample: list[int] = []
    labels: float = 0.0  # How many the sample stands for.
    drawn: float = 0.0  # How many of its delays have given way to newer ones.
    first: int | None = None  # The time of the earliest event that got a label.
    latest: int = 0  # When the latest label came.
    classes: dict[str, _Class] = {}

    @classmethod
    def guessed(cls, delay: int) -> Self:
        return cls([delay] * _SAMPLE, _GUESSED)

    def limit(self, window: int) -> None:
        self.sample = [min(it, window) for it in self.sample]

    def by_stratum(self) -> list[int]:
        return self.sample[_EACH // 2 :: _EACH] or [0] * STRATA

    def are_early(self, clock: int) -> bool:
        """Whether longer delays may be still to show, so that the share of real labels is off."""
        if self.first is None:
            return True
        return clock - self.first < _KNOWN * self.sample[int(_LONG * _SAMPLE)]

    def is_prompt(self, label: str) -> bool:
        """Whether this class's labels come much sooner than another's. They then wait as well."""
        own = self.classes[label].delay if label in self.classes else math.inf
        return any(2 * own < it.delay for it in self.classes.values() if 2 * it.labels >= _LATELY)

    def note(self, label: str, happened: int, arrived: int) -> bool:
        """With a real label that is not the default. Returns whether the sample has changed."""
        delay = max(arrived - happened, 0)
        self.sample = sample = self.sample or [delay] * _SAMPLE
        mean, count, _ = self.classes.pop(label, (0.0, 0, 0))
        count = min(count + 1, _LATELY)
        # A class that has stopped coming, such as a misspelt one, must not hold up the others.
        others = [*self.classes.items()][-_MOST_CLASSES:]
        self.classes = {name: it for name, it in others if arrived - it.latest <= 4 * it.delay}
        self.classes[label] = _Class(mean + (delay - mean) / count, count, arrived)
        if self.is_prompt(label):
            return False
        self.first = happened if self.first is None else min(self.first, happened)
        memory = max(min(_DELAYS * sample[-1], _OF_AGE * (arrived - self.first)), 1.0)
        kept = self.labels * math.exp(min(self.latest - arrived, 0) / memory)
        self.labels, self.latest = max(kept, min(self.labels, _FEWEST)) + 1, arrived
        turns = range(int(self.drawn), int(self.drawn + _SAMPLE / self.labels))
        self.drawn += _SAMPLE / self.labels
        for turn in turns:
            del sample[int(turn * _GOLDEN % 1 * _SAMPLE)]
            insort(sample, delay)
        return bool(turns)

"""How long a file's labels took, and so how many had yet to come when the file was made.

Under a default label, a young event that has it may only be waiting for its real one. If a share F
of real labels come within that event's age, keeping the same share of default labels puts the two
back in proportion. Times are in milliseconds.
"""

import math
import sys
import zlib
from collections import Counter
from itertools import compress

import numpy as np

from streamnb.evaluation.schedule import Schedule
from streamnb.files.chunk import Chunk
from streamnb.jit import Flags, Floats

_MINUTE, _FEWEST_AT_RISK = 60_000, 5


class Delays:
    """`add` all of a file, `fit`, and then `draw` for its events in time order."""

    schedule: Schedule

    def __init__(self) -> None:
        self._joined, self._labels = [np.zeros((3, 0))], list[str]()
        self._minutes = Counter[float]()
        self._delays, self._shares, self._end = np.zeros(1), np.ones(1), math.inf
        self.prompt = list[str]()  # The classes whose labels mostly came much sooner than others.
        self._random = np.random.default_rng(0)

    def add(self, chunk: Chunk, happened: Floats, arrivals: Floats, is_real: Flags) -> None:
        self._minutes.update((happened // _MINUTE).tolist())
        self._labels += map(sys.intern, map(str, compress(chunk.labels, is_real)))
        ids = [zlib.crc32(str(it).encode()) for it in compress(chunk.ids, is_real)]
        self._joined.append(np.array([ids, happened[is_real], arrivals[is_real]]))

    def fit(self, end: float, *, is_whole: bool) -> None:
        """A long delay shows only on old events, which Lynden-Bell's estimate (1971) allows for."""
        order = np.argsort((joined := np.hstack(self._joined))[2], kind="stable")
        # Of an event's rows, that with its first label.
        rows = order[np.sort(np.unique(joined[:2, order], return_index=True, axis=1)[1])]
        labels, (_, happened, arrivals) = np.array(self._labels, object)[rows], joined[:, rows]
        self.schedule = Schedule(labels, happened, arrivals)
        prompt = Counter(labels[self.schedule.are_prompt(labels, arrivals)])
        self.prompt = [it for it, count in Counter(labels).items() if 2 * prompt[it] > count]
        happened, arrivals = (it[~np.isin(labels, self.prompt)] for it in (happened, arrivals))
        if not len(happened):
            return
        delays, ages = np.sort(arrivals - happened), np.sort(end - happened)
        self._delays, self._shares = np.append(0.0, delays), np.linspace(0.0, 1.0, len(delays) + 1)
        at_risk = np.arange(1, len(delays) + 1) - ages.searchsorted(delays)
        factors = np.where(at_risk < _FEWEST_AT_RISK, 1.0, 1 - 1 / at_risk)
        shares = np.append(np.cumprod(factors[::-1])[::-1], 1.0)
        # Labels that come in batches mislead the estimate, so check it. If labels are missing, the
        # later half of the real ones is spread over that many more events, give or take chance.
        minutes, sizes = np.array([*self._minutes.items()]).T
        unsettled = sizes @ (1 - shares[delays.searchsorted(end - _MINUTE * minutes, "right")])
        surplus = sizes @ np.sign(minutes - np.median(happened) // _MINUTE)
        if not is_whole and unsettled <= surplus + 3 * sizes.sum() / math.sqrt(len(delays)):
            self._shares, self._end = shares, end

    def draw(self, happened: Floats) -> tuple[Floats, Flags]:
        """When a real label might have come for each event, and whether the file would have it."""
        ranks = self._shares.searchsorted(self._random.random(len(happened)), "right")
        arrivals = happened + self._delays[ranks]
        return arrivals, arrivals <= self._end

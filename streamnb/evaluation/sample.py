"""A uniform sample of each numeric feature, to draw beneath its fitted densities."""

import numpy as np

from streamnb._jit import Floats
from streamnb.files.chunk import Chunk

_MOST_PER_FEATURE, _MOST_IN_ALL = 20_000, 2_000_000
_KEY, _VALUE, _CLASS = range(3)


class Sample:
    """Each value draws a random key, and those with the lowest keys are kept."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._classes: dict[object, int] = {}
        self._kept: dict[str, Floats] = {}

    def add(self, chunk: Chunk) -> None:
        keys = self._random.random(len(chunk))
        classes = [self._classes.setdefault(label, len(self._classes)) for label in chunk.labels]
        width = len(self._kept.keys() | chunk.features.columns.keys())
        room = min(_MOST_PER_FEATURE, _MOST_IN_ALL // width)
        for name, column in chunk.features.columns.items():
            if isinstance(column, np.ndarray):
                new = np.column_stack([keys, column, classes])[~np.isnan(column)]
                kept = np.concatenate([self._kept.get(name, new[:0]), new])
                if len(kept) > room:
                    kept = kept[np.argpartition(kept[:, _KEY], room)[:room]]
                self._kept[name] = kept

    def values(self, feature: str, label: str) -> Floats:
        kept = self._kept.get(feature, np.empty((0, 3)))
        return np.asarray(kept[kept[:, _CLASS] == self._classes.get(label, -1), _VALUE])

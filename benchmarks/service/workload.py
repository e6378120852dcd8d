"""The events of every measurement. With 10 features one is about 180 bytes of JSON."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from benchmarks.generated import interacting
from streamnb import NaiveBayes

PARTITIONS = 4
TRAINING_EVENTS = 20_000
_POOL = 50_000

Event = dict[str, Any]


class Workload(NamedTuple):
    features: int = 10
    classes: int = 3
    nested: bool = False

    @property
    def names(self) -> list[str]:
        return [f"x{column}" for column in range(self.features)]

    def examples(self, count: int, seed: int = 0) -> list[tuple[Event, str]]:
        rows, labels = interacting(count, self.features, self.classes, seed)
        return [
            (dict(zip(self.names, row, strict=True)), f"c{label}")
            for row, label in zip(rows.round(7).tolist(), labels.tolist(), strict=True)
        ]

    def model(self, **options: Any) -> NaiveBayes:
        model = NaiveBayes(**options)
        features, labels = zip(*self.examples(TRAINING_EVENTS), strict=True)
        model.learn_many(np.array([list(each.values()) for each in features]), labels)
        return model

    def values(self, count: int) -> Iterator[bytes]:
        """Events numbered from 0, whose features come round again from a pool."""
        pool = [
            msgspec.json.encode(self._shaped(features)).replace(b"ID", b"e%d")
            for features, _ in self.examples(min(count, _POOL), seed=1)
        ]
        return (pool[number % len(pool)] % number for number in range(count))

    def mapping(self) -> str:
        """The TOML that fits the nested shape."""
        lines = ["[mapping]", 'id = "meta.ref"', "[mapping.features]"]
        lines += [f'{name} = "payment.{name}"' for name in self.names[:4]]
        lines += [f'{name} = "device.risk.{name}"' for name in self.names[4:-2]]
        lines += [f'{name} = "items[{n}].price"' for n, name in enumerate(self.names[-2:])]
        return "\n".join(lines)

    def _shaped(self, features: Event) -> Event:
        if not self.nested:
            return {"id": "ID", "features": features}
        pairs = list(features.items())
        return {
            "meta": {"ref": "ID"},
            "payment": dict(pairs[:4]),
            "device": {"risk": dict(pairs[4:-2])},
            "items": [{"price": value} for _, value in pairs[-2:]],
        }

"""What one transaction did. It reaches the metrics only if the transaction commits."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from streamnb.jit import Floats, Ints, kernel
from streamnb.model.scoring.exact import Predictor


@dataclass
class Counts:
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)  # And their reasons.
    examples: dict[str, str] = field(default_factory=dict)  # A message for each reason.
    predictions: Counter[str] = field(default_factory=Counter)
    missing: Counter[str] = field(default_factory=Counter)
    timestamps: list[Ints] = field(default_factory=list)
    novelty: list[Floats] = field(default_factory=list)

    def count(self, outcome: str, records: int = 1, reason: str = "") -> None:
        if records:
            self.outcomes[outcome, reason] += records

    def count_scored(
        self, predictor: Predictor, rows: Floats, predictions: Ints, timestamps: Ints
    ) -> dict[str, int]:
        """Returns how many of the rows lack each feature."""
        by_class = np.bincount(predictions, minlength=len(predictor.classes)).tolist()
        self.predictions.update(dict(zip(predictor.classes, by_class, strict=True)))
        missing = dict(zip(predictor.features, count_missing(rows).tolist(), strict=True))
        self.missing.update(missing)
        self.timestamps.append(timestamps.copy())
        return missing


@kernel
def count_missing(rows: Floats) -> Ints:
    counts = np.zeros(rows.shape[1], np.int64)
    for row in rows:
        for column, value in enumerate(row):
            counts[column] += np.isnan(value)
    return counts

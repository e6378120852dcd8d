"""All that a model remembers, which is exactly what a model file holds, and edits to it."""

from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np

from streamnb.errors import SettingsError
from streamnb.jit import Ints
from streamnb.model.densities.statistics import Statistics
from streamnb.model.file.storage import ArrayReader, Document, check_names, require, seal
from streamnb.model.input.values import shown
from streamnb.model.input.vocabulary import DROPPED, Vocabulary
from streamnb.model.limits import COUNT
from streamnb.model.options import Options
from streamnb.model.replacements import Replacements
from streamnb.model.samples import RECENT, CommonValues, RecentEvents
from streamnb.model.weights.calibration import Calibration

DECISIONS = ("threshold", "budget", "costs", "priors")
CHANGEABLE = (*DECISIONS, "features", "time_formats")
BUDGET_BINS = 1502


class State:
    def __init__(self, options: Options) -> None:
        self.vocabulary, self.statistics = Vocabulary(options), Statistics(options)
        self.common = CommonValues(self.statistics)
        self.recent = RecentEvents("recent", RECENT, self.statistics)
        self.calibration = Calibration(self.statistics, self.recent) if options.calibrate else None
        parts = self.statistics, self.common, self.recent, self.calibration  # In order of need.
        self._parts = [part for part in parts if part is not None]
        self.replacements = Replacements()
        self.budget_counts = np.zeros(0)  # Empty until `budget` has counted any events.
        self.job: dict[str, Any] | None = None  # What it learned under, as `Job.stored` gives it.
        self.origin = ""  # Shared with the history file that was made beside the model, if any.
        self.shelved: set[str] = set()  # Dropped only since its own job does not have them.
        self.restart([])

    @property
    def options(self) -> Options:
        return self.statistics.options

    @property
    def events(self) -> int:
        return self.statistics.events

    @property
    def features(self) -> list[str]:
        return [it.name for it in self.vocabulary.features if not it.name.startswith(DROPPED)]

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted(self.vocabulary.classes))

    @property
    def class_counts(self) -> dict[str, float]:
        """The weight learned for each class, never decayed. A replaced label does not count."""
        return self._tallied("total")

    @property
    def class_events(self) -> dict[str, int]:
        """The events learned for each class, whatever their weight."""
        return {name: round(count) for name, count in self._tallied("seen").items()}

    def class_numbers(self) -> Ints:
        """Each class's number, in order of name, as a predictor has them."""
        return np.array([number for _, number in sorted(self.vocabulary.classes.items())], np.int64)

    def carry(self, job: dict[str, Any] | None, origin: str | None = None) -> None:
        """Keep `job` with the model from now on, and never learn what its history drops."""
        self.drop(((job or {}).get("history") or {}).get("drop", ()))
        self.job, self.origin = job, self.origin if origin is None else origin

    def drop(self, names: Collection[str], shelved: Collection[str] = ()) -> None:
        """Forget these features, and pass over them until the option `features` names them.

        Those that are among `shelved` may be brought back by a job too, unless dropped before.
        """
        self.shelved -= {*names} - {*shelved}
        self.shelved |= {*names}.intersection(shelved) - self.vocabulary.dropped
        if names := sorted({*names} - self.vocabulary.dropped):
            parts = msgspec.structs.asdict(self.options)
            for option in ("features", "time_formats"):
                said = parts[option] or {}
                parts[option] = {name: said[name] for name in said if name not in names} or None
            self.statistics.options = Options(**parts)
            self.vocabulary.redeclare(self.options, [])
            self.restart([n for n in map(self.vocabulary.drop, names) if n is not None])

    def change(self, **changes: Any) -> None:
        """Set any of `CHANGEABLE`; or else raise and change nothing.

        None clears an option. Each feature in `features` or `time_formats` starts afresh. A name
        that the model has not met is more likely misspelt than early, so it is refused.
        """
        if fixed := sorted(changes.keys() - {*CHANGEABLE}):
            raise SettingsError(
                f"option {fixed[0]} is fixed when a model is made; "
                f"only {', '.join(CHANGEABLE)} can change"
            )
        old, vocabulary, classes = self.options, self.vocabulary, self.vocabulary.classes
        asked = Options(features=changes.get("features"), time_formats=changes.get("time_formats"))
        given, formats = asked.features or {}, asked.time_formats or {}
        parts = msgspec.structs.asdict(old)
        if changes.get("threshold") or changes.get("budget"):  # Either replaces the other.
            parts |= {"threshold": None, "budget": None}
        parts |= {name: None if value == {} else value for name, value in changes.items()}
        parts["features"] = (old.features or {}) | given or old.features
        kept = {name: it for name, it in (old.time_formats or {}).items() if name not in given}
        parts["time_formats"] = kept | formats or None
        new = Options(**parts)

        for name, named in (new.named_classes | {"priors": {*(new.priors or ())}}).items():
            _require_known(name, named if name in changes else set(), "classes", classes)
        # Times that need a format were refused, so the model may not have met their feature.
        named = given.keys() - formats - vocabulary.dropped
        _require_known("features", named, "features", self.features)
        if new.priors and (missing := sorted(classes.keys() - new.priors.keys())):
            raise SettingsError(f"option priors must name every class, and lacks {shown(missing)}")

        if new.budget != old.budget or "priors" in changes:
            self.budget_counts = np.zeros(0)
        self.statistics.options, restarted = new, [it for it in given if it in vocabulary.numbers]
        vocabulary.redeclare(new, restarted)
        self.restart([vocabulary.numbers[name] for name in restarted])

    def restart(self, features: list[int]) -> None:
        """Start these features afresh, and give all the families that the vocabulary now has."""
        for number in (it for it in features if it < self.statistics.features):
            self.budget_counts = np.zeros(0)
            for part in self._parts:
                part.forget(number)
        self.statistics.admit(self.vocabulary.features, len(self.vocabulary.classes))

    def to_bytes(self) -> bytes:
        arrays = {name: array for part in self._parts for name, array in part.arrays().items()}
        arrays |= {"budget.counts": self.budget_counts} if len(self.budget_counts) else {}
        spellings = list(self.common.named(range(self.statistics.features)).items())
        names = list(self.vocabulary.classes), self.vocabulary.features, spellings
        document = Document(self.options, self.events, *names, {}, self.statistics.adaptive)
        document.put(arrays)
        document.job, document.origin = self.job, self.origin
        document.dropped = sorted(self.vocabulary.dropped)
        document.shelved = sorted(self.shelved & self.vocabulary.dropped)
        document.replacements = [*self.replacements.items()]
        return seal(document)

    def restore(self, document: Document) -> None:
        """Take all that is in a document of the newest format, and check it."""
        vocabulary, statistics = self.vocabulary, self.statistics
        reader = ArrayReader(document.arrays)
        check_names(document, vocabulary)
        vocabulary.classes = {name: number for number, name in enumerate(document.classes)}
        for feature in document.features:
            vocabulary.put(feature._replace(declared=feature.name in (self.options.features or ())))
        for name in document.dropped:
            require(vocabulary.drop(name) is None, "a dropped feature is in use")
        self.job, self.origin, statistics.events = document.job, document.origin, document.events
        self.common.spellings, self.shelved = dict(document.spellings), {*document.shelved}
        self.replacements.update(document.replacements)
        statistics.is_provisional = bool(self.replacements)
        statistics.adaptive &= document.adaptive
        self.restart([])
        for part in self._parts:
            part.restore(reader)
        if "budget.counts" in reader.unread:
            self.budget_counts = reader.take("budget.counts", float, BUDGET_BINS, within=COUNT)
        require(not reader.unread, "it has arrays that belong to no model")
        by_feature = dict(zip(vocabulary.numbers, statistics.seen().tolist(), strict=True))
        vocabulary.count(self.events, float(statistics.tallies["total"].sum()), by_feature)

    def _tallied(self, field: str) -> dict[str, float]:
        totals = self.statistics.tallies[field][self.class_numbers()].tolist()
        counts = dict(zip(self.classes, totals, strict=True))
        for (_, replaced), tally in self.replacements.items():
            if replaced in counts:
                counts[replaced] = max(counts[replaced] - getattr(tally, field), 0.0)
        return counts


def _require_known(option: str, names: set[str], what: str, known: Collection[str]) -> None:
    if known and (unknown := sorted(names - {*known})):
        raise SettingsError(
            f"option {option} names {shown(unknown)}, but the model's {what} are "
            f"{shown(sorted(known))}"
        )

"""Signs that a feature or an option is not read as it was meant. None of them stops anything."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import compress

import numpy as np
from msgspec import Struct

from streamnb.jit import Floats, Ints
from streamnb.lanes import padded
from streamnb.model.densities.statistics import Densities
from streamnb.model.input import values
from streamnb.model.input.feature import Feature
from streamnb.model.input.type_rules import WORDS_TO_LEAD, is_card_number
from streamnb.model.scoring import compiled
from streamnb.model.scoring.exact import Predictor
from streamnb.model.state import State

# The values, or events, that it takes to judge by.
ENOUGH = 200
# A model is examined whenever its events have doubled, and at least this often.
LONGEST_INTERVAL = 50_000
# Scored events are sampled whenever they have grown by a quarter, and at least this often.
SAMPLE_EVENTS, SAMPLE_SECONDS = 500_000, 10.0

MESSAGES = {
    "scored_exactly": (
        "no room in the compiled tables for {}, so each such value is scored exactly, which is far "
        "slower; use fewer features or classes, or the gaussian kernel"
    ),
    "mixed_types": (
        "values of different types in {}, of which the fewer may be read as missing; "
        "mend those, or give the family in the option features"
    ),
    "numbers_as_categories": (
        "numbers are read as categories in {}, which has much text too; send null in place of that "
        "text and give a family such as auto in the option features, or categorical for codes"
    ),
    "no_repeats": (
        "text that hardly ever repeats in {}, which so far can predict little; leave out an id, "
        "decode an encoded number, and split free text into features"
    ),
    "one_value": (
        "one value only so far in {}, which therefore predicts nothing; "
        "check its source, send 0 where it does not apply, or leave it out"
    ),
    "unseen_categories": (
        "many events to score have a category that was never learned in {}, which then counts for "
        "nothing; spell it as the labelled events do, or learn from newer ones"
    ),
    "no_room": (
        "the model is full, so a new name is learned only in the place of a rare one, "
        "as with {}; check that no value is sent as a name"
    ),
    "awaits_labels": (
        "late labels have yet to catch up with the new {}, which counts for little until they do"
    ),
    "gone_missing": (
        "events to score have stopped bringing {}, so posteriors are off; if a field was renamed, "
        "list both paths under [mapping], and if it is gone, give `model set --drop`"
    ),
    "no_column": "there is no column for {}, so posteriors are off; use the names that it learned",
    "twin_classes": "{} seem to spell one label in two ways; merge them in [mapping.aliases]",
    "absent_class": "the options name {}, which no label has had; check the spelling",
    "absent_feature": "the options name {}, which no labelled event has had; check the spelling",
}


class Finding(Struct, frozen=True):
    """`reason` is a stable code, and `names` the features or classes that it holds for."""

    reason: str
    names: tuple[str, ...]
    message: str

    def cut_short(self) -> "Finding":
        """A copy with few enough names to fit in a version's manifest."""
        return Finding(self.reason, self.names[:20], self.message)


def examine(state: State) -> list[Finding]:
    """What the learned events show."""
    found, statistics = [*_of_features(state), *_of_options(state)], state.statistics
    # One key may fix another, as a plane does its airline, and users cannot leave that share out.
    keys = tuple(f"{key}." for key in ((state.job or {}).get("history") or {}).get("keys", ()))
    shares = {name for _, name in found if name.startswith(keys) and name.endswith("_share")}
    found = [(why, name) for why, name in found if why != "one_value" or name not in shares]
    # A bound on the compiled tables, which spares most models the fitting.
    pieces = statistics.features * compiled.PIECES + 3 * statistics.reservoir.blocks["size"].sum()
    if pieces * (16 + 24 * padded(statistics.classes)) > compiled.TABLE_BYTES:
        densities = Densities(statistics, np.arange(statistics.classes))
        numbers = np.flatnonzero(densities.informative & (compiled.rooms(densities) == 0))
        found += [("scored_exactly", state.vocabulary.features[n].name) for n in numbers]
    return _grouped(found) + twin_classes(state)


def twin_classes(state: State, coming: Iterable[str] = ()) -> list[Finding]:
    names = () if state.options.classes else sorted({*state.classes, *coming})
    looks = {it: values.look(it) if (bit := values.bit(it)) is None else bit for it in names}
    counts = Counter(looks.values())
    return _grouped([("twin_classes", it) for it, look in looks.items() if counts[look] > 1])


def usual_presence(state: State, optional: Iterable[str] = ()) -> dict[str, float]:
    """The share of events that have each usual feature: of all, or if higher of the recent."""
    statistics, recent = state.statistics, state.recent
    overall = statistics.seen() / max(statistics.events, 1)
    shares = np.maximum(overall, recent.presence() / max(recent.size, 1))
    pairs = zip(state.vocabulary.features, shares.tolist(), strict=False)
    useless = {name for why, name in _of_features(state) if why in ("no_repeats", "one_value")}
    useless.update(optional)
    return {it.name: share for it, share in pairs if share >= 0.5 and it.name not in useless}


def about_missing(names: Iterable[str]) -> list[Finding]:
    return _grouped([("gone_missing", name) for name in names])


class Absences:
    """`lost` has the features that events to score have less than half as often as is usual."""

    def __init__(self, at_once: int) -> None:
        self._at_once, self._missing, self._events = at_once, Counter[str](), 0
        self.lost: list[str] = []

    def count(self, usual: Mapping[str, float], missing: Mapping[str, int], events: int) -> bool:
        """Judge the events once there are `at_once` of them. Returns whether `lost` changed."""
        self._missing.update(missing)
        self._events += events
        if self._events < self._at_once:
            return False
        shares = {name: 1 - self._missing[name] / self._events for name in usual}
        before, self.lost = self.lost, [name for name in usual if shares[name] < usual[name] / 2]
        self._missing, self._events = Counter(), 0
        return self.lost != before


class Monitor:
    """Follows a model as it learns or scores, at little cost, and gives each finding once."""

    def __init__(self) -> None:
        self._given: set[tuple[str, str]] = set()
        self._due = self._scored = self._sample_due = 0
        self._sampled_at = 0.0
        self._sample = np.zeros((0, 0))

    def after_learning(self, state: State) -> list[Finding]:
        if not (events := state.events) or events < self._due:
            return []
        self._due = max(events + min(events, LONGEST_INTERVAL), ENOUGH)
        return self.news(examine(state))

    def after_scoring(self, predictor: Predictor, rows: Floats) -> list[Finding]:
        """New findings in a sample of the rows. A race between threads only loses a sample."""
        self._scored += len(rows)
        if not len(rows) or "categorical" not in predictor.densities.fitted:
            return []
        if self._scored < self._sample_due and time.monotonic() < self._sampled_at + SAMPLE_SECONDS:
            return []
        earlier, rows = self._sample, predictor.widened(rows[:: len(rows) // (5 * ENOUGH) + 1])
        self._sample = rows = np.r_[earlier, rows] if earlier.shape[1] == rows.shape[1] else rows
        if len(rows) < ENOUGH // 2:
            return []
        self._sample, self._sampled_at = np.zeros((0, 0)), time.monotonic()
        self._sample_due = self._scored + min(self._scored // 4, SAMPLE_EVENTS)
        return self.news(_grouped([("unseen_categories", it) for it in _unseen(predictor, rows)]))

    def about_columns(self, predictor: Predictor, columns: Collection[str]) -> list[Finding]:
        """A new finding if a table lacks a feature that most learned events had."""
        spreads = predictor.densities.spreads
        is_usual = spreads["informative"] * spreads["seen"] > spreads["seen"].max() / 2
        absent = (it for it in compress(predictor.features, is_usual) if it not in columns)
        return self.news(_grouped([("no_column", name) for name in absent]))

    def news(self, findings: Iterable[Finding]) -> list[Finding]:
        """What has not been given before."""
        found = dict.fromkeys((each.reason, name) for each in findings for name in each.names)
        fresh = [each for each in found if each not in self._given]
        self._given.update(fresh)
        return _grouped(fresh)


def _grouped(found: Sequence[tuple[str, str]]) -> list[Finding]:
    findings = []
    for reason, template in MESSAGES.items():
        if names := tuple(name for why, name in found if why == reason):
            nouns = ("class", "classes") if "class" in reason else ("feature", "features")
            subject = f"{nouns[len(names) > 1]} {', '.join(map(values.shown, names[:5]))}"
            subject += f" and {len(names) - 5} more" if len(names) > 5 else ""
            findings.append(Finding(reason, names, template.format(subject)))
    return findings


def _of_features(state: State) -> Iterator[tuple[str, str]]:
    statistics = state.statistics
    newest = max((feature.since for feature in state.vocabulary.features), default=0)
    for number, feature in enumerate(state.vocabulary.features[: statistics.features]):
        if not len(cells := statistics.cells_of(number)):
            continue
        moments = statistics.moments[cells]
        seen, low = moments["seen"].sum(), float(moments["low"].min())
        if feature.since == newest > 0:
            yield "no_room", feature.name
        if statistics.arrivals["waits"][number] and seen >= ENOUGH:
            yield "awaits_labels", feature.name
        kinds = feature.marks.keys() | (feature.evidence or {}).keys() | {feature.family}
        are_codes = feature.family == "categorical" and seen >= WORDS_TO_LEAD
        if len(kinds) > 1 and not feature.binary and not are_codes:
            yield "mixed_types", feature.name
        elif low == moments["high"].max():
            says_presence = state.calibration and 2 * seen < statistics.events
            if seen >= ENOUGH and not says_presence:
                yield "one_value", feature.name
        elif feature.family == "categorical" and seen >= ENOUGH:
            yield _of_categories(state, feature, cells, seen), feature.name


def _of_categories(state: State, feature: Feature, cells: Ints, seen: float) -> str:
    """What is wrong with a categorical feature, if anything."""
    reservoir = state.statistics.reservoir
    sample, blocks = reservoir.sample(cells), reservoir.blocks[cells]
    codes, places = np.unique(sample.values, return_inverse=True)
    shares = np.bincount(places, sample.weights) / sample.weights.sum()
    is_stated = feature.declared or feature.typed
    if not is_stated:
        texts = (state.common.spellings.get(code, "") for code in codes.tolist())
        numbers = np.array([values.number("" if is_card_number(t) else t) for t in texts], float)
        # Codes are often whole numbers, and seldom fractions.
        for chosen, share in ((~np.isnan(numbers), 0.5), (numbers > np.floor(numbers), 0.1)):
            if chosen.sum() >= 20 and shares[chosen].sum() > share:
                return "numbers_as_categories"
    new = len(codes) / seen
    if blocks["threshold"].any():
        # Only a sample is left. A value that has not recurred in it is stored with its own weight.
        stored = reservoir.sample(cells, stored=True).weights
        stored *= np.repeat(blocks["scale"], blocks["size"])
        once = stored < 1.5 * state.statistics.mean_weight
        new = sample.weights[once].sum() / sample.weights.sum()
    return "no_repeats" if new > (0.9 if is_stated else 2 / 3) else ""


def _of_options(state: State) -> Iterator[tuple[str, str]]:
    statistics, vocabulary = state.statistics, state.vocabulary
    options, seen = statistics.options, statistics.tallies["seen"]
    labels = {name for name, number in vocabulary.classes.items() if seen[number]}
    for reason, named, met in (
        ("absent_class", set().union(*options.named_classes.values()), labels),
        ("absent_feature", set(options.features or ()), set(vocabulary.numbers)),
    ):
        # A name that differs from another only in case needs no further evidence.
        folded = {name.casefold() for name in met - named}
        for name in sorted(named - met):
            if statistics.events >= ENOUGH or name.casefold() in folded:
                yield reason, name


def _unseen(predictor: Predictor, rows: Floats) -> Iterator[str]:
    """The features with far more unseen categories than their learned events lead one to expect."""
    densities = predictor.densities
    for number, name in zip(predictor.numbers.tolist(), predictor.features, strict=True):
        if not densities.families.discrete[number]:
            continue
        met = rows[~np.isnan(rows[:, number]), number]
        if len(met) >= ENOUGH // 4 and densities.spreads["seen"][number] >= ENOUGH // 2:
            codes, weights = densities.categories(number)
            # The share of values that were seen once is the chance of a new one (Good, 1953).
            grain = densities.grains[densities.cells_of(number)].max()
            expected = weights[weights < 1.5 * grain].sum() / weights.sum()
            if np.isin(met, codes, invert=True).mean() > expected + 0.3:
                yield name

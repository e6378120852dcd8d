"""All that is learned by testing: the features' weights, the joint terms, and the stack of both.

They learn a block of events at a time. Each is first tested on the block as it was served, then the
stack steps, and then each learns the block. Blocks end at fixed counts of events, and an open one
waits among the recent events, so neither batching nor a restart can change a step.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from streamnb.jit import Floats, Ints
from streamnb.model.densities.late import LATE
from streamnb.model.densities.moments import RESERVE
from streamnb.model.densities.statistics import Densities, Statistics
from streamnb.model.file.storage import ArrayReader, Arrays, require
from streamnb.model.joint.groups import Groups
from streamnb.model.joint.term import Block
from streamnb.model.joint.terms import TERMS, JointPredictor, JointTerms
from streamnb.model.replacements import Replacements, came_as, true_log_prior
from streamnb.model.samples import EventBuffer, RecentEvents, ReplayBuffer
from streamnb.model.weights.descent import MEAN, VALUE
from streamnb.model.weights.feature_weights import FeatureWeights
from streamnb.model.weights.stack import CHANCE, Stack

SHORTEST_BLOCK, LONGEST_BLOCK = 32, 512
# The stack's first terms are the features' sum under the mean weights, and what the latest add.
STACKED = ("mean", "latest", *(kind.name for kind in TERMS), "presence")
_JOINT = slice(2, -1)
# No event counts as more than this many in the joint terms and the stack.
_HEAVIEST = 1e4
# What an early label counts for in the weights, which would soon follow the classes' shares.
_EARLY = 0.1

# For presence, a feature starts with this many events, shared among the classes as all events are.
LEAN = 4.0
# Its k: an event's length varies by about half of its mean.
SHAPE = 4.0
# The share of events that have it is below these. They sit off round numbers, as sums are rounded.
MOSTLY_ABSENT, OFTEN_ABSENT = 0.499999, 0.949999
# A feature is new, not optional, if so many of the last 32 events have it, where their classes'
# past gives fewer than the second. Its presence would only vote for classes that came late too.
_NOW_PRESENT, _ONCE_PRESENT = 29, 20
_FAINTEST = 1e-3  # Of an event. Less is forgotten.


class Pace(NamedTuple):
    """How far the weights may lag, as shares of all events so far. Lagging saves time."""

    block: float
    tables: float
    horizon: float  # With forgetting, the most that the tables lag, as a share of the horizon.


# A stream drifts while the latest weights save more than chance would beside their mean.
STEADY, DRIFTING = Pace(1 / 50, 1 / 10, 1 / 2), Pace(0, 1 / 24, 1 / 8)
# Even then the groups wait for this share of all events, or of the horizon. In short blocks they
# would learn where a spate of one class began, be tested on its end, and earn a weight for that.
GROUPS_WAIT, GROUPS_WAIT_HORIZON = 1 / 100, 1 / 32
_ALL, _GROUPS, _BUT_GROUPS = slice(None), slice(-1, None), slice(-1)
_Tested = tuple[Ints, Floats, Floats]  # Events' slots, their evidence by term, and importances.
_Labelling = tuple[Floats, Floats]  # By place: the true log prior, and `came_as`.


class EffectiveWeights(NamedTuple):
    """What turns evidence into logits: log prior + bias + Σ weight · evidence + the other terms."""

    bias: Floats  # By class.
    features: Floats  # By channel, feature and class.
    joint: JointPredictor | None = None
    presence: Floats = np.zeros((0, 0))  # By feature and class, or empty.


class Presence:
    """The evidence in which of the optional `features` an event has at all.

    A word in a bag of words is nearly always 1 when it is there, so its density says little. Here
    each class has a chance p of having each such feature, and each event a gamma-distributed
    length, of shape k, that scales them all. With R = -Σ log(1 - p), the log-likelihood is about

        Σ_present log(p / (1 - p)) - (present + k) · log(1 + R / k)

    For a few rare fields that is their Bernoulli model, and for many words the multinomial one,
    which a long text does not mislead.
    """

    def __init__(self, counts: Floats, events: Floats, features: Ints, unit: float) -> None:
        """By class: the `events` that are remembered, and by feature the `counts` that had it."""
        self._size, self._unit, self.features = len(counts), unit, features
        self._counts = np.minimum(counts[features], events)
        # The lean makes the odds the same for every class that has not had the feature.
        self._leans = LEAN * events / events.sum()
        self._lacking = events - self._counts + self._leans
        odds = (self._counts + self._leans) / self._lacking
        self._length = -np.log1p(np.log1p(odds).sum(axis=0) / SHAPE)

    @classmethod
    def of(cls, statistics: Statistics, recent: RecentEvents, classes: Ints) -> Self | None:
        """None unless some feature is mostly absent. Then all that are often absent count."""
        if statistics.moments["seen"].sum() == statistics.events * statistics.features:
            return None  # Every event has had every feature.
        (counts, events), unit = statistics.remembered(classes), statistics.mean_weight
        events = np.maximum(events, _FAINTEST)
        seen = np.where(counts.sum(axis=1) > _FAINTEST, counts.sum(axis=1), np.inf)
        latest = recent.latest(min(recent.size, SHORTEST_BLOCK))
        usual = counts / events @ (recent.slots.classes[latest] == classes[:, None]).sum(axis=1)
        if (is_new := (recent.presence(latest) >= _NOW_PRESENT) & (usual < _ONCE_PRESENT)).any():
            is_burst = recent.presence() < 0.9 * np.minimum(statistics.seen(), recent.size)
            seen[is_new & ~is_burst] = np.inf
        is_unjudged = (statistics.arrivals["age"] == 0) & (statistics.events > LATE)
        seen[is_unjudged | (statistics.arrivals["waits"] > 0)] = np.inf
        if not (seen < MOSTLY_ABSENT * events.sum()).any():
            return None
        return cls(counts, events, np.flatnonzero(seen < OFTEN_ABSENT * events.sum()), unit)

    def weighted(self, weight: float) -> tuple[Floats, Floats]:
        """What it adds to each class's logit: for each feature that is present, and always."""
        table = np.zeros((self._size, len(self._length)))
        table[self.features] = self._evidence(self._counts, self._lacking)
        return weight * table, weight * SHAPE * self._length

    def test(self, events: EventBuffer, slots: Ints, places: Ints, out: Floats) -> None:
        """Fill `out` for learned events of the classes at `places`, with each left out in turn."""
        rows, columns = np.nonzero(~np.isnan(events.matrix(slots, self.features)))
        counts, own = self._counts[columns], (np.arange(len(rows)), places[rows])
        counts[own] = np.maximum(counts[own] - events.slots.weights[slots][rows] / self._unit, 0.0)
        out[:] = SHAPE * self._length
        np.add.at(out, rows, self._evidence(counts, self._lacking[columns]))

    def _evidence(self, counts: Floats, lacking: Floats) -> Floats:
        is_known = counts.sum(axis=1, keepdims=True) > 1e-6
        logs = np.log((counts + self._leans) / lacking) + self._length
        return np.asarray((logs - logs.mean(axis=1, keepdims=True)) * is_known)


class Calibration:
    # Worked out once for each block: the model's size, the stack's weights, and the rest.
    _served: tuple[object, Floats, EffectiveWeights] | None
    _prior: Floats
    is_early = False  # Whether the latest labels' classes may be out of proportion, for a while.

    def __init__(self, statistics: Statistics, recent: RecentEvents) -> None:
        self._statistics, self._recent = statistics, recent
        # The sample reaches back as far as the densities remember.
        self._horizon = max(1 / statistics.decay, 2.0) if statistics.decay else math.inf
        self.sample = ReplayBuffer(statistics, self._horizon)
        self.features = FeatureWeights(statistics, recent, self.sample)
        self.joint = JointTerms(statistics, self.sample)
        trusted = np.isin(STACKED, ["mean", "presence"]).astype(float)
        self.stack = Stack(trusted, costly=range(2, 2 + len(TERMS)), horizon=self._horizon)
        self._open_block()

    @property
    def pending(self) -> int:
        """The events in the open block."""
        return self._statistics.events - int(self.features.progress["block_start"][0])

    @property
    def room(self) -> int:
        """The events that the open block still takes."""
        return min(self._block_end, int(self.features.progress["due"][0])) - self._statistics.events

    def effective(self, densities: Densities) -> EffectiveWeights:
        classes, sizes = densities.classes, (densities.index.shape, len(densities.normals))
        if self._served is None or self._served[0] != sizes:
            (weights, biases), joint = self.stack.served(classes), None
            if self.joint.terms and weights[_JOINT].any():
                places = self.features.places[classes]
                joint = JointPredictor(self.joint, weights[_JOINT], places, self._prior)
            shared, own, bias = (
                (weights[0] - weights[1]) * each[:, MEAN] + weights[1] * each[:, VALUE]
                for each in self.features.weights
            )
            # A class with no cell has no evidence, so the weight at -1 does it no harm.
            cells = self._statistics.index[: len(shared), classes]
            own = (shared[:, None] + own[cells]).transpose(2, 0, 1).copy()
            self._served = sizes, weights, EffectiveWeights(biases + bias[classes, 0], own, joint)
        _, weights, (bias, own, joint, table) = self._served
        if weights[-1] and (presence := Presence.of(self._statistics, self._recent, classes)):
            table, always = presence.weighted(weights[-1])
            bias = bias + always
        return EffectiveWeights(bias, own + weights[0] * densities.trust.T[..., None], joint, table)

    def forget(self, feature: int) -> None:
        for part in (self.features, self.sample, self.joint):
            part.forget(feature)
        self._served = None

    def arrays(self) -> Arrays:
        if not self._statistics.events:
            return {}
        own = self.features.arrays() | self.sample.arrays() | self.joint.arrays()
        return own | self.stack.arrays(self._statistics.classes)

    def restore(self, reader: ArrayReader) -> None:
        if not self._statistics.events:
            return
        self.features.restore(reader)
        self.sample.restore(reader)
        self.joint.restore(reader, len(self.features.frozen.classes))
        self.stack.restore(reader, self._statistics.classes)
        self._open_block()
        longest = min(self._recent.size, LONGEST_BLOCK - 1)
        require(self.pending <= longest, "the open block is too long")

    def _pace(self) -> Pace:
        worth = max(self.stack.weights[1], 0.0) ** 2 * self.stack.information[1, 1] / 2
        return DRIFTING if worth > CHANCE else STEADY

    def _open_block(self) -> None:
        start = self._statistics.events - self.pending
        length = _block_length(min(start * self._pace().block, self._horizon / 4))
        # A stored block may have been opened at a slower pace, and then ends with the next event.
        self._block_end = max(start - start % length + length, self._statistics.events + 1)
        self._served, self._prior = None, np.exp(self.features.frozen.log_prior)
        for term in self.joint.terms:
            term.fit(self._prior, np.float32)

    def close_block(self, replacements: Replacements, numbers: dict[str, int]) -> None:
        """Learn the open block, which must be full and recent. `numbers` are the classes'."""
        statistics, recent, count = self._statistics, self._recent, self.pending
        slots, tallies = recent.latest(count), statistics.tallies
        labels = recent.slots.classes[slots]
        added = np.bincount(labels, recent.slots.weights[slots], len(numbers))
        replacements.close_block(numbers, tallies["total"], added)
        replaced, lately = replacements.shares([*numbers], tallies, statistics.decay)
        log_prior, came_in_sample = self._labelling(replaced)
        came_lately = came_as(self._by_place(lately))
        labelling = log_prior, came_lately
        evidence = self.features.test(recent, slots, len(STACKED))
        importances = self.features.importances(slots) * (_EARLY if self.is_early else 1.0)
        self.features.learn(slots, importances, log_prior, (came_lately, came_in_sample))
        for term in self.joint.terms if statistics.decay else ():
            term.fade(math.exp(-statistics.decay * count), min(self._horizon / 10, RESERVE))
        is_burst = bool(2 * np.count_nonzero(importances) < count)
        shares = statistics.events * GROUPS_WAIT, self._horizon * GROUPS_WAIT_HORIZON
        wait = _block_length(min(*shares, recent.size))
        is_waiting = wait > SHORTEST_BLOCK and count <= SHORTEST_BLOCK and self._pace() is DRIFTING
        learners = _BUT_GROUPS if is_waiting else _ALL
        self._learn_block(recent, (slots, evidence, importances), labelling, learners, tests=True)
        if is_waiting and self.joint.terms and not is_burst and not statistics.events % wait:
            late = recent.latest(wait)
            evidence = self.features.test(recent, late, len(STACKED))
            tested = late, evidence, self.features.importances(late)
            self._learn_block(recent, tested, labelling, _GROUPS, tests=False)
        self.sample.offer(recent, slots, self.features.frozen.classes)

        self.features.progress["block_start"] = statistics.events
        places, pace = self.features.places, self._pace()
        interval = min(statistics.events * pace.tables, self._horizon * pace.horizon)
        if self.features.refresh(interval):
            self.joint.select(places[self.features.frozen.classes])
        classes = self.features.frozen.classes
        is_wanted = statistics.options.interactions and len(classes)
        is_new = is_wanted and self.joint.choose_again(classes, self._horizon)
        if len(replaced) and self.joint.terms and isinstance(self.joint.terms[-1], Groups):
            self.joint.terms[-1].leave_out_times()
        if is_new:  # In a burst the stream tests nothing, so the sample does.
            self._seed_joint_terms(self._labelling(replaced), tests=is_burst)
        if is_burst:
            # The burst's start misled the biases, and no test is coming to put them right.
            self.stack.classes[:] = 0.0
        self._open_block()

    def _labelling(self, shares: Floats) -> _Labelling:
        shares = self._by_place(shares)
        return true_log_prior(self.features.frozen.log_prior, shares), came_as(shares)

    def _by_place(self, shares: Floats) -> Floats:
        classes = self.features.frozen.classes
        return shares[classes][:, classes] if len(shares) else shares

    def _seed_joint_terms(self, labelling: _Labelling, *, tests: bool) -> None:
        self._open_block()
        seed = self._statistics.options.seed, self._statistics.events
        order = np.argsort(np.random.default_rng(seed).random(self.sample.size))
        importances = self.sample.importances(self.features.frozen.classes, self._prior)
        for slots in np.array_split(order, math.ceil(len(order) / 128)):
            evidence = self.features.test(self.sample, slots, len(STACKED))
            tested = slots, evidence, importances[slots]
            self._learn_block(self.sample, tested, labelling, _ALL, tests=tests)
            self._open_block()

    def _within_class(self, labels: Ints, weights: Floats) -> Floats:
        """Weights over their class's mean. With forgetting, the recent events give that."""
        tallies, slots, size = self._statistics.tallies, self._recent.slots, self._recent.size
        typical = tallies["total"] / np.maximum(tallies["seen"], 1.0)
        if self._statistics.decay and self._statistics.is_weighted:
            counts = np.bincount(slots.classes[:size], minlength=len(typical))
            totals = np.bincount(slots.classes[:size], slots.weights[:size], len(typical))
            np.divide(totals, counts, out=typical, where=counts > 0)
        return np.asarray(np.clip(weights / typical[labels], 1 / _HEAVIEST, _HEAVIEST))

    def _learn_block(
        self,
        events: EventBuffer,
        tested: _Tested,
        labelling: _Labelling,
        which: slice,
        *,
        tests: bool,
    ) -> None:
        """The joint terms in `which` learn the events, and with `tests` so does the stack."""
        slots, evidence, importances = tested
        tables, labels = self.features.frozen, events.slots.classes[slots]
        places = self.features.places[labels]
        if (known := places >= 0).sum() < len(slots):
            slots, labels, places = slots[known], labels[known], places[known]
            importances, evidence = importances[known], evidence.compress(known, axis=1)
        if not len(slots):
            return
        importances = np.minimum(importances, _HEAVIEST)
        space, terms = self.joint.space, self.joint.terms
        if space is not None:
            points = space.locate(events.matrix(slots, space.features))
            for term, own in zip(terms, evidence[_JOINT], strict=True):
                term.add_evidence(points, 1.0, own)
        if presence := Presence.of(self._statistics, self._recent, tables.classes):
            presence.test(events, slots, places, evidence[-1, :, : len(tables.classes)])
        else:  # A field that comes later is more often new than optional, so it must earn trust.
            self.stack.weights[-1] = 0.0
        weights, (log_prior, came) = self.stack.weights, labelling
        at = places, importances * tests, came
        logits = self.stack.step(tables.classes, log_prior, evidence, at)
        if space is not None:
            within = self._within_class(labels, events.slots.weights[slots])
            stacked = [*zip(terms, weights[_JOINT], evidence[_JOINT], strict=True)]
            for term, weight, own in stacked[which]:
                term.update(Block(points, places, within, importances, logits - weight * own, came))


def _block_length(most: float) -> int:
    """The longest that is no more than this, or else the shortest."""
    return 1 << int(math.log2(min(max(most, SHORTEST_BLOCK), LONGEST_BLOCK)))

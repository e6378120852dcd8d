"""Scores two names on the latest labels that neither had learned. It writes nothing.

Both learners have usually learned every label, so an earlier version of each stands in for it.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import compress

import numpy as np
from msgspec import Struct

from streamnb.errors import ServiceError, SettingsError
from streamnb.evaluation.ranking import ranked_classes
from streamnb.evaluation.scores import Scores, columns_of, log_losses
from streamnb.jit import Floats
from streamnb.model.engine import Engine
from streamnb.model.input.encoding import apply_rule
from streamnb.service.admin.control import Remote
from streamnb.service.input.decoding import LATE_MEMBERS, Decoded, Decoder
from streamnb.service.input.slices import lag_behind, scan
from streamnb.service.versions.quality import weighed
from streamnb.service.versions.snapshots import Manifest, Snapshot, unfit_because
from streamnb.transport.ports import Offsets, Topic

_FEWEST_LABELS = 100
# Labels that are neighbours may be alike, so noise is judged from the means of long runs of them.
_RUNS, _STUDENT_95 = 20, 2.093


class Comparison(Struct):
    """The fields are the keys of `compare --json`."""

    labels: int
    positive: str | None
    models: dict[str, dict[str, float]]
    log_loss_difference: float  # The other name's, less this one's.
    margin: float  # Half the width of its 95% interval.
    better: str | None
    # By name, the features that none of these labels had, as when the two need different mappings.
    absent_features: dict[str, list[str]]


class _Contender:
    def __init__(self, snapshot: Snapshot, positive: str | None) -> None:
        self.origin = {"version": snapshot.manifest.version, "events": snapshot.manifest.events}
        self.predictor = (engine := Engine.from_bytes(snapshot.model)).predictor(exact=False)
        self.scores, self.mean_weight = Scores(positive), engine.statistics.mean_weight
        self.label = engine.vocabulary.label
        self.absent = np.isin(self.predictor.features, engine.features)  # Not the dropped ones.

    def score(self, rows: Floats, labels: list[str], weights: Floats) -> Floats:
        """Each event's log loss."""
        posteriors, classes = self.predictor.posteriors(rows), self.predictor.classes
        predictions = self.predictor.decide(posteriors).tolist()
        self.scores.add(classes, posteriors, predictions, labels, weights)
        self.absent &= np.isnan(rows).all(axis=0)
        return log_losses(posteriors, columns_of(labels, classes))


def compare(own: Remote, other: str, limit: int, positive: str | None = None) -> Comparison:
    name, remotes = own.settings.name, {own.settings.name: own, other: own.other(other)}
    newest = {it: remote.snapshot() for it, remote in remotes.items()}
    versions, starts, ends = _choose(own, remotes, newest, limit)
    # Both before any tables are built, in which time a learner could retire a version.
    found = {it: remote.topic.kept(newest[it], versions[it]) for it, remote in remotes.items()}
    counts, rules = found[name].manifest.class_counts, own.settings.label_rules
    if rules.default_sample < 1 or rules.is_provisional:  # Records do not show which is rare.
        positive = positive or next(iter(ranked_classes(counts)), None)
    both = {it: _Contender(snapshot, positive) for it, snapshot in found.items()}
    decoder, differences = Decoder(own.reader, members=LATE_MEMBERS), [np.zeros((2, 0))]
    for decoded in map(decoder.decode, scan(own.source, starts, ends)):
        differences.append(_differences(decoded, *both.values()))
    losses, weights = np.hstack(differences)
    if (labels := int((weights > 0).sum())) < _FEWEST_LABELS:
        raise ServiceError(
            f"{labels} labels were new to both models, and a comparison needs "
            f"{_FEWEST_LABELS}; try again when more have come"
        )
    share, usual = (_real_share(it, rules.default_label) for it in (both[name].scores.came, counts))
    most = min(3 * usual + 10 / labels, (1 + usual) / 2)  # A young model's share is too low.
    if rules.is_provisional and not usual / 2 <= share <= most:
        raise ServiceError(
            f"real labels came for {share:.2%} of these events, and usually for {usual:.2%}, so "
            "they cannot stand for those still due; try again later, or with a larger --limit"
        )
    losses *= weights / weights.mean()
    gap, margin = float(losses.mean()), margin_of_mean(losses)
    better = None if abs(gap) <= margin else other if gap < 0 else name
    models = {it: each.origin | each.scores.figures() for it, each in both.items()}
    absent = {it: [*compress(each.predictor.features, each.absent)] for it, each in both.items()}
    positive = both[other].scores.positive()
    return Comparison(labels, positive, models, gap, margin, better, absent)


def _real_share(weights: Mapping[str, float], default: str | None) -> float:
    reals = sum(it for name, it in weights.items() if name != default)
    return reals and reals / max(sum(weights.values()), reals)


def margin_of_mean(series: Floats) -> float:
    """Half the width of a 95% interval for the mean, by the method of batch means."""
    means = [run.mean() for run in np.array_split(series, _RUNS)]
    return float(_STUDENT_95 * np.std(means, ddof=1) / math.sqrt(_RUNS))


def _choose(
    own: Remote, remotes: dict[str, Remote], newest: dict[str, Snapshot], limit: int
) -> tuple[dict[str, int], Offsets, Offsets]:
    """A version of each name, and where the labels that neither had learned start and end."""
    cluster = own.cluster
    (topic,) = cluster.topics(own.names.labelled).values()
    topic = newest[own.settings.name].manifest.progress.labelled.knowing(topic)
    first, ends = cluster.starts(topic.partitions), cluster.ends(topic.partitions)

    def unlearned(manifest: Manifest) -> int:
        return sum(lag_behind(ends, first | manifest.progress.labelled.within(topic)).values())

    pasts: dict[str, list[Manifest]] = {name: [] for name in remotes}
    for name, past in pasts.items():
        for manifest in _past(remotes[name], newest[name], topic):
            # A version with under half the labels says little about today's.
            is_young = past and 2 * manifest.events < past[0].events
            if past and unlearned(past[-1]) >= (_FEWEST_LABELS if is_young else limit):
                break
            past.append(manifest)
    # Each gets its newest version that leaves the labels which both can leave.
    common = min(limit, *(unlearned(past[-1]) for past in pasts.values()))
    chosen = {name: next(it for it in pasts[name] if unlearned(it) >= common) for name in pasts}
    learned = [first | each.progress.labelled.within(topic) for each in chosen.values()]
    starts = {at: max(first[at], *(offsets[at] for offsets in learned)) for at in ends}
    left = lag_behind(ends, starts)
    share = min(limit / max(sum(left.values()), 1), 1)
    starts = {at: end - round(share * left[at]) for at, end in ends.items()}
    return {name: each.version for name, each in chosen.items()}, starts, ends


def _past(remote: Remote, newest: Snapshot, topic: Topic) -> Iterator[Manifest]:
    """From the newest version back to the last that was set, imported, promoted or rolled back."""
    name = remote.settings.name
    if newest.manifest.progress.labelled.topic_id != topic.id:
        raise SettingsError(
            f"{name!r} does not learn from {topic.partitions[0].topic!r}; "
            "run both names with the same --labelled-topic, and give it here too"
        )
    why = unfit_because(newest.manifest, 0)
    if why := why if newest.manifest.progress.caught_up else "it is still reading its backlog":
        raise ServiceError(f"the model of {name!r} cannot be compared yet: {why}")
    for version in reversed(newest.versions()):
        manifest = remote.topic.kept(newest, version.version, with_model=False).manifest
        is_current = manifest.progress.caught_up and manifest.progress.labelled.is_of(topic)
        if unfit_because(manifest, 0) or not is_current:
            return
        yield manifest
        if not manifest.continues():
            return


def _differences(decoded: Decoded, *both: _Contender) -> Floats:
    """Each label's difference in log loss, above its weight.

    A real label also takes back the provisional one that it replaces. Where that came before the
    sample, it stands for one in the sample whose real label is still due.
    An event with none of a model's features gets its prior. Other refusals drop it for both.
    """
    features = decoded.features()
    names, places, refusals = apply_rule(both[0].label, decoded.labels(), "")
    amounts, earlier, taken = weighed(decoded.weights(), decoded.replaces(), both[0].mean_weight)
    encoded = [it.predictor.encode(features) for it in both]
    dropped = [n for _, some in encoded for n, why in some.items() if why.reason != "no_features"]
    labels = np.column_stack([np.array(names, object)[places], earlier])
    weights = np.column_stack([amounts, -taken])
    weights[[*refusals, *dropped]] = 0.0
    if not len(rows := weights.nonzero()[0]):
        return np.zeros((2, 0))
    scored = labels[weights != 0].tolist(), weights[weights != 0]
    own, other = (it.score(encoded[n][0][rows], *scored) for n, it in enumerate(both))
    return np.array([other - own, scored[1]])

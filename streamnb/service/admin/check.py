"""Tries the settings on each input topic's latest records. It joins no group and writes nothing."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct, field

from streamnb.errors import Refused
from streamnb.events.ids import are_unlike, id_text
from streamnb.history.tracker import Tracker
from streamnb.model.engine import Engine
from streamnb.model.health import (
    Absences,
    Finding,
    Monitor,
    about_missing,
    twin_classes,
    usual_presence,
)
from streamnb.model.input import values
from streamnb.service.enrich.source import replayed_copies
from streamnb.service.input.keyed import Homes, wrong_keys
from streamnb.service.input.native import label_kinds, place_id
from streamnb.service.input.slices import scan_kept
from streamnb.service.join.arrivals import LateLabels
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.topics import require_copartitioned
from streamnb.service.versions.starting import starting_model
from streamnb.transport.records import Records

_FEWEST_EVENTS = 20  # To judge their features and their ids by.


class Refusal(Struct):
    records: int
    example: str


class Findings(Struct):
    """What one topic's sample would come to. The fields are the keys of `check --json`."""

    topic: str
    exists: bool = True
    records: int = 0
    accepted: int = 0
    null: int = 0
    refused: dict[str, Refusal] = {}  # By reason.
    # By name, the accepted records that lack a feature, and that have one the model does not know.
    missing: Counter[str] = field(default_factory=Counter)
    unknown: Counter[str] = field(default_factory=Counter)
    without_id: int = 0
    labels: Counter[str] = field(default_factory=Counter)
    health: list[Finding] = []

    def refuse(self, records: Records, refusals: Mapping[int, Refused]) -> None:
        for row, why in sorted(refusals.items()):
            example = f"{records.partition}:{records.offsets[row]}: {why}"
            self.refused.setdefault(why.reason, Refusal(0, example)).records += 1


class _Batch:
    """The `events` of some records, by row, that nothing has refused so far."""

    def __init__(self, context: Context, records: Records, findings: Findings) -> None:
        self.records, self.findings = records, findings
        self.events, refusals, nulls = context.reader.read(records)
        findings.refuse(records, refusals)
        findings.null += len(nulls)

    def column(self, part: str) -> list[Any]:
        return [getattr(event, part) for event in self.events.values()]

    def drop(self, refused: Mapping[int, Refused]) -> None:
        """`refused` is by place in a column."""
        rows = list(self.events)
        self.findings.refuse(self.records, {rows[place]: why for place, why in refused.items()})
        self.events = {row: self.events[row] for at, row in enumerate(rows) if at not in refused}


class Checker:
    """Labelled events teach a copy of the stored model, on which the other events are tried."""

    def __init__(self, context: Context) -> None:
        self._context, settings, history = context, context.settings, context.settings.history
        self._labels = LateLabels(context.reader, settings, 10**6)
        self._history = Tracker(history) if history is not None else None
        self._stored, self._engine = starting_model(context.cluster, settings)
        self._engine.carry(settings.stored())
        # The sample has no past, so only the fields that a history feature is made from can tell.
        self._usual, self._absent, self._events = dict[str, float](), Counter[str](), 0
        for name, share in usual_presence(self._engine).items():
            self._usual |= dict.fromkeys((history and history.keys_of(name)) or [name], share)
        self._unlabelled, self._monitor = Engine(self._engine.options), Monitor()
        self._ids, self._label_ids, self._homes = list[str](), list[str](), Homes()
        self._has_joined = bool(self._stored and self._stored.manifest.progress.feed.reals)

    def check(self, limit: int) -> list[Findings]:
        cluster, names = self._context.cluster, self._context.names
        require_copartitioned(cluster, self._context.settings)
        tries = {names.labelled: self._learn, names.events: self._score, names.labels: self._label}
        topics = cluster.existing(*tries)
        labelled, events, late = report = [Findings(name, exists=name in topics) for name in tries]
        # The sample may have been learned already, and learned again its ids would seem to repeat.
        health = self._engine.health()
        for findings in (each for each in report if each.exists):
            ends = cluster.ends(topics[findings.topic].partitions)
            is_keyed = self._context.settings.partition_by and findings is not labelled
            share = max(limit // len(ends), 2)  # The last offset may be a transaction's marker.
            for records in scan_kept(cluster, {it: end - share for it, end in ends.items()}, ends):
                findings.records += len(records)
                tries[findings.topic](records, findings)
                if is_keyed and len(ends) > 1:
                    self._homes.add(records, self._context.reader.on(findings.topic).parse)
        for name in [*events.missing]:  # The sample has no past, so it lacks history features.
            if self._history is not None and self._history.spec.keys_of(name) - {name}:
                del events.missing[name]
        events.health += self._homes.findings()
        labelled.health = self._monitor.news([*health, *self._engine.health()])
        late.health = self._monitor.news(twin_classes(self._engine, late.labels))
        events.health += [it for it in self._unlabelled.health() if it.reason != "absent_class"]
        if (absences := Absences(_FEWEST_EVENTS)).count(self._usual, self._absent, self._events):
            events.health += about_missing(absences.lost)
        # Where labels have met events, the latest may only have a newer kind of id, if any.
        is_untried = not self._has_joined or events.without_id == events.accepted
        can_judge = is_untried and len(self._ids) >= _FEWEST_EVENTS
        if can_judge and are_unlike(self._label_ids, self._ids):
            label, event = map(values.shown, (self._label_ids[-1], self._ids[-1]))
            message = f"labels with ids like {label} meet no event, whose ids are like {event}"
            late.health.append(Finding("unlike_ids", (), f"{message}; check both under [mapping]"))
        if self._stored and (feed := self._stored.manifest.progress.feed).is_dead():
            labelled.health.append(Finding("labels_stopped", (), feed.warning()))
        return report

    def _learn(self, records: Records, findings: Findings) -> None:
        batch = _Batch(self._context, records, findings)
        self._has_joined |= bool(label_kinds(records)[0].any())
        batch.drop(self._engine.learn(*map(batch.column, ("features", "label", "weight"))))
        findings.labels.update(map(values.label, batch.column("label")))
        self._accept(batch.column("features"), findings)

    def _score(self, records: Records, findings: Findings) -> None:
        findings.accepted += len(again := replayed_copies(records))
        batch = _Batch(self._context, records := records.without(again), findings)
        for event in batch.column("features"):
            self._events += 1
            self._absent.update(it for it in self._usual if values.is_missing(event.get(it)))
        for row, it in batch.events.items():
            stand_in = place_id(records.partition, int(records.offsets[row]))
            with suppress(Refused):
                self._ids.append(id_text(stand_in if it.id is None else it.id))
        if key := self._context.settings.partition_by:
            is_id = self._context.reader.mapper.feature_path(key) is None
            wanted = [it.id if is_id else it.features.get(key) for it in batch.events.values()]
            keys = records.only(list(batch.events)).keys()
            batch.drop(wrong_keys(key, wanted, keys, self._context.reader.parse))
        if self._history is not None:
            refused, times = {}, records.timestamps.tolist()  # The sample is its only past.
            for place, (row, it) in enumerate(batch.events.items()):
                try:
                    it.features = self._history.extend_one(it.features, times[row])
                except Refused as refusal:
                    refused[place] = refusal
            batch.drop(refused)
        features = batch.column("features")
        if self._engine.events:
            predictor = self._engine.predictor(exact=True)
            rows, refused = predictor.encode(features)
            findings.health += self._monitor.after_scoring(predictor, rows)
        else:  # With no model yet, the value rules are all there is to try.
            label = next(iter(self._engine.options.declared_classes), "any")
            refused = self._unlabelled.learn(features, [label] * len(features))
        batch.drop(refused)
        findings.without_id += batch.column("id").count(None)
        self._accept(batch.column("features"), findings)

    def _label(self, records: Records, findings: Findings) -> None:
        rows, refusals = self._labels.rows(records)
        field, mapper = self._context.settings.partition_by, self._context.reader.mapper
        # The joiner must allow for chance, but a key that is the label's id is most likely wrong.
        if field and mapper.id and mapper.feature_path(field) not in (None, mapper.id):
            for at, (row, key) in enumerate(zip(rows, records.keys(), strict=True)):
                if row and key == row[0].encode():
                    message = f"with partition_by, a label's key must be {field!r}, not its id"
                    rows[at], refusals[at] = None, Refused("wrong_key", message)
        findings.refuse(records, refusals)
        findings.labels.update(row[3].name for row in rows if row)
        self._label_ids += (row[0] for row in rows if row)
        findings.accepted = findings.labels.total()
        findings.null += rows.count(None) - len(refusals)

    def _accept(self, accepted: list[Mapping[str, object]], findings: Findings) -> None:
        findings.accepted += len(accepted)
        schema = self._engine.predictor(exact=True).schema if self._engine.events else ()
        known = set(self._engine.features)
        measured = {feature.name for feature in schema if feature.family != "categorical"}
        for event in accepted:
            present = {name for name, it in event.items() if not values.is_missing(it)}
            present -= {name for name in measured & present if values.is_placeholder(event[name])}
            findings.missing.update((known | event.keys()) - present)
            findings.unknown.update(present - known if known else ())

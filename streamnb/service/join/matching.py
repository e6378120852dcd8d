"""The joiner's task: what happens when a record meets the row of its id, and when its time is up.

Two things meet only if their times are within the window of each other; otherwise the older one
expires. So it makes no difference how long after its window a row is swept away. Only a label that
is ahead of the clock expires in the older one's place, since its timestamp cannot be right.

Unless it is a held pair, a row's time is never before that of any unmarked event of its id. That is
what lets pending events be read back from their own topic: an event is still pending just if it is
past the horizon and later than the row of its id.
"""

from contextlib import suppress
from operator import itemgetter

from msgspec import Raw, json

from streamnb.errors import Refused, SettingsError
from streamnb.job import is_sampled
from streamnb.model.input import values
from streamnb.model.input.values import shown
from streamnb.service.input.native import (
    DEFAULT_LABEL,
    EARLY,
    NATIVE,
    REAL_LABEL,
    NativeEvent,
    encode_event,
)
from streamnb.service.join import rows
from streamnb.service.join.arrivals import LateLabels, NewLabel
from streamnb.service.join.rows import EVENT, FOUND, HELD, JOINED, LABEL, REFUSED, Row
from streamnb.service.join.store import JoinStore
from streamnb.service.runtime.merge import Merged
from streamnb.service.runtime.metrics import Gauges
from streamnb.service.runtime.task import Cadence, Feed, Task
from streamnb.service.runtime.transaction import Transaction
from streamnb.transport.outgoing import Headers, Outgoing
from streamnb.transport.records import Records

SWEPT_AT_ONCE = 8192
_DEFAULT, _REAL = range(2)
_NOT_SAMPLED = "skipped", "not_sampled"


class Joining(Task):
    """All goes to one partition, so that the learner gets it in time order."""

    store: JoinStore
    cadence = Cadence(0.5, 1.5)

    def __init__(self, store: JoinStore, feed: Feed, most_bytes: int) -> None:
        share, self.store, self.feed, self._most_bytes = store.share, store, feed, most_bytes
        limit, self._rules = share.cluster.size_limit(share.names.join), share.settings.label_rules
        self._labels = LateLabels(share.reader, share.settings, limit)
        self._target = share.topics["labelled"].beside(share.partitions[0])
        self._labelled: list[tuple[int, bytes, int]] = []  # Time, line, and kind of label.
        store.arrivals.framed = 0  # Those of a rebuild were passed over long ago.

    def process(self, batch: Merged[Records], transaction: Transaction) -> None:
        store, self._transaction, found = self.store, transaction, list[Row | None]()
        self._marks: list[Row] = []
        for records in batch.pieces:
            if records.partition in store.events.partitions:
                found += (events := store.arrivals.rows(records, transaction))
                self._require_registry(store.arrivals.framed)
                store.began = int(records.timestamps.min(initial=store.began))
                places = enumerate(events if store.turns.sent or self._rules.default_label else ())
                bad = [at for at, row in places if not row or row[2] != EVENT]
                self._marks += rows.unread(records.only(bad))
            else:
                labels, refusals = self._labels.rows(records)
                transaction.refuse_rows(records, refusals)
                transaction.counts.count("skipped", labels.count(None) - len(refusals))
                found += labels
        since, store.clock = store.clock, max(store.clock, batch.time)
        arrivals = [*filter(None, map(found.__getitem__, batch.order.tolist()))]
        before = store.pending.get([row[0] for row in arrivals])
        self._match(arrivals, after := before.copy())
        after |= {mark[0]: mark for mark in self._marks}
        store.pending.put(after.values())
        store.note(before.values(), after.values())
        if self._rules.is_provisional:
            self._take_turns(2 * max(len(arrivals), min(SWEPT_AT_ONCE, transaction.size)), since)
        self._pass_on()

    def on_time(self, transaction: Transaction) -> bool:
        """Expire rows by the records' own time. New ones wait, or the overdue could pile up."""
        store, self._transaction = self.store, transaction
        cutoff = store.clock - self._rules.closes(0)
        most = max(min(SWEPT_AT_ONCE, transaction.size - transaction.taken), 1)
        if store.kinds[FOUND] or not store.turns.are_done:
            if store.kinds[FOUND]:
                self._join_found(store.pending.take(FOUND, most))
            else:
                self._take_turns(most, store.clock)
            transaction.taken += self._pass_on()
            return False
        for row in (due := store.pending.oldest(cutoff, most)):
            self._expire(row)
        is_done = len(due) < most
        store.horizon = max(store.horizon, (cutoff, "") if is_done else (due[-1][1], due[-1][0]))
        if due:
            store.pending.remove_through(*store.horizon)
            store.note(due)
        transaction.taken += self._pass_on()
        return is_done

    def gauges(self) -> Gauges:
        yield "join_pending", self.store.waiting_events, "event"
        yield "join_pending", self.store.kinds[LABEL], "label"
        yield "join_pending", self.store.kinds[HELD], "held"

    def _require_registry(self, unread: int) -> None:
        """Scorers in other processes may have one, and then nobody dead-letters these events."""
        settings = self.store.share.settings
        if unread >= 100 and settings.role == "joiner" and settings.on_lost_offsets == "stop":
            raise SettingsError(
                f"the last {unread} events look like Confluent's wire format; set url under "
                "[registry], or pass over them once with --on-lost-offsets skip"
            )

    def _join_found(self, found: list[Row]) -> None:
        after = dict(before := self.store.pending.get(row[0][1:] for row in found))
        for marked, time, _, body in sorted(found, reverse=True):
            if (old := after.get(id_ := marked[1:])) and old[2] == LABEL:
                after[id_] = self._join((id_, time, EVENT, body), old, True)
            elif old:  # Another copy has been joined.
                after[id_] = id_, max(time, old[1]), *old[2:]
        self.store.pending.put(after.values())
        self.store.note([*found, *before.values()], after.values())

    def _take_turns(self, most: int, since: int) -> None:
        """Pass on the provisional labels and held pairs that are due, as of no earlier time."""
        store, held = self.store, list[Row]()
        for time, row in store.turns.take(store.pending, store.clock, most):
            if row[2] == HELD:
                self._labelled.append((max(time, since), rows.unpack_list(row[3])[1], _REAL))
                held.append(row)
            else:
                self._give_default(row, max(time, since))
        if held:
            # As if its label came now, so that no copy of its event is later than the row.
            times = (min(store.clock, it[1] + self._rules.window) for it in held)
            joined = [*map(rows.as_joined, held, times)]
            store.pending.get(row[0] for row in held)
            store.pending.put(joined)
            store.note(held, joined)

    def _give_default(self, row: Row, time: int) -> None:
        """The provisional label, if the event's turn has come."""
        if (sent := self.store.turns.had(row)) and is_sampled(row[0], sent.share):
            with suppress(Refused):  # The letter of its label, if one comes, will say why.
                event = self._event(row, sent.label, time, sent.share)
                event.provisional = True
                self._labelled.append((time, self._line(event), _DEFAULT))

    def _pass_on(self) -> int:
        if labelled := self._labelled:
            early = []
            if self._rules.is_provisional:
                labelled.sort(key=itemgetter(0))  # Real labels among the defaults of their time.
                early = [EARLY] * self.store.turns.lags.are_early(self.store.clock)
            both = [Headers.of([NATIVE, it, *early]) for it in (DEFAULT_LABEL, REAL_LABEL)]
            lines, headers = [it[1] for it in labelled], [both[it[2]] for it in labelled]
            self._labelled = []
            self._transaction.outputs.append((self._target, Outgoing.of(lines, None, headers)))
        return len(labelled)

    def _count(self, outcome: str, reason: str = "") -> None:
        self._transaction.counts.outcomes[outcome, reason] += 1

    def _match(self, arrivals: list[Row], known: dict[str, Row]) -> None:
        """Bring the `known` rows up to date. Without turns, the usual cases call no method."""
        horizon, most_bytes, pass_on = self.store.horizon, self._most_bytes, self._labelled.append
        has_turns, joined = bool(self.store.turns.sent), 0
        window = -1 if self._rules.holds_labels or has_turns else self._rules.window
        for new in arrivals:
            id_, time, kind, body = new
            if (old := known.get(id_)) is None:
                if (time, id_) > horizon:
                    known[id_] = new if kind == EVENT and not has_turns else self._admit(new)
                else:
                    self._turn_away(new)
                continue
            _, old_time, old_kind, features = old
            is_due = kind == LABEL and old_kind == EVENT and 0 <= time - old_time <= window
            if is_due and 0 not in features:  # A label for an event that has only features.
                name = body.name
                event = NativeEvent(id=id_, features=Raw(features), label=name, weight=body.weight)
                if len(line := encode_event(event)) <= most_bytes:
                    pass_on((time, line, _REAL))
                    known[id_], joined = (id_, time, JOINED, name.encode()), joined + 1
                    continue
            known[id_] = kept = self._meet(old, new)
            if kept[2] == LABEL and kind != old_kind:
                known[id_] = rows.having_met(kept, old if kind == LABEL else new)
        self._transaction.counts.count("joined", joined)

    def _admit(self, row: Row) -> Row:
        """Take in a new row. A late event may have missed its turn, and has it now."""
        if row[2] == LABEL:
            return *row[:3], row[3].packed()
        self._give_default(row, row[1])
        return row

    def _turn_away(self, row: Row) -> None:
        """Dispose of a row that came after its window closed. An event gets no default label then,
        since its real one may have gone unmatched."""
        if row[2] < LABEL and self._rules.default_label is not None:
            self._count("skipped", "too_late")
        else:
            self._expire(row)

    def _meet(self, old: Row, new: Row) -> Row:
        (id_, old_time, old_kind, old_body), (_, time, kind, body) = old, new
        if not self._rules.meet(time, old_time):
            lost, kept = (old, new) if old_time < time else (new, old)
            is_from_the_future = kept[2] == LABEL and kept[1] > self.store.clock + self._rules.grace
            if is_from_the_future and (lost[1], id_) > self.store.horizon:
                lost, kept = kept, lost
            is_late = lost is new and (time, id_) <= self.store.horizon
            (self._turn_away if is_late else self._expire)(lost)
            return self._admit(new) if kept is new else old
        if old_kind >= JOINED and old_body == REFUSED and (kind == LABEL or time > old_time):
            return self._admit((id_, max(time, old_time), kind, body))
        if kind == LABEL and old_kind >= LABEL:
            first = old_body.decode() if old_kind == JOINED else rows.unpack_list(old_body)[0]
            if body.name == first:
                self._count("repeated_label")
            else:
                message = (
                    f"the label differs from the first, got {shown(body.name)} for {shown(id_)}"
                )
                message += f" after {shown(first)}"
                self._transaction.refuse(body.original, Refused("conflicting_label", message))
            return old
        if LABEL in (kind, old_kind):
            return self._join(old, new, True) if kind == LABEL else self._join(new, old, False)
        self._count("duplicate_event")
        if time <= old_time:
            return old
        if old_kind >= JOINED:
            return id_, time, old_kind, old_body
        # A real label must replace just what was learned, and a row's deletion has no values.
        is_learned = old_kind == EVENT and not rows.event_parts(old_body)[3]
        is_learned &= self._rules.is_provisional or self.store.turns.is_past(old)
        if is_learned or (old_kind == EVENT and not rows.has_values(new)):
            self._marks.append(rows.passed_over(new, b"" if is_learned else rows.DELETION))
            return old
        return self._admit(new)

    def _join(self, event: Row, label_row: Row, is_admitted: bool) -> Row:
        (id_, time, _, _), label, met = event, _label(label_row), max(event[1], label_row[1])
        rules, turns = self._rules, self.store.turns
        is_held = rules.holds_labels and (time, id_) > self.store.horizon
        if rules.is_provisional:
            if label.name != rules.default_label:
                turns.lags.note(label.name, time, met)
            is_prompt = label.name == rules.default_label or turns.lags.is_prompt(label.name)
            is_held = is_prompt and not turns.is_past(event) and (time, id_) > self.store.horizon
        try:
            labelled = self._event(event, label.name, met)
            if is_held and labelled.keys:
                labelled.arrived = (
                    rules.closes(time) if rules.holds_labels else max(turns.due(event), met)
                )
            # An event whose label was waiting got no provisional one.
            if is_admitted and (sent := turns.had(event)) and is_sampled(id_, sent.share):
                labelled.replaces = sent.label
                if label.weight is not None or sent.share < 1:
                    labelled.replaces_weight = self._event(event, "", 0, sent.share).weight or 1
            labelled.weight = labelled.weight if label.weight is None else label.weight
            line = self._line(labelled)
        except Refused as refusal:
            message = f"the event of this label is refused: {refusal}"
            self._transaction.refuse(label.original, Refused(refusal.reason, message))
            return id_, met, JOINED, REFUSED
        self._count("joined")
        # Nothing need follow a provisional label that was right.
        if labelled.replaces != label.name or labelled.replaces_weight is not None:
            if is_held:
                return id_, time, HELD, rows.pack((label.name, line))
            self._labelled.append((met, line, _REAL))
        return id_, met, JOINED, label.name.encode()

    def _expire(self, row: Row) -> None:
        (id_, time, kind, body), rules = row, self._rules
        if kind == LABEL and time < self.store.began:
            self._count("skipped", "before_start")
        elif kind == LABEL:
            message = (
                f"no event came within the window{self.store.share.title}, got id {shown(id_)}"
            )
            self._transaction.refuse(_label(row).original, Refused("unmatched_label", message))
        elif kind == HELD:
            self._labelled.append((self.store.clock, rows.unpack_list(body)[1], _REAL))
        elif kind in (JOINED, rows.MARK):
            return
        elif sent := self.store.turns.had(row):
            self._count(*["defaulted"] if is_sampled(id_, sent.share) else _NOT_SAMPLED)
        elif rules.default_label is None:
            self._count("expired")
        elif not is_sampled(id_, rules.default_sample):
            self._count(*_NOT_SAMPLED)
        else:
            try:
                label, share = rules.default_label, rules.default_sample
                event = self._event(row, label, rules.closes(time), share)
                self._labelled.append((self.store.clock, self._line(event), _DEFAULT))
                self._count("defaulted")
            except Refused as refusal:
                self._count("skipped", refusal.reason)

    def _event(self, row: Row, label: str, arrived: int, share: float = 1.0) -> NativeEvent:
        """The row's event with a label. Its weight is divided by the `share` that is sampled."""
        id_, _, kind, body = row
        if kind != EVENT:
            raise Refused(*body.decode().split(" ", 1))
        features, weight, keys, _ = rows.event_parts(body)
        event = NativeEvent(id=id_, features=Raw(features), label=label)
        event.weight = json.decode(weight) if weight else None
        if keys:  # A time ahead of the clock would hold up the labels behind it.
            event.keys, event.arrived = keys.decode(), min(arrived, self.store.clock)
        if share < 1:
            event.weight = values.weight(event.weight) / share
        return event

    def _line(self, event: NativeEvent) -> bytes:
        if len(line := encode_event(event)) > self._most_bytes:
            raise Refused("too_large", f"with its label it is over {self._most_bytes} bytes")
        return line


def _label(row: Row) -> NewLabel | rows.Label:
    return row[3] if isinstance(row[3], NewLabel) else rows.unpack_label(row[3])

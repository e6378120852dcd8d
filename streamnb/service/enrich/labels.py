"""How labels reach the rates: a copy carries its keys to the labelled topic, and back from there.

A label counts just before the first event whose timestamp is after the label's arrival. So no event
sees its own label or a later one, whichever of the two topics is further behind.
"""

from binascii import hexlify
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from streamnb.history.rates import Labels
from streamnb.history.tracker import Readings, Tracker
from streamnb.jit import Bytes, Flags, Floats, Ints
from streamnb.model.input import values
from streamnb.model.input.columns import Column
from streamnb.model.input.encoding import apply_rule
from streamnb.model.input.feature import category_code
from streamnb.service.enrich.checkpoints import HistoryCheckpoint
from streamnb.service.input.decoding import LATE_MEMBERS, Decoder
from streamnb.service.input.native import JOINED
from streamnb.service.input.slices import lag_behind
from streamnb.service.runtime.context import Share
from streamnb.service.runtime.topics import Position
from streamnb.service.versions.gaps import Gaps, lacking_in, left_out
from streamnb.transport.ports import Offsets
from streamnb.transport.records import Partition, Records

_MEMBERS = "keys", "arrived", *LATE_MEMBERS
_SKEWS = 15
_MOST_AT_ONCE = 100_000  # Labels before one batch of events, so that its transaction stays short.
_FRESH = 60_000  # Milliseconds. A label that was joined later than this is part of a backlog.


def carried_keys(tracker: Tracker, readings: Readings, partition: int) -> Bytes:
    """For each event, these int64 in hexadecimal: its partition, its time in microseconds, and for
    each table of rates a hash of the key's fields and one of its value."""
    words = np.empty((len(readings.times), 2 + 2 * len(tracker.rates)), ">i8")
    words[:, 0], words[:, 1] = partition, np.nan_to_num(readings.times)
    words[:, 2::2], words[:, 3::2] = _codes(tracker), readings.keys[:, -len(tracker.rates) :]
    return np.frombuffer(hexlify(words.data), np.uint8).reshape(-1, 16 * words.shape[1])


def _codes(tracker: Tracker) -> list[int]:
    return [int(category_code("\0".join(table.key))) for table in tracker.rates]


class _Piece(NamedTuple):
    """The labels of one fetch, in order. A label's time is NaN if it is that of its arrival."""

    labels: Labels
    offsets: Ints
    is_fresh: Flags
    next_offset: int

    def is_due(self, until: float, *, or_fresh: bool) -> Flags:
        return np.asarray((self.labels.rest["arrival"] < until) | (self.is_fresh & or_fresh))

    def take(self, rows: slice) -> "_Piece":
        labels = Labels(self.labels.keys[rows], self.labels.rest[rows])
        return _Piece(labels, self.offsets[rows], self.is_fresh[rows], self.next_offset)


class LabelFeed:
    """Tells a tracker the labels from `positions` on, but not those in `gaps` or of other tasks.

    Arrivals are record timestamps, and `skews` is how far the latest events' times were ahead of
    theirs. A label is dated by their median, as one event's clock may be wrong. When the gaps
    change, it reads again what was `counted` under the former ones, and tells the difference.
    """

    def __init__(self, tracker: Tracker, share: Share, start: HistoryCheckpoint) -> None:
        self._tracker, self._share, self._source = tracker, share, share.keep()
        self.skews, self.gaps, self.counted = start.skews, start.gaps, start.counted
        self._topic = topic = share.topics["labelled"]
        self._seek(share.resume_points(topic.partitions, start.labelled.within(topic)))
        fields = sorted({field for table in tracker.rates for field in table.key})
        self._decoder = Decoder(share.reader, fields, _MEMBERS)

    def stored(self) -> dict[str, Any]:
        """Its fields of the checkpoint."""
        own = {name: getattr(self, name) for name in ("skews", "gaps", "counted")}
        return own | {"labelled": Position.of(self._topic, self.positions)}

    def leave_out(self, gaps: Gaps, learned: Position) -> None:
        """Take the model's gaps for its own, once any earlier change has been counted."""
        self._topic = topic = learned.knowing(self._topic)  # The gaps may be from before a move.
        at = self.positions
        changed = lacking_in(self.gaps, gaps) + lacking_in(gaps, self.gaps)
        if changed and not any(lag_behind(self.counted[0].within(topic), at).values()):
            self.counted, self.gaps = (Position.of(topic, at), self.gaps), gaps
            firsts = {it: min(gap.offsets(topic, it).start for gap in changed) for it in at}
            kept = self._share.cluster.starts(at)
            self._seek({it: min(at[it], max(firsts[it], kept[it])) for it in at})

    def _seek(self, positions: Offsets) -> None:
        self._source.seek(positions)
        self.positions, self._backlog = positions, self._share.cluster.ends(positions)
        self._queues: dict[Partition, deque[_Piece]] = {each: deque() for each in positions}

    def tell_before(self, readings: Readings, timestamps: Ints) -> Floats:
        """Tell the labels that came before these events. Returns each event's clock."""
        # No event is taken to be later than one that follows it.
        clock = np.minimum.accumulate(1e3 * timestamps[::-1].astype(float))[::-1]
        is_read = readings.keys.any(axis=1)
        new = (readings.times - 1e3 * timestamps)[is_read]
        self._tell(clock[-1], clock[is_read], new, or_fresh=False)
        self.skews = (*self.skews, *new[-_SKEWS:].tolist())[-_SKEWS:]
        return clock

    def tell_in_lull(self, has_read_all_events: Callable[[], bool]) -> None:
        """While no event waits, count what any next one would see, so that servers see it too."""
        self._fetch()
        latest = -np.inf if self._tracker.latest is None else self._tracker.latest
        latest -= sum(self.skews[-1:])
        is_due = (own[0].is_due(latest, or_fresh=True)[:1] for own in self._queues.values() if own)
        if any(first.all() for first in is_due) and has_read_all_events():
            self._tell(latest, np.zeros(0), np.zeros(0), or_fresh=True)
            self._tracker.release()

    def _tell(self, until: float, clock: Floats, new: Floats, *, or_fresh: bool) -> None:
        """Each event that came at a time of `clock` has a `new` skew."""
        told, skews = 0, np.concatenate([self.skews or new[:1].tolist() or [0.0], new])
        while told < _MOST_AT_ONCE and self._fetch():
            before = dict(self.positions)
            for partition, queue in ((it, own) for it, own in self._queues.items() if own):
                piece = queue.popleft()
                count = int(np.append(piece.is_due(until, or_fresh=or_fresh), False).argmin())
                labels, rest = piece.take(slice(count)).labels, piece.take(slice(count, None))
                arrivals, times = labels.rest["arrival"], labels.rest["time"]
                last = len(skews) - len(new) - 1 + clock.searchsorted(arrivals, "right")
                nearest = np.maximum(last[:, None] - np.arange(_SKEWS), 0)
                dated = arrivals + np.sort(skews[nearest])[:, _SKEWS // 2]
                np.copyto(times, dated, where=np.isnan(times))
                self._tracker.tell(labels)
                told += count
                self.positions[partition] = int(np.append(rest.offsets, rest.next_offset)[0])
                if len(rest.offsets):
                    queue.appendleft(rest)
            if self.positions == before:
                return

    def _fetch(self) -> bool:
        """Returns whether any label waits. It waits only for what was there at the start."""
        if empty := [each for each, queue in self._queues.items() if not queue]:
            self._source.hold(self._queues.keys() - empty)
            is_behind = any(self.positions[each] < self._backlog[each] for each in empty)
            for records in self._source.poll(1.0 if is_behind else 0):
                self._queues[records.partition].append(self._read(records))
        return any(self._queues.values())

    def _read(self, records: Records) -> _Piece:
        """The labels among labelled events. A bad one is left for the learner to dead-letter."""
        records = records.without(records.find_header(JOINED[0])[:, 1].nonzero()[0].tolist())
        decoded, tracker = self._decoder.decode(records), self._tracker
        stamps, weights = records.timestamps[decoded.rows], decoded.weights()
        keys = tracker.read_keys(decoded.features())[0][:, -len(tracker.rates) :]
        happened = np.full(len(keys), np.nan)
        for rows, words in _unpacked(decoded.member("keys")):
            happened[rows] = words[:, 1]
            for place, code in enumerate(_codes(tracker)):
                found, at = np.nonzero(words[:, 2::2] == code)
                keys[rows[found], place] = words[found, 3 + 2 * at]
            if self._share.tasks > 1:
                keys[rows[words[:, 0] != self._share.number]] = 0
        arrived = np.fmin(_numbers(decoded.member("arrived")), stamps)
        labels, _ = Labels.read(keys, decoded.labels(), 1e3 * arrived, weights)
        is_provisional = np.array(list(map(bool, decoded.member("provisional"))), bool)
        labels.rest["time"] = np.where(is_provisional, happened, np.nan)

        earlier, _ = Labels.read(keys, decoded.member("replaces"), happened, weights)
        amounts = _numbers(decoded.member("replaces_weight"))
        is_counted = (earlier.rest["class"] != 0) & (labels.rest["class"] != 0)
        earlier.rest["weight"] = (
            np.where(amounts >= 0, amounts, earlier.rest["weight"]) * is_counted
        )
        both = np.column_stack([earlier.withdrawn(1e3 * arrived).rest, labels.rest]).ravel()
        both["weight"] *= self._signs(records)[decoded.rows].repeat(2)
        rows = (kept := np.flatnonzero(both["weight"])) // 2
        offsets, is_fresh = records.offsets[decoded.rows][rows], (stamps - arrived < _FRESH)[rows]
        return _Piece(Labels(keys[rows], both[kept]), offsets, is_fresh, records.next_offset)

    def _signs(self, records: Records) -> Ints:
        """For each record, 1 to count it, -1 to take it back, or 0."""
        (through, former), topic = self.counted, self._topic
        is_new = records.offsets >= through.within(topic).get(records.partition, 0)
        is_uncounted = is_new | left_out(former, topic, records)
        return is_uncounted.astype(np.int64) - left_out(self.gaps, topic, records)


def _numbers(column: Column) -> Floats:
    """NaN for whatever is no number."""
    numbers, places, _ = apply_rule(lambda value: values.numeric("", value), column, np.nan)
    return np.array(numbers, float)[places]


def _unpacked(texts: Column) -> list[tuple[Ints, Ints]]:
    """The rows that have `carried_keys`, and their words, in a group for each width."""
    groups: dict[int, dict[int, bytes]] = defaultdict(dict)
    for row, text in enumerate(texts):
        try:
            if len(data := bytes.fromhex(text)) % 16 == 0 < len(data):  # type: ignore[arg-type]
                groups[len(data)][row] = data
        except (TypeError, ValueError):
            continue
    return [
        (np.array([*own]), np.frombuffer(b"".join(own.values()), ">i8").reshape(len(own), -1))
        for own in groups.values()
    ]

"""The latest events that had an id, with their features, so that a repeat is counted once.

An event is a repeat if it has the id of one of them and the same time, keys and values. An id alone
is not enough, since a change topic sends each version of a row under one id.

The rows are a ring, and a row's id is its place in it, so the history topic needs no tombstones for
them. In place of the two times, a row holds a hash of what was read and a hash of that with the id.
"""

from typing import Any, NamedTuple

import numpy as np

from streamnb.history.kernels import (
    COMMITTED,
    EARLIER,
    EVENTS,
    FIRST_CELL,
    LAST,
    SEEN,
    Store,
    row_of,
)
from streamnb.history.keys import NO_KEY
from streamnb.history.table import Table
from streamnb.jit import Floats, Ints, inlined, loop, monomorphic

REMEMBERED = 32_768
_ODD, _BITS, _DAY = 0x2545F4914F6CDD1D, 2**52 - 1, 86_400e6


class _Index(NamedTuple):
    """For each of the two hashes, chains of events' numbers, from the newest of a bucket back.

    A chain ends at the first event that has left the ring, so nothing is ever taken out.
    """

    newest: Ints  # By bucket.
    before: Ints  # By place in the ring, as `hashes` is.
    hashes: Ints


class Recent(Table):
    _index: _Index | None = None  # Made from the rows when it is next needed.

    def match(
        self, ids: Ints, times: Floats, keys: Ints, values: Floats, count: bool, by_content: bool
    ) -> Ints:
        """Find the repeats, and clear their `keys`, which are by table. The result is `exchange`'s.

        With `by_content`, an event without an id repeats one that was the same in all else.
        """
        if self._index is None:
            self._index = _Index(*(np.zeros((2, n * REMEMBERED), np.int64) for n in (2, 1, 1)))
            _link_all(self._index, _in_order(self.rows))
        found, latest = np.zeros((len(ids), 3), np.int64), self._store.marks[EVENTS]
        _match(self._index, (ids, times, keys, values), latest, count, by_content, found)
        return found

    def exchange(self, found: Ints, features: Floats) -> None:
        """Give the repeats their first features, and remember those of the new events."""
        self.reserve(min(len(found), REMEMBERED))
        _exchange(self._store, found, features)

    def put(self, ids: Ints, rows: Floats) -> None:
        super().put(ids, rows)
        marks = self._store.marks
        if self._index and (rows[:, SEEN] > marks[EVENTS]).all():  # As when a server follows.
            _link_all(self._index, _in_order(rows))
        else:
            self._index = None
        marks[EVENTS] = rows[:, SEEN].max(initial=marks[EVENTS])

    def take_changes(self) -> tuple[Ints, Floats]:
        committed, latest = self._store.marks[[COMMITTED, EVENTS]].tolist()
        self._changed = [np.arange(max(committed, latest - REMEMBERED), latest) % REMEMBERED + 1]
        return super().take_changes()


def _in_order(rows: Floats) -> Ints:
    """The two hashes and the number of each event."""
    held = rows[rows[:, LAST] > 0][:, [LAST, EARLIER, SEEN]].astype(np.int64)
    return np.ascontiguousarray(held[np.argsort(held[:, 2])])


@inlined
def _link(index: _Index, hashes: Ints, number: int) -> None:
    for side in range(2):
        bucket, place = hashes[side] % (2 * REMEMBERED), number % REMEMBERED
        index.hashes[side, place] = hashes[side]
        index.before[side, place] = index.newest[side, bucket]
        index.newest[side, bucket] = number


@loop
def _link_all(index: _Index, held: Ints) -> None:
    for row in range(len(held)):
        _link(index, held[row], held[row, 2])


@inlined
def _mixed(word: Any) -> Any:
    """Spread the word's bits, so that sums of words seldom agree by chance. 0 stays 0."""
    word = (word ^ (word >> 32)) * _ODD
    return word ^ (word >> 29)


@inlined
def _fingerprint(events: Any, row: int, hashes: Ints) -> None:
    """Each hash has as many bits as a float holds. Without keys both stay 0."""
    ids, times, keys, values = events
    total, has_keys, is_named = _mixed(np.float64(times[row]).view(np.int64)), False, ids[row] != 0
    is_reading = False
    for value in values[row]:
        total += 0 if np.isnan(value) else _mixed(np.float64(value).view(np.int64))
        is_reading |= not np.isnan(value) and times[row] % _DAY != 0.0
    for key in keys[:, row]:
        total, has_keys = total + _mixed(key), has_keys | (key != NO_KEY)
        # An id that is also a key names a machine. Only a time of day and values name its reading.
        is_named &= key != ids[row] or is_reading
    if has_keys:
        hashes[0] = (_mixed(total) & _BITS) + 1
        hashes[1] = ((_mixed(_mixed(total) ^ ids[row]) & _BITS) + 1) * is_named


@monomorphic
def _match(
    index: _Index, events: Any, latest: int, count: bool, by_content: bool, found: Ints
) -> None:
    """`found` gets each event's two hashes and its number, or that of the event that it repeats."""
    for row, own in enumerate(found):
        _fingerprint(events, row, own)
        side, gone = 1 if own[1] else 0, max(latest - REMEMBERED, 0)
        wanted = own[side] if side or by_content else 0
        number = index.newest[side, wanted % (2 * REMEMBERED)] if wanted else 0
        while number > gone and index.hashes[side, number % REMEMBERED] != wanted:
            number = index.before[side, number % REMEMBERED]
        if number > gone:
            own[2], events[2][:, row] = number, NO_KEY
        elif count and side:
            own[2] = latest = latest + 1
            _link(index, own, latest)


@monomorphic
def _exchange(store: Store, found: Ints, features: Floats) -> None:
    for event, number in enumerate(found[:, 2]):
        if number:
            row = store.rows[row_of(store, (number - 1) % REMEMBERED + 1, True)]
            source, target = row[FIRST_CELL:], features[event]
            if number > store.marks[EVENTS]:
                row[LAST], row[EARLIER], row[SEEN] = found[event, 0], found[event, 1], number
                source, target, store.marks[EVENTS] = target, source, number
            for at in range(len(source)):
                target[at] = source[at]

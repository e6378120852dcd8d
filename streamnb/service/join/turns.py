"""Which pending events have had their turn for a provisional label.

Each stratum's events have theirs in the order of time and id. So a checkpoint need only say how far
each has come, and no row changes. `streamnb.lags` says how long they wait, and why.
"""

from streamnb.job import LabelRules
from streamnb.lags import STRATA, Lags, stratum
from streamnb.service.join.pending import Pending
from streamnb.service.join.rows import EVENT, Horizon, JoinCheckpoint, Row, Sent, event_parts

_MOST_CHANGES = 16  # Of the rules for default labels, within one window.


class Turns:
    def __init__(self, start: JoinCheckpoint, rules: LabelRules) -> None:
        self.sent = tuple(it for it in start.provisional if max(it.reached) > start.horizon)
        self.lags, self.are_done = start.lags, not rules.is_provisional
        if rules.is_provisional:
            last = start.provisional[-1].reached if start.provisional else (start.horizon,) * STRATA
            now = Sent(str(rules.default_label), rules.default_sample, last)
            if not self.sent and start.waiting_events and not self.lags.sample:
                self.lags = Lags.guessed(rules.window)  # As long as these were to wait until now.
            self.lags.limit(rules.window)
            if now not in self.sent[-1:]:
                self.sent = (*self.sent[-_MOST_CHANGES:], now)

    def due(self, row: Row) -> int:
        return row[1] + self.lags.by_stratum()[stratum(row[0])]

    def is_past(self, row: Row) -> bool:
        return bool(self.sent) and (row[1], row[0]) <= self.sent[-1].reached[stratum(row[0])]

    def had(self, row: Row) -> Sent | None:
        """The rules under which an event had its turn. One that could not be read has none."""
        place, number = (row[1], row[0]), stratum(row[0])
        for sent in self.sent:
            if place <= sent.reached[number]:
                return sent if row[2] == EVENT and not event_parts(row[3])[3] else None
        return None

    def take(self, pending: Pending, clock: int, most: int) -> list[tuple[int, Row]]:
        """About the `most` next rows whose turn has come, each with the time at which it did."""
        due, each, now = list[tuple[int, Row]](), most // STRATA + 1, self.sent[-1]
        reached, self.are_done = list[Horizon](), True
        for number, (lag, last) in enumerate(zip(self.lags.by_stratum(), now.reached, strict=True)):
            rows = pending.in_turn(number, last, clock - lag, each)
            due += [(row[1] + lag, row) for row in rows]
            is_all = len(rows) < each
            self.are_done &= is_all
            reached.append(max(last, (clock - lag + 1, "") if is_all else rows[-1][1::-1]))
        self.sent = (*self.sent[:-1], now._replace(reached=tuple(reached)))
        return due

"""The demo's score, on stderr: redrawn on a terminal, and elsewhere a line now and then."""

import time
from collections import Counter, deque

import msgspec
import numpy as np
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from streamnb.evaluation.ranking import Ranking
from streamnb.terminal import printable
from streamnb.transport.records import Records

_LINE_SECONDS = 2.0


class Posterior(msgspec.Struct):
    id: int
    prediction: str
    posteriors: dict[str, float]
    model: int


class Scoreboard:
    """One scorer's answers. With a `rare` class it shows average precision, and not accuracy."""

    def __init__(self, rare: str | None = None) -> None:
        self.awaited: dict[int, str] = {}  # The label of each event that has no posterior yet.
        self.truths, self.refused = Counter[str](), Counter[str]()  # By label, and by message.
        self.scored = self.correct = self.version = 0
        self.live = Live(console=Console(stderr=True), refresh_per_second=5)
        self._rare, self._ranking = rare, Ranking()
        self._latest: deque[tuple[Posterior, str]] = deque(maxlen=6)
        self._started = self._line_due = 0.0
        self._line = ""

    def note(self, records: Records) -> None:
        """Count posteriors, or the dead letters of events."""
        if records.partition.topic.endswith(".dead"):
            for notes in (dict(records.headers(row)) for row in range(len(records))):
                if (notes[b"streamnb.topic"] or b"").endswith(b".events"):
                    self.refused[(notes[b"streamnb.message"] or b"").decode()] += 1
            return
        found = (msgspec.json.decode(it, type=Posterior) for it in filter(None, records.values()))
        answers = [(it, self.awaited.pop(it.id)) for it in found if it.id in self.awaited]
        for posterior, truth in answers:
            self._started, self.version = self._started or time.monotonic(), posterior.model
            self.scored += 1
            self.correct += posterior.prediction == truth
            self.truths[truth] += 1
            if self._rare in (None, truth, posterior.prediction):
                self._latest.append((posterior, truth))
        if self._rare and answers:
            shares = np.array([posterior.posteriors[self._rare] for posterior, _ in answers])
            self._ranking.add(shares, np.array([truth == self._rare for _, truth in answers]))

    def average_precision(self) -> float:
        figures = self._ranking.histogram().figures() if self.scored else None
        return figures["average_precision"] if figures else 0.0

    def show(self) -> None:
        if self.live.console.is_terminal:
            self.live.update(Group(Text(self._headline(), "bold"), self._table()))
        elif time.monotonic() >= self._line_due and (line := self._headline()) != self._line:
            self.live.console.out(line)
            self._line, self._line_due = line, time.monotonic() + _LINE_SECONDS

    def _headline(self) -> str:
        if not self.scored:
            return "Waiting for the first model; a first run compiles the kernels"
        parts, elapsed = [f"{self.scored:,} scored"], time.monotonic() - self._started
        if self.scored >= 1000 and elapsed >= 1:  # The first posteriors all come in one instant.
            parts.append(f"{self.scored / elapsed:,.0f} a second")
        if not self._rare:
            parts.append(f"accuracy {self.correct / self.scored:.1%}")
        elif precision := self.average_precision():
            parts.append(f"average precision {precision:.2f}")
        return ", ".join([*parts, f"model version {self.version}"])

    def _table(self) -> Table:
        headings = "event", "prediction", "label", "posteriors"
        table = Table(*headings, box=None, show_header=bool(self._latest))
        for each, truth in self._latest:
            top = Counter(each.posteriors).most_common(3)
            shares = Text("  ".join(f"{printable(c)} {p:.3f}" for c, p in top), no_wrap=True)
            said = Text(printable(each.prediction), "green" if each.prediction == truth else "red")
            table.add_row(str(each.id), said, Text(printable(truth)), shares)
        return table

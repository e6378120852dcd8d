"""What a scorer makes of a batch of records with the model. No I/O."""

import logging

import msgspec
import numpy as np

from streamnb.errors import Refused
from streamnb.model.health import Absences, Monitor, about_missing
from streamnb.model.input.columns import Columns
from streamnb.service.input.decoding import Decoder
from streamnb.service.input.native import TRACE
from streamnb.service.input.reading import EventReader
from streamnb.service.runtime.counts import Counts
from streamnb.service.versions.served import Served
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.records import Records

_JUDGED_AT_ONCE = 500  # Events, for the features that they lack.
_NOTE_BYTES = 2000  # A broker keeps 4,096 beside an offset.
log = logging.getLogger(__name__)


class Scoring:
    """`note` has the lost features as JSON. It is committed with the offsets, for `status`."""

    def __init__(self, served: Served, reader: EventReader) -> None:
        self._served, self._decoder = served, Decoder(reader, served.features)
        self._monitor, self.absences, self.note = Monitor(), Absences(_JUDGED_AT_ONCE), ""

    def switch_to(self, served: Served) -> None:
        """Go on with another version, without repeating the warnings that were given."""
        if served is not self._served and served.features != self._served.features:
            self._decoder = Decoder(self._decoder.reader, served.features)
        self._served = served

    def score(
        self, records: Records, size_limit: int, counts: Counts
    ) -> tuple[Outgoing, dict[int, Refused]]:
        """Every record ends as a posterior, a refusal, or a null that is counted and skipped."""
        events = self._decoder.decode(records)
        records = records.without([*events.refusals, *events.nulls])
        features = events.features()
        assert isinstance(features, Columns)
        predictor, writer, absent = self._served.view(tuple(features.columns))
        rows, refusals = predictor.encode(features)
        lines = events.id_lines()
        ids = events.known_ids() if lines is None else lines
        text, bounds, predictions, novelty = writer.write(ids, rows, events.fields())
        posteriors = Outgoing.replying(records, text, bounds, TRACE)
        for row in np.flatnonzero(posteriors.sizes() > size_limit).tolist():
            message = f"the posterior and its key would exceed the topic's {size_limit} bytes"
            refusals.setdefault(row, Refused("too_large", message))
        if unscored := list(refusals):
            rows, predictions = np.delete(rows, unscored, 0), np.delete(predictions, unscored)
            records = records.without(unscored)
        for finding in self._monitor.after_scoring(predictor, rows):
            log.warning("scorer: %s", finding.message)
        counts.count("scored", len(rows))
        counts.count("skipped", len(events.nulls))
        missing = counts.count_scored(predictor, rows, predictions, records.timestamps)
        counts.missing.update(lacking := dict.fromkeys(absent, len(rows)))
        if self.absences.count(self._served.presence, missing | lacking, len(rows)):
            self._announce(self.absences.lost)
        if novelty is not None:
            counts.novelty.append(np.delete(novelty, unscored))
        by_record = {int(events.rows[row]): why for row, why in refusals.items()}
        return posteriors.without(unscored), events.refusals | by_record

    def _announce(self, lost: list[str]) -> None:
        for finding in about_missing(lost):
            log.warning("scorer: %s", finding.message)
        while len(note := msgspec.json.encode(lost)) > _NOTE_BYTES:
            lost = lost[: len(lost) // 2]
        self.note = note.decode() if lost else ""

"""What a scorer makes of a batch of records with one version of the model. No I/O."""

import logging
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from streamnb._jit import Bytes
from streamnb.errors import Refused
from streamnb.events.posteriors import PosteriorWriter
from streamnb.model.health import Monitor
from streamnb.model.input.columns import Columns
from streamnb.model.scoring.exact import Predictor
from streamnb.model.scoring.novelty import Novelty
from streamnb.service.input.decoding import Decoder
from streamnb.service.input.reading import EventReader
from streamnb.service.runtime.counts import Counts
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.records import Records

_TRACE_HEADER = b"traceparent"
log = logging.getLogger(__name__)


class Scored(NamedTuple):
    posteriors: Outgoing
    refusals: dict[int, Refused]


class _View(NamedTuple):
    """The model for the features that a batch has."""

    predictor: Predictor
    writer: PosteriorWriter
    absent: set[str]


class Scoring:
    def __init__(
        self,
        predictor: Predictor,
        version: int,
        reader: EventReader,
        explain: int = 0,
        novelty: Novelty | None = None,
    ) -> None:
        self._predictor, self.monitor = predictor, Monitor()
        self._decoder = Decoder(reader, predictor.features)
        self._view = lru_cache(4)(partial(_view, predictor, version, explain, novelty))
        if novelty:  # Its first call measures the recent events, which no batch should wait for.
            novelty(np.zeros((1, len(predictor.features))))

    def warm_up(self) -> None:
        """Compile every kernel now, rather than while a group and a transaction wait."""
        names = self._predictor.features
        self._view(names).writer.write([None], np.zeros((1, len(names))))
        self.score(as_records(Outgoing.of([b'{"features": {}}', b"\0"])), 0, Counts())

    def score(self, records: Records, size_limit: int, counts: Counts) -> Scored:
        """Every record ends as a posterior, a refusal, or a null that is counted and skipped."""
        events = self._decoder.decode(records)
        records = records.without([*events.refusals, *events.nulls])
        features = events.features()
        assert isinstance(features, Columns)
        predictor, writer, absent = self._view(tuple(features.columns))
        rows, refusals = predictor.encode(features)
        ids: Bytes | list[object] | None = events.id_lines()
        if ids is None and None in (ids := events.ids()):
            prefix, offsets = f"{records.partition}:", records.offsets.tolist()
            ids = [
                f"{prefix}{at}" if id_ is None else id_
                for id_, at in zip(ids, offsets, strict=True)
            ]
        text, bounds, predictions, novelty = writer.write(ids, rows, events.fields())
        posteriors = Outgoing.replying(records, text, bounds, _TRACE_HEADER)
        for row in np.flatnonzero(posteriors.sizes() > size_limit).tolist():
            message = f"the posterior and its key would exceed the topic's {size_limit} bytes"
            refusals.setdefault(row, Refused("too_large", message))
        if unscored := list(refusals):
            rows, predictions = np.delete(rows, unscored, 0), np.delete(predictions, unscored)
            records = records.without(unscored)
        for finding in self.monitor.after_scoring(predictor, rows):
            log.warning("scorer: %s", finding.message)
        counts.count("scored", len(rows))
        counts.count("skipped", len(events.nulls))
        counts.count_scored(predictor, rows, predictions, records.timestamps)
        counts.missing.update(dict.fromkeys(absent, len(rows)))
        if novelty is not None:
            counts.novelty.append(np.delete(novelty, unscored))
        by_record = {int(events.rows[row]): why for row, why in refusals.items()}
        return Scored(posteriors.without(unscored), events.refusals | by_record)


def _view(
    whole: Predictor, version: int, explain: int, novelty: Novelty | None, names: tuple[str, ...]
) -> _View:
    present = set(names)
    predictor = whole.narrowed(np.flatnonzero([name in present for name in whole.features]))
    measure = (lambda rows: novelty(predictor.widened(rows))) if novelty else None
    writer = PosteriorWriter(predictor, version, explain, measure)
    return _View(predictor, writer, set(whole.features).difference(predictor.features))

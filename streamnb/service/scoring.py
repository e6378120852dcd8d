"""What a scorer makes of a batch of records with one version of the model. No I/O."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from streamnb._jit import Floats
from streamnb.errors import Refused
from streamnb.events.mapping import key_id
from streamnb.events.posteriors import PosteriorWriter
from streamnb.events.shaped import Decoded, ShapedDecoder, Unshapely
from streamnb.model.predictor import Predictor
from streamnb.service.reading import EventReader
from streamnb.service.tally import Tally
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.records import Records

_TRACE_HEADER = b"traceparent"


class Scored(NamedTuple):
    posteriors: Outgoing
    refusals: dict[int, Refused]


class Scoring:
    def __init__(
        self, predictor: Predictor, version: int, reader: EventReader, explain: int = 0
    ) -> None:
        self._predictor = predictor
        self._reader = reader
        self._writer = PosteriorWriter(predictor, version, explain)
        self._shaped: ShapedDecoder | None = None
        with suppress(Unshapely):
            self._shaped = ShapedDecoder(reader.mapper, predictor)

    def warm_up(self) -> None:
        """Compile every kernel now, rather than while a group and a transaction wait."""
        self._writer.write([None], np.zeros((1, len(self._predictor.features))))
        self.score(as_records(Outgoing.of([b"{}"])), 0, Tally())

    def score(self, records: Records, size_limit: int, tally: Tally) -> Scored:
        """Every record ends as a posterior, a refusal, or a null that is counted and skipped."""
        (rows, ids, fields, _), refusals, nulls = self._decode(records)
        if None in ids:
            prefix, offsets = f"{records.partition}:", records.offsets.tolist()
            ids = [
                f"{prefix}{at}" if id_ is None else id_
                for id_, at in zip(ids, offsets, strict=True)
            ]
        text, bounds, predictions = self._writer.write(ids, rows, fields)
        posteriors = Outgoing.replying(records, text, bounds, _TRACE_HEADER)
        for row in {*np.flatnonzero(posteriors.sizes() > size_limit).tolist()}.difference(nulls):
            message = f"the posterior and its key would exceed the topic's {size_limit} bytes"
            refusals.setdefault(row, Refused("too_large", message))
        unscored = [*refusals, *nulls]
        if unscored:
            rows, predictions = np.delete(rows, unscored, 0), np.delete(predictions, unscored)
            records = records.without(unscored)
        tally.count("scored", len(rows))
        tally.count("skipped", len(nulls))
        tally.count_scored(self._predictor, rows, predictions, records.timestamps)
        return Scored(posteriors.without(unscored), refusals)

    def _decode(self, records: Records) -> tuple[Decoded, dict[int, Refused], list[int]]:
        decoded = self._decode_quickly(records)
        left_over = set(decoded.left_over)
        if not self._reader.mapper.is_native:
            left_over.update(self._reader.native_rows(records))
        if not left_over:
            return decoded, {}, []
        events, refusals, nulls = self._reader.read(records, sorted(left_over))
        encoded, refused = self._predictor.encode([event.features for event in events.values()])
        rows = list(events)
        decoded.rows[rows] = encoded
        refusals.update({rows[index]: refusal for index, refusal in refused.items()})
        for row, event in events.items():
            decoded.ids[row] = event.id
            if decoded.fields is not None:
                decoded.fields[row] = event.fields
        return decoded, refusals, nulls

    def _decode_quickly(self, records: Records) -> Decoded:
        with suppress(Refused):
            if self._shaped is not None:
                decoded = self._shaped.decode(records.values())
                if self._reader.mapper.id is None:
                    decoded.ids[:] = map(key_id, records.keys())
                return decoded
        count = len(records)
        rows: Floats = np.full((count, len(self._predictor.features)), np.nan)
        fields = [None] * count if self._reader.mapper.passthrough else None
        return Decoded(rows, [None] * count, fields, list(range(count)))

"""Records to a model's rows. Each way takes what it can, and leaves the rest to a slower one."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from streamnb.errors import Refused
from streamnb.events.mapping import NATIVE, key_id
from streamnb.events.shaped import Decoded, NoFastPath, ShapedDecoder
from streamnb.events.stencil import Stencil
from streamnb.model.scoring.exact import Predictor
from streamnb.service.input.reading import EventReader
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.records import Records

_WORTH_A_STENCIL = 64  # Records in a batch, from which cutting a stencil pays.


class Decoder:
    def __init__(self, predictor: Predictor, reader: EventReader) -> None:
        self._predictor = predictor
        self._reader = reader
        self._stencil: Stencil | None = None
        self._shaped: ShapedDecoder | None = None
        with suppress(NoFastPath):
            self._shaped = ShapedDecoder(reader.mapper, predictor)

    def warm_up(self) -> None:
        """Compile the kernels of every way."""
        sample = b'{"id": 0, "features": {}}'
        records = as_records(Outgoing.of([sample]))
        Stencil(sample, NATIVE, self._predictor).decode(records.data, records.value_spans())
        self.decode(records)

    def decode(self, records: Records) -> tuple[Decoded, dict[int, Refused], list[int]]:
        """A row for every record, with the refusals and the nulls among them."""
        decoded = self._decode_quickly(records)
        left_over = set(decoded.left_over)
        if not self._reader.mapper.is_native:
            left_over.update(self._reader.native_rows(records))
        if not left_over:
            return decoded, {}, []
        events, refusals, nulls = self._reader.read(records, sorted(left_over))
        encoded, refused = self._predictor.encode([event.features for event in events.values()])
        rows = list(events)
        refusals.update({rows[index]: refusal for index, refusal in refused.items()})
        ids, fields = [e.id for e in events.values()], [e.fields for e in events.values()]
        return decoded.with_rows(rows, Decoded(encoded, ids, fields, [])), refusals, nulls

    def _decode_quickly(self, records: Records) -> Decoded:
        decoded = self._by_stencil(records)
        if decoded is None:
            decoded = self._by_shape(records)
        elif rows := decoded.left_over:
            rest = replace(records, table=records.table[rows])
            decoded = decoded.with_rows(rows, self._by_shape(rest))
        if self._reader.mapper.id is None:
            try:
                decoded.ids[:] = map(key_id, records.keys())
            except Refused:
                return self._undecoded(len(records))
        return decoded

    def _by_stencil(self, records: Records) -> Decoded | None:
        if self._stencil is None and len(records) >= _WORTH_A_STENCIL:
            (sample,) = records.cut(1)[0].values()
            with suppress(NoFastPath):
                self._stencil = Stencil(sample or b"", self._reader.mapper, self._predictor)
        if self._stencil is None:
            return None
        decoded = self._stencil.decode(records.data, records.value_spans())
        if len(decoded.left_over) > len(records) / 2:
            self._stencil = None
            return None
        return decoded

    def _by_shape(self, records: Records) -> Decoded:
        if self._shaped is None:
            return self._undecoded(len(records))
        return self._shaped.decode(records.values())

    def _undecoded(self, count: int) -> Decoded:
        rows = np.full((count, len(self._predictor.features)), np.nan)
        fields = [None] * count if self._reader.mapper.passthrough else None
        return Decoded(rows, [None] * count, fields, list(range(count)))

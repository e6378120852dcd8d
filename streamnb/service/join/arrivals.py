"""Records to rows. An event is read only as far as its id, since most never get a label."""

from itertools import repeat

from streamnb.errors import Refused
from streamnb.events.ids import id_text, plain_id_texts
from streamnb.events.labels import NATIVE_LABELS, LabelMapper
from streamnb.service.input.dead_letters import Original, originals
from streamnb.service.input.decoding import Decoder
from streamnb.service.input.native import JOINED, NATIVE
from streamnb.service.input.reading import EventReader
from streamnb.service.join.rows import (
    EVENT,
    LABEL,
    NATIVE_EVENT,
    ROOM_FOR_THE_REST,
    Label,
    Row,
    encode_label,
)
from streamnb.service.runtime.counts import Counts
from streamnb.service.runtime.transaction import Transaction
from streamnb.transport.records import Records


class Arrivals:
    """Each method gives a row for each record, or None for one whose outcome is already counted."""

    def __init__(self, reader: EventReader, labels: LabelMapper, size_limit: int) -> None:
        self._reader = reader
        self._decoder = Decoder(reader, features=())
        self._labels = labels
        self._most_label_bytes = size_limit - ROOM_FOR_THE_REST

    def events(self, records: Records, counts: Counts) -> list[Row | None]:
        rows = self._events(records, counts)
        for row in records.find_header(JOINED[0])[:, 1].nonzero()[0].tolist():
            counts.count("duplicate_event", rows[row] is not None)  # A replay, for scorers alone.
            rows[row] = None
        return rows

    def _events(self, records: Records, counts: Counts) -> list[Row | None]:
        events = self._decoder.decode(records)
        values, times = records.values(), records.timestamps.tolist()
        native = set() if self._reader.mapper.is_native else {*self._reader.native_rows(records)}
        ids = events.ids()
        if len(ids) == len(records) and not native and (texts := plain_id_texts(ids)):
            return list(zip(texts, times, repeat(EVENT), values))  # type: ignore[arg-type]
        rows: list[Row | None] = [None] * len(records)
        for row, id_ in zip(events.rows.tolist(), ids, strict=True):
            # Without an id, an event goes by the one that its posterior has.
            given = f"{records.partition}:{records.offsets[row]}" if id_ is None else id_
            kind = NATIVE_EVENT if row in native else EVENT
            try:
                rows[row] = id_text(given), times[row], kind, values[row] or b""
            except Refused as refusal:
                counts.count("skipped", reason=refusal.reason)
        for why in events.refusals.values():  # A scorer dead-letters these.
            counts.count("skipped", reason=why.reason)
        counts.count("skipped", len(events.nulls))
        return rows

    def labels(self, records: Records, transaction: Transaction) -> list[Row | None]:
        rows: list[Row | None] = []
        times = records.timestamps.tolist()
        for original, time in zip(originals(records, range(len(records))), times, strict=True):
            row = None
            if original.offset in records.unreadable:
                transaction.refuse(original, records.unreadable[original.offset])
            elif original.value is None:
                transaction.counts.count("skipped")
            else:
                try:
                    row = self._label(original, original.value, time)
                except Refused as refusal:
                    transaction.refuse(original, refusal)
            rows.append(row)
        return rows

    def _label(self, original: Original, value: bytes, time: int) -> Row:
        labels = NATIVE_LABELS if NATIVE in original.headers else self._labels
        id_, name, weight = labels.label(
            self._reader.parse(value), original.key, self._reader.parse
        )
        body = encode_label(Label(name, weight, original))
        if len(body) > self._most_label_bytes:
            raise Refused("too_large", f"a label may have at most {self._most_label_bytes} bytes")
        return id_, time, LABEL, body

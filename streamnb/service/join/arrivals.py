"""Events and late labels to rows, by the batch. An event waits as the features to be learned."""

from collections.abc import Callable
from functools import cache
from itertools import repeat
from typing import Any

import numpy as np
from msgspec import Struct, json

from streamnb.errors import Refused
from streamnb.events.ids import id_text
from streamnb.events.mapping import FieldMap, Mapper
from streamnb.history import fields
from streamnb.model.input import values
from streamnb.model.input.columns import DictionaryColumn
from streamnb.model.input.encoding import apply_rule, factorize
from streamnb.service.input import native
from streamnb.service.input.decoding import Decoded, Decoder
from streamnb.service.input.keyed import wrong_keys
from streamnb.service.input.reading import EventReader
from streamnb.service.join.rows import BAD_EVENT, EVENT, LABEL, ROOM_FOR_THE_REST, Row, pack
from streamnb.service.runtime.merge import in_milliseconds
from streamnb.service.runtime.transaction import Original, Transaction, originals
from streamnb.settings import Settings
from streamnb.transport.records import HEADERS_SIZE, KEY_SIZE, TIMESTAMP, VALUE_SIZE, Records

# A row for each record, or None; and by record, the refusals that account for some of the latter.
Rows = tuple[list[Row | None], dict[int, Refused]]


class Arrivals:
    """With `partition_by`, an event whose key is not that field is refused."""

    framed = 0  # The events since the last readable one that need a registry, which is not set.

    def __init__(self, reader: EventReader, settings: Settings) -> None:
        self._reader, self.last_in_seconds = reader, -1
        # With a history, the enricher has checked the keys and dropped the fields.
        self._keyed_by = None if settings.history else settings.partition_by
        self._drop = () if settings.history else settings.withheld
        self._whole, self._id_alone = Decoder(reader, members=["keys"]), Decoder(reader, ())

    def in_milliseconds(self, records: Records) -> Records:
        """Mend the timestamps that a producer gave in seconds."""
        times = in_milliseconds(records.timestamps)
        if (is_odd := times != records.timestamps).any():
            records.table[:, TIMESTAMP] = times
            self.last_in_seconds = max(self.last_in_seconds, int(np.max(times[is_odd])))
        return records

    def rows(self, records: Records, transaction: Transaction) -> list[Row | None]:
        """A row for each record, or None for one whose outcome is already counted."""
        events, counts = self._whole.decode(self.in_milliseconds(records)), transaction.counts
        counts.count("skipped", len(events.nulls))
        bodies = self._bodies(events)
        rows, skipped = _rows(records, events, events.known_ids(), EVENT, bodies)
        if refused := sorted(events.refusals):
            # A refused event waits if it has an id, so that its label's letter can say why.
            bad = self._id_alone.decode(some := records.only(refused))
            texts = [" ".join(events.refusals[refused[at]].args) for at in bad.rows]
            bodies = [text.encode(errors="replace") for text in texts]
            found, no_ids = _rows(some, bad, bad.known_ids(), BAD_EVENT, bodies)
            skipped |= {refused[at]: why for at, why in (bad.refusals | no_ids).items()}
            for at, row in zip(refused, found, strict=True):
                rows[at] = row
        for why in skipped.values():  # A scorer dead-letters these.
            counts.count("skipped", reason=why.reason)
            self.framed += why.reason == "no_registry"
        self.framed *= not len(events.rows)
        for at in records.find_header(native.JOINED[0])[:, 1].nonzero()[0].tolist():
            counts.count("duplicate_event", rows[at] is not None)  # A replay, for scorers alone.
            rows[at] = None
        if field := self._keyed_by:
            is_id = self._reader.mapper.feature_path(field) is None
            wanted = events.ids() if is_id else fields.column(events.features(), field)
            faults = wrong_keys(field, wanted, records.only(events.rows).keys(), self._reader.parse)
            wrong = {at: why for n, why in faults.items() if rows[at := int(events.rows[n])]}
            transaction.refuse_rows(records, wrong)
            rows = [None if at in wrong else row for at, row in enumerate(rows)] if wrong else rows
        return rows

    def _bodies(self, events: Decoded) -> list[bytes]:
        """As `event_parts` reads them."""
        features, (weights, places) = events.features_json(self._drop), factorize(events.weights())
        texts = np.array([b"" if it is None else json.encode(it) for it in weights], object)
        keys = events.member("keys")
        if not (texts.any() or any(keys.values)):
            return features
        carried = (it.encode() if isinstance(it, str) and it.isalnum() else b"" for it in keys)
        return list(map(b"\0".join, zip(features, texts[places], carried, strict=True)))


class NewLabel(Struct, gc=False):
    """A `Label` that has just come. Most are joined at once, and their records are never copied."""

    name: str
    weight: float | None
    batch: Callable[[], list[Original]]
    row: int

    @property
    def original(self) -> Original:
        return self.batch()[self.row]

    def packed(self) -> bytes:
        return pack((self.name, self.weight, self.original))


class LateLabels:
    """To the decoder a label is an event without features."""

    def __init__(self, reader: EventReader, settings: Settings, size_limit: int) -> None:
        mapping, paths = settings.mapping, settings.mapping.labels
        self._most_bytes, self._keyed_by = size_limit - ROOM_FOR_THE_REST, settings.partition_by
        own = {name: getattr(paths, name) for name in ("id", "id_from_key", "label", "weight")}
        mapper = Mapper(FieldMap(**own, aliases=mapping.aliases, features={}))
        as_sent = Mapper(FieldMap(weight="weight", features={}))
        self._decoder = Decoder(reader.with_mapper(mapper, as_sent), features=())
        self._constant = None if paths.constant is None else mapper.alias(paths.constant)

    def rows(self, records: Records) -> Rows:
        decoded, came = self._decoder.decode(records), cache(lambda: originals(records))
        labels, places = decoded.labels(), decoded.rows.tolist()
        if self._constant is not None:  # What `send` wrote has a label of its own.
            own = np.isin(places, self._decoder.reader.native_rows(records)) * (labels.places + 1)
            labels = DictionaryColumn([self._constant, *labels.values], own)
        names, bad_names = _each(labels, values.label)
        given = decoded.weights()
        weights, bad_weights = _each(given, lambda it: it if it is None else values.weight(it))
        bodies = [*map(NewLabel, names, weights, repeat(came), places)]
        rows, bad_ids = _rows(records, decoded, decoded.ids(), LABEL, bodies)
        refusals = {places[at]: why for at, why in (bad_weights | bad_names).items()}
        refusals = bad_ids | refusals | decoded.refusals
        # Packed, a record of many small headers takes a few times its size.
        sizes = 4 * records.table[:, [KEY_SIZE, VALUE_SIZE, HEADERS_SIZE]].sum(axis=1)
        for at in np.flatnonzero(sizes > (most := self._most_bytes)).tolist():
            if (row := rows[at]) and len(row[3].packed()) > most:
                refusals[at] = Refused("too_large", f"a label may have at most {most} bytes")
        # A label lacks the field of `partition_by`, so only a missing key is surely wrong.
        for at, key in enumerate(records.keys() if self._keyed_by else ()):
            if rows[at] and not key:
                message = f"with partition_by, a label's key must be {self._keyed_by!r}"
                refusals.setdefault(at, Refused("wrong_key", message))
        for at in refusals:
            rows[at] = None
        return rows, refusals


def _rows(records: Records, read: Decoded, ids: list[Any], kind: int, bodies: list[Any]) -> Rows:
    times = records.timestamps.tolist()
    rows, refusals = list[Row | None]([None] * len(records)), {}
    for at, id_, body in zip(read.rows.tolist(), ids, bodies, strict=True):
        try:
            rows[at] = id_text(id_), times[at], kind, body
        except Refused as refusal:
            refusals[at] = Refused(*refusal.args)
    return rows, refusals


def _each(column: Any, rule: Callable[[object], Any]) -> tuple[list[Any], dict[int, Refused]]:
    """What `rule` makes of each row, and its refusals. It sees each distinct value once."""
    results, places, refusals = apply_rule(rule, column, None)
    return [*map(results.__getitem__, places.tolist())], refusals

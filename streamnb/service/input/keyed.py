"""Checks that events are keyed by the field of `partition_by`, as the tasks rely on."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial

from streamnb.errors import Refused
from streamnb.events.documents import Parse
from streamnb.events.mapping import key_id
from streamnb.history import keys
from streamnb.model.health import Finding
from streamnb.model.input.columns import Column
from streamnb.transport.records import Records


def wrong_keys(
    field: str, values: Column, record_keys: Sequence[bytes | None], parse: Parse
) -> dict[int, Refused]:
    """The rows whose key is not their value of `field`, spelled as a history's keys are."""
    wanted, _ = keys.ids_of(field, values)
    plain, _ = keys.ids_of(field, [key and key.decode(errors="replace") for key in record_keys])
    rows = (plain != wanted).nonzero()[0]
    for read in _as_integer, cache(partial(_parsed, parse)):
        found, _ = keys.ids_of(field, [read(record_keys[row]) for row in rows.tolist()])
        rows = rows[(found != wanted[rows]) | ((found == keys.NO_KEY) & (read is _as_integer))]
    message = f"with partition_by, the record's key must be its {field!r}"
    return {row: Refused("wrong_key", message) for row in rows.tolist()}


class Homes:
    """Where a sample's keys are. Kafka places a key by its bytes, its schema's id among them."""

    def __init__(self) -> None:
        self._forms, self._places = set[bytes](), set[tuple[object, int]]()

    def add(self, records: Records, parse: Parse) -> None:
        for key in filter(None, {*records.keys()}):
            if (number := _as_integer(key)) is not None:  # Its first byte may be any.
                self._places.add((number, records.partition.number))
            elif (value := _parsed(parse, key)) is not None:
                self._forms.add(key[:5] if key[0] == 0 else key[:1] * (key[0] in b'{"'))
                self._places.add((value, records.partition.number))

    def findings(self) -> list[Finding]:
        if len(self._forms) < 2 and len(dict(self._places)) == len(self._places):
            return []
        cause = "two partitioners, unless partitions were added after these records"
        cause = "keys in several forms or schemas" if len(self._forms) > 1 else cause
        message = f"with partition_by, a key must keep to one partition, but producers use {cause}"
        return [Finding("split_keys", (), message)]


def _as_integer(key: bytes | None) -> int | None:
    """Java's Integer or Long."""
    return int.from_bytes(key, signed=True) if key and len(key) in (4, 8) else None


def _parsed(parse: Parse, key: bytes | None) -> str | None:
    with suppress(Refused):
        return key_id(key, parse)
    return None

"""Checks that events are keyed by the field of `partition_by`, as the tasks rely on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from streamnb.errors import Refused
from streamnb.events.documents import Parse
from streamnb.events.mapping import key_id
from streamnb.history import keys
from streamnb.jit import Ints
from streamnb.model.input.columns import Column


def wrong_keys(
    field: str, values: Column, record_keys: Sequence[bytes | None], parse: Parse
) -> dict[int, Refused]:
    """The rows whose key is not their value of `field`, spelled as a history's keys are."""
    wanted, _ = keys.ids_of(field, values)
    plain, _ = keys.ids_of(field, [key and key.decode(errors="replace") for key in record_keys])
    message = f"with partition_by, the record's key must be its {field!r}"
    return {
        row: Refused("wrong_key", message)
        for row in (plain != wanted).nonzero()[0].tolist()
        if wanted[row] not in _readings(field, record_keys[row], parse)
    }


def _readings(field: str, key: bytes | None, parse: Parse) -> Iterator[Ints]:
    """What a key may stand for: Java's Integer or Long, or only then a value that needs parsing."""
    if key and len(key) in (4, 8):
        yield keys.ids_of(field, [int.from_bytes(key, signed=True)])[0]
    with suppress(Refused):
        yield keys.ids_of(field, [key_id(key, parse)])[0]

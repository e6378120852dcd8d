"""Refused records, kept whole and with their reason."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from streamnb.errors import Refused
from streamnb.transport.outgoing import OVERHEAD, Headers, Outgoing
from streamnb.transport.ports import Topic
from streamnb.transport.records import HEADER_COUNT, Header, Partition, Records

_MOST_MESSAGE_CHARACTERS = 1000
_MOST_HELD_BYTES = 8 * 1024 * 1024
_Letter = tuple[bytes | None, bytes | None, Headers]  # Value, key and headers.


class Original(NamedTuple):
    """A record as it came."""

    partition: Partition
    offset: int
    key: bytes | None
    value: bytes | None
    headers: list[Header]


def originals(records: Records, rows: Iterable[int]) -> list[Original]:
    keys, values, offsets = records.keys(), records.values(), records.offsets.tolist()
    partition, has_headers = records.partition, records.table[:, HEADER_COUNT].tolist()
    return [
        Original(
            partition, offsets[n], keys[n], values[n], records.headers(n) if has_headers[n] else []
        )
        for n in rows
    ]


class DeadLetters:
    """Holds letters until the commit, since the first write starts a transaction's clock."""

    def __init__(self, size_limit: int) -> None:
        self._room = size_limit - OVERHEAD
        self._held: dict[Partition, list[_Letter]] = {}
        self._size = 0

    def __bool__(self) -> bool:
        return bool(self._held)

    def is_full(self) -> bool:
        return self._size > _MOST_HELD_BYTES

    def add(self, original: Original, refusal: Refused) -> None:
        value, key, headers = letter = self._letter(original, refusal)
        self._held.setdefault(original.partition, []).append(letter)
        self._size += len(value or b"") + len(key or b"") + len(headers.encoded)

    def outputs(self, topic: Topic) -> Iterator[tuple[Partition, Outgoing]]:
        for source, letters in self._held.items():
            values, keys, headers = zip(*letters, strict=True)
            yield topic.beside(source), Outgoing.of(values, keys, headers)

    def _letter(self, original: Original, refusal: Refused) -> _Letter:
        partition, offset, key, value, own_headers = original
        notes = {
            "reason": refusal.reason,
            "message": refusal.message[:_MOST_MESSAGE_CHARACTERS],
            "topic": partition.topic,
            "partition": partition.number,
            "offset": offset,
        }
        added: list[Header] = [
            (f"streamnb.{name}".encode(), str(note).encode(errors="backslashreplace"))
            for name, note in notes.items()
        ]
        headers = Headers.of(own_headers + added)
        if len(key or b"") + len(value or b"") + len(headers.encoded) <= self._room:
            return value, key, headers
        added.append((b"streamnb.cut", b"%d" % len(value or b"")))
        headers = Headers.of(own_headers + added)
        if len(key or b"") + len(headers.encoded) > self._room // 2:
            key, headers = key and key[: self._room // 8], Headers.of(added)
        room = max(self._room - len(key or b"") - len(headers.encoded), 0)
        return value and value[:room], key, headers

"""Values in Confluent's wire format: a zero byte, a 4-byte schema id, then Avro, Protobuf or JSON.

No JSON text starts with a zero byte, so all the formats can share a topic. Each record is read with
the schema that wrote it, into the same kind of document as JSON, and the mapping does the rest.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol, cast

import numpy as np

from streamnb.errors import Refused, SettingsError
from streamnb.events.buffers import read_only
from streamnb.events.documents import MAX_RECORD_BYTES, check_size, parse_json
from streamnb.events.transcoder import ROOM, STACK, Op, transcode
from streamnb.jit import Bytes, Ints

_MAGIC, _HEADER_BYTES = b"\0", 5
_CACHED_SCHEMAS = 1024
_EXTRAS = {"AVRO": "avro", "PROTOBUF": "protobuf"}  # Each also names its module here.
_COPY = np.array([[Op.COPY, 0, 0, 0, 0]], np.int64)


class Schema(NamedTuple):
    """As a registry holds it. `texts` ends with the schema, after all those that it refers to."""

    format: str
    texts: Sequence[str]
    names: Sequence[str] = ()  # By which the others are referred to.


class Codec(Protocol):
    """Reads what follows the id of one schema."""

    def decode(self, payload: bytes) -> object:
        """The general way, which words the refusals."""

    def program(self, payload: bytes) -> tuple[int, Ints]:
        """The fast way for payloads that start as this does, after that start's size."""


class _Json:
    """The producer has checked the value against its JSON Schema, and the text says the rest."""

    decode = staticmethod(parse_json)

    def program(self, payload: bytes) -> tuple[int, Ints]:
        return 0, _COPY


def parse_without_registry(value: bytes) -> object:
    if value[:1] == _MAGIC and len(value) >= _HEADER_BYTES:
        raise Refused(
            "no_registry",
            f"it looks like Confluent's wire format, with schema id {_schema_id(value)}; "
            "to read it, set url under [registry], or STREAMNB_REGISTRY_URL",
        )
    return parse_json(value)


class FramedParser:
    """`find` gives the schema with an id. What it raises passes through, and is not remembered."""

    def __init__(self, find: Callable[[int], Schema]) -> None:
        self._cached = lru_cache(_CACHED_SCHEMAS)(lambda number: _codec(number, find(number)))

    def parse(self, value: bytes) -> object:
        if value[:1] != _MAGIC:
            return parse_json(value)
        check_size(len(value))
        return self._codec(value).decode(value[_HEADER_BYTES:])

    def as_json(self, data: Bytes, values: Ints) -> tuple[Bytes, Ints] | None:
        """A batch for the scanner, unless it is all plain JSON. For one thread at a time."""
        starts, sizes = values.T
        is_read = (sizes > 0) & (sizes <= MAX_RECORD_BYTES)
        is_framed = is_read & (data.take(starts, mode="clip") == 0) if len(data) else is_read
        if not is_framed.any():
            return None
        data, text = read_only(data), np.empty(3 * int(sizes.sum(where=is_read)) + ROOM, np.uint8)
        # The first byte stays free, for the empty spans of the values that are not rewritten.
        spans, stack, to = np.zeros_like(values), np.empty(STACK, np.int64), 1
        for rows in map(np.flatnonzero, (is_framed, is_read & ~is_framed)):
            while len(rows):
                if len(text) - to < ROOM:
                    text = np.concatenate([text, np.empty_like(text)])
                try:
                    header, program = self._program(data[starts[rows[0]] :][: sizes[rows[0]]])
                except Refused:
                    rows = rows[1:]
                    continue
                left, to = transcode(data, values, rows, header, program, stack, text, to, spans)
                rows = rows[:left]
        return text, spans

    def _program(self, value: Bytes) -> tuple[Bytes, Ints]:
        """The header that `value` starts with, and the program for what follows it."""
        if value[0]:
            return value[:0], _COPY
        size, program = self._codec(value.tobytes()).program(value[_HEADER_BYTES:].tobytes())
        return value[: _HEADER_BYTES + size], program

    def _codec(self, value: bytes) -> Codec:
        schema_id = _schema_id(value)
        if len(value) < _HEADER_BYTES or schema_id < 0:
            raise Refused("bad_avro", "it starts with a zero byte, but no schema id follows")
        if isinstance(codec := self._cached(schema_id), str):
            raise Refused("bad_schema", codec)
        return codec


def _codec(schema_id: int, schema: Schema) -> Codec | str:
    """The schema's reader, or else what is wrong with it, so that the cache keeps that too."""
    if schema.format == "JSON":
        return _Json()
    if (extra := _EXTRAS.get(schema.format)) is None:
        return f"schema {schema_id} must be Avro, Protobuf or JSON Schema, got {schema.format!r}"
    try:
        module = importlib.import_module(f"streamnb.events.{extra}")
        return cast(Codec, module.Decoder(schema_id, schema))
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"schema {schema_id} is {extra.title()}, but {error.name} is not installed; "
            f"install streamnb with the extra [{extra}]"
        ) from None
    except Refused as refusal:
        return refusal.message


def _schema_id(value: bytes) -> int:
    return int.from_bytes(value[1:_HEADER_BYTES], "big", signed=True)

"""Values in Confluent's wire format: a zero byte, a 4-byte schema id, then Avro.

No JSON text starts with a zero byte, so the two formats can share a topic. Each record is read with
the schema that wrote it, into the same kind of document as JSON, and the mapping does the rest.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from streamnb.errors import Refused, SettingsError
from streamnb.events.documents import Parse, check_size, parse_json

_MAGIC, _HEADER_BYTES = b"\0", 5
_CACHED_SCHEMAS = 1024


class Schema(NamedTuple):
    """As a registry holds it. `texts` ends with the schema, after all those that it refers to."""

    format: str
    texts: Sequence[str]


def parse_without_registry(value: bytes) -> object:
    if value[:1] == _MAGIC and len(value) >= _HEADER_BYTES:
        raise Refused(
            "no_registry",
            f"the value looks like Avro with schema id {_schema_id(value[1:_HEADER_BYTES])}; "
            "to read it, set url under [registry], or STREAMNB_REGISTRY_URL",
        )
    return parse_json(value)


class AvroParser:
    """`find` gives the schema with an id. What it raises passes through, and is not remembered."""

    def __init__(self, find: Callable[[int], Schema]) -> None:
        try:
            from streamnb.events.avro_decoder import AvroDecoder
        except ModuleNotFoundError as error:
            raise SettingsError(
                f"a schema registry is set, but {error.name} is not installed; "
                "install streamnb with the extra [avro]"
            ) from None

        @lru_cache(_CACHED_SCHEMAS)
        def decoder(encoded_id: bytes) -> Parse:
            schema_id = _schema_id(encoded_id)
            if len(encoded_id) < _HEADER_BYTES - 1 or schema_id < 0:
                raise Refused(
                    "bad_avro", "the value starts with a zero byte, but no schema id follows"
                )
            schema = find(schema_id)
            if schema.format != "AVRO":
                return _refusing(f"schema {schema_id} must be Avro, got {schema.format!r}")
            try:
                return AvroDecoder(schema_id, schema.texts).decode
            except Refused as refusal:
                return _refusing(refusal.message)

        self._decoder = decoder

    def parse(self, value: bytes) -> object:
        if value[:1] != _MAGIC:
            return parse_json(value)
        check_size(len(value))
        return self._decoder(value[1:_HEADER_BYTES])(value[_HEADER_BYTES:])


def _schema_id(encoded: bytes) -> int:
    return int.from_bytes(encoded, "big", signed=True)


def _refusing(message: str) -> Parse:
    def refuse(_: bytes) -> object:
        raise Refused("bad_schema", message)

    return refuse

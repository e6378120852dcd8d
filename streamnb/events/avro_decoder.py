"""Avro bytes to a document that holds only what JSON can, in work bounded by their length.

fastavro believes the bytes. Under a recursive schema it follows them until the C stack overflows,
and for an array of items that take no space it loops as often as a damaged count says. So it is
given a rewritten schema, which reads the same bytes but cannot do either:

- A record is defined anew for each depth at which it can occur, which ends recursion. Beyond the
  depth limit stands a trap: a logical type whose reader refuses the event.
- Fields that take no space are left out, and array items that take none are a trap.
- Logical types give way to our own, so that no datetime, Decimal or bytes is ever made.
"""

import base64
import io
import json
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import fastavro
from fastavro.read import LOGICAL_READERS
from fastavro.schema import SchemaParseException

from streamnb.errors import Refused
from streamnb.events.documents import MAX_DEPTH

_Type = Any  # A name, a list for a union, or a dictionary.

_MOST_DECIMAL_BYTES = 127  # Any number of this size fits a float.
_MALFORMED_SCHEMA = (
    *(SchemaParseException, RecursionError),
    *(AttributeError, LookupError, TypeError, ValueError),  # fastavro assumes a schema's shape.
)


class AvroDecoder:
    """For one writer's schema: the last of `texts`, which may use the names of the others."""

    def __init__(self, schema_id: int, texts: Sequence[str]) -> None:
        self._id = schema_id
        named: dict[str, _Type] = {}
        try:
            parsed = [
                fastavro.parse_schema(json.loads(text, object_hook=_without_default), named)
                for text in texts
            ]
            self._schema = fastavro.parse_schema(_Rewriter(named).rewrite(parsed[-1], 0) or "null")
        except _MALFORMED_SCHEMA as error:
            raise Refused("bad_schema", f"schema {schema_id} is not valid: {error!r}") from None

    def decode(self, payload: bytes) -> object:
        stream = io.BytesIO(payload)
        try:
            document = fastavro.schemaless_reader(stream, self._schema, None)
        except Refused:
            raise
        except EOFError:
            raise self._mismatch("it ends too soon") from None
        except IndexError:
            raise self._mismatch("it is cut short, or picks no branch or symbol") from None
        except (OverflowError, ValueError) as error:
            raise self._mismatch(str(error)) from None
        if left_over := len(payload) - stream.tell():
            raise self._mismatch(f"{left_over} bytes are left over")
        return document

    def _mismatch(self, problem: str) -> Refused:
        return Refused("bad_avro", f"the value does not fit its schema, {self._id}: {problem}")


def _without_default(node: dict[str, object]) -> dict[str, object]:
    """A writer's defaults are never used, and registries accept some that fastavro would not."""
    node.pop("default", None)
    return node


class _Rewriter:
    def __init__(self, named: dict[str, _Type]) -> None:
        self._named = named
        self._defined: dict[str, str | None] = {}

    def rewrite(self, kind: _Type, depth: int) -> _Type | None:
        """The type to read in place of `kind`, or None if its values take no space."""
        if isinstance(kind, list):
            return [self.rewrite(branch, depth) or "null" for branch in kind]
        if isinstance(kind, str):
            kind = self._named.get(kind, {"type": kind})
        match kind["type"]:
            case "null":
                return None
            case "record" | "error" | "array" | "map" if depth >= MAX_DEPTH:
                return _TOO_DEEP
            case "array":
                return {"type": "array", "items": self.rewrite(kind["items"], depth + 1) or _VOID}
            case "map":
                return {"type": "map", "values": self.rewrite(kind["values"], depth + 1) or "null"}
            case "record" | "error" | "enum" | "fixed":
                name = f"{kind['name']}_{depth}"
                if name in self._defined:
                    return self._defined[name]
                definition = self._definition(kind, depth)
                self._defined[name] = name if definition else None
                return definition and definition | {"name": name, "namespace": ""}
            case "bytes":
                return _binary(kind)
            case primitive:
                return primitive

    def _definition(self, kind: _Type, depth: int) -> dict[str, object] | None:
        if kind["type"] == "enum":
            return {"type": "enum", "symbols": kind["symbols"]}
        if kind["type"] == "fixed":
            return _binary(kind) | {"size": int(kind["size"])} if kind["size"] > 0 else None
        fields = [
            {"name": field["name"], "type": rewritten}
            for field in kind["fields"]
            if (rewritten := self.rewrite(field["type"], depth + 1))
        ]
        return {"type": "record", "fields": fields} if fields else None


def _binary(kind: _Type) -> dict[str, object]:
    if kind.get("logicalType") == "decimal":
        return _read_by(_decimal, kind["type"]) | {"scale": kind.get("scale") or 0}
    is_uuid = kind.get("logicalType") == "uuid" and kind.get("size") == 16
    return _read_by(_uuid if is_uuid else _base64, kind["type"])


def _read_by(reader: Callable[..., object], base: str) -> dict[str, object]:
    """A logical type of our own. fastavro's table of them is global, hence the prefix."""
    name = f"streamnb{reader.__name__}"
    LOGICAL_READERS[f"{base}-{name}"] = reader
    return {"type": base, "logicalType": name}


def _decimal(data: bytes, schema: _Type, *_: object) -> float:
    if len(data) > _MOST_DECIMAL_BYTES:
        raise ValueError(f"a decimal has {len(data)} bytes")
    unscaled = int.from_bytes(data, "big", signed=True)
    # A whole number stays exact, since it may be an id.
    return float(f"{unscaled}e-{schema['scale']}") if schema["scale"] else unscaled


def _uuid(data: bytes, *_: object) -> str:
    return str(uuid.UUID(bytes=data))


def _base64(data: bytes, *_: object) -> str:
    return base64.b64encode(data).decode()


def _too_deep(*_: object) -> NoReturn:
    raise Refused("too_deep", f"a value may nest at most {MAX_DEPTH} levels deep")


def _void(*_: object) -> NoReturn:
    raise ValueError("an array whose items can hold nothing must be empty")


_TOO_DEEP, _VOID = _read_by(_too_deep, "null"), _read_by(_void, "null")

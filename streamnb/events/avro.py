"""An Avro schema as a program, which is the only reader of its values.

fastavro only checks the schema, since its reader believes the bytes. Under a recursive schema it
follows them until the C stack overflows, and for an array of items that take no space it loops as
often as a damaged count says.

What the kernel cannot spell, a UUID or any decimal, is written as _MARK, the scale if there is one,
and the bytes in Base64. The scanner does not read that, so such a value is left to `decode`.
"""

import base64
import json
import re
import struct
import uuid
from functools import partial
from typing import Any

import fastavro
import msgspec
import numpy as np
from fastavro.schema import SchemaParseException

from streamnb.errors import Refused
from streamnb.events.connect import TIMES, VARIABLE_DECIMAL, decimal
from streamnb.events.documents import too_deep
from streamnb.events.framed import Schema
from streamnb.events.grammar import DOUBLE
from streamnb.events.programs import Program
from streamnb.events.transcoder import STACK, Op, run
from streamnb.jit import Ints

_Type = Any  # A name, a list for a union, or a dictionary.

_MOST_FAST_SCALE = 100
_LEAST_ROOM, _MOST_GROWTH = 2**16, 64  # Bytes of JSON for any value, and for each byte of Avro.
_DECIMAL, _MARK = "unchecked-decimal", b"\3"
_MARKS = re.compile(b'%c(.{8})|%b(-?[0-9]*)"([^"]*)"' % (DOUBLE, _MARK), re.DOTALL)
# The decimals of each type of time, by its logical type or by its name in Kafka Connect.
_TIMES = TIMES | {"date": 0}
_TIMES |= {
    f"{clock}timestamp-{unit}": decimals
    for clock in ("", "local-")
    for unit, decimals in (("millis", 3), ("micros", 6), ("nanos", 9))
}
_PROBLEMS: dict[int, str] = {
    Op.END: "bytes are left over",
    Op.SWITCH: "it picks no branch or symbol",
    Op.ITEM: "an array has items that hold nothing",
    Op.TEXT: f"it is over {_MOST_GROWTH} times as long in JSON",
}
_MALFORMED_SCHEMA = (
    *(SchemaParseException, RecursionError, OverflowError),
    *(AttributeError, LookupError, TypeError, ValueError),  # fastavro assumes a schema's shape.
)


class Decoder:
    """For one writer's schema: the last of its texts, which may use the names of the others."""

    def __init__(self, schema_id: int, schema: Schema) -> None:
        self._id = schema_id
        named: dict[str, _Type] = {}
        try:
            for text in schema.texts:
                kind = fastavro.parse_schema(json.loads(text, object_hook=_leniently), named)
            self._fast = _AvroProgram(kind, named, spells_decimals=True).finished()
            self._general = _AvroProgram(kind, named, spells_decimals=False).finished()
        except _MALFORMED_SCHEMA as error:
            raise Refused("bad_schema", f"schema {schema_id} is not valid: {error!r}") from None

    def program(self, payload: bytes) -> tuple[int, Ints]:
        return 0, self._fast

    def decode(self, payload: bytes) -> object:
        data = np.frombuffer(b"\0" + payload, np.uint8)  # To ITEM, position 0 means none.
        text = np.empty(_LEAST_ROOM + _MOST_GROWTH * len(data), np.uint8)
        size = run(data, 1, len(data), self._general, np.empty(STACK, np.int64), text)
        if ~size == Op.CALL:
            raise too_deep()
        try:
            if size >= 0:
                return _parsed(_MARKS.sub(_spelled, text[:size].tobytes()))
            problem = _PROBLEMS.get(~size, "it ends too soon")
        except (OverflowError, ValueError) as error:
            problem = str(error)
        raise Refused("bad_avro", f"the value does not fit its schema, {self._id}: {problem}")


class _AvroProgram(Program):
    """If it `spells_decimals` itself, it fails on one that is too long for that."""

    def __init__(self, kind: _Type, named: dict[str, _Type], *, spells_decimals: bool) -> None:
        super().__init__()
        self._named, self._spells_decimals = named, spells_decimals
        self._add_type(kind)

    def _add_type(self, kind: _Type) -> None:
        if isinstance(kind, str):
            kind = self._named.get(kind, {"type": kind})
        if isinstance(kind, list):
            self.add(Op.VARINT, 1)
            self.switch([partial(self._add_type, branch) for branch in kind])
        elif kind["type"] in ("record", "error", "array", "map"):
            self.call(id(kind), partial(self._add_contents, kind))
        else:
            self._add_scalar(kind["type"], kind)

    def _add_contents(self, kind: _Type) -> None:
        if kind.get("name") == VARIABLE_DECIMAL:
            self.write(_MARK)
            for field in kind["fields"]:  # The scale, and then the bytes.
                self._add_type(field["type"])
            return
        self.write(b"[" if kind["type"] == "array" else b"{")
        if kind["type"] in ("array", "map"):
            with self.unless(Op.ITEM, repeat=True):
                if kind["type"] == "map":
                    self._add_type("string")
                    self.write(b":")
                self._add_type(kind["items" if kind["type"] == "array" else "values"])
                self.write(b",")
        else:
            for field in kind["fields"]:
                self.write_json(field["name"], b":")
                self._add_type(field["type"])
                self.write(b",")
        self.add(Op.CLOSE, ord("]" if kind["type"] == "array" else "}"))

    def _add_scalar(self, base: str, kind: _Type) -> None:
        logical = kind.get("logicalType")
        # Connect's name comes first, so that a table gives the same text in Avro as in JSON.
        time = kind["connect.name"] if kind.get("connect.name") in _TIMES else logical
        if base in ("int", "long", "enum", "string", "bytes"):
            self.add(Op.VARINT, 1)
        elif base == "fixed":
            self.add(Op.CONSTANT, int(kind["size"]))
        match base:
            case "null":
                self.write(b"null")
            case "boolean":
                self.add(Op.FIXED, 1)
                self.switch([partial(self.write_json, flag) for flag in (False, True)])
            case "enum":
                self.switch([partial(self.write_json, symbol) for symbol in kind["symbols"]])
            case "int" | "long" if time in _TIMES:
                self.write(b'"')
                with self.unless(Op.TYPED_TIME, _TIMES[time]):
                    self.write(b'Z"' if time.startswith("timestamp") else b'"')
            case "int" | "long":
                self.add(Op.INTEGER, -63)
            case "float" | "double":
                self.add(Op.FIXED, 4 if base == "float" else 8)
                self.add(Op.FLOAT, 4 if base == "float" else 8)
            case "string":
                self.quoted(Op.STRING)
            case _ if logical == _DECIMAL:
                self._add_decimal(int(kind.get("scale") or 0))
            case _:
                self.write(_MARK if logical == "uuid" and kind.get("size") == 16 else b"")
                self.quoted(Op.BASE64)

    def _add_decimal(self, scale: int) -> None:
        if self._spells_decimals and 0 <= scale <= _MOST_FAST_SCALE:
            self.add(Op.BIG_ENDIAN)
            # Below this, no whole number is too long for a float.
            self.add(Op.INTEGER, -56 if scale else -63)
            self.write(b"e-%d" % scale if scale else b"")
        else:
            self.write(_MARK + b"%d" % scale)
            self.quoted(Op.BASE64)


def _leniently(node: dict[str, object]) -> dict[str, object]:
    """Registries accept defaults and scales that fastavro would not.

    A writer's defaults are never used. The JDBC connector gives Oracle's NUMBER a scale of 127,
    which is more than its precision, and a scale may be negative.
    """
    node.pop("default", None)
    if node.get("logicalType") == "decimal":
        node["logicalType"] = _DECIMAL
    return node


def _parsed(text: bytes) -> object:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # The slower parser knows NaN and Infinity.
        return json.loads(text.decode())


def _spelled(mark: re.Match[bytes]) -> bytes:
    double, scale, encoded = mark.groups()
    if double:
        return json.dumps(struct.unpack("<d", double)[0]).encode()
    data = base64.b64decode(encoded)
    return json.dumps(decimal(data, int(scale)) if scale else str(uuid.UUID(bytes=data))).encode()

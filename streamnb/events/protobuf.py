"""Protobuf bytes to a document that holds only what JSON can, and the program that does the same.

Confluent's framing puts message indexes before the bytes: a count, and then the way to the message
among those of the schema's file, as zigzag varints. A lone 0 stands for the first message.
"""

import base64
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError

from streamnb.errors import Refused
from streamnb.events import descriptors
from streamnb.events.connect import decimal
from streamnb.events.framed import Schema
from streamnb.events.programs import Program
from streamnb.events.transcoder import Op
from streamnb.jit import Ints

_VARINT, _EIGHT_BYTES, _DELIMITED, _FOUR_BYTES = 0, 1, 2, 5  # Wire types.
# By a field's type: its wire type, the instruction that reads it, and the one that writes it.
_SCALARS = {
    Field.TYPE_DOUBLE: (_EIGHT_BYTES, (Op.FIXED, 8), (Op.FLOAT, 8)),
    Field.TYPE_FLOAT: (_FOUR_BYTES, (Op.FIXED, 4), (Op.FLOAT, 4)),
    Field.TYPE_INT32: (_VARINT, (Op.VARINT, 0), (Op.INTEGER, -31)),
    Field.TYPE_INT64: (_VARINT, (Op.VARINT, 0), (Op.INTEGER, -63)),
    Field.TYPE_UINT32: (_VARINT, (Op.VARINT, 0), (Op.INTEGER, 32)),
    Field.TYPE_UINT64: (_VARINT, (Op.VARINT, 0), (Op.INTEGER, 63)),
    Field.TYPE_SINT32: (_VARINT, (Op.VARINT, 1), (Op.INTEGER, -31)),
    Field.TYPE_SINT64: (_VARINT, (Op.VARINT, 1), (Op.INTEGER, -63)),
    Field.TYPE_FIXED32: (_FOUR_BYTES, (Op.FIXED, 4), (Op.INTEGER, 32)),
    Field.TYPE_FIXED64: (_EIGHT_BYTES, (Op.FIXED, 8), (Op.INTEGER, 63)),
    Field.TYPE_SFIXED32: (_FOUR_BYTES, (Op.FIXED, -4), (Op.INTEGER, -31)),
    Field.TYPE_SFIXED64: (_EIGHT_BYTES, (Op.FIXED, 8), (Op.INTEGER, -63)),
    Field.TYPE_STRING: (_DELIMITED, (Op.VARINT, 0), (Op.STRING, 0)),
    Field.TYPE_BYTES: (_DELIMITED, (Op.VARINT, 0), (Op.BASE64, 0)),
    Field.TYPE_BOOL: (_VARINT, (Op.VARINT, 0), (Op.SWITCH, 0)),
    Field.TYPE_ENUM: (_VARINT, (Op.VARINT, 0), (Op.SWITCH, 0)),
    Field.TYPE_MESSAGE: (_DELIMITED, (Op.VARINT, 0), (Op.CALL, 1)),
    Field.TYPE_GROUP: (3, (Op.FAIL, 0), (Op.FAIL, 0)),
}
_WRAPPERS, _TIMESTAMP = "google/protobuf/wrappers.proto", "google.protobuf.Timestamp"
_AS_ONE_VALUE: dict[str, Any] = {
    _TIMESTAMP: lambda it: it.ToJsonString(),
    "google.protobuf.Duration": lambda it: it.seconds + it.nanos / 1e9,
    "google.protobuf.Struct": json_format.MessageToDict,
    "google.protobuf.ListValue": json_format.MessageToDict,
    "google.protobuf.Value": json_format.MessageToDict,
    "confluent.type.Decimal": lambda it: decimal(it.value, it.scale),
}
_MOST_CASES = 1024


class Decoder:
    """For one writer's schema, which may define several messages."""

    def __init__(self, schema_id: int, schema: Schema) -> None:
        self._id, self._programs = schema_id, cache(_program)
        try:
            imports = dict(zip(schema.names, schema.texts, strict=False))
            self._file, self._pool = descriptors.load(schema.texts[-1], imports)
        except (DecodeError, RecursionError, TypeError, ValueError) as error:
            raise Refused("bad_schema", f"schema {schema_id} is not valid: {error}") from None

    def decode(self, payload: bytes) -> object:
        kind, size = self._indexed(payload)
        try:
            return _document(message_factory.GetMessageClass(kind).FromString(payload[size:]))
        except (DecodeError, json_format.Error, OverflowError, ValueError) as error:
            raise self._mismatch(str(error)) from None

    def program(self, payload: bytes) -> tuple[int, Ints]:
        kind, size = self._indexed(payload)
        return size, self._programs(kind)

    def _indexed(self, payload: bytes) -> tuple[Descriptor, int]:
        """The message that the indexes lead to, and their size."""
        numbers, names, messages = _varints(payload), [], self._file.message_type
        try:
            count, size = next(numbers)
            for _ in range(count or 1):
                index, size = next(numbers) if count else (0, size)
                # Java counts the messages that the text has, and so not the entry of a `map<>`.
                written = [it for it in messages if descriptors.UNWRITTEN not in it.reserved_name]
                message = (written if index < len(written) else messages)[index]
                names.append(message.name)
                messages = message.nested_type
        except (IndexError, StopIteration):
            raise self._mismatch("its indexes lead to no message") from None
        name = ".".join(filter(None, [self._file.package, *names]))
        return self._pool.FindMessageTypeByName(name), size

    def _mismatch(self, problem: str) -> Refused:
        return Refused("bad_protobuf", f"the value does not fit its schema, {self._id}: {problem}")


def _varints(data: bytes) -> Iterator[tuple[int, int]]:
    """Zigzag numbers, each with the position after it, until one is negative or too long."""
    number = shift = 0
    for at, byte in enumerate(data, 1):
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if number & 1 or shift > 35:
            return
        if byte < 0x80:
            yield number >> 1, at
            number = shift = 0


def _document(message: Any) -> object:
    kind = message.DESCRIPTOR
    if kind.full_name in _AS_ONE_VALUE:
        return _AS_ONE_VALUE[kind.full_name](message)
    if kind.file.name == _WRAPPERS:
        return _value(kind.fields[0], message.value)
    document: dict[str, object] = {}
    for field in kind.fields:
        value = getattr(message, field.name)
        if _is_map(field):
            key, item = field.message_type.fields
            document[field.name] = {str(_value(key, k)): _value(item, value[k]) for k in value}
        elif field.is_repeated:
            document[field.name] = [_value(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            document[field.name] = _value(field, value)
    return document


def _value(field: Any, value: Any) -> object:
    if field.message_type:
        return _document(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _program(kind: Any) -> Ints:
    """It fails on what is rare, which the library then reads."""
    program = Program()
    _add_message(program, kind)
    return program.finished()


def _add_message(program: Program, kind: Any) -> None:
    """Fields must come as serialisers write them: by number, or with each `oneof` at the end."""
    if kind.full_name == _TIMESTAMP:
        _add_read(program, kind.fields_by_number[1])
        program.add(Op.KEEP)
        _add_read(program, kind.fields_by_number[2])
        program.quoted(Op.TIME)
    elif kind.file.name == _WRAPPERS:
        _add_value(program, kind.fields[0])
    elif kind.GetOptions().map_entry:
        key, value = kind.fields
        quote = b'"' * (key.type != Field.TYPE_STRING)
        program.write(quote)
        _add_value(program, key)
        program.write(quote + b":")
        _add_value(program, value)
        if key.type == Field.TYPE_BOOL:  # Whose text is Python's.
            program.add(Op.FAIL)
    elif kind.full_name in _AS_ONE_VALUE:
        program.add(Op.FAIL)
    else:
        program.write(b"{")
        choices = [oneof for oneof in kind.oneofs if len(oneof.fields) > 1]
        late = [field for oneof in choices for field in oneof.fields]
        for field in [*sorted(kind.fields, key=lambda it: it.number), *late]:
            choice = choices.index(field.containing_oneof) if field in late else None
            _add_field(program, field, choice)
        program.add(Op.CLOSE, ord("}"))


def _add_field(program: Program, field: Any, choice: int | None) -> None:
    if field.has_presence:
        with program.unless(Op.FIELD, _tag(field)):
            if choice is not None:
                program.add(Op.ONCE, choice % 63)
            program.write_json(field.name, b":")
            _add_item(program, field)
        return
    program.write_json(field.name, b":")
    if field.is_repeated:
        program.write(b"{" if _is_map(field) else b"[")
        if _SCALARS[field.type][0] in (_VARINT, _FOUR_BYTES, _EIGHT_BYTES):
            with program.unless(Op.FIELD, field.number << 3 | _DELIMITED):  # Packed.
                program.add(Op.VARINT)
                program.call(field, partial(_add_packed, program, field), is_sized=True)
        with program.unless(Op.FIELD, _tag(field), repeat=True):
            _add_item(program, field)
        program.add(Op.CLOSE, ord("}" if _is_map(field) else "]"))
    else:
        _add_value(program, field)
    program.write(b",")


def _add_packed(program: Program, field: Any) -> None:
    with program.unless(Op.EMPTY, repeat=True):
        _add_item(program, field)


def _add_item(program: Program, field: Any) -> None:
    program.add(*_SCALARS[field.type][1])
    _add_write(program, field)
    program.write(b",")


def _add_value(program: Program, field: Any) -> None:
    _add_read(program, field)
    _add_write(program, field)


def _add_read(program: Program, field: Any) -> None:
    """A field that is left out holds zeros."""
    with program.unless(Op.FIELD, _tag(field)):
        program.add(*_SCALARS[field.type][1])


def _add_write(program: Program, field: Any) -> None:
    op, argument = _SCALARS[field.type][2]
    if op == Op.SWITCH:
        names: dict[int, object] = {0: False, 1: True}
        if field.enum_type:
            names = {it.number: _value(field, it.number) for it in field.enum_type.values}
        cases = range(min(max(names) + 1, _MOST_CASES))
        fail = partial(program.add, Op.FAIL)
        program.switch(
            [partial(program.write_json, names[n]) if n in names else fail for n in cases]
        )
    elif op == Op.CALL:
        kind = field.message_type
        program.call(kind, partial(_add_message, program, kind), is_sized=True)
    elif op in (Op.STRING, Op.BASE64):
        program.quoted(op)
    else:
        program.add(op, argument)


def _tag(field: Any) -> int:
    return int(field.number << 3 | _SCALARS[field.type][0])

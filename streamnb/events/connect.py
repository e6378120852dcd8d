"""Kafka Connect's envelope, `{"schema": ..., "payload": ...}`, as Debezium also writes it.

The schema's logical types say what some values in the payload mean: a decimal comes as Base64, and
a date as a count of days. They are decoded where they stand, so paths still begin with `payload`.
A time of day or a duration stays the count that it is, since a number's unit changes no posterior.
A value that is not what its schema says is left as it came, for the value rules to judge.
"""

import base64
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import partial
from typing import Any

# The decimals of each type of time.
TIMES = {
    "org.apache.kafka.connect.data.Date": 0,
    "org.apache.kafka.connect.data.Timestamp": 3,
    "io.debezium.time.Date": 0,
    "io.debezium.time.Timestamp": 3,
    "io.debezium.time.MicroTimestamp": 6,
    "io.debezium.time.NanoTimestamp": 9,
}
VARIABLE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
_DECIMAL = "org.apache.kafka.connect.data.Decimal"
_ANY_NAME = re.compile("|".join([*TIMES, VARIABLE_DECIMAL, _DECIMAL]))
_MOST_DECIMAL_BYTES, _MOST_SCALE = 127, 1000  # Any number of this many bytes fits a float.
_EPOCH = datetime(1970, 1, 1)
_MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def decimal(data: bytes, scale: int) -> int | float:
    """Two's complement, divided `scale` times by ten. Connect, Avro and Protobuf share the form.

    >>> decimal(b"\\x04\\xd2", 2), decimal(b"\\xff", -3)
    (12.34, -1000)
    """
    if len(data) > _MOST_DECIMAL_BYTES or abs(scale) > _MOST_SCALE:
        raise ValueError(f"a decimal has {len(data)} bytes and a scale of {scale}")
    unscaled = int.from_bytes(data, "big", signed=True)
    if scale <= 0:
        return int(unscaled * 10**-scale)
    whole, rest = divmod(unscaled, int(10**scale))
    # A whole number too long for a float stays exact, since it may be an id.
    return whole if abs(whole) > 2**53 and not rest else float(f"{unscaled}e-{scale}")


def typed_time(decimals: int, count: int) -> str:
    """A count of days since 1970, or with `decimals` of parts of a second, as ISO 8601 text.

    It names no zone, since a database's timestamp is often the reading of a local clock. It keeps
    all the decimals, from which an older model that learned the count gets that back.
    """
    if not decimals:
        return date.fromordinal(_EPOCH.toordinal() + count).isoformat()
    seconds, rest = divmod(count, 10**decimals)
    return f"{(_EPOCH + timedelta(seconds=seconds)).isoformat()}.{rest:0{decimals}d}"


def open_envelope(document: Any) -> None:
    """Decodes the logical types of `document` in place, if it is an envelope."""
    if is_envelope(document):
        document["payload"] = _decoded(document["schema"], document["payload"])


def is_envelope(document: object) -> bool:
    return isinstance(document, dict) and "payload" in document and "schema" in document


def converter(schema: Any, path: tuple[str | int, ...] = ()) -> Callable[[Any], object] | None:
    """What decodes the value at `path` in a payload; None if it holds no logical type."""
    with suppress(*_MISFITS):  # Not Connect's schema, or not one with this path.
        for step in path:
            if schema.get("name") == VARIABLE_DECIMAL:  # It becomes one value, with nothing inside.
                return lambda _: None
            if schema["type"] == "struct":
                schema = {field["field"]: field for field in schema["fields"]}[str(step)]
            else:
                schema = schema["items" if schema["type"] == "array" else "values"]
        if _ANY_NAME.search(str(schema)):
            return partial(_decoded, schema)
    return None


def _decoded(schema: Any, value: Any) -> object:
    try:
        name, kind = schema.get("name"), schema["type"]
        if name in TIMES:
            return typed_time(TIMES[name], value)
        if name == _DECIMAL:
            return _base64(schema["parameters"]["scale"], value)
        if name == VARIABLE_DECIMAL:
            return _base64(value["scale"], value["value"])
        if kind == "struct":
            fields = (it for it in schema["fields"] if value.get(it["field"]) is not None)
            return value | {it["field"]: _decoded(it, value[it["field"]]) for it in fields}
        if kind == "array" and isinstance(value, list):
            return [_decoded(schema["items"], item) for item in value]
        if kind == "map":
            return {key: _decoded(schema["values"], item) for key, item in value.items()}
    except _MISFITS:
        pass
    return value


def _base64(scale: Any, text: str) -> object:
    return decimal(base64.b64decode(text, validate=True), int(scale))

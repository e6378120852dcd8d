"""One record's bytes to one document, within the limits on size and nesting."""

from collections.abc import Callable, Sequence

import msgspec

from streamnb.errors import Refused

MAX_RECORD_BYTES = 512 * 1024
MAX_DEPTH = 128

Parse = Callable[[bytes], object]

_decode = msgspec.json.Decoder().decode


def parse_json(value: bytes) -> object:
    check_size(len(value))
    try:
        document = _decode(value)
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refused("bad_json", f"the value must be one JSON object in UTF-8: {error}") from None
    if not _is_surely_within_limits(value) and _is_too_deep(document):
        raise _too_deep()
    return document


def doubtful_rows(values: Sequence[bytes | None]) -> list[int]:
    """The rows that `parse_json` may refuse for a part that a typed decoder skips."""
    present = list(filter(None, values))
    if max(map(len, present), default=0) <= 2 * MAX_DEPTH and all(map(bytes.isascii, present)):
        return []
    return [
        row
        for row, value in enumerate(values)
        if value and not (_is_surely_within_limits(value) and _is_utf8(value))
    ]


def _is_utf8(value: bytes) -> bool:
    try:
        value.decode()
    except UnicodeDecodeError:
        return False
    return True


def _is_surely_within_limits(value: bytes) -> bool:
    """A quick test that nearly every real event passes. It may be wrong only by saying no."""
    if len(value) <= 2 * MAX_DEPTH:
        return True
    return len(value) <= MAX_RECORD_BYTES and value.count(b"{") + value.count(b"[") <= MAX_DEPTH


def check_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise Refused("too_large", f"a value may have at most {MAX_RECORD_BYTES} bytes, got {size}")


def _is_too_deep(document: object) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
        ]
    return any(isinstance(node, dict | list) for node in level)


def _too_deep() -> Refused:
    return Refused("too_deep", f"a value may nest at most {MAX_DEPTH} levels deep")

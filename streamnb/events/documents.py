"""One record's bytes to one document, within the limits on size and nesting."""

from collections.abc import Callable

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
    if value.count(b"{") + value.count(b"[") > MAX_DEPTH and _is_too_deep(document):
        raise _too_deep()
    return document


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

"""Events' ids as the joiner compares them, and a quick way to read nothing but the id."""

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Annotated, Any

import msgspec

from streamnb.errors import Refused
from streamnb.events.mapping import Id, Path, key_id

MAX_ID_LENGTH = 1024
_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_LENGTH)]


def id_text(id_: Id | None) -> str:
    """One spelling, since a key is always text and JSON need not be.

    >>> id_text(17), id_text(17.0), id_text("17")
    ('17', '17', '17')
    """
    text = str(int(id_) if isinstance(id_, float) and id_.is_integer() else id_)
    if id_ is None or not 0 < len(text) <= MAX_ID_LENGTH:
        got = "none" if id_ is None else len(text)
        raise Refused("bad_id", f"a join needs an id of 1 to {MAX_ID_LENGTH} characters, got {got}")
    return text


class IdDecoder:
    """Decides nothing: it gives None wherever the general reader has to look."""

    def __init__(self, path: Path | None) -> None:
        """A path of None stands for the record's key."""
        self._path = path
        shape: Any = _Text | Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
        try:
            for step in reversed(path or ()):
                shape = msgspec.defstruct("Step", [("a", shape)], rename={"a": str(step)}, gc=False)
        except ValueError:  # A name with a quote, a backslash or a control character.
            shape = None
        self._decode = msgspec.json.Decoder(shape).decode
        self._read = attrgetter(".".join("a" * len(path or "a")))

    def decode(self, values: Sequence[Any], keys: Sequence[bytes | None]) -> list[str | None]:
        if self._path is None:
            return [
                _from_key(key) if value else None for value, key in zip(values, keys, strict=True)
            ]
        ids: list[str | None] = []
        decoded = map(str, map(self._read, map(self._decode, values)))
        while len(ids) < len(values):
            try:
                ids.extend(decoded)  # Keeps what came before an error, and goes on after it.
            except (ValueError, RecursionError, TypeError, AttributeError):
                ids.append(None)
        return ids


def _from_key(key: bytes | None) -> str | None:
    with suppress(Refused):
        return id_text(key_id(key))
    return None

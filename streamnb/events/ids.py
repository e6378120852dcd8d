"""Events' ids as the joiner compares them."""

from streamnb.errors import Refused
from streamnb.events.mapping import Id

MAX_ID_LENGTH = 1024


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

"""Events' ids as the joiner compares them."""

from collections.abc import Sequence
from string import ascii_letters, digits

from streamnb.errors import Refused
from streamnb.events.mapping import Id

MAX_ID_LENGTH = 1024
_KINDS = str.maketrans(digits + ascii_letters, "0" * 10 + "a" * 26 + "A" * 26)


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


def are_unlike(labels: Sequence[str], events: Sequence[str]) -> bool:
    """Whether each label's id has a kind of sign that no event's has, or lacks one that all have.

    Labels come late, so two samples of the same hour need not share any id.

    >>> [are_unlike([id_], ["p-17", "p-1850"]) for id_ in ("p-3", "P-3", "p-3.0", "3")]
    [False, True, True, True]
    """
    own, others = ([{*it.translate(_KINDS)} for it in ids] for ids in (labels, events))
    always, ever = set.intersection(*others), set.union(*others)
    return bool(own) and not any(always <= kinds <= ever for kinds in own)

"""How to read a file: what the user says of it, and what the command wants of it."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from streamnb.events.mapping import FieldMap


def _flag(metavar: str | None, text: str, **constraints: Any) -> Meta:
    return Meta(title=metavar, description=text, **constraints)


class FileOptions(Struct, frozen=True, kw_only=True):
    """Each is a flag. None leaves the choice to the mapping, or to what the file shows."""

    label: Annotated[str | None, _flag("COLUMN", "The column of labels.  [default: label]")] = None
    weight: Annotated[str | None, _flag("COLUMN", "The column of event weights.")] = None
    ignore: Annotated[tuple[str, ...], _flag("COLUMNS", "Columns to leave out, as a,b,c.")] = ()
    delimiter: Annotated[str | None, _flag("CHAR", "What separates cells, or 'tab'.")] = None
    decimal: Annotated[
        Literal[".", ","] | None,
        _flag(None, "The decimal mark; the other may then set off thousands."),
    ] = None
    skip: Annotated[
        Annotated[int, Meta(ge=0, le=10**9)] | None, _flag("N", "Lines above the header.")
    ] = None
    header: Annotated[bool, _flag(None, "Without one, the columns are x0, x1, ...")] = True
    quotes: Annotated[bool, _flag(None, "Without them, a quote is like any character.")] = True
    encoding: Annotated[
        Literal["utf-8", "utf-16", "latin-1"], _flag(None, "The file's text encoding.")
    ] = "utf-8"


class Request(FileOptions, frozen=True, kw_only=True):
    """One reading of a file. One that is not `labelled` is to be scored."""

    mapping: FieldMap = field(default_factory=FieldMap)
    labelled: bool = True
    classes: tuple[str, ...] = ()  # The declared ones.
    default_label: str | None = None  # That of a row which has none.
    families: Mapping[str, str] = {}  # The features whose type an option or a model has settled.
    only_known: bool = False  # Whether to leave out every other column.
    raw: tuple[str, ...] = ()  # Columns that must be there, and stay text if they spell numbers.
    id_prefix: str = ""  # Goes before the number of a row that has no id.
    limit: int = sys.maxsize  # A bad row after so many events is not reached.

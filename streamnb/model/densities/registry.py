"""The families that a feature may have. A new one is a file in this folder and a line here.

Options and flags read this list, so it imports nothing heavy: a family's file is loaded when a
model first needs it.
"""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, cast

if TYPE_CHECKING:
    from streamnb.model.densities.density import Density


class Family(NamedTuple):
    shares: Mapping[str, float]  # Its densities, each with its weight before any is learned.
    numeric: bool = True  # Whether its values are plain numbers, so that `density` may name it.


FAMILIES = {
    "auto": Family({"gaussian": 0.2, "mixture": 0.4, "kde": 0.4, "gaussian.slope": 0.0}),
    "gaussian": Family({"gaussian": 1.0}),
    "mixture": Family({"mixture": 1.0}),
    "kde": Family({"kde": 1.0}),
    "categorical": Family({"categorical": 1.0}, numeric=False),
    "time": Family({"time": 1.0}, numeric=False),
}


@cache
def density(name: str) -> "type[Density]":
    """The class that a family names: "kde" is `Kde` in kde.py, and "a.b" is `B` in a.py."""
    path = name.split(".")
    return cast("type[Density]", vars(import_module(f"{__package__}.{path[0]}"))[path[-1].title()])

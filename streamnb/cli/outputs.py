"""Where results go: files, JSON and plain tables."""

import os
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from streamnb.terminal import printable

OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)


def check_output(path: Path, flag: str, *, made_from: str) -> None:
    """Fail before the work rather than after it."""
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise click.BadParameter(
            f"{str(path.parent)!r} is not a folder to write in", param_hint=flag
        )
    if made_from != "-" and path.exists() and path.samefile(made_from):
        raise click.BadParameter("this would overwrite the file of events", param_hint=flag)


def echo_json(document: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(document)))


def echo_table(rows: Sequence[Sequence[str]], alignment: str, indent: str = "") -> None:
    """Plain columns, never cut short. `alignment` has a `<` or `>` for each."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = (
            cell + gap if side == "<" else gap + cell
            for cell, gap, side in zip(row, gaps, alignment, strict=True)
        )
        click.echo(indent + "  ".join(padded).rstrip())

"""Results for people and for programs. Users' names reach the terminal as text, never as markup."""

from collections.abc import Iterable, Sequence

import click
import msgspec

from streamnb.terminal import printable

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(text: str) -> None:
    click.echo(printable(text))


def say_json(result: object) -> None:
    click.echo(msgspec.json.encode(result))


def say_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def ranked(counts: dict[str, int] | dict[str, float], most: int = 10) -> str:
    """The largest counts on one line.

    >>> ranked({"a": 1, "b": 2000, "c": 3}, most=2)
    'b 2,000, c 3, and 1 more'
    """
    top = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:most]
    more = f", and {len(counts) - most} more" if len(counts) > most else ""
    return ", ".join(f"{name} {count:,.10g}" for name, count in top) + more

"""Where a command may write, checked before the work rather than after it."""

import os
from pathlib import Path

import click


def output_file(path: Path, flag: str, *, made_from: str) -> Path:
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise click.BadParameter(
            f"{str(path.parent)!r} is not a folder to write in", param_hint=flag
        )
    if made_from != "-" and path.exists() and path.samefile(made_from):
        raise click.BadParameter("this would overwrite the file of events", param_hint=flag)
    return path

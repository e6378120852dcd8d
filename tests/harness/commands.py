"""The file commands in this process, through `main` so that errors become exit codes."""

import csv
import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest
from sklearn.datasets import load_iris
from sklearn.utils import shuffle

from streamnb.cli.main import main

IRIS_X, IRIS_Y = shuffle(*load_iris(return_X_y=True), random_state=0)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def invoke(*arguments, stdin=b""):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        patch.object(sys, "argv", ["streamnb", *map(str, arguments)]),
        patch.object(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)))),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return Outcome(stop.value.code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def write_iris(path):
    """With the names that the library gives an array's columns."""
    rows = ([*x, y] for x, y in zip(IRIS_X.tolist(), IRIS_Y.tolist(), strict=True))
    return write_csv(path, [["x0", "x1", "x2", "x3", "label"], *rows])

import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from streamnb.jit import monomorphic

SHARED = """
from typing import NamedTuple
from streamnb.jit import helper
class Pair(NamedTuple):
    {fields[0]}: float
    {fields[1]}: float
STEP = {step}
@helper
def stepped(value):
    return value {sign} STEP
"""
USER = """
from shared import Pair, stepped
from streamnb.jit import loop
@loop
def run(pair):
    return stepped(pair.a)
print(run(Pair(a=10.0, b=20.0)), sum(run.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_a_cached_kernel_is_used_until_something_that_it_refers_to_changes(tmp_path):
    def run(step=1, sign="+", fields="ab", above=""):
        (tmp_path / "shared.py").write_text(above + SHARED.format(**locals()))
        (tmp_path / "user.py").write_text(above + USER)
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        line = [sys.executable, "-B", tmp_path / "user.py"]
        return subprocess.check_output(line, env=environment, text=True).split()

    assert run() == ["11.0", "0"]
    assert run(above="# Every line moves.\n") == ["11.0", "1"]
    assert run(step=2) == ["12.0", "0"]
    assert run(sign="-") == ["9.0", "0"]
    assert run(fields="ba") == ["11.0", "0"]


@pytest.mark.slow
def test_a_kernel_may_move_to_another_file(tmp_path):
    source = "from streamnb.jit import loop\n@loop\ndef one():\n    return 1\nassert one() == 1"
    for name in ("before", "after"):
        (file := tmp_path / f"{name}.py").write_text(source)
        subprocess.run([sys.executable, "-c", f"import {name}"], cwd=tmp_path, check=True)
        file.unlink()


def test_a_monomorphic_kernel_refuses_other_types_where_bounds_are_checked(monkeypatch):
    @monomorphic
    def last(numbers):
        return numbers[-1]

    monkeypatch.setattr(numba.config, "BOUNDSCHECK", False)
    assert [last(np.arange(count, dtype=float)) for count in (3, 5)] == [2.0, 4.0]
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", True)
    with pytest.raises(TypeError, match="and then with"):
        last(np.arange(4.0)[::2])

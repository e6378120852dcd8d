"""A test that cannot run on this machine skips, saying why. In CI that is a failure."""

import os
import shutil
import sys
from pathlib import Path

import pytest


def cannot_run(why):
    if os.environ.get("CI"):
        pytest.fail(why, pytrace=False)
    pytest.skip(why)


def require(program):
    """The path of `program`, which may also be beside this Python."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return shutil.which(program, path=folders) or cannot_run(f"{program} is not installed")

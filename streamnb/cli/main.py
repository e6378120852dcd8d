"""The `streamnb` command: its subcommands, and how errors become exit codes."""

import atexit
import gc
import signal
import sys

import click

from streamnb.cli.check import check
from streamnb.cli.compare import compare
from streamnb.cli.control import learning, model
from streamnb.cli.dead import dead
from streamnb.cli.demo import broker, demo
from streamnb.cli.evaluate import evaluate, train
from streamnb.cli.explain import explain
from streamnb.cli.init import init
from streamnb.cli.inspect import inspect
from streamnb.cli.process import FirstRun, report_failure, tune_memory
from streamnb.cli.run import join, run, serve
from streamnb.cli.score import score
from streamnb.cli.send import send
from streamnb.cli.status import status
from streamnb.errors import ServiceError, StreamNBError

_FAILED, _BAD_INPUT = 1, 2


@click.group(
    commands=[
        *(init, evaluate, train, inspect, score),
        *(run, join, serve, broker, demo),
        *(send, check, status, explain, compare, model, learning, dead),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="streamnb")
def streamnb() -> None:
    """A streaming naive Bayes classifier: learn from one Kafka topic, score another."""


def main() -> None:
    tune_memory()
    atexit.register(gc.freeze)  # Or the exit would first walk all of Numba's objects.
    FirstRun(learns=sys.argv[1:2] in (["train"], ["evaluate"]))
    # Unwind the stack, so that no draft and no temporary copy of a file's rows is left behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        streamnb(prog_name="streamnb")
    except (StreamNBError, OSError) as error:
        report_failure(error)
        is_bad_path = isinstance(error, OSError) and error.filename is not None
        has_failed = isinstance(error, ServiceError | OSError) and not is_bad_path
        sys.exit(_FAILED if has_failed else _BAD_INPUT)

"""What a command needs of its process: logs, memory, a quick first run and an orderly stop."""

import atexit
import gc
import json
import logging
import os
import signal
import subprocess
import sys
from datetime import UTC, datetime

from streamnb.terminal import printable

# A Gaussian model needs few kernels of its own, and so soon reaches those of the weights and the
# joint terms. They are then in the cache by the time that the command has compiled its densities'.
# It leaves the weights' steps to the command, so that the two processes take about as long.
_SECOND_PROCESS = """
import gc; gc.disable()
from streamnb import NaiveBayes
from streamnb.model.weights import descent; descent.learn = lambda *_: 0.0
NaiveBayes("gaussian").learn_many([[n % 5, n % 7] for n in range(99)], [n % 2 for n in range(99)])
"""


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return f"{time} {record.levelname:<7} {printable(record.getMessage())}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat("T", "milliseconds")
        about = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        return json.dumps(about | {"message": record.getMessage()})


def start_logging(log_format: str = "plain", level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Plain())
    logger = logging.getLogger("streamnb")
    logger.handlers = [handler]
    logger.setLevel(level)


def report_failure(error: Exception) -> None:
    """The process's last line, which is JSON too if the others were."""
    logger = logging.getLogger("streamnb")
    if any(isinstance(handler.formatter, _Json) for handler in logger.handlers):
        logger.error("%s", error)
    else:
        print(f"streamnb: {printable(error)}", file=sys.stderr)


def interrupt_on_signals() -> None:
    """Make SIGTERM and SIGHUP unwind the stack, as Ctrl-C does."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def tune_memory() -> None:
    """Call it again after any large imports."""
    # Full collections would walk all of Numba's objects, and show in the tail latency.
    gc.freeze()
    gc.set_threshold(50_000)
    # glibc keeps freed blocks up to the largest that it has seen freed (mallopt(3), under
    # M_MMAP_THRESHOLD). Otherwise each batch's buffers go back to the kernel and fault in again.
    bytes(30 * 1024 * 1024)


class FirstRun(logging.Handler):
    """Says that kernels are being compiled, and shares that work with a second process."""

    def __init__(self, *, learns: bool) -> None:
        super().__init__()
        self._learns = learns
        logger = logging.getLogger("streamnb.kernels")
        logger.handlers, logger.level = [self], logging.INFO

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger("streamnb").handlers:  # Otherwise it is in the command's log.
            print(f"streamnb: {record.getMessage()}", file=sys.stderr)
        tune_memory()
        if self._learns and (os.cpu_count() or 1) > 1:
            line, silence = [sys.executable, "-P", "-c", _SECOND_PROCESS], subprocess.DEVNULL
            process = subprocess.Popen(line, stdin=silence, stdout=silence, stderr=silence)
            atexit.register(process.wait)
            atexit.register(process.kill)

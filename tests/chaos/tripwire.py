"""`streamnb`, made to freeze itself at a chosen point of its next commit when it gets a signal.

A kill at a random moment would seldom land inside a transaction.
"""

import os
import signal
import sys
from contextlib import suppress

POINTS = {"queued": signal.SIGUSR1, "written": signal.SIGUSR2, "offsets sent": signal.SIGWINCH}
WITHOUT_SEND_CHECK = "CHAOS_WITHOUT_SEND_CHECK"
_armed = set()


def _reach(point):
    if POINTS[point] in _armed:
        _armed.clear()
        signal.raise_signal(signal.SIGSTOP)


def main():
    for number in POINTS.values():
        signal.signal(number, lambda number, _: _armed.add(number))

    from kafka.errors import KafkaError

    from streamnb.cli.main import main as streamnb
    from streamnb.transport import kafka_internals, producer

    confirm_sends, commit, send_batch = (
        producer.KafkaWriter.confirm_sends,
        kafka_internals.commit,
        kafka_internals.send_batch,
    )

    def confirm_sends_and_freeze(writer):
        _reach("queued")
        written = confirm_sends(writer)
        if written:
            _reach("written")
        return written

    def freeze_and_commit(*arguments):
        _reach("offsets sent")
        commit(*arguments)

    def send_batch_unchecked(*arguments):
        confirm = send_batch(*arguments)

        def flush_only(seconds):
            with suppress(KafkaError):
                return confirm(seconds)

        return flush_only

    producer.KafkaWriter.confirm_sends, kafka_internals.commit = (
        confirm_sends_and_freeze,
        freeze_and_commit,
    )
    if os.environ.get(WITHOUT_SEND_CHECK) and "scorer" in sys.argv:
        kafka_internals.send_batch = send_batch_unchecked
    streamnb()

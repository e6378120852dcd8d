"""`streamnb`, made to freeze itself at a chosen point of its next commit when it gets a signal.

A kill at a random moment would seldom land inside a transaction. After another signal it loses some
of the brokers' answers for a while, so that requests which were carried out are sent again.
"""

import os
import random
import signal
import sys
import time
from contextlib import suppress

POINTS = {"queued": signal.SIGUSR1, "written": signal.SIGUSR2, "offsets sent": signal.SIGWINCH}
WITHOUT_SEND_CHECK = "CHAOS_WITHOUT_SEND_CHECK"
LOSSY, LOSSY_SECONDS, _LOST_SHARE = signal.SIGURG, 3, 0.1
_armed = set()


def _reach(point):
    if POINTS[point] in _armed:
        _armed.clear()
        signal.raise_signal(signal.SIGSTOP)


def _lose_answers_on_signal():
    from kafka.errors import KafkaConnectionError
    from kafka.net.connection import KafkaConnection

    data_received, until = KafkaConnection.data_received, 0.0

    def begin(*_):
        nonlocal until
        until = time.monotonic() + LOSSY_SECONDS

    def receive_or_hang_up(connection, data):
        if time.monotonic() < until and random.random() < _LOST_SHARE:
            return connection.close(KafkaConnectionError("the answer was lost"))
        return data_received(connection, data)

    signal.signal(LOSSY, begin)
    KafkaConnection.data_received = receive_or_hang_up


def main():
    for number in POINTS.values():
        signal.signal(number, lambda number, _: _armed.add(number))
    _lose_answers_on_signal()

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

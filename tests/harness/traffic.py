"""Steady traffic on a real broker, from a thread."""

import threading


class Traffic:
    """Sends the next batch of `batches`, a dict of records by topic, ten times a second."""

    def __init__(self, kafka, batches):
        self._kafka, self._batches = kafka, batches
        self._stopping, self._thread = threading.Event(), threading.Thread(target=self._run)
        self.sent = {}  # By topic.

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def _run(self):
        producer = self._kafka.producer()
        for batch in self._batches:
            for topic, records in batch.items():
                self._kafka.send(topic, records, producer)
                self.sent.setdefault(topic, []).extend(records)
            if self._stopping.wait(0.1):
                return

"""How many records one transaction may take.

On a backlog, work is done faster than a slow link or a throttled broker can take its output.
Bounded by time alone, the same transaction would then time out again and again. So after every
recovery transactions start small, and they grow only while their commits are quick.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_FIRST = 256
_QUICK_SECONDS, _SLOW_SECONDS = 0.1, 0.5


class TransactionSize:
    def __init__(self) -> None:
        self.left = self._size = _FIRST

    @contextmanager
    def committing(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        elapsed = time.monotonic() - started
        if elapsed > _SLOW_SECONDS:
            self._size = max(self._size // 2, _FIRST)
        elif self.left <= 0:
            self._size *= 4 if elapsed < _QUICK_SECONDS else 2
        self.left = self._size

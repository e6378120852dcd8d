"""Programs that rewrite a binary value as JSON, so that one scanner serves every format.

A schema becomes a list of instructions, which `transcoder` runs on each value. Every value is
written with a comma after it, and CLOSE takes the last one back. Each type that holds others is a
subroutine, so a program grows only with its schema's text, and a type may hold itself.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
import numpy as np

from streamnb.events.transcoder import ARGUMENT, JUMP, Op
from streamnb.jit import Ints


class Program:
    def __init__(self) -> None:
        self._rows: list[list[int]] = []
        self._text = b""
        self._calls: list[tuple[int, object, Callable[[], object]]] = []

    def write(self, text: bytes) -> None:
        self._text += text

    def write_json(self, value: object, then: bytes = b"") -> None:
        self.write(msgspec.json.encode(value) + then)

    def add(self, op: Op, argument: int = 0) -> int:
        """An instruction carries up to 8 bytes of the text that comes before it."""
        text, self._text = self._text, b""
        for start in range(0, max(len(text), 1), 8):
            part = text[start : start + 8]
            word = int.from_bytes(part.ljust(8, b"\0"), "little", signed=True)
            self._rows.append([Op.TEXT, 0, 0, len(part), word])
        self._rows[-1][:JUMP] = op, argument
        return len(self._rows) - 1

    def quoted(self, op: Op) -> None:
        self.write(b'"')
        self.add(op)
        self.write(b'"')

    @contextmanager
    def unless(self, op: Op, argument: int = 0, *, repeat: bool = False) -> Iterator[None]:
        """Instructions that `op` may jump over. With `repeat` they run until it does."""
        start = self._here() if repeat else None
        test = self.add(op, argument)
        yield
        if start is not None:
            self._rows[self.add(Op.GO)][JUMP] = start
        self._rows[test][JUMP] = self._here()

    def switch(self, cases: Sequence[Callable[[], object]]) -> None:
        """The case whose index was last read."""
        self.add(Op.SWITCH, len(cases))
        ends = []
        for entry, case in zip([self.add(Op.GO) for _ in cases], cases, strict=True):
            self._rows[entry][JUMP] = self._here()
            case()
            ends.append(self.add(Op.GO))
        for end in ends:
            self._rows[end][JUMP] = self._here()

    def call(self, name: object, contents: Callable[[], object], *, is_sized: bool = False) -> None:
        """Run the subroutine `name`. If it `is_sized`, it takes as many bytes as was last read."""
        self._calls.append((self.add(Op.CALL, is_sized), name, contents))

    def finished(self) -> Ints:
        self.add(Op.END)
        starts: dict[object, int] = {}
        for call, name, contents in self._calls:  # The subroutines add their own calls to it.
            if name not in starts:
                starts[name] = self._here()
                contents()
                self.add(Op.RETURN, self._rows[call][ARGUMENT])
            self._rows[call][JUMP] = starts[name]
        return np.array(self._rows, np.int64)

    def _here(self) -> int:
        if self._text:
            self.add(Op.TEXT)
        return len(self._rows)

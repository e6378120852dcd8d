"""Programs that rewrite a binary value as JSON, so that one scanner serves every format.

A schema becomes a list of instructions, which `transcoder` runs on each value. Every value is
written with a comma after it, and CLOSE takes the last one back. A program decides nothing: where
it fails, the format's library reads the value, or says what is wrong with it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
import numpy as np

from streamnb._jit import Ints
from streamnb.events.transcoder import DEEPEST, JUMP, Op

_MOST_INSTRUCTIONS = 50_000


class Program:
    def __init__(self) -> None:
        self._rows: list[list[int]] = []
        self._text = b""
        self._within: list[str | None] = []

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

    @contextmanager
    def unless(self, op: Op, argument: int = 0) -> Iterator[None]:
        """Instructions that `op` may jump over."""
        start = self.add(op, argument)
        yield
        self._land(start)

    @contextmanager
    def until(self, op: Op, argument: int = 0) -> Iterator[None]:
        """Instructions that are repeated until `op` jumps over them."""
        start = self._here()
        with self.unless(op, argument):
            yield
            back = self.add(Op.GO)
            self._rows[back][JUMP] = start - back

    def switch(self, cases: Sequence[Callable[[], object]]) -> None:
        """The case whose index was last read."""
        self.add(Op.SWITCH, len(cases))
        ends = []
        for entry, case in zip([self.add(Op.GO) for _ in cases], cases, strict=True):
            self._land(entry)
            case()
            ends.append(self.add(Op.GO))
        for end in ends:
            self._land(end)

    def nest(self, name: str | None, contents: Callable[[], object]) -> None:
        """Leaves to the library a type within itself, and a schema that is too deep or too long."""
        is_too_much = len(self._within) >= DEEPEST // 2 or len(self._rows) > _MOST_INSTRUCTIONS
        if is_too_much or (name and name in self._within):
            self.add(Op.FAIL)
            return
        self._within.append(name)
        contents()
        self._within.pop()

    def finished(self) -> Ints:
        self.add(Op.END)
        return np.array(self._rows, np.int64)

    def _here(self) -> int:
        if self._text:
            self.add(Op.TEXT)
        return len(self._rows)

    def _land(self, instruction: int) -> None:
        self._rows[instruction][JUMP] = self._here() - instruction

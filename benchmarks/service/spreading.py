"""What each of two processes uses under `partition_by`, beside one that does all the work."""

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.service.arena import Arena, peak_megabytes
from benchmarks.service.enriching import START
from benchmarks.service.rows import Row
from streamnb.local.payments import HISTORY
from tests.harness.processes import PATIENCE, Process, eventually

_TASKS, _FEW_CARDS = 6, 1000
_CARDS = {"enricher": 2_000_000, "joiner": 400_000}  # A card is a key of two tables.


def partitions(arena: Arena, rounds: int) -> Iterator[Row]:
    """One round, since processor time and memory hardly vary."""
    for role, cards in _CARDS.items():
        alone, (seconds, megabytes) = (_usage(arena, role, cards, cards, n) for n in (1, 2))
        yield Row(
            f"The busier of two {role}s, {cards:,} cards",
            f"{seconds:.1f} s, {megabytes:.0f} MB more",
            f"one alone: {alone[0]:.1f} s, {alone[1]:.0f} MB more",
            f"{seconds / alone[0]:.2f}x the time, {megabytes / alone[1]:.2f}x the memory",
        )
        if role == "enricher":  # Batches in flight take memory too, however few the keys are.
            few = [_usage(arena, role, cards, _FEW_CARDS, n)[1] for n in (1, 2)]
            one, two = alone[1] - few[0], megabytes - few[1]
            title = f"The same, less what as many events of {_FEW_CARDS:,} cards take"
            yield Row(title, f"{two:.0f} MB", f"one alone: {one:.0f} MB", f"{two / one:.2f}x")


def _usage(arena: Arena, role: str, events: int, cards: int, count: int) -> tuple[float, ...]:
    """The most that any of `count` processes uses.

    The input waits in an open transaction until the tasks are shared out.
    """
    name, kafka = f"run-{uuid.uuid4().hex[:8]}", arena.kafka
    topics = ["events", "labels"][: 1 + (role == "joiner")]
    for topic in topics:
        kafka.create(f"{name}.{topic}", _TASKS)
    history = (
        {"STREAMNB_HISTORY": msgspec.json.encode(HISTORY).decode()} if role == "enricher" else {}
    )
    client = kafka.producer(**{"transactional.id": name, "transaction.timeout.ms": 900_000})
    client.init_transactions()
    client.begin_transaction()
    with ExitStack() as stack:
        flags = ("run", "--role", role, "--partition-by", "card")
        start = lambda: arena.streamnb(name, *flags, env=os.environ | history)  # noqa: E731
        processes = [stack.enter_context(start()) for _ in range(count)]
        for n in range(events):
            while len(client) > 90_000:
                client.poll(0.01)
            card = f"card-{n % cards}"
            payment = {"time": START + n // 10, "card": card, "country": "DE", "amount": 5}
            values = {"id": n, "features": payment}, {"id": n, "label": "fine"}
            for topic, value in zip(topics, values, strict=False):
                client.produce(f"{name}.{topic}", msgspec.json.encode(value), card)
        for process in processes:
            process.wait_for(f"{role}: active", _TASKS // count)
        time.sleep(2)
        before = [*map(_used, processes)]
        client.commit_transaction()
        records = events * len(topics)
        eventually(lambda: arena.committed(f"{name}.{role}") >= records, role, 5 * PATIENCE)
        after = [*map(_used, processes)]
    return tuple(np.subtract(after, before).max(axis=0))


def _used(process: Process) -> tuple[float, float]:
    """Processor seconds, and peak megabytes."""
    fields = re.sub(r".*\) ", "", Path(f"/proc/{process.popen.pid}/stat").read_text()).split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), peak_megabytes(process)

"""Readers and group members on kafka-python's consumer."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress

from kafka import KafkaConsumer, TopicPartition, errors
from kafka.structs import MemberState

from streamnb.transport import kafka_internals
from streamnb.transport.client import ClientSettings, translated
from streamnb.transport.ports import Assignment, Offsets
from streamnb.transport.producer import to_commit
from streamnb.transport.records import Partition, Records

_FRESH_SECONDS = 0.25  # Between polls of the group, each of which waits for the client's thread.


class _Consumer:
    def __init__(self, settings: ClientSettings, **extra: object) -> None:
        self.consumer = settings.open(KafkaConsumer, None, **extra)
        self._patience = settings.patience
        kafka_internals.fetch_whole_batches(self.consumer)

    def close(self) -> None:
        with suppress(errors.KafkaError):
            self.consumer.close(autocommit=False, timeout_ms=2_000)


class KafkaReader(_Consumer):
    @translated()
    def seek(self, positions: Offsets) -> None:
        self.consumer.assign([TopicPartition(*partition) for partition in positions])
        for partition, offset in positions.items():
            self.consumer.seek(TopicPartition(*partition), offset)

    def hold(self, partitions: Collection[Partition]) -> None:
        held = {TopicPartition(*partition) for partition in partitions}
        self.consumer.resume(*(self.consumer.paused() - held))
        self.consumer.pause(*held)

    def poll(self, timeout: float) -> list[Records]:
        if not self.consumer.assignment():
            time.sleep(timeout)
            return []
        with translated():
            polled = self.consumer.poll(timeout_ms=timeout * 1000)
            # Once it has caught up, an early fetch would only be stale by the time it is wanted.
            if any(it[-1].next_offset != self.consumer.highwater(tp) for tp, it in polled.items()):
                kafka_internals.prefetch(self.consumer)
        return [piece for pieces in polled.values() for piece in pieces]

    def ends(self) -> Offsets:
        ends = {Partition(*tp): self.consumer.highwater(tp) for tp in self.consumer.assignment()}
        return {partition: end for partition, end in ends.items() if end is not None}


class KafkaMember(_Consumer):
    """`ask` raises if the group's coordinator cannot be reached."""

    _last: Assignment | None = None

    def __init__(
        self, settings: ClientSettings, group: str, topic: str, ask: Callable[[], object]
    ) -> None:
        self._ask_coordinator, self._assigned_at = ask, time.monotonic()
        # A lone partition goes to the member whose id sorts first. With the time in the id that is
        # the oldest, so a standby that joins does not replace the leader.
        super().__init__(settings, group_id=group, client_id=f"{group}-{time.time_ns()}")
        self.consumer.subscribe([topic])
        with translated():
            self.consumer.partitions_for_topic(topic)  # Or the first generation assigns nothing.

    def assignment(self) -> Assignment | None:
        is_fresh = time.monotonic() < self._assigned_at + _FRESH_SECONDS
        last, self._last = self._last, None
        # The library may have completed a whole rebalance in the background.
        is_same = last and last.generation == self.consumer.group_metadata()
        if is_fresh and is_same and not self.must_rejoin():
            self._last = last
            return last
        # A join that completes between two calls is thrown away, so call again at once on None.
        with translated():
            has_joined = kafka_internals.join_group(self.consumer, seconds=1)
        generation = self.consumer.group_metadata()
        # Outside a stable group the generation may be -1, which the broker does not fence.
        if not has_joined or generation.state != MemberState.STABLE or generation.generation_id < 0:
            # To the library an outage is just a long rebalance, and it would pass for progress.
            usual = 2 * self.consumer.config["session_timeout_ms"] / 1000
            if time.monotonic() - self._assigned_at > usual:
                self._ask_coordinator()
            return None
        self._assigned_at = time.monotonic()
        partitions = frozenset(Partition(*tp) for tp in self.consumer.assignment())
        self._last = Assignment(partitions, generation, self._commit)
        return self._last

    def must_rejoin(self) -> bool:
        return kafka_internals.must_rejoin(self.consumer)

    def committed(self, partitions: Collection[Partition]) -> Offsets:
        wanted = [TopicPartition(*partition) for partition in partitions]
        with translated():
            found = kafka_internals.committed(self.consumer, wanted, self._patience)
        return {Partition(*tp): each.offset for tp, each in found.items() if each.offset >= 0}

    def _commit(self, offsets: Offsets) -> None:
        with translated():
            self.consumer.commit(to_commit(offsets), timeout_ms=self._patience * 1000)

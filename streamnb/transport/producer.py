"""Transactions on kafka-python's producer. The order of a commit is written here, once."""

from collections.abc import Callable
from contextlib import suppress

from kafka import KafkaProducer, OffsetAndMetadata, TopicPartition, errors

from streamnb.transport import kafka_internals
from streamnb.transport.client import ClientSettings, translated
from streamnb.transport.outgoing import Batch, BatchBuilder, Outgoing
from streamnb.transport.ports import Assignment, Offsets
from streamnb.transport.records import Partition


class KafkaWriter:
    """Without an id, offsets follow the output, so a crash between the two repeats work."""

    def __init__(
        self,
        settings: ClientSettings,
        size_limit: Callable[[str], int],
        id_: str | None,
        seconds: float | None,
    ) -> None:
        usual = None if seconds is None else {"transaction_timeout_ms": round(1000 * seconds)}
        self.producer = settings.open(KafkaProducer, usual, transactional_id=id_)
        self._patience, self._id = settings.patience, id_
        self._size_limit, self._throttled_until = size_limit, 0.0
        self._builders: dict[Partition, BatchBuilder] = {}
        self._sent: list[tuple[Partition, Callable[[float], int]]] = []
        kafka_internals.send_whole_batches(self.producer)
        if id_ is not None:
            try:
                with translated(f" to transactional id {id_!r}"):
                    self.producer.init_transactions()
                    self.producer.begin_transaction()  # The broker hears of it at the first write.
            except BaseException:
                kafka_internals.discard(self.producer)
                raise

    @translated()
    def send(self, partition: Partition, records: Outgoing) -> None:
        if partition not in self._builders:
            self.producer.partitions_for(partition.topic)  # So the sender knows the leader.
            self._builders[partition] = BatchBuilder(self._size_limit(partition.topic))
        if self._id is not None and len(records.table):
            kafka_internals.enlist(self.producer, partition)
        self._dispatch(partition, self._builders[partition].add(records))

    @translated()
    def flush(self, waits: bool = False) -> None:
        for partition, builder in self._builders.items():
            self._dispatch(partition, builder.flush())
        for _, confirm in self._sent if waits else ():
            confirm(self._patience)

    @translated()
    def commit(self, offsets: Offsets, assignment: Assignment | None, note: str = "") -> Offsets:
        written = self.confirm_sends()
        if assignment is not None and offsets:
            if self._id is None:
                assignment.commit(offsets)
            else:
                kafka_internals.send_offsets(
                    self.producer, to_commit(offsets, note), assignment.generation, self._patience
                )
        if self._id is not None:
            kafka_internals.commit(self.producer, self._patience)
            self.producer.begin_transaction()
        return written

    def was_throttled(self) -> bool:
        before = self._throttled_until
        self._throttled_until = max(before, kafka_internals.throttled_until(self.producer))
        return self._throttled_until > before

    def close(self) -> None:
        if self._id is not None:
            # Only a courtesy to readers, who would otherwise wait for the transaction to time out.
            with suppress(errors.KafkaError):
                kafka_internals.abort(self.producer, seconds=1)
        kafka_internals.discard(self.producer)

    def _dispatch(self, partition: Partition, batches: list[Batch]) -> None:
        for batch in batches:
            confirm = kafka_internals.send_batch(self.producer, partition, batch)
            self._sent.append((partition, confirm))

    def confirm_sends(self) -> Offsets:
        """The library lets a transaction commit although one of its batches has failed."""
        self.flush()
        sent, self._sent = self._sent, []
        return {partition: confirm(self._patience) for partition, confirm in sent}


def to_commit(offsets: Offsets, note: str = "") -> dict[object, object]:
    return {TopicPartition(*at): OffsetAndMetadata(it, note, -1) for at, it in offsets.items()}

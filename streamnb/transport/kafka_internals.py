"""Every use of kafka-python's private parts. Its tests fail if they move.

The public API handles a record at a time, at about ten times the cost of the rest of the job. Here
whole batches go in and out, while the library keeps its sessions, positions, sequence numbers,
compression and retries. The other functions close gaps that would break exactly-once.
Each change is made on an instance, so that the clients of a program that imports streamnb stay as
they are.
"""

import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from kafka import TopicPartition, errors
from kafka.consumer.fetcher import Fetcher
from kafka.net.compat import KafkaNetClient
from kafka.net.connection import SaslReauthenticator
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector
from kafka.producer.producer_batch import ProducerBatch
from kafka.record.memory_records import MemoryRecordsBuilder

from streamnb.transport.fetched import committed_records
from streamnb.transport.outgoing import Batch
from streamnb.transport.records import Partition, Records

_READ_BYTES = 4 * 1024 * 1024


class _WholeBatches(Fetcher.PartitionRecords):  # type: ignore[misc]
    """Makes `poll` return `Records` where it would return single records."""

    def _maybe_skip_record(self, record: Records) -> bool:
        return False

    def _unpack_records(self, tp: Any, records: Any, *_deserializers: object) -> Iterator[Records]:
        aborted = [(each.first_offset, each.producer_id) for each in self.aborted_transactions]
        self.bytes_read = records.size_in_bytes()
        pieces = committed_records(Partition(*tp), records._buffer, self.fetch_offset, aborted)
        for piece, epoch in pieces:
            self.leader_epoch, self.next_fetch_offset = epoch, piece.next_offset
            yield piece
        self.drain()


def fetch_whole_batches(consumer: Any) -> None:
    consumer._fetcher.PartitionRecords = _WholeBatches


def prefetch(consumer: Any) -> None:
    """Ask for more now. After a poll that had to wait, the library does not."""
    consumer._net.call_soon_threadsafe(consumer._fetcher._send_fetches_async)


def join_group(consumer: Any, seconds: float) -> bool:
    """The group's half of `poll`, which fetches nothing and so needs no positions."""
    coordinator = consumer._coordinator
    # A join for new partitions that outlasts its poll removes its own cause. The library would then
    # never complete it, and stay without heartbeats or partitions for good.
    if coordinator.rejoining:
        coordinator.request_rejoin()
    return bool(coordinator.poll(timeout_ms=seconds * 1000))


def must_rejoin(consumer: Any) -> bool:
    return bool(consumer._coordinator.need_rejoin())


def committed(consumer: Any, partitions: Collection[Any], seconds: float) -> dict[Any, Any]:
    # The answer to a lookup that timed out is kept and handed to the next one, however much later.
    consumer._coordinator._offset_fetch_futures.clear()
    return dict(consumer._coordinator.fetch_committed_offsets(partitions, seconds * 1000))


def group_offsets(admin: Any, group: str) -> dict[Any, Any]:
    # The admin client would go on asking a broker that has stopped being the coordinator.
    admin._manager.cluster._coordinators.clear()
    return dict(admin.list_group_offsets(group)[group])


def newest_versions(admin: Any) -> dict[int, int]:
    """Of each request that the broker knows, by its key in Kafka's protocol."""
    known = admin._manager.broker_version_data.api_versions
    return {key: newest for key, (_, newest) in known.items()}


def send_whole_batches(producer: Any) -> None:
    # Splitting a refused batch would leave its future pending for ever.
    producer._sender._can_split = lambda batch, error: False


def enlist(producer: Any, partition: Partition) -> None:
    """Have the coordinator add it to the transaction now, so that no batch need wait for that."""
    _raise_last_error(producer)
    manager, tp = producer._transaction_manager, TopicPartition(*partition)
    if not (manager.is_partition_added(tp) or manager.is_partition_pending_add(tp)):
        manager.maybe_add_partition_to_transaction(tp)
        producer._sender.wakeup()


def send_batch(producer: Any, partition: Partition, batch: Batch) -> Callable[[float], int]:
    """Queue a batch. The result waits for it, then raises its error or gives its last offset."""
    tp, accumulator = TopicPartition(*partition), producer._accumulator
    records = MemoryRecordsBuilder(2, producer.config["compression_attrs"], batch_size=0)
    builder = records._builder
    builder._buffer += batch.room.data[: batch.size]
    builder._max_timestamp = batch.latest_time or int(time.time() * 1000)
    builder._first_timestamp = batch.first_time if batch.latest_time else builder._max_timestamp
    builder._last_offset = batch.records - 1
    builder._num_records = records._next_offset = batch.records
    queued = ProducerBatch(tp, records)
    with accumulator._tp_lock(tp):
        accumulator._incomplete.add(queued)
        accumulator._batches[tp].append(queued)
    producer._sender.wakeup()
    future, count = queued.produce_future, batch.records

    def confirm(seconds: float) -> int:
        if not future.wait(seconds):
            raise errors.KafkaTimeoutError(f"{partition} did not acknowledge a write")
        base_offset, _, error_of = future.value
        if error_of is not None:
            raise error_of(0)
        return int(base_offset) + count - 1

    return confirm


def send_offsets(producer: Any, offsets: dict[Any, Any], group: object, seconds: float) -> None:
    _raise_last_error(producer)
    request = producer._transaction_manager.send_offsets_to_transaction(offsets, group)
    _wait(producer, request, seconds)


def commit(producer: Any, seconds: float) -> None:
    _raise_last_error(producer)
    _wait(producer, producer._transaction_manager.begin_commit(), seconds)


def abort(producer: Any, seconds: float) -> None:
    _wait(producer, producer._transaction_manager.begin_abort(), seconds)


def throttled_until(producer: Any) -> float:
    """When the last pause that a broker has asked for ends, on the monotonic clock."""
    connections = list(producer._sender._client._manager._conns.values())
    return max((float(each._throttle_time) for each in connections), default=0.0)


def discard(producer: Any) -> None:
    """Close at once. The library's `close` flushes first, and raises if it cannot."""
    producer._closed = True
    producer._unregister_cleanup()
    producer._sender.force_close()


def _wait(producer: Any, request: Any, seconds: float) -> None:
    """The public methods wait without a deadline."""
    producer._sender.wakeup()
    if not request.wait(timeout_ms=seconds * 1000):
        raise errors.KafkaTimeoutError("the transaction coordinator did not answer")


def _raise_last_error(producer: Any) -> None:
    """The library would wrap it in text, and a denied permission must be told from the rest."""
    if (error := producer._transaction_manager.last_error) is not None:
        raise error


def network_client(on_failure: Callable[[Exception], None], **config: Any) -> Any:
    """For the setting `kafka_client`. `on_failure` hears why each connection was lost."""
    net = _Selector(**config)
    manager = _Manager(net, **config)
    manager.on_failure = on_failure
    return KafkaNetClient(net, manager)


class _Selector(NetworkSelector):  # type: ignore[misc]
    def run(self, *call: Any) -> Any:
        """Raise a timeout afresh. The library's own is in a cycle with its traceback, so each idle
        poll would keep its callers' frames, and all their buffers, until the next collection."""
        try:
            return super().run(*call)
        except errors.KafkaTimeoutError as error:
            raise type(error)(*error.with_traceback(None).args) from None


class _Manager(KafkaConnectionManager):  # type: ignore[misc]
    async def _connect(self, node: Any, conn: Any, **options: Any) -> None:
        # The library reports any failure to connect as a timeout, and only logs why.
        conn.close_future.add_errback(self.on_failure)
        conn._reauth = _Reauthenticator(conn)
        await super()._connect(node, conn, **options)

    async def _build_transport(self, node: Any, **options: Any) -> Any:
        transport = await super()._build_transport(node, **options)
        if not self.ssl_enabled:
            transport._sock_recv = partial(_read_in_bulk, transport._sock)
        return transport


class _Reauthenticator(SaslReauthenticator):  # type: ignore[misc]
    async def _do_reauth(self) -> None:
        """Treat a refusal as a lost connection. If the new one is refused too, that is final.

        A broker refuses to change a connection's principal, and on Amazon MSK that of an assumed
        role may change whenever its credentials are renewed.
        """
        try:
            await super()._do_reauth()
        except errors.SaslAuthenticationFailedError as error:
            raise errors.KafkaConnectionError(f"cannot authenticate again: {error}") from None


def _read_in_bulk(socket: Any) -> tuple[bytes, Exception | None]:
    """The library reads 4 KB at a time, and waits for the GIL after each read."""
    try:
        data = socket.recv(_READ_BYTES)
    except (BlockingIOError, InterruptedError):
        return b"", None
    except OSError as error:
        return b"", errors.KafkaConnectionError(error)
    return data, None if data else errors.KafkaConnectionError("socket disconnected")

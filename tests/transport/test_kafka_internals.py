"""The contract with kafka-python's private parts, and its traps, on a real broker."""

import threading
import time
from contextlib import ExitStack, closing

import kafka as library
import pytest
from kafka.consumer.fetcher import Fetcher
from kafka.net.connection import SaslReauthenticator
from kafka.net.manager import KafkaConnectionManager
from kafka.net.transport import KafkaTCPTransport
from kafka.producer.sender import Sender

from streamnb.transport import kafka_internals, producer
from streamnb.transport.cluster import KafkaCluster
from streamnb.transport.outgoing import Headers, Outgoing
from streamnb.transport.ports import Interrupted
from streamnb.transport.records import Partition
from tests.harness.processes import eventually

ONE = Outgoing.of([b"one"])


@pytest.fixture
def own():
    with ExitStack() as stack:
        yield lambda resource: stack.enter_context(closing(resource))


@pytest.fixture
def connect(bootstrap, own):
    return lambda **overrides: own(KafkaCluster(bootstrap, overrides))


@pytest.fixture
def partition(kafka, name):
    kafka.create(name, max_message_bytes=10_000)
    return Partition(name, 0)


def committed_values(kafka, name):
    eventually(lambda: kafka.is_settled(name))
    return [message.value() for message in kafka.read(name)]


def test_the_parts_that_are_replaced_are_still_there():
    """Replacing a method that has moved would raise nothing, and only stop having an effect."""
    assert library.__version__ == "3.0.13"
    for owner, method in (
        (Fetcher.PartitionRecords, "_unpack_records"),
        (Fetcher.PartitionRecords, "_maybe_skip_record"),
        (Sender, "_can_split"),
        (KafkaConnectionManager, "_connect"),
        (KafkaConnectionManager, "_build_transport"),
        (SaslReauthenticator, "_do_reauth"),
    ):
        assert callable(getattr(owner, method))
    assert any(
        "_sock_recv" in getattr(getattr(it, "__code__", None), "co_names", ())
        for it in vars(KafkaTCPTransport).values()
    )


def test_whole_batches_go_out_and_come_back(kafka, name, partition, connect, own):
    cluster, values = connect(), [b"value %d" % n for n in range(3000)]
    writer = own(cluster.writer(name))
    writer.send(partition, Outgoing.of(values, values, [Headers.of([(b"h", None)])] * 3000))
    assert writer.commit({}, None) == {partition: 2999}
    seen = [(each.key(), each.value(), each.headers()) for each in kafka.read(name, 3000)]
    assert seen == [(value, value, [("h", None)]) for value in values]

    reader, read = own(cluster.reader()), []
    reader.seek({partition: 17})
    eventually(lambda: read.extend(reader.poll(0.1)) or (read and read[-1].next_offset == 3001))
    assert [value for piece in read for value in piece.values()] == values[17:]


def test_a_refused_batch_fails_the_whole_commit(kafka, name, partition, connect, own):
    writer = own(connect().writer(name))
    writer.send(partition, Outgoing.of([b"fits", bytes(20_000)]))
    with pytest.raises(Interrupted, match="MessageSizeTooLarge"):
        writer.commit({}, None)
    writer.close()
    assert committed_values(kafka, name) == []


def test_a_fenced_writer_cannot_commit(kafka, name, partition, connect, own):
    cluster = connect()
    old = own(cluster.writer(name))
    old.send(partition, ONE)
    old.commit({}, None)
    own(cluster.writer(name))
    old.send(partition, Outgoing.of([b"late"]))
    with pytest.raises(Interrupted):
        old.commit({}, None)
    assert committed_values(kafka, name) == [b"one"]


def test_a_transaction_that_timed_out_cannot_commit(kafka, name, partition, connect, own):
    writer = own(connect(transaction_timeout_ms=200).writer(name))
    writer.send(partition, Outgoing.of([bytes(9000)] * 2))  # The first is sent at once.
    eventually(lambda: not kafka.is_settled(name))
    eventually(lambda: kafka.is_settled(name), "the broker to abort it")
    with pytest.raises(Interrupted):
        writer.commit({}, None)
    assert committed_values(kafka, name) == []


def test_offsets_of_an_old_generation_are_refused_and_ride_in_no_later_commit(
    kafka, name, partition, connect, own
):
    cluster = connect()
    first = own(cluster.member(name, name))
    stale = eventually(first.assignment)
    second = own(cluster.member(name, name))
    joining = threading.Thread(target=eventually, args=(second.assignment,))
    joining.start()
    assignment = eventually(lambda: (assignment := first.assignment()) != stale and assignment)
    joining.join()
    assert assignment.partitions == {partition}  # A newcomer does not replace the leader.

    writer = own(cluster.writer(name))
    writer.send(partition, Outgoing.of([b"stale"]))
    with pytest.raises(Interrupted):
        writer.commit({partition: 99}, stale)
    writer.close()
    writer = own(cluster.writer(name))
    writer.send(partition, ONE)
    writer.commit({}, None)
    assert committed_values(kafka, name) == [b"one"]
    assert first.committed([partition]) == {}


def test_a_member_that_polled_too_late_cannot_commit(name, partition, connect, own):
    member = own(
        connect(
            max_poll_interval_ms=1000, session_timeout_ms=1000, heartbeat_interval_ms=100
        ).member(name, name)
    )
    assignment = eventually(member.assignment)
    eventually(member.must_rejoin, "it to leave the group")
    assert (
        eventually(member.assignment).generation.generation_id > assignment.generation.generation_id
    )


def test_a_rejoin_for_new_partitions_is_completed_after_the_poll_that_began_it(
    kafka, name, partition, connect, own
):
    member = own(connect(metadata_max_age_ms=200).member(name, name))
    eventually(member.assignment)
    kafka.grow(name, 2)
    eventually(member.must_rejoin, "the new partition to be noticed")
    kafka_internals.join_group(member.consumer, seconds=0)
    eventually(lambda: not member.must_rejoin(), "the library to assign it in the background")
    assert eventually(member.assignment, "an assignment", 30).partitions == {
        partition,
        Partition(name, 1),
    }


def test_offsets_are_read_only_once_a_pending_transaction_is_decided(name, partition, connect, own):
    cluster = connect()
    member, writer = own(cluster.member(name, name)), own(cluster.writer(name))
    assignment = eventually(member.assignment)
    kafka_internals.send_offsets(
        writer.producer, producer.to_commit({partition: 5}), assignment.generation, 10
    )
    commit = threading.Timer(0.5, kafka_internals.commit, (writer.producer, 10))
    commit.start()
    assert member.committed([partition]) == {partition: 5}
    commit.join()


def test_a_commit_that_gets_no_answer_has_a_deadline(
    kafka, name, partition, connect, own, monkeypatch
):
    writer = own(connect(request_timeout_ms=2000).writer(name))
    writer.send(partition, ONE)
    writer.flush()
    eventually(lambda: not kafka.is_settled(name))
    monkeypatch.setattr(writer.producer._sender, "run_once", lambda: time.sleep(0.01))
    time.sleep(0.2)
    writer.producer._sender.wakeup()
    time.sleep(0.2)
    with pytest.raises(Interrupted, match="the transaction coordinator did not answer"):
        writer.commit({}, None)


def test_a_coordinator_that_has_moved_is_found_again(connect, name):
    cluster = connect()
    assert cluster.group_offsets(name) == {}
    remembered = cluster.admin._manager.cluster._coordinators
    assert remembered
    remembered.update(dict.fromkeys(remembered, 99))
    assert cluster.group_offsets(name) == {}

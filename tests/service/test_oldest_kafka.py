"""End to end on a broker with no topic ids, which also hangs up on requests as Event Hubs does."""

import json
from collections import Counter
from contextlib import closing

import pytest

from streamnb.transport.cluster import KafkaCluster
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.records import Partition
from tests.harness import manual
from tests.harness.commands import invoke
from tests.harness.events import events, labelled_events
from tests.harness.old_kafka import OLDEST, old_broker
from tests.harness.threads import Running, trained
from tests.harness.witness import Witness

pytestmark = pytest.mark.xdist_group("oldest")


@pytest.fixture(scope="module")
def address(java, tmp_path_factory):
    limit = {"socket.request.max.bytes": 1_046_528}
    with old_broker(tmp_path_factory.mktemp("kafka"), limit) as address:
        yield address


def test_full_batches_for_several_partitions_go_in_several_requests(address, name):
    Witness(address).create(name, 4)
    with closing(KafkaCluster(address, {})) as cluster, closing(cluster.writer(name)) as writer:
        for number in range(4):
            writer.send(Partition(name, number), Outgoing.of([bytes(1000)] * 950))
        assert list(writer.commit({}, None).values()) == [949] * 4


def test_every_record_counts_once_through_a_restart_and_a_rollback(address):
    assert OLDEST in manual.text("docs/clusters.md")
    lessons, queries = labelled_events(600), events(3000)
    kafka = Witness(address)

    def command(*arguments):
        code, out, err = invoke(*arguments, "-b", address)
        assert code == 0, err
        return out

    for half in (0, 1):
        with Running(bootstrap=address) as service, Running("join", bootstrap=address):
            batch = lessons[300 * half : 300 * half + 300]
            kafka.send("streamnb.events", [*batch, b"bad"], partition=0)
            kafka.send("streamnb.labels", batch)
            snapshot = service.until_served(300 * half + 300)
            kafka.send("streamnb.events", queries[1500 * half : 1500 * half + 1500])
            service.until_counted(1800, outcome="scored")
            if half:
                command("model", "rollback", snapshot.manifest.version)
                assert service.snapshot().model == trained(lessons).to_bytes()
    ids = Counter(each["id"] for each in kafka.read_json("streamnb.posteriors", 3600))
    assert ids == Counter(each["id"] for each in lessons + queries)
    assert len(kafka.read("streamnb.labelled")) == 600
    assert [each.value() for each in kafka.read("streamnb.dead")] == [b"bad"] * 2
    assert json.loads(command("status", "--json"))["model"]["events"] == 600

import gc
import weakref
from contextlib import closing

import pytest
from confluent_kafka.admin import ConfigResource
from kafka.protocol.broker_version_data import BrokerVersionData

from streamnb import ServiceError
from streamnb.transport.cluster import KafkaCluster
from streamnb.transport.ports import TopicNeed
from tests.harness.commands import invoke
from tests.harness.events import events, labelled_events
from tests.harness.threads import Running


@pytest.fixture
def cluster(bootstrap):
    with closing(KafkaCluster(bootstrap, {})) as cluster:
        yield cluster


def test_a_topic_is_made_with_the_settings_that_the_cluster_allows(kafka, cluster, name, caplog):
    config = {"cleanup.policy": "compact", "segment.bytes": "1", "segment.ms": "600000"}
    cluster.prepare({name: TopicNeed((), 1, config)})
    (made,) = kafka.admin.describe_configs([ConfigResource("topic", name)]).values()
    kept = {key: entry.value for key, entry in made.result().items() if not entry.is_default}
    assert kept.items() & config.items() == {
        ("cleanup.policy", "compact"),
        ("segment.ms", "600000"),
    }
    assert "without segment.bytes" in caplog.text
    assert "must be at least" in caplog.text


def test_a_poll_that_finds_nothing_keeps_none_of_its_callers_buffers(kafka, cluster, name):
    kafka.create(name, 1)

    def work(reader):
        buffer = {"some", "batch"}
        for _ in range(20):
            assert not reader.poll(0.01)
        return weakref.ref(buffer)

    with closing(cluster.reader()) as reader:
        reader.seek(cluster.ends(cluster.topics(name)[name].partitions))
        gc.disable()
        try:
            assert work(reader)() is None
        finally:
            gc.enable()


def test_a_refusal_that_cannot_be_met_quotes_the_broker(kafka, cluster, name):
    config = {"cleanup.policy": "tidy", "segment.ms": "600000"}
    with pytest.raises(ServiceError, match=r"cannot be made \(.*tidy.*must be one of"):
        cluster.prepare({name: TopicNeed((), 1, config)})
    assert not kafka.partitions(name)


@pytest.mark.parametrize("version", ["2.1", "2.4"])
def test_a_protocol_that_cannot_fence_a_scorer_gets_one_sentence(bootstrap, name, version):
    code, _, said = invoke("run", "-b", bootstrap, "--name", name, f"-Xapi_version={version}")
    assert (code, said.count("\n"), "Apache Kafka 2.5" in said) == (1, 1, True), said


def test_a_broker_without_describe_configs_is_served(kafka, bootstrap, name, monkeypatch, caplog):
    """The real broker, whose list of calls reaches the client without that one."""

    def without(api_versions):
        return BrokerVersionData(api_versions={k: v for k, v in api_versions.items() if k != 32})

    monkeypatch.setattr("kafka.net.connection.BrokerVersionData", without)
    with Running(bootstrap=bootstrap, name=name):
        kafka.send(f"{name}.labelled", labelled_events(200))
        kafka.send(f"{name}.events", events(5))
        assert len(kafka.read(f"{name}.posteriors", 5)) == 5
    assert "cannot say if a topic is compacted" in caplog.text

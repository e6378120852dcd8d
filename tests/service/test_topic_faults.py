"""What can happen to topics under a running service, on a real broker."""

import random
import time

import msgspec
import pytest
from confluent_kafka import TopicPartition

from streamnb import ServiceError, SettingsError
from streamnb.model.engine import Engine
from streamnb.service.input import slices
from streamnb.service.versions import model_topic
from tests.harness.brokers import EAGER_COMPACTION
from tests.harness.events import events, labelled_events
from tests.harness.processes import eventually
from tests.harness.threads import trained


def teach_in_versions(kafka, service, count, start=0):
    for number in range(start, start + count):
        kafka.send(service.settings.topics.labelled, labelled_events(10, seed=number))
        snapshot = service.until_learned(10 * number + 10)
    return snapshot


def test_a_snapshot_larger_than_a_batch_is_published_and_restored(kafka, name, serve):
    options = {"density": "kde", "reservoir": 1000, "calibrate": False}
    encoded = labelled_events(12_000, features=20, classes=list("abcdefghij"))
    learner = serve(role="learner", model_options=options)
    kafka.send(f"{name}.labelled", encoded)
    snapshot = learner.until_learned(12_000)
    assert snapshot.manifest.size > 1_000_000
    assert snapshot.model == trained(encoded, **options).to_bytes()
    learner.stop()
    serve(role="scorer", exact=True)
    kafka.send(f"{name}.events", events(1, features=20))
    assert kafka.read_json(f"{name}.posteriors", 1)[0]["model"] == snapshot.manifest.version


def test_an_aborted_snapshot_at_the_tail_is_passed_over(kafka, name, serve):
    learner = serve(role="learner")
    committed = teach_in_versions(kafka, learner, 2)
    learner.stop()
    producer = kafka.producer(**{"transactional.id": name})
    producer.init_transactions()
    producer.begin_transaction()
    kafka.send(f"{name}.model", [b"half a snapshot"] * 40, producer, key=b"99/manifest")
    producer.abort_transaction()
    learner = serve(role="learner")
    assert learner.snapshot() == committed
    assert teach_in_versions(kafka, learner, 1, start=2).manifest.events == 30


def test_the_model_topic_stays_bounded_and_restores_while_compacted(
    kafka, name, serve, monkeypatch
):
    monkeypatch.setattr("streamnb.service.versions.snapshots.NEWEST", 1)
    monkeypatch.setattr("streamnb.service.versions.snapshots.PERIODS_AND_SPANS", ())
    kafka.create(f"{name}.model", **EAGER_COMPACTION)
    learner = serve(role="learner", publish_interval=0)
    taught = 3
    teach_in_versions(kafka, learner, taught)

    def compact_away(version):
        nonlocal taught
        while b"%d/0" % version in [m.key() for m in kafka.read(f"{name}.model") if m.value()]:
            teach_in_versions(kafka, learner, 1, start=taught)
            taught += 1
            assert taught < 300, "the broker does not compact"

    # A reader has found the tail, and what is there is compacted away before it can read it.
    cluster, real_scan, doomed = learner.connect(), slices.scan, learner.snapshot()
    topic = model_topic.ModelTopic(cluster, f"{name}.model")

    def slow_scan(*arguments):
        monkeypatch.setattr(slices, "scan", real_scan)
        compact_away(doomed.manifest.version)
        return real_scan(*arguments)

    monkeypatch.setattr(slices, "scan", slow_scan)
    restored = topic.newest()
    topic.close()
    cluster.close()
    assert restored.manifest.version > doomed.manifest.version
    assert Engine.from_bytes(restored.model).events == 10 * taught
    live = {message.key(): message.value() for message in kafka.read(f"{name}.model")}
    assert sum(value is not None for value in live.values()) == 4  # Two versions of two records.


@pytest.mark.parametrize(
    ("partitions", "policy"), [(2, "compact"), (1, "delete"), (1, "compact,delete")]
)
def test_a_model_topic_that_could_lose_the_model_is_refused(kafka, name, serve, partitions, policy):
    kafka.create(f"{name}.model", partitions, cleanup_policy=policy)
    with pytest.raises(SettingsError, match=r"must have 1 partition and cleanup\.policy=compact"):
        serve(role="learner")


@pytest.mark.parametrize(("role", "topic"), [("learner", "labelled"), ("scorer", "events")])
def test_offsets_lost_to_retention_stop_the_service_unless_skipped(kafka, name, serve, role, topic):
    service = serve(partitions=1)
    for each in ("labelled", "events"):
        kafka.send(f"{name}.{each}", labelled_events(200))
    service.until_counted(400)
    service.stop()
    kafka.send(f"{name}.{topic}", labelled_events(100))
    kafka.truncate(f"{name}.{topic}", 0, 250)

    error = serve(role=role).failure()
    assert isinstance(error, ServiceError)
    assert f"offsets 200 to 249 of {name}.{topic}:0 were deleted before being read" in str(error)
    service = serve(role=role, on_lost_offsets="skip")
    service.until_counted(50)
    assert service.metric("records_total") == 50


def test_a_skip_lasts_even_if_no_record_follows(kafka, name, serve):
    learner = serve(role="learner")
    teach_in_versions(kafka, learner, 1)
    learner.stop()
    kafka.send(f"{name}.labelled", labelled_events(5))
    kafka.truncate(f"{name}.labelled", 0, 15)
    for choice in ("skip", "stop"):
        learner = serve(role="learner", on_lost_offsets=choice)
        learner.until(lambda it=learner: it.metric("active"), "the learner")
        learner.until(lambda it=learner: "skipped" in it.snapshot().manifest.note, "the skip")
        learner.stop()


def test_a_model_begun_afresh_ignores_the_last_ones_commands(kafka, name, serve, command):
    learner = serve(role="learner")
    teach_in_versions(kafka, learner, 1)
    command("learning", "pause")
    learner.stop()
    kafka.delete(f"{name}.model")
    assert (
        not serve(role="learner", on_lost_state="restart")
        .until_learned(10)
        .manifest.progress.paused
    )


def test_added_partitions_are_read_from_their_start(kafka, name, serve):
    service = serve(partitions=1, start_from="latest", kafka={"metadata_max_age_ms": 500})
    kafka.send(f"{name}.labelled", labelled_events(200))
    kafka.send(f"{name}.events", events(1))
    service.until_counted(1, role="scorer")
    for topic in ("labelled", "events"):
        kafka.grow(f"{name}.{topic}", 3)
        eventually(lambda topic=topic: kafka.partitions(f"{name}.{topic}") == 3)
        kafka.send(f"{name}.{topic}", labelled_events(30), kafka.producer(), partition=2)
    assert service.until_learned(230).manifest.events == 230
    assert len(kafka.read(f"{name}.posteriors", 31)) == 31


def test_inputs_that_are_made_again_are_read_from_their_start(kafka, name, serve):
    service = serve(partitions=1)
    for topic in ("labelled", "events"):
        kafka.send(f"{name}.{topic}", labelled_events(200))
    service.until_counted(400)
    for topic in ("labelled", "events"):
        kafka.delete(f"{name}.{topic}")
        kafka.create(f"{name}.{topic}")
        # Longer than the old one, so that the old offset is valid and would skip 200 silently.
        kafka.send(f"{name}.{topic}", labelled_events(300, prefix="new"), kafka.producer())
    assert service.until_learned(500).manifest.events == 500
    ids = [each["id"] for each in kafka.read_json(f"{name}.posteriors", 500)]
    assert ids == [f"l{n}" for n in range(200)] + [f"new{n}" for n in range(300)]


def test_a_model_topic_that_is_made_again_gets_the_model_back(kafka, name, serve):
    service = serve()
    kafka.send(f"{name}.labelled", labelled_events(200))
    before = service.until_served(200).manifest.version
    kafka.delete(f"{name}.model")
    kafka.create(f"{name}.model", cleanup_policy="compact")
    kafka.send(f"{name}.labelled", labelled_events(50))
    service.until_counted(250, role="learner")
    service.until(lambda: service.metric("model_version", role="scorer") > before, "a new version")
    service.stop()
    assert serve(role="learner").snapshot().manifest.events == 250


def test_compacted_input_with_gaps_and_empty_markers_is_read(kafka, name, serve):
    topic, encoded = f"{name}.labelled", labelled_events(400)
    kafka.create(topic, **EAGER_COMPACTION)
    producer = kafka.producer(**{"transactional.id": name})
    producer.init_transactions()
    keys = random.Random(0)

    def write(batch):
        producer.begin_transaction()
        for event in batch:
            producer.produce(topic, msgspec.json.encode(event), key=b"%d" % keys.randrange(30))
        producer.commit_transaction()

    def has_emptied_markers():
        write(encoded[:1])
        return kafka.read(topic)[0].offset() > 200 and len(kafka.read(topic)) < 40

    for start in range(0, 400, 20):
        write(encoded[start : start + 20])
    eventually(has_emptied_markers, "compaction")
    learner = serve(role="learner")
    snapshot = learner.until_learned(30)
    with_end = kafka.consumer()
    assert snapshot.manifest.events < 40
    end = with_end.get_watermark_offsets(TopicPartition(topic, 0))[1]
    with_end.close()
    learner.until(
        lambda: learner.snapshot().manifest.progress.labelled.offsets == (end,), "the end"
    )


def test_a_write_that_can_never_succeed_ends_the_service_with_its_cause(kafka, name, serve):
    kafka.create(f"{name}.posteriors", cleanup_policy="compact")  # It refuses records with no key.
    service = serve(partitions=1)
    kafka.send(f"{name}.labelled", labelled_events(200))
    kafka.send(f"{name}.events", events(5))
    error = service.failure()
    assert "the scorer failed 10 times in a row" in str(error)
    assert "InvalidRecord" in str(error)
    assert service.metric("records_total", role="scorer") == 0


def test_replicas_that_start_together_settle_and_do_everything_once(kafka, name, serve, launch):
    """Each joins its groups while the others are still restoring or loading their kernels."""
    first = serve()
    kafka.send(f"{name}.labelled", labelled_events(2000))
    first.until_learned(2000)
    first.stop()
    kafka.send(f"{name}.labelled", labelled_events(2000, seed=1))
    replicas = [launch("run") for _ in range(2)]
    watcher, sent = serve(), 0
    while not all("scorer: assigned" in each.log or not each.is_running() for each in replicas):
        kafka.send(f"{name}.events", events(100, prefix=f"{sent}/"))
        sent += 100
        watcher.until_counted(1, outcome="scored")
        time.sleep(0.1)
    ids = [each["id"] for each in kafka.read_json(f"{name}.posteriors", sent)]
    assert len(ids) == len(set(ids)) == sent
    assert watcher.until_learned(4000).manifest.events == 4000
    assert [each.stop() for each in replicas] == [0, 0]

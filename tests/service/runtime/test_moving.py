"""Topics that hold the same records under new ids, as after mirroring."""

import pytest

from streamnb import ServiceError
from streamnb.service.runtime.topics import Position
from streamnb.transport.ports import NO_ID, Topic
from streamnb.transport.records import Partition
from tests.harness.chargebacks import (
    COUNT,
    START,
    challenger,
    done,
    manifest,
    pay,
    service,
    set_job,
    teach,
)
from tests.harness.driver import Driver
from tests.harness.events import labelled_events
from tests.harness.threads import trained


@pytest.fixture
def move(kafka, name):
    """Makes a topic again with its records. Without transactions, they keep their offsets."""

    def move(purpose, *, keep_times=True, while_empty=lambda: None, **config):
        topic = f"{name}.{purpose}"
        messages, partitions = kafka.read(topic), kafka.partitions(topic)
        kafka.delete(topic)
        kafka.create(topic, partitions, **config)
        while_empty()
        producer = kafka.producer()
        for each in messages:
            stamp = each.timestamp()[1] if keep_times else 0
            place = {"partition": each.partition(), "timestamp": stamp, "headers": each.headers()}
            producer.produce(topic, each.value(), each.key(), **place)
        assert producer.flush(60) == 0

    return move


def assert_names_both_flags(failure):
    assert isinstance(failure, ServiceError)
    assert "--on-new-topic-id moved" in str(failure)
    assert "--on-new-topic-id recreated" in str(failure)


@pytest.mark.parametrize("what", ["one topic", "every topic, with new timestamps"])
def test_the_learner_learns_nothing_twice_from_a_copy(kafka, name, serve, move, what):
    lessons = labelled_events(300)
    with serve(role="learner") as learner:
        kafka.send(f"{name}.labelled", lessons[:200])
        learner.until_learned(200)
    if what == "one topic":
        move("labelled")
    else:
        move("model", keep_times=False, cleanup_policy="compact")
        move("control", keep_times=False)
        move("labelled", keep_times=False)
    assert_names_both_flags(serve(role="learner").failure())

    with serve(role="learner", on_new_topic_id="moved") as learner:
        learner.until(
            lambda: "moved" in learner.snapshot().manifest.note, "the new id to be stored"
        )
    kafka.send(f"{name}.labelled", lessons[200:])
    assert serve(role="learner").until_learned(300).model == trained(lessons).to_bytes()


def test_a_copy_that_comes_after_the_learner_has_seen_the_topic_empty_stops_it_too(
    kafka, name, serve, move, command, caplog
):
    lessons, learner = labelled_events(300), serve(role="learner")
    kafka.send(f"{name}.labelled", lessons[:200])
    learner.until_learned(200)

    def publish_a_version():
        learner.until(lambda: "is a new topic" in caplog.text, "the new topic to be seen")
        command("learning", "resume")

    move("labelled", while_empty=publish_a_version)
    assert_names_both_flags(learner.failure())
    kafka.send(f"{name}.labelled", lessons[200:], kafka.producer())
    moved = serve(role="learner", on_new_topic_id="moved")
    assert moved.until_learned(300).model == trained(lessons).to_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("had_ids", [True, False])
def test_the_manuals_way_to_a_copy_with_other_offsets(had_ids, tmp_path):
    lessons, labelled = labelled_events(150), Partition("streamnb.labelled", 0)
    with Driver(role="learner") as old:
        topics, logs = old.cluster.described, old.cluster.logs

        def give_ids(prefix):
            for name, (topic, config) in topics.items():
                topics[name] = topic._replace(id=prefix + name), config

        give_ids("old " if had_ids else NO_ID)
        logs[labelled].end = 500
        old.send("labelled", lessons[:100], at=1000)
        old.settle(["learner"])
        old.command("learning", "pause")
        old.command("model", "export", "-o", tmp_path / "moving.snb")
    give_ids("new ")
    logs[labelled] = type(logs[labelled])()
    flags = {"on_new_topic_id": "recreated", "on_lost_offsets": "skip"}
    with Driver(role="learner", cluster=old.cluster, **flags) as new:
        new.send("labelled", lessons[:100], at=1000)
        new.send("labelled", lessons[100:], at=120_000)
        pause = "1970-01-01T00:01Z"
        new.command("model", "import", tmp_path / "moving.snb", "--resume-from", pause)
        new.command("learning", "resume")
        new.settle(["learner"])
        new.command("model", "export", "-o", tmp_path / "moved.snb")
    assert (tmp_path / "moved.snb").read_bytes() == trained(lessons).to_bytes()


def test_a_rollback_to_before_a_move_learns_nothing_twice(kafka, name, serve, move, command):
    lessons = labelled_events(300)
    with serve(role="learner") as learner:
        kafka.send(f"{name}.labelled", lessons[:200])
        learner.until_learned(200)
        command("learning", "pause")
        version = learner.snapshot().manifest.version
    kafka.send(f"{name}.labelled", lessons[200:])
    kafka.truncate(f"{name}.labelled", 0, 50)
    move("labelled")
    learner = serve(role="learner", on_new_topic_id="recreated")
    command("model", "rollback", version, "--resume-from", "1d")
    command("learning", "resume")
    assert learner.until_learned(300).model == trained(lessons).to_bytes()


def test_a_topic_of_younger_records_is_read_from_its_start_unasked(kafka, name, serve):
    with serve(role="learner") as learner:
        kafka.send(f"{name}.labelled", labelled_events(200))
        learner.until_learned(200)
    kafka.delete(f"{name}.labelled")
    kafka.create(f"{name}.labelled")
    kafka.send(f"{name}.labelled", labelled_events(300, seed=1), kafka.producer())
    assert serve(role="learner").until_learned(500).manifest.events == 500


@pytest.mark.parametrize(
    ("stored", "now", "is_kept"),
    [
        (NO_ID + "a", NO_ID + "a", True),
        (NO_ID + "a", NO_ID + "b", False),
        (NO_ID + "a", "1", True),
        ("None", NO_ID + "a", True),
        ("1", NO_ID + "a", False),
        ("1", "2", False),
    ],
)
def test_offsets_outlast_an_upgrade_that_brings_ids_but_no_other_change(stored, now, is_kept):
    assert bool(Position(stored, (5,)).within(Topic(now, (Partition("a", 0),)))) == is_kept


def test_the_joiner_joins_nothing_twice_from_a_copy(kafka, name, serve, move):
    lessons = labelled_events(20)
    with serve("join") as joiner:
        kafka.send(f"{name}.events", lessons)
        kafka.send(f"{name}.labels", lessons[:10])
        kafka.read(f"{name}.labelled", 10)
        joiner.until(lambda: joiner.metric("join_pending") == 10, "the events")
    move("events")
    move("labels")
    assert_names_both_flags(serve("join").failure())
    serve("join", on_new_topic_id="moved")
    kafka.send(f"{name}.labels", lessons[10:], kafka.producer())
    joined = kafka.read_json(f"{name}.labelled", 20)
    assert [each["id"] for each in joined] == [each["id"] for each in lessons]


def test_the_enricher_counts_nothing_twice_from_a_copy(kafka, name, serve, move):
    history = {"features": {"seen": {"statistic": "count", "by": "card"}}}
    settings = {"role": "enricher", "partitions": 1, "history": history}
    batch = [{"features": {"card": "a"}}] * 5
    with serve(**settings) as enricher:
        kafka.send(f"{name}.events", batch)
        enricher.until_counted(5)
    move("events")
    assert_names_both_flags(serve(**settings).failure())
    serve(on_new_topic_id="moved", **settings)
    kafka.send(f"{name}.events", batch, kafka.producer())
    copies = kafka.read_json(f"{name}.enriched", 10)
    assert [each["features"]["seen"] for each in copies] == list(range(10))


RATES = {"features": {"rate": {"statistic": "rate", "of": "fraud", "by": "card"}, "n": COUNT}}


def give_new_ids(cluster, *purposes):
    for name, (topic, config) in cluster.described.items():
        if not purposes or name.split(".")[1] in purposes:
            cluster.described[name] = topic._replace(id=f"copy of {topic.id}"), config


@pytest.mark.slow
@pytest.mark.parametrize("purposes", [(), ("labelled",)], ids=["all", "labelled"])
@pytest.mark.parametrize("rolls_back", ["before", "after"])
def test_moves_change_no_rollback_no_rate_and_no_pending_label(rolls_back, purposes):
    def outcome(moves):
        with service(history=RATES) as old:
            good = teach(old, 0, 200)
            teach(old, 200, 50)
            if rolls_back == "before":
                done(old, "model", "rollback", good)
            owed = pay(old, 250, 100)
            old.settle()
        for _ in range(moves):
            give_new_ids(old.cluster, *purposes)
            with service(cluster=old.cluster, on_new_topic_id="moved") as moving:
                moving.settle()
        with service(cluster=old.cluster) as new:
            said = done(new, "model", "rollback", good) if rolls_back == "after" else ""
            new.send("labels", owed, at=START + 400)
            new.settle()
            teach(new, 500, 20)
            rates = [it["features"]["rate"] for it in new.read_json("enriched")[-20:]]
            return manifest(new).class_counts, said, [round(it, 6) for it in rates]

    assert outcome(moves=2) == outcome(moves=0)


@pytest.mark.slow
def test_the_manuals_way_to_move_a_history_without_its_offsets():
    with service(history=RATES) as old:
        teach(old, 0, 210)
    give_new_ids(cluster := old.cluster)
    cluster.offsets.clear()
    for each in cluster.logs:
        if each.topic.split(".")[1] not in ("model", "join", "history"):
            cluster.logs[each] = type(cluster.logs[each])()
    with service(cluster=cluster, on_new_topic_id="recreated", on_lost_offsets="skip") as new:
        teach(new, 210, 70)
        assert manifest(new).class_counts == {"fine": 252, "fraud": 28}
        assert [it["features"]["n"] for it in new.read_json("enriched")[::7]] == [*range(30, 40)]
        assert len(new.read("posteriors")) == 70


@pytest.mark.slow
def test_a_challenger_and_rates_that_begin_after_a_move_pass_over_an_earlier_rollback(in_folder):
    def outcome(moves):
        with service() as old:
            good = teach(old, 0, 200)
            teach(old, 200, 50)
            done(old, "model", "rollback", good)
        if moves:
            give_new_ids(old.cluster)
        with service(cluster=old.cluster, on_new_topic_id="moved") as live:
            set_job(live, '[history.features.rate]\nstatistic = "rate"\nof = "fraud"\nby = "card"')
            teach(live, 250, 20)
            with challenger(live, role="learner") as new:
                new.settle(["learner"])
                rates = [it["features"]["rate"] for it in live.read_json("enriched")[-20:]]
                return manifest(new).class_counts, [round(it, 6) for it in rates]

    assert outcome(moves=True) == outcome(moves=False)

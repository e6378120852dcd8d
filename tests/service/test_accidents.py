"""What goes wrong on a cluster that people look after."""

import json
import os
import time
from contextlib import closing

import pytest

from streamnb import ServiceError, SettingsError
from streamnb.service.assembly import loops_for
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.scorer.role import recovered_offsets
from streamnb.settings import Settings
from streamnb.transport.cluster import KafkaCluster
from streamnb.transport.memory import MemoryCluster
from streamnb.transport.ports import TopicNeed, Unavailable
from tests.harness.driver import Driver, FastClock
from tests.harness.events import events, labelled_events
from tests.harness.processes import eventually
from tests.harness.threads import trained

HASTY = {"metadata_max_age_ms": 500}


def is_healthy(service):
    return service.metrics.answer("/healthz")[0] == 200


def test_the_model_outlives_its_topic_and_one_that_comes_back_without_compaction(
    kafka, name, serve, command, caplog
):
    topic, good = f"{name}.model", labelled_events(200)
    service = serve(kafka=HASTY)
    kafka.send(f"{name}.labelled", good)
    version = service.until_served(200).manifest.version
    kafka.send(f"{name}.labelled", labelled_events(50, classes=["wrong"]))
    service.until_learned(250)
    command("model", "rollback", version)
    version = service.until_served(200).manifest.version

    kafka.delete(topic)
    kafka.send(f"{name}.labelled", later := labelled_events(10, seed=5))
    service.until(lambda: f"learner: topic '{topic}' is not there" in caplog.text, "a warning")
    # A restart for failing its probe would lose the model.
    for role in ("learner", "follower"):
        since = time.monotonic()
        service.until(
            lambda role=role, since=since: (
                service.metric("step_age_seconds", role=role) < time.monotonic() - since - 0.1
            ),
            role,
        )
    kafka.create(topic)
    service.until(lambda: "cleanup.policy=compact" in caplog.text, "a warning")
    kafka.send(f"{name}.events", events(10))
    assert {each["model"] for each in kafka.read_json(f"{name}.posteriors", 10)} == {version}
    assert not kafka.read(topic)

    kafka.configure(topic, cleanup_policy="compact")
    snapshot = service.until_served(210)
    assert snapshot.manifest.version > version
    assert snapshot.model == trained(good + later).to_bytes()


def test_without_the_dead_letter_topic_work_goes_on_until_a_letter_is_due(
    kafka, name, serve, command, caplog
):
    service = serve(partitions=1)
    kafka.send(f"{name}.labelled", labelled_events(200))
    service.until_served(200)
    kafka.delete(f"{name}.dead")
    kafka.send(f"{name}.labelled", labelled_events(10))
    kafka.send(f"{name}.events", events(10))
    service.until_counted(220)
    assert "topic is missing" in command("status")
    assert json.loads(command("status", "--json"))["dead_letters"] is None

    kafka.send(f"{name}.labelled", [b"bad label", *labelled_events(1)])
    kafka.send(f"{name}.events", [b"bad event", *events(1)])
    for role in ("learner", "scorer"):
        said = f"{role}: topic '{name}.dead' is not there"
        service.until(lambda said=said: said in caplog.text, "a warning")
    assert service.metric("records_total") == 220
    kafka.create(f"{name}.dead")
    service.until_counted(224)
    assert sorted(each.value() for each in kafka.read(f"{name}.dead")) == [
        b"bad event",
        b"bad label",
    ]
    assert len(kafka.read(f"{name}.posteriors")) == service.snapshot().manifest.events - 200 == 11


def test_a_standby_with_other_options_is_refused_as_soon_as_a_model_exists(kafka, name, serve):
    leader = serve(role="learner")
    leader.until(lambda: leader.metric("active"), "the leader")
    standby = serve(role="learner", model_options={"density": "kde"})
    standby.until(lambda: standby.metric("ready"), "the standby")
    kafka.send(f"{name}.labelled", labelled_events(10))
    failure = standby.failure()
    assert isinstance(failure, SettingsError)
    assert "density" in str(failure)
    kafka.send(f"{name}.labelled", labelled_events(10))
    assert leader.until_learned(20).manifest.events == 20


@pytest.mark.parametrize(("role", "topic"), [("learner", "model"), ("scorer", "events")])
def test_a_member_that_is_stuck_in_a_rebalance_is_not_healthy(
    kafka, bootstrap, name, serve, role, topic
):
    with serve() as first:
        kafka.send(f"{name}.labelled", labelled_events(200))
        first.until_learned(200)
    with (
        closing(KafkaCluster(bootstrap, {})) as cluster,
        closing(cluster.member(f"{name}.{role}", f"{name}.{topic}")) as hung,
    ):
        eventually(hung.assignment)  # From now on it sends heartbeats, but never rejoins.
        service = serve(role=role, clock=FastClock())
        service.until(lambda: service.metric("step_age_seconds", role=role) > 3, "a stall")
        service.metrics.clock.ahead = 60
        assert role in service.metrics.answer("/healthz")[2].decode()
    service.until(lambda: is_healthy(service), "the rebalance to end")


def test_a_start_waits_for_a_cluster_that_has_answered_and_then_fails_over(monkeypatch):
    cluster, failures = MemoryCluster(), iter([Unavailable("ECONNREFUSED")] * 3)
    prepare = cluster.prepare

    def failing_over(needs):
        if failure := next(failures, None):
            raise failure
        prepare(needs)

    monkeypatch.setattr(cluster, "prepare", failing_over)
    loops = loops_for(Settings(), lambda: cluster, Metrics())
    assert {"learner", "scorer"} <= {loop.name for loop in loops}


@pytest.fixture
def expired(kafka, name, serve):
    """Scores events in two partitions, and then the group loses its offsets, as by expiry."""

    def expire(ids=True, unscored=()):
        with serve(partitions=2) as service:
            kafka.send(f"{name}.labelled", labelled_events(200))
            for partition in (0, 1):
                batch = events(20, prefix=f"old{partition}-")
                batch = batch if ids else [{"features": each["features"]} for each in batch]
                kafka.send(f"{name}.events", batch, partition=partition)
            service.until_counted(40, role="scorer")
        a_while_ago = int(time.time() * 1000) - 60_000
        kafka.send(f"{name}.events", unscored, partition=0, timestamp=a_while_ago)
        kafka.admin.delete_consumer_groups([f"{name}.scorer"])[f"{name}.scorer"].result()
        kafka.send(f"{name}.events", events(5, prefix="new"), partition=0)

    return expire


@pytest.mark.parametrize("ids", [True, False])
def test_when_the_groups_offsets_have_expired_scoring_goes_on_where_it_was(
    kafka, name, serve, expired, ids
):
    expired(ids)
    with serve(role="scorer") as scorer:
        scorer.until_counted(5)
    found = [each["id"] for each in kafka.read_json(f"{name}.posteriors")]
    assert len(found) == len(set(found)) == 45


@pytest.mark.parametrize("doubt", ["a backlog", "no posteriors"])
def test_when_it_cannot_tell_where_that_was_it_stops_unless_told_to_skip(
    kafka, name, serve, expired, doubt, caplog
):
    expired(unscored=events(3) if doubt == "a backlog" else ())
    if doubt == "no posteriors":
        kafka.truncate(f"{name}.posteriors", 0, -1)
    failure = serve(role="scorer").failure()
    assert isinstance(failure, ServiceError)
    assert "--on-lost-offsets skip" in str(failure)
    scorer = serve(role="scorer", on_lost_offsets="skip")
    scorer.until(lambda: "going on without them" in caplog.text, "the skip")
    kafka.send(f"{name}.events", events(1, prefix="last"), partition=0)
    eventually(lambda: "last0" in [p["id"] for p in kafka.read_json(f"{name}.posteriors")])
    found = [each["id"] for each in kafka.read_json(f"{name}.posteriors")]
    assert len(found) == len(set(found)) == (46 if doubt == "a backlog" else 21)


def test_no_scorer_goes_on_while_a_partition_that_shares_its_posteriors_is_in_doubt(
    kafka, bootstrap, name, expired
):
    """Its commit would give the group offsets, and the other partition would pass for unscored."""
    kafka.create(f"{name}.posteriors", 1)
    expired()
    settings = Settings(name=name)
    with closing(KafkaCluster(bootstrap, {})) as cluster:
        context = Context(cluster, settings)
        topics = cluster.topics(f"{name}.events", f"{name}.posteriors")
        source, target = topics[f"{name}.events"], topics[f"{name}.posteriors"]
        for partition in source.partitions:
            with pytest.raises(ServiceError, match="may have been scored"):
                recovered_offsets(context, [partition], source, target)


@pytest.mark.parametrize("on_lost_offsets", ["stop", "skip"])
def test_another_scorers_first_commit_is_not_taken_for_lost_offsets(monkeypatch, on_lost_offsets):
    """After the events' topic is made again, one scorer may commit while another still looks."""
    cluster = MemoryCluster()
    cluster.prepare({"streamnb.posteriors": TopicNeed((), 1)})
    with Driver(cluster=cluster, on_lost_offsets=on_lost_offsets) as driver:
        driver.send("labelled", labelled_events(200))
        for partition in (0, 1):
            driver.send("events", events(5, prefix=f"{partition}/"), partition)
            driver.settle()
    answers = iter([{}, cluster.group_offsets("streamnb.scorer")])
    monkeypatch.setattr(cluster, "group_offsets", lambda _: next(answers))
    source, target = cluster.topics("streamnb.events", "streamnb.posteriors").values()
    with pytest.raises(Unavailable, match="another scorer"):
        recovered_offsets(Context(cluster, driver.settings), source.partitions[:1], source, target)


def test_a_killed_joiner_leaves_nothing_on_the_disk(kafka, name, launch, tmp_path):
    joiner = launch("join", env=os.environ | {"TMPDIR": str(tmp_path)})
    joiner.wait_for("joiner: active")
    batch = labelled_events(10)
    kafka.send(f"{name}.events", batch)
    kafka.send(f"{name}.labels", batch[:5])
    kafka.read(f"{name}.labelled", 5)
    joiner.kill()
    assert not list(tmp_path.iterdir())

from functools import partial

import pytest

from tests.chaos import faults, operations
from tests.chaos.trial import Trial
from tests.chaos.tripwire import WITHOUT_SEND_CHECK
from tests.harness.events import events, labelled_events
from tests.harness.processes import eventually

# One at a time: each has a fleet of processes, and together they would starve each other.
pytestmark = [pytest.mark.xdist_group("chaos"), pytest.mark.timeout(600)]

# A scorer that stalls for longer than this finds that its queued batches have expired.
HASTY = ("-X", "delivery_timeout_ms=1000", "-X", "request_timeout_ms=900")


def stall_scorer(trial):
    """Usually with batches in its queue.

    A burst fills the queue. A high rate would too, but a busy machine would never catch up with it.
    """
    with trial.load.lock:
        trial.load.burst(2000)
    trial.inject(partial(faults.zombie, role="scorer", point="queued", seconds=1.2))


def test_nothing_is_lost_or_doubled_under_faults(kafka, name):
    with Trial(kafka, name, seed=1, rate=500) as trial:
        for fault in [*faults.OF_PROCESSES.values(), faults.add_partition]:
            trial.inject(fault)
        assert not trial.verdict(), trial.fleet.logs()


@pytest.mark.long
def test_with_history_every_event_is_counted_once_under_faults(kafka, name):
    with Trial(kafka, name, seed=1, rate=500, replicas=1, history=True) as trial:
        for title in ("kill_in_transaction enricher", "kill_in_transaction joiner"):
            trial.inject(faults.OF_HISTORY[title])
        for title in ("add_partition", "remake events"):
            trial.inject(faults.OF_TOPICS[title])
        assert not trial.verdict(), trial.fleet.logs()


@pytest.mark.long
def test_with_partitions_every_event_is_counted_once_and_lost_state_stops(kafka, name):
    with Trial(kafka, name, seed=1, rate=300, replicas=1, history=True, tasks=3) as trial:
        trial.inject(faults.OF_HISTORY["join enricher"])
        trial.inject(faults.OF_TOPICS["hold a transaction"])
        for fault in operations.OF_LOST_STATE.values():
            trial.inject(fault)
        assert not trial.verdict(), trial.fleet.logs()


@pytest.mark.long
def test_nothing_is_lost_or_doubled_by_what_operators_do(kafka, name):
    with Trial(kafka, name, seed=1, rate=500, challenger=True) as trial:
        for fault in operations.OF_OPERATORS.values():
            trial.inject(fault)
        assert trial.replayed
        assert not trial.verdict(), trial.fleet.logs()


def test_at_least_once_doubles_posteriors_and_loses_none(kafka, name):
    flags = ("--guarantee", "at-least-once")
    with Trial(kafka, name, seed=2, rate=500, replicas=1, flags=flags) as trial:
        with trial.load.lock:
            trial.load.burst(200)
            trial.drain()  # So that the next commit is an ordinary one.
        trial.inject(partial(faults.kill_in_transaction, role="scorer", point="written"))
        assert set(trial.verdict()) - {"dead letters doubled"} == {"posteriors doubled"}


def test_batches_that_expire_in_the_queue_are_written_again(kafka, name):
    with Trial(kafka, name, seed=3, rate=200, replicas=1, flags=HASTY) as trial:
        eventually(lambda: stall_scorer(trial) or "Expiring" in trial.fleet.logs(), "an expiry")
        assert not trial.verdict(), trial.fleet.logs()


def test_without_the_send_check_expired_batches_are_lost(kafka, name):
    conditions = {"flags": HASTY, "environment": {WITHOUT_SEND_CHECK: "1"}}
    with Trial(kafka, name, seed=3, rate=200, replicas=1, **conditions) as trial:
        lost = eventually(lambda: stall_scorer(trial) or trial.verdict()["posteriors lost"], "loss")
        assert 0 < lost < len(trial.load.ids)


@pytest.mark.long
def test_on_default_settings_standbys_take_over_from_a_kill(kafka, name, launch):
    leader = launch("run")
    leader.wait_for("learner: active")
    kafka.send(f"{name}.labelled", labelled_events(200))
    leader.wait_for("scorer: assigned")
    standby = launch("run")
    standby.wait_for("learner: standing by")
    standby.wait_for("scorer: assigned")

    leader.kill()
    for partition in range(4):
        kafka.send(f"{name}.events", events(10, prefix=f"{partition}/"), partition=partition)
    assert len(kafka.read(f"{name}.posteriors", 40)) == 40
    standby.wait_for("learner: active")


def test_scorers_serve_while_no_learner_runs(kafka, name, serve):
    learner = serve(role="learner")
    kafka.send(f"{name}.labelled", labelled_events(200))
    learner.until_learned(200)
    learner.stop()
    serve(role="scorer")
    kafka.send(f"{name}.events", events(10))
    assert len(kafka.read(f"{name}.posteriors", 10)) == 10

"""Each fault is a function of the running trial. What it kills, the trial replaces."""

import signal
import time
from functools import partial

from tests.chaos.fleet import freeze_in_commit
from tests.chaos.trial import SESSION_SECONDS
from tests.chaos.tripwire import LOSSY, LOSSY_SECONDS, POINTS
from tests.harness.processes import eventually

_MOST_PARTITIONS = 12


def kill(trial, role):
    active = eventually(lambda: trial.fleet.active(role), f"an active {role}")
    trial.fleet.remove(role, trial.random.choice(active))


def kill_in_transaction(trial, role, point=None):
    trial.fleet.remove(role, _freeze(trial, role, point))


def zombie(trial, role, point=None, seconds=SESSION_SECONDS + 1.5):
    """It wakes in the middle of a commit, after its partitions have gone to another."""
    process = _freeze(trial, role, point)
    time.sleep(seconds)
    process.thaw()


def lose_answers(trial, role):
    for process in trial.fleet.started(role):
        process.popen.send_signal(LOSSY)
    time.sleep(LOSSY_SECONDS)


def join(trial, role):
    if len(trial.fleet.members[role]) > trial.replicas:
        leave(trial, role)
    trial.fleet.start(role)


def leave(trial, role):
    process = trial.random.choice(trial.fleet.started(role))
    process.popen.terminate()
    eventually(lambda: process.thaw() or not process.is_running(), f"a {role} to stop")
    assert process.wait() == 0, process.log
    trial.fleet.remove(role, process)


def add_partition(trial):
    topic, partitions = f"{trial.name}.events", min(trial.load.partitions + 1, _MOST_PARTITIONS)
    if partitions > trial.load.partitions:
        with trial.load.lock:
            trial.kafka.grow(topic, partitions)
            eventually(lambda: trial.kafka.partitions(topic) == partitions)
            trial.load.reconnect()
            trial.load.partitions = partitions


def remake_topic(trial, purpose):
    """Once it is read, since nobody can answer for records that were deleted unread."""
    topic = f"{trial.name}.{purpose}"
    with trial.load.lock:
        trial.drain(turns=purpose == "events")
        partitions = trial.kafka.partitions(topic)
        trial.kafka.delete(topic)
        trial.kafka.create(topic, partitions)
        trial.load.reconnect()
        if purpose == "events":
            trial.load.first_kept = len(trial.load.ids)


def hold_transaction(trial, commits):
    """An upstream producer holds partition 0 back, and the others must go on meanwhile."""
    producer = trial.kafka.producer(
        **{"transactional.id": f"{trial.name}-upstream", "transaction.timeout.ms": 300_000}
    )
    producer.init_transactions(60)
    with trial.load.lock:
        trial.load.begin_transaction(producer, 50, commits)
        goal = trial.scored(1) + 100
    eventually(lambda: trial.scored(1) > goal, "the other partitions to go on")
    (producer.commit_transaction if commits else producer.abort_transaction)(60)


def restart_broker(trial):
    _bounce(trial, trial.random.randrange(len(trial.brokers)) + 1, "stop")


def stall_broker(trial):
    """It wakes with requests that have timed out, and takes itself for the leader that it was."""
    process = trial.random.choice(trial.brokers).process
    process.send_signal(signal.SIGSTOP)
    time.sleep(trial.random.uniform(5, 12))
    process.send_signal(signal.SIGCONT)
    eventually(trial.kafka.is_in_sync, "every replica to catch up")


def kill_leader(trial):
    purposes = ["events", "posteriors", "labelled", "model"]
    purpose = trial.random.choice(purposes + ["enriched", "history"] * trial.history)
    _kill_a_leader_of(trial, f"{trial.name}.{purpose}")


def kill_group_coordinator(trial):
    _kill_a_leader_of(trial, "__consumer_offsets")  # The cluster gives it one partition.


def kill_transaction_coordinator(trial):
    _kill_a_leader_of(trial, "__transaction_state")  # This too.


def _kill_a_leader_of(trial, topic):
    def leaders():
        described = trial.kafka.admin.list_topics(topic, timeout=30).topics[topic]
        return [each.leader for each in described.partitions.values() if each.leader > 0]

    _bounce(trial, trial.random.choice(eventually(leaders, f"a leader of {topic}")))


def _bounce(trial, node, how="kill"):
    broker = trial.brokers[node - 1]
    getattr(broker, how)()
    time.sleep(trial.random.uniform(0, 6))
    broker.launch()
    broker.wait_until_ready()
    trial.kafka.reconnect()
    eventually(trial.kafka.is_in_sync, "every replica to catch up")


def _freeze(trial, role, point):
    point = point or trial.random.choice(list(POINTS))
    return freeze_in_commit(lambda: trial.fleet.active(role), point, seconds=120)


def of_roles(*roles):
    return {
        f"{fault.__name__} {role}": partial(fault, role=role)
        for fault in (kill, kill_in_transaction, zombie, lose_answers, join, leave)
        for role in roles
    }


OF_PROCESSES, OF_HISTORY = of_roles("scorer", "learner"), of_roles("enricher", "joiner")
OF_TOPICS = {
    "add_partition": add_partition,
    "hold a transaction": partial(hold_transaction, commits=True),
    "hold a transaction and abort it": partial(hold_transaction, commits=False),
    "remake events": partial(remake_topic, purpose="events"),
    "remake labelled": partial(remake_topic, purpose="labelled"),
}
_KILLS = kill_leader, kill_group_coordinator, kill_transaction_coordinator
OF_BROKERS = {fault.__name__: fault for fault in (restart_broker, stall_broker, *_KILLS)}

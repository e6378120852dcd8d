"""Faults that people cause: they delete the service's own topics, promote and replay."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

from confluent_kafka import KafkaError, KafkaException

from tests.chaos.faults import leave
from tests.chaos.trial import COMPACTED
from tests.harness.events import labelled_events
from tests.harness.processes import eventually


def remake_model(trial):
    """While a learner is at work, since its memory then has the only copy."""
    topic, learners = f"{trial.name}.model", trial.fleet.members["learner"]
    eventually(lambda: trial.fleet.started("learner") == learners, "the learners to start")
    _until_learned(trial, trial.name)
    trial.watch.stop()
    _delete(trial, topic)
    _make_again(trial, topic, **COMPACTED)
    trial.watch.start()
    _until_learned(trial, trial.name)


def lose_state(trial, role, purpose):
    """Every process that gets one of its tasks must stop, until one is told to begin again."""
    topic, fleet = f"{trial.name}.{purpose}", trial.fleet
    eventually(lambda: fleet.started(role) == fleet.members[role], f"each {role} to start")
    with trial.load.lock:
        trial.drain(turns=True)
        partitions = trial.kafka.partitions(topic)
        _delete(trial, topic)
        _make_again(trial, topic, partitions=partitions, **COMPACTED)
        for process in list(fleet.members[role]):
            eventually(lambda it=process: it.thaw() or not it.is_running(), f"a {role} to stop")
            assert f"gone from topic '{topic}'" in process.log, process.log
            fleet.remove(role, process)
        if role == "enricher":
            trial.load.rebuilds.append((trial.load.first_kept, len(trial.load.ids)))
        fleet.start(role, "--on-lost-state", "restart")
        fleet.members[role][0].wait_for(f"{role}: active", partitions)
        trial.drain()
    leave(trial, role)


def remake_dead(trial):
    """The audit keeps what it had. Letters fall due while it is gone."""
    topic = f"{trial.name}.dead"
    with trial.load.lock:
        trial.drain()
        trial.settle("dead")
        trial.deleted_letters += trial.kafka.read_json(topic)
        _delete(trial, topic)
        for purpose in ("events", "events", "labelled"):
            trial.load.send_bad(purpose)
    _make_again(trial, topic)


def promote(trial, is_ahead):
    """Good labels go on coming. Bad ones wait: between the two names' offsets they would be
    dead-lettered again, or only by the challenger."""
    with trial.load.lock:
        trial.load.sends_bad = False
    _until_learned(trial, trial.name, trial.challenger)
    if is_ahead:
        trial.command("learning", "pause", "--wait", 120)
        _until_learned(trial, trial.challenger)
    else:
        eventually(lambda: trial.learned(trial.challenger) < trial.learned(trial.name), "a lead")
    trial.command("model", "promote", trial.challenger, "--wait", 120)
    if is_ahead:
        trial.command("learning", "resume", "--wait", 120)
    trial.load.sends_bad = True


def replay_twice(trial):
    """Labelled events are mended, so each must be learned once. The others go as they are, so
    each must be refused once more."""
    letters = eventually(
        lambda: trial.wake() or json.loads(trial.command("dead", "list", "--json"))
    )
    assert trial.replayed.isdisjoint(each["id"] for each in letters), "a replayed letter waits"
    trial.replayed.update(each["id"] for each in letters)
    good = labelled_events(len(letters), seed=len(trial.replayed))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "letters.json")
        with trial.load.lock:  # So that the order of the labelled topic is known.
            trial.load.flush()
            for letter, event in zip(letters, good, strict=True):
                if letter["topic"] == f"{trial.name}.labelled":
                    letter["value"] = json.dumps(event)
                    trial.load.labelled.append(event)
                else:
                    trial.load.bad.append(json.loads(letter["value"])["id"])
            file.write_text(json.dumps(letters))
            trial.command("dead", "replay", "--mended", file)
        trial.command("dead", "replay", "--mended", file)


def _until_learned(trial, *names):
    """Until each has published a label that is yet to be sent, and so all that came before it."""
    with trial.load.lock:
        sent = len(trial.load.labelled)
    for name in names:
        eventually(lambda name=name: trial.learned(name) > sent, f"{name} to learn {sent} labels")


def _delete(trial, topic):
    """Without waiting to see it gone, since a process that starts may make it again at once."""
    trial.kafka.admin.delete_topics([topic])[topic].result()


def _make_again(trial, topic, **config):
    time.sleep(trial.random.uniform(0.5, 3))
    try:
        trial.kafka.create(topic, **config)
    except KafkaException as error:
        if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
            raise


OF_LOST_STATE = {
    "lose the history": partial(lose_state, role="enricher", purpose="history"),
    "lose the join state": partial(lose_state, role="joiner", purpose="join"),
}
OF_OPERATORS = {
    "remake model": remake_model,
    "remake dead": remake_dead,
    "promote one that is behind": partial(promote, is_ahead=False),
    "promote one that is ahead": partial(promote, is_ahead=True),
    "replay twice": replay_twice,
}

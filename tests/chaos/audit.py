"""What the committed topics say, against the ledger of what was sent."""

import json
import threading
from collections import Counter, defaultdict
from contextlib import closing
from datetime import datetime
from itertools import pairwise

import numpy as np
from confluent_kafka import TopicPartition

from streamnb import History, NaiveBayes
from streamnb.model.engine import Engine
from streamnb.service.admin.status import read_status
from streamnb.service.enrich.checkpoints import HistoryCheckpoint
from streamnb.service.runtime.changelog import Changelog
from streamnb.settings import Settings
from tests.chaos.load import HISTORY, RATED
from tests.harness.commands import invoke


class VersionWatch:
    """Follows the model topic live, since compaction soon removes the evidence."""

    def __init__(self, kafka, topic):
        self.versions = []
        self._source = kafka, topic

    def start(self):
        """From the start of the topic, so call it again once that has been made again."""
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, args=self._source, daemon=True)
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def _follow(self, kafka, topic):
        with closing(kafka.consumer()) as consumer:
            consumer.assign([TopicPartition(topic, 0, 0)])
            while not self._stopping.is_set():
                for message in consumer.consume(100, 0.2):
                    if not message.error() and message.value() and b"manifest" in message.key():
                        self.versions.append(int(message.key().partition(b"/")[0]))


def audit(kafka, name, load, versions, deleted_letters, folder):
    """A count for each kind of violation, with the kinds that did not occur left out."""
    answered, last, disordered = Counter(), {}, 0
    for message in kafka.stream(f"{name}.posteriors"):
        id_ = json.loads(message.value())["id"]
        source, number = id_.split("/")
        disordered += not answered[id_] and int(number) < last.get(source, -1)
        answered[id_] += 1
        last[source] = int(number)
    dead = Counter(letter["id"] for letter in deleted_letters + kafka.read_json(f"{name}.dead"))
    served, expected = _exported(kafka, name, folder), _trained(load.labelled, folder)
    labels = Counter(event["label"] for event in load.labelled)
    return +Counter(
        {
            "posteriors lost": (Counter(load.ids) - answered).total(),
            "posteriors doubled": (answered - Counter(load.ids)).total(),
            "posteriors out of order": disordered,
            "dead letters lost": (Counter(load.bad) - dead).total(),
            "dead letters doubled": (dead - Counter(load.bad)).total(),
            "class counts that differ": NaiveBayes.load(served).class_counts != labels,
            "model unlike train's": served.read_bytes() != _under_job_of(served, expected),
            "versions that did not rise": sum(b <= a for a, b in pairwise(versions)),
            "no versions seen": not versions,
        }
    )


def repeated_posteriors(kafka, name):
    """By id, where and when each was written. Brokers and logs are gone once the run ends."""
    found = defaultdict(list)
    for it in kafka.stream(f"{name}.posteriors"):
        posterior, time = json.loads(it.value()), datetime.fromtimestamp(it.timestamp()[1] / 1000)
        place = f"{it.partition()}:{it.offset()} at {time:%T.%f} by version {posterior['model']}"
        found[posterior["id"]].append(place)
    return {id_: places for id_, places in found.items() if places[1:] or "/-" in id_}


def audit_history(kafka, name, load):
    """A deviation leans on other cards, whose order is free, so it is left out of the library's."""
    if not load.payments:
        return Counter()
    names, labelled = ("recent", "gap", "here"), set(load.late_labels)
    expected, due = np.empty((len(load.ids), len(names))), Counter(load.ids)
    lives = [(0, 0), *load.rebuilds, (None, len(load.ids))]
    for (first, start), (_, end) in pairwise(lives):
        payments = {field: values[first:end] for field, values in load.payments.items()}
        extended = History(**HISTORY).extend_many(payments)
        expected[start:end] = np.column_stack([extended[it] for it in names])[start - first :]
        due.update(load.ids[first:start])  # A rebuild copies them again, which readers pass over.
    found, copied, seen = np.full(expected.shape, np.inf), Counter(), {}
    for message in kafka.stream(f"{name}.enriched"):
        copy = json.loads(message.value())
        if not copy["id"].startswith("bad"):
            copied[copy["id"]] += 1
        if copied[copy["id"]] == 1:
            found[int(copy["id"].split("/")[1])] = [copy["features"][each] for each in names]
            if copy["id"] in labelled:
                seen[copy["id"]] = copy["features"]
    joined = [it for it in kafka.read_json(f"{name}.joined") if not it["id"].startswith("bad")]
    ids = Counter(event["id"] for event in joined)  # Each label counts 1, and each withdrawal -1.
    ids.subtract(event["id"] for event in joined if "replaces" in event)
    last = {event["id"]: event["label"] for event in joined}
    late = [event for event in joined if event["id"] in labelled]
    is_equal = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return +Counter(
        {
            "copies lost": (due - copied).total(),
            "copies doubled": (copied - due).total(),
            "counts or gaps unlike the library's": int((~is_equal.all(axis=1)).sum()),
            "joins lost": (Counter(load.ids) - ids).total(),
            "joins doubled": (ids - Counter(load.ids)).total(),
            "late labels lost": sum(last.get(id_) != it for id_, it in load.late_labels.items()),
            "joined unlike scored": sum(it["features"] != seen.get(it["id"]) for it in late),
        }
    )


def net_labels(kafka, name):
    """The classes of the joiner's events, with each counted once."""
    joined = [it for it in kafka.read_json(f"{name}.joined") if not it["id"].startswith("bad")]
    return Counter({event["id"]: event["label"] for event in joined}.values())


def audit_labels(cluster, name, labels):
    """Whether the rates and the model that learns from the joiner count each label once."""
    (topic,) = cluster.topics(f"{name}.history").values()
    with closing(cluster.reader()) as reader:
        logs = [Changelog(cluster, reader, it, HistoryCheckpoint) for it in topic.partitions]
        tables = [table for log in logs for table in log.checkpoint().history.tables]
    rated = np.sum([table.spreads[0] for table in tables if table.role == "labels"], axis=0)
    settings = Settings(name=f"{name}-late", labelled_topic=f"{name}.joined")
    model = read_status(cluster, settings).model
    return +Counter(
        {
            "labels miscounted in rates": np.abs(rated - [labels[RATED], labels.total()]).sum(),
            "labels miscounted in the model": not model or model.classes != labels,
        }
    )


def _under_job_of(served, trained):
    """The labelled events came with no history, so `train` was not given the service's job."""
    engine = Engine.load(trained)
    engine.carry(Engine.load(served).job)
    return engine.to_bytes()


def _exported(kafka, name, folder):
    path, bootstrap = folder / "served.snb", kafka.config["bootstrap.servers"]
    code, _, error = invoke("model", "export", "-o", path, "-b", bootstrap, "--name", name)
    assert code == 0, error
    return path


def _trained(events, folder):
    (folder / "labelled.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in events))
    code, _, error = invoke("train", folder / "labelled.jsonl", "-o", folder / "trained.snb")
    assert code == 0, error
    return folder / "trained.snb"

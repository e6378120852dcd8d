"""Seeded traffic from another client, and a ledger of all that it sent."""

import json
import random
import threading
import time
from collections import Counter

from tests.harness.events import labelled_events
from tests.history.samples import FEATURES, START

_TICK = 0.2
_LABELLED_SHARE = 0.1
_LONGEST_DELAY = 2.0  # An event with a label is stamped up to so many seconds before it.
_BAD_SHARE = 0.002
_CARDS_PER_PARTITION = 2000
DEFAULT_LABEL, RATED = "low", "high"
HISTORY = {
    "time": "time",
    "features": FEATURES | {"rate": {"statistic": "rate", "of": RATED, "by": "card"}},
    "drop": ["time", "card", "country", "amount"],
}


class Load:
    """An event's id is `PARTITION/NUMBER`, and numbers only rise.

    With `history` each is also a payment of a card that keeps to one partition, and some get a
    late label. Both are keyed by the card. `rebuilds` has, for each time that the history was lost,
    the number of the first event that was still kept, and that of the next to come.
    """

    _remade = 0.0  # An event stamped before this might have been scored, and would stop a scorer.

    def __init__(self, kafka, name, seed, rate, history):
        self.payments = {field: [] for field in HISTORY["drop"]} if history else {}
        self.late_labels, self.rebuilds, self.first_kept, self._last_labels = {}, [], 0, {}
        self.ids, self.labelled, self.bad = [], [], []
        self.sends_bad = True
        self.partitions = kafka.partitions(f"{name}.events")
        self._label_partitions = kafka.partitions(f"{name}.labels") if history else 1
        self.lock = threading.Lock()  # Hold it to stop the traffic.
        self._kafka, self._name, self._rate = kafka, name, rate
        self._random = random.Random(seed)
        self._pool = labelled_events(5000, seed)
        self._producer = kafka.producer()
        self._failures = Counter()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def flush(self):
        assert self._producer.flush(120) == 0
        assert not self._failures, f"the load itself failed: {self._failures}"

    def reconnect(self):
        """After a topic has been made again, since sequence numbers belong to the old one."""
        self.flush()
        self._producer, self._remade = self._kafka.producer(), time.time()

    def begin_transaction(self, producer, count, is_kept):
        """Events on partition 0, in a transaction that the caller ends. Hold the lock."""
        self.flush()
        producer.begin_transaction()
        for number in range(count):
            id_ = f"0/{len(self.ids)}" if is_kept else f"0/-{number}"
            payment = self._payment(0) if is_kept else {"time": START, "card": 0}
            self.ids += [id_] * is_kept
            event = {"id": id_, "features": self._pool[number]["features"] | payment}
            key = str(payment.get("card", ""))
            producer.produce(f"{self._name}.events", json.dumps(event), key, partition=0)
        assert producer.flush(120) == 0

    def end_turns(self):
        """Repeat some labels, which moves the joiners' clocks past every provisional label."""
        time.sleep(2 * _LONGEST_DELAY * bool(self._last_labels))
        for partition, (label, key) in self._last_labels.items():
            self._send("labels", partition, label, key)

    def burst(self, count):
        for _ in range(count):
            partition = self._random.randrange(self.partitions)
            event = self._random.choice(self._pool)
            self.ids.append(f"{partition}/{len(self.ids)}")
            features = event["features"] | self._payment(partition)
            key = str(features["card"]) if self.payments else None
            is_labelled = bool(self.payments) and self._random.random() < _LABELLED_SHARE
            age = self._random.uniform(0, _LONGEST_DELAY) * is_labelled
            self._send("events", partition, {"id": self.ids[-1], "features": features}, key, age)
            if is_labelled:
                self.late_labels[self.ids[-1]] = event["label"]
                label = {"id": self.ids[-1], "label": event["label"]}
                self._last_labels[partition % self._label_partitions] = label, key
                self._send("labels", partition % self._label_partitions, label, key)
            if self._random.random() < _LABELLED_SHARE:
                self.labelled.append(event)
                self._send("labelled", 0, event)
            # Until a feature is settled as a number, a word for it is learned and not refused.
            if self._random.random() < _BAD_SHARE and self.sends_bad and len(self.labelled) > 50:
                self.send_bad(*self._random.choice([("events", partition), ("labelled", 0)]))

    def send_bad(self, topic, partition=0):
        bad = {"id": f"bad {len(self.bad)}", "features": {"x0": "?!"}, "label": "low"}
        if self.payments and len(self.bad) % 2:  # So it passes the enricher.
            bad["features"]["time"] = START
        self.bad.append(bad["id"])
        self._send(topic, partition, bad)

    def _payment(self, partition):
        if not self.payments:
            return {}
        payment = {
            "time": START + len(self.ids),
            "card": partition * _CARDS_PER_PARTITION + self._random.randrange(_CARDS_PER_PARTITION),
            "country": self._random.choice(["DE", "FR", "BR"]),
            "amount": self._random.randrange(100),
        }
        for field, value in payment.items():
            self.payments[field].append(value)
        return payment

    def _run(self):
        while not self._stopping.wait(_TICK):
            with self.lock:
                self.burst(round(self._rate * _TICK))
                self._producer.poll(0)

    def _send(self, topic, partition, event, key=None, age=0):
        while len(self._producer) > 50_000:
            self._producer.poll(_TICK)
        self._producer.produce(
            f"{self._name}.{topic}",
            json.dumps(event),
            key,
            partition=partition,
            timestamp=round(1000 * max(time.time() - age, self._remade)),
            on_delivery=self._note,
        )

    def _note(self, error, _):
        if error:
            self._failures[str(error)] += 1

"""Topics as a release left them, kept in tests/fixtures for every later release to open.

For a new format, add one as in `python -m tests.harness.recordings join-state-v3`.
Never replace one that was released.
"""

import sys
from pathlib import Path

import msgspec

from streamnb.transport.memory import Log
from streamnb.transport.ports import Topic
from streamnb.transport.records import Extent, Partition
from tests.harness.driver import Driver
from tests.harness.events import events, labelled_events
from tests.history.samples import EVERY_KIND, payments

FIXTURES = Path(__file__).parents[1] / "fixtures"
JOINER = {"joins": True, "window": "1s", "grace": "0s"}
HISTORY = {"time": "time", "features": EVERY_KIND}

# By topic: its id and settings, and for each partition the end and the batches in Kafka's format.
_Recording = dict[str, tuple[str, dict[str, str], list[tuple[int, list[tuple[Extent, bytes]]]]]]


def restore(driver, file):
    cluster = driver.cluster
    recording = msgspec.msgpack.decode((FIXTURES / file).read_bytes(), type=_Recording)
    for name, (id_, config, logs) in recording.items():
        partitions = tuple(Partition(name, number) for number in range(len(logs)))
        cluster.described[name] = Topic(id_, partitions), config
        for partition, (end, batches) in zip(partitions, logs, strict=True):
            cluster.logs[partition] = Log(batches, end)
    return driver


def _record(driver, file):
    logs = driver.cluster.logs
    recording = {
        name: (
            topic.id,
            config,
            [(logs[each].end, logs[each].batches) for each in topic.partitions],
        )
        for name, (topic, config) in driver.cluster.described.items()
    }
    with (FIXTURES / file).open("xb") as output:
        output.write(msgspec.msgpack.encode(recording))


def _learner(file):
    """Versions of 100 and 120 events, then a pause with 5 events waiting. Ten events are scored."""
    with Driver() as driver:
        for batch in (labelled_events(100), labelled_events(20, seed=1)):
            driver.send("labelled", batch)
            driver.settle()
        driver.send("control", [{"id": "1", "action": "pause"}])
        driver.send("events", events(10))
        driver.settle()
    driver.send("labelled", labelled_events(5, seed=2))
    _record(driver, file)


def _joiner(file):
    """One id of each kind: expired, joined, an event that waits and a label that waits.

    The joined one is held for its turn.
    """
    with Driver(**JOINER, label_order="event") as driver:
        driver.send("events", [{"id": "expired", "features": {"x": 0}}], at=1000)
        for id_ in ("joined", "event"):
            driver.send("events", [{"id": id_, "features": {"x": 1}}], at=5000)
        for id_ in ("joined", "label"):
            driver.send("labels", [{"id": id_, "label": "a", "weight": 2}], at=5001)
        driver.settle()
    _record(driver, file)


def _turns(file):
    """Labels take 100 ms. One event has had its turn, while one waits and so does a held pair."""
    with Driver(**JOINER, default_label="fine") as driver:
        for ids, label, at in (["joined", "sent"], "a", 1000), (["held", "waiting"], "fine", 1190):
            driver.send("events", [{"id": it, "features": {"x": 1}} for it in ids], at=at)
            driver.send("labels", [{"id": ids[0], "label": label}], at=max(at, 1100))
            driver.settle()
    _record(driver, file)


def _enricher(file):
    """Two hundred events, with every kind of statistic."""
    with Driver(role="enricher", history=HISTORY) as driver:
        driver.send("events", [{"features": event} for event in payments(200)])
        driver.settle(["enricher"])
    _record(driver, file)


def _receipts(file):
    """Three dead letters, of which the two that are no JSON have been replayed."""
    with Driver(role="learner") as driver:
        driver.send("labelled", [b"{", b"[", {"features": {"x": 1}}])
        driver.settle(["learner"])
    assert driver.command("dead", "replay", "--reason", "bad_json").code == 0
    _record(driver, file)


if __name__ == "__main__":
    recorders = {"model": _learner, "join": _joiner, "history": _enricher, "receipts": _receipts}
    recorders["provisional"] = _turns
    for fixture in sys.argv[1:]:
        recorders[fixture.partition("-")[0]](f"{fixture}.msgpack")

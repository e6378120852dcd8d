"""Labels reach the rates by way of the joiner and the labelled topic, and never too early."""

import random
import time
from contextlib import closing

import numpy as np
import pytest

from streamnb import History
from streamnb.history.rates import Labels
from streamnb.history.tracker import Tracker
from streamnb.service.enrich.checkpoints import HistoryCheckpoint
from streamnb.service.runtime.changelog import Changelog
from streamnb.service.runtime.context import Context
from streamnb.service.serving.responder import HistoryWatcher
from tests.harness.driver import FAULTS, Driver
from tests.harness.processes import eventually
from tests.history.samples import START, assert_close

TABLE = {"time": "time", "keys": ["card"], "rates_of": ["fraud"], "drop": ["card"]}
RATES = "card.fraud_rate", "card.fraud_rate_2h"
DRAW = random.Random(0)
EVENTS = [{"time": START + 600 * n, "card": DRAW.choice("abcd"), "x": n % 7} for n in range(40)]
LABELS = [DRAW.choice(["fraud", "fine", "fine"]) for _ in EVENTS]
ARRIVALS = [event["time"] + DRAW.choice([0, 300, 1500, 4000]) for event in EVENTS]
LAST = {"time": max(ARRIVALS) + 1, "card": "a"}


def timeline(labels=LABELS, sent=("fraud", "fine")):
    """As (milliseconds, purpose, card, value), with an event before a label of its instant."""
    records = []
    for number, (event, label, at) in enumerate(zip(EVENTS, labels, ARRIVALS, strict=True)):
        value = {"id": f"e{number}", "features": event}
        records.append((1000 * event["time"], "events", event["card"], value))
        if label in sent:
            records.append(
                (1000 * at, "labels", event["card"], {"id": value["id"], "label": label})
            )
    return sorted(records, key=lambda record: record[:2])


def play(driver, records, every=1):
    is_keyed = driver.settings.partition_by
    driver.start()
    for number, (at, purpose, card, value) in enumerate(records, 1):
        partition = (card in "cd") if is_keyed else 0
        driver.send(purpose, [value], int(partition), at=at, keys=[card.encode()])
        if number % every == 0:
            driver.settle(["enricher", "joiner"])
    driver.settle(["enricher", "joiner"])
    copies = {each["id"]: each["features"] for each in driver.read_json("enriched")}
    return [copies[f"e{number}"] for number in range(len(copies))]


def service(faults=None, **settings):
    options = {"density": "gaussian", "calibrate": False}
    return Driver(faults, **{"role": "all", "history": TABLE, "model_options": options} | settings)


def library(cards="abcd"):
    rows = [n for n, event in enumerate(EVENTS) if event["card"] in cards]
    events, labels, arrivals = ([it[n] for n in rows] for it in (EVENTS, LABELS, ARRIVALS))
    history = History(**TABLE)
    history.label_many(events, labels, arrivals)
    return history.extend_many(events)


def assert_alike(found, expected):
    assert any(event[RATES[0]] for event in expected)
    for name in (*RATES, "card.x_deviation"):
        assert_close(found, name, [event[name] for event in expected])


def test_live_rates_are_the_librarys_and_an_event_is_learned_as_it_was_scored():
    with service(labels_topic="streamnb.labels") as driver:
        found = play(driver, timeline())
        labelled = {each["id"]: each["features"] for each in driver.read_json("labelled")}
    assert_alike(found, library())
    assert [labelled[f"e{number}"] for number in range(40)] == found
    assert all("card" not in event for event in found)


def test_with_partitions_each_task_counts_the_labels_of_its_own_keys():
    with service(partition_by="card", labels_topic="streamnb.labels") as driver:
        found = play(driver, timeline())
    for cards in ("ab", "cd"):
        own = [it for it, event in zip(found, EVENTS, strict=True) if event["card"] in cards]
        assert_alike(own, library(cards))


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 7, 1000])
@pytest.mark.parametrize("default", [None, "fine"])
def test_changing_a_label_changes_no_feature_before_it_arrives(every, default):
    row = next(n for n in range(8, 40) if ARRIVALS[n] > EVENTS[n + 3]["time"])
    changed = [*LABELS[:row], {"fine": "fraud", "fraud": "fine"}[LABELS[row]], *LABELS[row + 1 :]]
    found = []
    for labels in (LABELS, changed):
        with service(labels_topic="streamnb.labels", default_label=default) as driver:
            found.append(play(driver, timeline(labels), every))
    before = sum(event["time"] <= ARRIVALS[row] for event in EVENTS)
    assert found[0][:before] == found[1][:before]
    assert every == 1000 or found[0] != found[1]


def test_an_enricher_that_starts_behind_the_labels_waits_for_each_ones_arrival():
    with service(labels_topic="streamnb.labels") as first:
        play(first, timeline(), every=1000)
    topics = {f"{it}_topic": f"streamnb.{it}" for it in ("events", "labelled")}
    with service(cluster=first.cluster, name="other", role="enricher", **topics) as second:
        second.settle(["enricher"])
        assert_alike([each["features"] for each in second.read_json("enriched")], library())


def give_every_event_its_turn(driver):
    """A label that is repeated moves the joiner's clock, and adds nothing."""
    label = {"id": f"e{LABELS.index('fraud')}", "label": "fraud"}
    driver.send("labels", [label], at=1000 * (LAST["time"] + 4000))
    driver.settle(["enricher", "joiner", "learner"])


def rates_at_the_end(driver, records):
    end = 1000 * (max(ARRIVALS) + 1)
    last = [
        (end, "events", card, {"id": f"e{n}", "features": {"time": end // 1000, "card": card}})
        for n, card in enumerate("abcd", 40)
    ]
    play(driver, records, every=20)
    return play(driver, last, every=4)[40:]


@pytest.mark.slow
def test_a_provisional_label_and_its_replacement_count_once_whatever_fails():
    history = History(**TABLE)
    rows = zip(EVENTS, LABELS, ARRIVALS, strict=True)
    history.label_many(EVENTS, LABELS, [at if it == "fraud" else e["time"] for e, it, at in rows])
    expected = history.extend_many([{"time": max(ARRIVALS) + 1, "card": card} for card in "abcd"])
    generator = random.Random(0)
    for count in (0, 30, 30, 30):
        faults = {generator.randrange(40, 2500): generator.choice(FAULTS) for _ in range(count)}
        with service(faults, default_label="fine") as driver:
            found = rates_at_the_end(driver, timeline(sent=["fraud"]))
            give_every_event_its_turn(driver)
            counts = driver.status().model.classes
        for name in RATES:
            assert_close(found, name, [event[name] for event in expected])
        assert counts == {"fraud": LABELS.count("fraud"), "fine": LABELS.count("fine") + 4}


def assert_rates_are_those_of(driver, labelled):
    """A replacement takes its provisional label back, even one that was left out."""
    tracker, events = Tracker(driver.settings.history), [*EVENTS, LAST]
    for record in labelled:
        event = events[number := int(record["id"][1:])]
        keys, happened = tracker.read([event])[0].keys, np.array([1e6 * event["time"]])
        at = np.array([1e6 * ARRIVALS[number]]) if record["label"] == "fraud" else happened
        tracker.tell(Labels.read(keys, [record["label"]], at)[0])
        if "replaces" in record:
            tracker.tell(Labels.read(keys, [record["replaces"]], happened)[0].withdrawn(at))
    tracker.release()
    with watching(driver) as watcher:
        for card in "abcd":
            event = {"time": LAST["time"] + 1, "card": card}
            own = tracker.features(tracker.read([event])[0], count=False)[0]
            expected = dict(zip(tracker.spec.features, own, strict=True))
            found = watcher.extend(event)
            assert [found[it] for it in RATES] == pytest.approx([expected[it] for it in RATES])


@pytest.mark.parametrize("faults", [0, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rolled_back_at", [20, 39])
def test_a_rollback_takes_its_labels_out_of_the_rates_and_its_undoing_puts_them_back(
    rolled_back_at, faults
):
    def until(row):
        due = [it for it in records if it[0] <= 1000 * EVENTS[row]["time"]]
        del records[: len(due)]
        play(driver, due, every=1000)
        driver.settle()
        return driver.status().model.version

    def roll_back(version, *flags):
        assert driver.command("model", "rollback", version, *flags).code == 0
        soon = range(driver.calls, driver.calls + 1000)
        driver.faults = {generator.choice(soon): generator.choice(FAULTS) for _ in range(faults)}
        driver.settle()

    records, generator = timeline(sent=["fraud"]), random.Random(0)
    records.append((1000 * LAST["time"], "events", "a", {"id": "e40", "features": LAST}))
    with service(default_label="fine", min_labels=1, publish_interval=10) as driver:
        good, start = until(9), len(driver.read("labelled"))
        _, end = until(rolled_back_at), len(driver.read("labelled"))
        roll_back(good)
        play(driver, records, every=1000)
        give_every_event_its_turn(driver)
        driver.faults = {}
        labelled = driver.read_json("labelled")
        assert_rates_are_those_of(driver, labelled[:start] + labelled[end:])
        roll_back(good, "--resume-from", "version")
        driver.faults = {}
        assert_rates_are_those_of(driver, labelled)


def watching(driver):
    spec = driver.settings.history
    watcher = HistoryWatcher(Context(driver.cluster, driver.settings), spec)
    for _ in range(1000):
        if not watcher.context.metrics.ready.get("history"):
            watcher.step()
    return closing(watcher)


def test_a_server_sees_a_live_label_without_another_event_and_a_counted_event_only_once():
    now = int(time.time()) - 5
    events = [{"id": card.upper(), "features": {"time": now, "card": card}} for card in "ab"]
    with service(labels_topic="streamnb.labels") as driver:
        driver.send("events", [*events, events[0]], at=1000 * now)
        driver.settle(["enricher", "joiner"])
        labels = [{"id": "A", "label": "fraud"}, {"id": "B", "label": "fine"}]
        driver.send("labels", labels, at=1000 * now + 1000)
        driver.settle(["enricher", "joiner"])
        first, _, again = (each["features"] for each in driver.read_json("enriched"))
        with watching(driver) as watcher:
            assert watcher.extend(events[0]["features"], "A") == first == again
            later = watcher.extend({"time": now + 2, "card": "a"})
    assert later["card.count_30d"] == pytest.approx(1, abs=1e-3)
    assert later["card.fraud_rate"] > 1


def test_an_event_sent_straight_to_the_labelled_topic_counts_by_its_own_key():
    with service(role="enricher") as driver:
        lesson = [
            {"features": {"card": c}, "label": it} for c, it in (("a", "fraud"), ("b", "fine"))
        ]
        odd = [b"{", None, {"features": {"card": "b"}}, lesson[1] | {"keys": [1], "arrived": "x"}]
        driver.send("labelled", lesson + odd, at=1000 * START)
        driver.send("events", [{"features": {"time": START + 1, "card": "a"}}], at=1000 * START + 1)
        driver.settle(["enricher"])
        (copy,) = driver.read_json("enriched")
    history = History(**TABLE)
    history.label_many([{"card": card, "time": START} for card in "abb"], ["fraud", "fine", "fine"])
    assert copy["features"][RATES[0]] == history.extend_one({"time": START, "card": "a"})[RATES[0]]


def test_a_number_that_comes_late_joins_the_keys_and_outlives_a_restart():
    events = [
        event | ({"shop": "s", "y": n % 3} if n > 10 else {}) for n, event in enumerate(EVENTS)
    ]
    with service(role="enricher") as driver:
        for part in (events[:5], events[5:20], events[20:]):
            for event in part:
                driver.send("events", [{"features": event}])
            driver.settle(["enricher"])
            driver.crash()
        found = [each["features"] for each in driver.read_json("enriched")]
    assert found[20:] == History(**TABLE).extend_many(events)[20:]


def test_on_a_broker_no_event_of_a_backlog_or_of_live_traffic_sees_a_later_label(
    kafka, name, serve
):
    """Each card pays every second, and its first payment is the only one with a label."""
    start, table = int(time.time()) - 200, TABLE | {"numbers": []}
    topics = {"labels_topic": f"{name}.labels", "history": table, "partitions": 1}
    for topic in ("events", "labels"):
        kafka.create(f"{name}.{topic}")

    def send(first, cards):
        for at in range(first, first + 8):
            events = [{"id": f"{c}{at}", "features": {"time": at, "card": c}} for c in cards]
            kafka.send(f"{name}.events", events, timestamp=1000 * at)
        labels = [
            {"id": f"{c}{first}", "label": it}
            for c, it in zip(cards, ("fraud", "fine"), strict=True)
        ]
        kafka.send(f"{name}.labels", labels, timestamp=1000 * (first + 10))

    def rates(topic, count):
        copies = kafka.read_json(topic, count)
        return {each["id"]: each["features"][RATES[0]] for each in copies}

    def pay(card, at):
        event = {"id": f"{card}{at}", "features": {"time": at, "card": card}}
        kafka.send(f"{name}.events", [event], timestamp=1000 * at)

    send(start, "ab")
    serve(role="all", **topics)
    kafka.read(f"{name}.labelled", 2)
    send(start + 50, "cd")
    kafka.read(f"{name}.labelled", 4)
    pay("c", start + 60)  # Its label is on the labelled topic, but is of this very instant.
    seconds = iter(range(61, 190))

    def has_seen_the_label():
        pay("c", at := start + next(seconds))
        return rates(f"{name}.enriched", at - start - 27)[f"c{at}"] > 0

    eventually(has_seen_the_label, "the label to reach the rates")
    shared = {"events_topic": f"{name}.events", "labelled_topic": f"{name}.labelled"}
    serve(role="enricher", name=f"{name}-late", history=table, **shared)
    for topic in (f"{name}.enriched", f"{name}-late.enriched"):
        found = list(rates(topic, 34).values())
        assert found[:33] == [0] * 33
    assert found[33] > 0


@pytest.mark.parametrize("days", [365, -1])
def test_one_wrong_clock_changes_no_other_key_s_rates(days):
    records = timeline()
    at = next(n for n, it in enumerate(records) if n > 40 and it[1] == "labels")
    stray = {"id": "odd", "features": {"time": records[at][0] / 1000 + 86_400 * days, "card": "z"}}
    records.insert(at, (records[at][0] - 1, "events", "z", stray))
    with service(labels_topic="streamnb.labels") as driver:
        driver.start()
        for time_, purpose, _, value in records:
            driver.send(purpose, [value], at=time_)
            driver.settle(["enricher", "joiner"])
        found = [it["features"] for it in driver.read_json("enriched") if it["id"] != "odd"]
    assert_alike(found, library())


def test_the_last_labels_of_a_backlog_wait_for_the_next_event():
    with service(default_label="fine", partitions=1) as driver:

        def counted(at, count):
            driver.send("events", [{"features": {"time": at, "card": "a"}}] * count, at=1000 * at)
            driver.cluster.now = lambda: 1000 * (at + 600)  # The joiner is ten minutes behind.
            driver.settle(["enricher", "joiner"])
            (topic,) = driver.cluster.topics("streamnb.history").values()
            log = Changelog(driver.cluster, None, topic.partitions[0], HistoryCheckpoint)
            (rates,) = (it for it in log.checkpoint().history.tables if it.role == "labels")
            return rates.spreads[0][1]

        assert [counted(START, 30), counted(START + 1, 20), counted(START + 2, 1)] == [0, 30, 50]

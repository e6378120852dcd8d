"""Provisional labels wait as real ones do, and each event counts once whatever happens."""

import random
from collections import Counter

import numpy as np
import pytest

from tests.harness.driver import FAULTS, Driver

DELAYS = {"fraud": (100, 500), "refund": (1, 9), "fine": (1, 600)}


def traffic(count, seed):
    """An event a millisecond. Returns the records in order of time, and each event's class."""
    draw, records, classes = random.Random(seed), [], {}
    for n in range(count):
        records.append((n + 1, "events", {"id": n, "features": {"x": n}}))
        classes[str(n)] = (name := draw.choice([*DELAYS, None, None, None])) or "fine"
        if name:
            records.append(
                (n + 1 + draw.randrange(*DELAYS[name]), "labels", {"id": n, "label": name})
            )
    return sorted(records, key=lambda it: it[:2]), classes


def play(driver, records, every):
    for start in range(0, len(records), every):
        for at, purpose, value in records[start : start + every]:
            driver.send(purpose, [value], at=at)
        driver.settle()
        yield at


def joiner(faults=None, **rules):
    return Driver(
        faults, joins=True, partitions=1, window="1s", **{"default_label": "fine"} | rules
    )


@pytest.mark.parametrize("every", [20, 300], ids=["live", "behind"])
def test_every_class_reaches_the_learner_at_the_age_of_the_slowest(every):
    records, ages, seen = traffic(4000, 0)[0], {name: [] for name in DELAYS}, 0
    with joiner() as driver:
        for now in play(driver, [it for it in records if it[0] < 4000], every):
            new = driver.read_json("labelled")[seen:]
            seen += len(new)
            for it in new if now > 2000 else ():
                ages[it["label"]].append(now - int(it["id"]))
        early = ["streamnb.early" in headers for _, headers in driver.read("labelled")]
    slowest = np.quantile(ages["fraud"], [0.1, 0.5, 0.9])
    assert np.quantile(ages["refund"], [0.1, 0.5, 0.9]) == pytest.approx(slowest, abs=50)
    assert np.quantile(ages["fine"], [0.1, 0.5, 0.9]) == pytest.approx(slowest, abs=50)
    assert 0.05 < np.mean(early) < 0.4
    assert not any(early[len(early) // 2 :])


@pytest.mark.parametrize("seed", range(6))
def test_each_event_counts_once_through_faults_and_changes_of_the_rules(seed):
    (records, classes), draw, cluster = traffic(600, seed), random.Random(seed), None
    records.append((90_000, "events", {"id": "last", "features": {"x": 0}}))
    for start in range(0, len(records), 150):
        order = draw.choice(["provisional", "provisional", "event", "arrival"])
        faults = {draw.randrange(1, 300): draw.choice(FAULTS) for _ in range(5)}
        with joiner(faults, label_order=order, cluster=cluster) as driver:
            cluster = driver.cluster
            for _ in play(driver, records[start : start + 150], 15):
                if draw.random() < 0.2:
                    driver.crash()
    net = Counter()
    for it in (it for it in driver.read_json("labelled") if it["id"] != "last"):
        net[it["id"], it["label"]] += 1
        if "replaces" in it:
            assert net[it["id"], it["replaces"]] == 1
            net[it["id"], it["replaces"]] -= 1
    assert +net == Counter(classes.items())


def test_a_replacement_names_the_default_and_weight_that_its_event_had():
    cluster = None
    for number, (default, share) in enumerate([("fine", 0.9999), ("ok", 1), ("good", 1)]):
        with joiner(default_label=default, default_sample=share, cluster=cluster) as driver:
            cluster = driver.cluster
            driver.send("events", [{"id": number, "features": {"x": 1}}], at=10 + number)
            driver.settle()
    with joiner(label_order="arrival", cluster=cluster) as driver:
        driver.send("labels", [{"id": n, "label": "fraud"} for n in range(3)], at=20)
        driver.settle()
    found = [(it["replaces"], it.get("replaces_weight")) for it in driver.read_json("labelled")[3:]]
    assert found == [("fine", 1 / 0.9999), ("ok", None), ("good", None)]


@pytest.mark.slow
def test_more_events_than_a_sweep_takes_have_their_turn_though_no_record_follows():
    with joiner() as driver:
        driver.send("events", [{"id": "first", "features": {"x": 0}}], at=1)
        driver.send("labels", [{"id": "first", "label": "fraud"}], at=101)
        driver.settle()
        driver.send("events", [{"id": n, "features": {"x": n}} for n in range(30_000)], at=200)
        driver.settle()
        assert len(driver.read("labelled")) == 2
        driver.send("events", [{"id": "last", "features": {"x": 0}}], at=300)
        driver.settle()
        driver.crash()
        driver.settle()
        ids = [it["id"] for it in driver.read_json("labelled")[2:]]
    assert sorted(map(int, ids)) == [*range(30_000)]


def net_counts(driver):
    records = [it for it in driver.read_json("labelled") if it["features"]["x"] >= 0]
    net = Counter((it["features"]["x"], it["label"]) for it in records)
    net.subtract((it["features"]["x"], it["replaces"]) for it in records if "replaces" in it)
    return {key: count for key, count in net.items() if count}


def close_every_window(driver):
    driver.send("events", [{"features": {"x": -1}, "row": {"x": -1}}], at=900_000)
    driver.settle()


def test_an_event_that_was_unreadable_under_another_order_had_no_turn():
    with joiner(label_order="arrival") as first:
        first.send("events", [{"id": n, "row": {"x": n}} for n in range(2)], at=1)
        first.settle()
    with joiner(cluster=first.cluster) as second:
        second.send("events", [{"features": {"x": -1}}], at=1001)
        second.settle()
    with joiner(cluster=first.cluster, mapping={"features": "row"}) as mended:
        mended.send("labels", [{"id": 0, "label": "fraud"}], at=1001)
        close_every_window(mended)
        assert net_counts(mended) == {(0, "fraud"): 1, (1, "fine"): 1}


def test_an_id_may_come_again_long_after_its_pair_was_held():
    with joiner() as driver:
        for start, x, label in (1, -1, "fraud"), (600, 0, "fine"), (50_000, 1, "fraud"):
            driver.send("events", [{"id": int(x < 0), "features": {"x": x}}], at=start)
            driver.send(
                "labels", [{"id": int(x < 0), "label": label}], at=start + 500 // (1 + (x == 0))
            )
            driver.settle()
            if x == 0:
                driver.send("events", [{"features": {"x": -1}}], at=49_999)
                driver.settle()
        assert net_counts(driver) == {(0, "fine"): 1, (1, "fraud"): 1}

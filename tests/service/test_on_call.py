"""Whoever is on call is told when labels stop, and when features go missing."""

import json
from itertools import pairwise

import numpy as np
import pytest

from streamnb.service.versions.quality import LabelWatch
from tests.harness.chargebacks import pay, service, teach
from tests.harness.driver import Driver

RANDOM = np.random.default_rng(0)  # The events are simulated.
IS_LATE = RANDOM.random(6000) < 0.12
VALUES = RANDOM.normal(0.5 * IS_LATE[:, None], size=(6000, 12)).round(3).tolist()
NOW = 1_772_420_000_000


def events(rows, renamed=0):
    names = [f"{'new' if n < renamed else 'x'}{n}" for n in range(12)]
    return [{"id": n, "features": dict(zip(names, VALUES[n], strict=True))} for n in rows]


def gauge(driver, name):
    (family,) = (it for it in driver.metrics.collect() if it.name == f"streamnb_{name}")
    return sum(it.value for it in family.samples)


@pytest.fixture
def taught():
    with Driver(model_options={"density": "gaussian"}) as driver:
        labels = np.where(IS_LATE, "late", "ok").tolist()
        for rows in range(500), range(500, 2000):
            driver.send("labelled", [it | {"label": labels[it["id"]]} for it in events(rows)])
            driver.settle()
        yield driver


def test_a_class_of_one_in_eight_is_ranked_in_the_status(taught):
    model = taught.status().model
    assert (model.positive, model.quality["roc_auc"] > 0.7) == ("late", True)
    assert "average precision" in taught.command("status").out
    last = json.loads(taught.command("model", "list", "--json").out)[-1]
    assert last["log_loss"] == model.quality["log_loss"] < last["prior_log_loss"]


def test_renamed_fields_are_told_everywhere_until_they_are_back(taught, caplog):
    def told(rows, renamed):
        taught.send("events", events(rows, renamed))
        taught.settle()
        missing = taught.status().missing_features
        return missing, gauge(taught, "missing_features"), taught.command("check").code

    assert told(range(2000, 3000), 0) == ([], 0, 0)
    assert told(range(3000, 4000), 5) == ([f"x{n}" for n in range(5)], 5, 1)
    for text in caplog.text, taught.command("status").out, taught.command("check").err:
        assert "stopped bringing features 'x0', 'x1'" in text
    assert told(range(4000, 5000), 0) == ([], 0, 0)


@pytest.mark.parametrize("order", ["arrival", "event", "provisional"])
def test_a_dead_label_feed_is_told_everywhere(order, caplog):
    rules = {"window": "1s", "grace": "0s", "default_label": "ok", "label_order": order}
    with Driver(role="all", partitions=1, model_options={"density": "gaussian"}, **rules) as driver:

        def told(start, stop, *, is_alive):
            for at in range(start, stop, 250):
                rows = range(at, at + 250)
                driver.send("events", events(rows), at=NOW + 100 * at)
                late = [{"id": n, "label": "late"} for n in rows if IS_LATE[n] and is_alive]
                driver.send("labels", late) if late else None
                driver.settle(["joiner", "learner"])
            stopped = bool(driver.status().model.labels_stopped)
            return stopped, gauge(driver, "labels_stopped"), driver.command("check").code

        assert told(0, 1500, is_alive=True) == (False, 0, 0)
        assert told(1500, 3500, is_alive=False) == (True, 1, 1)
        assert "labels have stopped" in caplog.text
        versions = json.loads(driver.command("model", "list", "--json").out)
        (good,) = (each for each in versions if each["last_good"])
        assert 1000 < good["events"] < 2000
        assert versions[-1]["labels"] == {"ok": 1.0, "late": 0.0}
        assert f"roll back to version {good['version']}" in driver.command("status").out
        assert "the last good version" in driver.command("model", "list").out
        assert told(3500, 4000, is_alive=True) == (False, 0, 0)
        versions = json.loads(driver.command("model", "list", "--json").out)
        assert [it["version"] for it in versions if it["last_good"]] == [good["version"]]


def test_provisional_labels_raise_no_alarm_until_a_window_has_passed_without_a_real_one():
    rules = {"role": "all", "partitions": 1, "window": "1h", "default_label": "ok"}
    with Driver(model_options={"density": "gaussian"}, **rules) as driver:

        def alarms(rows, at):
            driver.send("events", events(rows), at=at)
            driver.settle(["joiner", "learner"])
            return gauge(driver, "excess_log_loss") > 1, gauge(driver, "labels_stopped")

        labelled = [
            it | {"label": "late" if IS_LATE[it["id"]] else "ok"} for it in events(range(999))
        ]
        driver.send("labelled", labelled, at=NOW)
        driver.settle(["learner"])
        assert alarms(range(1000, 1600), NOW) == alarms(range(1600, 2200), NOW + 1) == (False, 0)
        assert alarms(range(2200, 2210), NOW + 3_600_001)[1] == 1


@pytest.mark.parametrize("order", ["event", "provisional"])
def test_a_feed_that_dies_while_a_new_model_is_young_is_told(order):
    rules = {"window": "1s", "grace": "0s", "default_label": "ok", "label_order": order}
    with Driver(role="all", partitions=1, model_options={"density": "gaussian"}, **rules) as driver:
        for start, stop in pairwise([0, 50, 100, 150, 300, 500, 1500, 2500, 2600]):
            driver.send("events", events(range(start, stop)), at=NOW + 100 * start)
            late = [{"id": n, "label": "late"} for n in range(start, min(stop, 500)) if IS_LATE[n]]
            driver.send("labels", late, at=NOW + 100 * start + 1) if late else None
            driver.settle(["joiner", "learner"])
            assert stop > 1000 or not gauge(driver, "labels_stopped")
        assert gauge(driver, "labels_stopped")


def test_real_labels_do_not_prolong_the_first_window():
    feed = (
        LabelWatch()
        .at(NOW, 1000, 100, 1000)
        .after(np.array([False, True]), np.array([True, False]))
    )
    assert feed.at(NOW + 1000, 1000, 100, 1000).due == 0


def test_a_few_early_real_labels_raise_no_alarm_by_the_share_that_they_suggest():
    is_real = np.isin(np.arange(1200), range(50, 54))
    feed = LabelWatch().at(NOW, 1000, 0, 0).at(NOW + 1000, 1000, 4, 40)
    assert not feed.after(is_real, ~is_real).is_dead()


@pytest.mark.parametrize(("reals", "spacing"), [(1, 100), (19, 40), (35, 40), (60, 1000)])
def test_a_feed_that_dies_after_few_labels_is_judged_by_the_models_share_too(reals, spacing):
    is_real = np.arange(1, reals * spacing + 1) % spacing == 0
    feed = LabelWatch().at(NOW, 1000, 200, 200 * spacing).at(NOW + 1000, 1000, 200, 200 * spacing)
    feed, alarms = feed.after(is_real, ~is_real), []
    for _ in range(2):
        feed = feed.after(np.zeros(20 * spacing, bool), np.ones(20 * spacing, bool))
        alarms.append(feed.is_dead())
    assert alarms == [False, True]


@pytest.mark.parametrize("named", [{}, {"pause": {"statistic": "since_last", "by": "card"}}])
def test_a_rush_of_new_keys_is_no_loss_of_features(named):
    def payments(cards):
        return [
            {"features": {"time": NOW + n, "card": it, "x": n % 9}} for n, it in enumerate(cards)
        ]

    history = {"time": "time", "keys": ["card"], "drop": ["card"], "features": named}
    with Driver(role="all", partitions=1, history=history, min_labels=0) as driver:
        known = [it | {"id": n} for n, it in enumerate(payments("abc" * 100))]
        driver.send("events", known)
        driver.send("labels", [{"id": n, "label": n % 2} for n in range(300)])
        driver.settle()
        for cards, is_lost in ((map(str, range(1000)), False), ([None] * 1000, True)):
            driver.send("events", payments(cards))
            driver.settle()
            assert bool(driver.status().missing_features) == is_lost


def test_labels_that_come_once_a_day_raise_the_alarm_only_when_they_stop():
    feed, alarms = LabelWatch(), []
    for day in range(8):
        feed = feed.after(np.zeros(5000, bool), np.ones(5000, bool))
        alarms.append(feed.is_dead())
        feed = feed.after(np.full(500, day < 4), np.zeros(500, bool))
    assert alarms == [False] * 7 + [True]


def counted(driver, name):
    (family,) = (it for it in driver.metrics.registry.collect() if it.name == f"streamnb_{name}")
    return {(*it.labels.values(),): it.value for it in family.samples if it.name.endswith("total")}


def test_a_dropped_feature_is_not_counted_as_missing(taught):
    assert taught.command("model", "set", "--drop", "x0").code == 0
    taught.settle()
    taught.send("events", events(range(2000, 2010)))
    taught.settle()
    assert counted(taught, "missing_values") == {(f"x{n}",): 0 for n in range(1, 12)}


def test_provisional_labels_do_not_prolong_a_surprise():
    with service() as driver:
        for first in range(0, 600, 200):
            teach(driver, first, 200)
        driver.send("events", [{"id": f"a{n}", "features": {"x": -2}} for n in range(40)])
        driver.send("labels", [{"id": f"a{n}", "label": "fraud"} for n in range(40)])
        driver.settle()
        before = counted(driver, "surprises")
        pay(driver, 1000, 200)
        driver.settle()
        assert counted(driver, "surprises") == before != {(): 0}


def test_an_outage_does_not_pass_for_long_for_the_time_between_batches():
    def after(watch, defaults):
        is_real = np.arange(defaults + 1) == defaults
        return watch.after(is_real, ~is_real)

    watch = after(after(LabelWatch(), 10), 8000)
    assert watch.spell() == after(watch, 8000).spell() == 8000
    for _ in range(80):
        watch = after(watch, 100)
    assert watch.spell() == 100

"""The posteriors' level under provisional labels, in the service and in `evaluate`."""

import json
from pathlib import Path

import numpy as np
import pytest

from streamnb import NaiveBayes
from tests.harness.chargebacks import START, done, manifest, service
from tests.harness.commands import invoke, write_csv
from tests.harness.days import SHARE, by_day_and_night

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_folder")]
DAY, WEEK, TICKS = 86_400, 604_800, 144
FIRST = (START // 1000 // WEEK - 5) * WEEK
DAYS, X, IS_FRAUD, ARRIVALS = by_day_and_night(5, 0, a_day=8000, longest=1)


def play(driver, first, last, *, has_time=False):
    """Ten minutes at a time, with a new version every two hours."""
    for tick in range(round(first * TICKS), round(last * TICKS)):
        events, labels = (np.flatnonzero(it * TICKS // 1 == tick) for it in (DAYS, ARRIVALS))
        at = 1000 * (FIRST + tick * DAY // TICKS)
        time = {"time": np.datetime_as_string(np.datetime64(at, "ms")) + "Z"} if has_time else {}
        sent = [{"id": n, "features": {"x": X[n].item()} | time} for n in events.tolist()]
        driver.send("events", sent, at=at)
        if labels := labels[IS_FRAUD[labels]].tolist():
            driver.send("labels", [{"id": n, "label": "fraud"} for n in labels], at=at)
        if tick % 12 == 11:
            driver.settle(["joiner", "learner"])


def levels(posteriors, first):
    """By quarter of a day, from the `first` on."""
    found = np.array([(DAYS[int(it["id"])], it["posteriors"].get("fraud", 0)) for it in posteriors])
    quarters = found[:, 0] * 4 // 1
    return [found[quarters == it, 1].mean() / SHARE for it in range(4 * first, 20)]


@pytest.mark.parametrize("has_time", [False, True], ids=["plain", "with a time"])
def test_the_service_keeps_its_level_and_so_does_evaluate(has_time):
    with service(window="2d", model_options={}) as driver:
        play(driver, 0, 5, has_time=has_time)
        served = levels(driver.read_json("posteriors"), 4)
        share = driver.status().model.prior_quality["average_precision"]
    assert share == pytest.approx(SHARE, rel=0.15)  # Though it is midnight.
    times = (FIRST + DAY * it for it in (DAYS, ARRIVALS))
    rows = zip(range(len(X)), X, *times, np.where(IS_FRAUD, "fraud", "fine"), strict=True)
    write_csv(Path("f.csv"), [("id", "x", "time", "known", "label"), *rows])
    flags = "--label-time known --default-label fine --window 2d --block 512"
    flags += " --features time=time" if has_time else " --ignore time"
    assert invoke("evaluate", "f.csv", *flags.split(), "--predictions", "p.jsonl").code == 0
    evaluated = levels(map(json.loads, Path("p.jsonl").read_text().splitlines()), 3)[:4]
    assert [*served, *evaluated] == pytest.approx([1] * 8, abs=0.2)


def test_a_rollback_keeps_the_level():
    with service(window="2d", model_options={}) as driver:
        play(driver, 0, 3)
        done(driver, "learning", "pause")
        good = manifest(driver).version
        done(driver, "learning", "resume")
        play(driver, 3, 4)
        done(driver, "model", "rollback", good)
        play(driver, 4, 5)
        assert levels(driver.read_json("posteriors"), 4) == pytest.approx([1] * 4, abs=0.17)


def test_a_trained_model_keeps_its_level_while_the_joiner_learns_the_delays():
    old = DAYS < 3
    times = (FIRST + DAY * it[old] for it in (DAYS, ARRIVALS))
    rows = zip(X[old], *times, np.where(IS_FRAUD[old], "fraud", "fine"), strict=True)
    write_csv(Path("f.csv"), [("x", "time", "known", "label"), *rows])
    flags = "--label-time known --ignore time --default-label fine --window 2d"
    assert invoke("train", "f.csv", "-o", "m.snb", *flags.split()).code == 0
    with service(window="2d", model="m.snb", model_options={}) as driver:
        driver.settle()
        play(driver, 3, 5)
        assert levels(driver.read_json("posteriors"), 3) == pytest.approx([1] * 8, abs=0.2)


def test_a_past_that_is_sent_in_a_moment_gives_the_true_level_and_does_not_mislead_later():
    """Its labels all follow its events. Live traffic then goes on from there."""

    def level():
        done(driver, "model", "export", "-o", "m.snb")
        return NaiveBayes.load("m.snb").predict_proba_many({"x": X})[:, 1].mean() / SHARE

    with service(window="6d", model_options={}) as driver:
        past, at = np.flatnonzero(DAYS < 3).tolist(), 1000 * (FIRST + 3 * DAY - 600)
        for n in range(0, len(past), 500):
            events = [{"id": it, "features": {"x": X[it].item()}} for it in past[n : n + 500]]
            driver.send("events", events, at=at + n)
        driver.settle(["joiner", "learner"])
        labels = [{"id": n, "label": "fraud"} for n in past if IS_FRAUD[n]]
        driver.send("labels", labels, at=at + 500_000)
        found = []
        for day in np.arange(3, 4.5, 0.25):
            play(driver, day, day + 0.25)
            found.append(level())
    assert 0.55 < min(found) <= max(found) < 1.15
    assert found[-1] == pytest.approx(1, abs=0.12)

"""What `status` shows of a model whose provisional labels are replaced later."""

import json

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from tests.harness.chargebacks import START, service

DAY = 2000


def run(driver, days, share, delay=0, shift=3.0):
    """A day's real labels come at once, `delay` days after it. Returns labels and posteriors."""
    random = np.random.default_rng(0)
    is_fraud = random.random(days * DAY) < share
    values = (random.normal(size=len(is_fraud)) + shift * is_fraud).tolist()
    known = zip(values[-500:], np.where(is_fraud[-500:], "fraud", "fine").tolist(), strict=True)
    driver.send("labelled", [{"features": {"x": x}, "label": label} for x, label in known])
    for day in range(days + delay):
        for first in range(day * DAY, min((day + 1) * DAY, len(values)), DAY // 4):
            events = [{"id": n, "features": {"x": values[n]}} for n in range(first, first + 500)]
            driver.send("events", events, at=START + first)
            driver.settle()
        due = np.flatnonzero(is_fraud & (np.arange(len(values)) // DAY == day - delay)).tolist()
        labels = [{"id": n, "label": "fraud"} for n in due]
        driver.send("labels", labels, at=START + (day + 1) * DAY - 1)
        driver.settle()
    scored = {it["id"]: it["posteriors"].get("fraud", 0) for it in driver.read_json("posteriors")}
    later = range(len(values) // 2, len(values))
    return is_fraud[later], np.array([scored[n] for n in later])


@pytest.mark.slow
@pytest.mark.parametrize(("share", "delay"), [(0.05, 0), (0.3, 0), (0.2, 2)])
def test_labels_that_come_once_a_day_give_the_true_figures(share, delay):
    with service(model_options={}) as driver:
        is_fraud, posteriors = run(driver, 8, share, delay)
        model = driver.status().model
    accuracy = np.mean((posteriors > 0.5) == is_fraud)
    assert model.quality["accuracy"] == pytest.approx(accuracy, abs=0.05)
    assert model.quality["ece"] < 0.1
    if share < 0.25:
        expected = average_precision_score(is_fraud, posteriors)
        assert model.quality["average_precision"] == pytest.approx(expected, abs=0.1)
        assert model.prior_quality["average_precision"] == pytest.approx(share, rel=0.3)


def test_a_rare_default_class_loses_the_labels_that_are_taken_back():
    random = np.random.default_rng(0)
    with service(role="learner") as driver:
        for _ in range(8):
            records = []
            for is_real in (random.random(500) < 0.95).tolist():
                event = {"features": {"x": random.normal() + is_real}}
                records.append(event | {"label": "fine", "provisional": True})
                records += [event | {"label": "paid", "replaces": "fine"}] * is_real
            driver.send("labelled", records)
            driver.settle(["learner"])
        model = driver.status().model
    assert model.positive == "fine"
    assert model.prior_quality["average_precision"] == pytest.approx(0.05, abs=0.02)
    assert model.quality["average_precision"] < 0.6


def test_a_label_outside_the_declared_classes_is_in_no_figure():
    def figures(strays):
        with service(role="learner", model_options={"classes": ["a", "b"]}) as driver:
            events = [
                {"features": {"x": n % 2 + n / 400}, "label": "ab"[n % 2]} for n in range(200)
            ]
            for some in (events, events[:20] + [events[0] | {"label": "c"}] * strays):
                driver.send("labelled", some)
                driver.settle(["learner"])
            return json.loads(driver.command("status", "--json").out)["model"]["quality"]

    assert figures(20) == pytest.approx(figures(0))

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss

from streamnb import NaiveBayes
from streamnb.service.admin.compare import margin_of_mean
from tests.harness.driver import Driver
from tests.harness.events import labelled_events

LABELS = labelled_events(2000)
pytestmark = pytest.mark.usefixtures("in_folder")
LIVE = {"name": "live", "role": "learner", "labelled_topic": "labels", "partitions": 1}


@pytest.fixture
def pair():
    """Two learners on one topic. The challenger takes further settings."""
    with ExitStack() as stack:

        def start(**settings):
            live = stack.enter_context(Driver(**LIVE))
            challenger = Driver(cluster=live.cluster, **LIVE | {"name": "new"} | settings)
            return live, stack.enter_context(challenger)

        yield start


def teach(drivers, labels, step=250):
    for first in range(0, len(labels), step):
        drivers[0].send("labelled", labels[first : first + step])
        for driver in drivers:
            driver.settle(["learner"])


def compared(driver, *flags):
    return driver.command("compare", "new", "--labelled-topic", "labels", *flags)


def test_both_are_scored_on_labels_that_neither_had_learned(pair):
    drivers = pair(mapping={"features": {"x0": "features.x0"}})
    teach(drivers, LABELS)
    found = json.loads(compared(drivers[0], "--limit", 500, "--json").out)
    assert (found["labels"], found["better"]) == (500, "live")
    live, new = found["models"]["live"], found["models"]["new"]
    assert live["events"] == new["events"] == 1500
    assert found["log_loss_difference"] == pytest.approx(new["log_loss"] - live["log_loss"])

    model, (rows, labels) = (
        NaiveBayes(),
        ([e[key] for e in LABELS] for key in ("features", "label")),
    )
    model.learn_many(rows[:1500], labels[:1500])
    expected = log_loss(labels[1500:], model.predict_proba_many(rows[1500:]))
    assert live["log_loss"] == pytest.approx(expected, abs=1e-3)
    assert "live is better" in compared(drivers[0]).out


def test_labels_count_by_their_weights(pair):
    weights = [{"low": 5, "high": 1}.get(event["label"], at % 2) for at, event in enumerate(LABELS)]
    records = [event | {"weight": it} for event, it in zip(LABELS, weights, strict=True)]
    teach(drivers := pair(), records)
    found = json.loads(compared(drivers[0], "--limit", 500, "--json").out)

    model, (rows, labels) = NaiveBayes(), ([e[k] for e in LABELS] for k in ("features", "label"))
    model.learn_many(rows[:1500], labels[:1500], weights[:1500])
    posteriors = model.predict_proba_many(rows[1500:])
    expected = log_loss(labels[1500:], posteriors, sample_weight=weights[1500:])
    assert expected != pytest.approx(log_loss(labels[1500:], posteriors), abs=0.01)
    assert found["models"]["live"]["log_loss"] == pytest.approx(expected, abs=1e-3)
    assert found["labels"] == np.count_nonzero(weights[1500:]) < 500


def test_an_event_whose_provisional_label_was_replaced_is_compared_once(pair):
    records = []
    for event in LABELS[:1800]:
        records.append(event | {"label": "low", "provisional": True})
        records += [event | {"replaces": "low"}] * (event["label"] != "low")
    teach(drivers := pair(), records[:-500], step=500)
    teach(drivers, records[-500:], step=500)
    found = json.loads(compared(drivers[0], "--limit", 500, "--json").out)
    assert found["labels"] == 500
    assert found["models"]["live"]["accuracy"] > 0.7


def with_late_frauds(count, delay):
    """A tenth are frauds, whose real labels come `delay` events late. Also the true labels."""
    random, records = np.random.default_rng(0), []
    is_fraud = random.random(count) < 0.1
    rows = [{"x": it} for it in (random.normal(size=count) + 3 * is_fraud).tolist()]
    for n, features in enumerate(rows):
        records.append({"features": features, "label": "fine", "provisional": True})
        if n >= delay and is_fraud[n - delay]:
            records.append({"features": rows[n - delay], "label": "fraud", "replaces": "fine"})
    return records, rows, np.where(is_fraud, "fraud", "fine")


def test_labels_that_are_still_due_do_not_favour_the_model_that_misses_them(pair):
    records, rows, truth = with_late_frauds(30_000, delay=3000)
    live, _ = drivers = pair(model_options={"priors": {"fine": 0.99, "fraud": 0.01}})
    teach(drivers, records, step=3000)
    found = json.loads(compared(live, "--limit", 3000, "--json").out)
    live.command("model", "export", "-o", "m.snb", "--version", found["models"]["live"]["version"])
    posteriors = NaiveBayes.load("m.snb").predict_proba_many(rows)
    assert found["better"] == "live"
    assert found["models"]["live"]["log_loss"] == pytest.approx(
        log_loss(truth, posteriors), abs=0.06
    )


@pytest.mark.parametrize(("defaults", "reals"), [(2000, 0), (900, 300), (0, 500)])
def test_there_is_no_verdict_between_or_just_after_batches_of_real_labels(pair, defaults, reals):
    records, *_ = with_late_frauds(6000, delay=100)
    live, _ = drivers = pair()
    Path("job.toml").write_text('default_label = "fine"')
    live.settle(["learner"])
    assert live.command("model", "set", "--job", "job.toml").code == 0
    teach(drivers, records, step=1000)
    last = [it for it in records if "provisional" in it][:defaults]
    teach(drivers, last := last + [it for it in records if "replaces" in it][:reals])
    code, _, err = compared(live, "--limit", len(last))
    assert (code, "cannot stand for those still due" in err) == (1, True)


def test_a_dropped_feature_is_not_missed(pair):
    teach(drivers := pair(), LABELS[:500])
    assert drivers[0].command("model", "set", "--drop", "x0").code == 0
    teach(drivers, LABELS[500:])
    found = json.loads(compared(drivers[0], "--json").out)
    assert found["absent_features"] == {"live": [], "new": []}


def test_equal_models_differ_by_no_more_than_noise_and_are_not_judged_in_their_youth(pair):
    drivers = pair()
    teach(drivers, LABELS)
    found = json.loads(compared(drivers[0], "--json").out)
    assert (found["labels"], found["better"], found["log_loss_difference"]) == (1000, None, 0)
    assert "could be noise" in compared(drivers[0]).out


def test_a_challenger_that_has_learned_every_label_at_once_must_wait_for_more(pair):
    live, new = pair(publish_interval=3600)
    teach([live], LABELS[:1500])
    new.settle(["learner"])
    outcome = compared(live)
    assert (outcome.code, "try again when more have come" in outcome.err) == (1, True)
    teach([live], LABELS[1500:])
    assert json.loads(compared(live, "--json").out)["labels"] == 500


def test_no_version_from_before_a_change_stands_in_for_a_model(pair):
    live, new = drivers = pair()
    teach(drivers, LABELS[:1750])
    assert new.command("model", "set", "--priors", "low=0.98,mid=0.01,high=0.01").code == 0
    teach(drivers, LABELS[1750:])
    found = json.loads(compared(live, "--json").out)
    assert (found["labels"], found["better"]) == (250, "live")


def test_a_feature_that_this_mapping_does_not_give_is_named(pair):
    drivers = pair(mapping={"features": {"renamed": "features.x0", "x1": "features.x1"}})
    teach(drivers, LABELS[:500])
    assert "features of new, so check [mapping]: renamed" in compared(drivers[0]).out


def test_names_on_different_topics_cannot_be_compared(pair):
    live, new = pair(labelled_topic="others")
    for driver in (live, new):
        teach([driver], LABELS[:500])
    outcome = compared(live)
    assert (outcome.code, "'new' does not learn from 'labels'" in outcome.err) == (2, True)


def test_the_margin_holds_for_labels_that_come_in_runs():
    series = np.random.default_rng(0).normal(size=(1000, 200)).repeat(10, axis=1)
    beyond = [abs(each.mean()) > margin_of_mean(each) for each in series]
    assert 0.03 < np.mean(beyond) < 0.07

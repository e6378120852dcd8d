from unittest.mock import patch

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, average_precision_score, log_loss, roc_auc_score

from streamnb.model.engine import Engine
from streamnb.model.input import frames
from streamnb.model.options import Options
from streamnb.service.learner.quality_check import QualityCheck
from streamnb.service.versions.quality import Quality, RecentScores
from tests.harness.driver import Driver
from tests.harness.events import CLASSES, labelled_events
from tests.harness.threads import trained


def quality_after(engine, batch, quality=None):
    features, labels = [each["features"] for each in batch], [each["label"] for each in batch]
    return QualityCheck().test(quality or Quality(), engine, 0, features, labels)


def test_one_batch_gives_the_usual_figures():
    posteriors, truth = np.array([[0.95, 0.05], [0.35, 0.65], [0.65, 0.35]]), np.array([0, 0, 0])
    assert RecentScores().after(posteriors, truth, 3).figures() == pytest.approx(
        {
            "accuracy": accuracy_score(truth, posteriors.argmax(axis=1)),
            "log_loss": log_loss(truth, posteriors, labels=[0, 1]),
            "ece": (0.05 + 2 * 0.15) / 3,
        }
    )


def test_recent_events_outweigh_old_ones():
    engine = trained(labelled_events(1000))
    good = quality_after(engine, labelled_events(100_000, seed=1))
    bad = quality_after(engine, labelled_events(2000, seed=2, classes=CLASSES[::-1]), good)
    assert good.model.loss < good.prior.loss
    assert bad.model.loss > bad.prior.loss


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 8, 50, 500])
def test_flipped_labels_surprise_the_model_in_batches_of_any_size(size):
    engine, quality = trained(labelled_events(2000)), Quality()

    def surprises(events):
        nonlocal quality
        for first in range(0, len(events), size):
            batch = events[first : first + size]
            quality = quality_after(engine, batch, quality)
            engine.learn([each["features"] for each in batch], [each["label"] for each in batch])
            yield quality.is_surprised()

    assert not any(surprises(labelled_events(500, seed=1)))
    assert any([*surprises(labelled_events(500, seed=2, classes=CLASSES[::-1]))])
    *_, is_still_surprised = surprises(labelled_events(1000, seed=3, classes=CLASSES[::-1]))
    assert not is_still_surprised


def test_a_model_of_a_few_events_is_not_judged():
    assert quality_after(trained(labelled_events(5)), labelled_events(200, seed=1)) == Quality()


def test_a_class_that_is_not_known_yet_counts_as_a_miss_and_bad_events_not_at_all():
    engine = trained(labelled_events(100))
    bad = [{"features": {"x0": "?!"}, "label": "low"}, {"features": {"x0": 0}, "label": None}]
    assert quality_after(engine, bad) == Quality()
    new = quality_after(engine, [*bad, {"features": {"x0": 0}, "label": "new"}])
    assert new.model.figures()["accuracy"] == 0


def frauds(count, seed, lost=0.0, shift=2.2):
    """One event in 50. By the end, a share `lost` of them is labelled fine."""
    random = np.random.default_rng(seed)
    is_fraud = random.random(count) < 0.02
    rows = random.normal(size=(count, 4)) + shift * is_fraud[:, None]
    is_fraud &= random.random(count) >= np.linspace(0, lost, count)
    return rows, np.where(is_fraud, "fraud", "fine")


def qualities(streams, size=250, fraud_weight=1.0, **options):
    """After each slice, with a version for every 1,000 events."""
    engine, check, quality = Engine(Options(**options)), QualityCheck(), Quality()
    for rows, labels in streams:
        for at in range(0, len(labels), size):
            events, some = frames.events(rows[at : at + size]), labels[at : at + size]
            labelled = events, some, np.where(some == "fraud", fraud_weight, 1.0)
            yield (quality := check.test(quality, engine, engine.events // 1000, *labelled))
            engine.learn(*labelled)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [{}, {"size": 5000}, {"fraud_weight": 50.0}, {"priors": {"fine": 0.5, "fraud": 0.5}}],
    ids=["usual", "large slices", "weighted", "fixed priors"],
)
def test_a_healthy_rare_class_raises_nothing(shape):
    for quality in qualities([frauds(20_000, seed=0, shift=1.2)], **shape):
        assert (quality.is_worse_than_prior(), quality.is_surprised()) == (False, False)
        assert not quality.short_classes()
    assert quality.shortfalls.keys() == {"fraud"}


def test_a_model_that_is_sure_of_cards_whose_fraud_is_over_raises_nothing():
    random = np.random.default_rng(0)
    cards, labels = random.integers(300, size=30_000), np.full(30_000, "fine", "U5")
    for card, start in enumerate(range(0, len(labels), 1000)):
        cards[start : start + 30], labels[start : start + 30] = card, "fraud"
    for quality in qualities([(np.c_[cards], labels)], features={"x0": "categorical"}):
        assert not quality.short_classes()


@pytest.mark.parametrize("size", [250, 5000])
def test_labels_that_slowly_go_missing_are_noticed_though_the_loss_stays_low(size):
    *_, quality = qualities([frauds(15_000, seed=0), frauds(15_000, seed=1, lost=0.5)], size)
    assert quality.short_classes() == ["fraud"]
    assert quality.model.loss < quality.prior.loss


@pytest.mark.slow
def test_flipped_labels_of_a_rare_class_are_worse_than_the_prior():
    rows, labels = frauds(500, seed=1)
    flipped = rows, np.where(labels == "fine", "fraud", "fine")
    *_, quality = qualities([frauds(10_000, seed=0), flipped])
    assert quality.is_worse_than_prior()


def test_shuffled_labels_are_worse_than_the_prior_under_class_weights():
    random = np.random.default_rng(0)
    labels = np.where(random.random(8000) < 0.12, "fraud", "fine")
    rows = random.normal(size=(8000, 1)) + 2 * (labels == "fraud")[:, None]
    streams = [(rows, labels), (rows[:2000], random.permutation(labels)[:2000])]
    alarms = [it.is_worse_than_prior() for it in qualities(streams, fraud_weight=8.0)]
    assert (any(alarms[:32]), alarms[-1]) == (False, True)


def test_recent_ranking_is_close_to_scikit_learns():
    engine, (rows, labels) = Engine(Options()), frauds(10_000, seed=1, shift=1.2)
    learned, classes = frauds(10_000, seed=0, shift=1.2)
    engine.learn(frames.events(learned), classes)
    found = QualityCheck().test(Quality(), engine, 0, frames.events(rows), labels).figures()
    ranked = labels == "fraud", engine.predictor(exact=True).posteriors(rows)[:, 1]
    assert found["model"]["roc_auc"] == pytest.approx(roc_auc_score(*ranked), abs=1e-3)
    expected = average_precision_score(*ranked)
    assert found["model"]["average_precision"] == pytest.approx(expected, abs=0.02)
    assert found["prior"]["average_precision"] == pytest.approx(ranked[0].mean())


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_figures_go_by_the_weights(unit):
    def with_one_fine_in_four(seed):
        rows, labels = frauds(40_000, seed=seed, shift=1.2)
        kept = (labels == "fraud") | (np.arange(len(labels)) % 4 == 0)
        return rows[kept], labels[kept], unit * np.where(labels[kept] == "fraud", 1.0, 4.0)

    engine, (rows, *labelled) = Engine(Options()), with_one_fine_in_four(0)
    engine.learn(frames.events(rows), *labelled)
    rows, labels, weights = with_one_fine_in_four(1)
    found = QualityCheck().test(Quality(), engine, 0, frames.events(rows), labels, weights)
    ranked = labels == "fraud", engine.predictor(exact=True).posteriors(rows)[:, 1]
    expected = average_precision_score(*ranked, sample_weight=weights)
    assert expected < average_precision_score(*ranked) - 0.1
    assert found.figures()["model"]["average_precision"] == pytest.approx(expected, abs=0.02)
    share = np.average(ranked[0], weights=weights)
    assert found.figures()["prior"]["average_precision"] == pytest.approx(share)


def test_one_heavy_miss_is_not_worse_than_the_prior():
    engine, check, quality = trained(labelled_events(2000)), QualityCheck(), Quality()
    for at, event in enumerate(labelled_events(300, seed=1)):
        quality = check.test(quality, engine, at, [event["features"]], [event["label"]])
    predictor = engine.predictor(exact=True)
    least = predictor.posteriors(predictor.encode_one(event["features"], False)).argmin()
    quality = check.test(quality, engine, 300, [event["features"]], [engine.classes[least]], [500])
    assert quality.model.loss > 2 * quality.prior.loss
    assert not quality.is_worse_than_prior()


@pytest.mark.parametrize(
    "weights",
    [np.random.default_rng(0).lognormal(0, 2, 1200), np.full(1200, 0.05), [1.7e12] + [1] * 1199],
    ids=["uneven", "lighter than before", "one refused"],
)
def test_no_weights_hide_flipped_labels(weights):
    engine, check, quality = trained(labelled_events(2000)), QualityCheck(), Quality()
    flipped = labelled_events(1200, seed=1, classes=CLASSES[::-1])
    for at in range(0, len(flipped), 100):
        some = ([it[part] for it in flipped[at : at + 100]] for part in ("features", "label"))
        quality = check.test(quality, engine, at, *some, weights[at : at + 100])
    assert quality.is_worse_than_prior()
    assert quality.figures()["model"]["accuracy"] < 0.5


def test_the_model_is_fitted_once_for_each_version():
    engine, check, quality = trained(labelled_events(1000)), QualityCheck(), Quality()
    with patch.object(engine, "predictor", wraps=engine.predictor) as fit:
        for number, event in enumerate(labelled_events(200, seed=1)):
            some = [event["features"]], [event["label"]]
            quality = check.test(quality, engine, number // 100, *some)
            engine.learn(*some)
    assert fit.call_count == 2
    assert quality.model.weight == pytest.approx(1 - 0.5 ** (200 / 500))


@pytest.mark.slow
def test_status_and_metrics_lead_with_a_rare_class_and_name_its_shortfall():
    def send(rows, labels):
        for part, some in zip(np.array_split(rows, 4), np.array_split(labels, 4), strict=True):
            features = (dict(zip("abcd", row, strict=True)) for row in part.tolist())
            driver.send(
                "labelled",
                [{"features": f, "label": y} for f, y in zip(features, some.tolist(), strict=True)],
            )
            driver.settle(["learner"])
        return driver.status().model

    with Driver(role="learner") as driver:
        value = driver.metrics.registry.get_sample_value
        model = send(*frauds(6000, seed=0))
        assert (model.positive, model.fading, value("streamnb_shortfalls_total")) == (
            "fraud",
            [],
            0,
        )
        first = next(iter(model.quality))
        assert model.quality[first] == value(f"streamnb_{first}", {"predictor": "model"}) > 0.7
        recalls = [row.recall for row in model.thresholds]
        assert value("streamnb_recall", {"budget": "0.01"}) in recalls
        assert "average precision" in driver.command("status").out
        assert model.prior_quality["average_precision"] < 0.05
        assert send(frauds(2000, seed=1)[0], np.full(2000, "fine")).fading == ["fraud"]
        assert value("streamnb_shortfalls_total") > 0

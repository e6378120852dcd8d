import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss

from streamnb.service.versions.quality import Quality, RecentScores
from tests.harness.events import CLASSES, labelled_events
from tests.harness.threads import trained


def quality_after(engine, batch, quality=None):
    features, labels = [each["features"] for each in batch], [each["label"] for each in batch]
    return (quality or Quality()).after_testing(engine, features, labels)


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


@pytest.mark.parametrize("size", [1, 8, 50, 500])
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

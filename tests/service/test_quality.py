import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss

from streamnb.service.quality import Quality, Scores
from tests.harness.events import CLASSES, labelled_events
from tests.harness.threads import trained


def quality_after(engine, batch, quality=None):
    features, labels = [each["features"] for each in batch], [each["label"] for each in batch]
    return (quality or Quality()).after_testing(engine, features, labels)


def test_one_batch_gives_the_usual_figures():
    posteriors, truth = np.array([[0.95, 0.05], [0.35, 0.65], [0.65, 0.35]]), np.array([0, 0, 0])
    assert Scores().after(posteriors, truth, 3).figures() == pytest.approx(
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


def test_a_class_that_is_not_known_yet_counts_as_a_miss_and_bad_events_not_at_all():
    engine = trained(labelled_events(100))
    bad = [{"features": {"x0": "?!"}, "label": "low"}, {"features": {"x0": 0}, "label": None}]
    assert quality_after(engine, bad) == Quality()
    new = quality_after(engine, [*bad, {"features": {"x0": 0}, "label": "new"}])
    assert new.model.figures()["accuracy"] == 0

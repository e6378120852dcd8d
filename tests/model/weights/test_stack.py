import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from streamnb.model.weights.stack import Stack
from tests.model.samples import blobs, learned

CLASSES, LOG_PRIOR = np.arange(3), np.log([0.5, 0.3, 0.2])
PLAIN = np.ones(32), np.zeros((0, 0))  # No weights, and no replaced labels.


def test_it_finds_the_best_weights_and_serves_only_those_that_earn_it():
    """The second term is useful, the third is noise, and the fourth repeats the first."""
    random, events = np.random.default_rng(0), 6400
    evidence = 2 * random.normal(size=(4, events, 3))
    evidence[3] = evidence[0]
    odds = softmax(LOG_PRIOR + np.array([0.3, 0, 0]) + 0.6 * evidence[0] + evidence[1], axis=1)
    truths = (odds.cumsum(axis=1) < random.random((events, 1))).sum(axis=1)
    stack = Stack(np.array([1.0, 0, 0, 0]), [], np.inf)
    for rows in np.split(np.arange(events), 200):
        stack.step(
            CLASSES,
            LOG_PRIOR,
            np.pad(evidence[:, rows], [(0, 0), (0, 0), (0, 1)]),
            (truths[rows], *PLAIN),
        )

    def loss(weights, biases):
        logits = LOG_PRIOR + biases + np.tensordot(weights, evidence, 1)
        return -log_softmax(logits, axis=1)[np.arange(events), truths].mean()

    weights, biases = stack.served(CLASSES)
    assert weights[:2] == pytest.approx([0.6, 1.0], abs=0.06)
    assert weights[2:].tolist() == [0, 0]
    assert loss(weights, biases) < minimize(lambda x: loss(x[:4], x[4:]), np.zeros(7)).fun + 0.003


@pytest.mark.parametrize(("strength", "is_served"), [(0.1, False), (0.3, True)])
def test_a_costly_term_is_served_only_if_it_saves_a_fair_share_of_the_loss(strength, is_served):
    random, events = np.random.default_rng(0), 6400
    evidence = random.normal(size=(2, events, 4))
    odds = softmax(LOG_PRIOR + (evidence[0] + strength * evidence[1])[:, :3], axis=1)
    truths = (odds.cumsum(axis=1) < random.random((events, 1))).sum(axis=1)
    served = []
    for stack in (Stack(np.array([1.0, 0]), costly, np.inf) for costly in ([], [1])):
        for rows in np.split(np.arange(events), 200):
            stack.step(CLASSES, LOG_PRIOR, evidence[:, rows].copy(), (truths[rows], *PLAIN))
        served.append(stack.served(CLASSES)[0][1] > 0)
    assert served == [True, is_served]


@pytest.mark.slow
@pytest.mark.parametrize("burst", [1, 4])
def test_a_rare_class_s_posteriors_hold_still(burst):
    random, rate = np.random.default_rng(0), 0.003
    y = np.repeat(random.random(100_000 // burst) < rate, burst).astype(int)
    X = random.normal(size=(len(y), 3)) + 0.7 * y[:, None]
    queries, _ = blobs(random, 5000, np.array([[0.0] * 3, [0.7] * 3]), [1 - rate, rate])
    model, versions = learned(X[:80_000], y[:80_000]), []
    for start in range(80_000, len(y), 1000):
        model.learn_many(X[start : start + 1000], y[start : start + 1000])
        versions.append(model.compile().predict_proba_many(queries)[:, 1])
    ratios = np.mean(versions, axis=1) / y.mean()
    alerts = (versions > np.quantile(versions, 0.98)).sum(axis=1)
    assert 0.75 < ratios.min() <= ratios.max() < 1.33
    assert alerts.max() <= 2 * alerts.min()

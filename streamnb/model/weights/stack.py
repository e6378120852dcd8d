"""One weight for each term of the logit and a bias for each class, by online Newton steps.

    logit(c) = log p(c) + bias(c) + Σ_term weight(term) · evidence(term, c)

Every event is a test, scored before any term has learned it. Newton's steps shrink as information
builds up, so a rare class's few events each move its posteriors little. Information fades with the
loss and not with time: slowly while the model is right, and at once when a drift makes it wrong.

The Hessian treats each event's normaliser as fixed. That overstates it, which is safe, and leaves
it diagonal between the biases, so that a step costs no more for each class than scoring does.
"""

import math

import numpy as np

from streamnb._jit import Floats, Ints, kernel, loop
from streamnb.model.file.arrays import Arrays, Reader, grown, require

# The information that a weight starts with, which bounds its first steps.
RIDGE = 30.0
# Information fades by e over this many nats of loss, or over all so far if that is less.
MEMORY = 1500.0
# A weight is worth the remembered loss that it saves. Chance alone can save this many nats.
CHANCE = 3.0
# Labels of one class often come together, so chance moves its rate this many times as much.
CLUSTERED = 4.0
# One event's loss counts as no more than this.
MOST_LOSS = 14.0


class Stack:
    """The first term is always served, and the others only while they earn it."""

    def __init__(self, weights: Floats) -> None:
        self.weights = weights
        self.loss = np.array([RIDGE])
        self.information = RIDGE * np.eye(len(weights))
        # By class: its bias, its information beyond the ridge, and that shared with each term.
        self.classes = np.zeros((0, 2 + len(weights)))

    def reserve(self, classes: int) -> None:
        self.classes = grown(self.classes, classes)

    def step(
        self, classes: Ints, log_prior: Floats, evidence: Floats, truths: Ints, importances: Floats
    ) -> Floats:
        """One step on `evidence` by term, event and place in `classes`; returns the old logits."""
        state = self.weights, self.information, self.classes
        logits, gradient, bias_gradient, loss = _gather(
            *state, classes, log_prior, evidence, truths, importances
        )
        self.loss = np.minimum(self.loss + loss, MEMORY)
        _fade(self.information, self.classes, max(math.exp(-loss / self.loss[0]), 0.5), RIDGE)
        shared, reduced = self._reduced(classes)
        change = np.linalg.solve(reduced, bias_gradient @ shared - gradient)
        self.weights = self.weights + change
        curvature = self.classes[classes, 1] + RIDGE
        self.classes[classes, 0] -= bias_gradient / curvature + shared @ change
        return logits

    def served(self, classes: Ints) -> tuple[Floats, Floats]:
        """The weights and biases, each shrunk by the share of its worth that chance could give.

        The least worthy term is settled first, and the others make up for what it loses.
        """
        shared, reduced = self._reduced(classes)
        weights, covariance = self.weights.copy(), np.linalg.inv(reduced)
        unsettled = list(range(1, len(weights)))
        while unsettled:
            worths = weights[unsettled].clip(0.0) ** 2 / (2 * covariance[unsettled, unsettled])
            term = unsettled.pop(worths.argmin())
            along = covariance[term] / covariance[term, term]
            along[[t for t in range(1, len(weights)) if t not in (term, *unsettled)]] = 0.0
            weights -= along * weights[term] * _by_chance(worths.min())
            covariance -= np.outer(along, covariance[term])
        biases = self.classes[classes, 0] - shared @ (weights - self.weights)
        worths = biases**2 * self.classes[classes, 1] / 2
        return weights, biases * (1 - _by_chance(worths / CLUSTERED))

    def arrays(self, classes: int) -> Arrays:
        return {
            "stack.weights": self.weights,
            "stack.loss": self.loss,
            "stack.information": self.information,
            "stack.classes": self.classes[:classes],
        }

    def restore(self, reader: Reader, classes: int) -> None:
        terms, within = len(self.weights), (-1e30, 1e30)
        self.weights = reader.take("stack.weights", float, terms, within=(-1e6, 1e6))
        self.information = reader.take("stack.information", float, terms, terms, within=within)
        self.classes = reader.take("stack.classes", float, classes, 2 + terms, within=within)
        self.loss = reader.take("stack.loss", float, 1, within=(RIDGE, MEMORY))
        is_symmetric = (self.information == self.information.T).all()
        require(is_symmetric and (self.classes[:, 1] >= 0).all(), "the stack is impossible")
        least = np.linalg.eigvalsh(self._reduced(np.arange(classes))[1]).min()
        require(least > RIDGE / 2, "the stack's information is impossible")

    def _reduced(self, classes: Ints) -> tuple[Floats, Floats]:
        """How each bias follows the weights, and the weights' information once it does."""
        own = self.classes[classes]
        shared = own[:, 2:] / (own[:, 1:2] + RIDGE)
        return shared, self.information - own[:, 2:].T @ shared


def _by_chance(worth: Floats) -> Floats:
    """Breiman's garrote (1995), which has no step at which posteriors could jump."""
    return np.asarray(CHANCE / np.maximum(worth, CHANCE))


@kernel
def _gather(
    weights: Floats,
    information: Floats,
    by_class: Floats,
    classes: Ints,
    log_prior: Floats,
    evidence: Floats,
    truths: Ints,
    importances: Floats,
) -> tuple[Floats, Floats, Floats, float]:
    """Add the events' information; returns their logits, both gradients, and the loss."""
    terms, events, count = evidence.shape
    logits, gradient, bias_gradient = np.empty((events, count)), np.zeros(terms), np.zeros(count)
    odds, centres, loss = np.empty(count), np.empty(terms), 0.0
    for row in range(events):
        top, total, truth = -math.inf, 0.0, truths[row]
        for place in range(count):
            logits[row, place] = log_prior[place] + by_class[classes[place], 0]
            for t in range(terms):
                logits[row, place] += weights[t] * evidence[t, row, place]
            top = max(top, logits[row, place])
        for place in range(count):
            odds[place] = math.exp(logits[row, place] - top)
            total += odds[place]
        loss += importances[row] * min(math.log(total) + top - logits[row, truth], MOST_LOSS)
        for t in range(terms):
            centres[t] = 0.0
            for place in range(count):
                centres[t] += evidence[t, row, place] * odds[place] / total
            gradient[t] -= importances[row] * (evidence[t, row, truth] - centres[t])
        for place in range(count):
            bias_gradient[place] += importances[row] * (odds[place] / total - (place == truth))
            # Half expected and half observed, or a confident miss would take an unbounded step.
            share = importances[row] * (odds[place] / total + (place == truth)) / 2
            by_class[classes[place], 1] += share
            for t in range(terms):
                part = share * (evidence[t, row, place] - centres[t])
                by_class[classes[place], 2 + t] += part
                for u in range(t + 1):
                    information[t, u] += part * (evidence[u, row, place] - centres[u])
    return logits, gradient, bias_gradient, loss


@loop
def _fade(information: Floats, by_class: Floats, kept: float, ridge: float) -> None:
    """It also mirrors the lower triangle, which is all that `_gather` adds to."""
    for t in range(len(information)):
        for u in range(t + 1):
            information[t, u] = kept * information[t, u] + (1.0 - kept) * ridge * (t == u)
            information[u, t] = information[t, u]
    for label in range(len(by_class)):
        for column in range(1, by_class.shape[1]):
            by_class[label, column] *= kept

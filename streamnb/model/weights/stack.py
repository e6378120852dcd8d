"""One weight for each term of the logit and a bias for each class, by online Newton steps.

    logit(c) = log p(c) + bias(c) + Σ_term weight(term) · evidence(term, c)

Every event is a test, scored before any term has learned it. Newton's steps shrink as information
builds up, so a rare class's few events each move its posteriors little. Information fades with the
loss and not with time: slowly while the model is right, and at once when a drift makes it wrong.

The Hessian treats each event's normaliser as fixed. That overstates it, which is safe, and leaves
it diagonal between the biases, so that a step costs no more for each class than scoring does.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from streamnb.jit import Floats, Ints, loop
from streamnb.lanes import quad_sum, quads, softmax
from streamnb.model.file.storage import ArrayReader, Arrays, Stored, named, require
from streamnb.model.limits import MAX_CLASSES
from streamnb.model.replacements import to_errors

# The information that a weight starts with, which bounds its first steps.
RIDGE = 30.0
# Information fades by e over this many nats of loss, or over all so far if that is less. With
# forgetting it is shorter, or the stack would keep a drift's weights once the densities have moved.
MEMORY, SHORTEST_MEMORY = 1500.0, 200.0
# A weight is worth the remembered loss that it saves. Chance alone can save this many nats.
CHANCE = 3.0
# Labels of one class often come together, so chance moves its rate this many times as much.
CLUSTERED = 4.0
# The costly terms are served only while together they save more than chance and this share of the
# loss. Each then needs to save only so many nats by itself.
WORTHWHILE, OWN_CHANCE = 0.006, 1.0
# One event's loss counts as no more than this.
MOST_LOSS = 14.0

_Truths = tuple[Ints, Floats, Floats]  # By event its place and importance; and `came_as`.


class _Stored(NamedTuple):
    weights: Annotated[Floats, Stored(float, "terms", within=(-1e6, 1e6))]
    bars: Annotated[Floats, Stored(float, 2, within=(0.0, MEMORY))]
    loss: Annotated[Floats, Stored(float, 1, within=(RIDGE, MEMORY))]
    information: Annotated[Floats, Stored(float, "terms", "terms", within=(-1e30, 1e30))]
    classes: Annotated[Floats, Stored(float, "classes", "columns", within=(-1e30, 1e30))]


class Stack:
    """The first term is always served, and the others only while they earn it."""

    def __init__(self, weights: Floats, costly: Sequence[int], horizon: float) -> None:
        """The `costly` terms are slow to score. The densities remember `horizon` events."""
        self._memory = min(max(horizon / 6, SHORTEST_MEMORY), MEMORY)
        self.weights, self._costly = weights, list(costly)
        # The nats that one costly term must save, and all together. A step sets them.
        self.bars = np.array([CHANCE, 0.0])
        self.loss = np.array([RIDGE])
        self.information = RIDGE * np.eye(len(weights))
        # By class: its bias, its information beyond the ridge, and that shared with each term.
        self.classes = np.zeros((MAX_CLASSES, 2 + len(weights)))

    def step(self, classes: Ints, log_prior: Floats, evidence: Floats, labels: _Truths) -> Floats:
        """One step on `evidence`, by term, event and padded place in `classes`.

        Returns the logits from before the step, by event and padded place.
        """
        terms, _, width = evidence.shape
        biases = np.full(width, -np.inf)
        biases[: len(classes)] = log_prior + self.classes[classes, 0]
        logits: Floats = biases + np.einsum("t,trc->rc", self.weights, evidence)
        room, sums = np.ones((terms + 3, width)), np.zeros((terms + 1, terms + 2, width))
        loss = max(_gather(logits, evidence, labels, room, sums), 0.0)  # Its cap may tip it below.
        self.loss[0] = remembered = min(self.loss[0] + loss, self._memory)
        self.bars[:] = OWN_CHANCE, CHANCE + WORTHWHILE * remembered
        self.weights, kept = self.weights.copy(), max(math.exp(-loss / remembered), 0.5)
        state = self.weights, self.information, self.classes[: classes[-1] + 1]
        _newton(state, classes, sums, kept, np.zeros((terms, terms + 1)))
        return logits

    def served(self, classes: Ints) -> tuple[Floats, Floats]:
        """The weights and biases, each shrunk by the share of its worth that chance could give.

        The least worthy term is settled first, and the others make up for what it loses.
        """
        shared, reduced = self._reduced(classes)
        weights, covariance = self.weights.copy(), np.linalg.inv(reduced)
        chances, costly = np.full(len(weights), CHANCE), self._costly
        chances[costly] = self.bars[0]
        if costly and self.bars[1] >= CHANCE:  # A model of format 2 has no bar until it steps.
            pull = np.linalg.solve(covariance[costly][:, costly], weights[costly])
            worth = weights[costly] @ pull / 2
            weights -= covariance[:, costly] @ pull * min(max(3 - 2 * worth / self.bars[1], 0), 1)
        unsettled = list(range(1, len(weights)))
        while unsettled:
            variances = covariance.diagonal()
            worths = [max(weights[t], 0) ** 2 / (2 * variances[t] * chances[t]) for t in unsettled]
            term = unsettled.pop(worths.index(min(worths)))
            along = covariance[term] / covariance[term, term]
            along[[t for t in range(1, len(weights)) if t not in (term, *unsettled)]] = 0.0
            # Breiman's garrote (1995), which has no step at which posteriors could jump.
            weights -= along * (weights[term] / max(min(worths), 1.0))
            covariance -= along[:, None] * covariance[term]
        biases = self.classes[classes, 0] - shared @ (weights - self.weights)
        worths = biases**2 * self.classes[classes, 1] / (2 * CHANCE * CLUSTERED)
        return weights, biases * (1 - 1 / np.maximum(worths, 1.0))

    def arrays(self, classes: int) -> Arrays:
        own = self.weights, self.bars, self.loss, self.information, self.classes[:classes]
        return named("stack", _Stored(*own))

    def restore(self, reader: ArrayReader, classes: int) -> None:
        terms = len(self.weights)
        own = reader.read(_Stored, "stack", terms=terms, classes=classes, columns=2 + terms)
        self.weights, self.bars, self.loss, self.information, self.classes[:classes] = own
        is_symmetric = (self.information == self.information.T).all()
        is_positive = (self.classes[:, 1] >= 0).all() and self.bars[0] >= OWN_CHANCE
        require(is_symmetric and is_positive, "the stack is impossible")
        least = np.linalg.eigvalsh(self._reduced(np.arange(classes))[1]).min()
        require(least > RIDGE / 2, "the stack's information is impossible")

    def _reduced(self, classes: Ints) -> tuple[Floats, Floats]:
        """How each bias follows the weights, and the weights' information once it does."""
        own = self.classes[classes]
        shared = own[:, 2:] / (own[:, 1:2] + RIDGE)
        return shared, self.information - own[:, 2:].T @ shared


@loop
def _gather(logits: Floats, evidence: Floats, labels: _Truths, room: Floats, sums: Floats) -> float:
    """Returns the events' loss. The bias is one more term, which is 1.

    `sums` gets the information's lower triangle by class, with the gradient as its last column.
    """
    terms, values, own, loss = len(evidence), quads(evidence), quads(room), 0.0
    centred, errors, shares, totals = own[: terms + 1], own[-2], own[-1], quads(sums)
    truths, importances, came = labels
    for row, truth in enumerate(truths):
        softmax(quads(logits)[row], errors)
        for t in range(terms):
            centre = 0.0
            for quad in range(len(errors)):
                centre += values[t, row, quad] * errors[quad]
            for quad in range(len(errors)):
                centred[t, quad] = values[t, row, quad] - quad_sum(centre)
        for quad in range(len(errors)):
            shares[quad] = errors[quad]
        chance = to_errors(room[-2], truth, came)
        loss -= importances[row] * math.log(chance + math.exp(-MOST_LOSS))
        for quad in range(len(errors)):
            # Half expected and half observed, or a confident miss would take an unbounded step.
            error = importances[row] * errors[quad]
            share = max(importances[row] * shares[quad] - error / 2, 0.0)
            for t in range(terms + 1):
                totals[t, terms + 1, quad] += error * centred[t, quad]
                for u in range(t + 1):
                    totals[t, u, quad] += share * centred[t, quad] * centred[u, quad]
    return loss


@loop
def _newton(state: Any, classes: Ints, sums: Floats, kept: float, system: Floats) -> None:
    """Add `sums` to the information, keep that share of it, and step. `system` starts as zeros."""
    (weights, information, by_class), terms = state, len(system)
    for place, label in enumerate(classes):
        by_class[label, 1] += sums[terms, terms, place]
        for t in range(terms):
            by_class[label, 2 + t] += sums[terms, t, place]
            for u in range(terms):
                information[t, u] += sums[t, u, place] if u < t else sums[u, t, place]
    for own in by_class:
        for column in range(1, len(own)):
            own[column] *= kept
    # The biases are eliminated first, as in `Stack._reduced`, and then each weight in turn.
    for t in range(terms):
        for u in range(terms):
            information[t, u] = kept * information[t, u] + (1.0 - kept) * RIDGE * (t == u)
            system[t, u] = information[t, u]
        for place, label in enumerate(classes):
            follows = by_class[label, 2 + t] / (by_class[label, 1] + RIDGE)
            system[t, terms] += follows * sums[terms, -1, place] - sums[t, -1, place]
            for u in range(terms):
                system[t, u] -= follows * by_class[label, 2 + u]
    for pivot in range(terms):
        for t in range(terms):
            factor = system[t, pivot] / system[pivot, pivot] * (t != pivot)
            for u in range(terms + 1):
                system[t, u] -= factor * system[pivot, u]
    for t in range(terms):
        system[t, terms] /= system[t, t]
        weights[t] += system[t, terms]
    for place, label in enumerate(classes):
        pull = sums[terms, -1, place]
        for t in range(terms):
            pull += by_class[label, 2 + t] * system[t, terms]
        by_class[label, 0] -= pull / (by_class[label, 1] + RIDGE)

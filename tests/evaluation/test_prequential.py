import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.utils import shuffle

from streamnb import NaiveBayes
from streamnb.evaluation.prequential import Evaluation
from streamnb.evaluation.replay import Step
from streamnb.evaluation.report import Sample
from streamnb.files.chunk import Chunk, Origin
from streamnb.model.input import frames
from streamnb.model.options import Options

X, Y = shuffle(*load_wine(return_X_y=True), random_state=0)


def chunk(rows, labels, weights=()):
    numbers, events = range(1, len(labels) + 1), frames.events(np.array(rows, float))
    return Chunk(Origin("test"), events, numbers, numbers, [*map(str, labels)], weights, ())


def evaluated(events, block, cuts=(), options=None, **more):
    evaluation = Evaluation(options or Options(), block, **more)
    for start, stop in zip((0, *cuts), (*cuts, len(events)), strict=True):
        part = events[start:stop]
        evaluation.feed(Step(part, part, np.arange(len(part))))
    return evaluation.figures()


def test_each_block_is_predicted_before_it_is_learned():
    model, posteriors = NaiveBayes(), []
    for start in range(0, len(X), 32):
        if start:
            posteriors.extend(model.predict_proba_many(X[start : start + 32]))
        model.learn_many(X[start : start + 32], Y[start : start + 32])
    likelihood = np.array(posteriors)[np.arange(len(posteriors)), Y[32:]]

    figures = evaluated(chunk(X, Y), 32)
    assert (figures["rows"], figures["scored"]) == (178, 146)
    assert figures["accuracy"] == np.mean(np.argmax(posteriors, axis=1) == Y[32:])
    assert figures["log_loss"] == pytest.approx(-np.log(np.maximum(likelihood, 1e-6)).mean())


def test_no_digit_depends_on_how_the_stream_was_cut():
    assert evaluated(chunk(X, Y), 32, cuts=range(1, 178, 5)) == evaluated(chunk(X, Y), 32)


def test_the_baselines_know_only_earlier_labels():
    baselines = evaluated(chunk([[0]] * 6, "aabbba"), 2, cuts=(3,))["baselines"]
    assert baselines["majority"]["accuracy"] == 1 / 4  # It says a, a, a, a for b, b, b, a.
    assert baselines["repeat_last"]["accuracy"] == 2 / 4  # It says a, b, b, b.


def test_a_rival_scores_what_it_would_alone():
    compared = evaluated(chunk(X, Y), 32, compare=True)["compare"]
    alone = evaluated(chunk(X, Y), 32, options=Options(density="mixture"))
    assert list(compared) == ["auto", "gaussian", "mixture", "kde", "textbook"]
    assert compared["mixture"] == {key: alone[key] for key in ("accuracy", "log_loss", "ece")}
    assert len({each["log_loss"] for each in compared.values()}) == 5


def test_scoring_waits_for_an_event_with_weight():
    assert evaluated(chunk(X[:6], Y[:6], [0, 0, 0, 1, 1, 1]), 2)["scored"] == 2


def test_the_sample_is_bounded_and_spread_over_the_stream():
    sample = Sample()
    for start in range(0, 100_000, 10_000):
        sample.add(chunk(np.arange(start, start + 10_000)[:, None], "ab" * 5000))
    even, _ = sample.values("x0", "a")
    assert len(even) + len(sample.values("x0", "b")[0]) == 20_000
    assert not (even % 2).any()
    assert even.mean() == pytest.approx(50_000, rel=0.03)

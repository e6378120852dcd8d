from inspect import signature

import numpy as np
import pytest
from river import checks, datasets, evaluate, metrics, naive_bayes, preprocessing

from streamnb import Refused
from streamnb.model.options import Options
from streamnb.river import StreamNBClassifier


@pytest.mark.parametrize(
    "check", list(checks.yield_checks(StreamNBClassifier())), ids=lambda check: check.__name__
)
def test_rivers_own_checks_pass(check):
    check(StreamNBClassifier())


def test_the_parameters_are_the_models_options():
    adapter = StreamNBClassifier().clone()
    assert (
        Options(**{it: getattr(adapter, it) for it in signature(StreamNBClassifier).parameters})
        == Options()
    )
    assert {*signature(StreamNBClassifier).parameters} == {*Options.__struct_fields__}
    assert repr(adapter.clone({"density": "kde"}).model) == "NaiveBayes(density='kde')"


def test_progressive_validation_runs_and_beats_rivers_gaussian():
    def loss(model):
        return evaluate.progressive_val_score(datasets.Phishing(), model, metrics.LogLoss()).get()

    pipeline = preprocessing.StandardScaler() | StreamNBClassifier()
    assert loss(pipeline) < loss(naive_bayes.GaussianNB())


def test_labels_come_back_as_they_were_given():
    model = StreamNBClassifier(classes=[1, 2, 10])
    assert (model.predict_one({0: 1}), model.predict_proba_one({0: 1})) == (None, {})
    model.learn_one({0: 0}, 10)
    model.learn_one({0: 9}, 2, w=3)
    assert model.predict_one({0: 0}) == 10
    assert model.predict_proba_one({0: 0}).keys() == {1, 2, 10}
    assert model.model.class_counts == {"1": 0, "2": 3, "10": 1}


def test_a_numpy_column_number_names_the_same_feature_as_a_python_one():
    model = StreamNBClassifier()
    for x, y in [(0, "a"), (1, "a"), (5, "b"), (6, "b")]:
        model.learn_one({5: x}, y)
    assert model.predict_proba_one({np.int64(5): 6}) == model.predict_proba_one({5: 6})


def test_an_empty_event_is_passed_over_but_a_bad_value_is_refused():
    model = StreamNBClassifier()
    for x in range(16):
        model.learn_one({"x": x}, "a")
    model.learn_one({}, "b")
    assert model.predict_proba_one({}) == {"a": 1}
    for use in (model.predict_one, lambda x: model.learn_one(x, "a")):
        with pytest.raises(Refused, match="must be a number"):
            use({"x": "one"})


def test_the_first_releases_positions_and_pickles_still_work():
    model = StreamNBClassifier("auto", "gaussian", "silverman", 6, 512, 1.0, True, 1000, 7)
    assert (model.half_life, model.seed) == (1000, 7)
    del model.interactions, model.threshold
    assert model.clone().half_life == 1000

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.feature_selection import RFE
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from streamnb import HealthWarning, NaiveBayes, SettingsError
from streamnb.model.options import Options
from streamnb.sklearn import StreamNBClassifier

X, Y = load_wine(return_X_y=True)
TEXTBOOK = {"density": "gaussian", "calibrate": False, "smoothing": 0}


def waivers(estimator):
    if not estimator.calibrate:
        return {}
    why = (
        "The check shuffles the rows, and mixtures and calibration learn in order. "
        "The textbook setting, which has neither, passes."
    )
    return {f"check_sample_weight_equivalence_on_{kind}_data": why for kind in ("dense", "sparse")}


@parametrize_with_checks(
    [StreamNBClassifier(), StreamNBClassifier(**TEXTBOOK)], expected_failed_checks=waivers
)
def test_scikit_learns_own_checks_pass(estimator, check):
    check(estimator)


def test_the_parameters_are_the_models_options():
    assert Options(**StreamNBClassifier().get_params()) == Options()
    assert StreamNBClassifier().get_params().keys() == set(Options.__struct_fields__)


def test_it_works_in_a_pipeline_and_a_search():
    pipeline = make_pipeline(StandardScaler(), StreamNBClassifier())
    grid = {"streamnbclassifier__density": ["gaussian", "kde"]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=3, error_score="raise")
    assert np.mean(search.fit(X, Y).predict(X) == Y) > 0.95
    assert len(set(search.cv_results_["mean_test_score"])) == 2


def test_columns_follow_the_labels_own_order_rather_than_their_spelling():
    labels = np.array([2, 10, -1])[Y]
    ours = StreamNBClassifier(**TEXTBOOK).fit(X, labels)
    theirs = GaussianNB(var_smoothing=0).fit(X, labels)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-9)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X), strict=True)


def test_partial_fits_add_up_to_a_fit():
    parts = StreamNBClassifier().partial_fit(X[:30], Y[:30], classes=[0, 1, 2])
    assert parts.predict_proba(X[:1]).tolist() == [[1, 0, 0]]
    parts.partial_fit(X[30:], Y[30:])
    whole = StreamNBClassifier().fit(X, Y)
    np.testing.assert_array_equal(parts.predict_proba(X), whole.predict_proba(X))


def test_parameters_set_between_partial_fits_count_or_are_refused():
    X, y = load_wine(return_X_y=True)
    model = StreamNBClassifier("gaussian").partial_fit(X, y)
    model.set_params(threshold={2: 1e-30}).partial_fit(X, y)
    assert set(model.predict(X)) == {2}
    with pytest.raises(SettingsError, match="density is fixed"):
        model.set_params(density="kde").partial_fit(X, y)


def test_a_frame_of_mixed_types_teaches_what_it_teaches_the_library():
    frame = pd.DataFrame({"x": [1, np.nan, 5, 6], "card": [True, True, False, True]})
    for table in (frame, frame.assign(city=pd.Categorical(["a", "b", None, "b"]))):
        expected = NaiveBayes()
        expected.learn_many(table, list("aabb"))
        found = StreamNBClassifier().fit(table, list("aabb")).predict_proba(table)
        np.testing.assert_array_equal(found, expected.predict_proba_many(table))


def test_importances_follow_the_columns_and_put_an_id_below_the_amount():
    random = np.random.default_rng(0)
    y, (amount, weak, noise) = random.integers(2, size=2000), random.normal(size=(3, 2000))
    frame = pd.DataFrame({"weak": weak + y / 2, "noise": noise, "amount": amount + 3 * y})
    with pytest.warns(HealthWarning, match="feature 'id'"):
        fitted = StreamNBClassifier().fit(
            frame.assign(id=frame.index.map("r{}".format), no=None), y
        )
    weak, noise, amount, id_, empty = shares = fitted.feature_importances_
    assert amount > weak > max(noise, id_)
    assert (empty, shares.sum()) == (0, pytest.approx(1))
    assert RFE(StreamNBClassifier(), n_features_to_select=1).fit(frame, y).ranking_[2] == 1


def test_an_empty_row_gets_the_prior_but_a_bad_value_is_refused():
    model = StreamNBClassifier(**TEXTBOOK).fit([[0], [1], [2], [np.nan], [6]], [0, 0, 0, 1, 1])
    np.testing.assert_allclose(model.predict_proba([[np.nan]]), [[0.75, 0.25]])
    with pytest.raises(ValueError, match="row 1: feature 'x0' must be finite"):
        model.predict([[1], [np.inf]])


def test_costs_and_declared_classes_use_the_labels_own_type():
    model = StreamNBClassifier(classes=[0, 1, 2], costs={1: {0: 1e9, 2: 1e9}}, density="gaussian")
    model.fit([[0], [2], [1], [3]], [0, 0, 1, 1])
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.predict_proba([[0]]).argmax() == 0
    assert model.predict([[0]]).tolist() == [1]


def test_a_pickle_of_the_first_release_lacks_two_parameters_and_is_fitted_as_it_was():
    model = StreamNBClassifier()
    del model.interactions, model.threshold
    assert model.get_params()["interactions"] is False
    assert model.fit([[0], [1], [5], [6]], [0, 0, 1, 1]).predict([[5.5]]) == [1]


def test_the_textbook_model_has_gaussian_nbs_moments_and_joint_probabilities():
    ours, peer = StreamNBClassifier(**TEXTBOOK).fit(X, Y), GaussianNB(var_smoothing=0).fit(X, Y)
    for name in ("theta_", "var_", "class_prior_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(peer, name), rtol=1e-9)
    rows = np.r_[X, 10 * X[:5]]  # The last are so far out that posteriors round to 0.
    found, expected = ours.predict_joint_log_proba(rows), peer.predict_joint_log_proba(rows)
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_joint_probabilities_normalise_to_the_posteriors_of_any_model():
    frame = pd.DataFrame({"x": np.where(Y == 2, np.nan, X[:, 0]), "word": np.where(Y, "a", "b")})
    model = StreamNBClassifier().fit(frame, Y)
    joint = model.predict_joint_log_proba(frame)
    normalised = joint - np.logaddexp.reduce(joint, axis=1, keepdims=True)
    np.testing.assert_allclose(normalised, model.predict_log_proba(frame), atol=1e-9)
    assert not hasattr(model, "theta_")

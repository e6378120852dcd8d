"""Frames keep their types in every library, and wide sparse input needs little memory."""

import tracemalloc
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from streamnb import NaiveBayes, Refused, river, sklearn
from streamnb.model import engine
from tests.model.samples import accuracy, learned, opened

RANDOM = np.random.default_rng(0)
Y = RANDOM.integers(2, size=600)
CODES = np.where(RANDOM.random(600) < 0.9, Y, 2) + 3 * RANDOM.integers(4, size=600)
MIXED = pd.DataFrame(
    {
        "number": np.where(RANDOM.random(600) < 0.1, np.nan, Y + RANDOM.normal(size=600)),
        "whole": pd.array([None, *RANDOM.poisson(1 + Y[1:])], "Int64"),
        "flag": (RANDOM.random(600) < 0.2) ^ Y.astype(bool),
        "gappy flag": pd.array([None, *(Y[1:] > RANDOM.random(599) * 2)], "boolean"),
        "text": [None, *np.array(["EU", "NA", "SA"])[CODES[1:] % 3]],
        "code": pd.Categorical([None, *CODES[1:].astype(str)]),
        "wait": pd.to_timedelta([None, *RANDOM.integers(9000, size=599) + 2000 * Y[1:]], unit="ms"),
    }
)
LIBRARIES = {
    "pandas": lambda frame: frame,
    "pandas on arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "arrow": pa.table,
}
every_library = pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)


@every_library
def test_every_library_gives_the_same_model_with_the_frames_own_types(convert):
    model = learned(convert(MIXED), convert(pd.DataFrame({"y": Y})))
    assert model.__getstate__() == learned(MIXED, Y).__getstate__()
    features = {feature.name: feature for feature in opened(model).summary().features}
    counted = {name for name, feature in features.items() if feature.family == "categorical"}
    assert counted == {"flag", "gappy flag", "text", "code"}
    assert features["wait"].classes["0"].mean == pytest.approx(4.5, abs=0.5)
    expected = model.predict_proba_many(MIXED.to_dict("records"))
    np.testing.assert_array_equal(model.predict_proba_many(convert(MIXED)), expected)


@every_library
def test_the_adapters_fit_on_pandas_and_score_any_frame(convert):
    expected = learned(MIXED, Y).predict_proba_many(MIXED)
    fitted = sklearn.StreamNBClassifier().fit(MIXED, Y)
    np.testing.assert_array_equal(fitted.predict_proba(convert(MIXED)), expected)
    fitted.fit(convert(MIXED), Y)
    np.testing.assert_array_equal(fitted.predict_proba(MIXED), expected)

    streamed = river.StreamNBClassifier()
    assert pa.array(streamed.predict_many(convert(MIXED))).null_count == len(Y)
    assert streamed.predict_proba_many(convert(MIXED)).shape[1] == 0
    streamed.learn_many(MIXED, pd.Series(Y))
    posteriors = streamed.predict_proba_many(convert(MIXED))
    assert type(posteriors) is type(convert(MIXED))
    np.testing.assert_array_equal(np.asarray(posteriors), expected)
    assert np.asarray(streamed.predict_many(convert(MIXED))).tolist() == expected.argmax(1).tolist()


def test_lazy_frames_batches_and_bare_arrays_keep_their_names_and_types():
    frame = MIXED.assign(at=pd.date_range("2026", periods=600, freq="47min", tz="Asia/Tokyo"))
    batch, expected = pa.record_batch(frame), learned(frame, Y).__getstate__()
    arrays = [{name: frame[name].array for name in frame}, {name: batch[name] for name in frame}]
    for table in (pl.from_pandas(frame).lazy(), batch, *arrays):
        assert learned(table, Y).__getstate__() == expected
    assert sklearn.StreamNBClassifier().fit(batch, Y).model_.__getstate__() == expected


@pytest.mark.parametrize("convert", [np.array, lambda rows: [[Decimal(n)] for [n] in rows]])
def test_codes_too_long_for_a_float_stay_apart(convert):
    model = learned(convert([[2**60 + int(y)] for y in Y]), Y, features={"x0": "categorical"})
    assert accuracy(model, {"x0": [str(2**60 + int(y)) for y in Y]}, Y) == 1


@pytest.mark.parametrize(("dtype", "kind"), [("boolean", bool), ("Int64", np.int64)])
def test_the_adapters_take_nullable_labels_and_classes_in_an_array(dtype, kind):
    y, X = pd.Series(Y).astype(dtype), MIXED[["number"]].set_axis([0], axis=1)
    classes = np.unique(Y.astype(kind))
    eager = sklearn.StreamNBClassifier(classes=classes, threshold={classes[1]: 1e-9})
    for labels in (y, y.array, y.to_frame()):
        predictions = eager.fit(X, labels).predict(X)
        assert (predictions.dtype, predictions.all()) == (kind, True)

    streamed = river.StreamNBClassifier(classes=classes)
    streamed.learn_many(X, y)
    assert streamed.predict_proba_one({0: 3})[1] > 0.8
    with pytest.raises(Refused, match="must be a data frame"):
        streamed.predict_many(X.to_numpy())


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.table], ids=["pandas", "arrow"])
def test_whole_numbers_of_a_categorical_dtype_are_categories(convert):
    codes = RANDOM.integers(10_000, 10_200, 4000)
    labels = RANDOM.integers(2, size=20_000)[codes]
    model = learned(convert(pd.DataFrame({"postcode": pd.Categorical(codes)})), labels)
    assert accuracy(model, {"postcode": codes}, labels) == 1
    assert model.health() == []


@pytest.mark.parametrize("unit", ["D", "h", "s", "ms", "us", "ns"])
def test_a_duration_of_any_unit_is_seconds(unit):
    days = Y * 5 + CODES % 3
    spans = days.astype("m8[D]").astype(f"m8[{unit}]")
    spans[3] = np.timedelta64("NaT")
    seconds = np.where(np.isnat(spans), np.nan, days * 86_400.0)
    expected = learned({"x0": seconds, "k": CODES}, Y)
    for column in (spans, list(spans), pd.Series(spans), list(pd.Series(spans))):
        assert learned({"x0": column, "k": CODES}, Y).__getstate__() == expected.__getstate__()
    assert expected.predict_one({"x0": timedelta(days=6)}) == "1"


def test_a_masked_value_is_missing():
    masked = np.ma.masked_equal(np.c_[Y, CODES], 2)
    expected = learned(masked.astype(float).filled(np.nan), Y)
    assert learned(masked, Y).__getstate__() == expected.__getstate__()


def test_intervals_are_categories():
    frame = pd.DataFrame({"band": pd.cut(Y + 0.1 * (CODES % 3), 4)})
    model = learned(frame, Y)
    assert accuracy(model, frame, Y) == accuracy(model, frame.to_dict("records"), Y) == 1


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
@pytest.mark.parametrize("dtype", [float, int])
def test_the_gaps_of_a_sparse_matrix_are_zeros(kind, dtype):
    dense = np.c_[Y, RANDOM.poisson(0.2, (600, 3))].astype(dtype)
    model = learned(kind(dense), Y[:, None])
    assert model.__getstate__() == learned(dense, Y).__getstate__()
    assert accuracy(model, kind(dense), Y) == 1


def test_a_sparse_matrix_that_is_too_wide_is_refused_before_it_is_made_dense():
    with pytest.raises(Refused, match="X has 1048576 columns"):
        learned(sparse.csr_array((600, 2**20)), Y)


@pytest.mark.slow
@pytest.mark.parametrize("container", ["dicts", "matrix"])
def test_long_sparse_input_is_learned_in_bounded_memory_or_not_at_all(container, monkeypatch):
    monkeypatch.setattr(engine, "ENCODED_BYTES", 2**22)
    length, width = 30_000, 300  # 72 MB if dense.
    places, numbers = np.arange(length) % width, RANDOM.normal(size=length)
    X = sparse.csr_array((numbers, (np.arange(length), places)))
    if container == "dicts":
        X = [{f"x{place}": x} for place, x in zip(places, numbers.tolist(), strict=True)]
    labels, model = (
        RANDOM.integers(2, size=length).tolist(),
        NaiveBayes("gaussian", calibrate=False),
    )
    model.learn_many(X[:10], labels[:10])
    before = model.__getstate__()
    with pytest.raises(Refused, match=f"row {length - 1}: "):
        model.learn_many(X, [*labels[1:], None])
    assert model.__getstate__() == before
    tracemalloc.start()
    model.learn_many(X, labels)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 25e6
    assert sum(model.class_counts.values()) == length + 10


def test_a_row_of_a_frame_with_numbered_columns_is_read_as_the_frame_is():
    frame, model = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3))), NaiveBayes()
    model.learn_many(frame, frame[0] > 0)
    found = [*model.predict_proba_one(frame.iloc[0]).values()]
    np.testing.assert_allclose(found, model.predict_proba_many(frame)[0])


def test_times_that_span_summer_time_are_known_again_in_utc():
    labels, days = np.arange(600) % 2, np.random.default_rng(0).integers(365, size=600)
    local = pd.Timestamp("2025-01-01 10:00") + pd.to_timedelta(24 * days + 5 * labels, "h")
    times, model = local.tz_localize("America/New_York"), NaiveBayes()
    model.learn_many({"at": times}, labels)
    assert (model.predict_many({"at": times.tz_convert("UTC")}) == labels.astype(str)).mean() > 0.95

"""Dates, codes and frames' types in a file give the model that the library makes of them."""

import json

import numpy as np
import pandas as pd
import pytest

from streamnb import NaiveBayes
from tests.harness.commands import invoke
from tests.model.samples import learned

pytestmark = pytest.mark.filterwarnings("ignore::streamnb.HealthWarning")
TIMES = pd.date_range("2015-12-01", periods=400, freq="127min")
LABELS = np.where(TIMES.day_of_week >= 5, "weekend", "weekday")
HISTORY = '[history]\ntime = "x"\n{}\n[history.features.gap]\nstatistic = "since_last"\nby = "k"\n'


@pytest.fixture
def train(tmp_path):
    def run(columns, *flags, kind="csv", labels=LABELS):
        frame, path = pd.DataFrame(columns | {"label": labels[: len(columns["x"])]}), tmp_path / "f"
        getattr(frame, f"to_{kind}")(path, index=False)
        code, _, said = invoke("train", path, "-o", tmp_path / "m.snb", *flags)
        return said if code else NaiveBayes.load(tmp_path / "m.snb")

    return run


def assert_alike(model, expected, events):
    assert isinstance(model, NaiveBayes), model
    found = model.predict_proba_many(events)
    np.testing.assert_array_equal(found, expected.predict_proba_many(events))


@pytest.mark.parametrize(
    "spelling", ["%d/%m/%Y %H:%M", "%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M %p", "%d %b %Y %H:%M"]
)
def test_a_later_date_tells_the_order_and_the_model_keeps_it(
    train, spelling, tmp_path, monkeypatch
):
    monkeypatch.setattr("streamnb.files.chunk.MOST_ROWS", 50)  # The first 13th is in the third.
    texts, expected = TIMES.strftime(spelling), learned({"x": TIMES}, LABELS)
    assert_alike(model := train({"x": texts}), expected, {"x": TIMES})
    assert model.predict_many({"x": texts[:100]}).tolist() == LABELS[:100].tolist()
    pd.DataFrame({"x": texts[:100]}).to_csv(tmp_path / "next.csv", index=False)
    lines = invoke("score", tmp_path / "next.csv", "-m", tmp_path / "m.snb").out.splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == LABELS[:100].tolist()


@pytest.mark.parametrize("spelling", ["%d/%m/%Y %H:%M", "%m.%d.%Y %H:%M", "%d/%m/%y %H:%M"])
def test_dates_that_nothing_tells_stop_and_the_option_reads_them(train, spelling):
    columns = {"x": TIMES[:130].strftime(spelling)}
    assert "line 2: feature 'x' must be a time" in (said := train(columns))
    assert "time_formats" in said
    model = train(columns, "--time-formats", f"x={spelling}")
    assert_alike(model, learned({"x": TIMES[:130]}, LABELS[:130]), {"x": TIMES})


def test_a_format_may_be_given_where_the_file_would_tell(train):
    model = train({"x": TIMES.strftime("%d/%m/%Y %H:%M")}, "--time-formats", "x=%d/%m/%Y %H:%M")
    assert_alike(model, learned({"x": TIMES}, LABELS), {"x": TIMES})


@pytest.mark.parametrize(
    ("column", "time_format"),
    [
        (TIMES.strftime("%Y%m%d%H%M%S"), "%Y%m%d%H%M%S"),
        (TIMES.strftime("%Y%m%d%H%M"), "%Y%m%d%H%M"),
        ((TIMES - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1), "spreadsheet"),
        (TIMES.strftime("%d/%m/%Y %H:%M"), None),
        (TIMES.as_unit("us").asi8, None),
        (TIMES.as_unit("ns").asi8, None),
    ],
)
def test_a_historys_times_are_read_rightly_or_stop(train, tmp_path, column, time_format):
    columns, config = {"x": column, "k": "one"}, tmp_path / "job.toml"
    config.write_text(HISTORY.format(""))
    if time_format:
        assert "time_format" in train(columns, "-c", config)
        config.write_text(HISTORY.format(f"time_format = {time_format!r}"))
    assert isinstance(train(columns, "-c", config), NaiveBayes)
    features = json.loads(invoke("inspect", tmp_path / "m.snb", "--json").out)["features"]
    [gap] = [each for each in features if each["name"] == "gap"]
    assert gap["classes"]["weekday"]["mean"] == pytest.approx(127 * 60)


def test_dates_with_hours_do_not_pass_for_seconds(train, tmp_path):
    columns, config = {"x": TIMES.strftime("%Y%m%d%H"), "k": "one"}, tmp_path / "job.toml"
    config.write_text(HISTORY.format(""))
    assert "look like dates with hours" in train(columns, "-c", config)
    config.write_text(HISTORY.format('time_format = "%Y%m%d%H"'))
    assert isinstance(train(columns, "-c", config), NaiveBayes)


@pytest.mark.parametrize("unit", ["ns", "us", "ms"])
def test_a_frames_types_come_back_from_parquet(train, unit):
    is_weekend = LABELS == "weekend"
    columns = {
        "x": pd.to_timedelta(np.arange(400) % 9 + 6 * is_weekend, "s").as_unit(unit),
        "at": TIMES.tz_localize("Asia/Tokyo"),
        "code": pd.Categorical(np.arange(400) % 5 * 10 + is_weekend),
    }
    frame = pd.DataFrame(columns)
    assert_alike(train(columns, kind="parquet"), learned(frame, LABELS), frame)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("lettered", ["A/5 2117{}", "SW{}A", "more"])
def test_codes_that_are_mostly_digits_are_categories(train, lettered, is_sorted):
    codes = [f"00{n % 30}" if n % 4 else lettered.format(n % 30) for n in range(1, 401)]
    codes = sorted(codes) if is_sorted else codes
    labels = np.array(["ab"[code[-1] in "135e"] for code in codes])
    expected = learned({"x": codes}, labels, features={"x": "categorical"})
    assert_alike(train({"x": codes}, labels=labels), expected, {"x": codes})

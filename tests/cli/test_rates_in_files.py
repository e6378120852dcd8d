"""Rates, keys and provisional labels in `train`, `evaluate` and `score`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from streamnb import History, NaiveBayes
from streamnb.cli.reading import LabelledFile
from streamnb.configuration import load_settings
from streamnb.files.options import FileOptions
from tests.harness.commands import invoke

START, COUNT = 1_772_420_000, 1500
DRAW = np.random.default_rng(0)
SHOPS = DRAW.integers(0, 20, COUNT)
ROWS = pd.DataFrame(
    {
        "time": START + 60 * np.arange(COUNT),
        "shop": [f"s{n}" for n in SHOPS],
        "till": [f"t{n}" for n in DRAW.integers(0, 20, COUNT)],
        "amount": DRAW.normal(50, 5, COUNT).round(2),
        "known": START + 60 * np.arange(COUNT) + DRAW.integers(1, 7200, COUNT) + 0.5,
        "label": np.where(DRAW.random(COUNT) < np.where(SHOPS < 3, 0.7, 0.03), "bad", "ok"),
    }
)
TABLE = {"time": "time", "keys": ["shop", "till"], "rates_of": ["bad"], "drop": ["shop", "till"]}
LATE = ("--label-time", "known")

pytestmark = pytest.mark.usefixtures("in_folder")


def run(command, *flags, rows=ROWS, **changes):
    rows.to_csv("f.csv", index=False)
    lines = (f"{key} = {json.dumps(it)}\n" for key, it in (TABLE | changes).items())
    Path("job.toml").write_text("[history]\n" + "".join(lines))
    return invoke(command, "f.csv", "-c", "job.toml", *flags)


def posteriors(*flags, rows=ROWS):
    code, _, err = run("evaluate", "--predictions", "out", *flags, rows=rows)
    assert code == 0, err
    return [json.loads(line)["posteriors"] for line in Path("out").read_text().splitlines()]


def test_train_learns_what_the_library_does_and_score_goes_on_from_all_its_labels():
    history, model = History(**TABLE), NaiveBayes()
    past, events = ROWS[:1300], ROWS.drop(columns=["known", "label"])
    history.label_many(past, past.label, past.known)
    extended, order = history.extend_many(events), past.known.argsort(kind="stable")
    model.learn_many(extended.iloc[order], past.label.iloc[order])
    assert run("train", "-o", "m.snb", *LATE, rows=past)[0] == 0
    events[1300:].to_csv("later.csv", index=False)
    code, out, err = invoke("score", "later.csv", "-m", "m.snb")
    assert code == 0, err
    found = [json.loads(line)["posteriors"]["bad"] for line in out.splitlines()]
    # The saved past counts every label of the file, so the two agree once the last has arrived.
    assert past.known.max() < ROWS.time[1420]
    expected = model.predict_proba_many(extended[1420:])[:, 0]
    np.testing.assert_allclose(found[120:], expected, atol=1e-3)


@pytest.mark.parametrize("order", ["arrival", "event", "provisional"])
def test_changing_a_label_changes_no_posterior_before_it_arrives(order):
    """Provisional labels wait as all of the file's real ones did, so there the delay is fixed."""
    late = ("--label-delay", "7200s", "--ignore", "known") if order == "provisional" else LATE
    flags = (*late, "--default-label", "ok", "--window", "3h", "--label-order", order)
    row = ROWS[600:].known.sub(ROWS.time).idxmax()
    changed = ROWS.copy()
    changed.loc[row, "label"] = "ok" if ROWS.label[row] == "bad" else "bad"
    expected, found = posteriors(*flags), posteriors(*flags, rows=changed)
    later = int((ROWS.time > ROWS.known[row]).sum())
    assert found[:-later] == expected[:-later]
    assert found != expected


def test_changing_a_label_changes_no_rate_before_it_arrives_though_it_moves_the_lags():
    def rates(rows):
        rows.to_csv("f.csv", index=False)
        given = {"history": TABLE, "default_label": "ok", "window": "3h"}
        given["mapping"] = {"label_time": "known"}
        file = LabelledFile("f.csv", FileOptions(), load_settings(None, {}, given), None)
        found = (row for step in file.steps("Reading") for row in step.events.rows())
        return [repr(row["shop.bad_rate"]) for row in found]

    changed, row = ROWS.copy(), ROWS[600:][ROWS.label[600:] == "bad"].index[0]
    changed.loc[row, "label"] = "ok"
    expected, found, later = rates(ROWS), rates(changed), (ROWS.time > ROWS.known[row]).sum()
    assert found[:-later] == expected[:-later]
    assert found != expected


def test_a_provisional_label_and_its_replacement_count_as_one_event():
    flags = ("--default-label", "ok", "--label-order", "provisional")
    code, out, err = run("train", "-o", "m.snb", *LATE, *flags)
    assert code == 0, err
    counts, given = NaiveBayes.load("m.snb").class_counts, ROWS.label.value_counts()
    assert f"Learned {sum(counts.values()):,.0f} events" in out
    assert counts["bad"] == given["bad"]
    assert given["ok"] - 5 < counts["ok"] <= given["ok"]  # The last few may still be waiting.


def test_evaluate_shows_what_each_key_is_worth():
    figures = json.loads(run("evaluate", "--json", "--positive", "bad", *LATE)[1])
    without = {key: it["average_precision"] for key, it in figures["shuffled_keys"].items()}
    assert without["shop"] < figures["average_precision"] / 2
    assert without["till"] == pytest.approx(figures["average_precision"], abs=0.05)
    assert "with shop shuffled" in run("evaluate", *LATE)[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rates_of": ["Bad"]}, "no label so far is 'Bad'"),
        ({"keys": ["shop", "ref"]}, "no value of the key 'ref' has come twice"),
        ({"keys": list("abcdefghi")}, "keys may have at most 8"),
        ({"time": "when"}, "'when'"),
    ],
)
def test_a_history_that_does_not_fit_the_file_stops_with_the_cause(changes, message):
    code, _, err = run("train", "-o", "m.snb", rows=ROWS.assign(ref=range(2, COUNT + 2)), **changes)
    assert code != 0
    assert message in err
    assert not Path("m.snb").exists()

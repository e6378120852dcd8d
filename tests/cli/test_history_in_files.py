"""The [history] table in the file commands."""

import json

import pytest

from streamnb import History, NaiveBayes
from tests.harness.commands import invoke, write_csv
from tests.history.samples import FEATURES, payments

TABLE = """
[history]
time = "time"
drop = ["card", "time"]
[history.features]
recent = { statistic = "count", by = "card", half_life = "1h" }
gap = { statistic = "since_last", by = "card" }
usual = { statistic = "deviation", of = "amount", by = "card", log = true }
here = { statistic = "count", by = ["card", "country"] }
"""
COLUMNS = ["time", "card", "country", "amount"]
# Card numbers that differ only in digits that a float would lose.
EVENTS = [
    event | {"card": 4 * 10**18 + int(event["card"][5:])}
    for event in payments(400)
    if "card" in event
]
EXTENDED = History(time="time", features=FEATURES, drop=["card", "time"]).extend_many(EVENTS)
LABELS = ["soon" if (event["gap"] or 1e9) < 800 else "later" for event in EXTENDED]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "history.toml").write_text(TABLE)
    rows = ([*map(event.get, COLUMNS), label] for event, label in zip(EVENTS, LABELS, strict=True))
    return write_csv(tmp_path / "payments.csv", [[*COLUMNS, "label"], *rows])


def test_train_and_score_give_what_the_library_does(file):
    assert invoke("train", file, "-c", "history.toml", "-o", "model.snb").code == 0
    model = NaiveBayes()
    model.learn_many(EXTENDED, LABELS)
    code, out, err = invoke("score", file, "-c", "history.toml", "-m", "model.snb", "--exact")
    assert (code, err) == (0, "")
    found = [json.loads(line)["posteriors"]["soon"] for line in out.splitlines()]
    assert found == pytest.approx(model.predict_proba_many(EXTENDED)[:, 1])


def test_evaluate_shows_what_history_is_worth(file):
    raw, extended = (
        json.loads(invoke("evaluate", file, "--json", *more).out)["accuracy"]
        for more in ([], ["-c", "history.toml"])
    )
    assert raw < 0.7 < 0.85 < extended


def test_a_bad_time_stops_at_its_line(file):
    lines = file.read_text().splitlines()
    lines[100] = "noon" + lines[100][10:]
    file.write_text("\n".join(lines))
    code, _, err = invoke("train", file, "-c", "history.toml", "-o", "model.snb")
    assert (code, "line 101: feature 'time' must be a time, got 'noon'" in err) == (2, True)


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        (TABLE.replace('time = "time"', ""), [], "'recent' needs each event's time"),
        (TABLE, ["--ignore", "card"], "use its drop instead of --ignore"),
        (TABLE.replace('"count"', '"median"'), [], "setting history.features"),
    ],
)
def test_a_table_that_cannot_work_is_refused(file, tmp_path, table, flags, message):
    (tmp_path / "history.toml").write_text(table)
    code, _, err = invoke("evaluate", file, "-c", "history.toml", *flags)
    assert (code, message in err) == (2, True), err


def test_a_misspelt_key_is_named(file, tmp_path, caplog):
    (tmp_path / "history.toml").write_text(TABLE.replace('"country"', '"contry"'))
    err = invoke("evaluate", file, "-c", "history.toml").err
    assert "there is no column for 'contry'" in err + caplog.text

"""`train` and `evaluate` learn each label only from its time on."""

import json
import random
from pathlib import Path

import pytest

from streamnb import NaiveBayes
from tests.harness.commands import invoke, write_csv

START, HOUR = 1_772_420_000, 3600
DRAW = random.Random(0)
# An event a minute, whose label takes up to three hours.
ROWS = [
    {"id": f"e{n}", "time": START + 60 * n, "x": round(DRAW.gauss(2 * (n % 5 == 0)), 3)}
    | {"known": START + 60 * n + DRAW.randrange(3 * HOUR) + 0.5, "label": "ab"[n % 5 > 0]}
    for n in range(400)
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(ROWS)


def save(rows):
    return write_csv(Path("f.csv"), [rows[0].keys(), *(row.values() for row in rows)])


def learned(rows):
    model = NaiveBayes()
    model.learn_many([{"x": row["x"]} for row in rows], [row["label"] for row in rows])
    return model


def trained(*flags):
    code, _, err = invoke("train", "f.csv", "--ignore", "time", "-o", "m.snb", *flags)
    assert code == 0, err
    return NaiveBayes.load("m.snb")


def assert_alike(model, other):
    assert model.class_counts == other.class_counts
    assert model.predict_proba_one({"x": 1}) == other.predict_proba_one({"x": 1})


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_an_event_is_scored_with_just_the_labels_that_came_before_it(tmp_path, is_shuffled):
    save(random.Random(1).sample(ROWS, len(ROWS)) if is_shuffled else ROWS)
    flags = "--label-time", "known", "--ignore", "time", "--block", 1, "--predictions", "p.jsonl"
    assert "Labels were taken to come at 'known'" in invoke("evaluate", "f.csv", *flags).out
    lines = [*map(json.loads, (tmp_path / "p.jsonl").read_text().splitlines())]
    first = min(row["known"] for row in ROWS)
    assert [it["id"] for it in lines] == [row["id"] for row in ROWS if row["time"] > first]
    for line in lines[::40]:
        row = ROWS[int(line["id"][1:])]
        before = sorted(
            (it for it in ROWS if it["known"] < row["time"]), key=lambda it: it["known"]
        )
        assert line["posteriors"] == pytest.approx(learned(before).predict_proba_one(row))


def test_without_a_flag_the_output_says_that_labels_came_at_once():
    assert "Labels were taken to come at once" in invoke("evaluate", "f.csv").out


def test_a_delay_holds_back_every_label():
    flags = "--label-delay", "2h", "--ignore", "known", "--block", 1, "--json"
    assert json.loads(invoke("evaluate", "f.csv", *flags).out)["scored"] == 400 - 121


def test_a_label_past_the_window_is_lost_and_that_is_said():
    outcome = invoke("train", "f.csv", "--label-time", "known", "--window", "1h", "-o", "m.snb")
    late = sum(row["known"] - row["time"] > HOUR for row in ROWS)
    assert f"{late} labels came over 1h" in outcome.err
    assert f"Learned {400 - late} events" in outcome.out


@pytest.mark.parametrize("order", ["arrival", "event"])
def test_default_labels_come_when_the_window_closes(order):
    save([row | {"known": ""} if row["label"] == "b" else row for row in ROWS])
    due = []
    for row in ROWS:
        is_joined = row["label"] == "a" and row["known"] - row["time"] <= 2 * HOUR
        time = row["known"] if is_joined and order == "arrival" else row["time"] + 2 * HOUR + 60
        due.append((time, row | {"label": "a" if is_joined else "b"}))
    flags = "--label-time", "known", "--window", "2h", "--default-label", "b"
    expected = learned([row for _, row in sorted(due, key=lambda pair: pair[0])])
    assert_alike(trained(*flags, "--label-order", order), expected)


@pytest.mark.parametrize("order", ["arrival", "provisional"])
def test_a_sample_of_the_default_labels_stands_for_all(order):
    flags = "--label-time", "known", "--default-label", "b", "--label-order", order
    flags += "--default-sample", 0.25
    counts = trained(*flags).class_counts
    assert counts == {"a": 80, "b": pytest.approx(320, rel=0.3)}
    events = int(invoke("train", "f.csv", "-o", "m.snb", *flags).out.split()[1])
    assert 140 < events < 220


def test_a_delay_beyond_the_default_window_widens_it():
    assert_alike(trained("--label-delay", "14d", "--ignore", "known"), learned(ROWS))


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({"known": "soon"}, "--label-time known", "line 9: feature 'known' must be a time"),
        ({"known": START}, "--label-time known", "line 9: the label's time is 420 seconds before"),
        ({"known": ""}, "--label-time known", "or --default-label b"),
        ({"time": ""}, "--label-delay 1h", "line 9: the time 'time' is missing"),
        ({}, "--label-time nowhere", "no column 'nowhere'"),
        ({}, "--label-delay 1h --time sent", "no one column 'sent'"),
        ({}, "--label-delay 3h --window 1h", "no label comes within the window"),
        ({}, "--label-delay 1h --label-time known", "not both"),
    ],
)
def test_a_bad_time_stops_with_its_cause_and_changes_nothing(tmp_path, change, flags, cause):
    save([*ROWS[:7], ROWS[7] | change, *ROWS[8:]])
    for command in ("train", "-o"), ("evaluate", "--predictions"):
        code, out, err = invoke(command[0], "f.csv", command[1], "out", *flags.split())
        assert (code, out, cause in err) == (2, "", True), err
    assert [path.name for path in tmp_path.iterdir()] == ["f.csv"]


def test_labels_of_one_instant_are_learned_alike_wherever_the_chunks_are_cut(monkeypatch):
    save([row | {"known": START + 7 * HOUR} for row in ROWS])
    flags = "--label-time", "known", "--default-label", "b", "--default-sample", 0.5
    whole = trained(*flags)
    monkeypatch.setattr("streamnb.files.chunk.MOST_ROWS", 150)
    assert_alike(trained(*flags), whole)


def test_codes_stay_categories_when_sorting_brings_their_digits_to_the_front(monkeypatch):
    monkeypatch.setattr("streamnb.files.chunk.MOST_ROWS", 100)
    rows = [row | {"x": f"A{n}" if n > 300 and n % 2 else n} for n, row in enumerate(ROWS)]
    save([rows[-2], *reversed(rows[:-2])])
    flags = "--label-time", "known", "--ignore", "time", "-o", "m.snb"
    assert "0 numeric and 1 categorical" in invoke("train", "f.csv", *flags).out

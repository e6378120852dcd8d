"""Where a [history] table or a rule for late labels meets another way to read a file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from streamnb import History
from tests.harness.commands import invoke

KEYS = '[history]\ntime = "time"\nkeys = ["card"]\n'
DRAW = np.random.default_rng(0)
ROWS = pd.DataFrame({"time": pd.date_range("2025-01-01", periods=600, freq="h")})
ROWS["card"], ROWS["x"] = DRAW.choice([*"abcdefgh"], 600), DRAW.normal(size=600).round(2)
ROWS["zip"] = DRAW.choice(["01001", "01002"], 600)
ROWS["label"] = np.where(DRAW.random(600) < np.where(ROWS.zip == "01001", 0.3, 0), "fraud", "fine")

pytestmark = pytest.mark.usefixtures("in_folder")


def run(command, job, *flags, rows=ROWS, **saving):
    rows.to_csv("rows.csv", index=False, **saving)
    Path("job.toml").write_text(job)
    last = ("-o", "m.snb") if command == "train" else ("--json",)
    return invoke(command, "rows.csv", "-c", "job.toml", *flags, *last)


def scored(text, name, *flags):
    Path(name).write_text(text)
    code, out, _ = invoke("score", name, "-m", "m.snb", "--exact", *flags)
    assert code == 0
    return [json.loads(line)["posteriors"]["fraud"] for line in out.splitlines()]


def test_codes_that_the_history_took_for_numbers_are_scored_as_they_were_learned():
    job = 'features = { zip = "categorical" }\n' + KEYS
    assert run("evaluate", job, "--holdout", "50%", "--predictions", "held.jsonl").code == 0
    held = map(json.loads, Path("held.jsonl").read_text().splitlines())
    assert run("train", job, rows=ROWS[:300]).code == 0
    found = scored(ROWS[300:].to_csv(index=False), "later.csv")
    assert found == pytest.approx([each["posteriors"]["fraud"] for each in held])


def test_an_event_may_lack_a_category_that_the_history_chose():
    assert run("train", KEYS, rows=ROWS.assign(shop=["a", "b", "c"] * 200)).code == 0
    assert len(scored('{"time": "2025-03-01T10:00Z", "card": "a", "x": 1}', "one.jsonl")) == 1


def test_the_job_keeps_the_files_order_of_day_and_month():
    assert run("train", KEYS + 'drop = ["time"]', date_format="%d/%m/%Y %H:%M").code == 0
    spelled = [f"time,card\n{time} 10:00,a\n" for time in ("02/03/2025", "2025-03-02")]
    assert scored(spelled[0], "one.csv") == scored(spelled[1], "one.csv")


def test_the_format_of_the_historys_time_is_the_models_too():
    jobs = KEYS + 'time_format = "%Y%m%d%H"', 'time_formats = { time = "%Y%m%d%H" }\n' + KEYS
    found, expected = (run("evaluate", job, date_format="%Y%m%d%H") for job in jobs)
    assert (found.code, found.out) == (0, expected.out)


def test_a_dropped_name_finds_its_column_or_stops_the_command():
    assert run("train", KEYS + 'drop = ["ZIP"]').code == 0
    assert "zip" not in invoke("inspect", "m.snb").out.lower()
    assert "no column for 'zpi'" in run("train", KEYS + 'drop = ["zpi"]').err
    assert "another spelling" in run("train", KEYS + 'drop = ["Card"]').err


def test_rows_without_ids_are_no_repeats_of_another_files_rows():
    job = '[history.features]\nn = { statistic = "count", by = "zip" }'
    assert run("train", job).code == 0
    scored(ROWS.to_csv(index=False), "more.csv", "--save-history", "more.snbh")
    counted = History.load("more.snbh").extend_one({"zip": "01001"})["n"]
    assert counted == 2 * (ROWS.zip == "01001").sum()


def test_a_default_label_is_no_class_of_its_own_by_a_spelling():
    late = "--label-delay", "3h", "--default-label"
    assert "would be two classes" in run("evaluate", "", *late, "Fine").err
    found = run("evaluate", '[mapping]\naliases = { fine = "ok" }', *late, "fine")
    assert [*json.loads(found.out)["classes"]] == ["fraud", "ok"]


def test_the_majority_baseline_allows_for_sampled_defaults():
    late = "--label-delay", "3h", "--default-label", "fine", "--default-sample", "0.1"
    majority = json.loads(run("evaluate", "", *late).out)["baselines"]["majority"]
    assert majority["accuracy"] > 0.75


@pytest.mark.parametrize("missing", ["", "NaN"])
def test_a_missing_value_gives_way_to_the_next_path_and_ignore_spares_a_named_feature(missing):
    job = '[mapping]\nfeatures = "."\nnamed = { y = ["new", "x"] }\nignore = ["y", "time", "zip"]'
    assert run("train", job, rows=ROWS.assign(x=ROWS.x + (ROWS.label == "fraud"))).code == 0
    found = scored(f"card,new,x\na,{missing},3\na,3,0\na,0,0\n", "three.csv")
    assert found[0] == found[1] > found[2]

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from streamnb import NaiveBayes
from tests.harness.commands import invoke

COUNT, DRAW = 3000, np.random.default_rng(0)
TIMES = pd.Timestamp("2026-03-01") + pd.to_timedelta(600 * np.arange(COUNT), "s")
CARDS = DRAW.integers(0, 600, COUNT)
IS_BAD = DRAW.random(COUNT) < np.where(CARDS < 60, 0.8, 0.01)
ROWS = pd.DataFrame(
    {
        "ref": [f"p-{n}" for n in range(COUNT)],
        "at": TIMES,
        "cardId": CARDS,
        "branch": DRAW.choice(40, COUNT, p=DRAW.dirichlet(np.ones(40))) + 2,
        "online": DRAW.choice(["yes", "no"], COUNT),
        "items": DRAW.poisson(6, COUNT),
        "amount": DRAW.gamma(2, 20, COUNT).round(2),
        "settled": (TIMES + pd.Timedelta("150min")).where(IS_BAD),
        "outcome": np.where(IS_BAD, "fraud", "fine"),
    }
)

pytestmark = pytest.mark.usefixtures("in_folder")


def init(*flags, rows=ROWS):
    rows.to_csv("f.csv", index=False)
    return invoke("init", "f.csv", "--label", "outcome", *flags)


def job(*flags, rows=ROWS):
    code, out, err = init(*flags, rows=rows)
    assert code == 0, err
    return tomllib.loads(out)


def test_the_job_names_the_time_the_keys_the_codes_and_the_late_labels():
    assert job("--label-time", "settled") == {
        "features": {"branch": "categorical"},
        "default_label": "fine",
        "window": "3h",
        "mapping": {"features": ".", "label": "outcome", "id": "ref", "label_time": "settled"},
        "history": {
            "time": "at",
            "keys": ["cardId", "branch"],
            "rates_of": ["fraud"],
            "numbers": ["items", "amount"],
            "categories": ["online"],
            "drop": ["cardId"],
        },
    }


def test_a_label_time_may_have_brackets_in_its_name():
    rows = ROWS.rename(columns={"settled": "settled [UTC]"})
    assert init("--label-time", "settled [UTC]", "-o", "job.toml", rows=rows).code == 0
    assert invoke("train", "f.csv", "-c", "job.toml", "-o", "m.snb").code == 0
    assert "settled" not in " ".join(NaiveBayes.load("m.snb").contributions())


def test_evaluate_and_train_need_nothing_but_the_job():
    assert init("--label-time", "settled", "-o", "job.toml")[0] == 0
    assert "# cardId is a code, by its name" in Path("job.toml").read_text()
    code, out, err = invoke("evaluate", "f.csv", "-c", "job.toml", "--json", "--block", "256")
    assert code == 0, err
    figures = json.loads(out)
    assert (
        figures["average_precision"] > 2 * figures["shuffled_keys"]["cardId"]["average_precision"]
    )
    assert invoke("train", "f.csv", "-c", "job.toml", "-o", "m.snb")[0] == 0


@pytest.mark.parametrize("command", [("train", "-o", "m.snb"), ("evaluate", "--block", "512")])
def test_a_key_that_fixes_a_category_draws_no_warning_but_a_constant_column_does(command):
    rows = ROWS.assign(online=np.where(CARDS % 2, "yes", "no"), version=7)
    assert init("--label-time", "settled", "-o", "job.toml", rows=rows)[0] == 0
    code, _, err = invoke(*command, "f.csv", "-c", "job.toml")
    assert (code, "'version'" in err, "online_share" in err) == (0, True, False)


def test_a_later_time_and_a_second_id_are_ignored():
    rows = ROWS.assign(receipt=ROWS.ref + "r")
    assert job(rows=rows)["mapping"]["ignore"] == ["receipt", "settled"]


@pytest.mark.parametrize("usual", [0, None, "none"])
def test_a_column_that_is_filled_in_with_the_label_is_ignored(usual):
    code, out, err = init(rows=ROWS.assign(refund=ROWS.amount.astype(object).where(IS_BAD, usual)))
    assert (code, "'refund'" in err) == (0, True)
    assert tomllib.loads(out)["mapping"]["ignore"] == ["settled", "refund"]


@pytest.mark.parametrize("order", ["cardId", "items"])
def test_the_day_of_signing_up_is_not_taken_for_the_events_time(order):
    rows = ROWS.sort_values(order)
    rows.insert(0, "since", TIMES[0] - pd.to_timedelta(9 * (600 - rows.cardId), "h"))
    assert job(rows=rows)["history"]["time"] == "at"


def test_a_later_and_finer_time_is_not_taken_for_the_events():
    rows = ROWS.assign(at=TIMES.floor("h"), settled=TIMES + pd.to_timedelta(8 + CARDS // 30, "D"))
    assert job(rows=rows)["history"]["time"] == "at"


def test_with_many_classes_no_number_passes_for_a_mirror_of_the_label():
    assert job(rows=ROWS.assign(outcome=ROWS.index % 25))["mapping"]["ignore"] == ["settled"]


def test_a_column_id_stays_the_id():
    mapping = job(rows=ROWS.assign(id=ROWS.index + 7))["mapping"]
    assert ("id" in mapping, mapping["ignore"]) == (False, ["ref", "settled"])


@pytest.mark.parametrize(("days", "order"), [(3, None), (14, "event")])
def test_labels_wait_their_turn_where_one_class_comes_much_sooner(days, order):
    rows = ROWS.assign(settled=TIMES + pd.to_timedelta(np.where(IS_BAD, 3, days), "D"))
    assert job("--label-time", "settled", rows=rows).get("label_order") == order


def test_one_straggler_does_not_set_the_window():
    rows = ROWS.assign(settled=ROWS.settled.mask(ROWS.index == IS_BAD.argmax(), TIMES[-1]))
    assert job("--label-time", "settled", rows=rows)["window"] == "4h"


def test_an_id_may_be_a_number_and_have_a_repeat_and_its_lack_is_said():
    rows = ROWS.drop(columns="ref")
    assert "no late label can be joined" in init("--label-time", "settled", rows=rows).err
    rows = rows.assign(order_number=rows.index + 500).iloc[[*range(COUNT), 7]]
    assert job(rows=rows)["mapping"]["id"] == "order_number"


def test_train_finds_a_time_that_is_a_number_though_there_is_no_key():
    rows = ROWS[["amount", "settled", "outcome"]].assign(event_ms=TIMES.as_unit("ms").asi8)
    assert init("--label-time", "settled", "-o", "job.toml", rows=rows).code == 0
    assert invoke("train", "f.csv", "-c", "job.toml", "-o", "m.snb").code == 0


def test_times_as_numbers_are_declared():
    seconds = job(rows=ROWS.assign(at=1_772_420_000 + np.arange(COUNT)))
    assert (seconds["history"]["time"], seconds["features"]["at"]) == ("at", "time")


def test_dates_with_the_day_first_get_a_format_that_a_topic_can_be_read_by():
    rows = ROWS.drop(columns="settled").assign(at=TIMES.strftime("%d/%m/%Y %H:%M"))
    assert job(rows=rows)["history"]["time_format"] == "day first"
    assert init("-o", "job.toml", rows=rows)[0] == 0
    assert invoke("train", "f.csv", "-c", "job.toml", "-o", "m.snb")[0] == 0


def test_odd_names_stay_text():
    name = 'sh"op\n[x] = 1'
    rows = ROWS.rename(columns={"branch": name})
    assert name in job(rows=rows)["history"]["keys"]


def test_a_file_with_no_key_gets_no_history():
    assert "history" not in job(rows=ROWS[["at", "amount", "outcome"]])


@pytest.mark.parametrize(
    ("flags", "rows", "message"),
    [
        ((), ROWS.drop(columns=["at", "settled"]), "has no column of times"),
        (("--time", "online"), ROWS, "'online' does not hold times"),
        (("--label-time", "known"), ROWS, "no column 'known'"),
        (("-o", "mine.toml"), ROWS, "would be lost"),
    ],
)
def test_bad_input_stops_with_the_cause(flags, rows, message):
    Path("mine.toml").write_text("name = 'mine'")
    code, _, err = init(*flags, rows=rows)
    assert (code, Path("mine.toml").read_text()) == (2, "name = 'mine'")
    assert message in err


LATER = TIMES + pd.Timedelta("150min")
LEAKS = {
    "once too early": ("settled", LATER.where(np.arange(COUNT) != 7, TIMES[0])),
    "a date": ("settled", LATER.strftime("%Y-%m-%d")),
    "seconds": ("settled", ((LATER - pd.Timestamp(0)) // pd.Timedelta("1s")).where(IS_BAD)),
    "among words": ("settled", LATER.astype(str).where(IS_BAD, "never")),
    "out of order": ("settled", LATER + pd.to_timedelta(IS_BAD.astype(int), "D")),
    "by its name": ("outcome_date", TIMES.strftime("%Y-%m-%d")),
    "always there": ("label_time", LATER),
}


@pytest.mark.parametrize(("column", "cells"), LEAKS.values(), ids=LEAKS)
def test_the_labels_times_are_neither_a_feature_nor_the_clock_without_their_flag(column, cells):
    rows = ROWS.drop(columns="settled")
    rows.insert(0, column, cells)
    _, out, err = init(rows=rows)
    found = tomllib.loads(out)
    assert (found["mapping"]["ignore"], found["history"]["time"]) == ([column], "at")
    assert (out.count(column), column in err, "--label-time" in err) == (2, True, True)


def test_an_earlier_time_and_long_codes_stay():
    rows = ROWS.drop(columns="settled").assign(born="1980-01-01", cardId=4 * 10**15 + CARDS)
    assert "ignore" not in job(rows=rows)["mapping"]


@pytest.mark.parametrize("way_out", ["--label-time {}", "--ignore {}", "--features {}=time"])
def test_without_a_job_a_column_named_as_the_labels_times_stops_training(way_out):
    ROWS[["at", "amount", "outcome"]].assign(label_time=LATER)[:200].to_csv("f.csv", index=False)
    train = "train", "f.csv", "--label", "outcome", "-o", "m.snb"
    code, _, err = invoke(*train)
    assert (code, "'label_time' seems to say when each label came" in err) == (2, True)
    assert invoke(*train, *way_out.format("label_time").split()).code == 0


@pytest.mark.parametrize("stray", ["#DIV/0!", "inf", "about 12"])
def test_a_stray_word_does_not_make_an_id_of_an_amount(stray):
    rows = ROWS.assign(amount=[stray, *DRAW.random(COUNT - 1)])
    found, usual = job(rows=rows), job()
    assert (found["mapping"], found["history"]["numbers"]) == (usual["mapping"], ["items"])


def test_a_spreadsheets_times_are_read_once_their_format_is_given():
    rows = ROWS.drop(columns="settled").assign(at=46083 + np.arange(COUNT) / 128)
    assert "--time-formats" in init("--time", "at", rows=rows).err
    assert init("--time-formats", "at=spreadsheet", "-o", "job.toml", rows=rows).code == 0
    assert invoke("train", "f.csv", "-c", "job.toml", "-o", "m.snb").code == 0


@pytest.mark.parametrize("blank", ["", "NULL"])
@pytest.mark.parametrize("flags", [(), ("--label-time", "settled")])
def test_good_rows_may_have_no_label(blank, flags):
    assert init(*flags, "--default-label", "fine", "-o", "job.toml").code == 0
    assert invoke("train", "f.csv", "-c", "job.toml", "-o", "spelled.snb").code == 0
    rows = ROWS.assign(outcome=np.where(IS_BAD, "fraud", blank))
    assert "give --default-label" in init(*flags, rows=rows).err
    assert init(*flags, "--default-label", "fine", rows=rows).out == Path("job.toml").read_text()
    assert invoke("train", "f.csv", "-c", "job.toml", "-o", "blank.snb").code == 0
    assert Path("blank.snb").read_bytes() == Path("spelled.snb").read_bytes()


@pytest.mark.parametrize(
    "line",
    [
        "train f.csv -o job.toml -c job.toml",
        "evaluate f.csv --predictions ./job.toml -c job.toml",
        "score f.csv --save-history m.snb -m m.snb",
    ],
)
def test_an_output_never_takes_the_place_of_the_job_or_the_model(line):
    assert init("-o", "job.toml").code == 0
    assert invoke("train", "f.csv", "-c", "job.toml", "-o", "m.snb").code == 0
    before = {it: it.read_bytes() for it in Path().iterdir()}
    assert "this would overwrite" in invoke(*line.split()).err
    assert {it: it.read_bytes() for it in Path().iterdir()} == before


@pytest.mark.parametrize("count", [60, 1000])
def test_an_id_stays_one_though_many_rows_were_exported_twice(count):
    again = pd.concat([ROWS[IS_BAD], ROWS])[:count].assign(outcome="fine", settled=None)
    assert job("--label-time", "settled", rows=pd.concat([again, ROWS]))["mapping"]["id"] == "ref"


def test_a_column_whose_values_come_again_at_other_times_is_no_id():
    rows = ROWS.assign(ref=[f"mail-{n % 2800}" for n in range(COUNT)])
    assert "id" not in job(rows=rows)["mapping"]


def test_a_column_that_most_frauds_have_and_no_other_row_is_ignored():
    rows = ROWS.assign(reason=np.where(IS_BAD & (ROWS.index % 4 > 0), "stolen", None))
    assert "reason" in job(rows=rows)["mapping"]["ignore"]


@pytest.mark.parametrize("shape", ["native", "nested label"])
def test_a_nested_file_gets_a_job_under_which_it_trains_as_the_flat_one(shape):
    flags = "--default-label", "fine", "-o", "job.toml"
    rows = ROWS.astype({"at": str, "settled": str}).rename(columns={"ref": "id"})
    documents, label, known = [], "dispute.outcome", "dispute.known"
    for row in rows.to_dict("records"):
        dispute = {"outcome": row.pop("outcome"), "known": row.pop("settled")}
        event = {"id": row.pop("id"), "features": row} if shape == "native" else row
        documents.append(event | ({"dispute": dispute} if dispute["outcome"] == "fraud" else {}))
    Path("f.jsonl").write_text("\n".join(map(json.dumps, documents)))
    assert invoke("init", "f.jsonl", "--label", label, "--label-time", known, *flags).code == 0
    nested = invoke("evaluate", "f.jsonl", "-c", "job.toml", "--json")
    Path("job.toml").unlink()
    assert init("--label-time", "settled", *flags, rows=rows).code == 0
    flat = invoke("evaluate", "f.csv", "-c", "job.toml", "--json")
    assert json.loads(nested.out.replace(known, "settled")) == json.loads(flat.out)


def test_the_time_of_the_last_update_is_not_the_events_though_the_file_is_sorted_by_it():
    rows = ROWS.assign(updated=ROWS["settled"].fillna(ROWS["at"])).sort_values("updated")
    found = job(rows=rows)
    assert (found["history"]["time"], "updated" in found["mapping"]["ignore"]) == ("at", True)


def test_a_time_of_signing_up_that_is_each_rows_own_is_not_the_events():
    joined = TIMES - pd.to_timedelta(np.random.default_rng(1).integers(1, 10**8, COUNT), "s")
    assert job(rows=ROWS.assign(joined=joined))["history"]["time"] == "at"


def test_a_number_that_is_called_an_id_is_preferred_to_other_unique_text():
    assert job(rows=ROWS.assign(payment_id=ROWS.index * 7))["mapping"]["id"] == "payment_id"


def test_a_status_with_several_harmless_values_is_ignored_but_a_telling_measure_is_not():
    draw = np.random.default_rng(1)
    status = np.where(IS_BAD, "disputed", draw.choice(["paid", "refunded"], COUNT))
    rows = ROWS.assign(status=status, level=draw.integers(0, 4, COUNT) + 6 * IS_BAD)
    assert {"status", "level"} & {*job(rows=rows)["mapping"]["ignore"]} == {"status"}


def test_a_row_number_is_neither_learned_nor_preferred_as_the_id():
    rows = pd.concat([ROWS, ROWS[IS_BAD]], ignore_index=True).reset_index(names="row")
    mapping = job(rows=rows)["mapping"]
    assert (mapping["id"], "row" in mapping["ignore"]) == ("ref", True)


def test_an_orders_id_is_not_that_of_its_lines():
    rows = pd.concat([ROWS, ROWS[::2].assign(amount=lambda it: it["amount"] + 1)])
    assert "id" not in job(rows=rows)["mapping"]


def test_oversampled_rows_count_once_though_labels_come_at_once():
    assert init("-o", "job.toml").code == 0
    clean = invoke("evaluate", "f.csv", "-c", "job.toml", "--json").out
    pd.concat([ROWS, *[ROWS[IS_BAD]] * 3]).to_csv("f.csv", index=False)
    assert invoke("evaluate", "f.csv", "-c", "job.toml", "--json").out == clean


@pytest.mark.parametrize("order", [["outcome"], ["at", "outcome"]])
@pytest.mark.parametrize("ascending", [True, False])
def test_frauds_in_a_block_of_their_own_are_not_told_by_their_place_in_the_day(order, ascending):
    is_bad = np.random.default_rng(1).random(COUNT) < 0.1  # So that nothing can tell them.
    rows = ROWS.assign(at=TIMES.date, outcome=np.where(is_bad, "fraud", "fine"))
    rows = rows.drop(columns="settled").sort_values(order, ascending=ascending, kind="stable")
    assert init("-o", "job.toml", rows=rows).code == 0
    assert json.loads(invoke("evaluate", "f.csv", "-c", "job.toml", "--json").out)["roc_auc"] < 0.6


@pytest.mark.slow
def test_the_job_may_be_written_to_a_pipe():
    expected, command = init().out, ["init", "f.csv", "--label", "outcome", "-o", "/dev/stdout"]
    done = subprocess.run(
        [sys.executable, "-m", "streamnb", *command], capture_output=True, timeout=300
    )
    assert done.stdout.decode().startswith(expected)

"""`train` and `evaluate` learn each label only from its time on."""

import json
import random
from pathlib import Path

import pytest

from streamnb import History, NaiveBayes, Refused
from streamnb.model.engine import Engine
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


@pytest.mark.parametrize("default", [(), ("--default-label", "b")])
def test_a_row_that_was_exported_twice_is_learned_once(default):
    once = trained("--label-time", "known", *default)
    save(ROWS + ROWS[::3])
    assert_alike(trained("--label-time", "known", *default), once)
    outcome = invoke("evaluate", "f.csv", "--label-time", "known", "--holdout", "25%")
    assert "134 rows repeat an event" in outcome.err
    assert "the first 300 learned" in outcome.out


@pytest.mark.parametrize("order", ["provisional", "event"])
def test_a_row_that_was_exported_again_with_its_label_is_one_event(order):
    flags = "--label-time", "known", "--default-label", "b", "--label-order", order, "--json"
    clean = invoke("evaluate", "f.csv", "--window", "3h", *flags).out
    frauds = [row for row in ROWS if row["label"] == "a"]
    first = [row | {"label": "", "known": ""} for row in frauds]
    save(first + ROWS + [row | {"known": row["known"] + 1} for row in frauds])
    again = invoke("evaluate", "f.csv", "--window", "3h", *flags).out
    assert json.loads(again) == json.loads(clean)


def test_the_repeats_of_one_day_may_lie_far_apart():
    rows = [ROWS[n % 400] | {"id": n, "time": START, "known": START + 9} for n in range(9000)]
    save([row | {"label": "", "known": ""} for row in rows] + rows[::5])
    flags = "--label-time", "known", "--default-label", "b", "--window", "1d"
    assert trained(*flags).class_counts == {"a": 1800, "b": 7200}


def test_a_field_whose_name_begins_with_a_keys_is_no_part_of_its_history(tmp_path):
    rows = [
        {"card": f"c{n % 9}", "card.risk": it["x"], "time": it["time"]} for n, it in enumerate(ROWS)
    ]
    save([row | {"label": it["label"]} for row, it in zip(rows, ROWS, strict=True)])
    (tmp_path / "job.toml").write_text('[history]\ntime = "time"\nkeys = ["card"]\nnumbers = []')
    assert invoke("train", "f.csv", "--config", "job.toml", "-o", "m.snb").code == 0
    later = [rows[-1] | {"card.risk": risk, "time": START + 9 * HOUR} for risk in (-1, 3)]
    low, high = (invoke("score", str(save([it])), "-m", "m.snb").out for it in later)
    assert (json.loads(low)["prediction"], json.loads(high)["prediction"]) == ("b", "a")
    with pytest.raises(Refused, match="reads each key's history"):
        NaiveBayes.load("m.snb").predict_one(later[0])


def test_other_events_of_one_id_and_time_are_all_learned():
    save([row | {"id": "card", "time": START, "x": n} for n, row in enumerate(ROWS)])
    assert trained("--label-time", "known", "--window", "1d").class_counts == {"a": 80, "b": 320}


def test_json_rows_with_the_default_label_need_no_label_at_all():
    flags = "--label-time", "known", "--default-label", "b"
    save(ROWS[1:])
    whole = trained(*flags)
    rows = [it if it["label"] == "a" else {k: it[k] for k in ("id", "time", "x")} for it in ROWS]
    Path("f.csv").write_text("\n".join(map(json.dumps, rows[1:])))
    assert_alike(trained(*flags), whole)
    misspelt = invoke("train", "f.csv", "--label", "labl", "-o", "m.snb", *flags)
    assert misspelt.code == 2
    assert "no row has a label in 'labl'" in misspelt.err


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
    # The last is so much later that no other label can be still to come.
    rows = [*ROWS, ROWS[0] | {"id": "last", "time": START + 20 * HOUR, "known": START + 21 * HOUR}]
    save([row | {"known": ""} if row["label"] == "b" else row for row in rows])
    due = []
    for row in rows:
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


def export(days, is_complete):
    """A tenth are fraud, reported 10 to 60 days later, if that is before the export."""
    draw, rows = random.Random(2), []
    for n in range(6000):
        time, is_fraud = START + n * days * 24 * HOUR // 6000, draw.random() < 0.1
        known = time + draw.randrange(240, 1440) * HOUR
        is_known = is_fraud and (is_complete or known < START + days * 24 * HOUR)
        row = {"time": time, "x": round(draw.gauss(is_fraud), 3), "card": f"c{n % 7}"}
        rows.append(row | {"known": known if is_known else "", "label": "ba"[is_known]})
    save(rows)
    return [
        "--label-time",
        "known",
        "--default-label",
        "b",
        "--window",
        "60d",
        "--label-order",
        "event",
    ]


@pytest.mark.parametrize("is_complete", [False, True])
def test_frauds_keep_their_share_where_the_file_ends_before_their_labels_came(is_complete):
    flags = *export(90, is_complete), "--density", "gaussian"
    counts = trained(*flags).class_counts
    assert counts["a"] / sum(counts.values()) == pytest.approx(0.1, rel=0.15)
    flags += "--label-order", "provisional", "--block", 500, "--predictions", "p.jsonl"
    _, out, err = invoke("evaluate", "f.csv", "--json", *flags)
    figures = json.loads(out)
    assert figures["classes"]["a"]["support"] / figures["scored"] == pytest.approx(0.1, rel=0.15)
    assert ("still waiting" in err) != is_complete
    assert len(Path("p.jsonl").read_text().splitlines()) == 5500


@pytest.mark.parametrize("more_days", [0, 5])
def test_labels_that_came_in_one_batch_cost_no_default_label(more_days):
    audit, count = START + 30 * 24 * HOUR, 100 * (30 + more_days)
    rows = [{"time": START + 864 * n, "x": n % 7, "known": "", "label": "b"} for n in range(count)]
    for row in rows[:3000:10]:
        row |= {"known": audit, "label": "a"}
    save(rows)
    flags = "--label-time", "known", "--default-label", "b", "--label-order", "event"
    assert trained(*flags, "--window", "31d").class_counts == {"a": 300, "b": count - 300}


def test_a_label_at_midnight_is_not_put_off_beyond_its_window():
    save([row | {"known": "2026-03-03T00:00:00Z"} for row in ROWS])
    assert trained("--label-time", "known").class_counts == {"a": 80, "b": 320}


def test_a_saved_past_has_no_label_that_was_still_held_when_the_file_ended():
    rate = '{ statistic = "rate", of = "a", by = "card", half_life = "1d" }'
    Path("job.toml").write_text(f'[history]\ntime = "time"\nfeatures.rate = {rate}')
    flags = export(90, is_complete=False)
    assert invoke("train", "f.csv", "-c", "job.toml", "-o", "m.snb", *flags).code == 0
    history = History.load("m.snbh")
    now, later = (
        history.extend_one({"time": START + day * 24 * HOUR, "card": "c1"}, count=False)["rate"]
        for day in (90, 110)
    )
    assert abs(later) < abs(now) / 100


def test_a_label_with_only_a_date_comes_at_the_end_of_that_day():
    day = {"known": "2026-03-02"}  # The events are from 02:53 to 09:33 of it.
    save(
        [*(row | day for row in ROWS), ROWS[0] | {"time": START + 22 * HOUR, "known": "2026-03-03"}]
    )
    flags = "--label-time", "known", "--ignore", "time", "--block", 1, "--json"
    assert json.loads(invoke("evaluate", "f.csv", *flags).out)["scored"] == 1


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


def busy_shops(count):
    """Simulated: an event a minute at one of three shops, whose counts rise all the while."""
    draw = random.Random(2)
    for n in range(count):
        is_fraud = draw.random() < 0.1
        own = {"time": START + 60 * n, "shop": draw.choice("abc"), "x": draw.gauss(is_fraud)}
        yield own | {"label": "fraud" if is_fraud else "fine"}


@pytest.mark.parametrize("order", ["provisional", "event"])
def test_only_labels_in_their_events_order_teach_a_keys_slow_count(order):
    save([*busy_shops(3000)])
    Path("j.toml").write_text('default_label = "fine"\n[history]\ntime = "time"\nkeys = ["shop"]')
    flags = "-c", "j.toml", "--label-delay", "10h", "--label-order", order
    assert invoke("train", "f.csv", "-o", "m.snb", *flags).code == 0
    assert ("shop.count_30d" in Engine.load("m.snb").features) == (order == "event")


def test_slow_labels_do_not_make_new_events_look_fine():
    save(rows := [*busy_shops(5000)])
    Path("j.toml").write_text('default_label = "fine"\n[history]\ntime = "time"\nkeys = ["shop"]')
    flags = "--label-delay", "1d", "--block", 128, "--predictions", "p.jsonl"
    assert invoke("evaluate", "f.csv", "-c", "j.toml", *flags).code == 0
    lines = Path("p.jsonl").read_text().splitlines()[-2000:]
    expected = sum(json.loads(line)["posteriors"]["fraud"] for line in lines)
    assert 0.7 < expected / sum(row["label"] == "fraud" for row in rows[-2000:]) < 1.4


@pytest.mark.parametrize("holder", ["features", "."])
def test_the_jobs_label_and_weight_are_no_features_when_flags_name_others(holder):
    parts = ({"outcome": it["label"], "checked": it["label"], "w": 1, "v": 2} for it in ROWS)
    save([{"time": it["time"], "x": it["x"]} | own for it, own in zip(ROWS, parts, strict=True)])
    Path("job.toml").write_text(
        f'[mapping]\nlabel = "outcome"\nweight = "w"\nfeatures = "{holder}"'
    )
    trained("-c", "job.toml", "--label", "checked", "--weight", "v")
    assert Engine.load("m.snb").features == ["x"]


def test_train_finds_a_label_time_among_the_features_as_init_does():
    owns = ({name: row[name] for name in ("time", "x", "known")} for row in ROWS)
    events = ({"label": row["label"], "features": it} for row, it in zip(ROWS, owns, strict=True))
    Path("f.jsonl").write_text("\n".join(map(json.dumps, events)))
    assert invoke("init", "f.jsonl", "--label-time", "known", "-o", "job.toml").code == 0
    assert invoke("train", "f.jsonl", "-c", "job.toml", "-o", "m.snb").code == 0
    model = Engine.load("m.snb")
    assert (model.job["mapping"]["label_time"], sorted(model.features)) == ("known", ["time", "x"])


def test_a_bare_budget_is_for_the_class_that_only_the_weights_show_to_be_rare():
    save([{"x": it["x"], "label": "ab"[n % 2], "w": 1 + 30 * (n % 2)} for n, it in enumerate(ROWS)])
    assert "a=2%" in invoke("evaluate", "f.csv", "--weight", "w", "--budget", "2%").out


def test_train_replaces_a_past_of_its_own_but_not_a_users_history():
    Path("job.toml").write_text('[history]\nfeatures.n = { statistic = "count", by = "x" }')
    train = "train", "f.csv", "--ignore", "known", "-c", "job.toml", "-o", "m.snb"
    assert [invoke(*train).code for _ in range(2)] == [0, 0]
    History(features={"n": {"statistic": "count", "by": "y"}}).save("m.snbh")
    before = Path("m.snbh").read_bytes()
    assert "would be lost" in invoke(*train).err
    assert Path("m.snbh").read_bytes() == before


def test_in_the_order_of_arrival_a_column_that_begins_late_waits_as_in_the_service():
    draw, rows = random.Random(1), []
    for n in range(6000):
        is_fraud, time = draw.random() < 0.1, START + 60 * n
        row = {
            "id": n,
            "time": time,
            "x": draw.gauss(is_fraud),
            "new": draw.gauss() if n > 3500 else "",
        }
        rows.append(row | {"known": time + 600, "label": "fraud" if is_fraud else "fine"})
    flags = "--label-time", "known", "--default-label", "fine", "--label-order", "arrival"
    outcome = invoke("evaluate", save(rows), *flags, "--ignore", "time", "--predictions", "p.jsonl")
    assert outcome.code == 0, outcome.err
    scored = map(json.loads, Path("p.jsonl").read_text().splitlines())
    chances = [it["posteriors"]["fraud"] for it in scored if 4000 < int(it["id"]) < 4900]
    assert 0.05 < sum(chances) / len(chances) < 0.2

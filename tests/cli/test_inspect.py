import json

import numpy as np
import pytest

from streamnb import NaiveBayes
from tests.harness.commands import invoke, write_csv

LOW, HIGH = np.linspace(0, 2, 50), np.linspace(8, 10, 50)


@pytest.fixture
def model(tmp_path):
    learned = NaiveBayes(half_life=1e9)
    for low, high in zip(LOW, HIGH, strict=True):
        learned.learn_one({"x": low, "[red]colour": "r\x1b[2J"}, "low")
        learned.learn_one({"x": high, "[red]colour": "g", "constant": 1}, "high\x07")
    learned.save(tmp_path / "model.snb")
    return tmp_path / "model.snb"


def test_the_json_has_each_class_and_feature(model):
    summary = json.loads(invoke("inspect", model, "--json").out)
    assert (summary["events"], summary["class_counts"]) == (100, {"high\x07": 50, "low": 50})
    features = {feature["name"]: feature for feature in summary["features"]}
    low = features["x"]["classes"]["low"]
    assert [low["count"], low["mean"], low["std"]] == pytest.approx([50, 1, LOW.std()])
    assert list(features["x"]["weights"]) == ["gaussian", "mixture", "kde"]
    assert features["[red]colour"]["classes"]["high\x07"]["categories"] == {"g": pytest.approx(1)}


def test_each_density_is_drawn_where_its_class_lies(model):
    [block] = [each for each in invoke("inspect", model).out.split("\n\n") if each.startswith("x:")]
    _, axis, high, low = block.splitlines()
    middle = len(axis) - 16
    assert low.index("█") < middle < high.index("█")
    assert len(low) < middle


@pytest.mark.filterwarnings("ignore:text that hardly ever repeats")
def test_the_features_that_move_predictions_come_first(tmp_path):
    learned, random = NaiveBayes(calibrate=False), np.random.default_rng(0)
    for number in range(200):
        amount, age = random.normal([3 * (number % 2), number % 2])
        learned.learn_one({"a_card": f"c{number}", "age": age, "amount": amount}, number % 2)
    learned.save(tmp_path / "model.snb")
    blocks = invoke("inspect", tmp_path / "model.snb").out.split("\n\n")
    names = [block.split(":")[0] for block in blocks if ", contribution " in block]
    assert names == ["amount", "age", "a_card"]


def test_features_that_act_together_are_shown_here_and_in_the_report(tmp_path):
    rows = np.random.default_rng(0).normal(size=(3000, 3)).tolist()
    labelled = ([a, b, c, a * b > 0] for a, b, c in rows)
    file = write_csv(tmp_path / "xor.csv", [["<a>", "b", "c", "label"], *labelled])
    invoke("train", file, "-o", tmp_path / "model.snb")
    [pair] = json.loads(invoke("inspect", tmp_path / "model.snb", "--json").out)["interactions"]
    assert pair["features"] == ["<a>", "b"]
    shown = " ".join(invoke("inspect", tmp_path / "model.snb").out.split())
    assert f"<a> and b +{pair['gain']:.3f}" in shown
    invoke("evaluate", file, "--block", 1500, "--report", tmp_path / "report.html")
    assert "&lt;a&gt; and b" in (tmp_path / "report.html").read_text("utf-8")


def test_names_stay_text(model):
    text = invoke("inspect", model).out
    for shown in ("[red]colour: categorical", r"r\x1b[2J 100%", r"high\x07", "half_life="):
        assert shown in text


def test_an_untrained_model_can_be_inspected(tmp_path):
    NaiveBayes(classes=["a"]).save(tmp_path / "empty.snb")
    assert invoke("inspect", tmp_path / "empty.snb").out.startswith("0 events")


def test_another_kind_of_file_is_refused(model):
    model.write_text("x,label\n")
    outcome = invoke("inspect", model)
    assert outcome.code == 2
    assert "model.snb" in outcome.err


def test_values_far_from_zero_get_the_digits_to_tell_them_apart(tmp_path):
    learned = NaiveBayes()
    learned.learn_many(1.7e9 + np.array([[0], [2000], [6000], [8000]]), list("aabb"))
    learned.save(tmp_path / "model.snb")
    assert {"1700001000", "1700007000"} <= set(
        invoke("inspect", tmp_path / "model.snb").out.split()
    )

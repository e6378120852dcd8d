import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from streamnb import NaiveBayes
from tests.harness.commands import IRIS_X, IRIS_Y, invoke, write_csv, write_iris
from tests.harness.processes import STREAMNB


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path, learned = tmp_path_factory.mktemp("score") / "model.snb", NaiveBayes()
    learned.learn_many(IRIS_X, IRIS_Y)
    learned.save(path)
    return path


def messages(outcome):
    return [json.loads(line) for line in outcome.out.splitlines()]


@pytest.mark.parametrize("exact", [True, False])
def test_the_posteriors_are_the_librarys(model, tmp_path, exact):
    iris = write_iris(tmp_path / "iris.csv")
    found = messages(invoke("score", iris, "-m", model, *["--exact"] * exact))
    library = NaiveBayes.load(model) if exact else NaiveBayes.load(model).compile()
    assert [each["id"] for each in found] == list(range(1, 151))
    assert [each["prediction"] for each in found] == library.predict_many(IRIS_X).tolist()
    posteriors = [list(each["posteriors"].values()) for each in found]
    np.testing.assert_allclose(posteriors, library.predict_proba_many(IRIS_X), rtol=1e-11)


def test_columns_are_found_by_name_and_the_others_are_not_read(model):
    text = b"Measured today\nnote;X3 ;x2\n12 kg;1,5;4,5\nhello;1,5;4,5\n"
    found = messages(invoke("score", "-", "-m", model, "--exact", stdin=text))
    expected = NaiveBayes.load(model).predict_proba_one({"x2": 4.5, "x3": 1.5})
    assert [each["posteriors"] for each in found] == [pytest.approx(expected)] * 2


def test_decimal_commas_may_outnumber_the_delimiters(model):
    text = b"x2;x3\n" + b"4,5;1,5\n" * 3
    found = messages(invoke("score", "-", "-m", model, stdin=text))
    assert [each["prediction"] for each in found] == ["1"] * 3


def test_the_mapping_and_explanations_shape_the_output(model, tmp_path):
    config = tmp_path / "streamnb.toml"
    config.write_text(
        '[mapping]\nid = "ref"\nfeatures = {x2 = "petal[0]", x3 = "petal[1]"}\n'
        'passthrough = {site = "at.site"}\n'
    )
    event = b'{"ref": "r1", "petal": [1.4, 0.2], "at": {"site": "north"}}'
    [found] = messages(invoke("score", "-", "-m", model, "-c", config, "--explain", 1, stdin=event))
    assert (found["id"], found["prediction"], found["fields"]) == ("r1", "0", {"site": "north"})
    assert len(found["explanation"]["features"]) == 1


@pytest.mark.parametrize(
    ("line", "cause"), [(b'{"renamed": 1}', "known features: 'x0'"), (b"{", "one JSON object")]
)
def test_an_event_that_cannot_be_scored_gets_no_answer(model, line, cause):
    outcome = invoke("score", "-", "-m", model, stdin=b'{"x0": 5}\n' + line + b'\n{"x0": 6}\n')
    assert (outcome.code, len(messages(outcome))) == (2, 1)
    assert "standard input, line 2: " in outcome.err
    assert cause in outcome.err


def test_novelty_is_the_librarys(model):
    text = b"x0,x1,x2,x3\n5,3.4,1.5,0.2\n5,3.4,15,0.2\n"
    found = messages(invoke("score", "-", "-m", model, "--novelty", stdin=text))
    expected = NaiveBayes.load(model).novelty_many(np.array([[5, 3.4, x, 0.2] for x in (1.5, 15)]))
    assert [each["novelty"] for each in found] == pytest.approx(expected)
    assert expected[0] < 0.5 < 0.99 < expected[1]


def test_no_events_get_no_posteriors(model):
    assert invoke("score", "-", "-m", model) == (0, "", "")


def test_each_line_of_a_pipe_is_answered_before_the_next_is_sent(model):
    command = [*STREAMNB, "score", "-", "-m", model, "--exact"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as run:
        for length, expected in [(1.4, "0"), (6.5, "2")]:
            run.stdin.write(b'{"features": {"x2": %f}}\n' % length)
            assert json.loads(run.stdout.readline())["prediction"] == expected
    assert run.returncode == 0


@pytest.mark.parametrize("text", [b"label,y\nred,a\n", b'{"label": "red", "y": "a"}'])
def test_a_feature_may_be_called_label(tmp_path, text):
    invoke("train", "-", "--label", "y", "-o", tmp_path / "model.snb", stdin=text)
    [found] = messages(invoke("score", "-", "-m", tmp_path / "model.snb", "--exact", stdin=text))
    assert found["prediction"] == "a"


def test_a_model_option_that_the_file_lacks_is_pointed_out(model, tmp_path):
    (tmp_path / "it.toml").write_text('density = "auto"\nthreshold = { 1 = 0.01 }')
    code, _, said = invoke("score", "-", "-m", model, "-c", tmp_path / "it.toml", stdin=b"x2\n1\n")
    assert (code, "threshold is not used" in said, "density" in said) == (0, True, False)


@pytest.mark.parametrize("cell", ["", "1.4"])
def test_a_column_that_has_gone_empty_is_pointed_out(model, cell):
    rows = "x0,x1,x2,x3\n" + f"5,3,{cell},0.2\n" * 300
    code, _, said = invoke("score", "-", "-m", model, stdin=rows.encode())
    assert (code, "stopped bringing feature 'x2'" in said) == (0, not cell)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"ref": "e", "id": 4, "payment": {"amount": 9}, "amount": 0, "price": 1}'),
        ("a.jsonl", '{"id": "e", "amount": 9, "price": 1}'),
        ("a.jsonl", '{"id": "e", "features": {"amount": 9, "price": 1}}'),
        ("a.jsonl", '{"ref": "e", "payment.amount": 9, "amount": 9, "price": 1}'),
        ("a.csv", "id,amount,price\ne,9,1"),
    ],
)
def test_events_have_the_shape_that_was_trained_on_or_the_features_own_names(in_folder, name, text):
    Path("job.toml").write_text(
        'mapping = { id = "ref", features = { amount = "payment.amount", price = "price" } }'
    )
    rows = [(n, 9 * (n % 2) + n % 3, n % 5, "ab"[n % 2]) for n in range(99)]
    write_csv(Path("f.csv"), [("ref", "payment.amount", "price", "label"), *rows])
    assert invoke("train", "f.csv", "-c", "job.toml", "-o", "m.snb").code == 0
    Path(name).write_text(text)
    found = json.loads(invoke("score", name, "-m", "m.snb").out)
    expected = NaiveBayes.load("m.snb").predict_proba_one({"amount": 9, "price": 1})
    assert (found["id"], found["posteriors"]) == ("e", pytest.approx(expected, abs=1e-3))

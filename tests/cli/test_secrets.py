"""What people mistype, or send by mistake, is not repeated where others read it."""

import base64
import re

import pytest

from streamnb import NaiveBayes, Refused
from streamnb.events.mapping import NATIVE
from tests.harness.commands import invoke, write_csv


@pytest.mark.parametrize(
    "line",
    [
        ["status", "-X", "sasl_plain_password", "hunter2"],
        ["send", "-X", "sasl_plain_password", "hunter2"],
        ["run", "-X", "sasl_plain_password=", "hunter2"],
        ["model", "list", "-X", "sasl_plain_password=two", "hunter2"],
        ["status", "-X", "sasl_plain_password hunter2=="],
    ],
    ids=" ".join,
)
def test_a_misplaced_password_is_refused_and_not_repeated(line):
    code, out, err = invoke(*line, "-b", "127.0.0.1:1")
    assert code == 2
    assert "hunter2" not in out + err


@pytest.mark.parametrize(
    ("document", "said"),
    [
        ({"features": {"age": "Ann O'Neil"}}, "feature 'age' must be a number"),
        ({"features": {"age": 4111e200}}, "feature 'age' must be finite and within ±1e+100"),
        ({"features": {"age": 1}, "id": ["Ann"]}, "the id must be text or a number"),
        (["Ann"], "a record must be an object"),
    ],
)
def test_a_refusal_has_words_for_a_log_without_the_value(document, said):
    model = NaiveBayes(features={"age": "gaussian"})
    with pytest.raises(Refused) as raised:
        model.learn_one(NATIVE.event(document, None, None).features, "a")
    assert raised.value.discreet == said
    assert re.search("Ann|4.111", raised.value.message)


@pytest.mark.slow
def test_the_report_and_inspect_name_the_common_categories_and_no_victim(tmp_path):
    rows = [[f"victim{n % 7}", "Tuvalu", "fraud"] for n in range(21)]
    rows += [[f"holder{n}", ("NL", "BR")[n % 2], "fine"] for n in range(3000)]
    path = write_csv(tmp_path / "payments.csv", [["card", "country", "label"], *rows])
    assert invoke("evaluate", path, "--report", tmp_path / "report.html").code == 0
    assert invoke("train", path, "-o", tmp_path / "m.snb").code == 0
    page = (tmp_path / "report.html").read_text()
    pictures = [base64.b64decode(it).decode() for it in re.findall('base64,([^"]+)', page)]
    report = re.sub('base64,[^"]+', "", page) + "".join(pictures)
    for text in (
        report,
        *(invoke("inspect", tmp_path / "m.snb", *it).out for it in ([], ["--json"])),
    ):
        assert "NL" in text
        assert not re.search("victim|holder|Tuvalu", text)

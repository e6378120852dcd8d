import base64
import json
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from tests.harness.commands import invoke, write_csv, write_iris


@pytest.fixture
def iris(tmp_path):
    return write_iris(tmp_path / "iris.csv")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_json_has_the_figures_that_the_table_shows(iris):
    arguments = "evaluate", iris, "--block", 10, "--limit", 120, "--compare"
    figures, table = json.loads(invoke(*arguments, "--json").out), invoke(*arguments).out
    assert (figures["rows"], figures["scored"]) == (120, 110)
    assert figures["accuracy"] > 0.85 > 0.5 > figures["baselines"]["majority"]["accuracy"]
    assert sum(each["support"] for each in figures["classes"].values()) == 110
    shown = "model (auto) {accuracy:.1%} {log_loss:.3f} {ece:.3f}".format(**figures)
    assert shown in " ".join(table.split())
    assert "textbook" in table
    assert "shuffle" not in table


def test_a_sorted_file_gets_a_caveat(tmp_path):
    rows = [["x", "label"], *([n % 7, n // 40] for n in range(120))]
    assert "shuffle it" in invoke("evaluate", write_csv(tmp_path / "sorted.csv", rows)).out


def test_a_file_of_one_block_has_nothing_to_score(iris):
    outcome = invoke("evaluate", iris, "--block", 150)
    assert outcome.code == 2
    assert "smaller --block" in outcome.err


def test_the_report_is_self_contained_and_keeps_names_as_text(tmp_path):
    names = ["<b>size</b> $x^$", '" title="kind']
    classes = ["<script>a</script>", "b &amp; \x1b[31m"]
    rows = [[n, f"<u>{n % 3}", 1, classes[n % 2]] for n in range(60)]
    file = write_csv(tmp_path / "<em>.csv", [[*names, "constant", "label"], *rows])
    outcome = invoke("evaluate", file, "--report", tmp_path / "report.html")
    page = Page(tmp_path / "report.html")

    assert not {tag for tag, _ in page.tags} & {"script", "b", "u", "em", "link", "a"}
    assert {*names, classes[0], r"b &amp; \x1b[31m", "<u>0", "<em>.csv"} <= set(page.texts)
    assert r"b &amp; \x1b[31m" in outcome.out
    images = [attributes["src"].split(",") for tag, attributes in page.tags if tag == "img"]
    assert len(images) == 4  # The learning curve, reliability, and two numeric features.
    for scheme, data in images:
        assert scheme == "data:image/svg+xml;base64"
        assert ElementTree.fromstring(base64.b64decode(data)).tag.endswith("svg")


def test_a_report_without_matplotlib_says_what_to_install(iris, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    outcome = invoke("evaluate", iris, "--report", tmp_path / "report.html")
    assert (outcome.code, outcome.out) == (2, "")
    assert "streamnb[report]" in outcome.err

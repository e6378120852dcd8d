import base64
import json
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn import metrics

from streamnb import NaiveBayes
from streamnb.model.limits import MAX_MAGNITUDE
from tests.harness.commands import invoke, write_csv, write_iris

Y = np.where(np.random.default_rng(0).random(3000) < 0.02, "Fraud", "fine")
X = np.random.default_rng(1).normal(2.5 * (Y == "Fraud"))[:, None]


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


@pytest.fixture
def frauds(tmp_path):
    return write_csv(tmp_path / "frauds.csv", [["x", "label"], *zip(X[:, 0], Y, strict=True)])


def test_a_rare_class_leads_unasked(frauds, iris):
    figures = json.loads(invoke("evaluate", frauds, "--block", 500, "--json").out)
    assert figures["positive"] == "Fraud"
    assert (
        figures["average_precision"] > 0.3 > figures["baselines"]["majority"]["average_precision"]
    )
    _, scores, thresholds, _ = invoke("evaluate", frauds, "--block", 500).out.split("\n\n")
    assert scores.splitlines()[1].split()[:2] == ["model", f"{figures['average_precision']:.3f}"]
    assert len(thresholds.splitlines()) == 1 + len(figures["thresholds"]) > 5
    assert "average_precision" not in json.loads(invoke("evaluate", iris, "--json").out)


def test_a_holdout_and_a_budget_give_what_the_library_and_scikit_learn_would(frauds):
    arguments = "evaluate", frauds, "--holdout", "40%", "--positive", "fraud", "--budget", "1.5%"
    figures = json.loads(invoke(*arguments, "--json").out)
    model = NaiveBayes(budget={"Fraud": 0.015})
    model.learn_many(X[:1800], Y[:1800])
    posteriors, is_fraud = model.predict_proba_many(X[1800:])[:, 0], Y[1800:] == "Fraud"
    expected = {
        "scored": 1200,
        "average_precision": metrics.average_precision_score(is_fraud, posteriors),
        "roc_auc": metrics.roc_auc_score(is_fraud, posteriors),
        "balanced_accuracy": metrics.balanced_accuracy_score(
            Y[1800:], model.predict_many(X[1800:])
        ),
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    alerts = model.predict_many(X[1800:]) == "Fraud"
    assert figures["budget"] == {
        "threshold": model.threshold["Fraud"],
        "alert_rate": alerts.mean(),
        "precision": is_fraud[alerts].mean(),
        "recall": alerts[is_fraud].mean(),
    }
    assert f"Fraud=1.5%, {alerts.mean():.2%} of events were alerts" in invoke(*arguments).out


def test_a_file_with_one_class_sampled_is_scored_by_its_weights(tmp_path):
    weights = np.where(Y == "Fraud", 1, 20 * (np.arange(len(Y)) % 20 == 0))
    rows = [["x", "w", "label"], *zip(X[:, 0], weights, Y, strict=True)]
    arguments = "evaluate", write_csv(tmp_path / "few.csv", rows), "--weight", "w", "--json"
    more = "--holdout", "40%", "--budget", "Fraud=5%", "--report", tmp_path / "report.html"
    figures = json.loads(invoke(*arguments, *more).out)
    model = NaiveBayes(budget={"Fraud": 0.05})
    model.learn_many(X[:1800], Y[:1800], weights[:1800])
    posteriors, alerts = model.predict_proba_many(X[1800:]), model.predict_many(X[1800:]) == "Fraud"
    is_fraud, by = Y[1800:] == "Fraud", {"sample_weight": weights[1800:]}
    expected = {
        "scored": np.count_nonzero(weights[1800:]),
        "accuracy": metrics.accuracy_score(is_fraud, alerts, **by),
        "average_precision": metrics.average_precision_score(is_fraud, posteriors[:, 0], **by),
        "precision": metrics.precision_score(is_fraud, alerts, **by),
        "alert_rate": np.average(alerts, weights=weights[1800:]),
    }
    assert {key: (figures | figures["budget"])[key] for key in expected} == pytest.approx(expected)
    assert json.loads(invoke(*arguments).out)["positive"] == "Fraud"


def test_the_report_draws_the_rare_class_among_many_and_no_stray_one(tmp_path):
    labels = [f"c{n % 9}" if n % 100 else "fraud" for n in range(1000)] + ["stray"] * 2
    file = write_csv(tmp_path / "ten.csv", [["x", "label"], *enumerate(labels)])
    invoke("evaluate", file, "--report", page := tmp_path / "report.html")
    features = page.read_text().partition('<section id="features">')[2]
    assert ("<span>fraud" in features, "stray" in features) == (True, False)


def test_any_class_may_be_the_positive_one(iris):
    figures = json.loads(invoke("evaluate", iris, "--positive", "2.0", "--json").out)
    assert (figures["positive"], figures["roc_auc"] > 0.95) == ("2", True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--positive fraud", "their labels are '0', '1', '2'"),
        ("--budget 1%", "needs --positive"),
        ("--budget 5", "such as 0.5%"),
        ("--holdout 0.1%", "larger --holdout"),
    ],
)
def test_a_flag_that_cannot_be_met_says_why(iris, flags, cause):
    outcome = invoke("evaluate", iris, *flags.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert cause in outcome.err


def test_the_report_of_a_rare_class_opens_with_its_curves(frauds, tmp_path):
    invoke("evaluate", frauds, "--block", 500, "--budget", "1%", "--report", tmp_path / "r.html")
    plots = [each["alt"] for tag, each in Page(tmp_path / "r.html").tags if tag == "img"]
    assert plots[:2] == ["Precision against recall", "The share of the class against its posterior"]
    assert "Log loss against events" in plots
    assert "Accuracy against events" not in plots


def test_the_report_gives_every_class_a_bar_for_each_category_and_names_no_rare_one(tmp_path):
    # "shared" leads class a, and is only the tenth of class b.
    kinds = {"a": ["shared"] * 190, "b": [f"b{n % 9}" for n in range(180)] + ["shared"] * 10}
    rows = [[kinds[c][n], f"person {c}{n}", c] for n in range(190) for c in "ab"]
    file = write_csv(tmp_path / "kinds.csv", [["kind", "who", "label"], *rows])
    invoke("evaluate", file, "--report", tmp_path / "r.html")
    texts = [text.strip() for text in Page(tmp_path / "r.html").texts if text.strip()]
    bars = [float(text.removesuffix("%")) for text in texts[texts.index("shared") + 1 :][:2]]
    model = NaiveBayes()
    model.learn_many([{"kind": row[0]} for row in rows], [row[2] for row in rows])
    assert bars == pytest.approx(100 * model.density("kind", ["shared"])[0], abs=0.05)
    assert bars[0] > 90  # Smoothing gives the nine others a little.
    assert bars[1] == pytest.approx(100 * 10 / 190, abs=1)
    assert not [text for text in texts if "person" in text]
    assert "No category is common enough to be named." in texts


def test_a_budget_is_for_the_positive_class(frauds):
    outcome = invoke("evaluate", frauds, "--budget", "fraud=1%", "--positive", "other")
    assert (outcome.code, "the same class" in outcome.err) == (2, True)


def test_the_report_counts_a_class_that_only_the_holdout_has(tmp_path):
    rows = [[n % 2, "ab"[n % 2]] for n in range(193)] + [[2, "newcomer"]] * 7
    file = write_csv(tmp_path / "late.csv", [["x", "label"], *rows])
    invoke("evaluate", file, "--holdout", "40%", "--report", tmp_path / "r.html")
    texts = [text.strip() for text in Page(tmp_path / "r.html").texts if text.strip()]
    assert texts.count("newcomer") >= 2  # A row and a column.


def test_the_report_gives_long_categories_that_begin_alike_their_own_shares(tmp_path):
    rows = [["Mozilla/5.0 " * 5 + c, c] for _ in range(200) for c in "ab"]
    file = write_csv(tmp_path / "agents.csv", [["agent", "label"], *rows])
    invoke("evaluate", file, "--report", tmp_path / "r.html")
    texts = [text.strip() for text in Page(tmp_path / "r.html").texts if text.strip()]
    bars = [texts[at + 1 : at + 3] for at, text in enumerate(texts) if text.startswith("Mozilla")]
    assert sorted([float(it[:-1]) > 95 for it in own] for own in bars) == [[0, 1], [1, 0]]


def test_the_report_draws_a_time_by_hour_and_weekday_and_says_what_a_key_is_worth(tmp_path):
    times = np.datetime64("2024-01-01T00:20") + np.arange(400) * np.timedelta64(1, "h")
    rows = [[time, f"c{n % 7}", "ab"[n % 24 < 6]] for n, time in enumerate(times)]
    file = write_csv(tmp_path / "times.csv", [["at", "card", "label"], *rows])
    (job := tmp_path / "job.toml").write_text('[history]\ntime = "at"\nkeys = ["card"]\n')
    invoke("evaluate", file, "--config", job, "--report", tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    plots = {each["alt"]: each["src"].split(",")[1] for tag, each in page.tags if tag == "img"}
    assert b"18:00" in base64.b64decode(plots["Share by hour"])
    assert b"Sun" in base64.b64decode(plots["Share by weekday"])
    assert "with card shuffled" in page.texts


def test_the_report_draws_numbers_that_reach_the_limit(tmp_path):
    rows = [[MAX_MAGNITUDE * (n % 21 - 10) / 10.001, "ab"[n % 2]] for n in range(100)]
    file = write_csv(tmp_path / "far.csv", [["x", "label"], *rows])
    assert invoke("evaluate", file, "--report", tmp_path / "r.html").code == 0
    assert ("img", "Density by class") in [
        (tag, each.get("alt")) for tag, each in Page(tmp_path / "r.html").tags
    ]

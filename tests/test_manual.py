"""The manual's examples run, and its lists are complete."""

import json
import re
import shlex
import time
from pathlib import Path

import numpy as np
import pytest

from streamnb.configuration import load_settings
from streamnb.service.runtime.metrics import Metrics
from streamnb.settings import Settings
from tests.harness import manual
from tests.harness.commands import invoke
from tests.harness.processes import Process

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in manual.ROOT.glob("docs/*.md"))]
ADDRESS = "127.0.0.1:9092"
DAY = 86_400_000


def arguments(line):
    return shlex.split(line.removesuffix("&"))[1:]


@pytest.mark.parametrize(
    "page",
    [f"docs/{page}.md" for page in ("densities", "model", "values", "evaluation", "history")],
)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("".join(manual.blocks(page, "python")), names)
    assert "model" in names or list(tmp_path.glob("*.snb"))


def test_from_payments_and_chargebacks_to_posteriors(
    kafka, bootstrap, name, tmp_path, monkeypatch, request
):
    page, random = "docs/joining.md", np.random.default_rng(0)
    payment, chargeback, shown = map(json.loads, manual.blocks(page, "json"))
    (config,), (script,) = manual.blocks(page, "toml"), manual.blocks(page, "sh")
    monkeypatch.chdir(tmp_path)
    Path("streamnb.toml").write_text(config.replace('_topic = "', f'_topic = "{name}-'))
    for topic in ("payments", "chargebacks"):
        kafka.create(f"{name}-{topic}", retention_ms=60 * DAY)
    history, disputes = [], []
    for number in range(1000):
        is_fraud = number % 10 == 0
        amount = random.lognormal(6.7 if is_fraud else 3.5, 0.5)
        history.append(payment | {"payment": {"ref": f"old-{number}", "amount": amount}})
        history[-1]["items"] = [{"price": 0.9 * amount}]
        disputes += [{"dispute": {"payment_ref": f"old-{number}"}}] * is_fraud
    now = int(time.time() * 1000)
    kafka.send(f"{name}-payments", history, timestamp=now - 40 * DAY)
    kafka.send(f"{name}-chargebacks", disputes, timestamp=now - 25 * DAY)
    kafka.send(f"{name}-payments", [payment | {"payment": {"ref": "today's"}}])

    check, *services = map(
        arguments, script.replace(ADDRESS, f"{bootstrap} --name {name}").splitlines()
    )
    code, report, _ = invoke(*check)
    assert (code, "1,000 of 1,000 records accepted" in report) == (0, True)
    for line, topic, count in zip(services, ("labelled", "posteriors"), (1100, 1001), strict=True):
        request.addfinalizer(Process(*line).__exit__)
        kafka.read(f"{name}.{topic}", count)
    kafka.send(f"{name}-payments", [payment])
    posterior = next(p for p in kafka.read_json(f"{name}.posteriors", 1002) if p["id"] == "p-1")
    assert list(posterior) == list(shown)
    assert (posterior["prediction"], posterior["fields"]) == (shown["prediction"], shown["fields"])

    kafka.send(f"{name}-chargebacks", [chargeback])
    labelled = kafka.read_json(f"{name}.labelled", 1101)
    assert (labelled[-1]["id"], labelled[-1]["label"]) == ("p-1", "fraud")
    assert sum(each["label"] == "fine" for each in labelled) == 1000  # Today's waits its turn.


def test_toml_examples_are_valid_settings(tmp_path):
    examples = [block for page in PAGES for block in manual.blocks(page, "toml")]
    for example in examples:
        (tmp_path / "example.toml").write_text(example)
        assert load_settings(tmp_path / "example.toml", {}, {}) != Settings()
    assert examples


def test_every_setting_metric_and_reason_is_described():
    settings = manual.in_code("docs/settings.md") | manual.in_code("docs/joining.md")
    tables = {"mapping", "registry", "model_options", "job_asked", "given", "outdates"}
    tables |= {"own_job", "inherited", "withheld"}
    assert set(Settings.__struct_fields__) - tables <= settings

    metrics = {
        family.name.removeprefix("streamnb_") + "_total" * (family.type == "counter")
        for family in Metrics().registry.collect()
        if "process" not in family.name
    }
    assert metrics <= manual.in_code("docs/operations.md")

    source = "".join(file.read_text("utf-8") for file in manual.ROOT.glob("streamnb/**/*.py"))
    reasons = set(re.findall(r'(?:Refused|_full)\(\s*"(\w+)"', source))
    assert {"bad_json", "too_many_classes"} <= reasons <= manual.in_code("docs/messages.md")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", manual.text(page)):
        if target.endswith(".png"):
            assert (manual.ROOT / page).with_name(target).is_file()
            continue
        linked = manual.text(Path(page).parent / target if target else page)
        headings = re.findall(r"^#+ (.*)", linked, re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
        assert anchor in {"", *anchors}, f"{page} links to {target}#{anchor}"

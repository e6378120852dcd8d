import re

import pytest


@pytest.mark.parametrize("cases", ["alerts", "silence", "weekly"])
def test_the_rules_fire_when_they_should_and_only_then(tool, cases):
    assert "SUCCESS" in tool("promtool", "test", "rules", f"prometheus/{cases}.test.yml")


def test_prometheus_accepts_its_configuration_and_finds_every_rule(tool, rules):
    report = tool("promtool", "check", "config", "prometheus/prometheus.yml")
    assert f"{len(rules)} rules found" in report


def test_every_alert_has_a_case_and_a_runbook(deploy, rules):
    alerts = {rule["alert"]: rule["annotations"] for rule in rules if "alert" in rule}
    cases = "".join(it.read_text() for it in deploy.glob("prometheus/*.test.yml"))
    runbooks = (deploy.parent / "docs/alerts.md").read_text()
    assert set(re.findall(r'alertname="(\w+)"', cases)) == alerts.keys()
    assert set(re.findall(r"^### (\w+)$", runbooks, re.MULTILINE)) == alerts.keys()
    for name, annotations in alerts.items():
        assert annotations["runbook"] == f"docs/alerts.md#{name.lower()}"

"""A real Prometheus scrapes real processes, and answers every query of the rules and panels."""

import json
import re
from urllib.parse import urlencode

import yaml

from tests.harness.events import CLASSES, labelled_events
from tests.harness.processes import Process, eventually, free_address, http_get
from tests.harness.requirements import require

VARIABLES = {"$job": "streamnb", "$namespace": ".*", "$__rate_interval": "1m"}
SELECTOR = re.compile(r"(?<![\w:])(?:streamnb_\w+|\w+:streamnb_[\w:]+)(?:\{[^}]*\})?")


def panel_queries(deploy):
    text = (deploy / "grafana/dashboards/streamnb.json").read_text()
    for variable, value in VARIABLES.items():
        text = text.replace(variable, value)
    panels = json.loads(text)["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", ())]


def prometheus(deploy, folder, address, targets):
    """The shipped configuration, but quicker and with its targets on loopback."""
    config = yaml.safe_load((deploy / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(deploy / "prometheus" / each) for each in config["rule_files"]]
    (job,) = config["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": targets}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    options = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    options += (f"--web.listen-address={address}",)
    return Process(*options, program=[require("prometheus")], cwd=folder)


def test_rules_and_panels_find_their_series_and_see_flipped_labels(
    deploy, rules, kafka, name, launch, tmp_path
):
    address, service, joiner, enricher, http = (free_address() for _ in range(5))
    (tmp_path / "history.toml").write_text('history.features.n = {statistic="count", by="x0"}')

    def ask(path):
        status, body = http_get(address, f"/api/v1/{path}")
        assert status == 200, body
        return json.loads(body)["data"]

    def answer(query):
        return ask(f"query?{urlencode({'query': query})}")["result"]

    panels = panel_queries(deploy)
    selectors = SELECTOR.findall(" ".join(panels + [rule["expr"] for rule in rules]))
    unanswered = {*selectors, *panels}
    seeds = iter(range(1000))

    def traffic_answers_everything():
        seed = next(seeds)
        batch = labelled_events(200, seed, prefix=f"{seed}-")
        kafka.send(f"{name}.events", [*batch, b"not JSON", b"\0\0\0\0\1Avro"])
        kafka.send(f"{name}.labels", [*batch, {"id": f"unknown-{seed}", "label": "low"}, b"{"])
        unanswered.difference_update([query for query in unanswered if answer(query)])
        return not unanswered

    for topic in ("events", "labels", "labelled"):
        kafka.create(f"{name}.{topic}")
    with prometheus(deploy, tmp_path, address, [service, joiner, enricher, http]) as server:
        running = launch("run", "--http", service)
        launch("join", "--http", joiner, "--window", "1s", "--grace", "0s")
        launch("run", "--role", "enricher", "--http", enricher, "-c", tmp_path / "history.toml")
        running.wait_for("learner: active")
        launch("serve", "--http", http)
        kafka.grow(f"{name}.labelled", 2)  # Interrupts the learner, so that this is counted too.
        server.wait_for("Server is ready")
        try:
            eventually(traffic_answers_everything, seconds=90)
        except TimeoutError:
            assert not unanswered

        evaluated = [rule for group in ask("rules")["groups"] for rule in group["rules"]]
        assert [rule["health"] for rule in evaluated] == ["ok"] * len(rules)
        assert [each["value"][1] for each in answer('up{job="streamnb"}')] == ["1"] * 4

        # The learner may agree with these before it publishes, and the alert must still see it.
        alert = 'ALERTS{alertname="StreamNBModelSurprised"}'
        assert not answer(alert)
        kafka.send(f"{name}.labelled", labelled_events(3000, classes=CLASSES[::-1]), partition=0)
        eventually(lambda: answer(alert), alert)

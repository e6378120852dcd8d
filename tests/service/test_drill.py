"""Seeing bad labels and undoing them, on a real broker."""

import json
import subprocess
import time
from datetime import UTC, datetime

import pytest
import yaml

from tests.harness import manual
from tests.harness.commands import invoke
from tests.harness.events import CLASSES, events, labelled_events
from tests.harness.requirements import require

GOOD = labelled_events(3000)
FLIPPED = labelled_events(500, seed=5, classes=CLASSES[::-1])


def is_firing(learner, folder, surprises_before=0):
    """Whether a shipped quality rule fires after two minutes of the learner's present figures."""
    series = [
        {
            "series": f'streamnb_log_loss{{job="streamnb", predictor="{predictor}"}}',
            "values": f"{learner.metric('log_loss', predictor=predictor)}x10",
        }
        for predictor in ("model", "prior")
    ]
    surprises = f"{surprises_before} {learner.metric('surprises_total')}x10"
    series.append({"series": 'streamnb_surprises_total{job="streamnb"}', "values": surprises})
    firing = 'group(ALERTS{alertname=~"StreamNBModel.*", alertstate="firing"})'
    check = {"expr": firing, "eval_time": "2m", "exp_samples": [{"value": 1}]}
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    rules = str(manual.ROOT / "deploy/prometheus/alerts.yml")
    (folder / "case.yml").write_text(yaml.safe_dump({"rule_files": [rules], "tests": [case]}))
    command = [require("promtool"), "test", "rules", folder / "case.yml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 or "got: nil" in done.stdout + done.stderr, done
    return done.returncode == 0


@pytest.fixture
def ask(kafka, name):
    """Gives each partition the same events. Returns their posteriors and model versions."""
    asked = []

    def ask():
        asked.append(prefix := f"{len(asked)}/")
        for partition in range(4):
            kafka.send(f"{name}.events", events(25, prefix=prefix), partition=partition)
        answers = kafka.read_json(f"{name}.posteriors", 100 * len(asked))
        latest = sorted((a for a in answers if a["id"].startswith(prefix)), key=lambda a: a["id"])
        return [each["posteriors"] for each in latest], {each["model"] for each in latest}

    return ask


def test_flipped_labels_are_seen_and_undone(kafka, name, serve, command, ask, tmp_path):
    def start():
        return serve(role="learner"), serve(role="scorer"), serve(role="scorer")

    def until_served(version):
        for scorer in scorers:
            scorer.until(lambda s=scorer: s.metric("model_version") >= version, "the version")

    learner, *scorers = start()
    for first in range(0, len(GOOD), 1000):
        kafka.send(f"{name}.labelled", GOOD[first : first + 1000])
        healthy = learner.until_learned(first + 1000).manifest.version
    until_served(healthy)
    before, _ = ask()
    accuracy = learner.metric("accuracy", predictor="model")
    assert accuracy > 0.85
    assert not is_firing(learner, tmp_path)

    kafka.send(f"{name}.labelled", FLIPPED)
    until_served(learner.until_learned(3500).manifest.version)
    # By 10 to 30 points: the smaller the batches, the sooner the model adapts.
    assert learner.metric("accuracy", predictor="model") < accuracy - 0.05
    assert is_firing(learner, tmp_path)
    surprises = learner.metric("surprises_total")
    assert ask()[0] != before

    assert command("learning", "pause") == "learning is paused\n"
    kafka.send(f"{name}.labelled", FLIPPED)
    listed = json.loads(command("model", "list", "--json"))
    assert [each["version"] for each in listed if each["events"] == 3000] == [healthy]
    left_out = f"leaves out {name}.labelled:0 offsets 3000 to 3499; still to be learned: "
    assert left_out in command("model", "rollback", healthy, "--dry-run")
    assert json.loads(command("model", "list", "--json")) == listed

    assert left_out in command("model", "rollback", healthy)
    restored = learner.snapshot().manifest.version
    assert restored > listed[-1]["version"]
    until_served(restored)
    assert ask() == (before, {restored})
    assert not is_firing(learner, tmp_path, surprises)

    for each in (learner, *scorers):
        each.stop()
    learner, *scorers = start()
    assert ask() == (before, {restored})
    status = json.loads(command("status", "--json"))
    assert (status["model"]["paused"], status["model"]["events"]) == (True, 3000)
    assert status["lag"]["learner"] == 500

    assert "offsets 3000 to 3999\n" in command("model", "rollback", healthy, "--resume-from", "now")
    command("learning", "resume")
    kafka.send(f"{name}.labelled", GOOD[:7])
    assert learner.until_learned(3001).manifest.events == 3007


def test_a_rollback_learns_again_from_a_time_but_nothing_twice(kafka, name, serve, command):
    learner, hour_ago = serve(role="learner"), int(time.time()) - 3600
    kafka.send(f"{name}.labelled", GOOD[:200], timestamp=1000 * hour_ago)
    healthy = learner.until_learned(200).manifest.version
    kafka.send(f"{name}.labelled", FLIPPED[:50], timestamp=1000 * (hour_ago + 60))
    kafka.send(f"{name}.labelled", GOOD[200:230], timestamp=1000 * (hour_ago + 120))
    learner.until_learned(280)

    for moment, count in (
        (datetime.fromtimestamp(hour_ago + 90, UTC).isoformat(), 230),
        ("2h", 280),
    ):
        command("model", "rollback", healthy, "--resume-from", moment)
        learner.until(lambda: not json.loads(command("status", "--json"))["lag"]["learner"], "it")
        assert learner.snapshot().manifest.events == count


def test_a_command_waits_for_the_next_learner(kafka, bootstrap, name, serve):
    where = ("-b", bootstrap, "--name", name)
    learner = serve(role="learner")
    kafka.send(f"{name}.labelled", GOOD[:200])
    learner.until_learned(200)
    code, _, said = invoke("model", "rollback", 999, *where)
    assert (code, "version 999 is not kept" in said) == (2, True)
    learner.stop()

    kafka.send(f"{name}.labelled", FLIPPED)
    kafka.send(f"{name}.control", [b"not a command"])
    code, _, said = invoke("learning", "pause", "--wait", 0, *where)
    assert (code, "the command stays" in said) == (1, True)
    learner = serve(role="learner")
    learner.until(lambda: learner.metric("learning_paused"), "the pause")
    assert learner.snapshot().manifest.events == 200

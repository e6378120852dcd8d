"""A running service of the last release is upgraded in the manual's order, under traffic."""

import io
import json
import os
import subprocess
import tarfile
from collections import Counter
from itertools import count

import pytest

from streamnb.model.engine import Engine
from tests.harness import manual
from tests.harness.commands import invoke
from tests.harness.events import labelled_events
from tests.harness.processes import eventually
from tests.harness.requirements import cannot_run
from tests.harness.traffic import Traffic

RELEASE = "14c99d1"


@pytest.fixture
def launch_old(launch, tmp_path):
    command = ["git", "archive", RELEASE, "streamnb"]
    done = subprocess.run(command, cwd=manual.ROOT, capture_output=True)
    if done.returncode:
        cannot_run(f"commit {RELEASE} is not in this checkout")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(tmp_path, filter="data")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    return lambda *arguments: launch(*arguments, cwd=tmp_path, env=environment)


def test_scorers_and_joiner_first_and_the_learner_last(kafka, bootstrap, name, launch_old, serve):
    topics = events, labels = f"{name}.events", f"{name}.labels"
    for topic in topics:
        kafka.create(topic, 2)

    def batches():
        """Each label comes three batches after its event, so some are pending at any time."""
        waiting = [[], [], []]
        for number in count():
            new = labelled_events(2, seed=number, prefix=f"{number}/")
            waiting.append([{"id": each["id"], "label": each.pop("label")} for each in new])
            yield {events: new, labels: waiting.pop(0)}

    def run(*arguments):
        return invoke(*arguments, "-b", bootstrap, "--name", name)

    def until_more_is_scored_and_learned():
        learned = scorer.snapshot().manifest.events
        scorer.until_served(learned + 5)
        scorer.until_counted(scorer.metric("records_total") + 5, outcome="scored")

    # The plainest model, and one process after another, so that few kernels are compiled, and once.
    old_joiner = launch_old("join")
    old_learner = launch_old("run", "--role", "learner", "--density", "gaussian", "--no-calibrate")
    with Traffic(kafka, batches()) as traffic:
        old_learner.wait_for("learner: active")
        (old_scorer := launch_old("run", "--role", "scorer", "--exact")).wait_for("assigned")
        (forgotten := launch_old("run", "--role", "scorer", "--exact")).wait_for("assigned")
        kafka.read(f"{name}.posteriors", 30)
        code, _, said = run("model", "set", "--threshold", "mid=0.1", "--wait", 120)
        assert (code, "the learner is too old" in said) == (1, True)

        assert old_scorer.stop() == 0
        scorer = serve(role="scorer")
        until_more_is_scored_and_learned()
        serve("join")
        assert old_joiner.stop() == 0
        until_more_is_scored_and_learned()
        assert old_learner.stop() == 0
        last_old = scorer.snapshot()
        serve(role="learner")
        until_more_is_scored_and_learned()
        assert (forgotten.wait(), "upgrade streamnb" in forgotten.log) == (2, True)

        # An old version is still there to go back to.
        version = last_old.manifest.version
        assert run("model", "rollback", version, "--resume-from", "version").code == 0
        until_more_is_scored_and_learned()

    sent, answered = traffic.sent[events], traffic.sent[labels]
    eventually(lambda: not json.loads(run("status", "--json").out)["lag"]["scorer"], "the scorer")
    posteriors = kafka.read_json(f"{name}.posteriors", len(sent))
    assert Counter(each["id"] for each in posteriors) == Counter(each["id"] for each in sent)
    newest, labelled = scorer.until_learned(len(answered)), kafka.read_json(f"{name}.labelled")
    assert Counter(each["id"] for each in labelled) == Counter(each["id"] for each in answered)
    expected, since = Engine.from_bytes(last_old.model), labelled[last_old.manifest.events :]
    expected.learn([each["features"] for each in since], [each["label"] for each in since])
    assert newest.model == expected.to_bytes()
    assert not kafka.read(f"{name}.dead")

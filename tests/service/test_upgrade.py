"""A running service of the last release is upgraded in the manual's order, under traffic."""

import io
import json
import os
import subprocess
import zipfile
from collections import Counter

import pytest

from streamnb import History
from tests.harness import manual
from tests.harness.requirements import cannot_run
from tests.harness.traffic import Traffic
from tests.history.samples import payments
from tests.service.enrich.samples import TABLE, native

RELEASE = "2fa5203"


@pytest.fixture
def launch_old(launch, tmp_path):
    command = ["git", "archive", "--format=zip", RELEASE, "streamnb"]
    done = subprocess.run(command, cwd=manual.ROOT, capture_output=True)
    if done.returncode:
        cannot_run(f"commit {RELEASE} is not in this checkout")
    with zipfile.ZipFile(io.BytesIO(done.stdout)) as archive:
        archive.extractall(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "STREAMNB_HISTORY": json.dumps(TABLE)}
    environment |= {"NUMBA_OPT": "0", "NUMBA_BOUNDSCHECK": "0"}  # So its kernels compile sooner.
    return lambda *arguments: launch(*arguments, cwd=tmp_path, env=environment)


@pytest.mark.long
def test_a_service_with_history_and_a_half_done_join_goes_on(
    kafka, name, launch_old, serve, command
):
    topics = events, labels = f"{name}.events", f"{name}.labels"
    for topic in topics:
        kafka.create(topic)
    stream = native(payments(50_000, late=0))
    answers = [{"id": it["id"], "label": it["features"].get("amount", 0) > 9} for it in stream]

    def batches():
        """Each label comes three batches after its event, and some come first, so both wait."""
        for start in range(0, len(stream), 4):
            late = answers[max(start - 12, 0) : max(start - 8, 0)]
            early = answers[start + 8 : start + 9]
            yield {events: stream[start : start + 4], labels: late + early}

    def until_more_is_scored_and_learned():
        scorer.until_served(scorer.snapshot().manifest.events + 5)
        scorer.until_counted(scorer.metric("records_total") + 5, outcome="scored")

    # The plainest model, and one process after another, so that few kernels are compiled, and once.
    old_enricher = launch_old("run", "--role", "enricher")
    old_learner = launch_old("run", "--role", "learner", "--density", "gaussian", "--no-calibrate")
    old_enricher.wait_for("enricher: active")
    old_joiner = launch_old("join")
    with Traffic(kafka, batches()) as traffic:
        old_learner.wait_for("learner: active")
        old_scorer = launch_old("run", "--role", "scorer", "--exact")
        old_scorer.wait_for("assigned")
        kafka.read(f"{name}.posteriors", 30)

        scorer = serve(role="scorer", history=TABLE)
        for old, role in ((old_scorer, None), (old_joiner, "joiner"), (old_enricher, "enricher")):
            assert old.stop() == 0
            if role:
                serve(role=role, history=TABLE)
            until_more_is_scored_and_learned()
        assert old_learner.stop() == 0
        last_old = scorer.snapshot()
        serve(role="learner", history=TABLE)
        until_more_is_scored_and_learned()

        explained = json.loads(command("explain", 20, "--json"))
        assert TABLE["features"].keys() <= explained["features"].keys()

        # An old version is still there to go back to.
        command("model", "rollback", last_old.manifest.version, "--resume-from", "version")
        until_more_is_scored_and_learned()

    sent = traffic.sent[events]
    answered = {each["id"] for each in traffic.sent[labels]} & {each["id"] for each in sent}
    posteriors = kafka.read_json(f"{name}.posteriors", len(sent))
    assert [each["id"] for each in posteriors] == [each["id"] for each in sent]
    newest, labelled = scorer.until_learned(len(answered)), kafka.read_json(f"{name}.labelled")
    assert sorted(int(each["id"]) for each in labelled) == sorted(answered)
    expected = History(**TABLE).extend_many([each["features"] for each in sent])
    for each in labelled:
        assert each["features"] == pytest.approx(expected[int(each["id"])])
    counts = Counter(str(each["label"]) for each in labelled)
    assert (newest.manifest.class_counts, kafka.read(f"{name}.dead")) == (counts, [])

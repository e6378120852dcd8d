"""The manual's steps for removing someone's data keep everything else."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.harness.chargebacks import COUNT, START, done, manifest, pay, service, teach
from tests.harness.commands import invoke

pytestmark = pytest.mark.usefixtures("in_folder")


def test_the_weights_the_job_and_the_labels_that_wait_are_kept():
    history = {"features": {"seen": COUNT}}
    with service(history=history, default_sample=0.5, label_order="provisional") as driver:
        teach(driver, 0, 700)
        done(driver, "learning", "pause")
        before, now = manifest(driver), datetime.fromtimestamp((START + 2000) / 1000, UTC)
        last = {it["id"]: it for it in driver.read_json("labelled")}
        kept = [it for it in last.values() if it["features"]["card"] != "c3"]
        for record in kept:
            record.pop("replaces", None)
        Path("kept.jsonl").write_text("\n".join(map(json.dumps, kept)))
        code, _, err = invoke("train", "kept.jsonl", "-o", "kept.snb")
        assert code == 0, err
        driver.send("labels", pay(driver, 5000, 1), at=START + 5001)
        driver.settle(["joiner"])
        flags = "--purge", "--resume-from", now.isoformat()
        assert driver.command("model", "import", "kept.snb", *flags).code == 0
        done(driver, "learning", "resume")
        after = manifest(driver)
    assert after.job == before.job
    assert after.class_counts["fraud"] == 60 + 1
    assert after.class_counts["fine"] == pytest.approx(540, rel=0.1)

"""Rollbacks, imports and new jobs, with provisional labels, sampled defaults or old settings."""

import json
import tomllib
from pathlib import Path

import pytest

from streamnb.transport.memory import MemoryCluster
from streamnb.transport.ports import TopicNeed
from tests.harness.chargebacks import (
    COUNT,
    PLAIN,
    START,
    challenger,
    done,
    manifest,
    pay,
    service,
    set_job,
    teach,
)
from tests.harness.commands import invoke
from tests.harness.driver import Driver

pytestmark = pytest.mark.usefixtures("in_folder")


@pytest.mark.parametrize(
    ("flags", "learned"), [((), 200), (("--resume-from", "version"), 800)], ids=["out", "again"]
)
def test_a_rollback_leaves_out_the_labels_that_were_learned_since(flags, learned):
    with service() as driver:
        good, _ = teach(driver, 0, 100), teach(driver, 100, 600)
        done(driver, "model", "rollback", good, *flags)
        driver.crash()
        teach(driver, 700, 100)
        assert manifest(driver).class_counts == {"fine": 0.9 * learned, "fraud": 0.1 * learned}


@pytest.mark.parametrize("shares", [(1, 0.2), (0.2, 1)])
def test_a_label_replaces_what_its_event_got_before_the_sample_changed(shares):
    with service(default_sample=shares[0]) as driver:
        owed = pay(driver, 0, 500)
        driver.settle(["joiner", "learner"])
        Path("job.toml").write_text(f"default_sample = {shares[1]}")
        assert driver.command("model", "set", "--job", "job.toml").code == 0
        driver.crash()
        driver.send("labels", owed, at=START + 1000)
        driver.settle()
        records = driver.read_json("labelled")
        assert manifest(driver).job["default_sample"] == shares[1]
    got = {it["id"]: it.get("weight", 1) for it in records if "provisional" in it}
    withdrawn = {it["id"]: it.get("replaces_weight", 1) for it in records if "replaces" in it}
    assert withdrawn == {id_: it for id_, it in got.items() if int(id_) % 10 == 0} != {}


def test_quality_and_comparisons_allow_for_sampled_defaults():
    """The challenger's priors suit the labelled topic, and not the payments."""
    even = PLAIN | {"priors": {"fine": 0.5, "fraud": 0.5}}
    with service(default_sample=0.1) as live:
        teach(live, 0, 500)
        with challenger(live, role="learner", model_options=even) as new:
            for first in range(500, 8000, 500):
                new.settle(["learner"])
                teach(live, first, 500)
            found = json.loads(done(live, "compare", "new", "--json"))
        prior = manifest(live).progress.quality.figures()["prior"]
    assert found["positive"] == "fraud"
    assert found["models"]["streamnb"]["accuracy"] > 0.88 > found["models"]["new"]["accuracy"]
    assert found["log_loss_difference"] > 0.1
    assert prior["accuracy"] == pytest.approx(0.9, abs=0.03)
    assert prior["average_precision"] == pytest.approx(0.1, abs=0.03)


def test_a_new_job_counts_over_the_file_that_the_service_was_started_with():
    with service(window="1h") as driver:
        teach(driver, 0, 100)
        set_job(driver, 'window = "2h"')
        driver.crash()
        teach(driver, 100, 100)
        assert manifest(driver).job["window"] == "2h"
    for first, window in ((200, "3h"), (300, "1h")):
        with service(cluster=driver.cluster, window=window) as restarted:
            teach(restarted, first, 100)
            assert manifest(restarted).job["window"] == window


def test_a_window_that_no_joiner_could_start_with_is_refused():
    (cluster := MemoryCluster()).prepare({"streamnb.events": TopicNeed((), 1)})
    week = {"retention.ms": "604800000", "cleanup.policy": "delete"}
    cluster.described["streamnb.events"] = cluster.described["streamnb.events"][0], week
    with service(cluster=cluster) as driver:
        teach(driver, 0, 100)
        Path("job.toml").write_text('window = "30d"')
        code, _, err = driver.command("model", "set", "--job", "job.toml")
    assert (code, "need retention.ms" in err) == (2, True)


def test_an_enricher_keeps_its_job_when_the_new_one_does_not_fit_its_partitions(caplog):
    history = {"features": {"n": COUNT}}
    with Driver(role="learner", history=history, partitions=1) as learner:
        own = {"role": "enricher", "history": history, "partition_by": "card"}
        with Driver(cluster=learner.cluster, **own) as enricher:
            enricher.step()
            learner.step()
            Path("job.toml").write_text('[history.features]\nm = {statistic="count", by="x"}')
            assert learner.command("model", "set", "--job", "job.toml").code == 0
            enricher.send("events", [{"features": {"card": "a", "x": 1}}], keys=[b"a"])
            enricher.settle(["enricher"])
            assert [it["features"]["n"] for it in enricher.read_json("enriched")] == [0]
    assert "the model's job cannot be followed" in caplog.text


@pytest.mark.parametrize(
    ("features", "flags", "field"),
    [
        ('{ x = "x", leak = "leak" }', ("--ignore", "leak"), "leak"),
        ('"."', ("--ignore", "leak"), "Leak"),
        ('"."', ("--weight", "w"), "w"),
        ('"p"', ("--label-time", "p.when", "--time", "at"), "when"),
    ],
)
def test_what_train_kept_from_the_model_is_not_learned_from_a_topic(features, flags, field):
    rows = [{"x": n % 2 + n / 100, "at": START + n, field: 10**9 + n} for n in range(100)]
    rows = [{"p": it | {"when": START + 500}} for it in rows] if field == "when" else rows
    labelled = [it | {"label": n % 2} for n, it in enumerate(rows)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, labelled)))
    Path("job.toml").write_text(f"[mapping]\nfeatures = {features}")
    code, _, err = invoke("train", "rows.jsonl", "-c", "job.toml", "-o", "m.snb", *flags)
    assert code == 0, err
    with Driver(model="m.snb") as driver:
        driver.send("labelled", labelled)
        driver.settle()
        assert (manifest(driver).events, field in manifest(driver).features) == (200, False)


@pytest.mark.parametrize("given", [{}, {"window": "2s"}])
def test_a_rollback_does_not_shorten_the_window(given):
    with service(**given) as driver:
        version = teach(driver, 0, 200)
        Path("longer.toml").write_text('window = "3d"')
        done(driver, "model", "set", "--job", "longer.toml")
        done(driver, "model", "rollback", version)
        assert manifest(driver).job["window"] == "3d"
        driver.crash()
        teach(driver, 200, 10)
        assert manifest(driver).job["window"] == "3d"


def test_a_purge_passes_over_the_labels_that_the_learner_had_yet_to_read():
    with service() as driver:
        teach(driver, 0, 200)
        done(driver, "model", "export", "-o", "kept.snb")
        done(driver, "learning", "pause")
        driver.send("labels", pay(driver, 200, 100), at=START + 200)
        driver.settle(["joiner"])
        done(driver, "model", "import", "kept.snb", "--purge", "--resume-from", "2100-01-01")
        done(driver, "learning", "resume")
        teach(driver, 300, 100)
        assert manifest(driver).class_counts == {"fine": 270, "fraud": 30}


def test_a_learner_that_does_not_know_the_partitions_key_takes_no_new_one():
    """No enricher could start again under a job that does not fit its partitions."""
    history = {"features": {"n": COUNT}}
    with Driver(role="learner", history=history) as learner:
        own = {"role": "enricher", "history": history, "partition_by": "card", "partitions": 2}
        with Driver(cluster=learner.cluster, **own) as enricher:
            enricher.step()
        learner.step()
        for by, code in (("x", 1), ("card", 0)):
            Path("job.toml").write_text(f'history.features.m = {{statistic="count", by="{by}"}}')
            outcome = learner.command("model", "set", "--job", "job.toml")
            assert (bool(outcome.code), "--partition-by" in outcome.err) == (code, code)


@pytest.mark.parametrize("default_label", [None, "fine"])
def test_a_file_whose_classes_are_not_the_live_ones_is_refused(default_label):
    rows = [f"{n % 10 + n / 999},{int(n % 10 == 0)}" for n in range(200)]
    Path("past.csv").write_text("\n".join(["x,label", *rows]))
    Path("job.toml").write_text('mapping.aliases = {0 = "fine", 1 = "fraud"}')
    with service(default_label=default_label) as driver:
        labels = ["fine", "fraud"] * 60
        driver.send(
            "labelled", [{"features": {"x": n}, "label": it} for n, it in enumerate(labels)]
        )
        driver.settle()
        assert invoke("train", "past.csv", "-o", "m.snb").code == 0
        assert "train it with aliases" in driver.command("model", "import", "m.snb").err
        assert invoke("train", "past.csv", "-o", "n.snb", "-c", "job.toml").code == 0
        done(driver, "model", "import", "n.snb")
        assert manifest(driver).class_counts == {"fine": 180, "fraud": 20}
        set_job(driver, 'mapping.aliases = {fine = "0", fraud = "1"}')
        done(driver, "model", "import", "m.snb")
        assert manifest(driver).class_counts == {"0": 180, "1": 20}


def test_an_import_keeps_the_order_in_which_labels_are_learned():
    rows = [f"{n % 10 + n / 999},{'fine' if n % 10 else 'fraud'}" for n in range(200)]
    Path("past.csv").write_text("\n".join(["x,label", *rows]))
    Path("job.toml").write_text('default_label = "fine"\nlabel_order = "event"')
    assert invoke("train", "past.csv", "-o", "m.snb", "-c", "job.toml").code == 0
    with service() as driver:
        teach(driver, 0, 100)
        done(driver, "model", "import", "m.snb")
        teach(driver, 100, 100)
        assert manifest(driver).class_counts == {"fine": 270, "fraud": 30}


@pytest.mark.parametrize(
    "mapping",
    [
        'features = "."',
        'features = "."\nnamed = { card = "pan" }',
        'features = { x = "x", card = "pan", email = "email" }',
    ],
)
def test_fields_that_a_history_dropped_stay_out_once_its_last_key_is_dropped(mapping):
    job = f'[mapping]\n{mapping}\n[history]\nkeys = ["card"]\ndrop = ["card", "email"]'
    event = {"x": 1, "pan" if "pan" in mapping else "card": "c", "email": "ann@example.org"}
    with service(**tomllib.loads(job)) as driver:
        driver.send("labelled", [{"x": n, "label": n % 2} for n in range(100)])
        driver.send("events", [event])
        driver.settle()
        done(driver, "model", "set", "--drop", "card")
        driver.send("events", [event])
        driver.settle(["joiner"])
        assert driver.read_json("labelled")[-1]["features"] == {"x": 1}
        assert "enricher" not in driver.status().lag
        set_job(driver, job.replace('drop = ["card", "email"]', ""))
        driver.send("events", [event])
        driver.settle()
        features = driver.read_json("labelled")[-1]["features"]
        assert ("card.count_1h" in features, features.keys() & event) == (True, {"x"})

"""`model set`, `import` and `promote`, through the real commands and loops without a broker."""

import json
from contextlib import closing

import pytest
from msgspec.structs import replace

from streamnb import SettingsError
from streamnb.model.engine import Engine
from streamnb.service.versions.model_topic import ModelTopic
from streamnb.transport.records import Partition
from tests.harness.driver import FAULTS, Driver
from tests.harness.events import events, labelled_events
from tests.harness.threads import trained

PLAIN = {"density": "gaussian", "calibrate": False}
OTHER = PLAIN | {"smoothing": 0.0}
LABELLED = labelled_events(60)


def taught(count=20, faults=None, **settings):
    driver = Driver(faults, **{"min_labels": 10, "model_options": PLAIN} | settings)
    driver.send("labelled", LABELLED[:count])
    driver.settle()
    return driver


def newest(driver):
    with closing(ModelTopic(driver.cluster, driver.settings.topics.model)) as topic:
        return topic.newest()


def options(driver):
    return Engine.from_bytes(newest(driver).model).options


def succeeds(driver, *arguments):
    code, said, error = driver.command(*arguments)
    assert code == 0, error
    driver.settle()
    return said


def scored(driver):
    driver.send("events", events(30))
    driver.settle()
    return driver.read_json("posteriors")[-30:]


def test_a_threshold_is_a_version_that_a_rollback_undoes():
    with taught() as driver:
        before, version = scored(driver), newest(driver).manifest.version
        said = succeeds(driver, "model", "set", "--threshold", "mid=0.001")
        assert said == f"published version {version + 1}: set threshold mid=0.001\n"
        after = scored(driver)
        assert [each["posteriors"] for each in after] == [each["posteriors"] for each in before]
        flagged = [each["prediction"] == "mid" for each in after]
        assert flagged == [each["posteriors"]["mid"] >= 0.001 for each in after]
        assert sum(flagged) > sum(each["prediction"] == "mid" for each in before)

        succeeds(driver, "model", "set", "--threshold", "none")
        assert not options(driver).threshold
        succeeds(driver, "model", "rollback", version + 1)
        assert options(driver).threshold == {"mid": 0.001}
        succeeds(driver, "model", "rollback", version)
        assert newest(driver).model == trained(LABELLED[:20], **PLAIN).to_bytes()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "give --threshold"),
        (("--threshold", "mid=2"), "threshold"),
        (("--threshold", "Mid=0.1"), "Mid"),
        (("--threshold", "mid=0.1", "--features", "nothing=kde"), "nothing"),
    ],
)
def test_a_bad_change_is_refused_with_its_cause_and_changes_nothing(flags, cause):
    with taught() as driver:
        before = newest(driver).model
        code, _, said = driver.command("model", "set", *flags)
        assert (code, cause in said, newest(driver).model) == (2, True, before)


def test_only_flags_are_set_and_not_the_files_options(tmp_path):
    (tmp_path / "old.toml").write_text("costs = { mid = { low = 9 } }")
    with taught() as driver:
        succeeds(driver, "model", "set", "--threshold", "mid=0.1", "-c", tmp_path / "old.toml")
        assert options(driver).costs is None


def test_a_restart_with_the_old_flags_keeps_what_a_command_set(caplog):
    with taught(model_options=PLAIN | {"threshold": {"mid": 0.5}}) as driver:
        succeeds(driver, "model", "set", "--threshold", "mid=0.001")
        driver.crash()
        assert len(scored(driver)) == 30
        assert options(driver).threshold == {"mid": 0.001}
        assert "ignoring setting threshold" in caplog.text

        driver.crash()
        driver.settings = replace(driver.settings, model_options={"density": "kde"})
        with pytest.raises(SettingsError, match="setting density"):
            driver.settle()


def test_a_model_larger_than_a_record_is_imported_and_goes_on_learning(tmp_path, monkeypatch):
    monkeypatch.setattr("streamnb.transport.memory.SIZE_LIMIT", 4000)
    past = labelled_events(300, seed=3)
    trained(past).save(tmp_path / "new.snb")
    assert (tmp_path / "new.snb").stat().st_size > 3 * 4000
    with taught() as driver:
        succeeds(driver, "model", "import", tmp_path / "new.snb")
        driver.send("labelled", LABELLED[20:])
        driver.settle()
        assert newest(driver).model == trained(past + LABELLED[20:]).to_bytes()
        assert len(newest(driver).versions()) == newest(driver).manifest.version


def test_a_model_that_scorers_would_not_serve_is_not_imported(tmp_path):
    trained(LABELLED[:5], **PLAIN).save(tmp_path / "young.snb")
    with taught() as driver:
        code, _, said = driver.command("model", "import", tmp_path / "young.snb", "--purge")
        assert (code, "needs 10 labelled events" in said) == (2, True)
        assert (newest(driver).manifest.events, newest(driver).versions()[0].version) == (20, 1)


def test_a_purge_leaves_compaction_nothing_but_the_new_version(tmp_path):
    trained(LABELLED[1:20], **PLAIN).save(tmp_path / "without.snb")
    with taught() as driver:
        succeeds(driver, "learning", "pause")
        driver.send("labelled", LABELLED[20:])
        assert driver.command("model", "import", tmp_path / "without.snb", "--purge").code == 0
        partition, live = Partition("streamnb.model", 0), {}
        for extent, _ in driver.cluster.logs[partition].batches:
            records = driver.cluster.logs[partition].read(partition, extent.base_offset)
            live |= dict(zip(records.keys(), records.values(), strict=True))
        version = newest(driver).manifest.version
        assert {key.split(b"/")[0] for key, value in live.items() if value} == {b"%d" % version}
        assert "not kept" in driver.command("model", "rollback", version - 1).err
        succeeds(driver, "learning", "resume")
        assert newest(driver).model == trained(LABELLED[1:], **PLAIN).to_bytes()


def challenger_of(live, **settings):
    shared = {"labelled_topic": "streamnb.labelled", "model_options": OTHER} | settings
    return Driver(cluster=live.cluster, name="new", role="learner", **shared)


@pytest.mark.parametrize("ahead", ["live", "challenger"])
def test_a_promotion_and_its_rollback_learn_each_label_once(ahead):
    with taught() as live, challenger_of(live) as challenger:
        challenger.settle(["learner"])
        version = newest(live).manifest.version
        succeeds(live, "learning", "pause" if ahead == "challenger" else "resume")
        live.send("labelled", LABELLED[20:40])
        (live if ahead == "live" else challenger).settle(["learner"])
        assert live.command("model", "promote", "new").code == 0
        live.send("labelled", LABELLED[40:])
        succeeds(live, "learning", "resume")
        assert newest(live).model == trained(LABELLED, **OTHER).to_bytes()

        succeeds(live, "model", "rollback", version, "--resume-from", "version")
        assert newest(live).model == trained(LABELLED, **PLAIN).to_bytes()


def test_a_model_of_other_labels_is_not_promoted():
    with taught() as live, challenger_of(live, labelled_topic="elsewhere") as challenger:
        challenger.send("labelled", LABELLED)
        challenger.settle(["learner"])
        for name, cause in (("new", "does not learn from"), ("streamnb", "is the live model")):
            code, _, said = live.command("model", "promote", name)
            assert (code, cause in said) == (2, True)


@pytest.mark.slow
def test_a_fault_at_any_step_of_a_promotion_changes_nothing():
    def promoted(faults):
        with taught(role="learner") as live, challenger_of(live) as challenger:
            challenger.settle(["learner"])
            live.send("labelled", LABELLED[20:])
            live.command("model", "promote", "new", "--wait", 0)
            start = live.calls
            live.faults = {start + call: fault for call, fault in faults.items()}
            live.settle(["learner"])
        notes = [each.note for each in newest(live).versions()]
        assert sum(note.startswith("promote") for note in notes) == 1
        assert newest(live).model == expected
        return live.calls - start

    expected = trained(LABELLED, **OTHER).to_bytes()
    for call in range(1, promoted({}) + 1):
        promoted({call: FAULTS[call % len(FAULTS)]})


def test_commands_that_waited_together_each_get_a_version():
    with taught() as driver:
        for share in (0.1, 0.2):
            driver.command("model", "set", "--threshold", f"mid={share}", "--wait", 0)
        driver.settle()
        listed = json.loads(driver.command("model", "list", "--json").out)
    assert [each["note"] for each in listed[-2:]] == [f"set threshold mid=0.{n}" for n in (1, 2)]


def test_a_flood_of_dead_letters_waits_for_the_budget(monkeypatch):
    monkeypatch.setattr("streamnb.service.runtime.transaction.MOST_HELD_BYTES", 1000)
    with taught(role="learner", publish_budget=1, publish_interval=0) as driver:
        version = newest(driver).manifest.version
        for _ in range(10):
            driver.send("labelled", [b"bad"] * 20)
            driver.step()
        assert newest(driver).manifest.version == version
        lag = {"role": "learner", "topic": "streamnb.labelled", "partition": "0"}
        assert driver.metrics.registry.get_sample_value("streamnb_lag_records", lag) == 180

        driver.crash()
        driver.settings = replace(driver.settings, publish_budget=10**15, publish_interval=1e9)
        for _ in range(20):
            driver.step()
    assert len(driver.read("dead")) == 200

"""The scorer, the joiner and the learner behind the enricher, without a broker."""

import json
import logging
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from streamnb import History, SettingsError
from streamnb.transport.ports import TopicNeed
from streamnb.transport.records import Partition
from tests.harness import manual
from tests.harness.driver import FAULTS, Driver
from tests.history.samples import DAY, FEATURES, payments
from tests.service.enrich.samples import LESSON, PLAIN, TABLE, enricher, native


def test_the_manuals_job():
    payment, chargeback, shown = map(json.loads, manual.blocks("docs/history.md", "json"))
    settings = tomllib.loads(manual.blocks("docs/history.md", "toml")[-1])
    before = payment | {"ref": "p-0", "time": "2026-03-02T01:12:09Z", "country": "NL"}
    with Driver(role="enricher", **settings) as driver:
        driver.send("events", [before, payment], at=1000)
        driver.send("labels", [chargeback], at=1000 * DAY)
        driver.send("events", [payment | {"ref": "closes every window"}], at=7000 * DAY)
        driver.settle(["enricher"])
    with Driver(joins=True, cluster=driver.cluster, **settings) as joiner:
        joiner.settle()
    copy = driver.read_json("enriched")[1]
    assert copy == shown | {"features": shown["features"] | {"usual": 0}}
    fine, fraud = (it for it in driver.read_json("labelled") if it["id"] == copy["id"])
    assert fine == copy | {"label": "fine", "provisional": True}
    assert fraud == copy | {"label": "fraud", "replaces": "fine"}


@pytest.mark.slow
@given(st.dictionaries(st.integers(1, 500), st.sampled_from(FAULTS), min_size=2, max_size=12))
def test_faults_of_every_role_lose_and_double_nothing(faults):
    events = native(payments(8, cards=2, late=0))
    with Driver(faults, history=TABLE, **PLAIN) as driver:
        driver.send("labelled", LESSON)
        driver.send("events", [*events[:3], None])
        driver.send("events", [*events[3:], b"bad"])
        driver.settle(["enricher", "scorer"])
    expected = History(**TABLE).extend_many([each["features"] for each in events])
    assert driver.read_json("enriched") == native(expected)
    assert [each["id"] for each in driver.read_json("posteriors")] == list(range(8))
    assert [value for value, _ in driver.read("dead")] == [b"bad"]


@pytest.mark.slow
def test_adding_and_removing_the_table_scores_and_learns_each_event_once(tmp_path):
    """Each label comes one change later than its event, and the joiner keeps its disk."""
    events = [{"ref": n, "of": event} for n, event in enumerate(payments(6000))]
    mapping, cluster = {"id": "ref", "features": "of"}, None
    for stage, table in enumerate([None, TABLE, None, TABLE]):
        settings = {"history": table, "mapping": mapping, **PLAIN}
        with (
            Driver(cluster=cluster, **settings) as driver,
            Driver(
                cluster=driver.cluster, joins=True, state_dir=str(tmp_path), **settings
            ) as joiner,
        ):
            cluster, start = driver.cluster, 1500 * stage
            if not stage:
                driver.send(
                    "labelled", [{"of": it["features"], "label": it["label"]} for it in LESSON]
                )
            if stage == 2:
                drops = [f"--drop={name}" for name in TABLE["features"]]
                assert driver.command("model", "set", *drops).code == 0
                driver.settle()
            for first in range(start, start + 1500, 100):
                driver.send("events", events[first : first + 100], first // 100 % 5 == 0)
            driver.send("events", [{"ref": f"bad {stage}"}])
            late = range(max(start - 1500, 0), start + 1500 * (stage == 3))
            driver.send("labels", [{"id": n, "label": n % 2} for n in late])
            driver.settle()
            joiner.settle()
            assert not stage or len(driver.read("enriched")) == (6000 if stage == 3 else 3000)
    assert sorted(each["id"] for each in driver.read_json("posteriors")) == list(range(6000))
    labelled = driver.read_json("labelled")[len(LESSON) :]
    assert sorted(int(each["id"]) for each in labelled) == list(range(6000))
    assert [json.loads(value)["ref"] for value, _ in driver.read("dead")] == [
        f"bad {n}" for n in range(4)
    ]
    copies = {each["id"]: each["features"] for each in driver.read_json("enriched")}
    assert all(each["features"] == copies[int(each["id"])] for each in labelled[3000:])


@pytest.mark.slow
def test_a_scorer_finds_its_place_wherever_it_stopped():
    events = native(payments(12_000))
    with enricher() as driver:
        for start in range(0, 12_000, 300):
            driver.step()
            driver.send("events", [*events[start : start + 299], None])
        driver.settle(["enricher"])
        driver.send("labelled", LESSON)
    for place in (1, 299, 5000, 11_990):
        driver.cluster.offsets["streamnb.scorer"][Partition("streamnb.events", 0)] = place
        before = len(driver.read("posteriors"))
        with Driver(cluster=driver.cluster, history=TABLE, **PLAIN) as scorer:
            scorer.settle()
        found = [each["id"] for each in driver.read_json("posteriors")[before:]]
        assert found == [n for n in range(place, 12_000) if n % 300 != 299]


@pytest.mark.parametrize("enricher_is", ["in the process", "started later"])
def test_from_the_latest_event_on_a_topic_that_is_in_use(enricher_is):
    events, settings = native(payments(9)), {"start_from": "latest", "history": TABLE, **PLAIN}
    is_apart = enricher_is == "started later"
    with Driver(role="scorer" if is_apart else "both", **settings) as driver:
        driver.send("events", events[:3])
        driver.start()
        driver.send("events", events[3:6])
        driver.send("labelled", LESSON)
        if is_apart:
            for role in ("enricher", "learner"):
                with Driver(role=role, cluster=driver.cluster, **settings) as other:
                    other.settle([role])
                    other.send("events", events[6:] if role == "enricher" else [])
                    other.settle([role])
        driver.settle()
    scored = [each["id"] for each in driver.read_json("posteriors")]
    assert scored == ([6, 7, 8] if is_apart else [3, 4, 5])


def test_a_table_that_is_added_from_the_latest_event_loses_no_pending_one():
    with Driver(joins=True) as joiner:
        joiner.send("events", native(payments(6)))
        joiner.settle()
    with enricher(cluster=joiner.cluster, start_from="latest") as driver:
        driver.settle(["enricher"])
    with Driver(joins=True, cluster=joiner.cluster, history=TABLE) as joiner:
        joiner.send("labels", [{"id": 1, "label": "a"}])
        joiner.settle()
    assert joiner.read_json("labelled") == [
        driver.read_json("enriched")[1] | {"id": "1", "label": "a"}
    ]


@pytest.mark.parametrize("short", ["streamnb.events", "streamnb.enriched"])
def test_both_the_events_and_their_copies_must_outlast_the_window(short):
    cluster = Driver().cluster
    cluster.described.pop(short, None)
    config = {"retention.ms": "1000", "cleanup.policy": "delete"}
    cluster.prepare({"streamnb.enriched": TopicNeed((), 2)} | {short: TopicNeed((), 2, config)})
    with pytest.raises(SettingsError, match=f"on topic '{short}', which has 1000"):
        Driver(joins=True, cluster=cluster, history=TABLE).step()


def test_a_deleted_history_is_built_again_and_nothing_is_scored_twice(caplog):
    events = payments(40)
    with Driver(history=TABLE, **PLAIN) as driver:
        driver.send("labelled", LESSON)
        driver.send("events", native(events[:30]))
        driver.settle()
        del driver.cluster.described["streamnb.history"]
        driver.crash()
        driver.send("events", native(events[30:], 30))
        driver.settings = replace(driver.settings, on_lost_state="restart")
        driver.settle()
    assert [each["id"] for each in driver.read_json("posteriors")] == list(range(40))
    assert driver.read_json("enriched")[-40:] == native(History(**TABLE).extend_many(events))
    assert "it will build it again" in caplog.text


def test_labelled_events_without_history_draw_a_warning_that_names_the_joiner(caplog):
    caplog.set_level(logging.WARNING)
    with Driver(history=TABLE, **PLAIN) as driver:
        keyless = {"features": {"amount": 1} | dict.fromkeys(FEATURES), "label": 0}
        driver.send("labelled", [*LESSON, keyless])
        driver.settle()
        assert "joiner" not in caplog.text
        driver.send("labelled", [*LESSON, {"features": {"amount": 1}, "label": 0}] * 2)
        driver.settle()
    assert caplog.text.count("streamnb.labelled:0:13 has none of the history features") == 1
    assert "`streamnb join`" in caplog.text

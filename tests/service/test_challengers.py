"""What a challenger takes from its champion, and what a promotion keeps of the live name."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from streamnb.service.learner.commands import ask_champion
from streamnb.service.versions.starting import with_job
from streamnb.settings import Settings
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

pytestmark = pytest.mark.usefixtures("in_folder")


@pytest.mark.parametrize("rolled_back", ["live", "new"])
def test_a_promotion_keeps_the_gaps_of_both_names(rolled_back):
    """The live name's lies ahead of the challenger, which has stopped."""
    with service() as live:
        good = teach(live, 0, 200)
        with challenger(live, role="learner") as new:
            new.settle(["learner"])
            own, _ = manifest(new).version, teach(live, 200, 300)
            if rolled_back == "new":
                new.settle(["learner"])
                assert new.command("model", "rollback", own, "--champion", "streamnb").code == 0
        if rolled_back == "live":
            done(live, "model", "rollback", good)
        done(live, "model", "promote", "new")
        teach(live, 500, 100)
        assert manifest(live).class_counts == {"fine": 270, "fraud": 30}


def test_a_promotion_keeps_the_live_rules_for_late_labels():
    with service(window="1h", history={"features": {"n": COUNT}}) as live:
        teach(live, 0, 100)
        with challenger(live) as new:
            new.settle()
        set_job(live, 'window = "6d"')
        done(live, "model", "promote", "new")
        assert manifest(live).job["window"] == "6d"


def test_a_promotion_keeps_the_live_budget():
    with service(model_options=PLAIN | {"budget": {"fraud": 0.2}}) as live:
        teach(live, 0, 200)
        with challenger(live, role="learner") as new:
            new.settle(["learner"])
        done(live, "model", "promote", "new")
        assert [*manifest(live).threshold] == ["fraud"]


@pytest.mark.parametrize("own", [{}, {"costs": {"fraud": {"fine": 9}}}], ids=["no rule", "costs"])
def test_a_promotion_keeps_the_live_threshold_unless_it_brings_a_rule_and_then_says_so(own):
    with service(model_options=PLAIN | {"threshold": {"fraud": 0.2}}) as live:
        teach(live, 0, 200)
        with challenger(live, role="learner", model_options=PLAIN | own) as new:
            new.settle(["learner"])
        assert ("it has lost its threshold" in done(live, "model", "promote", "new")) == bool(own)
        assert manifest(live).threshold == (None if own else {"fraud": 0.2})


def test_a_challenger_is_promoted_only_without_the_labels_that_were_rolled_back():
    with service() as live:
        good = teach(live, 0, 200)
        with challenger(live, role="learner") as new:
            new.settle(["learner"])
            before = manifest(new).version
            teach(live, 200, 300)
            new.settle(["learner"])
            done(live, "model", "rollback", good)
            assert "which were rolled back here" in live.command("model", "promote", "new").err
            again = "--resume-from", "version", "--champion", "streamnb"
            assert new.command("model", "rollback", before, *again).code == 0
            teach(live, 500, 100)
            new.settle(["learner"])
        done(live, "model", "promote", "new")
        assert manifest(live).class_counts == {"fine": 270, "fraud": 30}


def together(live, new, first):
    for _ in range(6):
        new.step()
        live.step()
    teach(live, first, 100)
    new.settle(["learner"])


@pytest.mark.parametrize(
    ("addition", "name"),
    [('keys = ["x"]', "x.count_1h"), ('features.n = {statistic = "count", by = "card"}', "n")],
)
def test_a_challenger_goes_on_and_restarts_when_its_champion_gains_a_feature(addition, name):
    with service(history={"keys": ["card"]}) as live:
        teach(live, 0, 100)
        with challenger(live, role="learner") as new:
            together(live, new, 100)
            set_job(live, f"history.{addition}")
            together(live, new, 300)
            set_job(live, 'window = "2d"')
            together(live, new, 400)
            new.crash()
            together(live, new, 500)
            assert name in manifest(new).features
            assert manifest(new).job["history"] == manifest(live).job["history"]


@pytest.mark.parametrize("was_dropped", [False, True])
def test_a_champion_learns_what_a_challenger_asked_for_once_its_own_job_names_it(was_dropped):
    added = {"m": COUNT | {"half_life": "1h"}}
    with service(history={"features": {"n": COUNT} | (added if was_dropped else {})}) as live:
        teach(live, 0, 100)
        with challenger(live, role="learner", history={"features": added}) as new:
            together(live, new, 100)
            if was_dropped:
                done(live, "model", "set", "--drop", "m")
                together(live, new, 200)
        assert "m" not in manifest(live).features
        assert "m" in live.read_json("enriched")[-1]["features"]
        set_job(live, 'history.features.m = { statistic = "count", by = "card", half_life = "1h" }')
        teach(live, 300, 100)
        assert "m" in manifest(live).features


def test_a_challenger_asks_again_for_a_feature_that_a_rollback_took_away():
    with service(history={"features": {"n": COUNT}}) as live:
        good = teach(live, 0, 100)
        added = {"features": {"m": COUNT | {"half_life": "1h"}}}
        with challenger(live, role="learner", history=added) as new:
            new.settle(["learner"])
            teach(live, 100, 100)
            new.settle(["learner"])
            done(live, "model", "rollback", good)
            assert "m" not in manifest(live).job["history"]["features"]
            for _ in range(10):
                new.step()
                live.step()
            teach(live, 200, 100)
        assert "m" in live.read_json("enriched")[-1]["features"]


@pytest.mark.parametrize(("holder", "ignore"), [("features", ["email"]), ("customer", [])])
def test_a_key_that_only_a_challenger_reads_and_drops_reaches_no_topic(holder, ignore):
    own = {"features": {"mails": {"statistic": "count", "by": "email"}}, "drop": ["email", "x"]}
    event = {"id": "e", "features": {"x": 1, "card": "c"}, "customer": {}}
    event[holder]["email"] = "ann@example.org"
    with service(history={"features": {"n": COUNT}}, mapping={"ignore": ignore}) as live:
        teach(live, 0, 100)
        mapping = {"named": {"email": f"{holder}.email"}}
        with challenger(live, role="learner", history=own, mapping=mapping) as new:
            new.settle(["learner"])
            live.settle()
            live.send("events", [event])
            live.settle()
            new.settle(["learner"])
        for topic in ("enriched", "labelled"):
            assert {*live.read_json(topic)[-1]["features"]} == {"x", "card", "n", "mails"}
        assert {*manifest(new).features} == {"card", "n", "mails"}
        assert {*manifest(live).features} == {"x", "card", "n"}


def test_an_import_does_not_bring_back_what_is_ignored_or_dropped():
    Path("kept.csv").write_text(
        "x,card,note,label\n"
        + "".join(f"{n},c,hi,{'fine' if n % 9 else 'fraud'}\n" for n in range(200))
    )
    with service(mapping={"ignore": ["note"]}) as live:
        teach(live, 0, 100)
        done(live, "model", "set", "--drop", "card")
        assert invoke("train", "kept.csv", "-o", "m.snb").code == 0
        assert "has learned ['card', 'note']" in live.command("model", "import", "m.snb").err
        flags = "--ignore", "note", "--features", "card=categorical"
        assert invoke("train", "kept.csv", "-o", "m.snb", *flags).code == 0
        done(live, "model", "import", "m.snb")
        assert {*manifest(live).features} == {"x", "card"}
        set_job(live, 'mapping.ignore = ["card"]')  # The live model keeps what it has learned.
        done(live, "model", "export", "-o", "own.snb")
        done(live, "model", "import", "own.snb")


@pytest.mark.parametrize("own", [{}, {"features": {"x": "kde"}}])
def test_a_challenger_reads_events_as_its_champion_does(own):
    readings = {"features": {"zip": "categorical"}, "time_formats": {"day": "day first"}}
    rows = [{"x": n % 2 + n / 99, "zip": n % 9, "day": "02/01/2026", "no": n} for n in range(200)]
    with service(model_options=PLAIN | readings, mapping={"features": "."}) as live:
        live.send("labelled", [it | {"label": it["no"] % 2} for it in rows])
        live.settle()
        done(live, "model", "set", "--drop", "no")
        live.send("events", [rows[0] | {"zip": "K1A0B1"}])
        for _ in range(2):  # It starts again under the same settings.
            with challenger(live, model_options=PLAIN | own) as new:
                new.settle()
        assert (len(new.read("posteriors")), new.read("dead")) == (1, [])
        done(live, "model", "promote", "new")
        live.send("events", [rows[0] | {"zip": "K1A0B1"}])
        live.settle()
        assert (sorted(manifest(live).features), live.read("dead")) == (["day", "x", "zip"], [])


def teach_rows(live, shape, count=200):
    rows = [shape({"x": n % 2 + n / 99, "no": n}) | {"label": n % 2} for n in range(count)]
    live.send("labelled", rows)
    live.settle()


def test_a_challenger_keeps_the_mapping_that_its_model_carries():
    with service(mapping={"features": "old"}, default_label=None) as live:
        teach_rows(live, lambda it: {"old": it, "new": {"y": it["x"]}})
        for settings in ({"mapping": {"features": "new"}}, {}):
            with challenger(live, **settings) as new:
                teach_rows(live, lambda it: {"old": it, "new": {"y": it["x"]}})
                new.settle()
        assert manifest(new).features == ("y",)


def test_a_challenger_that_only_passes_fields_through_reads_its_champions_features():
    mapping = {"features": {"x": "at.x", "no": "at.no"}}
    with service(mapping=mapping, default_label=None) as live:
        teach_rows(live, lambda it: {"at": it})
        done(live, "model", "set", "--drop", "no")
        with challenger(live, mapping={"passthrough": {"no": "at.no"}}) as new:
            new.settle()
        assert (manifest(new).features, new.read("dead")) == (("x",), [])


def test_a_promotion_does_not_bring_back_the_mapping_that_a_challenger_took():
    aliases = {"refund": "fraud", "void": "fraud"}
    with service(mapping={"features": "v1", "aliases": aliases}, default_label=None) as live:
        teach_rows(live, lambda it: {"v1": it})
        own = {"aliases": {"void": "fine"}, "passthrough": {"shop": "shop"}}
        with challenger(live, mapping=own) as new:
            new.settle()
        set_job(live, 'mapping = {features = "v2", aliases = {refund = "fine"}}')
        done(live, "model", "promote", "new")
        mapping = manifest(live).job["mapping"]
        assert (mapping["features"], mapping["passthrough"]) == ("v2", own["passthrough"])
        assert mapping["aliases"] == {"refund": "fine", "void": "fine"}
        with challenger(live, mapping=own) as new:  # It follows its champion when it starts again.
            new.settle()
        assert manifest(new).job["mapping"]["features"] == "v2"


def test_a_champion_is_known_by_the_events_that_it_scores():
    with service(events_topic="payments") as live:
        teach(live, 0, 200)
        live.cluster.prepare({"streamnb.events": TopicNeed((), 1)})
        settings = Settings(name="new", labelled_topic="streamnb.labelled", events_topic="payments")
        assert with_job(live.cluster, settings)[0].champion == "streamnb"


def test_a_promotion_keeps_how_ids_and_late_labels_are_read_now():
    with service(mapping={"labels": {"id": "payment"}}) as live:
        live.send("labels", [it | {"payment": it["id"]} for it in pay(live, 0, 200)], at=START + 1)
        live.settle()
        with challenger(live, role="learner") as new:
            new.settle(["learner"])
        set_job(live, 'mapping.labels.id = "txn"')
        done(live, "model", "promote", "new")
        late = [{"txn": it["id"], "label": "fraud"} for it in pay(live, 200, 100)]
        live.send("labels", late, at=START + 201)
        live.settle()
        assert manifest(live).class_counts == {"fine": 270, "fraud": 30}


@pytest.mark.parametrize(
    ("topics", "champion"),
    [
        ({"events_topic": "streamnb.events"}, "streamnb"),
        ({"events_topic": "other-region"}, None),
        ({"events_topic": "streamnb.events", "history_topic": "new.history"}, None),
    ],
)
def test_a_name_with_events_or_a_history_of_its_own_is_no_challenger(topics, champion):
    with service(history={"features": {"n": COUNT}}) as live:
        teach(live, 0, 100)
        settings = Settings(name="new", labelled_topic="streamnb.labelled", **topics)
        assert with_job(live.cluster, settings)[0].champion == champion


def test_a_champion_keeps_what_it_has_learned_when_a_challenger_asks_for_that():
    """A version of 0.2.0 does not list its features, so a challenger takes them all for new."""
    with service(history={"features": {"n": COUNT}}) as live:
        teach(live, 0, 100)
        settings = Settings(name="new", champion="streamnb", history=live.settings.history)
        ask_champion(live.cluster, settings, replace(manifest(live), job=None, features=()))
        teach(live, 100, 100)
        assert manifest(live).progress.replies
        assert "n" in manifest(live).features


def test_a_challenger_says_so_when_its_champion_refuses_its_feature(caplog):
    table = {"features": {"n": COUNT}}
    more = {"features": {"n": COUNT, "elsewhere": {"statistic": "count", "by": "amount"}}}
    with service(history=table, partition_by=COUNT["by"], partitions=1) as live:
        live.settle(["learner"])
        done(live, "learning", "resume")  # So that there is a version with the job.
        with challenger(live, history=more, role="learner") as new:
            for _ in range(30):
                live.step(), new.step()
    assert "its champion will not add its features" in caplog.text


@pytest.mark.parametrize(
    ("own", "table", "cause"),
    [
        (None, {}, "would wait for an enricher"),
        ({"keys": ["card"]}, {"expire": "10m"}, "change its own ['expire']"),
        ({"keys": ["card"]}, {"time": "x"}, "change its own ['time']"),
        ({"keys": ["card"]}, {"keys": ["card"], "numbers": ["y"]}, "['card.x_deviation']"),
    ],
)
def test_a_challenger_cannot_change_or_hold_up_its_champions_scores(own, table, cause, caplog):
    with service(history=own) as first:
        teach(first, 0, 100)
    before, added = manifest(first).job, table | {"features": {"m": COUNT}}
    live = service(cluster=first.cluster, role="learner")
    with live, challenger(live, role="learner", history=added) as new:
        for _ in range(20):
            new.step()
            live.step()
    assert manifest(live).job == before
    assert cause in caplog.text.partition("its champion will not add its features")[2]

"""A running name takes its job from its model, and follows a change of it."""

import json
import math
from pathlib import Path

import pytest

from streamnb import History, NaiveBayes
from streamnb.errors import ModelFileError, SettingsError
from tests.harness import cards
from tests.harness.chargebacks import manifest
from tests.harness.driver import Driver
from tests.harness.registries import Gateway

EVENTS, LABELS = cards.payments(1400)
PAST, LATER = 600, slice(600, 640)
SEEN = {"statistic": "count", "by": "shop"}
MORE = 'history.features.seen = { statistic = "count", by = "shop" }'


@pytest.fixture(autouse=True)
def trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cards.train(EVENTS[:PAST], LABELS[:PAST])


@pytest.fixture
def live():
    with Driver(model="m.snb", role="all", partitions=1) as driver:
        driver.settle()
        yield driver


def expected(events):
    extended = History.load("m.snbh").extend_many(events)
    return pytest.approx(NaiveBayes.load("m.snb").predict_proba_many(extended)[:, 1].tolist())


def scored(driver, events):
    driver.send("events", events)
    driver.settle()
    return [it["posteriors"]["fraud"] for it in driver.read_json("posteriors")[-len(events) :]]


def teach(driver, start, stop):
    driver.send("events", EVENTS[start:stop])
    driver.send("labels", [{"id": f"p{n}", "label": LABELS[n]} for n in range(start, stop)])
    driver.settle()


def done(driver, *arguments):
    code, out, err = driver.command(*arguments)
    assert code == 0, err
    for _ in range(3):
        driver.step()
    return out


def exported(driver):
    done(driver, "model", "export", "-o", "live.snb")
    return NaiveBayes.load("live.snb")


def test_a_restart_needs_neither_the_files_nor_any_settings(live):
    first = scored(live, EVENTS[600:620])
    live.crash()
    with Driver(cluster=live.cluster, partitions=1) as again:
        assert first + scored(again, EVENTS[620:640]) == expected(EVENTS[LATER])


def test_the_commands_and_the_service_work_under_a_secret(monkeypatch):
    monkeypatch.setenv("STREAMNB_HISTORY_SECRET", "pepper")
    with pytest.raises(SettingsError, match="made without a secret"):
        History.load("m.snbh")
    cards.train(EVENTS[:PAST], LABELS[:PAST])
    with Driver(model="m.snb", role="all", partitions=1) as driver:
        assert scored(driver, EVENTS[LATER]) == expected(EVENTS[LATER])
        assert "keys" in done(driver, "status")


def test_an_older_table_changes_no_posterior():
    older = {"time": "time", "features": {"gap": {"statistic": "since_last", "by": "card"}}}
    with Driver(model="m.snb", history=older) as driver:
        assert scored(driver, EVENTS[LATER]) == expected(EVENTS[LATER])


def test_an_import_brings_its_job_and_its_past_to_a_running_name():
    with Driver() as driver:
        driver.settle()
        done(driver, "model", "import", "m.snb")
        assert scored(driver, EVENTS[LATER]) == expected(EVENTS[LATER])
        assert (len(driver.read("events")), driver.read("labelled")) == (40, [])


def test_an_import_leaves_the_keys_that_the_service_has_seen_since(live):
    first = scored(live, EVENTS[600:610])
    done(live, "model", "import", "m.snb")
    assert first + scored(live, EVENTS[610:640]) == expected(EVENTS[LATER])


def test_without_the_past_nothing_starts_unless_that_is_asked_for(live):
    warm = expected(EVENTS[LATER])
    Path("m.snbh").unlink()
    version = live.status().model.version
    code, _, err = live.command("model", "import", "m.snb")
    assert (code, "m.snbh is missing" in err, live.status().model.version) == (2, True, version)
    with Driver(model="m.snb") as driver:
        with pytest.raises(ModelFileError, match="--no-past"):
            driver.start()
        assert driver.status().model is None
    with Driver(model="m.snb", past=False) as driver:
        assert scored(driver, EVENTS[LATER]) != warm


def test_an_enricher_that_was_not_given_the_model_file_does_not_start_cold():
    with Driver(model="m.snb", role="learner") as learner:
        learner.settle(["learner"])
        alone = Driver(cluster=learner.cluster, role="enricher")
        with alone, pytest.raises(SettingsError, match="give --model"):
            alone.step()


def test_a_job_that_conflicts_is_refused_and_changes_nothing(live):
    other = cards.JOB.replace('"since_last", by = "card"', '"since_last", by = "shop"')
    cards.train(EVENTS[:PAST], LABELS[:PAST], "other.snb", other)
    for arguments in ("set", "--job", "job.toml"), ("import", "other.snb"):
        code, _, err = live.command("model", *arguments)
        assert (code, "'gap' was learned as" in err) == (2, True), err
    assert scored(live, EVENTS[LATER]) == expected(EVENTS[LATER])
    with pytest.raises(SettingsError, match="'gap' was learned as"):
        Driver(cluster=live.cluster, history={"features": {"gap": SEEN}}).start()


def test_a_new_feature_reaches_roles_in_other_processes_without_a_restart(live):
    live.crash()
    roles = "enricher", "joiner", "scorer"
    others = [Driver(cluster=live.cluster, role=it, state_dir="pending") for it in roles]
    with Driver(cluster=live.cluster, role="learner") as learner, others[0], others[1], others[2]:
        for each in others:
            each.step()
        Path("more.toml").write_text(MORE)
        done(learner, "model", "set", "--job", "more.toml")
        for _ in range(3):
            for each in others:
                each.step()
        learner.send("events", EVENTS[600:800])
        learner.send("labels", [{"id": f"p{n}", "label": LABELS[n]} for n in range(600, 800)])
        for each in (*others, learner):
            each.settle(each.settings.roles)
        assert exported(learner).contributions().keys() == {
            "amount",
            "shop",
            "gap",
            "usual",
            "seen",
        }
        assert [it["id"] for it in learner.read_json("posteriors")] == [
            f"p{n}" for n in range(600, 800)
        ]


def test_a_renamed_field_is_read_once_its_path_is_listed(live):
    Path("new.toml").write_text('mapping.named.amount = ["total", "amount"]')
    done(live, "model", "set", "--job", "new.toml")
    renamed = [
        {"total" if k == "amount" else k: it for k, it in e.items()} for e in EVENTS[620:640]
    ]
    assert scored(live, EVENTS[600:620] + renamed) == expected(EVENTS[LATER])


def test_a_dropped_feature_is_forgotten_until_a_rollback(live):
    done(live, "model", "set", "--drop", "gap", "--drop", "shop")
    teach(live, 600, 700)
    assert exported(live).contributions().keys() == {"amount", "usual"}
    assert "gap" not in live.read_json("enriched")[-1]["features"]
    code, _, err = live.command("model", "set", "--drop", "shopp")
    assert (code, "has no ['shopp']" in err) == (2, True)
    done(live, "model", "rollback", 1)
    teach(live, 700, 710)
    assert "gap" in live.read_json("enriched")[-1]["features"]


ADDITIONS = [
    (MORE, "seen"),
    ('history = { keys = ["shop"], rates_of = ["fraud"] }', "shop.amount_deviation"),
]


@pytest.mark.parametrize(("addition", "name"), ADDITIONS)
def test_waiting_events_do_not_teach_what_a_rollback_took_out_of_the_job(live, addition, name):
    before = {*manifest(live).features}
    Path("more.toml").write_text(addition)
    done(live, "model", "set", "--job", "more.toml")
    teach(live, 600, 700)
    scored(live, EVENTS[700:800])
    done(live, "model", "rollback", 1)
    live.send("labels", [{"id": f"p{n}", "label": LABELS[n]} for n in range(700, 800)])
    live.settle()
    assert name in live.read_json("labelled")[-1]["features"]
    assert (manifest(live).events, {*manifest(live).features}) == (700, before)

    done(live, "model", "set", "--job", "more.toml")
    teach(live, 800, 900)
    assert name in manifest(live).features


def test_a_dropped_feature_is_learned_again_by_a_command_but_not_by_a_restart(live):
    table = {"features": {"gap": {"statistic": "since_last", "by": "card"}}}
    for by_restart, start in (False, 600), (True, 800):
        done(live, "model", "set", "--drop", "gap")
        live.crash()
        with Driver(
            cluster=live.cluster, role="all", history=table if by_restart else None
        ) as again:
            if not by_restart:
                done(again, "model", "set", "--job", "job.toml")
            again.settle()
            teach(again, start, start + 200)
            assert ("gap" in manifest(again).features) != by_restart


def test_a_restart_may_add_again_what_a_rollback_took_out(live):
    Path("more.toml").write_text(MORE)
    done(live, "model", "set", "--job", "more.toml")
    done(live, "model", "rollback", 1)
    live.crash()
    with Driver(cluster=live.cluster, role="all", history={"features": {"seen": SEEN}}) as again:
        again.settle()
        teach(again, 600, 700)
        assert "seen" in manifest(again).features


def test_what_the_history_drops_is_not_learned_from_the_labelled_topic(live):
    live.send("labelled", [event | {"label": "fine"} for event in EVENTS[LATER]])
    live.settle()
    model = exported(live)
    assert (sum(model.class_counts.values()), "card" in model.contributions()) == (640, False)


@pytest.mark.parametrize("option", ["--threshold", "--budget"])
def test_a_decision_that_was_set_outlasts_an_import(live, option):
    done(live, "model", "set", option, "fraud=0.02")
    before = live.status().model.threshold
    done(live, "model", "import", "m.snb")
    assert live.status().model.threshold == before == exported(live).threshold != None  # noqa: E711


def challenger(live, **settings):
    topics = {"labelled_topic": "streamnb.labelled", "events_topic": "streamnb.events"}
    return Driver(cluster=live.cluster, name="new", **topics, **settings)


def test_a_challenger_learns_a_feature_that_its_champion_lacks_and_is_promoted(live):
    with challenger(live, history={"features": {"seen": SEEN}}) as new:
        new.step()
        for _ in range(5):
            live.step()
        teach(live, 600, 900)
        new.settle()
        assert "seen" in exported(new).contributions()
        assert "seen" not in exported(live).contributions()
        assert len(new.read("posteriors")) == 300
        done(live, "model", "promote", "new")
    teach(live, 900, 950)
    explained = json.loads(done(live, "explain", "p949", "--json"))
    assert explained["features"]["seen"] == sum(
        it["shop"] == EVENTS[949]["shop"] for it in EVENTS[600:949]
    )
    assert "seen" in explained["explanation"]["features"]
    assert live.status().model.events == 350


def test_a_challenger_may_add_a_key_with_rates(live):
    with challenger(live, history={"keys": ["shop"], "rates_of": ["fraud"]}) as new:
        new.step()
        for _ in range(5):
            live.step()
        for start in 600, 750:
            teach(live, start, start + 150)
        new.settle()
        assert {"shop.fraud_rate", "shop.amount_deviation"} <= exported(new).contributions().keys()
    assert exported(live).contributions().keys() == {"amount", "shop", "gap", "usual"}


def test_a_champion_without_history_gets_an_enricher_for_its_challenger():
    with Driver(role="all", partitions=1, mapping={"id": "ref", "features": "."}) as live:
        teach(live, 0, 200)
        with challenger(live, history={"features": {"seen": SEEN}}) as new:
            new.step()
            for _ in range(5):
                live.step()
            teach(live, 200, 400)
            new.settle()
            assert "seen" in exported(new).contributions()
        assert "seen" not in exported(live).contributions()
        assert (len(live.read("posteriors")), live.status().model.events) == (400, 400)


def test_a_challenger_passes_over_the_labels_that_its_champion_rolled_back(live):
    teach(live, 600, 750)
    good = live.status().model.version
    teach(live, 750, 800)
    done(live, "model", "rollback", good)
    teach(live, 800, 820)
    with challenger(live) as new:
        new.settle()
        assert new.status().model.events == 170


def test_a_past_event_is_explained_by_the_version_that_scored_it(live):
    scored(live, EVENTS[LATER])
    teach(live, 640, 700)
    posterior = live.read_json("posteriors")[5]
    explained = json.loads(done(live, "explain", "p605", "--json"))
    why = explained["explanation"]
    odds = math.log(posterior["posteriors"][why["class"]] / posterior["posteriors"][why["versus"]])
    assert (explained["posterior"], explained["version"]) == (posterior, posterior["model"])
    assert why["bias"] + sum(why["features"].values()) == pytest.approx(odds)
    assert f"amount {EVENTS[605]['amount']}" in " ".join(done(live, "explain", "p605").split())

    done(live, "model", "import", "m.snb", "--purge")
    assert "the nearest that is kept" in done(live, "explain", "p605")
    code, _, err = live.command("explain", "nobody")
    assert (code, "no posterior with the id 'nobody'" in err) == (1, True)


def test_from_the_latest_event_a_scorer_skips_none_that_came_while_it_waited_for_its_job():
    with Driver(role="scorer", start_from="latest") as scorer:
        scorer.send("events", EVENTS[590:600])
        scorer.step()
        scorer.send("events", EVENTS[LATER])
        for role in ("learner", "enricher"):
            with Driver(cluster=scorer.cluster, role=role, model="m.snb") as other:
                other.settle([role])
        scorer.settle(["scorer"])
    assert [it["id"] for it in scorer.read_json("posteriors")] == [f"p{n}" for n in range(600, 640)]


def test_with_a_history_scoring_goes_on_where_it_was_when_the_offsets_have_expired(live):
    live.send("events", EVENTS[600:610], at=1000)
    live.settle()
    live.crash()
    del live.cluster.offsets["streamnb.scorer"]
    live.send("events", EVENTS[610:620], at=2000)
    live.settle()
    assert [it["id"] for it in live.read_json("posteriors")] == [f"p{n}" for n in range(600, 620)]


def test_with_a_registry_labels_and_a_new_job_have_their_own_mappings():
    """A NaN leaves a record to the general parser, of which each topic has its own."""
    Path("new.toml").write_text('mapping.named.amount = ["total", "amount"]')
    mapping = {"features": ".", "labels": {"id": "payment"}}
    with (
        Gateway(lambda _: (404, "")) as registry,
        Driver(role="all", mapping=mapping, registry={"url": registry.url}) as driver,
    ):
        driver.send("events", [{"id": "p", "amount": 1}])
        driver.send("labels", [{"id": "dispute", "payment": "p", "label": "a", "fee": math.nan}])
        driver.settle(["joiner", "learner"])
        assert driver.status().join.outcomes == {"joined": 1}
        done(driver, "model", "set", "--job", "new.toml")
        driver.send(
            "labelled",
            [{"total": 2, "label": "b", "amount": math.nan}, {"amount": 3, "label": "b"}],
        )
        driver.settle(["learner"])
        assert exported(driver).contributions().keys() == {"amount"}


def test_a_command_can_set_a_key_of_a_table_back_to_its_default(tmp_path):
    table = {"max_keys": 40, "features": {"n": {"statistic": "count", "by": "card"}}}
    (file := tmp_path / "more.toml").write_text(
        '[history]\nmax_keys = 10_000_000\nfeatures.n = { statistic = "count", by = "card" }'
    )
    with Driver(role="learner", history=table) as driver:
        driver.settle(["learner"])
        assert driver.command("model", "set", "--job", file).code == 0
        job = manifest(driver).job
    assert job["history"]["max_keys"] == 10_000_000

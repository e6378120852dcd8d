"""A running service takes in the past of an imported model. The library says what is right."""

import tomllib

import pytest

from streamnb import History
from streamnb.errors import ModelFileError
from tests.harness import cards
from tests.service.trained import (
    EVENTS,
    GAP,
    KEYS,
    LABELS,
    MAPPING,
    enriched,
    service,
    train,
    without_ids,
)

pytestmark = pytest.mark.usefixtures("in_folder")


def test_an_imported_model_brings_the_past_of_its_new_statistics_even_for_busy_keys():
    train(GAP)
    new = "".join(
        f'features.{kind} = {{ statistic = "{kind}", by = "card", half_life = "1h"{of} }}\n'
        for kind, of in [("count", "")]
        + [(it, ', of = "amount"') for it in ("sum", "mean", "deviation")]
    )
    library = train(GAP + new, "n.snb")
    missed, event = EVENTS[600], EVENTS[600] | {"ref": "next", "time": EVENTS[600]["time"] + 900}
    with service() as driver:
        enriched(driver, missed)
        assert driver.command("model", "import", "n.snb").code == 0
        assert enriched(driver, event) | {"ref": "next", "card": event["card"]} == pytest.approx(
            library.extend_one(event) | {"gap": 900, "card": event["card"]}
        )


def test_an_import_keeps_the_live_statistics_that_its_file_lacks():
    more = 'features.spent = { statistic = "sum", of = "amount", by = "card", half_life = "2h" }\n'
    more += 'features.usual = { statistic = "deviation", of = "amount", by = "card" }\n'
    library = train(GAP + more)
    cards.train(EVENTS[:620], LABELS[:620], "n.snb", MAPPING + GAP, ("--no-calibrate",))
    library.extend_many(EVENTS[600:620])
    job = tomllib.loads(MAPPING + GAP + more)
    with service(model=None, min_labels=10, **job) as driver:
        driver.send("events", EVENTS[:620])
        driver.settle(["enricher"])
        assert driver.command("model", "import", "n.snb").code == 0
        for event in EVENTS[620:630]:
            found, expected = enriched(driver, event), library.extend_one(event)
            assert (found["spent"], found["usual"]) == pytest.approx(
                (expected["spent"], expected["usual"])
            )


EXPORTS = {
    "ahead of the topic": EVENTS[:630],
    "of the last hours": EVENTS[500:620],
    "lacking rows": EVENTS[:620:2],
    "in another zone": [it | {"time": it["time"] + 4 * 3600} for it in EVENTS[:610]],
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_a_history_that_has_had_a_past_goes_on_as_if_nothing_were_imported(export):
    library = train(KEYS)
    labels = [LABELS[int(it["ref"][1:])] for it in export]
    cards.train(export, labels, "n.snb", MAPPING + KEYS, ("--no-calibrate",))
    with service() as driver:
        driver.send("events", EVENTS[600:620])
        driver.settle()
        assert driver.command("model", "import", "n.snb").code == 0
        driver.settle()
        driver.send("events", EVENTS[620:])
        driver.settle()
        counts = [it["features"]["card.count_30d"] for it in driver.read_json("enriched")]
    expected = library.extend_many(EVENTS[600:])
    assert counts == pytest.approx([it["card.count_30d"] for it in expected])


def with_columns(*names):
    return [
        it | {name: f"{name}{int(it['card'][1:]) % 3 + n % 7 // 6}" for name in names}
        for n, it in enumerate(EVENTS)
    ]


@pytest.mark.parametrize("old", [(), ("country",)], ids=["a free place", "no free place"])
@pytest.mark.parametrize("sent_from", [600, 590])
def test_a_column_that_only_the_new_file_has_in_full_gets_the_file_s_past(old, sent_from):
    before, after = with_columns(*old), with_columns("channel", *old)
    cards.train(before[:500], LABELS[:500], "m.snb", MAPPING + KEYS, ("--no-calibrate",))
    cards.train(after[:600], LABELS[:600], "n.snb", MAPPING + KEYS, ("--no-calibrate",))
    with service() as driver:
        driver.settle()
        driver.send("events", before[500:sent_from] + after[sent_from:610])
        driver.settle()
        assert driver.command("model", "import", "n.snb").code == 0
        driver.settle()
        driver.crash()
        driver.send("events", after[610:])
        driver.settle()
        found = [it["features"]["card.channel_share"] for it in driver.read_json("enriched")[-30:]]
    expected = [it["card.channel_share"] for it in History.load("n.snbh").extend_many(after[600:])]
    # A key's one or two events between the file's end and the import are not counted.
    assert found == pytest.approx(expected[-30:], abs=0.3)


def test_a_statistic_that_has_counted_more_than_the_file_keeps_its_own():
    more = 'features.spent = { statistic = "sum", of = "amount", by = "card" }\n'
    library, job = train(GAP + more), tomllib.loads(MAPPING + GAP + more)
    cards.train(EVENTS[550:590], LABELS[550:590], "n.snb", MAPPING + GAP + more)
    with service(model=None, min_labels=10, **job) as driver:
        driver.send("events", EVENTS[:600])
        driver.settle(["enricher"])
        assert driver.command("model", "import", "n.snb").code == 0
        for event in EVENTS[600:610]:
            assert enriched(driver, event)["spent"] == pytest.approx(
                library.extend_one(event)["spent"]
            )


def test_a_running_sum_of_both_signs_is_not_replaced_by_a_larger_one_of_an_older_file():
    events = [it | {"amount": (-1) ** (n % 3) * (n % 11) - 1.7} for n, it in enumerate(EVENTS)]
    job = MAPPING + 'features.spent = { statistic = "sum", of = "amount", by = "card" }\n'
    cards.train(events[:500], LABELS[:500], "n.snb", job, ("--no-calibrate",))
    expected = History.load("n.snbh").extend_many(events[500:])
    with service(model=None, min_labels=10, **tomllib.loads(job)) as driver:
        driver.send("events", events[:600])
        driver.settle(["enricher"])
        assert driver.command("model", "import", "n.snb").code == 0
        driver.settle()
        driver.send("events", events[600:])
        driver.settle()
        found = [it["features"]["spent"] for it in driver.read_json("enriched")[600:]]
    assert found == pytest.approx([it["spent"] for it in expected[100:]])


def test_a_file_that_added_a_key_can_be_imported_again_after_a_rollback():
    train(KEYS)
    train('keys = ["card", "shop"]\n', "n.snb")
    with service() as driver:
        driver.settle()
        version = driver.status().model.version
        assert driver.command("model", "import", "n.snb").code == 0
        for event in EVENTS[600:630]:
            enriched(driver, event)
        assert driver.command("model", "rollback", str(version)).code == 0
        driver.send("labels", [{"id": it["ref"], "label": "fine"} for it in EVENTS[600:630]])
        driver.settle()
        outcome = driver.command("model", "import", "n.snb")
    assert outcome.code == 0, outcome.err


@pytest.mark.parametrize(("sent", "crashes"), [(600, False), (620, False), (600, True)])
def test_a_joiner_s_pending_events_are_not_counted_on_top_of_the_file(sent, crashes):
    library, mapping = without_ids(600), {"id": "ref", "features": "."}
    with service(model=None, mapping=mapping, min_labels=10) as driver:
        for n, event in enumerate(EVENTS[540:sent], 540):
            driver.send("events", [event], at=1000 * event["time"])
            if n < 599:
                label = {"id": event["ref"], "label": LABELS[n]}
                driver.send("labels", [label], at=1000 * event["time"] + 1)
            if n % 20 == 18:  # So that the labelled events are stamped about as they come.
                driver.settle(["joiner"])
        driver.settle()
        assert driver.command("model", "import", "m.snb").code == 0
        for _ in range(8 * crashes):
            driver.step()
            driver.crash()
        found = enriched(driver, EVENTS[sent])
        copies = [it["features"] for it in driver.read_json("enriched")]
    assert copies[0]["card.count_30d"] == 0  # Nor do they see their future.
    expected = library.extend_many(EVENTS[600 : sent + 1])[-1]
    # After a restart, a key whose last label is on the topic keeps the rates from there.
    for name in "card.count_30d", "card.amount_deviation", *["card.fraud_rate"] * (not crashes):
        assert found[name] == pytest.approx(expected[name])


def test_a_past_of_rates_alone_is_taken_in_as_the_backlog_passes_its_end():
    rate = 'features.rate = { statistic = "rate", of = "fraud", by = "card" }\n'
    library, mapping = train(rate), {"id": "ref", "features": "."}
    with service(model=None, mapping=mapping) as driver:
        for event in EVENTS[580:620]:
            driver.send("events", [event], at=1000 * event["time"])
        driver.settle(["joiner"])
        assert driver.command("model", "import", "m.snb").code == 0
        driver.settle()
        rates = [it["features"]["rate"] for it in driver.read_json("enriched")[20:]]
    assert rates == pytest.approx([it["rate"] for it in library.extend_many(EVENTS[600:620])])


def test_a_history_that_is_added_counts_the_events_scored_since_its_file_ended():
    library, mapping = train(KEYS), {"id": "ref", "features": "."}
    cards.train(EVENTS[:600], LABELS[:600], "old.snb", '[mapping]\nid = "ref"\nfeatures = "."')
    with service(model="old.snb", mapping=mapping, role="both") as driver:
        for event in EVENTS[500:630]:
            driver.send("events", [event], at=1000 * event["time"])
        driver.settle()
        assert driver.command("model", "import", "m.snb").code == 0
        count = enriched(driver, EVENTS[630])["card.count_30d"]
    assert count == pytest.approx(library.extend_many(EVENTS[600:631])[-1]["card.count_30d"])


def test_an_import_does_not_revive_a_past_that_has_expired():
    train(GAP)
    train(GAP + 'features.seen = { statistic = "count", by = "card" }\n', "n.snb")
    event = EVENTS[600] | {"time": EVENTS[600]["time"] + 100 * 86_400}
    with service() as driver:
        enriched(driver, event)
        assert driver.command("model", "import", "n.snb").code == 0
        assert enriched(driver, event | {"ref": "next"})["seen"] == 0


def test_without_a_time_the_tasks_that_have_keys_say_that_they_take_no_past(caplog):
    table = 'features.seen = { statistic = "count", by = "card" }\n'
    job = MAPPING.replace('time = "time"\n', "") + table
    for count, output in (300, "m.snb"), (600, "n.snb"):
        cards.train(EVENTS[:count], LABELS[:count], output, job)
    with service(partitions=2, partition_by="card") as driver:
        driver.settle()
        assert driver.command("model", "import", "n.snb").code == 0
        driver.settle()
    assert "[history] needs a time" in caplog.text


def test_a_past_without_times_is_refused_by_a_job_that_has_one():
    train(GAP)
    untimed = MAPPING.replace('time = "time"\n', "") + 'features.n = {statistic="count", by="card"}'
    cards.train(EVENTS[:600], LABELS[:600], "n.snb", untimed, ("--no-calibrate",))
    with service() as driver:
        driver.settle()
        code, _, err = driver.command("model", "import", "n.snb")
        assert (code, "has no times" in err) == (2, True)
        assert driver.command("model", "import", "n.snb", "--no-past").code == 0
    table = tomllib.loads(MAPPING + GAP)["history"]
    with (
        service(model="n.snb", history=table) as driver,
        pytest.raises(ModelFileError, match="no times"),
    ):
        driver.start()

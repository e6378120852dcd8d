"""A new service begins from the past that `train` wrote. The library says what is right."""

import json
from pathlib import Path

import pytest

from streamnb import History
from streamnb.configuration import load_settings
from streamnb.service.runtime.context import Context
from streamnb.service.serving.responder import HistoryWatcher
from streamnb.transport.outgoing import partition_for
from tests.harness import cards
from tests.harness.commands import invoke
from tests.harness.driver import Driver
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


@pytest.mark.parametrize("before", ["model set --job job.toml", "model import n.snb --no-past"])
def test_a_statistic_that_was_added_before_the_import_still_gets_its_past(before):
    train(GAP)
    more = 'features.spent = { statistic = "sum", of = "amount", by = "card" }\n'
    more += 'features.busy = { statistic = "count", by = "shop" }\n'
    expected = train(GAP + more, "n.snb").extend_one(EVENTS[600])
    with service() as driver:
        for line in before, "model import n.snb":
            driver.settle()
            driver.crash()
            assert driver.command(*line.split()).code == 0
        found = enriched(driver, EVENTS[600])
    assert (found["spent"], found["busy"]) == pytest.approx((expected["spent"], expected["busy"]))


def test_a_new_service_does_not_count_the_labelled_events_that_its_file_had():
    library = without_ids(600)
    with service() as driver:
        for n in range(500, 598):
            driver.send("events", [event := EVENTS[n]], at=1000 * event["time"])
            driver.send("labelled", [event | {"label": LABELS[n]}], at=1000 * event["time"])
        rate = enriched(driver, EVENTS[600])["card.fraud_rate"]
    assert rate == pytest.approx(library.extend_one(EVENTS[600])["card.fraud_rate"])


@pytest.mark.parametrize(("unit", "first"), [(1000, 598), (1, 400)], ids=["usual", "seconds"])
@pytest.mark.parametrize("quicker", ["enricher", "joiner", "scorer"])
def test_a_new_service_begins_where_its_file_ended_if_timestamps_tell_where(unit, first, quicker):
    library = train(KEYS)
    with service() as driver:
        for event in EVENTS[400:]:
            driver.send("events", [event], at=unit * event["time"])
        labels = [{"id": it["ref"], "label": "fine"} for it in EVENTS[400:]]
        driver.send("labels", labels, at=1000 * EVENTS[-1]["time"])
        with service(cluster=driver.cluster, role=quicker) as early:
            for _ in range(30):
                early.step()
        driver.settle()
        expected = [it["ref"] for it in EVENTS[first:]]
        for topic in "posteriors", "labelled":
            assert [it["id"] for it in driver.read_json(topic)] == expected
        counts = [it["features"]["card.count_1h"] for it in driver.read_json("enriched")]
    assert counts[-40:] == pytest.approx(
        [it["card.count_1h"] for it in library.extend_many(EVENTS[600:])]
    )


@pytest.mark.parametrize("hours_east", [9, 5.75, -1, -5])
def test_a_new_service_allows_for_local_times_with_no_zone(hours_east):
    train(KEYS)
    with service() as driver:
        for event in EVENTS[200:]:
            driver.send("events", [event], at=int(1000 * (event["time"] - 3600 * hours_east)))
        driver.settle()
        scored = [it["id"] for it in driver.read_json("posteriors")]
    assert scored == [it["ref"] for it in EVENTS[598:]]


def test_events_that_come_in_late_batches_do_not_pass_for_a_zone():
    train(KEYS)
    with service() as driver:
        for start in range(400, 640, 60):
            batch = EVENTS[start : start + 60]
            driver.send("events", batch, at=1000 * batch[-1]["time"])
        driver.settle()
        scored = [it["id"] for it in driver.read_json("posteriors")]
    assert scored == [it["ref"] for it in EVENTS[580:]]


ODD = [EVENTS[599] | {"ref": f"odd{n}", "card": f"odd{n}"} for n in range(3)]


@pytest.mark.parametrize(
    ("right", "odd", "lead"),
    [(599, [EVENTS[599]], 1500), (600, ODD[:1], 1500), (600, ODD[:2], 20_000), (600, ODD, 20_000)],
    ids=["a known key", "one new key", "two", "three"],
)
def test_wrong_clocks_in_the_file_do_not_make_a_new_service_skip_events(right, odd, lead):
    events = [*EVENTS[:right], *(it | {"time": it["time"] + lead} for it in odd)]
    cards.train(events, LABELS[: len(events)], "m.snb", MAPPING + KEYS, ("--no-calibrate",))
    with service() as driver:
        for event in EVENTS[500:]:
            driver.send("events", [event], at=1000 * event["time"])
        driver.settle()
        scored = [it["id"] for it in driver.read_json("posteriors")]
    assert scored == [it["ref"] for it in EVENTS[598:]]


@pytest.mark.parametrize("has_model", [True, False])
def test_a_joiner_begins_at_the_latest_event_only_beside_a_trained_model(has_model):
    job = '[mapping]\nid = "ref"\nfeatures = "."\nignore = ["card", "time"]\n'
    cards.train(EVENTS[:600], LABELS[:600], "m.snb", job, ("--no-calibrate",))
    labels = [{"id": it["ref"], "label": "fine"} for it in EVENTS]
    with Driver(role="joiner", partitions=1) as earlier:
        earlier.send("events", EVENTS[590:600])
        settings = {"model": "m.snb" if has_model else None, "start_from": "latest"}
        settings |= {"mapping": {"id": "ref", "features": ".", "ignore": ["card", "time"]}}
        with service(cluster=earlier.cluster, **settings) as driver:
            driver.settle(["joiner"])
            driver.send("events", EVENTS[600:603])
            driver.send("labels", labels[590:603])
            driver.settle(["joiner"])
            assert len(driver.read("labelled")) == (3 if has_model else 13)


def test_a_sent_file_whose_id_names_the_machine_has_each_reading_learned():
    rows = [{"id": it["card"], "time": it["time"], "amount": it["amount"]} for it in EVENTS]
    job = '[mapping]\nfeatures = "."\n[history]\ntime = "time"\nkeys = ["id"]\n'
    cards.train(rows[:600], LABELS[:600], "m.snb", job, ("--no-calibrate",))
    expected = History.load("m.snbh").extend_many(rows[600:])
    with service() as driver:
        driver.settle()
        file = cards.saved("new.csv", rows[600:], LABELS[600:])
        assert driver.command("send", file, "--label", "label").code == 0
        driver.settle()
        found = [(it["features"]["id.gap"], it["label"]) for it in driver.read_json("labelled")]
    assert found == [*zip((it["id.gap"] for it in expected), LABELS[600:], strict=True)]


@pytest.mark.parametrize("first", [0, 400])
def test_a_backfill_does_not_pass_for_a_zone(first):
    train(KEYS)
    with service() as driver:
        driver.send("events", EVENTS[first:600], at=1000 * (EVENTS[599]["time"] + 1))
        for event in EVENTS[600:603]:
            driver.send("events", [event], at=1000 * event["time"])
        driver.settle()
        assert [it["id"] for it in driver.read_json("posteriors")[-3:]] == ["p600", "p601", "p602"]


@pytest.mark.parametrize("id_", [str, int])
def test_a_sent_row_keeps_its_id_and_waits_for_its_real_label(id_):
    train(KEYS, "m.snb", "--default-label", "fine")
    rows = [event | {"ref": id_(n)} for n, event in enumerate(EVENTS[600:603], 1)]
    rows[1]["label"] = "fraud"
    rows.insert(0, EVENTS[599] | {"ref": None})  # Its number is the next row's id.
    Path("new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with service() as driver:
        driver.settle()
        assert driver.command("send", "new.jsonl", "--label", "label").code == 0
        driver.send("labels", [{"id": 3, "label": "fraud"}])
        driver.settle()
        real = [it["id"] for it in driver.read_json("labelled") if it["label"] == "fraud"]
        assert (sorted(real), driver.read("dead")) == (["2", "3"], [])
        assert len({it["id"] for it in driver.read_json("labelled")}) == 4


def test_the_pairs_that_keys_found_outlast_a_restart():
    expected = train(KEYS).extend_one(EVENTS[600])["card.shop_share"]
    with service() as driver:
        driver.settle()
        driver.crash()
        assert enriched(driver, EVENTS[600])["card.shop_share"] == pytest.approx(expected)


def test_a_feature_by_a_field_that_keys_found_takes_no_other_away():
    expected = train(KEYS).extend_one(EVENTS[600])["card.shop_share"]
    Path("more.toml").write_text('history.features.seen = { statistic = "count", by = "shop" }')
    with service() as driver:
        driver.settle()
        assert driver.command("model", "set", "--job", "more.toml").code == 0
        features = enriched(driver, EVENTS[600])
    assert (features["seen"], features["card.shop_share"]) == (0, pytest.approx(expected))


def test_a_server_finds_a_key_s_task_though_all_have_its_labels_from_the_file():
    library = train(KEYS + 'rates_of = ["fraud"]\n', "m.snb", "--label-delay", "3h")
    with service(partitions=3, partition_by="card") as driver:
        for event in EVENTS[600:630]:
            key = event["card"].encode()
            driver.send("events", [event], partition_for(key, 3), keys=[key])
        driver.settle()
        context = Context(driver.cluster, driver.settings)
        watcher = HistoryWatcher(context, load_settings(Path("job.toml"), {}, {}).history)
        for _ in range(1000):
            if not context.metrics.ready.get("history"):
                watcher.step()
        assert context.metrics.ready["history"]
        library.extend_many(EVENTS[600:630])
        for event in EVENTS[630:]:
            expected = library.extend_one(event, count=False)["card.gap"]
            assert watcher.extend(event)["card.gap"] == expected


@pytest.mark.parametrize("restarts", [False, True])
def test_the_labels_that_the_file_had_are_no_dead_letters(restarts):
    train(KEYS)
    with service(window="10s", grace="1s") as driver:
        for event in EVENTS[560:]:
            if restarts and event is EVENTS[600]:
                driver.settle()
                driver.crash()
            driver.send("events", [event], at=1000 * event["time"])
            name = "nobody" if event is EVENTS[610] else event["ref"]
            driver.send("labels", [{"id": name, "label": "fine"}], at=1000 * event["time"] + 1)
        driver.settle()
        assert [it["id"] for it in driver.read_json("dead")] == ["nobody"]
        assert len(driver.read("labelled")) == len(EVENTS[598:]) - 1


def test_a_file_in_another_zone_than_its_topic_makes_a_new_service_skip_no_event():
    events, labels = cards.payments(3000)
    events = [it | {"card": f"c{n // 3}"} for n, it in enumerate(events)]
    local = [it | {"time": it["time"] + 9 * 3600} for it in events[:2000]]
    cards.train(local, labels[:2000], "m.snb", MAPPING + KEYS, ("--no-calibrate",))
    with service() as driver:
        for n in range(0, len(events), 10):
            driver.send("events", events[n : n + 10], at=1000 * events[n + 9]["time"])
        driver.settle()
        scored = [it["id"] for it in driver.read_json("posteriors")]
    assert scored[-1000:] == [it["ref"] for it in events[2000:]]
    assert len(scored) < 2000


@pytest.mark.parametrize("grain", [1, 60, 86_400])
def test_times_that_are_finer_than_the_file_s_do_not_pass_for_new_events(grain):
    events, labels = cards.payments(5000)
    events = [it | {"time": it["time"] + n % 50 + 0.25} for n, it in enumerate(events)]
    coarse = [it | {"time": it["time"] // grain * grain} for it in events[:4000]]
    cards.train(coarse, labels[:4000], "m.snb", MAPPING + KEYS, ("--no-calibrate",))
    with service(partitions=2) as driver:
        for n in range(0, len(events), 25):
            some = events[n : n + 25]
            driver.send("events", some, n % 2, at=int(1000 * some[-1]["time"]))
        driver.settle()
        scored = {it["id"] for it in driver.read_json("posteriors")}
    first = min(n for n, it in enumerate(coarse) if it["time"] == coarse[-1]["time"])
    assert (
        {it["ref"] for it in events[first:]} <= scored <= {it["ref"] for it in events[first - 50 :]}
    )


@pytest.mark.parametrize("spelled", [str.upper, str.lower])
def test_keys_that_never_meet_their_past_are_pointed_out(spelled, caplog):
    events, labels = cards.payments(3000)
    events = [it | {"card": f"c{n % 200}"} for n, it in enumerate(events)]
    cards.train(events[:2500], labels[:2500], "m.snb", MAPPING + KEYS, ("--no-calibrate",))
    later = [it | {"card": spelled(it["card"])} for it in events[2500:]]
    with service() as driver:
        driver.settle()
        driver.send("events", later)
        driver.settle()
        scored = invoke("score", cards.saved("new.csv", later, labels[2500:]), "-m", "m.snb")
    for said in caplog.text, scored.err:
        assert ("is one that the past has" in said) == (spelled is str.upper)


@pytest.mark.parametrize(("label", "code"), [("fraud", 0), ("FRAUD", 1)])
def test_check_fails_on_a_label_that_would_be_a_class_s_twin(label, code):
    train(KEYS)
    with service() as driver:
        driver.send("labels", [{"id": "p1", "label": label}])
        outcome = driver.command("check", "--model", "m.snb")
    assert (outcome.code, "spell one label in two ways" in outcome.err) == (code, bool(code))

"""`partition_by`: a task for each partition, and the move of a running name to it."""

import json
from collections import Counter

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamnb import History, LiveModel, SettingsError
from streamnb.service.input.keyed import wrong_keys
from streamnb.settings import Settings
from streamnb.transport.outgoing import partition_for
from tests.harness.commands import write_csv
from tests.harness.driver import FAULTS, Driver
from tests.harness.processes import eventually
from tests.history.samples import START, payments
from tests.service.enrich.samples import LESSON, PLAIN, TABLE, native

SPREAD = {"history": TABLE, "partition_by": "card", "partitions": 3}
EXACT = ("recent", "gap", "here")  # A deviation leans on the spread of its own task's keys.


def with_cards(count, **shape):
    return native([{"card": "card-0"} | event for event in payments(count, late=0, **shape)])


def send(driver, purpose, events, values=None, **options):
    for event, value in zip(events, values or events, strict=True):
        key = event["features"]["card"].encode()
        driver.send(purpose, [value], partition_for(key, 3), keys=[key], **options)


def labels_of(events, label="a"):
    return [{"id": each["id"], "label": label} for each in events]


def assert_as_the_library(copies, events):
    expected = History(**TABLE).extend_many([each["features"] for each in events])
    found = [each["features"] for each in sorted(copies, key=lambda it: int(it["id"]))]
    assert [[it[name] for name in EXACT] for it in found] == [
        [it[name] for name in EXACT] for it in expected
    ]


@pytest.mark.slow
@settings(max_examples=12)
@given(st.dictionaries(st.integers(1, 1500), st.sampled_from(FAULTS), max_size=8))
def test_two_processes_share_the_tasks_and_faults_lose_and_double_nothing(faults):
    events, job = with_cards(12, cards=6), {"role": "all", **SPREAD, **PLAIN}
    with Driver(faults, **job) as one, Driver(cluster=one.cluster, **job) as other:
        one.send("labelled", LESSON)
        for start in (0, 4, 8):
            send(one, "events", events[start : start + 4])
            send(one, "labels", events[start : start + 4], labels_of(events[start : start + 4]))
            for _ in range(4 * (start == 4)):
                one.step()
                other.step()
            one.step()
        other.crash()
        one.settle()
    assert_as_the_library(one.read_json("enriched"), events)
    assert_as_the_library(one.read_json("labelled")[len(LESSON) :], events)
    assert sorted(each["id"] for each in one.read_json("posteriors")) == list(range(12))


@pytest.mark.parametrize("history", [TABLE, None])
def test_a_record_whose_key_is_not_the_field_is_refused(history):
    event = {"time": START, "card": 17}
    keys = [b"17", b'"17"', b'{"card":17}', (17).to_bytes(8), b"18", None]
    with Driver(role="all", **SPREAD | {"history": history}, **PLAIN) as driver:
        driver.send("labelled", LESSON)
        driver.send("events", native([event | {"recent": 1}] * 6), keys=keys)
        driver.send("labels", labels_of(native([event] * 3)), keys=[b"17", b"", None])
        driver.settle()
    dead = [(it["streamnb.topic"], it["streamnb.offset"]) for _, it in driver.read("dead")]
    assert sorted(dead) == [
        *(("streamnb.events", offset) for offset in "45"),
        *(("streamnb.labels", offset) for offset in "12"),
    ]
    assert {headers["streamnb.reason"] for _, headers in driver.read("dead")} == {"wrong_key"}
    assert driver.status().join.outcomes["joined"] == 1


def test_a_label_whose_key_is_also_its_id_is_joined():
    with Driver(role="all", partition_by="card", **PLAIN) as driver:
        driver.send("events", [{"id": 7, "features": {"card": 7}}], keys=[b"7"])
        driver.send("labels", [{"id": 7, "label": "fraud"}], keys=[b"7"])
        driver.settle(["joiner"])
        assert driver.status().join.outcomes == {"joined": 1}


def test_a_key_of_javas_long_is_not_taken_for_a_schemas_id():
    def parse(key):
        pytest.fail("the registry was asked")

    assert wrong_keys("card", [7], [(7).to_bytes(8)], parse) == {}


def test_settings_that_cannot_be_partitioned_are_refused():
    by_country = TABLE | {"features": {"n": {"statistic": "count", "by": "country"}}}
    for job, message in (
        ({"history": by_country}, "'n' is by \\['country'\\]"),
        ({"history": {"keys": ["card", "shop"], "time": "time"}}, "is by \\['shop'\\]"),
        ({"mapping": {"features": {"x": "x"}}}, "gives as no feature"),
        ({"mapping": {"labels": {"id_from_key": True}}}, "both its id and"),
    ):
        with pytest.raises(msgspec.ValidationError, match=message):
            msgspec.convert(job | {"partition_by": "card"}, Settings)


@pytest.mark.parametrize("grown", [["events"], ["events", "labels", "enriched", "history", "join"]])
@pytest.mark.parametrize("role", ["enricher", "joiner"])
def test_a_change_in_the_number_of_partitions_is_refused(role, grown):
    with Driver(role="all", **SPREAD) as driver:
        driver.settle(["enricher", "joiner"])
    for purpose in grown:
        driver.cluster.grow(f"streamnb.{purpose}", 4)
    with (
        Driver(role=role, cluster=driver.cluster, **SPREAD) as driver,
        pytest.raises(SettingsError, match="must have 3 partitions"),
    ):
        driver.settle([role])


@pytest.mark.parametrize("role", ["enricher", "joiner", "all"])
def test_labels_on_another_number_of_partitions_are_refused_before_anything_changes(role):
    four = SPREAD | {"partitions": 4}
    with Driver(**four | {"role": "all", "partition_by": None}) as driver:
        driver.settle(["enricher", "joiner"])
    with pytest.raises(SettingsError, match=r"'streamnb\.labels' must have 4 partitions"):
        Driver(role=role, cluster=driver.cluster, **four).start()
    assert driver.status().tasks == {"enricher": 1, "joiner": 1}
    assert "must have 4 partitions" in driver.command("check", "--partition-by", "card").err
    driver.cluster.grow("streamnb.labels", 4)
    with Driver(role="all", cluster=driver.cluster, **four) as driver:
        driver.settle(["enricher", "joiner"])
    assert driver.status().tasks == {"enricher": 4, "joiner": 4}


@pytest.mark.parametrize("key", [None, "country"])
def test_partitioned_state_is_not_opened_under_another_setting(key):
    with Driver(joins=True, partition_by="card") as driver:
        driver.settle()
    with (
        Driver(joins=True, cluster=driver.cluster, partition_by=key) as driver,
        pytest.raises(SettingsError, match="holds state for partition_by = 'card'"),
    ):
        driver.settle()


def test_a_task_waits_for_a_partition_that_its_broker_has_yet_to_hear_of(monkeypatch):
    events, looks = with_cards(30, cards=9), []
    with Driver(role="enricher", **SPREAD) as driver:
        current = driver.cluster.topics

        def lagging(*names):
            """A task that opens asks for all its topics at once. The second gets a stale answer."""
            topics, state = current(*names), "streamnb.history"
            looks.extend([names] * (len(names) > 2))
            if len(names) > 2 and len(looks) == 2:
                topics[state] = topics[state]._replace(partitions=topics[state].partitions[:1])
            return topics

        monkeypatch.setattr(driver.cluster, "topics", lagging)
        driver.step()
        send(driver, "events", events)
        driver.settle(["enricher"])
    assert_as_the_library(driver.read_json("enriched"), events)


def moved(faults):
    """A name with pending events, early labels and held pairs goes on under partition_by."""
    events, rules = with_cards(30, cards=9), {"window": "1s", "grace": "0s", "role": "all"}
    rules |= {"default_label": "fine", "label_order": "event", **PLAIN}
    with Driver(**rules, **SPREAD | {"partition_by": None}) as driver:
        driver.send("labelled", LESSON)
        send(driver, "events", events[:20], at=1000)
        send(driver, "labels", events[:5] + events[20:25], labels_of(events[:5] + events[20:25]))
        driver.settle()
    with Driver(faults, cluster=driver.cluster, step_seconds=0.15, **rules, **SPREAD) as driver:
        send(driver, "events", events[20:], at=1100)
        send(driver, "labels", events[:10], labels_of(events[:10]))
        driver.settle()
        for partition in range(3):
            driver.send("events", [{"features": {"time": START}}], partition, at=9000)
        driver.settle()
    labelled = driver.read_json("labelled")[len(LESSON) :]
    assert_as_the_library(labelled, events)
    real = sorted(int(each["id"]) for each in labelled if each["label"] == "a")
    assert real == [*range(10), *range(20, 25)]
    assert driver.status().join.outcomes == {"joined": 15, "repeated_label": 5, "defaulted": 15}
    assert (driver.status().tasks, driver.read("dead")) == ({"enricher": 3, "joiner": 3}, [])
    return driver.calls


def test_a_running_name_moves_to_partitions_with_nothing_lost():
    assert moved({}) > 0


@pytest.mark.slow
@pytest.mark.long
def test_a_fault_during_the_move_changes_nothing():
    for first in range(3, 120, 13):
        moved({call: FAULTS[call % len(FAULTS)] for call in range(first, 1200, 131)})


def test_on_a_broker_a_name_moves_and_its_tasks_spread_as_processes_come_and_go(
    kafka, bootstrap, name, serve, command, tmp_path
):
    events, single = with_cards(3000, cards=60), {"history": TABLE, "exact": True}
    spread = single | {"partition_by": "card"}
    for topic in ("events", "labels"):
        kafka.create(f"{name}.{topic}", 6)
    producer = kafka.producer(partitioner="murmur2_random")

    def produce(topic, some, values):
        for event, value in zip(some, values, strict=True):
            producer.produce(f"{name}.{topic}", json.dumps(value), event["features"]["card"])
        assert producer.flush(60) == 0

    def play(start):
        """Each label comes a part later than its event, so half the join is done at any time."""
        produce("events", part := events[start : start + 750], part)
        late = events[max(start - 750, 0) : start]
        produce("labels", late, [{"id": it["id"], "label": it["id"] % 2} for it in late])

    with serve(role="all", **single) as service:
        play(0)
        service.until_counted(750, outcome="enriched")
    first = serve(role="all", **spread)
    play(750)
    first.until_counted(750, outcome="joined")
    with serve(role="enricher", **spread) as enricher, serve("join", **spread) as joiner:
        for other, role in ((enricher, "enricher"), (joiner, "joiner")):
            running = {"role": role, "state": "running"}
            eventually(
                lambda o=other, r=running: o.metric("tasks", **r) == first.metric("tasks", **r) == 3
            )
        play(1500)
        enricher.until_counted(1, outcome="enriched")
        joiner.until_counted(1, outcome="joined")
    play(2250)
    play(3000)
    assert_as_the_library(kafka.read_json(f"{name}.labelled", 3000), events)
    ids = Counter(each["id"] for each in kafka.read_json(f"{name}.posteriors", 3000))
    assert (ids, kafka.read(f"{name}.dead")) == (Counter(range(3000)), [])
    assert "over 6 tasks" in command("status")

    first.until_served(3000)
    rows = [[f"card-{n}", "DE", 5, events[-1]["features"]["time"] + 60] for n in range(12)]
    file = write_csv(tmp_path / "next.csv", [["card", "country", "amount", "time"], *rows])
    with LiveModel(bootstrap, name, **spread) as live:
        columns = ("card", "country", "amount", "time")
        answers = [live.score({"features": dict(zip(columns, it, strict=True))}) for it in rows]
    command("send", file, "--partition-by", "card")
    latest = {it.key(): json.loads(it.value()) for it in kafka.read(f"{name}.posteriors", 3012)}
    for row, answer in zip(rows, answers, strict=True):  # The batch itself moves the spread.
        assert latest[row[0].encode()]["posteriors"] == pytest.approx(
            answer["posteriors"], abs=0.01
        )


@pytest.mark.parametrize("history", [TABLE, None])
def test_labels_may_be_keyed_by_the_id_where_that_is_the_field(history):
    job = SPREAD | {"history": history, "mapping": {"id": "card", "features": "."}}
    with Driver(role="all", **job, **PLAIN) as driver:
        driver.send("events", [{"card": "a", "time": START}], keys=[b"a"])
        driver.send("labels", [{"id": "a", "label": "fine"}], keys=[b"a"])
        driver.settle(["joiner"])
    assert driver.status().join.outcomes == {"joined": 1}

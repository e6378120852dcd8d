"""The real joiner without a broker: its rules, and that no crash or fetch order changes them."""

import json
import zlib
from collections import Counter
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from streamnb import ServiceError
from streamnb.errors import Refused
from streamnb.events.ids import id_text
from streamnb.events.mapping import FieldMap, Mapper, checked_id
from streamnb.model.input import values as rules
from streamnb.service.input.native import NATIVE_HEADERS
from streamnb.service.input.reading import EventReader
from streamnb.service.join.arrivals import LateLabels
from streamnb.settings import Settings
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Headers, Outgoing
from tests.harness.driver import FAULTS, Driver

WINDOW, GRACE, LONG_AFTER = 100, 20, 10_000
EVENT_OUTCOMES = "joined", "defaulted", "duplicate_event", "skipped:too_late"
PENDING, LAG = {"kind": "event"}, {"role": "joiner", "topic": "streamnb.events", "partition": "0"}


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr("streamnb.service.join.matching.SWEPT_AT_ONCE", 2)


def event(time, id_, partition=0):
    return "events", time, {"id": id_, "features": {"x": time}}, partition


def label(time, id_, name="fraud", partition=0, **more):
    return "labels", time, {"id": id_, "label": name, **more}, partition


def joiner(faults=None, **settings):
    usual = {"window": f"{WINDOW}ms", "grace": f"{GRACE}ms", "label_order": "arrival"}
    return Driver(faults, joins=True, **usual | settings)


def joined(records, faults=None, *, live=False, **settings):
    """What comes out by the time every window has closed, and the outcomes that are counted."""
    with joiner(faults, **settings) as driver:
        for purpose, time, value, partition in [*records, event(LONG_AFTER, "last")]:
            driver.send(purpose, [value], partition, at=time)
            if live:
                driver.settle()
        driver.settle()
    assert driver.status().join.pending_events == 1
    learned = sorted(
        (e["id"], e["features"]["x"], e["label"]) for e in driver.read_json("labelled")
    )
    return learned, sorted(value for value, _ in driver.read("dead")), driver.status().join.outcomes


@pytest.mark.parametrize(
    ("records", "learned", "outcomes"),
    [
        ([event(0, "a"), label(WINDOW, "a")], [("a", 0, "fraud")], {"joined": 1}),
        ([label(0, "a"), event(WINDOW, "a")], [("a", WINDOW, "fraud")], {"joined": 1}),
        ([event(0, 17), label(1, "17")], [("17", 0, "fraud")], {"joined": 1}),
        (
            [event(0, None), label(1, "streamnb.events:0:0")],
            [("streamnb.events:0:0", 0, "fraud")],
            {"joined": 1},
        ),
        ([event(0, "a")], [], {"expired": 1}),
        (
            [event(0, "a"), label(WINDOW + 1, "a")],
            [],
            {"expired": 1, "dead_lettered:unmatched_label": 1},
        ),
        (
            [event(0, "a"), label(1, "a", 1), label(2, "a", "1.0")],
            [("a", 0, "1")],
            {"joined": 1, "repeated_label": 1},
        ),
        (
            [label(0, "a"), label(1, "a", "fine"), event(2, "a")],
            [("a", 2, "fraud")],
            {"joined": 1, "dead_lettered:conflicting_label": 1},
        ),
        (
            [event(0, "a"), event(1, "a"), label(2, "a"), event(3, "a")],
            [("a", 1, "fraud")],
            {"joined": 1, "duplicate_event": 2},
        ),
        (
            [
                label(0, None),
                label(1, "a", None),
                label(2, "a", weight=-1),
                ("labels", 3, b"{", 0),
                ("labels", 4, None, 0),
            ],
            [],
            {
                "dead_lettered:bad_id": 1,
                "dead_lettered:missing_label": 1,
                "dead_lettered:bad_weight": 1,
                "dead_lettered:bad_json": 1,
                "skipped": 1,
            },
        ),
        (
            [("events", 0, b"{", 0), event(1, "x" * 2000)],
            [],
            {"skipped:bad_json": 1, "skipped:bad_id": 1},
        ),
        ([("events", 0, {"id": "a"}, 0), label(1, "a")], [], {"dead_lettered:bad_shape": 1}),
    ],
)
def test_every_record_ends_in_a_counted_outcome(records, learned, outcomes):
    assert joined(records)[::2] == (learned, outcomes)


def test_an_event_with_no_label_gets_the_default_at_the_end_of_its_window():
    learned, _, outcomes = joined([event(0, "a"), event(1, "b"), label(2, "b")], default_label="ok")
    assert learned == [("a", 0, "ok"), ("b", 1, "fraud")]
    assert outcomes == {"joined": 1, "defaulted": 1}


def test_a_timestamp_from_the_future_expires_nothing():
    with joiner() as driver:
        for purpose, time, value, partition in (event(0, "a"), event(2**60, "b", 1), label(1, "a")):
            driver.send(purpose, [value], partition, at=time)
            driver.settle()
    assert [each["id"] for each in driver.read_json("labelled")] == ["a"]


@pytest.mark.parametrize("skewed", [1, 5])
def test_a_broken_clock_in_a_backlog_holds_nothing_up(skewed):
    pairs = [(event(10 * n, n), label(10 * n + 1, n)) for n in range(100)]
    records = [*[label(5000, "skewed")] * skewed, *(record for pair in pairs for record in pair)]
    assert joined(records, default_label="fine")[2]["joined"] == 100


@pytest.mark.parametrize("order", [1, -1])
def test_a_label_from_the_future_does_not_close_its_events_window(order):
    records = [*[event(0, "a"), label(2**60, "a", "wrong", 1)][::order], label(1, "a")]
    learned, dead, _ = joined(records, live=True, default_label="fine")
    assert (learned, len(dead)) == ([("a", 0, "fraud")], 1)


def test_a_rebuild_shows_its_lag_and_keeps_its_place(tmp_path):
    def steps_to_rebuild(crash_every):
        with joiner() as driver:
            for number in range(30):
                driver.send("events", [event(0, number)[2]], at=0)
            driver.settle()
            driver.crash()
            driver.settings = replace(driver.settings, state_dir=str(tmp_path / str(crash_every)))
            lags = []
            while not driver.metrics.registry.get_sample_value("streamnb_join_pending", PENDING):
                assert len(lags) < 100
                driver.step()
                lags.append(driver.metrics.registry.get_sample_value("streamnb_lag_records", LAG))
                if len(lags) % crash_every == 0:
                    driver.crash()
        return [lag for lag in lags if lag]

    assert steps_to_rebuild(10) == steps_to_rebuild(99) == list(range(29, 0, -1))


def test_ids_labels_and_weights_follow_the_mapping():
    labels = {"id": "of.ref", "label": "verdict", "weight": "cost"}
    mapping = {"id_from_key": True, "features": {"x": "a[1]"}, "aliases": {"CB": "fraud"}}
    with joiner(mapping=mapping | {"labels": labels}) as driver:
        driver.send("events", [{"a": [0, 5]}], keys=[b"k"], at=0)
        driver.send("labels", [{"of": {"ref": "k"}, "verdict": "CB", "cost": 2}], at=1)
        driver.settle()
    ((value, headers),) = driver.read("labelled")
    assert json.loads(value) == {"id": "k", "features": {"x": 5}, "label": "fraud", "weight": 2}
    assert "streamnb.native" in headers


def test_pending_events_that_are_gone_from_their_topic_stop_the_joiner():
    with joiner() as driver:
        driver.send("events", [event(0, "a")[2]], at=0)
        driver.settle()
        driver.crash()
        next(
            log for log in driver.cluster.logs.values() if log.batches and log.end == 1
        ).batches.clear()
        with pytest.raises(ServiceError, match="1 pending events are no longer on topic"):
            driver.settle()
        for choice in ("skip", "stop"):  # Once is enough.
            driver.crash()
            driver.settings = replace(driver.settings, on_lost_offsets=choice)
            driver.settle()
    assert driver.status().join.pending_events == 0


@st.composite
def streams(draw, disorder):
    """A few ids that recur, with timestamps up to `disorder` behind their order of arrival."""
    records, now = [], 1000
    for _ in range(draw(st.integers(0, 25))):
        now += draw(st.sampled_from([1, 10, 60, WINDOW + 5]))
        time, id_ = now - draw(st.integers(0, disorder)), draw(st.sampled_from("abcd"))
        name = draw(st.sampled_from([None, None, "fraud", "fine"]))
        partition = draw(st.integers(0, 1))
        records.append(label(time, id_, name, partition) if name else event(time, id_, partition))
    return records


faults = st.dictionaries(st.integers(1, 600), st.sampled_from(FAULTS), max_size=10)


@given(records=streams(disorder=0))
def test_a_backlog_gives_what_live_traffic_gave(records):
    assert joined(records, default_label="ok") == joined(records, live=True, default_label="ok")


@given(records=streams(disorder=GRACE), faults=faults, keeps_disk=st.booleans())
def test_faults_change_nothing_with_or_without_the_disk(
    records, faults, keeps_disk, tmp_path_factory
):
    folder = str(tmp_path_factory.mktemp("state")) if keeps_disk else None
    expected = joined(records, live=True, default_label="ok")
    assert joined(records, faults, live=True, default_label="ok", state_dir=folder) == expected


@given(records=streams(disorder=5 * WINDOW), faults=faults)
def test_however_late_records_are_each_is_accounted_for_once(records, faults):
    learned, dead, outcomes = joined(records, faults, default_label="ok")
    sent, counted = Counter(purpose for purpose, *_ in records), Counter(outcomes)
    assert sent["events"] == sum(counted[each] for each in EVENT_OUTCOMES)
    assert sent["labels"] == counted["joined"] + counted["repeated_label"] + len(dead)
    assert len(learned) == counted["joined"] + counted["defaulted"]


def test_in_the_events_order_a_real_label_waits_its_turn_among_the_defaults():
    records = [event(0, "a"), label(1, "c"), event(2, "b"), event(3, "c"), label(4, "b")]

    def order(**settings):
        with joiner(default_label="ok", **settings) as driver:
            for purpose, time, value, partition in records:
                driver.send(purpose, [value], partition, at=time)
            driver.settle()
            held = driver.status().join.held
            driver.crash()
            driver.send("events", [event(LONG_AFTER, "last")[2]], at=LONG_AFTER)
            driver.settle()
        return held, [(each["id"], each["label"]) for each in driver.read_json("labelled")]

    assert order() == (0, [("c", "fraud"), ("b", "fraud"), ("a", "ok")])
    assert order(label_order="event") == (2, [("a", "ok"), ("b", "fraud"), ("c", "fraud")])


@pytest.mark.slow
@given(records=streams(disorder=5 * WINDOW), faults=faults)
def test_faults_lose_and_double_no_label_that_waits_its_turn(records, faults):
    learned, dead, outcomes = joined(records, faults, default_label="ok", label_order="event")
    sent, counted = Counter(purpose for purpose, *_ in records), Counter(outcomes)
    assert sent["events"] == sum(counted[each] for each in EVENT_OUTCOMES)
    assert sent["labels"] == counted["joined"] + counted["repeated_label"] + len(dead)
    assert len(learned) == counted["joined"] + counted["defaulted"]


def test_ids_with_the_same_checksum_stay_apart():
    one, other = "plumless", "buckeroo"
    assert zlib.crc32(one.encode()) == zlib.crc32(other.encode())
    records = [event(0, one), event(1, other), label(2, other), label(3, one, "fine")]
    assert joined(records, live=True)[0] == [(other, 1, "fraud"), (one, 0, "fine")]


def test_an_events_own_weight_counts_unless_its_label_has_one():
    with joiner() as driver:
        weighted = [event(0, id_)[2] | {"weight": 3} for id_ in "ab"]
        driver.send("events", [*weighted, event(0, "c")[2]], at=0)
        labels = [label(1, "a"), label(1, "b", weight=0.5), label(1, "c")]
        driver.send("labels", [each[2] for each in labels], at=1)
        driver.settle()
    assert [each.get("weight") for each in driver.read_json("labelled")] == [3, 0.5, None]


def test_events_that_wait_on_disk_are_read_again_under_a_new_mapping(tmp_path):
    with joiner(state_dir=str(tmp_path)) as driver:
        driver.send("events", [{"id": "a", "features": {"x": 1}, "new": {"y": 2}}], at=0)
        driver.settle()
        driver.crash()
        driver.settings = replace(driver.settings, mapping=FieldMap(features="new"))
        driver.send("labels", [label(1, "a")[2]], at=1)
        driver.settle()
    assert [each["features"] for each in driver.read_json("labelled")] == [{"y": 2}]


_PARTS = st.sampled_from([None, "", "a", " a", "CB", 7, 7.0, -1, True, "2", [], {}, "x" * 2000])


@given(
    documents=st.lists(st.dictionaries(st.sampled_from(["id", "label", "weight"]), _PARTS)),
    labels=st.sampled_from([{}, {"constant": "CB"}, {"id_from_key": True}]),
    sent=st.sets(st.integers(0, 6)),
)
def test_labels_read_by_the_batch_are_those_read_one_by_one(documents, labels, sent):
    mapping = msgspec.convert({"aliases": {"CB": "fraud"}, "labels": labels}, FieldMap)
    values, keys = [json.dumps(each).encode() for each in documents], [b"k"] * len(documents)
    headers = [NATIVE_HEADERS if n in sent else Headers.of([]) for n in range(len(keys) + 1)]
    records = as_records(Outgoing.of([*values, b"[]"], [*keys, None], headers))
    late = LateLabels(EventReader(Mapper(mapping)), Settings(mapping=mapping), 10**6)
    rows, refusals = late.rows(records)

    def alone(row, document):
        given = {} if row in sent else labels
        with suppress(Refused):
            id_ = id_text("k" if "id_from_key" in given else checked_id(document.get("id")))
            name, weight = (
                rules.label(given.get("constant", document.get("label"))),
                document.get("weight"),
            )
            name = "fraud" if name == "CB" and row not in sent else name
            return id_, name, None if weight is None else rules.weight(weight)

    assert sorted(refusals) == [at for at, row in enumerate(rows) if not row]
    by_batch = [row and (row[0], row[3].name, row[3].weight) for row in rows]
    assert by_batch == [*map(alone, range(len(documents)), documents), None]


def test_ids_that_the_first_release_took_whole_from_json_keys_still_meet(monkeypatch):
    settings = {"window": "100ms", "default_label": "ok", "mapping": {"id_from_key": True}}
    settings["label_order"] = "arrival"
    keys = [b'{"id":%d}' % n for n in range(4)]
    labels = [{"id": key.decode(), "label": "fraud"} for key in keys]
    with Driver(joins=True, **settings) as driver:
        with monkeypatch.context() as as_then:
            for module in ("events.mapping", "service.input.decoding"):
                as_then.setattr(f"streamnb.{module}.key_id", lambda key, _=None: key.decode())
            driver.send("events", [{"features": {"x": 1}}] * 2, at=0, keys=keys[:2])
            driver.send("labels", [labels[0], labels[2]], at=1)
            driver.settle()
            driver.crash()
        driver.send("labels", [{"id": 1, "label": "fraud"}], at=2)
        driver.send("events", [{"features": {"x": 1}}], at=3, keys=[keys[2]])
        driver.send("events", [{"features": {"x": 1}}], at=10**6, keys=[keys[3]])
        driver.settle()
    learned = [(each["id"], each["label"]) for each in driver.read_json("labelled")]
    assert learned == [('{"id":0}', "fraud"), ("1", "fraud"), ("2", "fraud")]


def test_a_sample_of_the_default_labels_stands_for_them_all(monkeypatch):
    monkeypatch.undo()

    def labelled(partition):
        with joiner(default_label="ok", label_order="arrival", default_sample=0.1) as driver:
            batch = [event(0, n)[2] | {"weight": 1 + n % 2} for n in range(5000)]
            driver.send("events", batch, partition, at=0)
            driver.send("labels", [label(1, n)[2] for n in range(50)], at=1)
            driver.send("events", [event(LONG_AFTER, "last")[2]], at=LONG_AFTER)
            driver.settle()
        return driver.read_json("labelled"), driver.status().join.outcomes

    found, outcomes = labelled(0)
    real, defaults = found[:50], found[50:]
    assert [each["weight"] for each in real] == [1, 2] * 25
    assert all(each["weight"] == 10 * (1 + int(each["id"]) % 2) for each in defaults)
    assert (
        420 < len(defaults) == outcomes["defaulted"] == 4950 - outcomes["skipped:not_sampled"] < 570
    )
    assert labelled(1)[0] == found

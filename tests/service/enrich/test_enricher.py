"""The real enricher and its state, without a broker."""

import json
from contextlib import closing

import msgspec
import pytest

from streamnb import History, ModelFileError, SettingsError
from streamnb.history.spec import HistorySpec
from streamnb.service.enrich.checkpoints import HistoryCheckpoint
from streamnb.service.input.slices import scan
from streamnb.service.runtime.context import Context
from streamnb.service.serving.responder import HistoryWatcher
from streamnb.settings import Settings
from streamnb.transport.outgoing import Headers, Outgoing
from streamnb.transport.records import Partition
from tests.harness import recordings
from tests.harness.driver import FAULTS, Driver, sweep
from tests.history.samples import DAY, EVERY_KIND, FEATURES, START, assert_close, payments
from tests.service.enrich.samples import PLAIN, TABLE, enricher, native


def enrich(driver, events, partition=0):
    driver.send("events", events, partition)
    driver.settle(["enricher"])
    return [each["features"] for each in driver.read_json("enriched")]


def records_of(driver, topic, partition=0):
    partition = Partition(f"streamnb.{topic}", partition)
    return [*scan(driver.cluster.reader(), {partition: 0}, driver.cluster.ends([partition]))]


def metric(driver, name, **labels):
    return driver.metrics.registry.get_sample_value(f"streamnb_{name}", labels)


def test_a_copy_has_the_native_shape_and_all_that_the_event_came_with():
    mapping = {
        "id": "ref",
        "weight": "w",
        "features": {"card": "by.card", "amount": "sum"},
        "passthrough": {"the.shop": "shop"},
    }
    table = {"features": {"gap": FEATURES["gap"], "100%": {"statistic": "count", "by": "card"}}}
    with Driver(history=table | {"drop": ["card"]}, mapping=mapping, **PLAIN) as driver:
        driver.send("labelled", [{"sum": n, "label": n % 2} for n in range(6)])
        driver.send(
            "events", [{"ref": "a", "by": {"card": 2**62}, "sum": 5}], 1, at=1000, keys=[b"k"]
        )
        driver.send("events", [{"by": {"card": 2**62 + 1}}], 1, at=2000)
        pretty = json.dumps({"by": {"card": str(2**62)}, "sum": 7, "w": 2, "shop": "s\n"}, indent=1)
        trace = Headers.of([(b"other", b"x"), (b"traceparent", b"t")])
        driver.cluster.now = lambda: 3500
        driver.cluster.writer(None).send(
            Partition("streamnb.events", 1), Outgoing.of([pretty.encode()], None, [trace])
        )
        driver.cluster.now = lambda: 9000
        driver.settle()
    first, second, third = driver.read_json("enriched")
    assert (first["id"], first["features"]) == ("a", {"gap": None, "100%": 0, "amount": 5})
    assert second["features"]["100%"] == 0
    assert third == {
        "id": "streamnb.events:1:2",
        "features": {"gap": 2.5, "100%": 1, "amount": 7},
        "weight": 2,
        "fields": {"the.shop": "s\n"},
    }
    copies = records_of(driver, "enriched", 1)
    assert [key for piece in copies for key in piece.keys()] == [b"k", None, None]  # noqa: SIM118
    assert {at for piece in copies for at in piece.timestamps} == {9000}
    times = [int(headers["streamnb.time"], 16) for _, headers in driver.read("enriched")]
    assert times == [1000, 2000, 3500]
    posterior, headers = driver.read("posteriors")[-1]
    assert (json.loads(posterior)["fields"], headers) == (third["fields"], {"traceparent": "t"})


def test_backlogs_are_read_in_the_order_of_their_events_times():
    events = [event | {"time": START + n} for n, event in enumerate(payments(3000))]
    with enricher() as driver:
        for partition in (0, 1):
            for start in range(partition, 3000, 500):
                driver.send("events", native(events)[start : start + 500 : 2], partition)
        driver.settle(["enricher"])
    found = sorted(driver.read_json("enriched"), key=lambda each: each["id"])
    assert found == native(History(**TABLE).extend_many(events))


def test_bad_events_are_dead_lettered_and_change_nothing():
    good = payments(4)
    faults = [{"time": "noon"}, {"time": None}, {"amount": "twelve"}, {"note": "x" * 524_100}]
    bad = [*native([good[0] | fault for fault in faults]), b"{", None]
    with enricher() as driver:
        found = enrich(driver, [*native(good[:2]), *bad, *native(good[2:])])
    assert found == History(**TABLE).extend_many(good)
    reasons = [headers["streamnb.reason"] for _, headers in driver.read("dead")]
    assert reasons == ["bad_time", "bad_time", "not_a_number", "too_large", "bad_json"]
    assert metric(driver, "records_total", role="enricher", outcome="enriched", reason="") == 4
    assert metric(driver, "records_total", role="enricher", outcome="skipped", reason="") == 1


def test_a_key_that_never_comes_draws_a_warning(caplog):
    with enricher() as driver:
        found = enrich(driver, native([{"time": START, "Card": "a"}] * 100))
    assert found[-1] == {"time": START, "Card": "a"} | dict.fromkeys(FEATURES)
    assert "no event so far has been counted by ['card']" in caplog.text


def test_a_dropped_name_that_never_comes_draws_a_warning(caplog):
    with enricher(table=TABLE | {"drop": ["card", "zip", "e_mail"]}) as driver:
        enrich(driver, native([{"time": START, "card": "a", "zip": 1, "email": "a@b"}] * 100))
    warned = [it for it in caplog.messages if "to drop" in it]
    assert warned == ["enricher: no event so far has had 'e_mail' to drop; check [history]"]


def test_a_joiner_says_once_that_no_enricher_has_started(caplog):
    caplog.set_level("INFO", "streamnb")
    with Driver(role="all", history=TABLE) as driver:
        driver.settle(["joiner"])
    assert caplog.messages.count("waiting for an enricher to start") == 1


def test_keys_that_expire_or_are_evicted_leave_the_topic_and_restarts_change_nothing():
    table = {"time": "time", "features": EVERY_KIND, "expire": "4h", "max_keys": 150}
    events = payments(3000, cards=300)
    events[1500]["time"] += 40_000 * DAY
    with enricher(table=table) as driver:
        for start in range(0, 3000, 250):
            driver.crash()
            found = enrich(driver, native(events[start : start + 250]))
        dropped = [
            metric(driver, "history_dropped_keys_total", reason=why)
            for why in ("expired", "evicted")
        ]
        reported = metric(driver, "history_keys", role="enricher")
    assert found == (history := History(**table)).extend_many(events)
    assert min(dropped) > 0
    assert rows_on_topic(driver) == history.key_count == reported == driver.status().history.keys


def rows_on_topic(driver):
    pieces = records_of(driver, "history")
    latest = {k: v for piece in pieces for k, v in zip(piece.keys(), piece.values(), strict=True)}
    # The recent events' rows go by their small places in a ring, and the checkpoint is no row.
    return sum(bool(row) and len(key) == 12 and any(key[8:]) for key, row in latest.items())


def test_a_changed_table_keeps_what_did_not_change_and_says_what_starts_afresh(caplog, tmp_path):
    events, history = payments(300), History(**TABLE)
    smaller = {"usual": FEATURES["usual"], "recent": FEATURES["recent"] | {"half_life": "2h"}}
    with enricher() as driver:
        found, expected = enrich(driver, native(events[:200])), history.extend_many(events[:200])
    for features, batch in ((smaller, events[200:205]), (FEATURES, events[205:])):
        history.save(tmp_path / "history")
        with pytest.warns(UserWarning, match="afresh"):
            history = History.load(tmp_path / "history", features=features)
        expected += history.extend_many(batch)
        with enricher(table=TABLE | {"features": features}, cluster=driver.cluster) as driver:
            found = enrich(driver, native(batch))
        assert rows_on_topic(driver) == history.key_count
    assert found == expected
    assert "['recent'] start afresh, and ['usual'] keep their past" in caplog.text


def test_a_watcher_reads_what_the_enricher_would_without_counting():
    events, spec = payments(300), msgspec.convert(TABLE, HistorySpec)
    with enricher(table=TABLE | {"features": {"gap": FEATURES["gap"]}}) as driver:
        enrich(driver, native(events[:100]))
    with (
        closing(HistoryWatcher(Context(driver.cluster, Settings()), spec)) as watcher,
        enricher(cluster=driver.cluster) as driver,
    ):
        for start in range(100, 300, 50):
            enrich(driver, native(events[start : start + 49]))
            for _ in range(12):
                watcher.step()
            event = events[start + 49]
            assert (
                watcher.extend(event)
                == watcher.extend(event)
                == enrich(driver, native([event]))[-1]
            )


@pytest.mark.slow
@pytest.mark.parametrize(("error", "when"), FAULTS)
def test_one_fault_at_any_step_of_the_enricher_loses_and_doubles_nothing(error, when):
    events = payments(6, cards=2)

    def run(faults):
        with enricher(faults) as driver:
            enrich(driver, [*native(events[:3]), b"bad"])
            found = enrich(driver, native(events[3:]))
        assert (found, len(driver.read("dead"))) == (History(**TABLE).extend_many(events), 1)
        return driver.calls

    for call in sweep(run({}), FAULTS.index((error, when))):
        run({call: (error, when)})


def test_a_scorers_dead_letter_that_is_sent_again_is_not_counted_again():
    event = {"time": START, "card": "a", "country": "DE"}
    with enricher() as driver:
        enrich(driver, native([event]))
        ((value, headers),) = driver.read("enriched")
        kept = [(name.encode(), it.encode()) for name, it in headers.items()]
        again = Outgoing.of([value], None, [Headers.of([*kept, (b"streamnb.joined", b"1")])])
        driver.cluster.writer(None).send(Partition("streamnb.events", 0), again)
        assert [each["here"] for each in enrich(driver, native([event], 1))] == [0, 0, 1]
    marks = {"streamnb.joined": "1", "streamnb.source": f"{1:016x}"}
    assert marks.items() <= driver.read("enriched")[1][1].items()


@pytest.mark.parametrize("version", range(1, HistoryCheckpoint.CONTAINER.version + 1))
def test_a_stored_history_topic_goes_on_where_it_stopped(version):
    events, table = payments(300), recordings.HISTORY
    with recordings.restore(enricher(table=table), f"history-topic-v{version}.msgpack") as driver:
        found = enrich(driver, native(events[200:]))
    expected = History(**table).extend_many(events)
    for name in table["features"]:
        assert_close(found[200:], name, [event[name] for event in expected[200:]])


def test_a_damaged_row_stops_the_enricher_with_its_place():
    with enricher() as driver:
        enrich(driver, native(payments(5)))
        driver.crash()
        driver.send("history", [b"\0" * 16], keys=[bytes(12)])
        driver.send("events", native(payments(1)))
        with pytest.raises(ModelFileError, match=r"streamnb\.history:0 before offset .* damaged"):
            driver.settle(["enricher"])


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(SettingsError, match=r"needs a \[history\] table"):
        Driver(role="enricher").step()
    with pytest.raises(msgspec.ValidationError, match=r"reads 'card', which \[mapping\] does not"):
        msgspec.convert({"history": TABLE, "mapping": {"ignore": ["card"]}}, Settings)
    assert Settings(events_topic="streamnb.enriched").topics.events == "streamnb.enriched"


def test_without_the_table_there_is_no_extra_topic():
    with Driver() as driver:
        driver.step()
    assert not driver.cluster.existing("streamnb.enriched", "streamnb.history")

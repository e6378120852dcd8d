"""Placeholders, codes and flags on topics, and the service's warnings about features."""

import json

import numpy as np
import pytest

from streamnb.service.admin.check import Checker
from streamnb.service.runtime.context import Context
from tests.harness.driver import Driver
from tests.harness.ordinary import (
    JUNK,
    STARTS,
    decided_by,
    postcodes,
    regions,
    starting_with,
    two_classes,
)
from tests.model.samples import accuracy, learned


def labelled(events, labels):
    return [{"features": x, "label": y} for x, y in zip(events, labels, strict=True)]


def unlabelled(events):
    return [{"id": number, "features": x} for number, x in enumerate(events)]


def share_right(posteriors, labels):
    assert len(posteriors) == len(labels)
    return np.mean([each["prediction"] == labels[each["id"]] for each in posteriors])


def served_accuracy(stream, later):
    """The learner is restarted while the feature's type is still open."""
    with Driver() as driver:
        for part in (slice(3), slice(3, None)):
            driver.crash()
            driver.send("labelled", labelled(*stream)[part])
            driver.settle(["learner"])
        driver.send("events", unlabelled(later[0]))
        driver.settle()
        assert (driver.read("dead"), driver.status().model.health) == ([], ())
        return share_right(driver.read_json("posteriors"), later[1])


@pytest.mark.parametrize("start", STARTS, ids=str)
def test_odd_values_at_the_start_and_later_placeholders_cost_nothing(start):
    (events, labels), later = starting_with(start), two_classes(seed=1)
    events[200]["x"], events[201]["x"], later[0][0]["x"] = "NaN", "null", "nan"
    assert served_accuracy((events, labels), later) >= 0.99


@pytest.mark.parametrize("stream", [postcodes(), regions()], ids=["postcodes", "NA"])
def test_codes_are_categories(stream):
    assert served_accuracy(stream, stream) == 1


@pytest.mark.parametrize("flags", [(True, False), (1, 0), ("True", "False")], ids=str)
def test_a_flag_is_one_value_however_it_is_spelled(flags):
    later = decided_by([True, 1, 1.0, "1", "TRUE"], [False, 0, 0.0, "0", "false"])
    assert served_accuracy(decided_by(*zip(flags, strict=True)), later) == 1


def faulty():
    """Labelled events with an id, and events to score whose regions are spelled otherwise."""
    events, labels = regions()
    events = [event | {"ref": f"r{number}"} for number, event in enumerate(events)]
    return labelled(events, labels), unlabelled(decided_by(["na"], ["eu"])[0])


def checked(driver):
    report = Checker(Context(driver.cluster, driver.settings)).check(2000)
    return [[(each.reason, *each.names) for each in topic.health] for topic in report[:2]]


def test_the_log_and_check_give_each_finding_once(caplog):
    taught, asked = faulty()
    with Driver() as driver:
        driver.send("labelled", taught)
        driver.send("events", asked)
        expected = [[("no_repeats", "ref")], [("unseen_categories", "x")]]
        assert checked(driver) == expected
        driver.settle()
        assert checked(driver) == expected
        driver.send("labelled", taught[:2])
        driver.send("events", asked)
        driver.settle()
    assert caplog.text.count("learner: text that hardly ever repeats in feature 'ref'") == 1
    assert caplog.text.count("scorer: many events to score have a category") == 1


def test_check_examines_events_before_there_is_any_label():
    with Driver(model_options={"costs": {"a": {"b": 2}}}) as driver:
        driver.send("events", faulty()[0])
        assert checked(driver) == [[], [("no_repeats", "ref")]]


def test_five_junk_values_through_kafka_end_as_the_clean_stream_does(kafka, name, serve):
    service, (later, labels) = serve(), two_classes(2000, seed=1)
    kafka.send(f"{name}.labelled", labelled(*starting_with(JUNK)), partition=0)
    service.until_served(400)
    kafka.send(f"{name}.events", unlabelled(later))
    found = share_right(kafka.read_json(f"{name}.posteriors", 2000), labels)
    clean = accuracy(learned(*two_classes()), later, labels)
    print(f"accuracy {found:.2%} after junk, and {clean:.2%} without")
    assert found == pytest.approx(clean, abs=0.01)
    assert not kafka.read(f"{name}.dead")


def test_status_and_check_show_findings_and_succeed(kafka, name, serve, command):
    service, (taught, asked) = serve(), faulty()
    kafka.send(f"{name}.labelled", taught)
    service.until_served(400)
    kafka.send(f"{name}.events", asked)
    assert "hardly ever repeats in feature 'ref'" in command("status")
    [finding] = json.loads(command("status", "--json"))["model"]["health"]
    assert (finding["reason"], finding["names"]) == ("no_repeats", ["ref"])
    assert command("check").count("  warning: ") == 2

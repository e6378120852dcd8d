"""The real learner and scorer logic, without a broker, with a fault at every step."""

from contextlib import closing
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamnb.service.versions.model_topic import ModelTopic
from streamnb.transport.ports import Interrupted
from tests.harness.driver import FAULTS, Crash, Driver, sweep
from tests.harness.events import events, labelled_events
from tests.harness.threads import trained

# Far quicker to learn and store than the default model, for tests that run hundreds of times.
PLAIN = {"density": "gaussian", "calibrate": False}
LABELLED, QUERIES = labelled_events(20), events(8)


def run(faults, options=PLAIN, **settings):
    with Driver(faults, min_labels=10, model_options=options, **settings) as driver:
        driver.send("labelled", LABELLED[:10])
        driver.send("labelled", [b"bad label", *LABELLED[10:]])
        for partition in (0, 1):
            driver.send("events", [*QUERIES[4 * partition : 4 * partition + 3], None], partition)
            driver.send("events", [b"bad %d" % partition, QUERIES[4 * partition + 3]], partition)
        driver.settle()
    return driver


@cache
def expected_model(**options):
    return trained(LABELLED, **options).to_bytes()


def assert_exactly_once(driver):
    assert [each["id"] for each in driver.read_json("posteriors")] == [q["id"] for q in QUERIES]
    assert sorted(value for value, _ in driver.read("dead")) == [b"bad 0", b"bad 1", b"bad label"]
    with closing(ModelTopic(driver.cluster, "streamnb.model")) as topic:
        newest = topic.newest()
    assert newest.model == expected_model(**driver.settings.model_options)
    versions = [each.version for each in newest.versions()]
    assert versions == list(range(1, len(versions) + 1))


@pytest.mark.parametrize(("error", "when"), FAULTS)
def test_one_fault_at_any_step_loses_and_doubles_nothing(error, when):
    for call in sweep(run({}).calls, FAULTS.index((error, when))):
        assert_exactly_once(run({call: (error, when)}))


def test_nothing_that_was_scored_during_a_failed_commit_is_written():
    for call in sweep(run({}, commit_steps=3).calls):
        assert_exactly_once(run({call: (Interrupted, "before")}, commit_steps=3))


@given(
    st.dictionaries(st.integers(1, 400), st.sampled_from(FAULTS), min_size=2, max_size=12),
    st.integers(1, 3),
)
def test_faults_during_recovery_lose_and_double_nothing(faults, commit_steps):
    assert_exactly_once(run(faults, commit_steps=commit_steps))


def test_the_default_model_is_the_same_to_the_bit_after_a_crash_at_any_step():
    """Its reservoirs, mixtures and calibration hold state that the plain model lacks."""
    for call in sweep(run({}, options={}).calls, 1):
        assert_exactly_once(run({call: (Crash, "after")}, options={}))


def test_the_driver_finds_the_duplicates_of_at_least_once():
    counts = {
        len(run({call: (Crash, "after")}, guarantee="at-least-once").read("posteriors"))
        for call in sweep(run({}).calls)
    }
    assert min(counts) == len(QUERIES) < max(counts)

"""When a scorer commits. The driver's interval is 0, so a commit is always due."""

from tests.harness.driver import Driver
from tests.harness.events import events, labelled_events


def committed_after_each_of(count, behind=0, **settings):
    """Each step reads one event, of which the scorer stays so many `behind`."""
    with Driver(min_labels=10, model_options={"density": "gaussian"}, **settings) as driver:
        driver.send("labelled", labelled_events(10))
        driver.settle()
        committed = []
        for event in events(behind, prefix="early"):
            driver.send("events", [event])
        for event in events(count):
            driver.send("events", [event])
            driver.step()
            committed.append(len(driver.read("posteriors")))
    return committed


def test_an_event_commits_at_once_while_commits_are_quick():
    assert committed_after_each_of(5) == [1, 2, 3, 4, 5]


def test_a_scorer_that_has_caught_up_lets_its_commit_end_before_it_scores_more():
    committed = committed_after_each_of(6, step_seconds=0.01, commit_steps=10**9)
    assert committed == [0, 1, 2, 3, 4, 5]


def test_one_that_is_behind_scores_during_a_commit_and_those_events_share_the_next():
    committed = committed_after_each_of(12, behind=2, step_seconds=0.01, commit_steps=3)
    first, second, third = sorted(set(committed))[-3:]
    assert (second - first, third - second) == (3, 3)


def test_scoring_waits_for_a_commit_that_is_long_overdue():
    committed = committed_after_each_of(5, behind=2, commit_steps=10**9)
    assert committed == [0, 1, 2, 3, 4]

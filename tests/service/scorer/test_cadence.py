"""When a scorer commits. The driver's interval is 0, so a commit is always due."""

from tests.harness.driver import Driver
from tests.harness.events import events, labelled_events


def test_an_event_after_a_lull_commits_at_once_and_a_stream_fetches_twice_between_commits():
    with Driver(min_labels=10, model_options={"density": "gaussian"}) as driver:
        driver.send("labelled", labelled_events(10))
        driver.settle()
        committed = []
        for event in events(5):
            driver.send("events", [event])
            driver.step()
            committed.append(len(driver.read("posteriors")))
    assert committed == [1, 1, 3, 3, 5]

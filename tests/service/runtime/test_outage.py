"""With Kafka away no role passes for healthy, and all go on when it is back."""

from contextlib import ExitStack

import pytest

from tests.harness.brokers import BRISK, local_broker
from tests.harness.events import events, labelled_events
from tests.harness.threads import Running
from tests.harness.witness import Witness


@pytest.mark.usefixtures("java")
def test_an_outage_shows_and_is_waited_out(monkeypatch):
    monkeypatch.setattr("streamnb.transport.consumer._USUAL_REBALANCE_SECONDS", 1)
    monkeypatch.setattr("streamnb.transport.cluster._ELECTION_SECONDS", 0)
    client = {"session_timeout_ms": 3000, "request_timeout_ms": 4000}
    with ExitStack() as stack:
        broker = stack.enter_context(local_broker(BRISK))
        kafka, settings = Witness(broker.address), {"bootstrap": broker.address, "kafka": client}
        service = stack.enter_context(Running(**settings))
        kafka.send("streamnb.labelled", labelled_events(200))
        service.until_served(200)
        standby = stack.enter_context(Running(role="learner", **settings))
        standby.until(lambda: standby.metric("ready"), "the standby")

        broker.kill()
        for each, role in ((service, "learner"), (service, "scorer"), (standby, "learner")):
            each.until(
                lambda it=each, role=role: it.metric("step_age_seconds", role=role) > 6, role
            )
        monkeypatch.undo()  # The test's own client needs its retries to connect again.
        broker.launch()
        broker.wait_until_ready()
        kafka.send("streamnb.labelled", labelled_events(10))
        kafka.send("streamnb.events", events(10))
        assert service.until_learned(210).manifest.events == 210
        assert len(kafka.read("streamnb.posteriors", 10)) == 10

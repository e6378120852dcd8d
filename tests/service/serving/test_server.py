"""The real HTTP server, on a model that the driver's learner publishes."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from streamnb import LiveModel, ServiceError
from streamnb.events.documents import MAX_RECORD_BYTES
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.supervisor import Service
from streamnb.service.serving import server
from streamnb.service.serving.responder import Responder
from streamnb.service.serving.server import MAX_EVENTS, Endpoints, listening
from tests.events.test_connect import decimal, envelope
from tests.harness.chargebacks import set_job
from tests.harness.commands import invoke
from tests.harness.driver import Driver
from tests.harness.events import events, labelled_events
from tests.harness.processes import eventually, http_get, metric
from tests.harness.serving import http_server, post
from tests.history.samples import payments
from tests.service.enrich.samples import LESSON, PLAIN, TABLE, native

(EVENT,) = events(1)


@pytest.fixture
def start():
    """Gives the driver, and the address of a server that follows it."""
    with ExitStack() as stack:

        def start(labels=200, token=None, **settings):
            driver = stack.enter_context(Driver(**settings))
            driver.send("labelled", labelled_events(labels))
            driver.settle()
            metrics = Metrics()
            responder = Responder(driver.settings, metrics)
            stack.enter_context(Service(responder.loops(lambda: driver.cluster), metrics))
            eventually(lambda: responder.served or labels < driver.settings.min_labels)
            return driver, stack.enter_context(http_server(responder, metrics, token))

        yield start


def test_a_list_gets_the_posteriors_of_its_events_in_order(start):
    driver, address = start(explain=2)
    batch = events(MAX_EVENTS)
    batch[1] = {"id": "two\nlines", "features": {"x0": "1.5", "x1": None, "other": 1}}
    driver.send("events", batch)
    driver.settle()
    assert post(address, batch).body == driver.read_json("posteriors")
    assert post(address, batch[1]).body == driver.read_json("posteriors")[1]
    assert post(address, [])[:2] == (200, [])
    assert post(address, {"features": {"x0": 1}}).body["id"] is None


def test_requests_that_come_at_once_each_get_their_own_answer(start):
    _, address = start()
    batch = events(200)
    expected = post(address, batch).body
    bodies = [*batch[:50], {}, batch[50:150], *batch[150:]]
    with ThreadPoolExecutor(16) as pool:
        replies = [reply.body for reply in pool.map(lambda body: post(address, body), bodies)]
    assert replies.pop(50)["reason"] == "bad_shape"
    assert [*replies[:50], *replies[50], *replies[51:]] == expected
    assert metric(address, "records_total", outcome="scored") == 400


def test_a_bad_request_gets_its_reason_and_is_counted(start):
    _, address = start()
    wordy = {"features": {"x0": "twelve"}}
    padded = EVENT | {"note": "x" * MAX_RECORD_BYTES}
    cases = [
        (b'{"features":', 400, "bad_json"),
        (b"", 400, "bad_json"),
        (b"\xff", 400, "bad_json"),
        (b"[" * 5000 + b"]" * 5000, 422, "too_deep"),
        (12, 422, "bad_shape"),
        ({"x0": 1}, 422, "bad_shape"),
        (EVENT | {"id": [1]}, 422, "bad_id"),
        ({"features": {"renamed": 1}}, 422, "no_features"),
        (wordy, 422, "not_a_number"),
        (padded, 413, "too_large"),
        ([EVENT] * (MAX_EVENTS + 1), 413, "too_many_events"),
    ]
    for body, status, reason in cases:
        reply = post(address, body)
        assert (reply.status, reply.body["reason"]) == (status, reason)
        assert reply.body["message"]
    for bad, reason in ((wordy, "not_a_number"), ([], "bad_shape")):
        reply = post(address, [EVENT, EVENT, bad])
        assert (reply.status, reply.body["reason"], reply.body["index"]) == (422, reason, 2)
    assert metric(address, "records_total", outcome="refused") == len(cases) + 2
    assert metric(address, "records_total", outcome="scored") is None
    assert post(address, EVENT).status == 200


def test_the_limit_on_a_body_counts_it_unpacked(start):
    _, address = start()
    packed = {"Content-Encoding": "gzip"}
    assert post(address, gzip.compress(b'{"features": {"x0": 1}}'), **packed).status == 200
    assert post(address, gzip.compress(b" " * 2 * MAX_RECORD_BYTES), **packed).status == 413
    assert post(address, b"not what it says it is", **packed).status == 400


def sent_raw(address, data):
    """All that the server says before it hangs up."""
    host, port = address.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as client:
        client.sendall(b"POST /score HTTP/1.1\r\nHost: here\r\n" + data)
        return client.makefile("rb").read()


@pytest.mark.parametrize(
    "stalled", [b"Content-Length: 999\r\n\r\n{", b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"]
)
def test_a_body_that_stalls_is_answered_and_hung_up_on(start, monkeypatch, stalled):
    monkeypatch.setattr(server, "BODY_SECONDS", 0.2)
    _, address = start()
    said = sent_raw(address, stalled)
    assert said.startswith(b"HTTP/1.1 408")
    assert b"too_slow" in said


@pytest.mark.parametrize(
    "bad",
    [
        b"Content-Encoding: gzip\r\nContent-Length: 6\r\n\r\nsecret",
        b"Authorization : Bearer secret\r\n\r\n",
    ],
)
def test_a_malformed_request_is_refused_without_a_word_in_the_log(start, caplog, bad):
    _, address = start()
    assert b" 400 " in sent_raw(address, bad)
    assert not [record for record in caplog.records if record.exc_info]


def test_until_a_model_is_fit_it_is_healthy_but_not_ready_and_says_why(start):
    driver, address = start(labels=50)
    eventually(lambda: "100 labelled events" in post(address, EVENT).body["message"])
    reply = post(address, EVENT)
    assert (reply.status, reply.body["reason"]) == (503, "no_model")
    assert [http_get(address, path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
    driver.send("labelled", labelled_events(50, seed=1))
    driver.settle()
    eventually(lambda: http_get(address, "/readyz")[0] == 200)
    assert post(address, EVENT).status == 200


def test_with_a_token_only_its_holders_get_scores(start):
    _, address = start(token="s3cret")
    for header in ("", "Bearer", "Bearer s3cre", "Bearer s3cret2", "Basic s3cret", "Bearer é"):
        reply = post(address, EVENT, Authorization=header)
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert post(address, EVENT).body["reason"] == "unauthorized"
    assert post(address, EVENT, Authorization="bearer s3cret").status == 200
    assert http_get(address, "/readyz")[0] == 200


def test_metrics_count_each_event_once_across_versions_of_other_shapes(start):
    driver, address = start()
    first = post(address, events(300))
    sparse = post(address, {"features": {"x0": 1}})
    driver.send("labelled", [{"features": {"x0": 9, "x9": 1}, "label": "new"}])
    driver.settle()
    answers = [*first.body, sparse.body]
    while answers[-1]["model"] == answers[0]["model"]:
        answers.append(post(address, EVENT).body)
    assert metric(address, "records_total", role="server", outcome="scored") == len(answers)
    lows = sum(each["prediction"] == "low" for each in answers)
    assert metric(address, "predictions_total", **{"class": "low"}) == lows
    assert [metric(address, "missing_values_total", feature=f) for f in ("x1", "x9")] == [1, 1]
    assert metric(address, "model_version", role="server") == answers[-1]["model"]


def test_an_address_that_is_missing_or_taken_is_one_message(start):
    code, _, said = invoke("serve")
    assert (code, "--http" in said) == (2, True)
    driver, address = start()
    endpoints = Endpoints(Responder(driver.settings, Metrics()), Metrics(), None)
    with pytest.raises(ServiceError, match="in use"), listening(address, endpoints.application()):
        pass


def test_connects_envelope_is_opened_on_every_way_in(start, monkeypatch):
    driver, address = start(labels=0, mapping={"features": "payload"})
    driver.send("labelled", [{"payload": {"x": n}, "label": n > 50} for n in range(200)])
    driver.settle()
    event = json.loads(value := envelope(decimal(2), "BNI=")) | {"id": 1}
    driver.send("events", [event])
    driver.settle()
    [expected] = driver.read_json("posteriors")
    eventually(lambda: post(address, event).body == expected)
    assert post(address, [event]).body == [expected]
    monkeypatch.setattr("streamnb.service.serving.live.KafkaCluster", lambda *_: driver.cluster)
    with LiveModel("unused", exact=True, mapping={"features": "payload"}) as live:
        assert live.score(event) == expected == live.score(value) | {"id": 1}
    assert event["payload"] == {"x": "BNI="}


def test_a_server_that_has_the_history_table_and_starts_before_the_first_model_gets_the_past():
    past = native(payments(20))
    with Driver(history=TABLE, **PLAIN) as driver:
        responder = Responder(driver.settings, Metrics())
        watcher, history = responder.loops(lambda: driver.cluster)
        driver.send("labelled", LESSON)
        driver.send("events", past)
        driver.settle()
        watcher.step()
        history.step()
        while history.backlog:
            history.step()
        event = responder.event(past[-1])
    assert event.features == driver.read_json("enriched")[-1]["features"]


def test_the_last_model_answers_until_the_history_that_the_next_needs_is_read(in_folder):
    with Driver(role="all", **PLAIN) as driver:
        driver.send("labelled", LESSON)
        driver.settle()
        responder = Responder(driver.settings, metrics := Metrics())
        watcher, history = responder.loops(lambda: driver.cluster)
        watcher.step()
        before, (event,) = responder.current().version, native(payments(1))
        set_job(driver, 'history.features.n = { statistic = "count", by = "card" }')
        watcher.step()
        assert (responder.current().version, all(metrics.ready.values())) == (before, True)
        assert responder.event(event).features == event["features"]
        history.step()
        while history.backlog:
            history.step()
        watcher.step()
        assert (responder.current().version, responder.event(event).features["n"]) == (
            before + 1,
            0,
        )

import json
import socket
import ssl
import time
import traceback
from dataclasses import replace

import pytest
import trustme

from streamnb.errors import Refused, ServiceError, SettingsError
from streamnb.service.input import registry
from streamnb.service.input.decoding import Decoder
from streamnb.service.input.registry import SchemaRegistry, event_reader
from streamnb.settings import Registry, Settings
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Unavailable
from streamnb.transport.records import Partition
from tests.harness.registries import Gateway, record

SECRET = "s3cr:et/é"
FOUND = 200, json.dumps({"schema": '"long"'})
NOT_FOUND = 404, json.dumps({"error_code": 40403, "message": "Schema not found"})


def find(patience=30, **settings):
    return SchemaRegistry(Registry(**settings), patience).find(1)


def failure(**settings):
    """The error, once it is known that nothing printed with it holds the password."""
    with pytest.raises((ServiceError, SettingsError)) as caught:
        find(**settings)
    printed = "".join(traceback.format_exception(caught.value, limit=0))
    assert "s3cr" not in printed
    return caught.value


def test_a_password_comes_from_its_setting_or_the_url():
    with Gateway(lambda _: FOUND, credentials=f"ann:{SECRET}") as gateway:
        assert find(url=gateway.url, username="ann", password=SECRET).texts == ['"long"']
        assert find(url=f"http://ann:s3cr%3Aet%2F%C3%A9@{gateway.address}/api/").format == "AVRO"
    assert gateway.requests == ["/schemas/ids/1", "/api/schemas/ids/1"]


@pytest.mark.parametrize(
    ("user", "advice"), [("", "set username"), ("ann:s3cr@", "check username")]
)
def test_a_wrong_password_is_not_waited_out(user, advice):
    with Gateway(lambda _: FOUND, credentials="ann:right") as gateway:
        error = failure(url=f"http://{user}{gateway.address}")
    assert type(error) is ServiceError
    assert advice in str(error)


@pytest.mark.parametrize(
    "answer",
    [
        (500, json.dumps({"error_code": 50001, "message": "Error in the backend datastore"})),
        (503, "<html>upstream is down</html>"),
        (429, ""),
        (404, "default backend - 404"),
        (404, json.dumps({"error_code": 404, "message": "HTTP 404 Not Found"})),
        (200, "<html>Back soon</html>"),
        (200, FOUND[1][:-3]),
        (302, ""),
    ],
)
def test_only_the_registrys_own_word_refuses_an_event(answer):
    with Gateway(lambda _: answer, credentials="ann:s3cr") as gateway:
        assert type(failure(url=f"http://ann:s3cr@{gateway.address}")) is Unavailable
    assert gateway.requests == ["/schemas/ids/1"]


def test_a_registry_that_is_silent_or_gone_is_waited_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://ann:s3cr@127.0.0.1:{silent.getsockname()[1]}"
        error = failure(url=url, patience=0.1)
    assert (type(error), type(failure(url=url))) == (Unavailable, Unavailable)
    assert "timed out" in str(error)


def test_an_unknown_id_is_refused_and_asked_for_again_only_after_a_while(monkeypatch):
    with Gateway(lambda _: NOT_FOUND) as gateway:
        schemas = SchemaRegistry(Registry(url=gateway.url))
        now = time.monotonic()
        monkeypatch.setattr(registry.time, "monotonic", lambda: now)
        for _ in range(20):
            with pytest.raises(Refused, match="has no schema with id 7") as caught:
                schemas.find(7)
        assert (caught.value.reason, len(gateway.requests)) == ("unknown_schema", 1)
        gateway.answer, now = lambda _: FOUND, now + 1.1
        assert schemas.find(7).texts == ['"long"']


def test_a_slow_registry_is_not_asked_again_for_each_record_of_an_unknown_id(monkeypatch):
    with Gateway(lambda _: NOT_FOUND) as gateway:
        schemas = SchemaRegistry(Registry(url=gateway.url))
        monkeypatch.setattr(registry.time, "monotonic", lambda: 0.6 * len(gateway.requests))
        for _ in range(20):
            with pytest.raises(Refused, match="has no schema with id 7"):
                schemas.find(7, "orders")
    assert len(gateway.requests) == 3


def test_references_come_first_and_once_even_in_a_cycle():
    def stored(text, *subjects):
        references = [{"name": each, "subject": each, "version": 1} for each in subjects]
        return 200, json.dumps({"schema": text, "references": references})

    answers = {
        "/schemas/ids/1": stored("top", "a/b?", "c"),
        "/subjects/a%2Fb%3F/versions/1?deleted=true": stored("middle", "c"),
        "/subjects/c/versions/1?deleted=true": stored("bottom", "a/b?"),
    }
    with Gateway(answers.get) as gateway:
        assert find(url=gateway.url)[1:] == (["bottom", "middle", "top"], ["c", "a/b?"])


FORBIDDEN = 403, json.dumps({"error_code": 403, "message": "Forbidden (missing required ACLs)"})


def test_an_id_that_is_forbidden_to_a_user_who_may_read_others_is_unknown():
    with (
        Gateway(lambda path: (200, '["a"]') if path == "/subjects" else FORBIDDEN) as gateway,
        pytest.raises(Refused, match="no schema with id 1, or does not let this user") as caught,
    ):
        find(url=gateway.url)
    assert caught.value.reason == "unknown_schema"
    with Gateway(lambda path: FOUND if path.endswith("/1") else FORBIDDEN) as gateway:
        schemas = SchemaRegistry(Registry(url=gateway.url))
        schemas.find(1)
        with pytest.raises(Refused):
            schemas.find(2)


@pytest.mark.parametrize(
    ("subjects", "answer"),
    [
        (FORBIDDEN, FORBIDDEN),
        ((200, "[]"), FORBIDDEN),
        ((200, '["a"]'), (403, '{"error_code": 40301}')),
        ((200, '["a"]'), (403, "<html>Forbidden by the proxy</html>")),
    ],
)
def test_a_user_who_lacks_permission_ends_the_process(subjects, answer):
    with Gateway(lambda path: subjects if path == "/subjects" else answer) as gateway:
        assert "denied access" in str(failure(url=gateway.url))


@pytest.fixture
def mutual_tls(tmp_path):
    """Settings that work with a gateway that demands a client certificate."""
    authority = trustme.CA()
    client = authority.issue_cert("streamnb.example")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    files = {
        "cafile": authority.cert_pem,
        "certfile": client.cert_chain_pems[0],
        "keyfile": client.private_key_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    with Gateway(lambda _: FOUND, tls=context) as gateway:
        yield {"url": gateway.url} | {name: str(tmp_path / name) for name in files}


def test_mutual_tls(mutual_tls):
    assert find(**mutual_tls).texts == ['"long"']


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _: {"cafile": None}, "certificate verify failed"),
        (lambda good: {"url": good["url"].replace("127.0.0.1", "localhost")}, "mismatch"),
        (lambda _: {"certfile": None, "keyfile": None}, "certificate required"),
    ],
)
def test_a_certificate_that_either_side_rejects_is_not_waited_out(mutual_tls, change, cause):
    error = failure(**mutual_tls | change(mutual_tls))
    assert type(error) is ServiceError
    assert cause in str(error)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"username": "ann"}, "url must be"),
        ({"url": "localhost:8081"}, "url must be"),
        ({"url": "http://localhost:1,http://localhost:2"}, "url must be"),
        ({"url": "http://ann:s3cr/et@localhost"}, "url must be"),
        ({"url": "http://ann:1/s3cr@localhost"}, "url must be"),
        ({"url": "http://local host"}, "url must be"),
        ({"url": "http://localhost", "password": SECRET}, "needs a username"),
        ({"url": "http://localhost", "cafile": __file__}, "need an https"),
        ({"url": "https://localhost", "cafile": __file__}, "cannot load cafile"),
        ({"url": "https://localhost", "certfile": "missing"}, "cannot load certfile"),
        ({"url": "https://localhost", "keyfile": __file__}, "needs a certfile"),
    ],
)
def test_bad_settings_are_refused_at_the_start(settings, problem):
    with pytest.raises(SettingsError, match=problem) as caught:
        event_reader(Settings(registry=Registry(**settings)))
    assert "s3cr" not in str(caught.value)


def linked(path):
    """Confluent's lookup, where id 1 is one schema in the default context and another in .shop."""
    inner = {"schema": '{"type": "fixed", "name": "Code", "size": 2}'}
    reference = {"name": "Code", "subject": "code", "version": 1}
    answers = {
        "/schemas/ids/1?subject=orders-value": {
            "subject": ":.shop:orders-value",
            "schema": '"Code"',
            "references": [reference],
        },
        "/schemas/ids/2?subject=orders-key": {"schema": '"string"'},
        "/subjects/%3A.shop%3Acode/versions/1?deleted=true": inner,
    }
    if path in answers:
        return 200, json.dumps(answers[path])
    return FOUND if path.startswith("/schemas/ids/1") else NOT_FOUND


def test_a_schema_is_found_in_the_context_of_its_topic():
    with Gateway(linked) as gateway:
        client = SchemaRegistry(Registry(url=gateway.url))
        assert client.find(1, "orders").texts[1:] == ['"Code"']
        assert client.find(2, "orders").texts == ['"string"']
        assert client.find(1, "refunds").texts == ['"long"']


@pytest.mark.parametrize("status", [503, 401, 403])
def test_an_outage_that_ends_within_a_search_does_not_give_the_default_contexts_schema(status):
    outage = [(status, "")]
    with Gateway(lambda path: outage.pop() if outage else linked(path)) as gateway:
        client = SchemaRegistry(Registry(url=gateway.url))
        with pytest.raises(ServiceError, match=f"HTTP {status}"):
            client.find(1, "orders")
        assert client.find(1, "orders").texts[1:] == ['"Code"']


def test_a_user_who_may_not_read_the_topics_subject_still_gets_the_schema():
    denied = 403, json.dumps({"error_code": 40301})
    with Gateway(lambda path: denied if "subject" in path else FOUND) as gateway:
        assert SchemaRegistry(Registry(url=gateway.url)).find(1, "orders").texts == ['"long"']


def test_each_input_topic_reads_an_id_in_its_own_context():
    def answer(path):
        """On the labelled topic the two numbers have changed places."""
        names = ["b", "a"] if "streamnb.labelled-value" in path else ["a", "b"]
        schema = record("E", features=record("F", **dict.fromkeys(names, "long")))
        return 200, json.dumps({"schema": json.dumps(schema)})

    records, found = as_records(Outgoing.of([b"\0\0\0\0\1\x02\x04"])), []
    with Gateway(answer) as gateway:
        reader = event_reader(Settings(registry=Registry(url=gateway.url)))
        for topic in ("streamnb.events", "streamnb.labelled"):
            own = replace(records, partition=Partition(topic, 0))
            columns = Decoder(reader).decode(own).features().columns
            found += [reader.read(own).events[0].features, {k: v[0] for k, v in columns.items()}]
    assert found == [{"a": 1, "b": 2}] * 2 + [{"a": 2, "b": 1}] * 2


def test_a_late_labels_members_are_read_in_their_topics_context_on_the_general_way_too():
    def answer(path):
        if "streamnb.labelled-value" not in path:
            return NOT_FOUND
        # Only the general way reads a UUID of fixed size.
        ref = {"type": "fixed", "name": "Ref", "size": 16, "logicalType": "uuid"}
        schema = record("E", replaces="string", features=record("F", ref=ref))
        return 200, json.dumps({"schema": json.dumps(schema)})

    records = as_records(Outgoing.of([b"\0\0\0\0\1\x08fine" + bytes(16)]))
    with Gateway(answer) as gateway:
        reader = event_reader(Settings(registry=Registry(url=gateway.url)))
        own = replace(records, partition=Partition("streamnb.labelled", 0))
        assert list(Decoder(reader, members=["replaces"]).decode(own).member("replaces")) == [
            "fine"
        ]

"""TLS, SASL and the manual's least ACLs, on a broker that enforces them."""

import re
import time
from contextlib import ExitStack, closing
from itertools import cycle

import pytest
from cryptography.hazmat.primitives import serialization as pem

from streamnb import LiveModel, ServiceError
from streamnb.transport.cluster import KafkaCluster
from tests.harness import manual
from tests.harness.commands import invoke
from tests.harness.events import events, labelled_events
from tests.harness.processes import free_address
from tests.harness.secured import ADMIN, PASSWORD, RENAMED, USER, secured_broker
from tests.harness.threads import Running
from tests.harness.tokens import TokenServer

pytestmark = pytest.mark.xdist_group("secured")

ACLS = [row for row in manual.table_rows("docs/security.md") if len(row) == 8]
GRANTS = [
    (role, resource, name, operation)
    for role, *cells in ACLS[1:]
    for (resource, operation), names in zip(
        (heading.split(": ") for heading in ACLS[0][1:]), cells, strict=True
    )
    for name in filter(None, names.split(", "))
]
ROLES = {
    "learner": {"role": "learner"},
    "scorer": {"role": "scorer"},
    "joiner": {"command": "join"},
}
HISTORY = {"history": {"features": {"n": {"statistic": "count", "by": "x0"}}}}
# A failure to connect is retried for this long.
HASTY = {"bootstrap_timeout_ms": 1500}


@pytest.fixture(scope="module")
def secured(java, tmp_path_factory):
    with secured_broker(tmp_path_factory.mktemp("certificates")) as broker:
        yield broker


def flags(address, client):
    return ["-b", address, *(f"-X{key}={value}" for key, value in client.items())]


def make_topics(secured, name):
    for purpose in ("labelled", "events", "labels", "posteriors", "dead", "control"):
        secured.kafka.create(f"{name}.{purpose}")
    for purpose in ("model", "join"):
        secured.kafka.create(f"{name}.{purpose}", cleanup_policy="compact")


def allow(secured, name, *roles, without=None):
    granted = [grant for grant in GRANTS if grant[0] in roles and grant != without]
    secured.grant([(kind, what.replace("NAME", name), how) for _, kind, what, how in granted])


def start(secured, name, role, **client):
    kafka = secured.sasl(**client)
    return Running(bootstrap=secured.addresses["SASL"], name=name, kafka=kafka, **ROLES[role])


@pytest.mark.parametrize("way", ["TLS", "MTLS", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_the_service_works_over(secured, name, way):
    clients = {
        "TLS": secured.tls(),
        "MTLS": secured.tls(ssl_certfile=str(secured.folder / "client.pem")),
    }
    address = secured.addresses[way if way in clients else "SASL"]
    with Running(bootstrap=address, name=name, kafka=clients.get(way, secured.sasl(way))):
        secured.kafka.send(f"{name}.labelled", labelled_events(200))
        secured.kafka.send(f"{name}.events", events(20_000))  # Many TLS records to a response.
        assert len(secured.kafka.read(f"{name}.posteriors", 20_000)) == 20_000


def test_a_protocol_in_lower_case_is_not_taken_for_plain_text(secured, name):
    client = secured.sasl("SCRAM-SHA-512")
    client |= {key: client[key].lower() for key in ("security_protocol", "sasl_mechanism")}
    secured.kafka.create(name)
    with closing(KafkaCluster(secured.addresses["SASL"], client)) as cluster:
        assert name in cluster.existing(name)


def test_a_failure_to_connect_is_one_message_with_its_cause(secured, tmp_path):
    wrong, at, own = "not-the-password", secured.addresses, secured.folder / "client.pem"
    encrypted = pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.BestAvailableEncryption(b"right")
    key = pem.load_pem_private_key(own.read_bytes(), None).private_bytes(*encrypted)
    (locked := tmp_path / "locked.pem").write_bytes(key)
    for address, client, cause in (
        (at["SASL"], secured.sasl("PLAIN", password=wrong), "uthentication"),
        (at["SASL"], secured.sasl("SCRAM-SHA-512", password=wrong), "uthentication"),
        (at["TLS"], secured.tls(ssl_cafile=secured.folder / "other-ca.pem"), "certificate"),
        (at["MTLS"], secured.tls(), "certificate|hung up"),
        (at["MTLS"], secured.tls(ssl_certfile=own, ssl_keyfile=locked), "needs its ssl_password"),
        (at["TLS"], {}, "security_protocol=plaintext"),
        (at["SASL"], secured.tls(), "security_protocol=ssl"),
        (free_address(), {}, "econnrefused"),
    ):
        code, _, said = invoke("run", *flags(address, client | HASTY))
        assert (code, said.count("\n")) == (1, 1), said
        assert re.search(cause, said.lower()), said
        assert wrong not in said
        assert PASSWORD not in said


def test_oauth_goes_on_across_expiries_and_an_outage_of_the_token_server(secured, name, caplog):
    caplog.set_level("DEBUG", "streamnb")
    tokens, sent = TokenServer(ADMIN, PASSWORD, seconds=5), []

    def send_until(is_done):
        while not is_done():
            sent.extend(events(5, prefix=f"{len(sent)}-"))
            secured.kafka.send(f"{name}.events", sent[-5:], partition=0)
            time.sleep(0.1)

    client = secured.oauth(tokens.url)
    with tokens, Running(bootstrap=secured.addresses["SASL"], name=name, kafka=client) as service:
        secured.kafka.send(f"{name}.labelled", labelled_events(200))
        service.until_served(200)
        expiry = time.time() + tokens.seconds  # Of every token so far.
        send_until(lambda: time.time() > expiry + 1)
        service.until_counted(len(sent), outcome="scored")

        tokens.outage = 503
        send_until(lambda: "token server" in caplog.text or service.metric("interruptions_total"))
        tokens.outage = None
        secured.kafka.send(f"{name}.labelled", labelled_events(10))
        assert service.until_learned(210).manifest.events == 210
        posteriors = secured.kafka.read_json(f"{name}.posteriors", len(sent))
    assert [each["id"] for each in posteriors] == [each["id"] for each in sent]
    assert not [secret for secret in (PASSWORD, *tokens.issued) if secret in caplog.text]


def test_a_principal_that_changes_gets_a_new_connection(secured, name, caplog):
    """As an assumed role's does on Amazon MSK. The broker refuses it on the old connection."""
    secured.kafka.create(name)
    with TokenServer(ADMIN, PASSWORD, seconds=2) as tokens:
        tokens.principals = cycle([ADMIN, RENAMED])
        # Over TLS the library may see the broker hang up before it has read the refusal.
        client = secured.oauth(tokens.url) | {"security_protocol": "SASL_PLAINTEXT"}
        with closing(KafkaCluster(secured.addresses["BARE"], client)) as cluster:
            while caplog.text.count("re-authentication failed") < 2:
                assert name in cluster.topics(name)
    assert "Cannot change principals" in caplog.text


def test_a_refused_secret_or_token_is_one_message_without_either(secured):
    wrong = "not-the-secret"
    with TokenServer(ADMIN, PASSWORD, seconds=-60) as tokens:
        for secret, cause in ((wrong, "401 .invalid_client"), (PASSWORD, "invalid_token|hung up")):
            client = secured.oauth(tokens.url, secret) | HASTY
            code, _, said = invoke("run", *flags(secured.addresses["SASL"], client))
            assert (code, said.count("\n")) == (1, 1), said
            assert re.search(cause, said), said
            assert not [each for each in (secret, *tokens.issued) if each in said]


def test_a_certificate_file_that_is_missing_is_named(secured):
    code, _, said = invoke(
        "run", *flags(secured.addresses["TLS"], secured.tls(ssl_cafile="no.pem"))
    )
    assert code == 2
    assert "no.pem" in said


@pytest.mark.parametrize("limited", [*ROLES, "operator"])
def test_the_least_acls_are_enough(secured, name, limited):
    make_topics(secured, name)
    allow(secured, name, limited)
    batch = labelled_events(200)
    secured.kafka.send(f"{name}.events", [*batch, b"bad"])
    secured.kafka.send(f"{name}.labels", [*batch, b"bad"])
    secured.kafka.send(f"{name}.labelled", [b"bad"])
    users = {limited: {"user": USER}}
    with (
        start(secured, name, "joiner", **users.get("joiner", {})),
        start(secured, name, "learner", **users.get("learner", {})),
        start(secured, name, "scorer", **users.get("scorer", {})),
    ):
        version = secured.kafka.read_json(f"{name}.posteriors", 200)[0]["model"]
        assert len(secured.kafka.read(f"{name}.dead", 3)) == 3
        client = secured.sasl(**users.get("operator", {}))
        for command in ("status", "model list", "learning pause", f"model rollback {version}"):
            line = [*command.split(), "--name", name, *flags(secured.addresses["SASL"], client)]
            code, _, said = invoke(*line)
            assert code == 0, said


@pytest.mark.parametrize("limited", ["enricher", "scorer", "joiner"])
def test_with_history_the_least_acls_are_enough(secured, name, limited):
    make_topics(secured, name)
    secured.kafka.create(f"{name}.enriched")
    secured.kafka.create(f"{name}.history", cleanup_policy="compact")
    allow(secured, name, limited, f"{limited} with history")
    batch = labelled_events(200)
    secured.kafka.send(f"{name}.events", [*batch, b"bad"])
    secured.kafka.send(f"{name}.labels", batch)
    with ExitStack() as stack:
        for role, own in (ROLES | {"enricher": {"role": "enricher"}}).items():
            client = secured.sasl(user=USER) if role == limited else secured.sasl()
            at = secured.addresses["SASL"]
            stack.enter_context(Running(bootstrap=at, name=name, kafka=client, **own, **HISTORY))
        assert len(secured.kafka.read(f"{name}.posteriors", 200)) == 200
        assert len(secured.kafka.read(f"{name}.dead", 1)) == 1


def test_a_live_model_needs_its_least_acls_and_no_more(secured, name):
    make_topics(secured, name)
    with start(secured, name, "learner") as learner:
        secured.kafka.send(f"{name}.labelled", labelled_events(200))
        learner.until_learned(200)
    limited = {"name": name, "kafka": secured.sasl(user=USER)}
    with pytest.raises(ServiceError, match=f"denied.*{name}.model"):
        LiveModel(secured.addresses["SASL"], **limited)
    allow(secured, name, "server")
    with LiveModel(secured.addresses["SASL"], **limited) as live:
        assert live.score(events(1)[0])["id"] == "e0"


@pytest.mark.parametrize("command", ["check", "send"])
def test_a_command_does_not_take_a_hidden_model_for_none(secured, name, command, tmp_path):
    make_topics(secured, name)
    secured.grant([("Topic", f"{name}.events", how) for how in ("Read", "Write")])
    secured.kafka.send(f"{name}.events", events(5))
    (file := tmp_path / "events.csv").write_text("amount,age\n1,2\n")
    line = [command, *[file] * (command == "send"), "--name", name]
    code, _, said = invoke(*line, *flags(secured.addresses["SASL"], secured.sasl(user=USER)))
    assert (code, f"on topic '{name}.model' is not permitted" in said) == (1, True), said


@pytest.mark.parametrize("grant", [each for each in GRANTS if each[0] in ROLES], ids=" ".join)
def test_without_any_one_of_them_a_role_stops_before_it_has_work(secured, name, grant):
    role, _, resource, _ = grant
    make_topics(secured, name)
    allow(secured, name, role, without=grant)
    try:
        failure = start(secured, name, role, user=USER).failure()
    except ServiceError as error:
        failure = error
    assert "denied" in str(failure)
    assert resource.replace("NAME", name).removesuffix("*") in str(failure)

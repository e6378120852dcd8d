import pytest
from kafka import KafkaConsumer, KafkaProducer, errors

from streamnb import SettingsError
from streamnb.transport.client import ClientSettings
from streamnb.transport.ports import Unavailable


@pytest.mark.parametrize(
    ("key", "complaint"),
    [
        ("isolation_level", "is set by streamnb"),
        ("enable.auto.commit", "is set by streamnb"),
        ("sasl_plain_pasword", "did you mean 'sasl_plain_password'"),
        ("request_timeout_ms", "must be a whole number"),
        ("ssl_check_hostname", "must be true or false"),
        ("sasl_plain_password:hunter2", "has no setting"),
        ("sasl_plain_password", "needs security_protocol"),
        ("security_protocol", "must be one of PLAINTEXT, SSL"),
        ("sasl.mechanism", "must be one of .*SCRAM-SHA-512"),
    ],
)
def test_a_bad_client_setting_is_named_and_its_value_is_not(key, complaint):
    with pytest.raises(SettingsError, match=complaint) as raised:
        ClientSettings("127.0.0.1:1", {key: "hunter2"})
    assert "hunter2" not in str(raised.value)


def test_a_key_in_place_of_its_path_is_not_repeated():
    with pytest.raises(SettingsError, match="takes a file's path") as raised:
        ClientSettings("127.0.0.1:1", {"ssl_keyfile": "-----BEGIN PRIVATE KEY-----\nhunter2"})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("bootstrap", ["ann:hunter2@kafka:9092", "SharedAccessKey=hunter2"])
def test_credentials_in_the_address_are_refused_and_not_repeated(bootstrap):
    with pytest.raises(SettingsError, match="HOST:PORT") as raised:
        ClientSettings(bootstrap, {})
    assert "hunter2" not in str(raised.value)


class Recorder(dict):
    """Stands in for a client, and connects nowhere."""

    DEFAULT_CONFIG = KafkaProducer.DEFAULT_CONFIG | KafkaConsumer.DEFAULT_CONFIG


@pytest.mark.parametrize("password", ["hunter2", 73519])  # TOML needs no quotes for the second.
def test_a_password_does_not_show_where_the_library_logs_its_settings(password):
    given = {"security_protocol": "SASL_SSL", "sasl_plain_password": password}
    config = ClientSettings("127.0.0.1:1", given).open(Recorder)
    assert config["sasl_plain_password"] == str(password)
    assert str(password) not in str(config)


@pytest.mark.parametrize(
    ("bootstrap", "user"),
    [("shop.servicebus.invalid:9093", "ann"), ("127.0.0.1:1", "$ConnectionString")],
)
def test_event_hubs_gets_the_times_that_it_asks_for(bootstrap, user):
    given = {"security_protocol": "SASL_SSL", "sasl_plain_username": user}
    settings = ClientSettings(bootstrap, given)
    config = settings.open(Recorder)
    assert 20_000 < config["request_timeout_ms"] == 1000 * settings.patience
    assert config["request_timeout_ms"] < config["transaction_timeout_ms"]
    assert max(config["connections_max_idle_ms"], config["metadata_max_age_ms"]) < 240_000
    assert ClientSettings(bootstrap, given | {"request_timeout_ms": "5000"}).patience == 5


@pytest.mark.parametrize(
    ("first", "cause"), [(["socket disconnected"], "hung up"), ([], "no answer")]
)
def test_a_last_attempt_that_the_deadline_cuts_short_is_not_the_cause(first, cause):
    class Client:
        DEFAULT_CONFIG = ()

        def __init__(self, kafka_client):
            (on_failure,) = kafka_client.args
            for text in (*first, "Connection timed out"):
                on_failure(errors.KafkaConnectionError(text))
            raise errors.KafkaTimeoutError

    with pytest.raises(Unavailable, match=cause):
        ClientSettings("127.0.0.1:9092", {}).open(Client)

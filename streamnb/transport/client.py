"""kafka-python's settings, and what its errors mean to the service."""

import difflib
import logging
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, errors
from kafka.net.sasl import SASL_MECHANISMS

from streamnb.errors import ServiceError, SettingsError
from streamnb.transport import kafka_internals, tokens
from streamnb.transport.ports import Interrupted, Unavailable
from streamnb.transport.records import Corrupt

# A crashed scorer stalls its partitions until its session ends, and readers of its output until
# the broker, which looks every 10 seconds, finds its transaction too old.
_STALL_MS = 8_000
TOO_OLD = "this broker lacks a part of the protocol of Apache Kafka 2.5, which streamnb needs"

_DEFAULTS = {
    "client_id": "streamnb",
    "bootstrap_timeout_ms": 8_000,
    "request_timeout_ms": 10_000,
    "max_block_ms": 10_000,
    "retry_backoff_ms": 10,  # Slept in full when a transaction closely follows another.
    "reconnect_backoff_max_ms": 1_000,
    "metadata_max_age_ms": 5_000,  # How soon new partitions are noticed.
    "connections_max_idle_ms": 180_000,  # Azure drops a connection in silence after 240 seconds.
    "metrics_enabled": False,
    "ssl_password": "",  # Without one, OpenSSL asks at the terminal on each connection.
    "session_timeout_ms": _STALL_MS,
    "transaction_timeout_ms": _STALL_MS,
    "heartbeat_interval_ms": 500,
    "max_poll_interval_ms": 60_000,
    "fetch_max_wait_ms": 100,
    "fetch_max_bytes": 8 * 1024 * 1024,
    "max_partition_fetch_bytes": 2 * 1024 * 1024,
    "max_request_size": 1_000_000,  # Azure Event Hubs hangs up on more than 1,046,528 bytes.
}
# Azure Event Hubs may take 20 seconds over a request, whatever the client asks for.
_EVENT_HUBS = {
    "request_timeout_ms": 30_000,
    "max_block_ms": 30_000,
    "session_timeout_ms": 30_000,
    "heartbeat_interval_ms": 3_000,
    "transaction_timeout_ms": 60_000,
}
_FIXED = {
    "acks": -1,
    "allow_auto_create_topics": False,
    "auto_offset_reset": "none",
    "enable_auto_commit": False,
    "enable_idempotence": True,
    "isolation_level": "read_committed",
    "max_poll_records": 8,  # Pieces of whole batches.
}
_RESERVED = {
    *_FIXED,
    *("bootstrap_servers", "group_id", "group_instance_id", "transactional_id"),
    *("key_serializer", "value_serializer", "key_deserializer", "value_deserializer"),
    *("partition_assignment_strategy", "kafka_client"),
}
_PROVIDER = "sasl_oauth_token_provider"
_FILES = ("ssl_cafile", "ssl_certfile", "ssl_keyfile")
_CHOICES = {
    "security_protocol": ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
    "sasl_mechanism": SASL_MECHANISMS.keys(),
}
_HUNG_UP = "the broker hung up, as it does when the protocol is wrong or authentication fails"
_BAD_KEY = "ssl_certfile or ssl_keyfile cannot be read; an encrypted key needs its ssl_password"
_ABSENT = re.compile("no answer|token server|ECONNREFUSED|EHOSTUNREACH|ETIMEDOUT|DNS")
_TIMEOUTS = (errors.KafkaTimeoutError, errors.RequestTimedOutError)
_KNOWN = (
    KafkaAdminClient.DEFAULT_CONFIG | KafkaConsumer.DEFAULT_CONFIG | KafkaProducer.DEFAULT_CONFIG
) | dict.fromkeys(tokens.SETTINGS)
log = logging.getLogger(__name__)


class ClientSettings:
    """The user's `-X` settings, checked, over ours. No secret ever appears in a message."""

    def __init__(self, bootstrap: str, overrides: Mapping[str, object]) -> None:
        if "@" in bootstrap or "=" in bootstrap:
            raise SettingsError("bootstrap takes HOST:PORT; give credentials as client settings")
        self.bootstrap = bootstrap
        chosen = dict(_checked(key, value) for key, value in overrides.items())
        for name in () if "security_protocol" in chosen else chosen:
            if name.startswith(("ssl_", "sasl_")):  # The library would ignore it, and use no TLS.
                raise SettingsError(f"{name} needs security_protocol, such as SSL or SASL_SSL")
        if str(chosen.get("sasl_mechanism")).startswith(("PLAIN", "SCRAM")):
            for name in sorted({"sasl_plain_username", "sasl_plain_password"} - chosen.keys()):
                raise SettingsError(f"sasl_mechanism {chosen['sasl_mechanism']} needs {name}")
        self._tokens: tokens.ClientCredentials | None = None
        if chosen.get("sasl_mechanism") == "AWS_MSK_IAM":
            chosen |= {"sasl_mechanism": "OAUTHBEARER", _PROVIDER: tokens.SignedTokens(chosen)}
        elif chosen.get("sasl_mechanism") == "OAUTHBEARER" and _PROVIDER not in chosen:
            own = {name: str(chosen[name]) for name in tokens.SETTINGS if name in chosen}
            self._tokens = chosen[_PROVIDER] = tokens.ClientCredentials(own)
        self._chosen = chosen | _FIXED | {"bootstrap_servers": bootstrap.split(",")}
        is_event_hubs = chosen.get("sasl_plain_username") == "$ConnectionString"
        is_event_hubs |= ".servicebus." in bootstrap.lower()
        self._all = _DEFAULTS | (_EVENT_HUBS if is_event_hubs else {}) | self._chosen
        self.patience = cast(int, self._all["request_timeout_ms"]) / 1000  # For any one answer.
        self.request_size = cast(int, self._all["max_request_size"])

    def open_patiently(self, client: Any, seconds: float) -> Any:
        """`open`, trying for this long while no broker is there, unless the user has set a time."""
        deadline = time.monotonic() + seconds * ("bootstrap_timeout_ms" not in self._chosen)
        while True:
            try:
                return self.open(client)
            except Unavailable as error:
                if time.monotonic() >= deadline or not _ABSENT.search(str(error)):
                    raise
                log.warning("%s; trying again", error)
                time.sleep(1)

    def open(self, client: Any, usual: dict[str, int] | None = None, **extra: object) -> Any:
        """A connected client of the given class. The user may override `usual`, but not `extra`."""
        merged = self._all | (usual or {}) | self._chosen
        config = {key: value for key, value in merged.items() if key in client.DEFAULT_CONFIG}
        failures: deque[Exception] = deque(maxlen=100)
        config["kafka_client"] = partial(kafka_internals.network_client, failures.append)
        with translated():
            if self._tokens is not None:
                self._tokens.token()  # Within a connection, a refusal would be retried in silence.
            try:
                return client(**(config | extra))
            except errors.KafkaTimeoutError:
                cause = _cause(failures.copy())
                protocol = config.get("security_protocol", "PLAINTEXT")
                raise Unavailable(
                    f"cannot connect to {self.bootstrap} with security_protocol={protocol}: {cause}"
                ) from None
            except (errors.KafkaConfigurationError, ValueError, AssertionError) as error:
                raise SettingsError(f"Kafka client settings: {error}") from None


def _checked(key: str, value: object) -> tuple[str, object]:
    name = key.replace(".", "_")
    if name in _RESERVED:
        raise SettingsError(f"Kafka client setting {key!r} is set by streamnb and cannot change")
    if name not in _KNOWN:
        close = difflib.get_close_matches(name, _KNOWN, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        shown = re.sub(r"(?s)[^\w.-].*", "...", key)  # What follows a wrong separator is a value.
        raise SettingsError(f"kafka-python has no setting {shown!r}{hint}")
    if name.endswith("_password") and isinstance(value, str | int):
        return name, _Secret(value)
    if name in _CHOICES and (name, value) != ("sasl_mechanism", None):
        # The library takes any other protocol for PLAINTEXT.
        if (value := str(value).strip().upper()) not in (choices := _CHOICES[name]):
            raise SettingsError(f"Kafka client setting {key!r} must be one of {', '.join(choices)}")
        return name, value
    if not isinstance(value, str):
        return name, value
    if name in _FILES:
        if "-----BEGIN" in value:
            raise SettingsError(f"Kafka client setting {key!r} takes a file's path, not its text")
        Path(value).open("rb").close()  # The library would not say which file it cannot read.
    if isinstance(_KNOWN[name], bool):
        if value.lower() not in ("true", "false"):
            raise SettingsError(f"Kafka client setting {key!r} must be true or false")
        return name, value.lower() == "true"
    if isinstance(_KNOWN[name], int | float) or name.endswith("_bytes"):
        if not value.isdecimal():
            raise SettingsError(f"Kafka client setting {key!r} must be a whole number")
        return name, int(value)
    return name, None if (name, value) == ("compression_type", "none") else value


@contextmanager
def translated(subject: str = "") -> Iterator[None]:
    """Sort the library's errors into those to wait out, to retry, and to stop for."""
    try:
        yield
    except (errors.KafkaError, Corrupt) as error:
        # By its text, since the library wraps this one when it asks for a producer's id.
        if "ClusterAuthorizationFailed" in str(error):
            right = "IdempotentWrite, which MSK calls WriteDataIdempotently"
            raise ServiceError(f"Kafka denied access to the cluster; grant {right}") from None
        if isinstance(error, errors.AuthorizationError | errors.SaslAuthenticationFailedError):
            raise ServiceError(f"Kafka denied access{subject}: {error}") from None
        if isinstance(error, errors.UnsupportedVersionError):
            raise ServiceError(f"{TOO_OLD} ({error})") from None
        is_passing = isinstance(error, errors.RetriableError | errors.CommitFailedError)
        raise (Unavailable if is_passing else Interrupted)(str(error)) from error


class _Secret(str):
    """At level DEBUG, which a program that imports streamnb may set, the library logs settings."""

    def __repr__(self) -> str:
        return "'...'"


def _cause(failures: Iterable[Exception]) -> str:
    """Some attempts are cut short, by the deadline or by the broker, before they hear why."""
    causes = [str(error) for error in failures if not isinstance(error, _TIMEOUTS)]
    causes = [it for it in causes if not it.endswith("Error: Connection timed out")]
    stated = [it.replace("PEM lib", _BAD_KEY) for it in causes if "socket disconnected" not in it]
    return stated[-1] if stated else _HUNG_UP if causes else "no answer"

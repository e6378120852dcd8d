"""Schemas by id, from a registry with Confluent's REST API.

A refusal cannot be taken back, so only the registry's own word that it has no such schema refuses
an event. A bare 404 may come from a proxy with nothing behind it, and is waited out like any other
outage. What waiting cannot cure, such as a wrong password, ends the process.
"""

import base64
import re
import ssl
import time
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import quote, unquote

import msgspec
import urllib3
from msgspec import Struct, field

from streamnb.errors import Refused, ServiceError, SettingsError
from streamnb.events.framed import FramedParser, Schema, parse_without_registry
from streamnb.events.mapping import Mapper
from streamnb.service.input.reading import EventReader
from streamnb.settings import Registry, Settings
from streamnb.transport.ports import Unavailable

_MOST_ANSWER_BYTES = 16 * 1024 * 1024
_NO_SUCH = (40401, 40402, 40403)  # Subject, version, schema.
_DENIED_BY_ROLE = 40301  # Confluent's code for a missing permission.
_NOT_UNDERSTOOD = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
# Long enough to spare the registry a request per record, and no longer: the id may be the next one.
_UNKNOWN_SECONDS = 1.0
_CONTEXT = re.compile(r":\.[^:]+:")  # How a subject outside the default context starts.
_LASTING_TLS_FAILURE = re.compile("CERTIFICATE|UNKNOWN_CA|HANDSHAKE_FAILURE|WRONG_VERSION")


def event_reader(settings: Settings) -> EventReader:
    mapper = Mapper(settings.mapping)
    if settings.registry == Registry():
        return EventReader(mapper, parse_without_registry)
    registry, topics = SchemaRegistry(settings.registry), settings.topics

    def reader_of(topic: str) -> EventReader:
        parser = FramedParser(lambda schema_id: registry.find(schema_id, topic))
        return EventReader(mapper, parser.parse, parser.as_json)

    reader = reader_of(topics.events)
    reader.others = {topic: reader_of(topic) for topic in (topics.labelled, topics.labels)}
    return reader


class _Forbidden(ServiceError):
    """The registry itself, and no proxy, says that this user lacks a permission."""


class _Reference(Struct, frozen=True):
    subject: str
    version: int
    name: str = ""


class _Stored(Struct):
    schema: str
    subject: str | None = None
    format: str | None = field(default=None, name="schemaType")
    references: list[_Reference] | None = None


class SchemaRegistry:
    """Messages name the host and port alone, since the rest of the settings may hold secrets."""

    def __init__(self, settings: Registry, patience: float = 5.0) -> None:
        """`patience` is the seconds to wait for an answer: less than a transaction may last."""
        url = _checked_url(settings.url or "")
        self._name = f"the schema registry at {url.netloc}"
        self._prefix = (url.path or "").rstrip("/")
        self._headers = {"Accept": "application/vnd.schemaregistry.v1+json, application/json"}
        username, _, password = map(unquote, (url.auth or "").partition(":"))
        username, password = settings.username or username, settings.password or password
        if password and not username:
            raise SettingsError("registry: a password needs a username")
        if username:
            token = base64.b64encode(f"{username}:{password}".encode()).decode()
            self._headers["Authorization"] = f"Basic {token}"
        if url.scheme == "http" and (settings.cafile or settings.certfile or settings.keyfile):
            raise SettingsError("registry: cafile, certfile and keyfile need an https:// url")
        tls = {"ssl_context": _tls_context(settings)} if url.scheme == "https" else {}
        # Without retries it follows no redirect, which could take the password elsewhere.
        self._pool = urllib3.connection_from_url(url.url, timeout=patience, retries=False, **tls)
        self._has_read = False
        self._unknown: dict[object, tuple[float, str]] = {}  # Until when, and the refusal.

    def find(self, schema_id: int, topic: str | None = None) -> Schema:
        now = time.monotonic()
        self._unknown = unknown = {key: it for key, it in self._unknown.items() if it[0] > now}
        if (schema_id, topic) not in unknown:
            try:
                return self._search(schema_id, topic)
            except Refused as refusal:
                unknown[schema_id, topic] = time.monotonic() + _UNKNOWN_SECONDS, str(refusal)
        raise Refused("unknown_schema", unknown[schema_id, topic][1])

    def _search(self, schema_id: int, topic: str | None) -> Schema:
        """An id is unique only within a context, which the registry tells by a topic's subject."""
        path, what, stored = f"/schemas/ids/{schema_id}", f"schema with id {schema_id}", None
        for part in ("value", "key") if topic else ():
            # It may be under another subject. After any other failure, the bare id could be wrong.
            with suppress(Refused, _Forbidden):
                stored = stored or self._stored(f"{path}?subject={topic}-{part}", what)
        stored = stored or self._stored(path, what)
        # JSON is read without its schema.
        referred = [] if stored.format == "JSON" else self._referred(stored, set())
        texts = [*(text for _, text in referred), stored.schema]
        return Schema(stored.format or "AVRO", texts, [name for name, _ in referred])

    def _referred(self, stored: _Stored, seen: set[_Reference]) -> list[tuple[str, str]]:
        """Names and texts, each after those that it refers to."""
        referred = []
        for reference in stored.references or ():
            if reference not in seen:
                seen.add(reference)
                subject, version = reference.subject, reference.version
                if not subject.startswith(":.") and (own := _CONTEXT.match(stored.subject or "")):
                    subject = own[0] + subject
                # A version that was soft-deleted still serves the schemas that refer to it.
                path = f"/subjects/{quote(subject, safe='')}/versions/{version}?deleted=true"
                other = self._stored(path, f"version {version} of {subject!r}")
                referred += [*self._referred(other, seen), (reference.name, other.schema)]
        return referred

    def _stored(self, path: str, what: str) -> _Stored:
        status, body = self._get(path)
        if status == HTTPStatus.FORBIDDEN and self._may_hide_unknown_id(path, body):
            what += ", or does not let this user read it (HTTP 403)"
        elif stored := self._understood(status, body, what):
            self._has_read = True
            return stored
        raise Refused("unknown_schema", f"{self._name} has no {what}")

    def _may_hide_unknown_id(self, path: str, body: bytes) -> bool:
        """Redpanda's ACLs forbid an id that does not exist, even to a user who may read others."""
        if not path.startswith("/schemas/ids/") or _error_code(body) in (None, _DENIED_BY_ROLE):
            return False
        if not self._has_read:
            status, subjects = self._get("/subjects")
            self._has_read = status == HTTPStatus.OK and bool(re.match(rb'\s*\[\s*"', subjects))
        return self._has_read

    def _understood(self, status: int, body: bytes, what: str) -> _Stored | None:
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            advice = "check" if "Authorization" in self._headers else "set"
            is_own = status == HTTPStatus.FORBIDDEN and _error_code(body)
            raise (_Forbidden if is_own else ServiceError)(
                f"{self._name} denied access to the {what} (HTTP {status}); "
                f"{advice} username and password under [registry]"
            )
        if status == HTTPStatus.NOT_FOUND and _error_code(body) in _NO_SUCH:
            return None
        if status == HTTPStatus.OK:
            with suppress(*_NOT_UNDERSTOOD):
                return msgspec.json.decode(body, type=_Stored)
        is_busy = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == 429
        hint = "" if is_busy else "; if this lasts, check url under [registry]"
        raise Unavailable(f"{self._name} answered HTTP {status} without the {what}{hint}")

    def _get(self, path: str) -> tuple[int, bytes]:
        try:
            response = self._pool.request(
                "GET", self._prefix + path, headers=self._headers, preload_content=False
            )
            with response:
                return response.status, response.read(_MOST_ANSWER_BYTES)
        except urllib3.exceptions.HTTPError as error:
            cause = error.__cause__ or error.args[-1]
            if isinstance(cause, ssl.SSLError) and _LASTING_TLS_FAILURE.search(str(cause)):
                raise ServiceError(
                    f"TLS with {self._name} failed: {cause.strerror}; "
                    "check url, cafile, certfile and keyfile under [registry]"
                ) from None
            if not isinstance(cause, OSError):
                raise Unavailable(f"{self._name} did not answer in HTTP") from None
            raise Unavailable(f"cannot reach {self._name}: {cause.strerror or cause}") from None


def _error_code(body: bytes) -> object:
    with suppress(*_NOT_UNDERSTOOD):
        return msgspec.json.decode(body, type=dict[str, object]).get("error_code")
    return None


def _checked_url(text: str) -> urllib3.util.Url:
    with suppress(ValueError):
        url = urllib3.util.parse_url(text)
        # An @ after the host means that a password was cut short by an unescaped character.
        is_plain = not (url.query or url.fragment or re.search("[@,]", url.path or ""))
        is_host = re.fullmatch(r"[\w.:\[\]-]+", url.host or "")
        if url.scheme in ("http", "https") and is_host and url.port != 0 and is_plain:
            return url
    raise SettingsError("registry: url must be one address, such as https://registry:8081")


def _tls_context(settings: Registry) -> ssl.SSLContext:
    def refuse_passphrase() -> str:  # OpenSSL would wait for one at the terminal.
        raise SettingsError("registry: keyfile must not be encrypted")

    if settings.keyfile and not settings.certfile:
        raise SettingsError("registry: a keyfile needs a certfile")
    loading = "cafile"
    try:
        context = ssl.create_default_context(cafile=settings.cafile)
        if settings.certfile:
            loading = "certfile and keyfile"
            context.load_cert_chain(settings.certfile, settings.keyfile, refuse_passphrase)
    except OSError as error:
        raise SettingsError(f"registry: cannot load {loading} as PEM: {error.strerror}") from None
    return context

"""A real schema registry, a gateway to put before it, and Confluent's own serializer."""

import base64
import json
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.harness.processes import Process, eventually, free_address, http_get
from tests.harness.requirements import require

API = "/apis/ccompat/v6"  # Where Apicurio offers Confluent's API.


def record(name, /, **fields):
    fields = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": fields}


def mock_registry():
    return SchemaRegistryClient.new_client({"url": "mock://"})


def serializer(client, schema, topic="topic", references=()):
    """Registers `schema`, and returns the function from an event to its bytes."""
    serialize = AvroSerializer(client, Schema(json.dumps(schema), "AVRO", list(references)))
    return lambda event: serialize(event, SerializationContext(topic, MessageField.VALUE))


@contextmanager
def apicurio():
    """Yields HOST:PORT."""
    address = free_address()
    host, port = address.split(":")
    options = f"-Dquarkus.http.host={host}", f"-Dquarkus.http.port={port}"
    with Process(*options, program=[require("apicurio-registry")]) as process:
        process.wait_for("Listening on")
        eventually(lambda: http_get(address, f"{API}/subjects")[0] == 200, "the registry")
        yield address


class Gateway:
    """Adds passwords, TLS and outages to `answer`, a function from a path to a status and text.

    It listens inside each `with`, always at the same address.
    """

    def __init__(self, answer, *, credentials=None, tls=None):
        self.answer = answer
        self.requests = []
        self.address = free_address()
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.authorization = (
            credentials and f"Basic {base64.b64encode(credentials.encode()).decode()}"
        )
        self.tls = tls

    def __enter__(self):
        gateway = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                gateway.requests.append(self.path)
                is_allowed = self.headers["Authorization"] == gateway.authorization
                status, text = gateway.answer(self.path) if is_allowed else (401, "Unauthorized")
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        class TlsServer(ThreadingHTTPServer):
            def finish_request(self, request, client):
                try:
                    with gateway.tls.wrap_socket(request.dup(), server_side=True) as secured:
                        super().finish_request(secured, client)
                except ssl.SSLError:
                    with suppress(ConnectionError):
                        while request.recv(4096):  # Closing with bytes unread loses the alert.
                            pass

        host, port = self.address.split(":")
        self._server = (TlsServer if self.tls else ThreadingHTTPServer)((host, int(port)), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

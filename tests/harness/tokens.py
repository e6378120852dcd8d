"""An OAuth token server on loopback, whose unsigned tokens Kafka's own validator accepts."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote_plus


def _part(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


class TokenServer:
    """Set `outage` to a status that comes without a token. `forms` are the requests' bodies."""

    def __init__(self, client, secret, seconds):
        self.seconds, self.outage, self.issued, self.forms = seconds, None, [], []
        self._credentials = [client, secret]
        self.principals = None  # If set, each token takes the next as its subject.
        tokens = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                form = self.rfile.read(int(self.headers["Content-Length"])).decode()
                status, answer = tokens.answer(self.headers["Authorization"], form)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/token"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, authorization, form):
        self.forms.append(dict(parse_qsl(form)))
        given = base64.b64decode(authorization.removeprefix("Basic ")).decode().split(":")
        given = list(map(unquote_plus, given))
        if self.outage:
            return self.outage, {}
        if given != self._credentials:
            return 401, {"error": "invalid_client", "error_description": f"unknown: {given}"}
        subject = next(self.principals) if self.principals else given[0]
        claims = {"sub": subject, "exp": time.time() + self.seconds, "jti": len(self.issued)}
        self.issued.append(token := f"{_part({'alg': 'none'})}.{_part(claims)}.")
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": self.seconds}

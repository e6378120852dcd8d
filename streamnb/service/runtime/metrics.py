"""What the service tells Prometheus and its probes. docs/operations.md describes each metric."""

import logging
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Metric, ProcessCollector, exposition
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from streamnb.errors import ServiceError, SettingsError
from streamnb.jit import Floats
from streamnb.model.input.vocabulary import DROPPED
from streamnb.service.clock import Clock, Timer
from streamnb.service.runtime.counts import Counts

Gauges = Iterator[tuple[str, float, *tuple[str, ...]]]  # Each has a name, a value and its labels.
_STALLED_SECONDS = _QUIET_SECONDS = 60.0
_MOST_LABEL_VALUES = 200
_GAUGES = {
    "lag_records": ("Input offsets not yet read.", "role", "topic", "partition"),
    "active": ("1 with a task, 0 on a standby.", "role"),
    "tasks": ("The tasks of this process.", "role", "state"),
    "ready": ("1 once the role passes /readyz.", "role"),
    "step_age_seconds": ("Time since a loop finished a step.", "role"),
    "model_version": ("The version published or served.", "role"),
    "model_age_seconds": ("Time since that version was made.", "role"),
    "model_bytes": ("The size of the last snapshot.", "role"),
    "learning_paused": ("1 while learning is paused.", "role"),
    "excess_log_loss": ("Recent nats behind the prior.", "role"),
    "labels_stopped": ("1 while only defaults come.", "role"),
    "missing_features": ("Features that events have lost.",),
    "join_pending": ("What waits for its other half.", "kind"),
    "history_keys": ("Keys in the history.", "role"),
}
for _name in ("accuracy", "log_loss", "calibration_error", "average_precision", "roc_auc"):
    _GAUGES[_name] = f"Recent test-then-train {_name}.", "predictor"
for _name in ("threshold", "precision", "recall"):
    _GAUGES[_name] = f"The rare class's recent {_name} at an alert rate.", "budget"
log = logging.getLogger(__name__)


class Metrics(Collector):
    """A scrape adds up the gauges that `sources` give, so a series ends with what it describes.

    `progress` has the time of each loop's last step, and `ready` the roles that /readyz waits for.
    """

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock, self.registry = clock or Clock(), CollectorRegistry()
        self.sources: list[Callable[[], Gauges]] = [self._health]
        self.progress, self.ready = dict[str, float](), dict[str, bool]()
        counter = partial(Counter, namespace="streamnb", registry=self.registry)
        labels = ["role", "outcome", "reason"]
        self._records = counter("records", "Input records in committed work.", labels)
        self._predictions = counter("predictions", "Predictions.", ["class"])
        self._missing = counter("missing_values", "Scored events that lacked it.", ["feature"])
        self.interruptions = counter("interruptions", "Restarts from committed state.", ["role"])
        self.throttled = counter("throttled_commits", "Commits that a quota slowed.", ["role"])
        self.shortfalls = counter("shortfalls", "Tests with a rare class's labels missing.")
        self.worse_than_prior = counter("worse_than_prior", "Tests with the prior ahead.")
        self.surprises = counter("surprises", "Tests within a spell of confident misses.")
        self.dropped_keys = counter("history_dropped_keys", "Keys expired or evicted.", ["reason"])
        self._latency = _Histogram(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
        self._novelty = _Histogram(0.5, 0.9, 0.99, 0.999)
        self._named: dict[Counter, dict[str, Counter]] = defaultdict(dict)
        self._quiet = defaultdict[object, Timer](partial(Timer, self.clock, _QUIET_SECONDS))
        ProcessCollector(namespace="streamnb", registry=self.registry)
        self.registry.register(self)

    def committed(self, role: str, counts: Counts) -> None:
        for (outcome, reason), count in counts.outcomes.items():
            self._records.labels(role, outcome, reason).inc(count)
        self._add(self._predictions, counts.predictions)
        kept = {name: it for name, it in counts.missing.items() if not name.startswith(DROPPED)}
        self._add(self._missing, kept)
        if counts.timestamps:
            self._latency.observe(self.clock.now() - np.concatenate(counts.timestamps) / 1000)
        if counts.novelty:
            self._novelty.observe(np.concatenate(counts.novelty))
        for reason, example in counts.examples.items():
            if self._quiet[role, reason].fires():
                log.warning("%s: dead-lettering (%s), such as %s", role, reason, example)

    def collect(self) -> Iterator[Metric]:
        series = {name: defaultdict[tuple[str, ...], float](float) for name in _GAUGES}
        for name, value, *own in (each for source in self.sources.copy() for each in source()):
            series[name][*own] += value
        for name, (text, *labels) in _GAUGES.items():
            family = GaugeMetricFamily(f"streamnb_{name}", text, labels=labels)
            for pair in series[name].items():
                family.add_metric(*pair)
            yield family
        yield self._latency.family("latency_seconds", "From an event to its posterior's commit.")
        yield self._novelty.family("novelty", "The novelty of scored events.")

    def answer(self, path: str) -> tuple[int, str, bytes]:
        """The status, content type and body for a GET of /metrics, /healthz or /readyz."""
        if path == "/metrics":
            content_type = exposition.CONTENT_TYPE_PLAIN_0_0_4
            return 200, content_type, exposition.generate_latest(self.registry)
        since = self.clock.monotonic() - _STALLED_SECONDS
        stalled = ", ".join(loop for loop, last in self.progress.copy().items() if last < since)
        unready = ", ".join(role for role, is_ready in self.ready.copy().items() if not is_ready)
        status, text = 200, "ok"
        if path not in ("/healthz", "/readyz"):
            status, text = 404, "try /metrics, /healthz or /readyz"
        elif path == "/healthz" and stalled:
            status, text = 503, f"stalled: {stalled}"
        elif path == "/readyz" and (unready or not self.progress):
            status, text = 503, f"not ready: {unready if self.progress else 'the service'}"
        return status, "text/plain; charset=utf-8", f"{text}\n".encode()

    def _health(self) -> Gauges:
        for loop, last in self.progress.copy().items():
            yield "step_age_seconds", self.clock.monotonic() - last, loop
        yield from (("ready", is_ready, role) for role, is_ready in self.ready.copy().items())

    def _add(self, counter: Counter, counts: Mapping[str, int]) -> None:
        """Count by users' names. There may be any number of those, so late ones share a label."""
        named = self._named[counter]
        for name, count in counts.items():
            label = name if name in named or len(named) < _MOST_LABEL_VALUES else "(other)"
            named[label] = named.get(label) or counter.labels(label)
            if count:
                named[label].inc(count)


class _Histogram:
    """The library's histogram takes one observation per call, which costs more than scoring."""

    def __init__(self, *bounds: float) -> None:
        self._bounds, self._state = bounds, (np.zeros(len(bounds) + 1, np.int64), 0.0)

    def observe(self, values: Floats) -> None:
        (counts, total), values = self._state, values[~np.isnan(values)]
        counts = counts + np.bincount(np.searchsorted(self._bounds, values), minlength=len(counts))
        self._state = counts, total + float(np.maximum(values, 0).sum())

    def family(self, name: str, text: str) -> Metric:
        (counts, total), bounds = self._state, [*(str(float(it)) for it in self._bounds), "+Inf"]
        buckets = list(zip(bounds, np.cumsum(counts).tolist(), strict=True))
        return HistogramMetricFamily(f"streamnb_{name}", text, buckets, total)


@contextmanager
def serving(address: str, metrics: Metrics) -> Iterator[None]:
    """Serves `Metrics.answer` on threads of its own."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, content_type, body = metrics.answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            with suppress(ConnectionError):  # The scrape has timed out.
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes would fill the log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if address.count(":") > 1 else socket.AF_INET

    with binding(address) as host_and_port:
        server = Server(host_and_port, Handler)
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def binding(address: str) -> Iterator[tuple[str, int]]:
    """Gives the host and port to listen on, and words a failure to do so."""
    host, colon, port = address.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise SettingsError(f"http must be HOST:PORT, as in 127.0.0.1:9090, got {address!r}")
    try:
        yield host.strip("[]"), int(port)
    except OSError as error:
        raise ServiceError(f"cannot serve HTTP on {address}: {error.strerror}") from None

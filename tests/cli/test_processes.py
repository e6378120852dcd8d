"""The commands as whole processes: what they load, log, serve and leave behind."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.harness.commands import write_iris
from tests.harness.events import labelled_events
from tests.harness.manual import ROOT
from tests.harness.processes import Process, eventually, free_address, http_get, metric, streamnb


def assert_nothing_listens(said):
    port = int(re.search(r"127\.0\.0\.1:(\d+)", said)[1])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port), timeout=5)


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "streamnb", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"numba", "kafka", "duckdb"}


def test_only_a_first_run_says_that_it_is_compiling(tmp_path):
    line = "train", write_iris(tmp_path / "iris.csv"), "-o", tmp_path / "m.snb"
    line += "--density", "gaussian", "--no-calibrate"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    runs = [streamnb(*line, env=environment) for _ in range(2)]
    assert [(it.returncode, it.stderr.count("compiling")) for it in runs] == [(0, 1), (0, 0)]


@pytest.mark.usefixtures("java")
def test_the_demo_runs_through_kafka_and_leaves_nothing_behind(tmp_path):
    done = streamnb("demo", "--limit", 600, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert "Scored 568 events through Kafka" in done.stdout
    assert_nothing_listens(done.stderr)
    assert not list(tmp_path.iterdir())


def test_the_payments_demo_shows_what_history_is_worth():
    done = streamnb("demo", "--payments", "--no-broker", "--limit", 12_000)
    assert done.returncode == 0, done.stderr
    found = re.search(
        r"precision ([\d.]+) with each card's history, and ([\d.]+) without", done.stdout
    )
    assert float(found[1]) > float(found[2]) + 0.2, done.stdout
    assert "WARNING" not in done.stderr


def test_without_java_the_demo_says_so_and_runs_in_process(tmp_path):
    without_java = os.environ | {"PATH": str(tmp_path)}
    done = streamnb("demo", "--data", write_iris(tmp_path / "iris.csv"), env=without_java)
    assert "Scored 118 events in process" in done.stdout
    assert float(re.search(r"Accuracy ([\d.]+)%", done.stdout)[1]) > 85
    assert "a second" not in done.stderr  # So few events have no rate.
    assert "Running without Kafka: a local broker needs Java 17" in done.stderr

    refused = streamnb("broker", env=without_java)
    assert (refused.returncode, "apt install" in refused.stderr) == (1, True)


@pytest.mark.usefixtures("java")
def test_the_broker_says_when_it_is_ready_and_stops_on_a_signal():
    with Process("broker", "--port", 0) as broker:
        try:
            broker.wait_for("ready 127.0.0.1:")
            port = broker.log.rpartition(":")[2].strip()
            assert "cannot listen" in streamnb("broker", "--port", port).stderr
        finally:
            code = broker.stop()
        assert code == 0
        assert_nothing_listens(broker.log)


def test_probes_metrics_and_json_logs(kafka, name, launch):
    address, awkward = free_address(), 'say "hi"\n\\'
    service = launch("run", "--http", address, "--log-format", "json")
    service.wait_for("scorer: waiting for")
    assert http_get(address, "/healthz") == (200, "ok\n")
    eventually(lambda: http_get(address, "/readyz") == (503, "not ready: scorer\n"))
    assert http_get(address, "/other")[0] == 404
    with pytest.raises(HTTPError, match="501"):
        build_opener(ProxyHandler({})).open(f"http://{address}/metrics", data=b"", timeout=10)

    kafka.send(f"{name}.labelled", labelled_events(200, classes=("a", awkward)))
    kafka.send(f"{name}.events", [{"features": {"x0": 3, "x1": 3}}] * 7 + [b"[]", None])
    eventually(lambda: metric(address, "records_total", role="scorer") == 9)
    assert http_get(address, "/readyz")[0] == 200
    assert metric(address, "records_total", outcome="dead_lettered", reason="bad_shape") == 1
    assert metric(address, "records_total", outcome="skipped") == 1
    assert metric(address, "predictions_total", **{"class": awkward}) == 7
    assert metric(address, "missing_values_total", feature="x2") == 7
    assert metric(address, "latency_seconds_count") == 7
    assert metric(address, "model_version", role="scorer") >= 1

    assert service.stop() == 0
    lines = [json.loads(line) for line in service.log.splitlines()]
    assert any("bad_shape" in each["message"] for each in lines if each["level"] == "warning")


def test_kernels_run_where_no_folder_can_hold_their_cache(tmp_path):
    """Files stand where the folders would be, since root may write anywhere."""
    package = shutil.copytree(
        ROOT / "streamnb", tmp_path / "streamnb", ignore=lambda *_: ["__pycache__"]
    )
    for folder in [each.parent for each in package.rglob("__init__.py")]:
        (folder / "__pycache__").touch()
    code = (
        "import numpy, streamnb.service.assembly;"
        "from streamnb.service.runtime.counts import count_missing as kernel;"
        "print(kernel(numpy.full((2, 1), numpy.nan)), kernel.stats.cache_path)"
    )
    command, nowhere = [sys.executable, "-c", code], {"HOME": os.devnull}
    done = subprocess.run(command, cwd=tmp_path, env=nowhere, capture_output=True, text=True)
    assert done.stdout == "[2] None\n", done.stderr


def test_a_standby_compiles_all_that_learning_needs():
    code = """
from numba.core import event
from tests.harness.driver import Driver
from tests.harness.events import labelled_events

with Driver(role="learner") as leader, Driver(role="learner", cluster=leader.cluster) as driver:
    leader.step()
    driver.step()
with event.install_recorder("numba:compiler_lock") as compiled, driver:
    driver.send("labelled", [*labelled_events(3000), b"bad"])
    driver.settle(["learner"])
print(len(compiled.buffer))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "0\n", done.stderr


def test_sigterm_ends_an_evaluation_and_leaves_no_rows_behind(tmp_path):
    line = ["-m", "streamnb", "evaluate", "-", "--label-delay", "1h", "--predictions", "out.jsonl"]
    scratch = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, *line], stdin=subprocess.PIPE, cwd=tmp_path, env=scratch
    ) as waiting:
        # More than a pipe holds, so it is reading. Python can lose a signal within an import.
        waiting.stdin.write(b"x" * 200_000)
        assert list(tmp_path.glob(".streamnb-*.draft"))
        waiting.terminate()
        assert waiting.wait(60) == 143
    assert not list(tmp_path.iterdir())

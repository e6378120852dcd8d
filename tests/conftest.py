import fcntl
import os
import uuid
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher

from streamnb.cli.main import streamnb
from streamnb.cli.process import tune_memory
from streamnb.local.jars import NoBroker, java_command
from streamnb.service.learner.role import Learner
from streamnb.service.runtime.task import made_up
from tests.harness.brokers import LIGHT_JAVA, any_broker
from tests.harness.processes import Process
from tests.harness.requirements import cannot_run
from tests.harness.threads import Running
from tests.harness.witness import Witness

# Seeded and quick. There is no deadline because the first example pays for compiling kernels.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# The developer's own settings must not reach the commands under test.
for variable in [name for name in os.environ if name.startswith("STREAMNB_")]:
    if not variable.startswith("STREAMNB_TEST_"):
        del os.environ[variable]

os.environ.setdefault("JDK_JAVA_OPTIONS", LIGHT_JAVA)

# By mark, parts of the ids of the tests that get it. Others carry the mark themselves.
MARKED = {it: (Path(__file__).parent / f"{it}.txt").read_text().split() for it in ("slow", "long")}


def pytest_configure(config):
    """Parallel workers share one broker. If there is none, each finds that out for itself."""
    is_parallel = config.getoption("numprocesses", None) and not hasattr(config, "workerinput")
    if is_parallel and "not broker" not in config.getoption("markexpr"):
        stack = ExitStack()
        config.add_cleanup(stack.close)
        with suppress(NoBroker):
            os.environ["STREAMNB_TEST_BOOTSTRAP"] = stack.enter_context(any_broker())


def pytest_itemcollected(item):
    if {"bootstrap", "java"} & set(getattr(item, "fixturenames", ())):
        item.add_marker("broker")
    for mark, parts in MARKED.items():
        if any(part in item.nodeid for part in parts):
            item.add_marker(mark)


def pytest_collection_finish():
    """The imports are done, so full collections need not walk Numba's objects again."""
    tune_memory()


@pytest.fixture(scope="session", autouse=True)
def _one_warm_up():
    """A warm-up only compiles, and would be much of a test that starts a role many times."""
    warm_up, all_made_up, seen = Learner.warm_up, cache(made_up), set()

    def once(role):
        settings = role.context.settings
        if (kind := repr((settings.options, settings.mapping))) not in seen:
            warm_up(role)
            seen.add(kind)

    def few(fields):
        records, is_new = all_made_up(tuple(fields)), tuple(fields) not in seen
        seen.add(tuple(fields))
        return records if is_new else records.only([1])

    with (
        patch.object(Learner, "warm_up", once),
        patch("streamnb.service.enrich.role.made_up", few),
        patch("streamnb.service.scorer.role.made_up", few),
    ):
        yield


@pytest.fixture(scope="session", autouse=True)
def _one_compilation(tmp_path_factory):
    """Parallel workers wait for the one that compiles a kernel, and then find it in the cache."""
    compile_, folder = Dispatcher.compile, tmp_path_factory.getbasetemp().parent

    def in_turn(kernel, signature):
        function = kernel.py_func
        if kernel.targetoptions.get("nogil") and "PYTEST_XDIST_WORKER" in os.environ:
            path = folder / f"{function.__module__}.{function.__qualname__}.lock"
            with global_compiler_lock, path.open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                return compile_(kernel, signature)
        return compile_(kernel, signature)

    with patch.object(Dispatcher, "compile", in_turn):
        yield


@pytest.fixture
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def bootstrap():
    """The address of a real broker."""
    with ExitStack() as stack:
        try:
            address = stack.enter_context(any_broker())
        except NoBroker as error:
            cannot_run(f"no broker: {error}")
        yield address


@pytest.fixture(scope="session")
def java():
    """For a test that starts a local broker of its own."""
    try:
        java_command()
    except NoBroker as error:
        cannot_run(str(error))


@pytest.fixture(scope="session")
def kafka(bootstrap):
    return Witness(bootstrap)


@pytest.fixture
def name(request):
    """A prefix of topics and groups for this test alone.

    On the session's broker its topics are then deleted, since even idle ones take processor time.
    """
    prefix, has_broker = f"test-{uuid.uuid4().hex[:8]}", "bootstrap" in request.fixturenames
    admin = request.getfixturevalue("kafka").admin if has_broker else None
    yield prefix
    if has_broker and (own := [it for it in admin.list_topics(timeout=30).topics if prefix in it]):
        wait(admin.delete_topics(own).values())


@pytest.fixture
def launch(bootstrap, name):
    """Starts `streamnb COMMAND...` in the background, on this test's broker and name."""
    with ExitStack() as stack:

        def start(*arguments, **options):
            process = Process(*arguments, "-b", bootstrap, "--name", name, **options)
            stack.enter_context(process)
            stack.callback(lambda: print(f"--- {arguments}\n{process.log}"))
            return process

        yield start


@pytest.fixture
def serve(bootstrap, name):
    """Starts `run` or `join` on threads of this process, which is quicker than `launch`."""
    with ExitStack() as stack:
        yield lambda command="run", **settings: stack.enter_context(
            Running(command, **{"bootstrap": bootstrap, "name": name} | settings)
        )


@pytest.fixture
def command(bootstrap, name):
    """Runs `streamnb COMMAND...` in this process, on this test's broker. Gives its stdout."""

    def invoke(*arguments):
        line = [*map(str, arguments), "-b", bootstrap, "--name", name]
        result = CliRunner().invoke(streamnb, line, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke

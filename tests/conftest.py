import os
import uuid
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from streamnb.local.jars import NoBroker
from tests.harness.brokers import any_broker
from tests.harness.processes import Process
from tests.harness.requirements import cannot_run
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
def kafka(bootstrap):
    return Witness(bootstrap)


@pytest.fixture
def name():
    """A prefix of topics and groups for this test alone."""
    return f"test-{uuid.uuid4().hex[:8]}"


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

"""What the process that `forks` are made from does once. It must leave no thread behind."""

import threading

from click.testing import CliRunner

import streamnb.transport.cluster  # noqa: F401
from streamnb.cli.main import streamnb as command

for _flags in (("--limit", "64"), ("--limit", "500", "--payments")):
    CliRunner().invoke(command, ["demo", "--no-broker", *_flags], catch_exceptions=False)
for _thread in {*threading.enumerate()} - {threading.current_thread()}:
    _thread.join(30)
    assert not _thread.is_alive(), _thread

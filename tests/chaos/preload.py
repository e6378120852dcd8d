"""What the process that `forks` are made from does once: it loads the package and its kernels."""

from click.testing import CliRunner

import streamnb.transport.cluster  # noqa: F401
from streamnb.cli.main import streamnb as command

for _flags in (("--limit", "64"), ("--limit", "500", "--payments")):
    CliRunner().invoke(command, ["demo", "--no-broker", *_flags], catch_exceptions=False)

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.harness.requirements import require


@pytest.fixture(scope="session")
def deploy():
    return Path(__file__).parents[2] / "deploy"


@pytest.fixture(scope="session")
def tool(deploy):
    """Runs a program in deploy/, and returns what it prints."""

    def run(program, *arguments):
        command = [require(program), *arguments]
        done = subprocess.run(command, cwd=deploy, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="session")
def compose(tool):
    return json.loads(tool("docker-compose", "--profile", "history", "config", "--format", "json"))


@pytest.fixture(scope="session")
def rules(deploy):
    groups = yaml.safe_load((deploy / "prometheus/alerts.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]

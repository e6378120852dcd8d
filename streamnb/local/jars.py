"""Java, and Apache Kafka's jars, which Maven resolves once into the user's cache folder."""

import hashlib
import logging
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from streamnb.errors import ServiceError

POM = Path(__file__).with_name("pom.xml")
_JAVA_VERSION = 17
log = logging.getLogger(__name__)


class NoBroker(ServiceError):
    """This machine cannot run a local broker."""


def java_command() -> list[str]:
    """The start of a command line that runs one of Kafka's classes."""
    return [_java(), "-cp", str(_jars() / "*")]


def _java() -> str:
    if java := shutil.which("java"):
        said = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
        if (version := re.search(r'version "(\d+)', said)) and int(version[1]) >= _JAVA_VERSION:
            return java
    raise NoBroker(
        f"a local broker needs Java {_JAVA_VERSION} or newer; install it, "
        "as with `apt install default-jre-headless` or `brew install openjdk`"
    )


def _jars() -> Path:
    digest = hashlib.sha256(POM.read_bytes()).hexdigest()
    folder = user_cache_path("streamnb") / f"kafka-{digest[:12]}"
    if folder.is_dir():
        return folder
    maven = shutil.which("mvn")
    if maven is None:
        raise NoBroker(
            "a local broker needs Maven to fetch Apache Kafka once; install it, "
            "as with `apt install maven` or `brew install maven`"
        )
    log.info("fetching Apache Kafka with Maven into %s; this happens once", folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder.parent)
    except OSError as error:
        raise NoBroker(f"a local broker needs a cache folder: {error}") from None
    with scratch:
        shutil.copy(POM, scratch.name)
        goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=jars"]
        line = [maven, "--batch-mode", "--quiet", *goal]
        done = subprocess.run(line, cwd=scratch.name, capture_output=True, text=True)
        if done.returncode:
            cause = re.findall(r"ERROR\S* (.+)", done.stdout + done.stderr) or ["no cause"]
            raise NoBroker(f"Maven could not fetch Apache Kafka: {cause[0]}")
        with suppress(OSError):  # Another process got there first.
            Path(scratch.name, "jars").rename(folder)
    return folder

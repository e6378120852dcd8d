"""A small service on payments and chargebacks, for tests of the commands that change it."""

import random
import time
from pathlib import Path

from streamnb.service.versions.model_topic import newest_manifest
from tests.harness.driver import Driver

START = int(1000 * time.time()) - 3_600_000
PLAIN = {"calibrate": False, "density": "gaussian"}
COUNT = {"statistic": "count", "by": "card"}


def service(**settings):
    usual = {"role": "all", "partitions": 1, "default_label": "fine", "model_options": PLAIN}
    return Driver(**usual | settings)


def challenger(live, **settings):
    usual = {"name": "new", "champion": "streamnb", "partitions": 1, "model_options": PLAIN}
    return Driver(cluster=live.cluster, **usual | settings)


def pay(driver, first, count):
    """Send payments, of which every tenth is fraud. Returns their chargebacks."""
    draw, numbers = random.Random(first), range(first, first + count)
    features = ({"x": draw.gauss(2 * (n % 10 == 0), 1), "card": f"c{n % 7}"} for n in numbers)
    events = [{"id": n, "features": it} for n, it in zip(numbers, features, strict=True)]
    driver.send("events", events, at=START + first)
    return [{"id": n, "label": "fraud"} for n in numbers if n % 10 == 0]


def teach(driver, first, count):
    """The chargebacks take no time, so later payments wait for nothing."""
    driver.send("labels", pay(driver, first, count), at=START + first)
    driver.settle()
    return manifest(driver).version


def manifest(driver):
    return newest_manifest(driver.cluster, driver.settings.topics.model)


def done(driver, *arguments):
    code, out, err = driver.command(*arguments)
    assert code == 0, err
    driver.settle()
    return out


def set_job(driver, text):
    Path("job.toml").write_text(text)
    return done(driver, "model", "set", "--job", "job.toml")

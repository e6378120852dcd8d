"""A model that `train` wrote with its keys' past, and a service that starts from it."""

from streamnb import History
from tests.harness import cards
from tests.harness.driver import Driver

EVENTS, LABELS = cards.payments(640)
MAPPING = '[mapping]\nid = "ref"\nfeatures = "."\n[history]\ntime = "time"\ndrop = ["card"]\n'
KEYS, GAP = 'keys = ["card"]\n', 'features.gap = { statistic = "since_last", by = "card" }\n'


def train(table, output="m.snb", *flags):
    cards.train(EVENTS[:600], LABELS[:600], output, MAPPING + table, ("--no-calibrate", *flags))
    return History.load(f"{output}h")


def service(**settings):
    return Driver(**{"model": "m.snb", "role": "all", "partitions": 1} | settings)


def enriched(driver, event):
    driver.settle()
    driver.send("events", [event])
    driver.settle()
    return driver.read_json("enriched")[-1]["features"]


def without_ids(count):
    """A past that cannot tell repeats, as when more events have come than it remembers."""
    events = [{name: it[name] for name in it if name != "ref"} for it in EVENTS[:count]]
    job = MAPPING + KEYS + 'rates_of = ["fraud"]\n'
    cards.train(events, LABELS[:count], "m.snb", job, ("--no-calibrate",))
    return History.load("m.snbh")

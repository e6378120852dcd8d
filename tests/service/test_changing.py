"""The manual's way from a review budget to a better model, on a real broker under traffic."""

import json
import re
import shlex
import time
from collections import Counter
from itertools import count

import numpy as np

from streamnb.model.engine import Engine
from tests.harness import manual
from tests.harness.commands import invoke, write_csv
from tests.harness.processes import Process, eventually
from tests.harness.threads import trained
from tests.harness.traffic import Traffic

LIVE = {"density": "gaussian", "calibrate": False}


def payments(number, size):
    """Simulated. One in fifty is a fraud, for a very small or a very large amount."""
    random = np.random.default_rng(number)
    is_fraud = random.random(size) < 0.02
    amounts = random.normal(np.where(is_fraud, random.choice([-2.5, 2.5], size), 0), 0.7)
    features = np.column_stack([amounts, amounts + random.normal(0, 0.1, size)]).round(4).tolist()
    return [
        {
            "id": f"{number}/{row}",
            "features": {"amount": amount, "total": total},
            "label": "fraud" if is_fraud[row] else "fine",
        }
        for row, (amount, total) in enumerate(features)
    ]


def test_choose_set_shadow_compare_promote_and_roll_back(
    kafka, bootstrap, name, serve, tmp_path, monkeypatch, request, record_property
):
    other, lines = f"{name}-new", "".join(manual.blocks("docs/changing.md", "sh")).splitlines()
    monkeypatch.setenv("STREAMNB_BOOTSTRAP", bootstrap)
    monkeypatch.chdir(tmp_path)
    past = payments(0, 5000)
    rows = ([*each["features"].values(), each["label"]] for each in past)
    write_csv(tmp_path / "payments.csv", [["amount", "total", "label"], *rows])

    def next_line(shown="", value=""):
        # The random name goes in last, since it may hold the text that is replaced.
        line = lines.pop(0).removesuffix("&").replace(shown, str(value))
        line = re.sub(r"(?<=--name )fraud|fraud(?=\.)", name, line)
        return shlex.split(line.replace("challenger", other))[1:]

    def run(*arguments):
        code, said, error = invoke(*arguments)
        assert code == 0, error
        return said

    def change(*arguments):
        """Returns the new version once every scorer has committed a posterior of it."""
        started = time.monotonic()
        run(*arguments)
        listed = json.loads(run("model", "list", "--json", "--name", name))
        version = max(each["version"] for each in listed if each["note"])
        for each in scorers:
            each.until(lambda it=each: it.metric("model_version") >= version, "the version")
        record_property(f"seconds to {arguments[1]}", round(time.monotonic() - started, 1))
        for each in scorers:
            each.until_counted(each.metric("records_total") + 300, outcome="scored")
        return version

    def batches():
        for number in count(1):
            batch = payments(number, 40)
            yield {f"{name}.events": batch, f"{name}.labelled": batch}

    learner = serve(role="learner", model_options=LIVE, publish_interval=0.5)
    scorers = [serve(role="scorer", model_options=LIVE) for _ in range(2)]
    kafka.send(f"{name}.labelled", past)
    with Traffic(kafka, batches()) as traffic:
        for each in scorers:
            each.until_counted(1, outcome="scored")
        assert "of events were alerts" in run(*next_line())
        when_set = change(*next_line())
        request.addfinalizer(Process(*next_line()).__exit__)
        kafka.read(f"{other}.posteriors", 2000)
        compare = next_line()
        eventually(lambda: f"{other} is better" in invoke(*compare).out, "enough labels")
        promoted = change(*next_line())
        rolled_back = change(*next_line("41", promoted - 1))
        assert not lines

    events, labelled = traffic.sent[f"{name}.events"], past + traffic.sent[f"{name}.labelled"]
    posteriors = kafka.read_json(f"{name}.posteriors", len(events))
    assert Counter(each["id"] for each in posteriors) == Counter(each["id"] for each in events)
    for start, end in ((when_set, promoted), (promoted, rolled_back)):
        assert sum(start <= each["model"] < end for each in posteriors) >= 300
    alerts = [each["prediction"] == "fraud" for each in posteriors if each["model"] >= when_set]
    assert 0.001 < np.mean(alerts) < 0.012

    expected, live = trained(labelled, **LIVE), learner.until_learned(len(labelled))
    engine = Engine.from_bytes(live.model)
    assert engine.options.budget == {"fraud": 0.005}
    engine.change(budget=None)
    assert engine.to_bytes() == expected.to_bytes()
    run("model", "export", "-o", "promoted.snb", "--version", promoted, "--name", name)
    challenger = Engine.load("promoted.snb")
    assert challenger.class_counts == Counter(it["label"] for it in labelled[: challenger.events])

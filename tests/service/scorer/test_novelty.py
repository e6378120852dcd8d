import json

import numpy as np
import pytest

from streamnb import LiveModel
from tests.harness.commands import invoke
from tests.harness.events import events, labelled_events
from tests.harness.threads import trained

ODD = {"id": "odd", "features": {"x0": 30, "x1": -30, "x2": 0}}


def test_posteriors_say_how_unusual_their_events_are(kafka, bootstrap, name, serve):
    service = serve(novelty=True)
    kafka.send(f"{name}.labelled", labelled_events(2000))
    service.until_served(2000)
    kafka.send(f"{name}.events", [*events(1000), ODD, {"features": {}}])
    novelty = {it["id"]: it["novelty"] for it in kafka.read_json(f"{name}.posteriors", 1001)}
    service.until_counted(1001, outcome="scored")
    sample = service.metrics.registry.get_sample_value
    assert sample("streamnb_novelty_count") == 1001
    assert sample("streamnb_novelty_bucket", {"le": "0.9"}) == sum(
        each <= 0.9 for each in novelty.values()
    )
    with LiveModel(bootstrap=bootstrap, name=name, novelty=True) as live:
        assert live.score(events(1000)[0])["novelty"] == novelty["e0"]
    assert novelty.pop("odd") == 1
    assert np.mean(np.array([*novelty.values()]) > 0.9) == pytest.approx(0.1, abs=0.05)


def test_a_files_posteriors_say_so_too(tmp_path):
    trained(labelled_events(500)).save(tmp_path / "model.snb")
    usual = {"features": {"x0": 2, "x1": 2, "x2": 2}}
    (tmp_path / "events.jsonl").write_text(f"{json.dumps(usual)}\n{json.dumps(ODD)}\n")
    _, out, _ = invoke(
        "score", tmp_path / "events.jsonl", "-m", tmp_path / "model.snb", "--novelty"
    )
    low, high = (json.loads(line)["novelty"] for line in out.splitlines())
    assert (low < 0.2, high) == (True, 1)

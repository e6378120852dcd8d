"""`LiveModel` and `streamnb serve` beside a real service."""

import json
import os

import pytest

from streamnb import LiveModel, NotReady, Refused, ServiceError, SettingsError
from streamnb.service.runtime.changelog import seal
from streamnb.service.versions.snapshots import CONTAINER
from tests.harness import manual
from tests.harness.events import events, labelled_events
from tests.harness.processes import eventually, free_address, http_get
from tests.harness.serving import post

(EVENT,) = events(1)
CONFIG = """
explain = 2
novelty = true
[mapping]
id = "meta.ref"
features = "payment"
passthrough = { shop = "meta.shop" }
"""


def shaped(event):
    meta = {"ref": event["id"], "shop": "Café"}
    return {"meta": meta, "payment": event["features"], "label": event.get("label")}


def nearly(value):
    """Kernels that one process compiled and another loaded may differ in the last bit."""
    if isinstance(value, dict):
        return {key: nearly(each) for key, each in value.items()}
    if isinstance(value, list):
        return [nearly(each) for each in value]
    return pytest.approx(value, rel=1e-10) if isinstance(value, float) else value


def test_the_library_the_server_and_the_topic_give_the_same_posteriors(
    kafka, bootstrap, name, serve, launch, tmp_path
):
    config, http = tmp_path / "streamnb.toml", free_address()
    config.write_text(CONFIG)
    secret = os.environ | {"STREAMNB_HTTP_TOKEN": "s3cret"}
    server = launch("serve", "-c", config, "--http", http, env=secret)
    mapping = {"id": "meta.ref", "features": "payment", "passthrough": {"shop": "meta.shop"}}
    service = serve(explain=2, novelty=True, mapping=mapping, partitions=1)
    kafka.send(f"{name}.labelled", map(shaped, labelled_events(500)))
    version = service.until_served(500).manifest.version
    batch = [*map(shaped, events(100)), shaped({"id": 7, "features": {"x0": "1.5", "x1": None}})]
    kafka.send(f"{name}.events", batch)
    expected = kafka.read_json(f"{name}.posteriors", len(batch))

    with LiveModel(bootstrap, name, config) as live:
        assert live.version == version == expected[0]["model"]
        assert [live.score(event) for event in batch] == nearly(expected)
        assert [live.score(json.dumps(event).encode()) for event in batch] == nearly(expected)

    def ask(body):
        return post(http, body, Authorization="Bearer s3cret").body

    eventually(lambda: http_get(http, "/readyz")[0] == 200 and ask(batch[0])["model"] == version)
    assert ask(batch) == nearly(expected)
    assert [ask(event) for event in batch] == nearly(expected)
    assert post(http, batch[0]).status == 401
    assert (server.stop(), "s3cret" in server.log) == (0, False)


def test_it_makes_nothing_waits_for_a_model_and_follows_a_rollback(
    kafka, bootstrap, name, serve, command
):
    with LiveModel(bootstrap=bootstrap, name=name) as live:
        with pytest.raises(NotReady, match=f"{name}.model"):
            live.score(EVENT)
        assert (live.version, live.age, kafka.partitions(f"{name}.model")) == (None, None, 0)
        learner = serve(role="learner")
        kafka.send(f"{name}.labelled", labelled_events(200))
        good = learner.until_learned(200).manifest.version
        eventually(lambda: live.version == good)
        before = live.score(EVENT)["posteriors"]
        with pytest.raises(Refused, match="must be a number"):
            live.score({"features": {"x0": "twelve"}})

        kafka.send(f"{name}.labelled", labelled_events(50, classes=["stray"]))
        bad = learner.until_learned(250).manifest.version
        eventually(lambda: live.version == bad)
        assert "stray" in live.score(EVENT)["posteriors"]
        command("model", "rollback", good)
        eventually(lambda: live.version > bad)
        assert live.score(EVENT)["posteriors"] == before
    with pytest.raises(ServiceError, match="closed"):
        live.score(EVENT)


def test_one_that_no_longer_follows_the_topic_does_not_score(
    kafka, bootstrap, name, serve, monkeypatch
):
    with serve(role="learner") as learner:
        kafka.send(f"{name}.labelled", labelled_events(200))
        learner.until_learned(200)
    live = LiveModel(bootstrap, name)
    with monkeypatch.context() as forked:
        forked.setattr(os, "getpid", lambda: 1)
        with pytest.raises(ServiceError, match="each worker"):
            live.score(EVENT)

    def score_for_a_while():
        eventually(lambda: not live.score(EVENT))

    kafka.send(f"{name}.model", [seal(CONTAINER._replace(version=99), {})], key=b"9/manifest")
    for _ in range(2):
        with pytest.raises(ServiceError, match=r"has stopped: this snapshot .* upgrade streamnb"):
            score_for_a_while()


def test_the_manuals_example(kafka, bootstrap, name, serve):
    learner = serve(role="learner")
    past = [{"features": {"amount": 10 + 8 * n}, "label": n > 50} for n in range(100)]
    kafka.send(f"{name}.labelled", past)
    learner.until_learned(100)
    (example,) = manual.blocks("docs/serving.md", "python")
    names = {}
    exec(example.replace("127.0.0.1:9092", bootstrap).replace('"fraud")', f'"{name}")'), names)
    assert (names["posterior"]["id"], names["posterior"]["prediction"]) == ("p1", "true")


def test_settings_are_checked():
    with pytest.raises(SettingsError, match="did you mean 'explain'"):
        LiveModel(explian=2)
    with pytest.raises(SettingsError, match="no broker is set"):
        LiveModel(kafka={"linger_ms": 5})

"""`dead list` and `dead replay`, through the real commands and loops."""

import json
from contextlib import ExitStack
from itertools import count

import pytest
from msgspec.structs import replace

from streamnb.events.mapping import FieldMap
from streamnb.service.admin.replay import Replay
from streamnb.service.runtime.context import Context
from streamnb.transport.ports import Interrupted
from tests.harness.driver import FAULTS, Crash, Driver, Tapped
from tests.harness.events import events, labelled_events
from tests.harness.witness import headers

PLAIN = {"density": "gaussian", "calibrate": False}
LABELLED = labelled_events(60)
WORD = {"id": "word", "features": {"x0": "twelve"}}


@pytest.fixture
def service():
    with Driver(min_labels=10, model_options=PLAIN) as driver:
        driver.send("labelled", LABELLED)
        driver.settle()
        yield driver


def listed(driver, *flags):
    return json.loads(driver.command("dead", "list", "--json", *flags).out)


def replay(driver, *flags):
    code, said, error = driver.command("dead", "replay", *flags)
    assert code == 0, error
    return said


def mend(driver, folder):
    letters = listed(driver)
    for letter in letters:
        letter["value"] = letter["value"].replace('"twelve"', "12")
    (folder / "mended.json").write_text(json.dumps(letters))
    return "--mended", folder / "mended.json"


def remap(driver, **mapping):
    driver.crash()
    driver.settings = replace(driver.settings, mapping=FieldMap(**mapping))


def test_letters_are_listed_and_each_goes_back_once_to_its_topic_and_partition(service):
    assert (listed(service), replay(service)) == ([], "sent nothing; 0 left\n")
    service.send("events", [{"id": "e", "f": {"x0": 1}}], 1, keys=[b"key"])
    service.send("events", [b"\xff"])
    service.send("labelled", [{"f": {"x0": 1}, "label": "low"}])
    service.settle()
    assert sorted((each["reason"], each["topic"]) for each in listed(service)) == [
        ("bad_json", "streamnb.events"),
        ("bad_shape", "streamnb.events"),
        ("bad_shape", "streamnb.labelled"),
    ]
    assert listed(service, "--reason", "bad_json")[0]["value_base64"] == "/w=="
    assert service.command("dead", "list").out.count("bad_shape") == 2

    remap(service, features="f")
    sent = "1 to streamnb.events, 1 to streamnb.labelled; 1 left\n"
    assert replay(service, "--reason", "bad_shape", "--dry-run") == f"would send {sent}"
    assert replay(service, "--reason", "bad_shape") == f"sent {sent}"
    assert replay(service, "--reason", "bad_shape") == "sent nothing; 1 left\n"
    service.settle()
    assert [each["id"] for each in service.read_json("posteriors")] == ["e"]
    assert service.read("events")[-1] == (b'{"id": "e", "f": {"x0": 1}}', {})
    assert (service.status().model.events, service.status().dead_letters) == (61, 1)
    assert [each["reason"] for each in listed(service)] == ["bad_json"]


def test_a_record_that_was_refused_twice_is_sent_once(service, tmp_path):
    version = service.status().model.version
    service.send("labelled", [WORD | {"label": "low"}])
    service.settle()
    service.command("model", "rollback", version, "--resume-from", "version")
    service.settle()
    assert len(service.read("dead")) == 2
    assert replay(service, *mend(service, tmp_path)) == "sent 1 to streamnb.labelled; 0 left\n"
    service.settle()
    assert (service.status().model.events, service.status().dead_letters) == (61, 0)


def test_a_letter_that_was_cut_is_not_sent(service):
    service.send("events", [b" " * 999_900 + b"1"])
    service.settle()
    assert replay(service).splitlines() == [
        "sent nothing; 1 left",
        "1 are not whole, and can only be sent with --mended",
    ]


@pytest.mark.parametrize("content", ["{", '[{"id": "a"}]', '[{"id": "a", "value_base64": "?"}]'])
def test_a_bad_file_of_mended_letters_is_refused(service, tmp_path, content):
    (tmp_path / "bad.json").write_text(content)
    code, _, said = service.command("dead", "replay", "--mended", tmp_path / "bad.json")
    assert (code, "bad.json must be" in said) == (2, True)


def test_a_replay_that_fails_at_any_step_can_be_run_again(service, monkeypatch):
    monkeypatch.setattr("streamnb.service.admin.replay.BYTES_AT_ONCE", 300)
    for call in count(1):
        bad = [b"bad %d %d" % (call, n) for n in range(5)]
        service.send("labelled", bad)
        service.settle()
        service.crash()
        faulty = Driver({call: FAULTS[1::2][call % 2]})
        try:
            Replay(Context(Tapped(service.cluster, faulty), service.settings)).run(is_dry=False)
        except (Crash, Interrupted):
            replay(service)
        assert [value for value, _ in service.read("labelled")[-10:]] == bad * 2
        assert service.status().dead_letters == 0
        if faulty.calls < call:
            break
        service = Driver(min_labels=10, model_options=PLAIN)


@pytest.fixture
def pipeline(service, request):
    """The service and a joiner. Calling it sends records at a time, and lets all settle."""
    with ExitStack() as stack:
        rules = {"default_label": "low", "label_order": getattr(request, "param", "arrival")}
        joiner = Driver(joins=True, cluster=service.cluster, window="10s", **rules)
        stack.enter_context(joiner)

        def at(seconds, purpose=None, *values):
            service.cluster.now = lambda: seconds * 1000
            if values:
                service.send(purpose, values)
            joiner.settle()
            service.settle()

        at.joiner = joiner
        yield at


def learned_of(service, id_, at):
    """The labels with which the event was learned, once every window has closed."""
    before = len(LABELLED)
    at(10_000, "events", events(1)[0])
    refused = {int(h["streamnb.offset"]) for _, h in service.read("dead") if "streamnb.label" in h}
    log = service.cluster.logs[
        service.cluster.topics("streamnb.labelled")["streamnb.labelled"][1][0]
    ]
    offsets = [e.base_offset + n for e, _ in log.batches for n in range(e.records)]
    accepted = [
        each
        for offset, each in zip(offsets, service.read_json("labelled"), strict=True)
        if offset not in refused
    ]
    assert service.status().model.events == len(accepted)
    return [each["label"] for each in accepted[before:] if each["id"] == id_]


@pytest.mark.parametrize("label_comes", ["in time", "too late", "after the replay", "never"])
def test_an_event_with_two_letters_is_learned_once_with_its_real_label(
    service, pipeline, tmp_path, label_comes
):
    label = {"id": "word", "label": "high"}
    pipeline(0, "events", WORD)
    pipeline(1, "labels", *[label] * (label_comes == "in time"))
    pipeline(100, "events", {"id": "clock", "features": {"x0": 0}})
    pipeline(101, "labels", *[label] * (label_comes == "too late"))
    pipeline(200, "events", {"id": "clock", "features": {"x0": 0}})
    assert len(listed(service)) == 2 + (label_comes == "too late")

    mended = mend(service, tmp_path)
    assert "; 0 left" in replay(service, *mended)
    assert replay(service, *mended).startswith("sent nothing")
    pipeline(201, "labels", *[label] * (label_comes == "after the replay"))
    assert learned_of(service, "word", pipeline) == ["low" if label_comes == "never" else "high"]
    assert [each["id"] for each in service.read_json("posteriors")].count("word") == 1
    assert listed(service) == []


@pytest.mark.parametrize("pipeline", ["provisional"], indirect=True)
@pytest.mark.parametrize("label_comes", ["in time", "after the replay", "never"])
def test_an_event_with_a_provisional_label_counts_once_when_it_is_mended(
    service, pipeline, tmp_path, label_comes
):
    label, before = {"id": "word", "label": "high"}, service.status().model.classes
    pipeline(0, "events", WORD)
    pipeline(1, "labels", *[label] * (label_comes == "in time"))
    replay(service, *mend(service, tmp_path))
    pipeline(2, "labels", *[label] * (label_comes == "after the replay"))
    if label_comes == "after the replay":  # The joiner still has the event as it came.
        replay(service, *mend(service, tmp_path))
        pipeline(3)
    gained = {name: count - before[name] for name, count in service.status().model.classes.items()}
    assert gained == {"low": 0, "mid": 0, "high": 0, "low" if label_comes == "never" else "high": 1}
    assert [each["id"] for each in service.read_json("posteriors")].count("word") == 1
    assert listed(service) == []


def test_an_event_that_only_the_scorer_refused_is_not_learned_again(service, pipeline):
    pipeline(0, "events", {"id": "new", "features": {"unheard of": 1}})
    pipeline(1, "labels", {"id": "new", "label": "high"})
    pipeline(100, "events", {"id": "clock", "features": {"x0": 0}})
    assert replay(service) == "sent 1 to streamnb.events; 0 left\n"
    assert learned_of(service, "new", pipeline) == ["high"]
    assert "new" in [each["id"] for each in service.read_json("posteriors")]


@pytest.mark.parametrize("seconds", [2, 100])
def test_an_event_and_its_label_join_once_the_mapping_is_mended(service, pipeline, seconds):
    pipeline(0, "events", {"id": "moved", "f": {"x0": 1}})
    pipeline(1, "labels", {"id": "moved", "label": "high"})
    pipeline(seconds, "labels", None)
    for driver in (service, pipeline.joiner):
        remap(driver, features="f")
    assert replay(service) == "sent 1 to streamnb.events, 1 to streamnb.labels; 0 left\n"
    assert learned_of(service, "moved", pipeline) == ["high"]


def test_a_labelled_event_keeps_its_features_when_another_event_has_its_id(service, pipeline):
    for seconds in (0, 1):
        pipeline(seconds, "events", {"id": "twice", "features": {"x0": "word", "x1": seconds}})
    pipeline(2, "labels", {"id": "twice", "label": "high"})
    assert replay(service).startswith("sent 2 to streamnb.events, 1 to streamnb.labelled")
    first, again = service.read_json("labelled")[-2:]
    assert first == again


def test_an_event_that_was_too_large_to_join_is_joined_once_mended(service, pipeline, tmp_path):
    pipeline(0, "events", {"id": "big", "features": {"x0": 1}, "blob": "x" * 600_000})
    [letter] = listed(service)
    letter["value"] = json.dumps({"id": "big", "features": {"x0": 1}})
    (tmp_path / "mended.json").write_text(json.dumps([letter]))
    replay(service, "--mended", tmp_path / "mended.json")
    pipeline(1, "labels", {"id": "big", "label": "high"})
    assert learned_of(service, "big", pipeline) == ["high"]


def test_a_replay_on_a_real_broker(kafka, name, serve, command):
    running = serve(min_labels=10, model_options=PLAIN)
    kafka.send(f"{name}.labelled", LABELLED)
    moved = [{"id": n, "f": {"x0": n}} for n in range(5000)]
    kafka.send(f"{name}.events", moved, partition=2, key="k", headers={"traceparent": "t"})
    running.until_counted(5000, outcome="dead_lettered")
    running.stop()

    assert command("dead", "replay") == f"sent 5,000 to {name}.events; 0 left\n"
    assert command("dead", "replay") == "sent nothing; 0 left\n"
    assert json.loads(command("status", "--json"))["dead_letters"] == 0
    serve(role="scorer", min_labels=10, mapping={"features": "f"})
    posteriors = kafka.read(f"{name}.posteriors", 5000)
    assert [json.loads(each.value())["id"] for each in posteriors] == list(range(5000))
    last = posteriors[-1]
    assert (last.partition(), last.key(), headers(last)) == (2, b"k", {"traceparent": "t"})


@pytest.mark.parametrize("id_path", ["id", "ref"])
def test_with_a_history_each_event_is_counted_scored_and_learned_once(tmp_path, id_path):
    table = {"features": {"n": {"statistic": "count", "by": "card"}}, "drop": ["card"]}
    with ExitStack() as stack:
        shared = {"history": table, "default_label": "low", "mapping": {"id": id_path}}
        shared["label_order"] = "arrival"
        service = stack.enter_context(Driver(min_labels=10, model_options=PLAIN, **shared))
        shared["cluster"] = service.cluster
        joiner = stack.enter_context(Driver(joins=True, window="10s", **shared))

        def at(seconds, purpose, *values):
            service.cluster.now = lambda: seconds * 1000
            service.send(purpose, values)
            for driver in (service, joiner, service):
                driver.settle(None if driver is joiner else ["enricher", "learner", "scorer"])

        at(0, "labelled", *LABELLED)
        # The scorer and the learner refuse the first, and the enricher the second.
        at(0, "events", {id_path: "word", "features": {"x0": "twelve", "card": "a"}})
        at(0, "events", {id_path: "shape", "features": "twelve"})
        at(100, "events", {id_path: "clock", "features": {"x0": 0}})
        letters = listed(service)
        for each in letters:
            mended = '{"x0": 1, "card": "a"}' if each["reason"] == "bad_shape" else "12"
            each["value"] = each["value"].replace('"twelve"', mended)
        (tmp_path / "mended.json").write_text(json.dumps(letters))
        said = replay(service, "--mended", tmp_path / "mended.json")
        assert said.startswith("sent 2 to streamnb.events; 0 left")
        at(101, "labels", *({"id": id_, "label": "high"} for id_ in ("word", "shape")))
    learned = service.read_json("labelled")[-2:]
    assert [(it["id"], it["features"], it["label"]) for it in learned] == [
        ("word", {"n": 0, "x0": 12}, "high"),
        ("shape", {"n": 1, "x0": 1}, "high"),
    ]
    assert service.status().model.events == len(LABELLED) + 2
    assert [each["id"] for each in service.read_json("posteriors")] == ["clock", "word", "shape"]

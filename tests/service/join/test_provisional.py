"""Events that get the default label early, and the real labels that replace it."""

import json
import random
from collections import defaultdict
from pathlib import Path
from tempfile import mkdtemp

import pytest

from streamnb import NaiveBayes, SettingsError
from tests.harness.chargebacks import START, done, manifest, service, set_job, teach
from tests.harness.commands import invoke
from tests.harness.driver import FAULTS, Driver
from tests.service.join.test_rules import LONG_AFTER, event, label


def joiner(**settings):
    return Driver(joins=True, window="100ms", grace="20ms", **settings)


def send(driver, *records):
    for purpose, time, value, partition in records:
        driver.send(purpose, [value], partition, at=time)
    driver.settle()
    parts = "id", "label", "replaces", "weight", "replaces_weight"
    return [tuple(it[key] for key in parts if key in it) for it in driver.read_json("labelled")]


@pytest.mark.parametrize(
    ("records", "learned"),
    [
        ([event(0, "a")], [("a", "fine")]),
        ([event(0, "a"), event(1, "a")], [("a", "fine")]),
        ([event(0, "a"), label(5, "a"), label(6, "a")], [("a", "fine"), ("a", "fraud", "fine")]),
        ([event(0, "a"), label(5, "a", "fine")], [("a", "fine")]),
        ([label(0, "a"), event(5, "a")], [("a", "fraud")]),
        ([event(0, "a"), label(5, "a", weight=3)], [("a", "fine"), ("a", "fraud", "fine", 3, 1)]),
        ([event(0, "a"), label(500, "a")], [("a", "fine")]),
    ],
)
@pytest.mark.parametrize("restarts", [False, True])
def test_the_default_label_goes_at_once_until_a_delay_is_known(records, learned, restarts):
    with joiner(default_label="fine") as driver:
        for record in records:
            found = send(driver, record)
            if restarts:
                driver.crash()
        assert found == learned
        assert [it for it in send(driver, event(LONG_AFTER, "last")) if it[0] == "a"] == learned


@pytest.mark.parametrize("features", [{}, {"x": None}, None], ids=["empty", "nulls", "refused"])
@pytest.mark.parametrize("order", ["provisional", "event"])
@pytest.mark.parametrize("restarts", [False, True])
def test_the_deletion_of_a_row_spares_the_event_that_waits(features, order, restarts):
    with joiner(default_label="fine", label_order=order) as driver:
        send(driver, event(1, "a"), ("events", 2, {"id": "a", "features": features}, 0))
        if restarts:
            driver.crash()
        send(driver, label(3, "a"), event(LONG_AFTER, "last"))
        (real,) = (it for it in driver.read_json("labelled") if it["label"] == "fraud")
        assert (real["features"], driver.read("dead")) == ({"x": 1}, [])


@pytest.mark.parametrize("order", ["provisional", "event", "arrival"])
@pytest.mark.parametrize("later", [[label(50, "a")], [event(130, "b")], []])
def test_a_rebuild_passes_over_a_deletion_whatever_became_of_its_event(order, later):
    found = []
    for restarts in (False, True):
        with joiner(default_label="fine", label_order=order) as driver:
            send(driver, event(0, "a", 1), ("events", 80, {"id": "a", "features": {}}, 0))
            send(driver, *later)
            if restarts:
                driver.crash()
            send(driver, label(90, "a"), event(LONG_AFTER, "last"))
            found.append([it for it in driver.read_json("labelled") if it["id"] == "a"])
    assert found[0] == found[1]
    assert {it["features"]["x"] for it in found[0]} == {0}


@pytest.mark.parametrize(("order", "learned"), [("provisional", 1), ("event", 2)])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_row_that_is_deleted_and_inserted_at_once(order, learned, restarts):
    with joiner(default_label="fine", label_order=order) as driver:
        send(driver, event(1, "a"), ("events", 2, {"id": "a", "features": {}}, 0), event(2, "a"))
        if restarts:
            driver.crash()
        send(driver, label(3, "a"), event(LONG_AFTER, "last"))
        (real,) = (it for it in driver.read_json("labelled") if it["label"] == "fraud")
        assert real["features"] == {"x": learned}


def test_a_held_pair_outlasts_a_rebuild_that_reads_a_later_bad_copy_of_its_event():
    with joiner(label_order="event") as driver:
        send(driver, ("events", 40, {"id": "a", "features": None}, 0), label(41, "a"))
        send(driver, label(42, "a"))
        send(driver, event(30, "a"))
        driver.crash()
        assert send(driver, event(LONG_AFTER, "last")) == [("a", "fraud")]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_real_label_has_the_features_of_its_provisional_one(restarts):
    with joiner(default_label="fine") as driver:
        send(driver, event(1, "a"), event(2, "a"))
        if restarts:
            driver.crash()
        send(driver, label(3, "a"))
        first, second = (it["features"] for it in driver.read_json("labelled"))
    assert first == second


@pytest.mark.parametrize("ref", ["id", "other"], ids=["with its id", "without"])
def test_an_event_that_only_a_rebuild_can_read_had_no_provisional_label(ref):
    """One is then sent again, one gets its label first, and one waits until its window closes."""
    events = [("events", n, {"id": it, "row": {"x": n}}, 0) for n, it in enumerate("abc")]
    with joiner(default_label="fine", mapping={"id": ref}) as first:
        assert send(first, *events) == []
    with joiner(default_label="fine", mapping={"features": "row"}, cluster=first.cluster) as mended:
        again = [(purpose, 10, *rest) for purpose, _, *rest in events[:2]]
        found = send(mended, label(5, "b"), *again, label(20, "a"), event(LONG_AFTER, "last"))
    assert found == [("b", "fraud"), ("a", "fraud"), ("c", "fine")]


@pytest.mark.parametrize("label_time", [0, 50], ids=["label first", "event first"])
@pytest.mark.parametrize("order", ["provisional", "event", "arrival"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_label_that_waits_meets_its_event_once_the_id_is_mended(
    label_time, order, fault, tmp_path
):
    def learned(faults):
        rules = {"default_label": "fine", "label_order": order, "state_dir": mkdtemp(dir=tmp_path)}
        with joiner(**rules, mapping={"id": "other"}) as first:
            send(first, label(label_time, "a"), event(10, "a"), event(11, "b"))
        with joiner(**rules, faults=faults, cluster=first.cluster) as mended:
            mended.settle()
            calls, found = mended.calls, send(mended, event(LONG_AFTER, "last"))
        assert mended.read("dead") == []
        return calls, [it[1:] for it in found if it[0] != "last"]

    calls, found = learned({})
    provisional = [("fine",), ("fine",), ("fraud", "fine")]
    assert found == (provisional if order == "provisional" else [("fraud",), ("fine",)])
    for call in random.Random(f"{label_time} {order} {fault}").sample(range(1, calls), 6):
        assert learned({call: fault})[1] == found


@pytest.mark.parametrize(
    ("orders", "learned"),
    [
        (("arrival", "provisional"), [("a", "fraud"), ("c", "fraud")]),
        (("provisional", "arrival"), [("a", "fine"), ("a", "fraud", "fine"), ("c", "fraud")]),
    ],
)
def test_each_event_counts_once_when_the_order_changes_while_it_waits(orders, learned):
    with joiner(default_label="fine", label_order=orders[0]) as first:
        send(first, event(0, "a"), event(1, "b"))
    with joiner(default_label="fine", label_order=orders[1], cluster=first.cluster) as second:
        send(second, event(2, "c"), event(3, "d"))
        second.crash()
        found = send(second, label(4, "a"), label(5, "c"), event(LONG_AFTER, "last"))
    assert [each for each in found if each[0] in ("a", "c")] == learned
    assert sorted(each for each in found if each[0] in ("b", "d")) == [("b", "fine"), ("d", "fine")]


def test_a_sampled_default_is_taken_back_with_the_weight_that_it_had():
    with joiner(default_label="fine", default_sample=0.5) as driver:
        found = send(driver, *(event(0, n) for n in range(20)), *(label(1, n) for n in range(20)))
    sampled = {each[0] for each in found if each[1:] == ("fine", 2)}
    assert 0 < len(sampled) < 20
    assert found[len(sampled) :] == [
        (id_, "fraud", "fine", 2) if id_ in sampled else (id_, "fraud")
        for id_ in map(str, range(20))
    ]


def payments(driver, days, generator):
    """A twentieth are fraud, known within two days. From day 8 on, some are at a new merchant."""
    labels, quarter = defaultdict(list), 21_600_000
    for now in range(4 * days):
        events = []
        for number in range(100 * now, 100 * now + 100):
            is_fraud = generator.random() < 0.05
            merchant = "new" if number >= 3200 and number % 3 == 0 else f"old {number % 2}"
            features = {"x": round(generator.gauss(2.5 * is_fraud), 2), "merchant": merchant}
            events.append({"id": number, "features": features})
            if is_fraud:
                labels[now + generator.randrange(1, 9)].append({"id": number, "label": "fraud"})
        driver.send("events", events, at=10**12 + now * quarter)
        if labels[now]:
            driver.send("labels", labels[now], at=10**12 + now * quarter)
        driver.step()
    driver.settle()
    return sum(len(labels[now]) for now in range(4 * days))


@pytest.mark.slow
def test_the_model_counts_each_event_once_and_an_honest_new_merchant_is_no_suspect(tmp_path):
    with Driver(role="all", default_label="fine", window="6d") as driver:
        frauds = payments(driver, 13, random.Random(0))
        events = len({it["id"] for it in driver.read_json("labelled")})
        status = driver.status().model
        assert driver.command("model", "export", "-o", tmp_path / "m.snb").code == 0
    assert status.classes == {"fine": events - frauds, "fraud": frauds}
    assert events == pytest.approx(5200 - 450, abs=100)  # Less those of a mean delay.
    assert status.prior_quality["average_precision"] == pytest.approx(frauds / events, rel=0.15)
    assert status.quality["log_loss"] < status.prior_quality["log_loss"] / 1.5
    assert not status.fading
    model, generator = NaiveBayes.load(tmp_path / "m.snb"), random.Random(1)
    usual = [generator.gauss(0) for _ in range(500)]
    new, old = (
        model.predict_proba_many({"x": usual, "merchant": [name] * 500})[:, 1].mean()
        for name in ("new", "old 0")
    )
    assert new < 1.5 * old


@pytest.mark.parametrize("restarts", [False, True])
def test_a_bad_event_that_is_sent_again_mended_gets_the_default_label(restarts):
    with joiner(default_label="fine") as driver:
        assert send(driver, ("events", 0, {"id": "a", "features": 1}, 0)) == []
        if restarts:
            driver.crash()
        found = send(driver, event(1, "a"), label(2, "a"))
    assert found == [("a", "fine"), ("a", "fraud", "fine")]


def test_a_label_that_came_too_late_is_not_joined_by_a_rebuild_under_a_longer_window():
    rules = {"default_label": "fine", "label_order": "arrival"}
    with joiner(**rules) as first:
        assert send(first, event(1000, "a"), label(1110, "a")) == [("a", "fine")]
    with Driver(joins=True, window="200ms", cluster=first.cluster, **rules) as second:
        assert send(second, event(1120, "b")) == [("a", "fine")]


def test_a_rebuild_leaves_a_label_that_was_sent_again_to_wait_for_its_mended_event():
    bad = "events", 5, {"id": "a", "features": None}, 0
    with joiner() as driver:
        for record in bad, event(4, "a"), label(6, "a"), label(7, "a"), event(8, "a"):
            send(driver, record)
            driver.crash()
        assert [it["features"] for it in driver.read_json("labelled")] == [{"x": 8}]


def test_copies_of_an_event_are_learned_once_when_their_id_is_mended():
    rules = {"default_label": "fine", "label_order": "arrival"}
    with joiner(**rules, mapping={"id": "other"}) as first:
        send(first, label(0, "a"), event(10, "a"), event(15, "a"), event(12, "a"))
    with joiner(**rules, cluster=first.cluster, on_lost_offsets="skip") as mended:
        mended.settle()
        mended.crash()
        assert send(mended, event(LONG_AFTER, "last")) == [("a", "fraud")]


@pytest.mark.parametrize("sample", [1, 0.5])
def test_a_copy_of_the_labelled_topic_must_have_each_event_once(sample, in_folder):
    with service(default_sample=sample) as driver:
        teach(driver, 0, 200)
    Path("copy.jsonl").write_bytes(b"\n".join(value for value, _ in driver.read("labelled")))
    for command in ("train", "-o", "m.snb"), ("evaluate",):
        code, _, err = invoke(*command, "copy.jsonl")
        assert (code, "keep each id's last record" in err) == (2, True)
    last = {it["id"]: it | {"replaces": None} for it in driver.read_json("labelled")}
    Path("copy.jsonl").write_text("\n".join(map(json.dumps, last.values())))
    assert invoke("train", "copy.jsonl", "-o", "m.snb").code == 0
    assert NaiveBayes.load("m.snb").class_counts == manifest(driver).class_counts


@pytest.mark.slow
@pytest.mark.usefixtures("in_folder")
@pytest.mark.parametrize("before", ["arrival", "event"])
def test_posteriors_keep_their_level_when_labels_become_provisional(before):
    """The default labels of the events that waited all come within a short while."""
    draw = random.Random(0)
    with service(label_order=before, window="3s", grace="1ms", model_options={}) as driver:
        for first in range(0, 15_000, 25):  # Longer runs of one label would pass for bursts.
            if first == 12_000:
                set_job(driver, 'label_order = "provisional"')
            ids = range(first, first + 25)
            events = [{"id": n, "features": {"x": draw.gauss(n % 5 == 0, 2)}} for n in ids]
            driver.send("events", events, at=START + first)
            driver.send("labels", [{"id": n, "label": "a"} for n in ids[::5]], at=START + first + 1)
            if first % 500 == 475:
                driver.settle(["joiner", "learner"])
        assert sum(manifest(driver).class_counts.values()) == pytest.approx(15_000, abs=50)
        posteriors = [it["posteriors"].get("a", 0) for it in driver.read_json("posteriors")]
    levels = [sum(posteriors[at : at + 1000]) / 200 for at in range(11_000, 15_000, 1000)]
    assert 0.9 * min(levels[0], 1) < min(levels) <= max(levels) < 1.1 * max(levels[0], 1)


@pytest.mark.usefixtures("in_folder")
def test_a_default_label_that_is_no_class_of_the_model_is_refused():
    refusal = "default_label is 'ok', but the model's classes are"
    with service() as live:
        teach(live, 0, 200)
        Path("job.toml").write_text('default_label = "ok"')
        assert refusal in live.command("model", "set", "--job", "job.toml").err
        set_job(live, 'default_label = "ok"\nmapping.aliases = { ok = "fine" }')
        teach(live, 200, 100)
        assert manifest(live).class_counts == {"fine": 270, "fraud": 30}
    with service() as first:
        teach(first, 0, 200)
        done(first, "model", "export", "-o", "m.snb")
    for start in {"cluster": first.cluster}, {"model": "m.snb"}:
        with (
            pytest.raises(SettingsError, match=refusal),
            service(default_label="ok", **start) as new,
        ):
            new.settle()

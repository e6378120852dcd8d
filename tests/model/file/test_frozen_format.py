"""A file of each format, which every later streamnb must open. Never write one again.

That of format 1 is the default model after `mixed_events(300)`. That of format 2 has every joint
term, a time and an open block. Its class is a if x and y agree in sign, but not for red at night.
"""

import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from streamnb import ModelFileError, NaiveBayes, Refused
from streamnb.events.connect import converter
from streamnb.model.engine import Engine
from streamnb.model.file import storage
from tests.model.samples import accuracy, mixed_events

FIXTURE = Path(__file__).parents[2] / "fixtures" / "model-v1.snb"
RECORDED = [
    ({"x": 0.4, "n": 2, "colour": "green"}, [0.437237885, 0.562606794, 0.000155321]),
    ({"x": 1.7, "n": 4, "colour": "blue"}, [2.6824e-05, 0.357189573, 0.642783603]),
    ({"x": -1.25}, [0.86481757, 0.111633091, 0.023549339]),
    ({"n": 9, "colour": "unseen"}, [0.002615816, 0.010995069, 0.986389115]),
    ({"colour": "grey"}, [0.00164962, 0.001727571, 0.996622808]),
    ({"x": 1000000.0, "n": 0}, [0.119129368, 0.706274099, 0.174596533]),
]


@pytest.mark.parametrize(("event", "posteriors"), RECORDED)
def test_it_opens_with_the_recorded_posteriors(event, posteriors):
    model, expected = NaiveBayes.load(FIXTURE), dict(zip("abc", posteriors, strict=True))
    assert repr(model) == "NaiveBayes(interactions=False)"
    assert model.predict_proba_one(event) == pytest.approx(expected, abs=1e-8)
    assert model.compile().predict_proba_one(event) == pytest.approx(expected, abs=1e-3)


def test_it_goes_on_learning(tmp_path):
    model = NaiveBayes.load(FIXTURE)
    events, labels = mixed_events(900, seed=1)
    labels[::3], events[::3] = ["d"] * 300, [{"x": 9 + x} for x in np.linspace(-1, 1, 300)]
    model.learn_many(events, labels)
    model.save(tmp_path / "later.snb")
    model = NaiveBayes.load(tmp_path / "later.snb")
    assert sum(model.class_counts.values()) == 300 + 900
    assert model.predict_one({"x": 9}) == "d"
    assert accuracy(model, *mixed_events(1000, seed=2)) > 0.75


@pytest.mark.parametrize(
    ("event", "posterior", "novelty"),
    [
        ({"x": 0.8, "y": 1.1, "colour": "green", "at": "2026-04-01T15:00Z"}, 0.997634406, 0.328),
        ({"x": 0.8, "y": -1.1, "colour": "red", "at": "2026-04-01T02:00Z"}, 0.980552791, 0.767),
        ({"x": -0.3, "y": 0.5}, 0.216816934, 0.035),
        ({"x": 40.0, "colour": "unseen"}, 0.626420375, 1.0),
    ],
)
def test_format_2_opens_as_recorded_and_goes_on_learning(event, posterior, novelty):
    model = NaiveBayes.load(FIXTURE.with_name("model-v2.snb"))
    assert model.predict_proba_one(event)["a"] == pytest.approx(posterior, abs=1e-6)
    assert model.compile().predict_proba_one(event)["a"] == pytest.approx(posterior, abs=1e-3)
    # The release that recorded these left times out of the events that novelty compares with.
    assert model.novelty_one(event) == pytest.approx(novelty, abs=1e-2)
    model.learn_many([event] * 40, ["b"] * 40)
    assert sum(model.class_counts.values()) == 1510 + 40
    assert model.predict_proba_one(event)["a"] < posterior


def test_format_3_opens_as_recorded_and_goes_on_learning():
    """Never replace the fixtures once they are released. `REMAKE_FIXTURES=1` makes them."""
    path, record = FIXTURE.with_name("model-v3.snb"), FIXTURE.with_name("model-v3.json")
    queries = [event for event, _ in RECORDED]
    if os.environ.get("REMAKE_FIXTURES"):
        made = NaiveBayes(half_life=2000, budget={"a": 0.2})
        made.learn_many(*mixed_events(1210))
        made.save(path)
        record.write_text(json.dumps(made.predict_proba_many(queries).tolist()) + "\n")
    model = NaiveBayes.load(path)
    expected = json.loads(record.read_text())
    np.testing.assert_allclose(model.predict_proba_many(queries), expected, atol=1e-3)
    model.learn_many(*mixed_events(300, seed=1))
    assert sum(model.class_counts.values()) == 1210 + 300
    assert accuracy(model, *mixed_events(1000, seed=2)) > 0.75


def test_a_newer_format_is_refused_by_name(tmp_path):
    data, path, newer = FIXTURE.read_bytes(), tmp_path / "future.snb", storage.CONTAINER.version + 1
    assert data[:12] == b"STREAMNB" + struct.pack("<I", 1)
    path.write_bytes(data[:8] + struct.pack("<I", newer) + data[12:])
    with pytest.raises(ModelFileError, match=rf"future\.snb: .*version {newer}.*upgrade streamnb"):
        NaiveBayes.load(path)


@pytest.mark.parametrize(
    ("kind", "count"),
    [("Date", 2), ("Timestamp", -3), ("MicroTimestamp", 1), ("NanoTimestamp", 4)],
)
def test_it_goes_on_reading_connects_times_as_the_counts_that_it_learned(kind, count, tmp_path):
    text = converter({"type": "int64", "name": f"io.debezium.time.{kind}"})(count)
    NaiveBayes.load(FIXTURE).save(tmp_path / "later.snb")
    model = NaiveBayes.load(tmp_path / "later.snb")
    assert model.predict_proba_one({"x": text}) == model.predict_proba_one({"x": count})
    new = NaiveBayes()
    new.learn_many(*mixed_events(300))
    with pytest.raises(Refused, match="must be a number"):
        new.predict_one({"x": text})


@pytest.mark.parametrize("kind", ["m8[ns]", "M8[ns]"])
def test_it_goes_on_reading_numpys_times_as_the_nanoseconds_that_it_learned(kind):
    model, counts = NaiveBayes.load(FIXTURE), np.array([-1, 2])
    expected = model.predict_proba_many({"x": counts})
    np.testing.assert_allclose(model.predict_proba_many({"x": counts.astype(kind)}), expected)


def test_a_new_threshold_leaves_the_way_that_a_declared_feature_is_read():
    engine = Engine.load(FIXTURE)
    engine.change(features={"x": "gaussian"})
    vocabulary = engine.vocabulary
    vocabulary.put(vocabulary.features[vocabulary.numbers["x"]]._replace(counts_time=True))
    before = list(vocabulary.features)
    engine.change(threshold={engine.classes[0]: 0.1})
    assert vocabulary.features == before


def test_format_2_opens_with_a_longer_block_than_its_stream_would_now_get(tmp_path):
    """It had blocks of up to 256 events, whatever the stream."""
    data = FIXTURE.with_name("model-v2.snb").read_bytes()
    document, _ = storage.unseal(data)
    progress = np.frombuffer(bytearray(document.arrays["progress"]), np.int64)
    progress[8] = 1280  # The start of the open block.
    document.arrays["progress"] = progress.data.cast("B")
    body = storage.seal(document)[16:]
    (tmp_path / "long.snb").write_bytes(data[:12] + struct.pack("<I", zlib.crc32(body)) + body)
    model = NaiveBayes.load(tmp_path / "long.snb")
    assert model.predict_proba_one({"x": -0.3, "y": 0.5})["a"] == pytest.approx(0.216816934)
    model.learn_many([{"x": 0.1, "y": 0.2}] * 40, ["a"] * 40)
    assert sum(model.class_counts.values()) == 1510 + 40


def test_format_2_forgets_the_text_of_one_heavy_event(tmp_path):
    """Of its 40 events ten are "often". The others came once each, and one has weight 20."""
    old = FIXTURE.with_name("model-v2-weighted.snb")
    NaiveBayes.load(old).save(new := tmp_path / "new.snb")
    names = [[it for _, it in storage.unseal(at.read_bytes())[0].spellings] for at in (old, new)]
    assert ("person 7" in names[0], names[1]) == (True, ["often"])


def test_format_2_keeps_the_weights_of_the_events_that_it_holds():
    recent = Engine.load(FIXTURE.with_name("model-v2-weighted.snb")).recent
    assert sorted(recent.slots.weights[: recent.size]) == [1] * 39 + [20]


def test_format_2_goes_on_learning_every_digit_of_numbers_that_are_as_long_as_cards():
    """It learned 40 sizes of 3e18 + 1e10 · z, with z about 0 for one class and 4 for the other."""
    model, y = NaiveBayes.load(FIXTURE.with_name("model-v2-large-numbers.snb")), np.arange(999) % 2
    X = {"size": 3e18 + 1e10 * np.random.default_rng(1).normal(4 * y)}
    model.learn_many(X, y)
    assert (model.predict_many(X) == y.astype(str)).mean() > 0.95

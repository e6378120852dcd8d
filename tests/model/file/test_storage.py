"""The model file: it round-trips, and nothing that it holds can do worse than raise."""

import os
import struct

import msgspec
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from streamnb import ModelFileError, NaiveBayes, NotReady
from streamnb.model.engine import Engine
from streamnb.model.file import storage
from streamnb.model.options import Options
from tests.model.samples import engine_of, learned, mixed_events

EVENTS, LABELS = mixed_events(60)


@pytest.fixture(scope="module")
def saved():
    return engine_of(EVENTS, LABELS, reservoir=8, components=2, half_life=500).to_bytes()


def sealed(body):
    return b"".join(storage.CONTAINER.seal([body]))


def load_and_use(data):
    """A file that passes the checks must give a model that works."""
    try:
        engine = Engine.from_bytes(data)
    except ModelFileError:
        return
    for _ in range(2):
        predictor = engine.predictor(exact=True)
        posteriors = predictor.posteriors(predictor.encode(EVENTS)[0])
        np.testing.assert_allclose(posteriors.sum(axis=1), 1)
        engine.summary()
        engine.learn(EVENTS[:20], LABELS[:20])


@pytest.mark.parametrize("options", [{}, {"classes": ["a", "b"], "calibrate": False}])
def test_an_empty_model_round_trips(options):
    engine = Engine.from_bytes(Engine(Options(**options)).to_bytes())
    assert engine.options == Options(**options)
    assert engine.summary().features == ()
    with pytest.raises(NotReady):
        engine.predictor(exact=True)
    assert engine.learn([{"x": 1}], ["a"]) == {}


def test_a_saved_model_answers_as_the_original(tmp_path):
    model = learned(EVENTS, LABELS, costs={"a": {"b": 9}}, half_life=30)
    model.save(tmp_path / "model.snb")
    loaded = NaiveBayes.load(tmp_path / "model.snb")
    assert repr(loaded) == repr(model)
    assert loaded.predict_proba_many(EVENTS).tolist() == model.predict_proba_many(EVENTS).tolist()
    original = engine_of(EVENTS, LABELS, costs={"a": {"b": 9}}, half_life=30)
    assert Engine.load(tmp_path / "model.snb").summary() == original.summary()


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.snb"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model\.snb"):
        learned(EVENTS, LABELS).save(path)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]


@pytest.mark.parametrize(
    "data", [b"", b"x,label\n1,a\n" * 9, b"\x80\x04\x95 a pickle of something"]
)
def test_another_kind_of_file_is_named_as_such(data):
    with pytest.raises(ModelFileError, match="not a streamnb model"):
        Engine.from_bytes(data)


@pytest.mark.slow
def test_every_cut_and_every_changed_byte_is_noticed(saved):
    for place in range(len(saved)):
        flipped = saved[:place] + bytes([saved[place] ^ 1 << place % 8]) + saved[place + 1 :]
        for data in (saved[:place], flipped):
            with pytest.raises(ModelFileError):
                Engine.from_bytes(data)


@pytest.mark.parametrize("size", [2**31, 2**62])
def test_a_claimed_size_is_not_allocated(size):
    frame = zstandard.FRAME_HEADER + b"\xe0" + struct.pack("<Q", size) + b"\x01\x00\x00"
    with pytest.raises(ModelFileError, match="too large"):
        Engine.from_bytes(sealed(frame))


def test_a_frame_of_unknown_size_is_not_decompressed():
    frame = zstandard.ZstdCompressor(write_content_size=False).compress(bytes(1000))
    with pytest.raises(ModelFileError, match="damaged"):
        Engine.from_bytes(sealed(frame))


@pytest.mark.slow
@settings(max_examples=150)
@given(place=st.integers(0, 800), patch=st.binary(min_size=1, max_size=4), inner=st.booleans())
def test_damage_behind_a_valid_checksum_gives_an_error_or_a_model(saved, place, patch, inner):
    body = zstandard.decompress(saved[16:]) if inner else saved[16:]
    body = body[:place] + patch + body[place + len(patch) :]
    load_and_use(sealed(zstandard.compress(body) if inner else body))


HOSTILE_WORDS = [
    *(struct.pack("<q", n) for n in (-2, -1, 0, 1, 3, 9, 1000, 2**40, 2**63 - 1, -(2**63))),
    *(struct.pack("<d", x) for x in (np.nan, np.inf, -1.0, 0.5, 1e-300, 1e15, 1e99, -1e300)),
]


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("NUMBA_BOUNDSCHECK"), reason="it needs NUMBA_BOUNDSCHECK=1")
@pytest.mark.filterwarnings("error")
@pytest.mark.long
def test_no_number_in_any_array_can_break_a_loaded_model(saved):
    """The first two records of each array and its last word, each with a few hostile values."""
    random = np.random.default_rng(0)
    for name, array in storage.unseal(saved)[0].arrays.items():
        for place in {*range(0, min(len(array), 144), 8), max(len(array) - 8, 0)}:
            for choice in random.choice(len(HOSTILE_WORDS), 2, replace=False):
                damaged = bytearray(array)
                damaged[place : place + 8] = HOSTILE_WORDS[choice]
                document = storage.unseal(saved)[0]
                document.arrays[name] = memoryview(damaged[: len(array)])
                load_and_use(storage.seal(document))


@pytest.mark.parametrize("weight", [9e6, -9e6, 5e13])
@pytest.mark.parametrize("name", ["weights.shared", "weights.own", "weights.bias"])
def test_no_weight_that_loads_is_too_large_to_learn_on(saved, name, weight):
    for place in range(12 if name != "weights.bias" else 3):
        document = storage.unseal(saved)[0]
        weights = np.frombuffer(document.arrays[name]).copy()
        weights[place] = weight
        document.put({name: weights})
        load_and_use(storage.seal(document))


def test_an_array_that_is_missing_extra_or_resized_is_noticed(saved):
    arrays = storage.unseal(saved)[0].arrays
    variants = [arrays | {"surprise": memoryview(b"")}]
    for name, array in arrays.items():
        variants.append({other: arrays[other] for other in arrays if other != name})
        variants += [arrays | {name: memoryview(bytes(array) * 2)}, arrays | {name: array[:-1]}]
    for variant in variants:
        document = msgspec.structs.replace(storage.unseal(saved)[0], arrays=variant)
        with pytest.raises(ModelFileError, match="damaged"):
            Engine.from_bytes(storage.seal(document))


@pytest.mark.parametrize(
    "change",
    [
        {"events": 0},
        {"events": -1},
        {"events": 2**63},
        {"classes": ["a", "a", "b"]},
        {"classes": ["a", "b"]},
        {"classes": ["a", "b", "1.0"]},
        {"classes": [str(n) for n in range(2000)]},
        {"features": []},
        {"features": [("colour", "auto"), ("n", "auto"), ("x", "kde")]},
        {"options": Options(reservoir=2, components=2)},
        {"options": Options(reservoir=8, components=2, calibrate=False)},
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_header_that_contradicts_the_arrays_is_noticed(saved, change):
    document = msgspec.structs.replace(storage.unseal(saved)[0], **change)
    with pytest.raises(ModelFileError, match="damaged"):
        Engine.from_bytes(storage.seal(document))

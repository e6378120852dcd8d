import os
import pickle
import struct
import zlib
from pathlib import Path

import pytest

from streamnb import History, ModelFileError, SettingsError
from streamnb.history import keys
from tests.history.samples import EVERY_KIND, FEATURES, assert_close, payments, twin

# The first 200 of these events, with every kind of statistic. Never replace it.
FIXTURE = Path(__file__).parents[1] / "fixtures" / "history-v1.snbh"
EVENTS = payments(300)


def test_a_history_of_format_1_goes_on_where_it_stopped():
    found = History.load(FIXTURE).extend_many(EVENTS[200:])
    for name, statistic in EVERY_KIND.items():
        expected = list(twin(EVENTS, **statistic))[200:]
        assert_close(found, name, expected)


def lived(history, events):
    """Each event has an id, and a label that arrives two hours after it."""
    events = [event | {"id": str(event)} for event in events]
    labels = ["fraud" if event.get("amount", 0) > 15 else "fine" for event in events]
    history.label_many(events, labels, [event["time"] + 7200 for event in events])
    return history.extend_many(events)


def test_a_history_of_format_2_keeps_its_rates_its_waiting_labels_and_its_recent_events():
    """Never replace the fixture once it is released. `REMAKE_FIXTURES=1` makes it."""
    path = FIXTURE.with_name("history-v2.snbh")
    whole = History(time="time", keys=["card"], rates_of=["fraud"], features=EVERY_KIND)
    first = lived(whole, EVENTS[:200])
    if os.environ.get("REMAKE_FIXTURES"):
        whole.save(path)
    loaded = History.load(path)
    assert loaded.extend_one(EVENTS[150] | {"id": str(EVENTS[150])}) == pytest.approx(first[150])
    for found, expected in zip(
        lived(loaded, EVENTS[200:]), lived(whole, EVENTS[200:]), strict=True
    ):
        assert found == pytest.approx(expected)


def test_a_secret_changes_the_stored_ids_and_must_stay_the_same(monkeypatch, tmp_path):
    plain, path = History(time="time", features=FEATURES), tmp_path / "history"
    expected = plain.extend_many(EVENTS)
    known_id = keys.ids_of_spellings(["card-1"]).tobytes()
    assert known_id in pickle.dumps(plain)
    monkeypatch.setenv("STREAMNB_HISTORY_SECRET", "hunter2")
    secret = History(time="time", features=FEATURES)
    secret.extend_many(EVENTS[:200])
    secret.save(path)
    assert known_id not in path.read_bytes()
    assert b"hunter2" not in path.read_bytes()
    assert History.load(path).extend_many(EVENTS[200:]) == expected[200:]
    with pytest.raises(SettingsError, match=r"without a secret.*unset STREAMNB_HISTORY_SECRET"):
        History.load(FIXTURE)
    for other, message in (("hunter3", "with another secret"), ("", "with a secret")):
        monkeypatch.setenv("STREAMNB_HISTORY_SECRET", other)
        with pytest.raises(SettingsError, match=message):
            History.load(path)


def test_a_changed_table_keeps_the_statistics_that_did_not_change(tmp_path):
    changed = {
        "renamed": FEATURES["usual"],
        "recent": FEATURES["recent"] | {"half_life": "2h"},
        "here": FEATURES["here"] | {"by": ["country", "card"]},
        "local": {"statistic": "count", "by": "country"},
    }
    with pytest.warns(UserWarning, match=r"start afresh: \['recent', 'local'\]"):
        History.load(FIXTURE, features=changed).save(tmp_path / "changed")
    in_order = payments(300, late=0)[200:]
    found = History.load(tmp_path / "changed").extend_many(in_order)
    for name, past in (("renamed", 200), ("recent", 0), ("here", 200), ("local", 0)):
        expected = list(twin(EVENTS[:past] + in_order, **changed[name]))[past:]
        assert_close(found, name, expected)


def resealed(data):
    return data[:12] + struct.pack("<I", zlib.crc32(data[16:])) + data[16:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a streamnb history"),
        (lambda data: data[:-1], "checksum"),
        (lambda data: data[:8] + b"\3" + data[9:], "version 3.*upgrade"),
        (lambda data: resealed(data[:-8]), "wrong size"),
        (lambda data: resealed(data[:-8] + struct.pack("<d", -1)), "impossible number"),
        (lambda data: resealed(data.replace(b'ds":[[0.0,', b'ds":[[-10,')), "below zero"),
        (lambda data: resealed(data.replace(b"[[0,1,2]]", b"[[0,1,9]]")), "fit its layout"),
        (lambda data: resealed(data.replace(b"[[0,1,2]]", b"[[0,1]]  ")), "does not fit"),
    ],
)
def test_a_damaged_file_is_refused_by_name(damage, message, tmp_path):
    (path := tmp_path / "damaged").write_bytes(damage(FIXTURE.read_bytes()))
    with pytest.raises(ModelFileError, match=f"damaged: .*{message}"):
        History.load(path)

import struct
import zlib
from pathlib import Path

import pytest

from streamnb import History, ModelFileError
from tests.history.samples import EVERY_KIND, FEATURES, assert_close, payments, twin

# The first 200 of these events, with every kind of statistic. Never replace it.
FIXTURE = Path(__file__).parents[1] / "fixtures" / "history-v1.snbh"
EVENTS = payments(300)


def test_a_history_of_format_1_goes_on_where_it_stopped():
    found = History.load(FIXTURE).extend_many(EVENTS[200:])
    for name, statistic in EVERY_KIND.items():
        expected = list(twin(EVENTS, **statistic))[200:]
        assert_close(found, name, expected)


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
        (lambda data: data[:8] + b"\2" + data[9:], "version 2.*upgrade"),
        (lambda data: resealed(data[:-8]), "wrong size"),
        (lambda data: resealed(data[:-8] + struct.pack("<d", -1)), "impossible number"),
        (lambda data: resealed(data.replace(b"[[0,1,2]]", b"[[0,1,9]]")), "fit its layout"),
        (lambda data: resealed(data.replace(b"[[0,1,2]]", b"[[0,1]]  ")), "does not fit"),
    ],
)
def test_a_damaged_file_is_refused_by_name(damage, message, tmp_path):
    (path := tmp_path / "damaged").write_bytes(damage(FIXTURE.read_bytes()))
    with pytest.raises(ModelFileError, match=f"damaged: .*{message}"):
        History.load(path)

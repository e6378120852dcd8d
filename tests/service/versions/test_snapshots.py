"""A damaged snapshot is refused with a clear error, and never read as something else."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamnb import ModelFileError
from streamnb.model.engine import Engine
from streamnb.service.runtime.changelog import seal
from streamnb.service.versions import snapshots
from streamnb.service.versions.snapshots import CONTAINER, Manifest, Progress, last_snapshot
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Outgoing
from tests.harness.events import labelled_events
from tests.harness.threads import trained

MODEL = trained(labelled_events(4, features=1), density="gaussian", calibrate=False).to_bytes()
THIRD = len(MODEL) // 3 + 1
MANIFEST = Manifest(
    version=7,
    created=1.5,
    note="",
    events=9,
    class_counts={"a": 9},
    progress=Progress(),
    history=(),
    size=len(MODEL),
    chunks=3,
)
WRITTEN = snapshots.encode(MANIFEST, [MODEL[n * THIRD :][:THIRD] for n in range(3)], [])


def read(change=lambda values: values):
    records = as_records(WRITTEN)
    changed = Outgoing.of(change(records.values()), records.keys())
    return last_snapshot([as_records(changed)], with_model=True)


def test_a_snapshot_comes_back_whole():
    assert read() == (MANIFEST, 3, MODEL)


def test_a_missing_chunk_gives_no_model():
    assert read(lambda values: [None, *values[1:]]).model == b""


@settings(max_examples=400)
@given(st.integers(0, 3), st.integers(0, 700), st.integers(0, 700), st.binary(max_size=4))
def test_damage_is_refused_or_changes_nothing(record, at, length, noise):
    def damage(values):
        start = at % len(values[record])
        values[record] = values[record][:start] + noise + values[record][start + length % 90 :]
        return values

    try:
        outcome = read(damage)
        Engine.from_bytes(outcome.model)
    except ModelFileError as error:
        outcome = str(error)
    assert outcome == read() or re.search("damaged|has format|is not a streamnb", outcome)


@pytest.mark.parametrize(
    "manifest",
    [b"", b'{"content":' + b"[" * 100_000, seal(CONTAINER, {"chunks": 2**60})],
    ids=len,
)
def test_a_manifest_that_is_none_is_refused(manifest):
    with pytest.raises(ModelFileError, match=r"version 7 cannot be read: .* snapshot in offset 3"):
        read(lambda values: [*values[:-1], manifest])


def test_a_newer_format_is_refused_by_name():
    with pytest.raises(ModelFileError, match=r"format version 99, .* reads up to .*; upgrade"):
        read(lambda values: [*values[:-1], seal(CONTAINER._replace(version=99), {})])

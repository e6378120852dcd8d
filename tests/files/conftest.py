import pytest

from streamnb.events.mapping import FieldMap
from streamnb.files.options import Request
from streamnb.files.reader import read_events


@pytest.fixture
def chunks(tmp_path):
    """Saves text or bytes under a name that tells nothing, and reads it."""

    def read(content, mapping=None, **options):
        path = tmp_path / "events"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_events(path, Request(mapping=mapping or FieldMap(), **options)))

    return read


@pytest.fixture
def events(chunks):
    """The same, as a list of (features, label)."""

    def read(*arguments, **options):
        found = chunks(*arguments, **options)
        return [each for chunk in found for each in zip(chunk.rows(), chunk.labels, strict=True)]

    return read


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("streamnb.files.chunk.MOST_ROWS", 3)

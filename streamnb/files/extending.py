"""A file's events with their history features, counted in the file's order."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from streamnb.files.chunk import Chunk
from streamnb.history.spec import HistorySpec
from streamnb.history.tracker import Tracker


def with_history(chunks: Iterable[Chunk], spec: HistorySpec) -> Iterator[Chunk]:
    """Raises `InputError` at a refused event, after the events before it."""
    spec.require_time()
    tracker = Tracker(spec)
    for chunk in chunks:
        readings, refusals = tracker.read(chunk.features)
        if good := chunk[: min(refusals, default=len(chunk))]:
            features = tracker.features(readings.take(slice(len(good))))
            yield replace(good, features=tracker.extended(good.features, features))
        chunk.raise_first(refusals)

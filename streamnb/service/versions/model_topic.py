"""Finding snapshots on the model topic without reading all of it."""

from collections.abc import Container
from pathlib import Path

from streamnb.errors import ModelFileError, SettingsError
from streamnb.model.engine import Engine
from streamnb.service.input.slices import scan, tails
from streamnb.service.versions.retention import Version
from streamnb.service.versions.snapshots import Snapshot, last_snapshot
from streamnb.settings import Settings
from streamnb.transport.ports import Cluster
from streamnb.transport.records import Partition


class ModelTopic:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self._cluster = cluster
        self._reader = cluster.reader()
        self.partition = Partition(name, 0)

    def end(self) -> int:
        return self._cluster.ends([self.partition])[self.partition]

    def newest(self, *, after: int = 0, with_model: bool = True) -> Snapshot | None:
        """The last committed snapshot at or past offset `after`, found backwards from the tail."""
        snapshot = None
        for tail in tails(self._cluster, self._reader, self.partition, after):
            snapshot = last_snapshot(tail, with_model=with_model)
            if snapshot is not None and (snapshot.model or not with_model):
                return snapshot
        if snapshot is not None:
            raise ModelFileError(
                f"model version {snapshot.manifest.version} is damaged: a chunk of it is missing "
                f"from topic {self.partition.topic!r}"
            )
        return None

    def kept(self, version: Version, *, with_model: bool = True) -> Snapshot:
        start, end = max(version.offset - version.chunks, 0), version.offset + 1
        pieces = scan(self._reader, {self.partition: start}, {self.partition: end})
        snapshot = last_snapshot(pieces, with_model=with_model)
        is_whole = snapshot is not None and bool(snapshot.model or not with_model)
        if snapshot is None or not is_whole or snapshot.manifest.version != version.version:
            raise SettingsError(f"version {version.version} is no longer on the model topic")
        return snapshot

    def close(self) -> None:
        self._reader.close()


def find_version(newest: Snapshot | None, number: int) -> Version:
    for version in newest.versions() if newest else ():
        if version.version == number:
            return version
    raise SettingsError(f"version {number} is not kept; `streamnb model list` shows those that are")


def restored(snapshot: Snapshot, settings: Settings) -> Engine:
    engine, commanded = Engine.from_bytes(snapshot.model), snapshot.manifest.progress.commanded
    return _agreeing(engine, settings, "the stored model", commanded)


def seed(settings: Settings) -> Engine | None:
    """The model of `--model`, which applies only while the model topic is empty."""
    if settings.model is None:
        return None
    return _agreeing(Engine.load(Path(settings.model)), settings, settings.model)


def starting_model(snapshot: Snapshot | None, settings: Settings) -> Engine:
    return restored(snapshot, settings) if snapshot else seed(settings) or Engine(settings.options)


def _agreeing(engine: Engine, settings: Settings, source: str, but: Container[str] = ()) -> Engine:
    """`engine`, unless a model option was asked for that it was not made with."""
    for name, value in settings.model_options.items():
        stored = getattr(engine.options, name)
        if value != stored and name not in but:
            raise SettingsError(
                f"setting {name} is {value!r}, but {source} was made with {stored!r}; "
                "drop the setting, or learn a new model under another --name"
            )
    return engine

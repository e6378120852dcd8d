"""The running service as an operator's commands see it, through Kafka alone."""

import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from streamnb.errors import Refused, ServiceError, SettingsError
from streamnb.events.ids import id_text
from streamnb.events.mapping import NATIVE
from streamnb.model.engine import Engine
from streamnb.model.input.values import shown
from streamnb.service.input.decoding import Decoder
from streamnb.service.input.reading import EventReader
from streamnb.service.input.slices import Log, scan
from streamnb.service.learner.commands import Command, plan_rollback, send
from streamnb.service.runtime.context import Context
from streamnb.service.versions.model_topic import UPLOAD_KEY, ModelTopic
from streamnb.service.versions.snapshots import Snapshot, chunks_of
from streamnb.settings import Settings
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Cluster, Reader
from streamnb.transport.records import Partition, Records

_FIRST_STRETCH, _TOLERANCE = 4096, 2e-3  # Records, and how far tables may move a posterior.


class Explained(msgspec.Struct):
    """The fields are the keys of `explain --json`. `version` is the one that explains."""

    posterior: dict[str, Any]
    features: dict[str, object]
    version: int
    explanation: dict[str, Any]


def not_found(topic: str) -> ServiceError:
    advice = "check --name and the permissions, or start `streamnb run`"
    return ServiceError(f"topic {topic!r} cannot be found; {advice}")


class Remote(Context):
    """It reads with `source`, which the caller closes."""

    def __init__(self, cluster: Cluster, settings: Settings, source: Reader) -> None:
        super().__init__(cluster, settings)
        self.source, self.topic = source, ModelTopic(cluster, self.names.model, source)

    def other(self, name: str) -> "Remote":
        """Another name on the same connections."""
        other = Remote(self.cluster, Settings(name=name), self.source)
        if name == self.settings.name or other.names.model == self.names.model:
            raise SettingsError(f"{name!r} is the live model already; name the other one")
        return other

    def snapshot(self, version: int | None = None, *, with_model: bool = False) -> Snapshot:
        self._topic_id()
        if (newest := self.topic.newest(with_model=with_model and version is None)) is None:
            raise ServiceError(f"no model has been published on {self.names.model!r} yet")
        if version is None:
            return newest
        return self.topic.kept(newest, version, with_model=with_model)

    def foresee_rollback(self, version: int, resume_from: int | None) -> str:
        old, (labelled,) = self.snapshot(version), self.cluster.topics(self.names.labelled).values()
        now = self.snapshot().manifest.progress.labelled
        labelled, current = now.knowing(labelled), now.within(labelled)
        return plan_rollback(self.cluster, labelled, old.manifest, current, resume_from)[1]

    def promote(self, name: str, patience: float) -> str:
        manifest, _, model = self.other(name).snapshot(with_model=True)
        if not manifest.progress.caught_up:
            raise SettingsError(f"{name!r} is still reading its labelled backlog; try again later")
        note = f"promote {name} version {manifest.version}"
        read = {it: getattr(manifest.progress, it) for it in ("labelled", "left_out")}
        return self.ask("promote", patience, model, note=note, **read)

    def ask(self, action: Any, patience: float, *files: bytes, **fields: Any) -> str:
        """Send a `Command`, after any model and its keys' past, and wait for the answer."""
        command, control = Command(action, uuid.uuid4().hex, **fields), self.names.control
        command, read_to = replace(command, model_topic_id=self._topic_id()), self.topic.end()
        for suffix, content in zip(("", "h"), files, strict=False):
            start = command.start if suffix else Log(self.cluster, Partition(control, 0)).end()
            chunks = chunks_of(content, self.cluster.size_limit(control))
            key = UPLOAD_KEY + (command.id + suffix).encode()
            end = send(self.cluster, control, Outgoing.of(chunks, [key] * len(chunks))) + 1
            command = replace(command, start=start, end=end, has_past=bool(suffix))
        send(self.cluster, control, Outgoing.of([msgspec.json.encode(command)]))
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            snapshot = self.topic.newest(after=read_to, with_model=False)
            for reply in snapshot.manifest.progress.replies if snapshot else ():
                if reply.id == command.id and not reply.done:
                    raise SettingsError(reply.message)
                if reply.id == command.id:
                    return reply.message
            time.sleep(0.05)
        raise ServiceError(
            f"no learner answered in {patience:g} seconds; the command stays on "
            f"{control!r}, and the next learner carries it out before it learns"
        )

    def explain(self, id_: str) -> Explained:
        """Find a past event by its id, and explain its posterior."""
        names, native = self.names, EventReader(NATIVE)
        self._topic_id()  # With a wrong name, say that.
        if not (record := next(self._with_id(names.posteriors, id_, native), None)):
            raise ServiceError(f"{names.posteriors!r} has no posterior with the id {shown(id_)}")
        posterior, newest = msgspec.json.decode(record.values()[0] or b""), self.snapshot()
        kept = [each.version for each in newest.versions() if each.events]
        version = min(kept, key=lambda each: abs(each - posterior["model"]))
        manifest, _, model = self.topic.kept(newest, version)
        # No version of format 1 has a job.
        job = (newest.manifest if manifest.kinds is None else manifest).job
        settings = self.settings.under(job, (engine := Engine.from_bytes(model)).features)
        # An event from before the history has a copy too, but was not scored with it.
        copies = [(names.enriched, native)] if (job or {}).get("history") else []
        predictor, as_then = engine.predictor(exact=True), self.under(settings).reader
        latest, given = None, [posterior["posteriors"].get(it, 0.0) for it in predictor.classes]
        for topic, reader in (*copies, (names.events, as_then)):
            for record in self._with_id(topic, id_, reader):
                for event in reader.read(record).events.values():
                    with suppress(Refused):  # So the posterior is of an earlier one.
                        (why,) = predictor.explain(row := predictor.encode_one(event.features))
                        found = Explained(posterior, dict(event.features), version, why)
                        # Of several events with this id, it is the one that gives this posterior.
                        is_same = abs(predictor.posteriors(row) - given).max() < _TOLERANCE
                        if is_same or version != posterior["model"]:
                            return found
                        latest = latest or found
            if latest:
                return latest
        raise ServiceError(
            f"event {shown(id_)} was scored, but cannot be read from {names.events!r}; unless it "
            "has expired, give the scorer's registry and topics, or a challenger's --champion"
        )

    def _with_id(self, topic: str, id_: str, reader: EventReader) -> Iterator[Records]:
        """The records with this id, latest first. It looks back in growing stretches."""
        decoder, partitions = Decoder(reader, features=()), self.partitions_of(topic)
        first, ends = self.cluster.starts(partitions), self.cluster.ends(partitions)
        stretch, found = _FIRST_STRETCH, list[Records]()
        while ends != first:
            starts = {each: max(end - stretch, first[each]) for each, end in ends.items()}
            for records in filter(len, scan(self.source, starts, ends)):
                decoded = decoder.decode(records)
                for row, own in zip(decoded.rows.tolist(), decoded.known_ids(), strict=True):
                    if str(own) == id_ or (isinstance(own, float) and id_text(own) == id_):
                        found.append(records.only([row]))
            yield from sorted(found, key=lambda it: int(it.timestamps[0]))[::-1]
            ends, stretch, found = starts, 4 * stretch, []

    def _topic_id(self) -> str:
        for topic in self.cluster.existing(self.names.model).values():
            return topic.id
        raise not_found(self.names.model)

"""Commands to the learner, and what a rollback would do. The command line and the learner agree
because both work it out here."""

import hashlib
from contextlib import closing
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from streamnb.errors import SettingsError
from streamnb.model.engine import Engine
from streamnb.service.input.slices import scan
from streamnb.service.runtime.topics import Position
from streamnb.service.versions.snapshots import Manifest
from streamnb.transport.ports import Cluster, Offsets, Topic
from streamnb.transport.records import Partition

UPLOAD_KEY = b"model/"  # Followed by the command's id.


class Upload(Struct, frozen=True):
    """Where a model file is on the control topic, in chunks ahead of its command."""

    start: int
    end: int
    sha256: str


class Change(Struct, frozen=True, omit_defaults=True):
    """New `options` for the present model, or another `model` that has learned up to `labelled`."""

    note: str
    options: dict[str, Any] = {}
    model: Upload | None = None
    labelled: Position | None = None
    purge: bool = False


class Command(Struct, frozen=True, omit_defaults=True):
    """A record on the control topic. `resume_from` is in milliseconds since 1970.

    A `change` travels as a rollback to version 0, which never exists. So a learner of streamnb 0.1
    answers with a refusal, where it would pass over an unknown action in silence.
    """

    id: str
    action: Literal["pause", "resume", "rollback"]
    version: int = 0
    resume_from: int | None = None
    model_topic_id: str = ""  # So that a model begun afresh does not obey the last one's commands.
    change: Change | None = None


class Rollback(NamedTuple):
    offsets: Offsets
    message: str


def plan_rollback(
    cluster: Cluster, labelled: Topic, old: Manifest, current: Offsets, resume_from: int | None
) -> Rollback:
    """Where learning goes on after a rollback from offsets `current` to version `old`."""
    partitions = labelled.partitions
    starts, ends = cluster.starts(partitions), cluster.ends(partitions)
    learned = starts | old.progress.labelled.within(labelled)
    if resume_from is not None and not old.progress.labelled.is_of(labelled):
        # The topic may be a copy, whose offsets that version never knew.
        resume_from = max(resume_from, int(1000 * old.created) + 1)
    chosen = (
        starts | current if resume_from is None else cluster.offsets_at(partitions, resume_from)
    )
    # Never before the old version's own offsets, or events would be learned twice.
    offsets = {partition: max(learned[partition], chosen[partition]) for partition in partitions}
    message = f"leaves out {_ranges(learned, offsets) or 'no labelled offsets'}"
    if ahead := _ranges(offsets, ends):
        message += f"; still to be learned: {ahead}"
    return Rollback(offsets, message)


def uploaded(cluster: Cluster, control: Partition, command_id: str, upload: Upload) -> Engine:
    start = max(upload.start, cluster.starts([control])[control])
    end = min(upload.end, cluster.ends([control])[control])
    with closing(cluster.reader()) as reader:
        model = b"".join(
            value or b""
            for records in scan(reader, {control: start}, {control: end})
            for key, value in zip(records.keys(), records.values(), strict=True)
            if key == UPLOAD_KEY + command_id.encode()
        )
    if hashlib.sha256(model).hexdigest() != upload.sha256:
        raise SettingsError(f"the model is no longer whole on {control.topic!r}; send it again")
    return Engine.from_bytes(model)


def promoted_offsets(cluster: Cluster, labelled: Topic, learned: Position) -> Offsets:
    """Where a model of another name has to go on, so that it learns each label once."""
    starts, offsets = cluster.starts(labelled.partitions), learned.within(labelled)
    name = labelled.partitions[0].topic
    if not offsets:
        raise SettingsError(
            f"that model does not learn from {name!r}, so its offsets mean nothing here; "
            "use `model export` and `model import`"
        )
    if lost := _ranges(starts | offsets, starts):
        raise SettingsError(f"that model has yet to learn {lost}, which have been deleted")
    return starts | offsets


def require_fit(old: Manifest, min_labels: int) -> None:
    if reason := old.unfit_because(min_labels):
        raise SettingsError(f"scorers would not serve version {old.version}: {reason}")


def _ranges(starts: Offsets, ends: Offsets) -> str:
    return ", ".join(
        f"{partition} offsets {starts[partition]} to {end - 1}"
        for partition, end in sorted(ends.items())
        if starts[partition] < end
    )

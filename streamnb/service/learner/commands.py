"""Commands to the learner, and what a rollback would do. The command line and the learner agree
because both work it out here."""

from typing import Literal, NamedTuple

from msgspec import Struct

from streamnb.errors import SettingsError
from streamnb.service.versions.snapshots import Manifest
from streamnb.transport.ports import Cluster, Offsets, Topic


class Command(Struct, frozen=True, omit_defaults=True):
    """A record on the control topic. `resume_from` is in milliseconds since 1970."""

    id: str
    action: Literal["pause", "resume", "rollback"]
    version: int = 0
    resume_from: int | None = None
    model_topic_id: str = ""  # So that a model begun afresh does not obey the last one's commands.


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
    chosen = (
        starts | current if resume_from is None else cluster.offsets_at(partitions, resume_from)
    )
    # Never before the old version's own offsets, or events would be learned twice.
    offsets = {partition: max(learned[partition], chosen[partition]) for partition in partitions}
    message = f"leaves out {_ranges(learned, offsets) or 'no labelled offsets'}"
    if ahead := _ranges(offsets, ends):
        message += f"; still to be learned: {ahead}"
    return Rollback(offsets, message)


def require_fit(old: Manifest, min_labels: int) -> None:
    if reason := old.unfit_because(min_labels):
        raise SettingsError(f"scorers would not serve version {old.version}: {reason}")


def _ranges(starts: Offsets, ends: Offsets) -> str:
    return ", ".join(
        f"{partition} offsets {starts[partition]} to {end - 1}"
        for partition, end in sorted(ends.items())
        if starts[partition] < end
    )

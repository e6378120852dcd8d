"""The format of the model topic. What is written here must stay readable for ever.

One transaction holds one version: tombstones for the versions it retires, the model file in chunks
keyed `VERSION/0`, `VERSION/1`, ..., and last a manifest keyed `VERSION/manifest`. The manifest says
how far the input was read, so the snapshot alone is the learner's whole state.
"""

from collections.abc import Iterable, Sequence
from heapq import nlargest
from operator import itemgetter
from typing import Annotated, Any, Literal, NamedTuple, get_args

from msgspec import Meta, Struct

from streamnb.container import Container, NewerFormat
from streamnb.errors import ModelFileError
from streamnb.model.engine import Engine
from streamnb.model.health import Finding
from streamnb.service.runtime.changelog import seal, unseal
from streamnb.service.runtime.topics import Position
from streamnb.service.versions.gaps import Gap
from streamnb.service.versions.quality import LabelWatch, Quality
from streamnb.transport.outgoing import OVERHEAD, Outgoing
from streamnb.transport.records import Records

CONTAINER = Container(b"SNBMODEL", 2, "snapshot")
_LISTED_CLASSES, _CHUNK_BYTES, _KEY_BYTES = 4, 512 * 1024, 64
# Why a version was published out of turn. The first few leave the predictions as they were.
_KeptModel = Literal["caught_up", "moved", "pause", "resume", "refusal", "skipped"]
_Command = Literal["set", "rollback", "import", "promote"]
Kind = _KeptModel | _Command | Literal["seed", "restored", "restarted"]
NEWEST = 20  # These are always kept.
_CHANGES = 10  # Versions with a note are kept with the one before, so that a change can be undone.
# In minutes: the last version of each period is kept until it has been out of service for the span.
PERIODS_AND_SPANS = ((1, 30), (10, 4 * 60), (60, 48 * 60))


class Version(Struct, frozen=True, kw_only=True):
    """A version as later ones remember it. `offset` is where its manifest is."""

    version: int
    created: float
    events: int
    accuracy: float | None
    note: str
    chunks: int
    offset: int
    log_loss: float | None = None
    prior_log_loss: float | None = None
    classes: dict[str, float] = {}  # The weight learned for each of the largest.


class Reply(Struct, frozen=True):
    """The learner's answer to a command."""

    id: str
    done: bool
    message: str


class Past(Struct, frozen=True):
    """Where the keys' past of an imported model is: on the control topic, between two offsets.

    Without offsets it is the file beside `--model`. A history that has taken it in notes its `id`.
    """

    id: str
    start: int = 0
    end: int = 0


class Progress(Struct, frozen=True, kw_only=True):
    """The learner's state apart from the model."""

    labelled: Position = Position()
    control: Position = Position()
    caught_up: bool = False  # Whether the backlog of the very first start has been read.
    paused: bool = False
    quality: Quality = Quality()
    replies: tuple[Reply, ...] = ()
    commanded: tuple[str, ...] = ()  # The options that outrank the settings.
    feed: LabelWatch = LabelWatch()
    past: Past | None = None
    left_out: tuple[Gap, ...] = ()  # A challenger also has its champion's that it passed over.


class Manifest(Struct, frozen=True, kw_only=True):
    version: int
    created: float
    note: str
    kinds: tuple[Kind, ...] | None = None  # Format 1 has none.
    events: int
    class_counts: dict[str, float]
    progress: Progress
    history: tuple[Version, ...]
    size: int = 0
    chunks: Annotated[int, Meta(ge=0, le=1_000_000)] = 0
    health: tuple[Finding, ...] = ()
    job: dict[str, Any] | None = None  # The model's, for roles that need no more of it.
    features: tuple[str, ...] = ()
    threshold: dict[str, float] | None = None

    def continues(self) -> bool:
        """Whether its model is the last version's, with at most more labels learned."""
        if self.kinds is None:  # In format 1 only the note tells.
            return set(self.note.split(", ")) <= {"", "pause", "resume", "skipped lost offsets"}
        return set(self.kinds) <= set(get_args(_KeptModel))


class Unreadable(ModelFileError):
    """A version is damaged. `offset` is its manifest's."""

    def __init__(self, version: int, offset: int, cause: object) -> None:
        super().__init__(f"model version {version} cannot be read: {cause}")
        self.version, self.offset = version, offset


class Snapshot(NamedTuple):
    """`offset` is the manifest's. `model` is empty where only the manifest was asked for."""

    manifest: Manifest
    offset: int
    model: bytes

    def versions(self) -> list[Version]:
        """Every version that is kept, ending with this one."""
        manifest = self.manifest
        figures = manifest.progress.quality.figures()
        model, prior = figures.get("model", {}), figures.get("prior", {})
        largest = dict(nlargest(_LISTED_CLASSES, manifest.class_counts.items(), itemgetter(1)))
        same = ("version", "created", "events", "note", "chunks")
        this = Version(
            **{name: getattr(manifest, name) for name in same},
            accuracy=model.get("accuracy"),
            log_loss=model.get("log_loss"),
            prior_log_loss=prior.get("log_loss"),
            classes=largest,
            offset=self.offset,
        )
        return [*manifest.history, this]


def thinned(history: Sequence[Version], now: float, *good: int | None) -> list[Version]:
    """What to keep of `history` when a version made at `now` follows: older ones more thinly.

    `good` are the last versions before the labels stopped, if they have.
    """
    replaced = [*(each.created for each in history[1:]), now]
    changes = [each.version for each in history if each.note and now - each.created < 48 * 3600]
    marked = {version - back for version in changes[-_CHANGES:] for back in (0, 1)} | {*good}
    marked |= {each.version for each in history[-NEWEST:]}
    for each, until in zip(history, replaced, strict=False):
        for period, span in PERIODS_AND_SPANS:
            if each.created // (60 * period) != until // (60 * period) and now - until < 60 * span:
                marked.add(each.version)
    return [each for each in history if each.version in marked]


def unfit_because(model: Manifest | Engine, min_labels: int) -> str | None:
    """Why a model is too young to serve, if it is. A posterior cannot be taken back."""
    if (classes := sum(count > 0 for count in model.class_counts.values())) < 2:
        return f"it needs two classes and has {classes}"
    if model.events < min_labels:
        return f"it needs {min_labels} labelled events (--min-labels) and has {model.events}"
    return None


def chunks_of(content: bytes, size_limit: int) -> list[bytes]:
    size = min(_CHUNK_BYTES, size_limit - OVERHEAD - _KEY_BYTES)
    return [content[start : start + size] for start in range(0, len(content), size)]


def encode(manifest: Manifest, chunks: list[bytes], retired: Iterable[Version]) -> Outgoing:
    tombstones = [key for old in retired for key in _keys(old)]
    values = [*(None for _ in tombstones), *chunks, seal(CONTAINER, manifest)]
    return Outgoing.of(values, tombstones + _keys(manifest))


def last_snapshot(pieces: Iterable[Records], *, with_model: bool) -> Snapshot | None:
    """The snapshot of the last manifest in `pieces`. Its model is empty if a chunk is not there."""
    chunks, last = dict[bytes, bytes](), None
    for it in pieces:
        for key, value, offset in zip(it.keys(), it.values(), it.offsets.tolist(), strict=True):
            if key and value is not None and key.endswith(b"/manifest"):
                last, chunks = (key.partition(b"/")[0], value, offset, chunks), {}
            elif key and value and with_model:
                chunks[key] = value
    if last is None:
        return None
    number, value, offset, chunks = last
    try:
        manifest = unseal(CONTAINER, value, Manifest, f"offset {offset}")
    except NewerFormat:
        raise
    except ModelFileError as error:
        raise Unreadable(int(number) if number.isdigit() else 0, offset, error) from None
    parts = [chunks.get(key, b"") for key in _keys(manifest)[:-1]]
    return Snapshot(manifest, offset, b"".join(parts) if all(parts) else b"")


def _keys(of: Manifest | Version) -> list[bytes]:
    return [f"{of.version}/{part}".encode() for part in (*range(of.chunks), "manifest")]

"""What the joiner knows of one id, and the format of the join topic, which must stay readable.

That topic is a changelog of the label rows, keyed `id/ID`. Pending events are not copied there: the
events topic has them already. A mark is a row that tells a rebuild what it cannot see there.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from msgspec import DecodeError, Raw, Struct, field, json, msgpack
from msgspec.structs import replace

from streamnb.container import Container
from streamnb.errors import ModelFileError
from streamnb.events.mapping import key_id
from streamnb.lags import Lags
from streamnb.service.runtime.changelog import Checkpoint
from streamnb.service.runtime.topics import Position
from streamnb.service.runtime.transaction import Original
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.records import Records

# A row's kind says what its body is.
EVENT = -1  # An event without a label so far: see `event_parts`.
BAD_EVENT = 0  # The same, but only its id can be read: the reason and message of its refusal.
FOUND = 1  # An `EVENT` that only a rebuild could read, while its label waits. NUL precedes its id.
LABEL = 2  # A label without an event so far: a `Label`, encoded once it has to wait.
JOINED = 3  # Both have come. The label's name stays, to tell a repeat from a conflict.
HELD = 4  # Both have come, and wait for the event's turn or window: the name and labelled event.
MARK = 5  # No event or label, but a note to a rebuild. Its id says what of.
REFUSED = b""  # The body of a JOINED row whose event was refused, so that both may come again.
DELETION = b"empty"  # The body of a MARK that applies only to events without values.
ROOM_FOR_THE_REST = 8192  # Bytes of a stored row beside its label or event: id, time and framing.

# Id, time in milliseconds, kind and body. A plain tuple, since SQLite takes and gives those.
Row = tuple[str, int, int, Any]
# Rows are expired in the order of time and id, and this is the last place in it that is done.
Horizon = tuple[int, str]


class Sent(NamedTuple):
    """By stratum, events through `reached` have had their turn for this provisional label."""

    label: str
    share: float  # Of those, as `default_sample` was.
    reached: tuple[Horizon, ...]


class Label(Struct, array_like=True, gc=False):
    name: str
    weight: float | None
    original: Original  # For its dead letter.
    met: int = -(2**63)  # Up to this time, events of its id were read and could not be joined.


pack, unpack_label = msgpack.Encoder().encode, msgpack.Decoder(Label).decode
unpack_list = msgpack.Decoder(list[Any]).decode  # Of a `Label` or a held pair, the name is first.
_unpack_row = msgpack.Decoder(tuple[int, int, bytes]).decode
_members = json.Decoder(dict[str, Raw]).decode


class JoinCheckpoint(Checkpoint, frozen=True, kw_only=True):
    CONTAINER = Container(b"SNBJOINS", 3, "join state")
    events: Position = Position()
    labels: Position = Position()
    first: Position = Position()  # Earlier events were read by a task whose state is lost.
    clock: int = 0
    began: int = 0  # If it began after some events: no event that it has read is older.
    last_in_seconds: int = -1  # The latest time of an event whose timestamp was in seconds.
    horizon: Horizon = (-(2**63), "")
    waiting_events: int = 0
    waiting_labels: int = 0
    held: int = 0
    outcomes: dict[str, int] = field(default_factory=dict)  # Since the very first start.
    provisional: tuple[Sent, ...] = ()  # One for each change of the rules, oldest first.
    lags: Lags = field(default_factory=Lags)
    is_enriched: bool = False  # Whether the events were read from the enriched topic.

    def of_task(self, number: int) -> Self:
        """Each task counts its own rows when it is restored. Task 0 keeps the past outcomes."""
        own, outcomes = Checkpoint.of_task(self, number), {} if number else self.outcomes
        return replace(own, waiting_events=0, outcomes=outcomes)


def event_parts(body: bytes) -> list[bytes]:
    """Its features and its weight as JSON, the keys that it carries, and whether it was `unread`.

    The parts are set apart by NUL, and all but the first may be empty or left off.
    """
    return [*body.split(b"\0", 3), b"", b"", b""][:4]


def has_values(event: Row) -> bool:
    features = _members(event_parts(event[3])[0]) if event[2] == EVENT else {}
    return any(bytes(it) != b"null" for it in features.values())


def as_joined(held: Row, time: int) -> Row:
    return held[0], time, JOINED, unpack_list(held[3])[0].encode()


def having_met(label: Row, other: Row) -> Row:
    own = unpack_label(label[3])
    return *label[:3], pack(replace(own, met=max(own.met, other[1])))


def passed_over(event: Row, why: bytes = b"") -> Row:
    """The mark of an event that left an earlier one of its id waiting."""
    return f"passed over at {event[1]}: {event[0]}", event[1], MARK, why


def unread(records: Records) -> list[Row]:
    """The marks of events that could not be read, and so got no provisional label."""
    pairs = zip(records.offsets.tolist(), records.timestamps.tolist(), strict=True)
    return [(f"unread at {it}: {records.partition}:{at}", it, MARK, b"") for at, it in pairs]


def once_unread(event: Row) -> Row:
    return *event[:3], b"\0".join([*event_parts(event[3])[:3], b"1"])


def encode_changes(changes: Mapping[str, Row | None]) -> Outgoing:
    keys = [b"id/" + id_.encode() for id_ in changes]
    return Outgoing.of([row and pack(row[1:]) for row in changes.values()], keys)


def changes_in(records: Records, *, ids_are_keys: bool = False) -> dict[str, Row | None]:
    changes: dict[str, Row | None] = {}
    try:
        for key, value in zip(records.keys(), records.values(), strict=True):
            if key and key.startswith(b"id/"):
                id_ = key[3:].decode()
                if ids_are_keys and id_.startswith(("{", '"')):  # Format 1 has a key's whole JSON.
                    id_ = key_id(key[3:]) or id_
                changes[id_] = None if value is None else (id_, *_unpack_row(value))
    except (DecodeError, UnicodeDecodeError) as error:
        where = f"{records.partition} before offset {records.next_offset}"
        raise ModelFileError(f"the join state in {where} is damaged: {error}") from None
    return changes

"""The dead letters that wait, and sending them back to where they came from, each once.

Receipts are on a compacted topic beside the dead letters, committed with the records that they
stand for. Its key `left` counts what still waited after the last replay, so that `status` need not
read the letters. What is written there must stay readable for ever.

An event goes to the scorer and to the joiner, so it can have two letters: its own, and that of the
labelled event which the joiner made of it. Sent as they are, the two would be learned twice. So:

- If the joiner's letter has the default label, only the event is sent, and is joined anew. Its real
  label may be a letter too, or be yet to come.
- Otherwise an event that the joiner could read is marked, and is scored but not joined again. The
  joiner's letter is sent with the features that the event has now, unless its id has other letters.
  That goes for a provisional label too, as the joiner will send or has sent what replaces it.
"""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from msgspec import Struct, json

from streamnb.container import Container
from streamnb.errors import Refused, ServiceError, SettingsError
from streamnb.events.documents import MAX_RECORD_BYTES
from streamnb.events.ids import id_text
from streamnb.events.mapping import Event
from streamnb.service.enrich.source import SOURCE_HEADER
from streamnb.service.input.native import DEFAULT_LABEL, JOINED, NATIVE, REAL_LABEL, place_id
from streamnb.service.input.slices import Log, lag_behind, scan_kept
from streamnb.service.runtime.changelog import seal, unseal
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.topics import STATE, Position, require_state_topic
from streamnb.service.runtime.transaction import NOTES, originals
from streamnb.transport.outgoing import Headers, Outgoing
from streamnb.transport.ports import Cluster, Topic, Writer
from streamnb.transport.records import Header, Partition

CONTAINER = Container(b"SNBRCPTS", 2, "count of letters")
BYTES_AT_ONCE, _LEAST_BYTES = 1024 * 1024, 256
# An event that the scorer refused for one of these could not be read by the joiner either.
_UNREADABLE = {
    *("bad_json", "bad_shape", "bad_id", "too_deep", "unreadable_batch", "wrong_key"),
    *("bad_avro", "bad_protobuf", "bad_schema", "unknown_schema", "no_registry"),
}
_NO_LABEL = {"missing_label", "bad_label", "bad_weight"}  # Nor did these count in any rate.


class _Left(Struct, frozen=True):
    """How many letters wait before `through` on the dead-letter topic."""

    letters: int = 0
    through: Position = Position()


class Letter(NamedTuple):
    """A refused record. It has the same `id` however often it was dead-lettered."""

    id: str
    reason: str
    message: str
    origin: Partition
    offset: int
    key: bytes | None
    value: bytes
    headers: list[Header]  # The record's own.
    is_whole: bool
    size: int  # Of the value as it came.

    def listed(self) -> dict[str, object]:
        """An item of `dead list --json`, so the keys are public."""
        item: dict[str, object] = {"id": self.id, "reason": self.reason, "message": self.message}
        item |= {"topic": self.origin.topic, "partition": self.origin.number, "offset": self.offset}
        try:
            item["value"] = self.value.decode()
        except UnicodeDecodeError:
            item["value_base64"] = base64.b64encode(self.value).decode()
        return item if self.is_whole else item | {"cut": True}


_Plan = tuple[Letter, list[str]]  # A record to send, and the ids of the letters that it settles.


class Letters:
    """The dead-letter topic as it stands now, less what has been replayed."""

    def __init__(self, context: Context) -> None:
        cluster, name = context.cluster, context.names.dead
        if not (topic := cluster.existing(name).get(name)):
            raise ServiceError(f"topic {name!r} cannot be found; check --name and the permissions")
        self._cluster, self._ends = cluster, cluster.ends(topic.partitions)
        self.through = Position.of(topic, self._ends)
        receipts = context.partitions_of(f"{name}.replayed")
        pieces = scan_kept(cluster, {}, cluster.ends(receipts)) if receipts else ()
        self._replayed = {key for records in pieces for key in records.keys()}  # noqa: SIM118

    def __iter__(self) -> Iterator[Letter]:
        return self.but(self._replayed)

    def but(self, ids: Iterable[bytes | None]) -> Iterator[Letter]:
        seen = set(ids)
        for records in scan_kept(self._cluster, {}, self._ends):
            for _, _, key, value, headers in originals(records):
                letter = _opened(key, value or b"", headers)
                if letter and letter.id.encode() not in seen:
                    seen.add(letter.id.encode())
                    yield letter


def count_left(cluster: Cluster, dead: Topic) -> int:
    """The letters that the last replay left, and the offsets that have come since."""
    left, name = _Left(), f"{dead.partitions[0].topic}.replayed"
    with closing(Log(cluster, Partition(name, 0))) as receipts:
        if cluster.existing(name) and (last := receipts.last(b"left")):
            left = unseal(CONTAINER, last.values()[0] or b"", _Left, f"topic {name!r}")
    starts, through = cluster.starts(dead.partitions), left.through.within(dead)
    since = {each: max(start, through.get(each, 0)) for each, start in starts.items()}
    still_kept = sum(lag_behind(since, starts).values())
    return min(left.letters, still_kept) + sum(lag_behind(cluster.ends(starts), since).values())


def _opened(key: bytes | None, value: bytes, headers: list[Header]) -> Letter | None:
    """None for a record that streamnb did not write."""
    found = dict(headers)  # The last of a name, in case the record had been a letter before.
    notes = [(found.get(name) or b"").decode(errors="replace") for name in NOTES]
    reason, message, topic, number, offset, cut = notes
    if not (topic and number.isdecimal() and offset.isdecimal()):
        return None
    origin = Partition(topic, int(number))
    # The value tells it from a record at the same place of a topic that was made again.
    id_ = hashlib.blake2b(f"{origin}:{offset}:".encode() + value, digest_size=10).hexdigest()
    own = [header for header in headers if header[0] not in NOTES]
    is_whole = not cut and reason != "unreadable_batch"
    size = int(cut) if cut.isdecimal() else len(value)
    return Letter(id_, reason, message, origin, int(offset), key, value, own, is_whole, size)


class Replay:
    """Takes the letters of `reasons`, or all. With `mended`, only those, with those values."""

    def __init__(
        self, context: Context, reasons: Sequence[str] = (), mended: dict[str, bytes] | None = None
    ) -> None:
        self._context, self._reasons, self._mended = context, reasons, mended
        self.sent, self._letters_by_id = Counter[str](), Counter[str]()  # The first is by topic.
        self.superseded = self.cut = self.left = 0

    def run(self, *, is_dry: bool) -> None:
        cluster, name = self._context.cluster, f"{self._context.names.dead}.replayed"
        letters = Letters(self._context)  # With a wrong name, it fails before a topic is made.
        if is_dry:
            for _ in self._plan(letters):
                pass
            return
        cluster.prepare({name: STATE})
        require_state_topic(cluster, name, is_single=True)
        # This fences any other replay, so only now can the receipts be trusted.
        with closing(cluster.writer(name)) as writer:
            letters, batch, size = Letters(self._context), [], 0
            for letter, settled in self._plan(letters):
                batch.append((letter, settled))
                if (size := size + len(letter.value) + _LEAST_BYTES) > BYTES_AT_ONCE:
                    self._commit(writer, letters, batch)
                    batch, size = [], 0
            self._commit(writer, letters, batch)

    def _plan(self, letters: Letters) -> Iterator[_Plan]:
        pairs, names = self._pairs(letters), self._context.names
        # A label may be from before its topic grew to match the events, for `partition_by`.
        keyed = letters.but(()) if self._context.partitions_of(names.join)[1:] else ()
        events = (it for it in keyed if self._is_event(it) and it.reason not in _UNREADABLE)
        homes = {it.key: it.origin.number for it in events if it.key}
        for letter in self._chosen(letters):
            settled, other = [letter.id], pairs.get(letter.id)
            was_readable = letter.reason not in _UNREADABLE and letter.size <= MAX_RECORD_BYTES
            if other and _is_default(letter):
                continue
            if other and _is_default(other):
                settled.append(other.id)
                letter = letter._replace(headers=[it for it in letter.headers if it != JOINED])
            elif other and not self._is_event(letter):
                letter = self._with_features_of(other, letter)
            elif self._is_event(letter) and (other or was_readable):
                letter = letter._replace(headers=[*dict([*letter.headers, JOINED]).items()])
            is_labelled = letter.origin.topic == names.labelled
            is_relabelled = letter.reason == "unknown_class" and self._mended
            if is_labelled and was_readable and not (letter.reason in _NO_LABEL or is_relabelled):
                letter = letter._replace(headers=[*dict([*letter.headers, JOINED]).items()])
            if letter.reason == "unmatched_label" and letter.key in homes:
                letter = letter._replace(origin=Partition(names.labels, homes[letter.key]))
            self.sent[letter.origin.topic] += 1
            self.superseded += len(settled) - 1
            self.left -= len(settled)
            yield letter, settled

    def _pairs(self, letters: Letters) -> dict[str, Letter]:
        """For each of an event's two letters, by its id, the other one."""
        labelled: dict[str, list[Letter]] = defaultdict(list)
        for letter in letters:
            self.left += 1
            is_joiners = DEFAULT_LABEL in letter.headers or REAL_LABEL in letter.headers
            if is_joiners and (found := self._read(letter)):
                is_sequel = found[0] in labelled and "replaces" in _document(letter)
                labelled[found[0]] = [*labelled[found[0]] * is_sequel, letter]
                self._letters_by_id[found[0]] += not is_sequel
        events = {}
        for letter in filter(self._is_event, self._chosen(letters) if labelled else ()):
            if (found := self._read(letter)) and found[0] in labelled:
                events[found[0]] = letter  # Of two that wait, the joiner too takes the later.
                self._letters_by_id[found[0]] += 1
        # A pair that was held becomes a letter only after its event may have been replayed.
        alone = {id_: it[0] for id_, it in labelled.items() if REAL_LABEL in it[0].headers}
        pairs: dict[str, Letter] = {}
        for letter in filter(self._is_event, letters.but(()) if alone.keys() - events else ()):
            if (found := self._read(letter)) and found[0] in alone and found[0] not in events:
                pairs[alone[found[0]].id] = letter
                self._letters_by_id[found[0]] += 1
        for id_, letter in events.items():
            pairs |= {letter.id: labelled[id_][-1]} | {it.id: letter for it in labelled[id_]}
        return pairs

    def _chosen(self, letters: Letters) -> Iterator[Letter]:
        self.cut = 0
        for letter in letters:
            if self._reasons and letter.reason not in self._reasons:
                continue
            if self._mended is None or letter.id in self._mended:
                value = self._mended[letter.id] if self._mended else letter.value
                if letter.is_whole or value != letter.value:
                    yield letter._replace(value=value)
                else:
                    self.cut += 1

    def _is_event(self, letter: Letter) -> bool:
        return letter.origin.topic == self._context.names.events

    def _read(self, letter: Letter) -> tuple[str, Event] | None:
        """The event, and the id by which the joiner knew it."""
        is_native = NATIVE in letter.headers or SOURCE_HEADER in dict(letter.headers)
        try:
            reader = self._context.reader.on(letter.origin.topic)
            event = reader.event(letter.value, letter.key, is_native=is_native)
            place = place_id(letter.origin, letter.offset)
            return id_text(place if event.id is None else event.id), event
        except Refused as refusal:
            if refusal.reason == "no_registry" and letter.reason not in _UNREADABLE:
                raise SettingsError(f"letter {letter.id} must be read first: {refusal}") from None
        return None

    def _with_features_of(self, event: Letter, labelled: Letter) -> Letter:
        """The mapping may have been mended since the joiner applied it."""
        source, target = self._read(event), self._read(labelled)
        if self._mended or not source or not target or self._letters_by_id[target[0]] > 2:
            return labelled
        document = _document(labelled) | {"features": source[1].features}
        return labelled._replace(value=json.encode(document))

    def _commit(self, writer: Writer, letters: Letters, batch: list[_Plan]) -> None:
        by_origin: dict[Partition, list[tuple[bytes, bytes | None, Headers]]] = defaultdict(list)
        for letter, _ in batch:
            by_origin[letter.origin].append((letter.value, letter.key, Headers.of(letter.headers)))
        for origin, some in by_origin.items():
            if not (topic := self._context.cluster.existing(name := origin.topic).get(name)):
                raise SettingsError(f"dead letters came from topic {name!r}, which cannot be found")
            writer.send(topic.beside(origin), Outgoing.of(*zip(*some, strict=True)))
        keys = [id_.encode() for _, settled in batch for id_ in settled]
        values = [b"1"] * len(keys) + [seal(CONTAINER, _Left(self.left, letters.through))]
        receipts = Partition(f"{self._context.names.dead}.replayed", 0)
        writer.send(receipts, Outgoing.of(values, [*keys, b"left"]))
        writer.commit({}, None)


def _document(letter: Letter) -> dict[str, object]:
    """Of a letter that the joiner wrote, and that has been read before."""
    return json.decode(letter.value, type=dict[str, object])


def _is_default(letter: Letter) -> bool:
    return DEFAULT_LABEL in letter.headers and not _document(letter).get("provisional")

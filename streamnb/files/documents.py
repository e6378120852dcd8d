"""JSON Lines and nested Parquet: one document per event, read through the topics' own mapper."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from streamnb.errors import Refused
from streamnb.events.documents import MAX_RECORD_BYTES, check_size, parse_json
from streamnb.events.mapping import FLAT, Event, FieldMap, Mapper
from streamnb.files.chunk import Chunk, Origin, rows_per_chunk
from streamnb.files.layout import no_such_column
from streamnb.files.names import find
from streamnb.files.options import FileOptions
from streamnb.files.source import Source
from streamnb.model.input.columns import Columns

Documents = list[tuple[int, object]]  # Each with its line.

_BLOCK = 2**20


def json_lines(source: Source, options: FileOptions, *, eager: bool) -> Iterator[Documents]:
    """If `eager`, whatever a pipe has delivered is handed on without waiting for more."""
    read = source.stream.read1 if eager else source.stream.read
    encoding = "utf-8-sig" if options.encoding == "utf-8" else options.encoding
    # Bytes that are not text pass through to `parse_json`, which refuses them on their own line.
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    decode = io.IncrementalNewlineDecoder(decoder, translate=True).decode
    number, rest, block = 0, "", b"start"
    while block:
        block = read(_BLOCK)
        *lines, rest = (rest + decode(block, not block) + ("" if block else "\n")).split("\n")
        documents: Documents = []
        try:
            for line in lines:
                number += 1
                if line.strip() and number > (options.skip or 0):
                    documents.append((number, _parsed(line)))
            if len(rest) > MAX_RECORD_BYTES:
                number += 1
                check_size(len(rest))
        except Refused as refusal:
            yield documents
            advice = "each line must hold one event (`jq -c '.[]'` turns an array into lines)"
            raise source.origin.error(number, f"{refusal}; {advice}") from None
        yield documents


def _parsed(line: str) -> object:
    document = parse_json(line.encode(errors="surrogateescape"))
    if not isinstance(document, dict):
        raise Refused("bad_shape", "this is not a JSON object")
    return document


def document_chunks(
    batches: Iterable[Documents],
    origin: Origin,
    options: FileOptions,
    mapping: FieldMap,
    *,
    labelled: bool,
) -> Iterator[Chunk]:
    mapper = None
    for documents in filter(None, batches):
        mapper = mapper or _mapper(documents[0][1], origin, options, mapping, labelled)
        events: list[tuple[int, Event]] = []
        names: dict[str, object] = {}
        for line, document in documents:
            try:
                event = mapper.event(document)
            except Refused as refusal:
                if events:
                    yield _chunk(origin, events, names)
                raise origin.error(line, refusal) from None
            events.append((line, event))
            names |= event.features
            if len(events) >= rows_per_chunk(len(names)):
                yield _chunk(origin, events, names)
                events, names = [], {}
        if events:
            yield _chunk(origin, events, names)


def _chunk(origin: Origin, numbered: Sequence[tuple[int, Event]], names: Iterable[str]) -> Chunk:
    lines, events = zip(*numbered, strict=True)
    columns = {name: [event.features.get(name) for event in events] for name in names}
    weights = [event.weight for event in events]
    return Chunk(
        origin,
        lines,
        Columns(columns, len(events)),
        ids=[event.id for event in events],
        labels=[event.label for event in events],
        weights=None if weights.count(None) == len(weights) else weights,
        fields=[event.fields for event in events] if events[0].fields else None,
    )


def _mapper(
    first: object, origin: Origin, options: FileOptions, mapping: FieldMap, labelled: bool
) -> Mapper:
    """The first document shows whether the events are flat, and how their keys are spelled."""
    assert isinstance(first, dict)

    def path(name: str) -> str:
        key = find(name, first)
        return re.sub(r"[.\[\\]", r"\\\g<0>", key) if key else name

    holder = mapping.features
    if holder == FieldMap().features:
        key = find(str(holder), first)
        holder = path(key) if key and isinstance(first[key], dict) else FLAT
    weight = options.weight or (mapping.weight if holder == FLAT else mapping.weight_path)
    mapper = Mapper(
        msgspec.structs.replace(
            mapping,
            id=path(mapping.id),
            id_from_key=False,
            label=path(options.label or mapping.label),
            weight=weight and path(weight),
            features=holder,
            aliases={},  # The reader applies them, to every format.
        )
    )
    if labelled:
        _check_named(mapper, first, origin, options, mapping)
    return mapper


def _check_named(
    mapper: Mapper,
    first: dict[str, object],
    origin: Origin,
    options: FileOptions,
    mapping: FieldMap,
) -> None:
    try:
        event = mapper.event(first)
    except Refused:
        return  # It is refused again, with its line.
    label = options.label or mapping.label
    if event.label is None and find(label, first) is None:
        raise no_such_column(origin, label, "label", list(first))
    if options.weight and event.weight is None and find(options.weight, first) is None:
        raise no_such_column(origin, options.weight, "weight", list(first))

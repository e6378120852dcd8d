"""The shape in which streamnb writes events itself."""

import msgspec

from streamnb.jit import Flags
from streamnb.transport.outgoing import Headers
from streamnb.transport.records import Partition, Records


class NativeEvent(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    id: object = None
    features: object
    label: object = None
    weight: object = None
    provisional: bool = False  # Whether its real label may yet follow.
    replaces: str | None = None  # The provisional label that it had.
    replaces_weight: object = None  # The weight that it had then, if that was another.
    keys: str | None = None  # For the enricher's rates, as `carried_keys` gives them.
    arrived: int | None = None  # For those too: when the label came, in milliseconds.


encode_event = msgspec.json.Encoder().encode

NATIVE = b"streamnb.native", b"1"  # A header: the user's mapping does not apply to this record.
NATIVE_HEADERS = Headers.of([NATIVE])
# Headers by which a replay of dead letters avoids having an event learned twice.
REAL_LABEL, DEFAULT_LABEL = (b"streamnb.label", b"real"), (b"streamnb.label", b"default")
EARLY = b"streamnb.early", b"1"  # On those too, while `Lags.are_early`.
_LABEL_SIZES = [len(Headers.of([each]).encoded) for each in (REAL_LABEL, DEFAULT_LABEL)]
# On an event that the joiner has had before, or a labelled one that the enricher has.
JOINED = b"streamnb.joined", b"1"
TRACE = b"traceparent"  # The header that an event passes on to its copy and its posterior.


def label_kinds(records: Records) -> list[Flags]:
    """Which records have the joiner's real label, and which its default. Their sizes differ."""
    sizes = records.find_header(REAL_LABEL[0])[:, 1]
    return [sizes == size for size in _LABEL_SIZES]


def place_id(partition: Partition, offset: int) -> str:
    """The id of an event that came without one."""
    return f"{partition}:{offset}"

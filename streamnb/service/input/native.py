"""The shape in which streamnb writes events itself."""

import msgspec


class NativeEvent(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    id: object = None
    features: object
    label: object = None
    weight: object = None


encode_event = msgspec.json.Encoder().encode

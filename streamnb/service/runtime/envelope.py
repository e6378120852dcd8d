"""Stored state as JSON that names its format and carries a checksum."""

import zlib
from typing import TypeVar

import msgspec

from streamnb.errors import ModelFileError

_T = TypeVar("_T")


class _Envelope(msgspec.Struct):
    format: int
    crc32: int = 0
    content: msgspec.Raw = msgspec.Raw()


def seal(content: object, format_version: int) -> bytes:
    encoded = msgspec.json.encode(content)
    return msgspec.json.encode(_Envelope(format_version, zlib.crc32(encoded), msgspec.Raw(encoded)))


def unseal(value: bytes, kind: type[_T], newest_format: int, what: str) -> _T:
    try:
        envelope = msgspec.json.decode(value, type=_Envelope)
        if envelope.format > newest_format:
            raise ModelFileError(
                f"{what} has format {envelope.format}, and this streamnb reads up to format "
                f"{newest_format}; upgrade streamnb"
            )
        if envelope.format < 1 or zlib.crc32(envelope.content) != envelope.crc32:
            raise ModelFileError(f"{what} is damaged: it fails its checksum")
        return msgspec.json.decode(envelope.content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ModelFileError(f"{what} is damaged: {error}") from None

"""A registry's Protobuf schema, and the files that it imports, as descriptors.

A registry gives a file as `.proto` text, or as the Base64 of its descriptor if a producer stored it
so. Text goes through Google's own compiler, which grpcio-tools brings. Confluent's registry parses
with another, and so gives some text that Google's must be helped to read.
"""

import base64
import binascii
import importlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import grpc_tools  # noqa: F401  Its absence must name the extra, and not refuse the events.
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool

from streamnb.errors import ServiceError

_OWN_NAME = "streamnb-schema.proto"
_IMPORT = re.compile(r"""\bimport\s+(?:public\s+|weak\s+)?["']([^"']+)["']""")
# Serialisers do not register these, since every registry client is expected to have them.
_GOOGLES = re.compile(r"google/(?:protobuf|type)/\w+(?=\.proto\Z)", re.ASCII)
_DECIMAL = """syntax = "proto3"; package confluent.type;
    message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }"""
_VARIANT = """syntax = "proto3"; package confluent.type;
    message Variant { bytes metadata = 1; bytes value = 2; }"""
_META = """syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";
    message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3;
        repeated Rule rules = 4; }
    message Rule { string name = 1; string doc = 2; string expr = 3; string sql = 4; }
    extend google.protobuf.FileOptions { Meta file_meta = 1088; }
    extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
    extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
    extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
    extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }"""
_CONFLUENTS = {
    "confluent/meta.proto": _META,
    "confluent/type/decimal.proto": _DECIMAL,
    "confluent/type/variant.proto": _VARIANT,
    # As the Python client used to call it.
    "confluent/types/decimal.proto": 'import public "confluent/type/decimal.proto";',
}
_META_OPTION = re.compile(r"\(\s*\.?(?=confluent\.\w+_meta\s*\))")
_MAP_ENTRY = re.compile(r"\boption\s+map_entry\s*=\s*true\s*;")
# A reserved name that marks a map's entry: one that the text spells out, or one that it does not.
_WRITTEN, UNWRITTEN = "streamnb_written", "streamnb_unwritten"


def load(text: str, imports: Mapping[str, str]) -> tuple[FileDescriptorProto, DescriptorPool]:
    """The file with the messages, and its pool. Raises what the library does for a bad schema."""
    sources = {**_CONFLUENTS, **imports, _OWN_NAME: text}
    pool, files, begun = DescriptorPool(), FileDescriptorSet(), set()

    def add(name: str) -> None:
        """Adds a file after its imports. An unknown one is left for the library to name."""
        if name in begun:
            return
        begun.add(name)
        file = _googles(name) or _serialised(sources.get(name, ""))
        if file is None and name not in sources:
            return
        source = _for_protoc(sources[name]) if file is None else ""
        for each in _IMPORT.findall(source) if file is None else file.dependency:
            add(each)
        file = file or _compiled(source, files)
        file.name = name
        pool.Add(file)
        files.file.append(file)

    add(_OWN_NAME)
    by_name, file = {each.name: each for each in files.file}, files.file[-1]
    # A file with no message of its own may stand for the one that it imports publicly.
    while not file.message_type and len(file.public_dependency) == 1:
        file = by_name[file.dependency[file.public_dependency[0]]]
    return file, pool


def _for_protoc(text: str) -> str:
    """Confluent's text spells out a map's entry, and uses its own options without their import."""
    text, options = _META_OPTION.subn("(.", text)
    if options and "confluent/meta.proto" not in _IMPORT.findall(text):
        text += '\nimport "confluent/meta.proto";'
    return _MAP_ENTRY.sub(f'reserved "{_WRITTEN}";', text)


def _mark_entries(messages: Iterable[DescriptorProto]) -> None:
    for message in messages:
        if message.options.map_entry:
            message.reserved_name.append(UNWRITTEN)
        elif _WRITTEN in message.reserved_name:
            message.options.map_entry = True
        _mark_entries(message.nested_type)


def _googles(name: str) -> FileDescriptorProto | None:
    if not (stem := _GOOGLES.match(name)):
        return None
    try:
        module = importlib.import_module(stem[0].replace("/", ".") + "_pb2")
    except ModuleNotFoundError:
        return None
    return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)


def _serialised(text: str) -> FileDescriptorProto | None:
    try:
        data = base64.b64decode(text.encode(), validate=True)
    except binascii.Error:
        return None
    return FileDescriptorProto.FromString(data) if data else None


def _compiled(text: str, imports: FileDescriptorSet) -> FileDescriptorProto:
    """In a process of its own, since the compiler prints its errors rather than return them."""
    with tempfile.TemporaryDirectory(prefix="streamnb-") as folder:
        Path(folder, _OWN_NAME).write_bytes(text.encode())
        Path(folder, "imports").write_bytes(imports.SerializeToString())
        options = ["-I.", "--descriptor_set_in=imports", "--descriptor_set_out=out", _OWN_NAME]
        command = [sys.executable, "-m", "grpc_tools.protoc", *options]
        done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        if done.returncode and _OWN_NAME.encode() in done.stderr:
            raise ValueError(" ".join(done.stderr.decode(errors="replace").split())[:500])
        if done.returncode:
            raise ServiceError(f"the Protobuf compiler does not run: {done.stderr[-500:]!r}")
        file = FileDescriptorSet.FromString(Path(folder, "out").read_bytes()).file[0]
    _mark_entries(file.message_type)
    return file

"""Protobuf messages from `.proto` text, and the fast way through a binary format."""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from streamnb.events.mapping import NATIVE
from streamnb.events.scanner import Scanner
from streamnb.service.input.reading import EventReader
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Outgoing


def message_classes(files):
    """Compiles files, by name, and returns the function from a message's name to its class."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        options = ["-I.", "--include_imports", "--descriptor_set_out=out", *files]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", *options], cwd=folder, check=True
        )
        compiled = descriptor_pb2.FileDescriptorSet.FromString(Path(folder, "out").read_bytes())
    pool = descriptor_pool.DescriptorPool()
    for file in compiled.file:
        pool.Add(file)
    return lambda name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def protobuf_serializer(client, kind, topic="topic"):
    """Registers the class `kind`, and returns the function from its fields to bytes."""
    serialize = ProtobufSerializer(kind, client)
    return lambda event: serialize(kind(**event), SerializationContext(topic, MessageField.VALUE))


def read_quickly(parser, values):
    """Which values fit, and their documents."""
    reader = EventReader(NATIVE, parser.parse, parser.as_json)
    scan = reader.scan(Scanner([()]), as_records(Outgoing.of(values)))
    return scan.fits, scan.values(())


def assert_both_ways_agree(parser, values):
    """Returns which values fit. NaN and null are both missing."""
    fits, documents = read_quickly(parser, values)
    for value, is_read, document in zip(values, fits, documents, strict=True):
        if is_read:
            assert document == msgspec.json.decode(msgspec.json.encode(parser.parse(value)))
    return fits


def damaged(values, count):
    """Each with a few bytes changed after its schema id."""
    draw, results = random.Random(0), []
    for value in draw.choices(values, k=count):
        at = draw.randrange(5, len(value))
        noise = draw.choice([draw.randbytes(draw.randrange(3)), b"\xff" * 9 + b"\x01", b"\x01"])
        results.append(value[:at] + noise + value[at + draw.choice([0, 1, len(noise)]) :])
    return results

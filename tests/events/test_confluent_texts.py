"""Schemas in the form in which Confluent's registry prints them, and Java's message indexes.

The forms are those of its `ProtobufSchemaTest.java` and of what Kafka Connect's converter
registered in redpanda-data/console#1184. The bytes come from Google's library.
"""

import pytest
from confluent_kafka.schema_registry.confluent import meta_pb2

from streamnb.events import descriptors
from streamnb.events.framed import FramedParser, Schema
from tests.events.test_avro import HEADER
from tests.harness.formats import assert_both_ways_agree, message_classes

pytestmark = pytest.mark.slow

SOURCE = """syntax = "proto3"; package shop;
    message Order { map<string, double> prices = 1; message Line { int32 count = 1; }
                    message Note { string text = 1; } }"""
FROM_A_DESCRIPTOR = """syntax = "proto3";
package shop;

message Order {
  repeated .shop.Order.PricesEntry prices = 1;

  message PricesEntry {
    option map_entry = true;
  \n    string key = 1;
    double value = 2;
  }
  message Line {
    int32 count = 1;
  }
  message Note {
    string text = 1;
  }
}
"""
FROM_CONNECT = """syntax = "proto3";
package shop.dbo.Rooms;

import "confluent/type/decimal.proto";

message Value {
  int32 floor = 1 [(confluent.field_meta) = {
    params: [
      {
        key: "connect.type",
        value: "int16"
      }
    ]
  }];
  confluent.type.Decimal price = 2 [(confluent.field_meta) = {
    params: [
      {
        value: "38",
        key: "precision"
      },
      {
        value: "2",
        key: "scale"
      }
    ]
  }];
}
"""


@pytest.fixture(scope="module")
def kinds():
    return message_classes({"order.proto": SOURCE})


def read(text, indexes, payload, **imports):
    names = [f"{name}.proto" for name in imports]
    parser = FramedParser(lambda _: Schema("PROTOBUF", [*imports.values(), text], names))
    value = HEADER + bytes(2 * n for n in (len(indexes), *indexes)) + payload
    assert_both_ways_agree(parser, [value])
    return parser.parse(value)


def test_a_map_whose_entry_is_spelled_out_is_a_map(kinds):
    order = kinds("shop.Order")(prices={"tea": 2.5}).SerializeToString()
    assert read(FROM_A_DESCRIPTOR, [], order) == {"prices": {"tea": 2.5}}
    outer = 'syntax = "proto3"; import "order.proto"; message Outer { shop.Order order = 1; }'
    found = read(outer, [], bytes([10, len(order)]) + order, order=FROM_A_DESCRIPTOR)
    assert found == {"order": {"prices": {"tea": 2.5}}}


@pytest.mark.parametrize(
    ("text", "index", "name"),
    [(FROM_A_DESCRIPTOR, 1, "Line"), (SOURCE, 0, "Line"), (SOURCE, 1, "Note"), (SOURCE, 2, "Note")],
    ids=["entry written", "normalised", "second", "counted as Python does"],
)
def test_indexes_count_the_messages_that_the_text_has(kinds, text, index, name):
    fields = {"Line": {"count": 3}, "Note": {"text": "a"}}[name]
    payload = kinds(f"shop.Order.{name}")(**fields).SerializeToString()
    assert read(text, [0, index], payload) == fields


def test_a_table_with_a_smallint_and_a_decimal_is_read():
    row = b"\x08\x07" + b"\x12\x06\x0a\x02\x04\xd2\x18\x02"
    assert read(FROM_CONNECT, [], row) == {"floor": 7, "price": 12.34}


def test_rules_variants_and_both_names_of_the_decimal_are_known():
    # The benchmarks' peer holds confluent-kafka at a version that lacks it.
    variant_pb2 = pytest.importorskip("confluent_kafka.schema_registry.confluent.type.variant_pb2")
    text = """syntax = "proto3";
        import "confluent/meta.proto"; import "confluent/type/variant.proto";
        import "confluent/type/decimal.proto"; import "confluent/types/decimal.proto";
        message Event {
          confluent.type.Variant payload = 1 [(confluent.field_meta) = {
            rules: [{name: "check", expr: "true"}]
          }];
        }"""
    _, pool = descriptors.load(text, {})
    for theirs in (meta_pb2.Meta, meta_pb2.Rule, variant_pb2.Variant):
        kinds = theirs.DESCRIPTOR, pool.FindMessageTypeByName(theirs.DESCRIPTOR.full_name)
        assert len({tuple((it.name, it.number, it.type) for it in k.fields) for k in kinds}) == 1


def test_a_file_that_only_imports_publicly_stands_for_that_import(kinds):
    order = kinds("shop.Order")(prices={"tea": 2.5}).SerializeToString()
    text = 'syntax = "proto3";\n\nimport public "order.proto";\n'
    assert read(text, [], order, order=SOURCE) == {"prices": {"tea": 2.5}}

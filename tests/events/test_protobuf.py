"""Bytes from Confluent's serializer, read with a schema as text and as a descriptor."""

import base64
import math
import random
import sys

import pytest
from confluent_kafka.schema_registry.confluent import meta_pb2

from streamnb.errors import SettingsError
from streamnb.events import descriptors
from streamnb.events.framed import FramedParser, Schema
from tests.events.test_avro import HEADER, refusal
from tests.harness.formats import (
    assert_both_ways_agree,
    damaged,
    message_classes,
    protobuf_serializer,
)
from tests.harness.registries import mock_registry

INTEGERS = {
    **dict.fromkeys(["int32", "sint32", "sfixed32"], (-(2**31), 2**31)),
    **dict.fromkeys(["int64", "sint64", "sfixed64"], (-(2**63), 2**63)),
    **dict.fromkeys(["uint32", "fixed32"], (0, 2**32)),
    **dict.fromkeys(["uint64", "fixed64"], (0, 2**63)),
}
ITEM = """syntax = "proto2"; package shop;
    message Item { optional float price = 1 [default = 5]; repeated sint32 sizes = 2; }"""
PAYMENT = f"""syntax = "proto3"; package shop;
    import "item.proto";
    import "google/protobuf/timestamp.proto";
    import "google/protobuf/wrappers.proto";
    import "google/protobuf/duration.proto";
    message First {{ string name = 1; }}
    message Outer {{
      message Payment {{
        enum Channel {{ WEB = 0; SHOP = 2; }}
        string text = 3;
        double amount = 1;
        optional double distance = 2;
        Channel channel = 4;
        bool fraud = 5;
        bytes blob = 6;
        oneof payer {{ string card = 7; int32 account = 8; }}
        repeated Item items = 9;
        repeated double scores = 10;
        map<string, Item> by_name = 11;
        map<int32, bool> by_number = 12;
        google.protobuf.Timestamp time = 13;
        google.protobuf.Int32Value age = 14;
        google.protobuf.Duration wait = 15;
        Payment refund_of = 16;
        {" ".join(f"{kind} a_{kind} = {n};" for n, kind in enumerate(INTEGERS, 3000))}
      }}
    }}"""
FILES = {"item.proto": ITEM, "payment.proto": PAYMENT}


@pytest.fixture(scope="module")
def kinds():
    return message_classes(FILES)


@pytest.fixture(scope="module")
def write(kinds):
    return protobuf_serializer(mock_registry(), kinds("shop.Outer.Payment"))


@pytest.fixture(scope="module", params=["text", "descriptor"])
def parser(request, kinds):
    texts = [ITEM, PAYMENT]
    if request.param == "descriptor":
        files = [kinds(name).DESCRIPTOR.file for name in ("shop.Item", "shop.First")]
        texts = [base64.b64encode(file.serialized_pb).decode() for file in files]
    return FramedParser(lambda _: Schema("PROTOBUF", texts, ["item.proto"]))


def for_text(text):
    return FramedParser(lambda _: Schema("PROTOBUF", [text]))


def test_a_field_that_is_left_out_is_zero_unless_its_absence_can_be_told(parser, write):
    assert parser.parse(write({"items": [{}]})) == {
        "text": "",
        "amount": 0.0,
        "channel": "WEB",
        "fraud": False,
        "blob": "",
        "items": [{"sizes": []}],
        "scores": [],
        "by_name": {},
        "by_number": {},
        **{f"a_{kind}": 0 for kind in INTEGERS},
    }


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ("distance", 0.0, 0.0),
        ("channel", "SHOP", "SHOP"),
        ("channel", 7, 7),
        ("blob", b"\xff\x00", "/wA="),
        ("by_number", {-3: True}, {"-3": True}),
        ("time", {"seconds": 86_400, "nanos": 5 * 10**8}, "1970-01-02T00:00:00.500Z"),
        ("age", {"value": 0}, 0),
        ("wait", {"seconds": 90, "nanos": 5 * 10**8}, 90.5),
        ("a_uint64", 2**64 - 1, 2**64 - 1),
    ],
)
def test_every_type_becomes_a_json_value(parser, write, field, value, expected):
    assert parser.parse(write({field: value}))[field] == expected
    assert_both_ways_agree(parser, [write({field: value})])


def test_the_fast_way_reads_every_type_as_the_library_does(parser, write):
    draw, values = random.Random(0), []
    for _ in range(300):
        item = {"price": draw.random(), "sizes": [-1, 300][: draw.randrange(3)]}
        time = {"seconds": draw.randrange(-62 * 10**9, 25 * 10**10) // draw.choice([1, 100])}
        fields = {
            "text": "".join(draw.choices('a"\\\n\0\x01é😀,', k=draw.randrange(12))),
            "amount": draw.choice([draw.gauss(), math.nan]),
            "distance": 0.0,
            "channel": "SHOP",
            "fraud": True,
            "age": {"value": -4},
            "blob": draw.randbytes(draw.randrange(6)),
            **draw.choice([{"card": "c"}, {"account": 0}]),
            "items": [item, {}],
            "scores": [1.5, 0.0],
            "by_name": {"": {}, "é": item},
            "by_number": {0: False, -7: True},
            "time": time | {"nanos": draw.randrange(1000) * 1000 ** draw.randrange(3)},
            **{f"a_{k}": draw.choice([low, high - 1, 1]) for k, (low, high) in INTEGERS.items()},
        }
        values.append(write({name: it for name, it in fields.items() if draw.random() < 0.7}))
    assert assert_both_ways_agree(parser, values).all()
    assert 200 < assert_both_ways_agree(parser, damaged(values, 5000)).sum() < 4000


def test_fields_in_another_order_mean_what_the_library_says(parser, write):
    def joined(*parts):
        return write({}) + b"".join(write(each).removeprefix(write({})) for each in parts)

    values = [
        joined({"scores": [1]}, {"card": "as Go writes a oneof"}),
        joined({"card": "a"}, {"account": 1}),
        joined({"amount": 1}, {"amount": 2}),
        write({"refund_of": {"refund_of": {}}}),
    ]
    assert assert_both_ways_agree(parser, values).tolist() == [True, False, False, True]
    assert parser.parse(values[2])["amount"] == 2


def test_indexes_pick_the_message(parser, kinds, write):
    first = protobuf_serializer(mock_registry(), kinds("shop.First"))({"name": "a"})
    assert (first[5:6], write({})[5:]) == (b"\0", b"\x04\x02\0")
    values = [first, write({"amount": 1}), first[:5] + b"\x02\0" + first[6:]]
    assert assert_both_ways_agree(parser, values).all()
    assert parser.parse(first) == parser.parse(values[2]) == {"name": "a"}


@pytest.mark.parametrize(
    "payload", [b"", b"\x02", b"\x02\x08", b"\x01", b"\xfe" * 99, b"\0\x0a\x05a"]
)
def test_bytes_that_do_not_fit_are_refused(parser, payload):
    assert refusal(parser.parse, HEADER + payload).reason == "bad_protobuf"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [("message {", "Expected message name"), ('import "gone.proto";', "gone.proto"), ("AAAA", "")],
)
def test_a_bad_schema_refuses_its_events_with_the_cause(text, cause):
    refused = refusal(for_text(text).parse, HEADER + b"\0")
    assert (refused.reason, cause in refused.message) == ("bad_schema", True)


@pytest.mark.slow
def test_confluents_and_googles_own_files_need_no_reference():
    parser = for_text("""syntax = "proto3";
        import "confluent/meta.proto"; import "confluent/type/decimal.proto";
        import "google/type/date.proto";
        message Row {
          confluent.type.Decimal amount = 1 [(confluent.field_meta) = {
            params: [{key: "scale", value: "2"}]}];
          google.type.Date day = 2;
        }""")
    value = HEADER + b"\0" + b"\x0a\x06\x0a\x02\x04\xd2\x18\x02" + b"\x12\x02\x10\x03"
    assert parser.parse(value) == {"amount": 12.34, "day": {"year": 0, "month": 3, "day": 0}}
    ours = descriptors.load('import "confluent/meta.proto";', {})[1].FindFileByName(
        "confluent/meta.proto"
    )
    assert {name: it.number for name, it in ours.extensions_by_name.items()} == {
        name: it.number for name, it in meta_pb2.DESCRIPTOR.extensions_by_name.items()
    }


def test_without_the_library_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.protobuf", None)
    monkeypatch.delitem(sys.modules, "streamnb.events.protobuf", raising=False)
    with pytest.raises(SettingsError, match=r"is not installed.*\[protobuf\]"):
        for_text(PAYMENT).parse(HEADER + b"\0")


def test_an_import_may_have_any_name():
    imports = {"schema.proto": 'syntax = "proto3"; message Inner { int32 n = 1; }'}
    text = 'syntax = "proto3"; import "schema.proto"; message Outer { Inner inner = 1; }'
    _, pool = descriptors.load(text, imports)
    assert pool.FindMessageTypeByName("Outer").fields[0].message_type.name == "Inner"

"""Envelopes as Kafka Connect's JsonConverter writes them."""

import base64
import json
import tomllib

import numpy as np
import pytest

from streamnb.events.documents import parse_json
from streamnb.events.mapping import key_id
from streamnb.events.scanner import Scanner
from tests.events.test_scanner import scanned
from tests.harness.driver import Driver
from tests.harness.manual import blocks

CONNECT, DEBEZIUM = "org.apache.kafka.connect.data.", "io.debezium."
VARIABLE = {
    "type": "struct",
    "name": DEBEZIUM + "data.VariableScaleDecimal",
    "fields": [{"type": "int32", "field": "scale"}, {"type": "bytes", "field": "value"}],
}


def decimal(scale):
    return {"type": "bytes", "name": CONNECT + "Decimal", "parameters": {"scale": str(scale)}}


def count(name):
    return {"type": "int64", "name": name}


def envelope(kind, value):
    schema = {"type": "struct", "fields": [kind | {"field": "x"}]}
    return json.dumps({"schema": schema, "payload": {"x": value}}).encode()


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (decimal(2), "BNI=", 12.34),
        (decimal(2), "+y4=", -12.34),
        (decimal(0), "EAAAAAAAAAE=", 2**60 + 1),
        (decimal(-2), "Bw==", 700),
        (decimal(2), 12.34, 12.34),  # With decimal.format=NUMERIC.
        (decimal(2), None, None),
        (decimal(2), "not Base64", "not Base64"),
        (decimal(10**9), "Bw==", "Bw=="),
        (VARIABLE, {"scale": 3, "value": "BNI="}, 1.234),
        (count(CONNECT + "Date"), 31, "1970-02-01"),
        (count(DEBEZIUM + "time.Date"), -1, "1969-12-31"),
        (count(DEBEZIUM + "time.Date"), 2**31 - 1, 2**31 - 1),
        (count(CONNECT + "Timestamp"), 1500, "1970-01-01T00:00:01.500"),
        (count(DEBEZIUM + "time.Timestamp"), 1529476623000, "2018-06-20T06:37:03.000"),
        (count(DEBEZIUM + "time.MicroTimestamp"), 1529476623000001, "2018-06-20T06:37:03.000001"),
        (count(DEBEZIUM + "time.NanoTimestamp"), 10**9 + 2, "1970-01-01T00:00:01.000000002"),
        (count(DEBEZIUM + "time.MicroTime"), 3_600_000_000, 3_600_000_000),
        ({"type": "array", "items": decimal(1)}, ["Bw==", None], [0.7, None]),
        ({"type": "map", "keys": {}, "values": decimal(1)}, {"a": "Bw=="}, {"a": 0.7}),
        ({"type": "bytes"}, "BNI=", "BNI="),
        ({"no": "type"}, "BNI=", "BNI="),
    ],
)
def test_both_ways_decode_a_logical_type(kind, value, expected):
    record, path = envelope(kind, value), ("payload", "x")
    assert parse_json(record)["payload"] == {"x": expected}
    scan = scanned(Scanner([path]), [record, b'{"payload": {"x": "BNI="}}'])
    assert scan.values(path) == [expected, "BNI="]


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (envelope({"type": "int32"}, 1001), "1001"),
        (envelope(decimal(0), "A+k="), "1001"),
        (b'{"schema": {"type": "string"}, "payload": "a"}', "a"),
        (b'"a"', "a"),
        (b'{"id": null}', None),
        (b"{0f8fad5b}", "{0f8fad5b}"),
    ],
)
def test_a_key_in_json_gives_the_id_inside(key, expected):
    assert key_id(key) == expected


def test_the_manuals_change_topic():
    page, random = "docs/change-topics.md", np.random.default_rng(0)
    (insert, shown), (config,) = map(json.loads, blocks(page, "json")), blocks(page, "toml")
    row = insert["payload"]["after"]

    def change(op, after):
        return insert | {"payload": {"op": op, "after": after}}

    reviews = []
    for number in range(400):
        is_fraud = number % 4 == 0
        cents = int(random.lognormal(11.4 if is_fraud else 8, 0.4))
        review = {
            "amount": base64.b64encode(cents.to_bytes(4)).decode(),
            "created": row["created"] + int(random.integers(-(10**12), 10**12)),
            "outcome": "fraud" if is_fraud else "fine",
        }
        reviews.append(change("c", row | review))
    with Driver(**tomllib.loads(config)) as driver:
        driver.send("labelled", [*reviews, change("d", None)])
        driver.settle()
        changes = [insert, change("u", row | {"amount": "BNI="}), change("d", None), None]
        driver.send("events", changes, keys=[b'{"id":1001}'] * 4)
        driver.settle()
        (inserted, updated), dead = driver.read_json("posteriors"), driver.read("dead")
    assert list(inserted) == list(shown)
    assert all(inserted[key] == shown[key] for key in ("id", "prediction", "fields"))
    assert (updated["prediction"], updated["fields"]) == ("fine", {"op": "u", "amount": 12.34})
    assert [each["streamnb.reason"] for _, each in dead] == ["missing_label", "no_features"]

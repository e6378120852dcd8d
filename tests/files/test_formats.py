import gzip
import io
import json
from functools import partial

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamnb import InputError
from streamnb.events.documents import parse_json
from streamnb.events.mapping import FieldMap, Mapper
from streamnb.model.engine import Engine
from streamnb.model.options import Options

FLAT = [
    {"id": f"e{n}", "weight": n / 7, "city": "ab"[n % 2] * (n % 3), "label": n % 2}
    | ({"count": n} if n > 4 else {})
    for n in range(12)
]
NESTED = [
    {"tx": {"ref": "t1", "items": [{"price": 9.5}], "geo": "NL"}, "outcome": "CB", "w": 2},
    {"tx": {"ref": "t2", "items": [], "geo": "DE"}, "outcome": "ok", "w": 1},
]
MAPPING = FieldMap(
    id="tx.ref",
    label="outcome",
    weight="w",
    features={"price": "tx.items[0].price", "country": "tx.geo"},
    aliases={"CB": "fraud"},
    passthrough={"where": "tx.geo"},
)


def lines(documents):
    return "".join(json.dumps(document) + "\n" for document in documents)


def native(row):
    features = {name: value for name, value in row.items() if name not in ("id", "label")}
    return {"id": row["id"], "features": features, "label": row["label"]}


@pytest.fixture
def saved(tmp_path):
    def save(documents, kind, select="*"):
        source, target = tmp_path / "source.json", tmp_path / "saved"
        source.write_text(lines(documents))
        with duckdb.connect() as db:
            db.execute(f"COPY (SELECT {select} FROM '{source}') TO '{target}' (FORMAT {kind})")
        return target.read_bytes()

    return save


def learned(batches):
    engine = Engine(Options())
    for batch in batches:
        assert not engine.learn(*batch)
    return engine.to_bytes()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("shape", [dict, native])
@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_every_format_teaches_what_the_topic_would(chunks, saved, kind, shape, pack):
    found = chunks(pack(saved(map(shape, FLAT), kind)))
    expected = learned([([native(row)["features"] for row in FLAT], [r["label"] for r in FLAT])])
    assert learned((chunk.features, chunk.labels) for chunk in found) == expected
    assert [each for chunk in found for each in chunk.ids] == [row["id"] for row in FLAT]


def test_rows_sent_as_json_teach_what_the_columns_do(chunks):
    text = "x;y;city;label\n0,1;NA;NA;a\n1e-7;-0; b ;b\n;12345678901234567890;?;a\n3;4;007;b\n"
    [chunk] = chunks(text)
    sent = [parse_json(json.dumps(row, allow_nan=False).encode()) for row in chunk.rows()]
    assert learned([(sent, chunk.labels)]) == learned([(chunk.features, chunk.labels)])


@pytest.mark.parametrize("kind", ["json", "parquet", "csv"])
def test_one_mapping_serves_files_and_topics(chunks, saved, kind):
    paths = 'tx.ref "tx.ref", tx.items[1].price "tx.items.0.price", tx.geo "TX.Geo", outcome, w'
    [chunk] = chunks(saved(NESTED, kind, paths if kind == "csv" else "*"), MAPPING)
    on_topic = [Mapper(MAPPING).event(document) for document in NESTED]
    assert chunk.rows() == [{"price": 9.5, "country": "NL"}, {"country": "DE"}]
    assert chunk.ids == [event.id for event in on_topic] == ["t1", "t2"]
    assert chunk.labels == [event.label for event in on_topic] == ["fraud", "ok"]
    assert chunk.weights == [event.weight for event in on_topic]
    assert list(chunk.fields) == [event.fields for event in on_topic]


def test_a_table_may_name_its_columns_after_the_mapped_features(events):
    assert events("price,country,outcome,w\n2,NL,CB,1\n", MAPPING) == [
        ({"price": 2.0, "country": "NL"}, "fraud")
    ]
    with pytest.raises(InputError, match=r"no column 'tx.geo' for the feature 'country'"):
        events("price,outcome,w\n2,CB,1\n", MAPPING)


def test_flattened_native_events_are_native_events(chunks):
    [chunk] = chunks("id,features.x,note,weight,label\ne1,2,hi,3,a\n")
    assert (chunk.ids, chunk.rows(), chunk.weights) == (["e1"], [{"x": 2.0}], [3.0])


@pytest.mark.parametrize(
    "content", ["x,weight,label\n1,70,a\n", '{"x": 1, "weight": 70, "label": "a"}']
)
def test_a_column_called_weight_is_a_measurement_unless_told(chunks, content):
    for [chunk] in (chunks(content), chunks(content, FieldMap(features="."))):
        assert (chunk.rows(), chunk.weights) == ([{"x": 1.0, "weight": 70.0}], [])
    for [chunk] in (chunks(content, weight="Weight"), chunks(content, FieldMap(weight="weight"))):
        assert (chunk.rows(), chunk.weights) == ([{"x": 1.0}], [70.0])


def test_events_without_ids_are_numbered(chunks):
    [chunk] = chunks("x\n\n5\n6\n", labelled=False)
    assert (chunk.ids, list(chunk.lines)) == ([1, 2], [3, 4])


def test_parquet_types_become_what_json_would_hold(events, saved):
    select = (
        "1.25::DECIMAL(5, 2) d, DATE '2024-01-31' AS day, true b, 'NaN'::DOUBLE n, 7::UTINYINT i, "
        "TIMESTAMPTZ '2024-01-31 10:00:00+02' t, 0 __index_level_0__, 'a' AS label"
    )
    features = {"d": 1.25, "day": "2024-01-31", "b": True, "i": 7, "t": "2024-01-31 08:00:00+00"}
    assert events(saved([{"x": 1}], "parquet", select)) == [(features, "a")]


def test_json_lines_may_be_saved_on_windows(events):
    text = '\ufeff{"x": 1, "Kind": "é"}\r\n\r\n{"x": "2", "Kind": 1.0}'
    expected = [({"x": 1.0}, "é"), ({"x": 2.0}, "1")]
    assert events(text, label="kind") == expected
    assert events(text[1:].encode("utf-16"), label="kind", encoding="utf-16") == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"x": ', "one JSON object"),
        (b"[1]", "not a JSON object"),
        (b'{"x": "\xff", "label": "a"}', "UTF-8"),
        (b'{"x": 1}', "label is missing"),
        (b'{"x": "1 kg", "label": "a"}', "holds numbers"),
        (b'{"x": 1, "geo": {"ip": 1}, "label": "a"}', r"'geo' .* \[mapping\]"),
        (b'{"x": 1, "id": [], "label": "a"}', "the id must be"),
        (b'{"x": "' + b"x" * 2**21, "at most"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_json_line_stops_the_reading(events, line, cause):
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        events(b'{"x": 1, "label": "a"}\n\n' + line + b"\n")


def test_parquet_faults_are_placed_by_row(events, saved):
    with pytest.raises(InputError, match="row 2: the label is missing"):
        events(saved([{"x": 1, "label": "a"}, {"x": 2}], "parquet"))


@pytest.mark.parametrize("scale", [0, 9])
def test_a_whole_decimal_keeps_every_digit(chunks, saved, scale):
    select = f"1234567890123456789::DECIMAL(38, {scale}) AS id, 7::DECIMAL(5, 0) x, 'a' AS label"
    [chunk] = chunks(saved([{"x": 1}], "parquet", f"{select}, -0.25::DECIMAL(2, 2) y"))
    assert (chunk.ids, chunk.rows()) == ([1234567890123456789], [{"x": 7, "y": -0.25}])


def test_bytes_are_base64_as_in_avro_unless_they_are_text(events, saved):
    select = r"'\xB2\x00%'::BLOB AS card, 'd''Or'::BLOB AS country, 'a' AS label"
    assert events(saved([{"x": 1}], "parquet", select)) == [
        ({"card": "sgAl", "country": "d'Or"}, "a")
    ]


@pytest.mark.parametrize(
    ("write", "zone", "expected"),
    [
        (pd.DataFrame.to_parquet, "America/New_York", "2026-03-02T23:30:00-05:00"),
        (partial(pd.DataFrame.to_parquet, flavor="spark"), "CET", "2026-03-03T05:30:00+01:00"),
        (pd.DataFrame.to_parquet, "+05:30", "2026-03-03T10:00:00+05:30"),
        (
            lambda frame, file: pl.from_pandas(frame).write_parquet(file),
            "Asia/Tokyo",
            "2026-03-03T13:30:00+09:00",
        ),
    ],
)
def test_a_frames_timestamps_keep_their_clock_and_its_durations_are_seconds(
    events, write, zone, expected
):
    at = pd.to_datetime(["2026-03-03T04:30Z", None])
    columns = {"label": "a", "naive": at.tz_localize(None), "at": at.tz_convert(zone)}
    columns["wait"] = pd.to_timedelta([1500, 2], "ms").as_unit("ms")
    write(pd.DataFrame(columns), file := io.BytesIO())
    assert [features for features, _ in events(file.getvalue())] == [
        {"naive": "2026-03-03 04:30:00", "at": expected, "wait": 1.5},
        {"wait": 0.002},
    ]


def test_nested_durations_and_zones_are_restored_too(events):
    at, wait = pd.Timestamp("2026-03-03T13:30", tz="Asia/Tokyo"), pd.Timedelta(1500, "ms")
    trips = [{"at": at, "waits": [wait, None]}, {"at": None, "waits": None}, None]
    pq.write_table(pa.table({"trip": trips, "label": ["a"] * 3}), file := io.BytesIO())
    mapping = FieldMap(features={"at": "trip.at", "wait": "trip.waits[0]"})
    found = [features for features, _ in events(file.getvalue(), mapping)]
    assert found == [{"at": at.isoformat(), "wait": 1.5}, {}, {}]


def test_an_interval_is_seconds(events, saved):
    select = "INTERVAL 90 MINUTES AS wait, 'a' AS label"
    assert events(saved([{"x": 1}], "parquet", select)) == [({"wait": 5400}, "a")]


def test_timestamps_of_an_unknown_zone_are_in_utc_and_a_damaged_schema_stops(events):
    table = pa.table({"at": pa.array([0], pa.timestamp("ms", "Mars/Olympus")), "label": ["a"]})
    pq.write_table(table, file := io.BytesIO())
    assert events(file.getvalue()) == [({"at": "1970-01-01 00:00:00+00"}, "a")]
    with pq.ParquetWriter(file := io.BytesIO(), table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"ARROW:schema": "/////xAAAAD///8A"})
    with pytest.raises(InputError, match=r"Arrow schema, .* cannot be read"):
        events(file.getvalue())

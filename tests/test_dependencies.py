"""A short pass through everything that streamnb depends on.

`.ci/lowest` runs this file on the lowest versions that pyproject.toml allows.
"""

import importlib
import io
import json
import pkgutil

import duckdb
import fastavro
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import streamnb
from streamnb.events.framed import FramedParser, Schema
from streamnb.river import StreamNBClassifier as ForRiver
from streamnb.service.runtime.supervisor import Service
from streamnb.service.serving.responder import Responder
from streamnb.sklearn import StreamNBClassifier as ForSklearn
from tests.harness.commands import IRIS_X, IRIS_Y, invoke, write_iris
from tests.harness.events import events, labelled_events
from tests.harness.processes import eventually, metric
from tests.harness.registries import Gateway, record
from tests.harness.serving import http_server, post

pytestmark = pytest.mark.slow
FORMATS = ("csv", "parquet", "jsonl")


def output_of(*arguments):
    code, out, err = invoke(*arguments)
    assert code == 0, err
    return out


def test_every_module_imports():
    names = [each.name for each in pkgutil.walk_packages(streamnb.__path__, "streamnb.")]
    assert "streamnb.cli.main" in names
    for name in set(names) - {"streamnb.__main__"}:
        importlib.import_module(name)


def test_files_are_learned_scored_and_reported(tmp_path):
    table, model, report = write_iris(tmp_path / "a.csv"), tmp_path / "a.snb", tmp_path / "a.html"
    duckdb.read_csv(str(table)).write_parquet(str(tmp_path / "a.parquet"))
    duckdb.sql(f"COPY (FROM '{table}') TO '{tmp_path / 'a.jsonl'}'")
    output_of("train", table, "-o", model)
    assert "x3" in output_of("inspect", model)
    scores = {output_of("score", tmp_path / f"a.{kind}", "-m", model) for kind in FORMATS}
    assert [len(text.splitlines()) for text in scores] == [len(IRIS_Y)]
    assert json.loads(output_of("evaluate", table, "--json", "--report", report))["accuracy"] > 0.9
    assert "image/svg+xml" in report.read_text("utf-8")


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_frames_keep_their_types(convert):
    waits = pd.to_timedelta(IRIS_X[:, 3], unit="h")
    frame = convert(pd.DataFrame({"wait": waits, "code": pd.Categorical(IRIS_Y.astype(str))}))
    assert ForSklearn().fit(frame, IRIS_Y).score(frame, IRIS_Y) > 0.99
    model = ForRiver()
    model.learn_many(frame, IRIS_Y)
    assert model.predict_proba_many(frame).shape == (len(IRIS_Y), 3)


def test_the_adapters_learn():
    assert ForSklearn().fit(IRIS_X, IRIS_Y).score(IRIS_X, IRIS_Y) > 0.9
    model = ForRiver()
    for x, y in zip(IRIS_X, IRIS_Y.tolist(), strict=True):
        model.learn_one(dict(enumerate(x)), y)
    assert model.predict_one(dict(enumerate(IRIS_X[0]))) == IRIS_Y[0]


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_the_service_scores_compressed_json_and_avro(kafka, name, serve, command, codec):
    (event,) = events(1)
    schema = record("E", id="string", features=record("F", x0="double", x1="double", x2="double"))
    avro = io.BytesIO()
    fastavro.schemaless_writer(avro, schema, event)
    with Gateway(lambda _: (200, json.dumps({"schema": json.dumps(schema)}))) as registry:
        service = serve(kafka={"compression_type": codec}, registry={"url": registry.url})
        producer = kafka.producer(**{"compression.type": codec})
        kafka.send(f"{name}.labelled", labelled_events(200), producer)
        service.until_served(200)
        kafka.send(f"{name}.events", [event, b"\0\0\0\0\1" + avro.getvalue()], producer)
        from_json, from_avro = kafka.read_json(f"{name}.posteriors", 2)
    assert from_json == from_avro
    service.until_counted(2, outcome="scored")
    responder = Responder(service.settings, service.metrics)
    with (
        Service(responder.loops(service.connect), service.metrics),
        http_server(responder, service.metrics) as http,
    ):
        assert eventually(lambda: responder.served and post(http, event).body) == from_json
        assert metric(http, "records_total", outcome="scored") == 3
    assert "200" in command("status")


def test_a_protobuf_schema_is_compiled_and_read():
    text = """syntax = "proto3"; import "google/type/date.proto";
        message Event { repeated double x = 1; google.type.Date day = 2; }"""
    parser = FramedParser(lambda _: Schema("PROTOBUF", [text]))
    assert parser.parse(b"\0\0\0\0\1\0\x09" + bytes(8)) == {"x": [0.0]}

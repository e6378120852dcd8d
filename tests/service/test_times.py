"""A time feature gives the library's posteriors through files and topics too."""

import json

import numpy as np
import pytest

from streamnb import NaiveBayes
from tests.harness.commands import invoke, write_csv
from tests.harness.driver import Driver
from tests.model.densities.test_time import iso, stream
from tests.model.samples import learned

SECONDS, LABELS = stream(300)
SPELLINGS = pytest.mark.parametrize(
    ("times", "features"),
    [(iso(SECONDS, 2), None), ((SECONDS * 1000).tolist(), {"t": "time"})],
    ids=["text", "milliseconds"],
)


@pytest.fixture(scope="module")
def expected():
    model = learned({"t": SECONDS}, LABELS, features={"t": "time"})
    return model.predict_proba_many({"t": SECONDS})


@SPELLINGS
def test_through_topics(expected, times, features):
    events = [{"id": row, "features": {"t": t}} for row, t in enumerate(times)]
    with Driver(model_options={"features": features}, partitions=1) as driver:
        driver.send(
            "labelled", [e | {"label": y} for e, y in zip(events, LABELS.tolist(), strict=True)]
        )
        driver.settle()
        driver.send("events", [*events, {"features": {"t": "soon"}}])
        driver.settle()
        found = [[*each["posteriors"].values()] for each in driver.read_json("posteriors")]
        assert len(driver.read("dead")) == 1
    np.testing.assert_allclose(found, expected, atol=1e-3)


@SPELLINGS
def test_through_files(expected, times, features, tmp_path):
    data, model = tmp_path / "times.csv", tmp_path / "model.snb"
    write_csv(data, [("t", "label"), *zip(times, LABELS, strict=True)])
    flags = ["--features", "t=time"] if features else []
    assert "1 time features" in invoke("train", data, "-o", model, *flags).out
    np.testing.assert_array_equal(NaiveBayes.load(model).predict_proba_many({"t": times}), expected)
    assert "time of day" in invoke("inspect", model).out
    lines = invoke("score", data, "-m", model).out.splitlines()
    found = [[*json.loads(line)["posteriors"].values()] for line in lines]
    np.testing.assert_allclose(found, expected, atol=1e-3)

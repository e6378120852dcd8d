"""A new family is one file and one line: all else follows from the registry."""

import subprocess
import sys

import pytest

# Whole numbers from a Poisson distribution, with a record of its own for each cell.
POISSON = """
import numpy as np

from streamnb.model.densities.density import SIMPLE, Density
from streamnb.model.file.storage import require_within
from streamnb.model.limits import COUNT


class Poisson(Density):
    channels = {"poisson": SIMPLE}
    stored_as = "arrivals"

    @staticmethod
    def record(options):
        return np.dtype([("weight", "<f8"), ("total", "<f8")])

    @staticmethod
    def update(records, batch, wanted, adaptive):
        for row, weight in enumerate(batch.weights):
            for entry in range(batch.starts[row], batch.starts[row + 1]):
                if wanted[batch.features[entry]]:
                    records["weight"][batch.cells[entry]] += weight
                    records["total"][batch.cells[entry]] += weight * batch.values[entry]

    @staticmethod
    def check(records):
        require_within("arrivals", records, {"weight": COUNT, "total": COUNT})

    def fit(self, records, previous):
        self.rates = (records["total"] + 1e-9) / (records["weight"] + 1e-9)

    def log_density(self, features, values, out):
        own, cells = self.wanted[features], self.cells.cell_of[features]
        logs = values[:, None] * np.log(self.rates[cells]) - self.rates[cells]
        out[SIMPLE, own] = np.where(cells >= 0, logs, 0.0)[own]
"""

USE = """
import sys

from streamnb.model import densities
from streamnb.model.densities.registry import FAMILIES, Family

densities.__path__.append(".")
FAMILIES["poisson"] = Family({"poisson": 1.0})

from click.testing import CliRunner
from streamnb.cli.main import streamnb

assert "poisson" in CliRunner().invoke(streamnb, ["train", "--help"]).output
assert "numba" not in sys.modules

import numpy as np
import pytest
from streamnb import ModelFileError, NaiveBayes
from streamnb.model.engine import Engine
from streamnb.model.file import storage

textbook = NaiveBayes("poisson", calibrate=False, smoothing=0)
textbook.learn_many([[1], [3], [4], [6]], list("aabb"))
odds = 2**3 * np.exp(-2) / (5**3 * np.exp(-5))
assert textbook.predict_proba_one({"x0": 3})["a"] == pytest.approx(odds / (1 + odds))

random = np.random.default_rng(0)
y = random.integers(2, size=1000)
X = np.c_[random.poisson(2 + 6 * y), random.normal(size=1000)]
whole, resumed = (NaiveBayes(features={"x0": "poisson"}) for _ in range(2))
whole.learn_many(X, y)
resumed.learn_many(X[:300], y[:300])
resumed.save("half.snb")
resumed = NaiveBayes.load("half.snb")
resumed.learn_many(X[300:], y[300:])
assert resumed.__getstate__() == whole.__getstate__()
assert (whole.predict_many(X) == y.astype(str)).mean() > 0.88
assert np.abs(whole.compile().predict_proba_many(X) - whole.predict_proba_many(X)).max() < 1e-3
assert Engine.from_bytes(whole.__getstate__()).summary().features[0].weights["poisson"] > 0.5

document = storage.unseal(whole.__getstate__())[0]
document.arrays["arrivals"] = memoryview(b"\\xff" * len(document.arrays["arrivals"]))
with pytest.raises(ModelFileError, match="arrivals"):
    Engine.from_bytes(storage.seal(document))
"""


@pytest.mark.slow
def test_a_registered_family_has_a_flag_weights_tables_a_summary_and_a_checked_file(tmp_path):
    """In a process of its own, since the options read the registry when they are imported."""
    (tmp_path / "poisson.py").write_text(POISSON)
    subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, check=True, timeout=300)

"""tests/service/test_scoring.py holds the stencil to the general way. Here are its numbers."""

import json

import numpy as np
import pytest

from streamnb.events.mapping import NATIVE
from streamnb.events.stencil import Stencil
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Outgoing
from tests.harness.events import labelled_events
from tests.harness.threads import trained


@pytest.fixture(scope="module")
def read():
    predictor = trained(labelled_events(10, features=1)).predictor(exact=True)
    stencil = Stencil(b'{"features": {"x0": null}}', NATIVE, predictor)

    def read(numbers):
        records = as_records(
            Outgoing.of([b'{"features": {"x0": %s}}' % n.encode() for n in numbers])
        )
        return stencil.decode(records.data, records.value_spans()).rows[:, 0].tolist()

    return read


def test_numbers_are_read_to_the_last_bit(read):
    random = np.random.default_rng(0)
    floats = random.choice([-1, 1], 50_000) * 10 ** random.uniform(-5, 15, 50_000)
    wholes = random.integers(10**18, size=50_000) // 10 ** random.integers(18, size=50_000)
    spelled = [*map(repr, floats.tolist()), *(f"{each:.6E}" for each in floats), *map(str, wholes)]
    spelled += [f"{n // 10**9}.{n % 10**9:09}" for n in wholes] + ["0", "-0.0", "0.000001", "1e+2"]
    assert read(spelled) == [float(json.loads(each)) for each in spelled]


def test_what_it_could_misread_is_left_over(read):
    too_hard = ["1" * 19, "0." + "1" * 19, "1e23", "1e-23", "1e" + "9" * 30, '"1"', "true"]
    not_json = ["", "-", "+1", "01", "1.", ".5", "1e", "1e+", "1.e1", "0x1", "NaN", "1 2", "nul"]
    assert np.isnan(read(too_hard + not_json)).all()

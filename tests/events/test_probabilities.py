import json

import numpy as np

from streamnb.events.probabilities import rounded_json


def test_any_probability_reads_back_to_twelve_digits():
    random, powers = np.random.default_rng(0), 10.0 ** -np.arange(280)
    edges = [powers * (1 + nudge) for nudge in (0, 1e-15, -1e-15, -4e-13, -5e-13, -6e-13, -1e-11)]
    given = np.concatenate([random.random(10_000), 10 ** random.uniform(-280, 0, 50_000), *edges])
    read = np.array(json.loads(rounded_json(given).tobytes()))
    np.testing.assert_allclose(read, given, rtol=6e-12)
    assert read.max() == 1


def test_nothing_and_next_to_nothing():
    assert rounded_json(np.empty(0)).tobytes() == b"[]"
    assert rounded_json(np.array([5e-324, 1e-300])).tobytes() == b"[0.0,0.0]"

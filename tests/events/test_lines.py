import json

import numpy as np

from streamnb.events.lines import lines_of, rounded


def spelled(probabilities):
    return lines_of(rounded(np.array(probabilities))).tobytes().split()


def test_any_probability_reads_back_to_twelve_digits():
    random, powers = np.random.default_rng(0), 10.0 ** -np.arange(280)
    edges = [powers * (1 + nudge) for nudge in (0, 1e-15, -1e-15, -4e-13, -5e-13, -6e-13, -1e-11)]
    given = np.concatenate([random.random(10_000), 10 ** random.uniform(-280, 0, 50_000), *edges])
    read = np.array(json.loads(b"[%b]" % b",".join(spelled(given))))
    np.testing.assert_allclose(read, given, rtol=6e-12)
    assert read.max() == 1


def test_a_probability_is_spelled_as_people_would():
    given = [0, -0.0, 1, 0.25, 1 / 3, 0.00002, 1.5e-40]
    assert spelled(given) == b"0.0 0.0 1.0 0.25 0.333333333333 0.00002 1.5e-40".split()


def test_nothing_and_next_to_nothing():
    assert spelled([]) == []
    assert spelled([5e-324, 1e-300]) == [b"0.0", b"0.0"]

from itertools import pairwise

import pytest

from streamnb.service.versions.snapshots import Version, thinned

HOUR = 3600


def kept_after(times):
    kept = []
    for number, now in enumerate(times):
        fields = {"events": 0, "accuracy": None, "note": "", "chunks": 1, "offset": number}
        kept = [*thinned(kept, now), Version(version=number, created=now, **fields)]
    return kept


@pytest.mark.parametrize("every", [15, 700])
def test_history_is_bounded_dense_when_recent_and_reaches_back_two_days(every):
    times = range(0, 60 * HOUR, every)
    ages = [times[-1] - each.created for each in kept_after(times)]
    assert len(ages) <= 125
    assert ages[-21:] == [every * n for n in reversed(range(21))]
    assert ages[0] >= 47 * HOUR
    for older, newer in pairwise(ages):
        assert older - newer <= every + (60 if older < 1700 else 600 if older < 14_000 else HOUR)


def test_the_version_that_served_through_a_long_quiet_spell_outlives_a_burst():
    kept = kept_after([0, *range(100 * HOUR, 100 * HOUR + 500)])
    assert kept[0].version == 0


def test_the_version_before_a_change_outlasts_its_neighbours_for_two_days():
    history, blank = [], {"events": 0, "accuracy": None, "chunks": 1, "offset": 0}
    for second in range(1, 4000):
        note = "promote" if second == 30 else ""
        history = [
            *thinned(history, second),
            Version(version=second, created=second, note=note, **blank),
        ]
    assert [each.version for each in history if each.version < 60] == [29, 30]
    assert 29 not in [each.version for each in thinned(history, 30 + 48 * 3600)]

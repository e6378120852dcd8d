import math
import random
from datetime import UTC, date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from streamnb.errors import Refused
from streamnb.model.input import times
from streamnb.model.input.columns import DictionaryColumn

NOON = datetime(2026, 7, 1, 12, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("value", "instant", "offset"),
    [
        ("2026-07-01T12:00:00Z", NOON, 0),
        (" 2026-07-01 12:00 ", NOON, 0),
        ("2026-07-01 12:00:00 UTC", NOON, 0),
        ("2026-07-01t12:00:00,25z", NOON + 0.25, 0),
        ("2026-07-01T17:30:00+05:30", NOON, 19_800),
        ("2026-07-01 04:00:00 -0800", NOON, -28_800),
        ("20260701T140000+02", NOON, 7200),
        ("2026-07-01", NOON - 43_200, 0),
        ("2026-06-30T24:00:00", NOON - 43_200, 0),
        ("2026-06-30T23:59:60Z", NOON - 43_200, 0),
        (date(2026, 7, 1), NOON - 43_200, 0),
        (datetime(2026, 7, 1, 12), NOON, 0),
        (datetime(2026, 7, 1, 14, tzinfo=ZoneInfo("Europe/Berlin")), NOON, 7200),
        (pd.Timestamp("2026-07-01T08:00:00.000000001-04:00"), NOON, -14_400),
        (np.datetime64("2026-07-01T12:00"), NOON, 0),
        (int(NOON), NOON, 0),
        (int(NOON) * 1000 + 500, NOON + 0.5, 0),
        (str(NOON), NOON, 0),
    ],
)
def test_every_spelling_gives_the_instant_and_its_clock(value, instant, offset):
    assert times.read_one("t", value) == (instant, offset)


@pytest.mark.parametrize("value", [None, "", "N/A", math.nan, pd.NaT, np.datetime64("NaT")])
def test_missing_times(value):
    assert math.isnan(times.read_one("t", value)[0])
    assert not times.is_time(value)


@pytest.mark.parametrize(
    "value",
    ["noon", "01/07/2026", "2026-02-29", "2026-07-01T24:01", True, 1e15, math.inf, 10**400, [1]],
)
def test_what_is_no_time_is_refused_by_name(value):
    with pytest.raises(Refused, match="feature 't' must be a time") as caught:
        times.read_one("t", value)
    assert caught.value.reason == "bad_time"


def one_by_one(column):
    for value in column:
        try:
            yield times.read_one("t", value)
        except Refused:
            yield None


def damaged(text, generator):
    at = generator.randrange(len(text))
    return text[:at] + generator.choice(["", *"0139:-+.TZ é"]) + text[at + generator.randrange(3) :]


def test_a_column_is_read_as_its_values_are():
    generator = random.Random(0)
    moments = [
        datetime.fromtimestamp(
            generator.uniform(-2e9, 7e9), timezone(timedelta(minutes=generator.randint(-720, 840)))
        )
        for _ in range(2000)
    ]
    texts = [m.isoformat(timespec=generator.choice(["seconds", "auto"])) for m in moments]
    assert times.read("t", texts)[0].offsets.tolist() == [
        m.utcoffset().total_seconds() for m in moments
    ]
    assert times.read("t", moments)[0].instants == pytest.approx(
        [m.timestamp() for m in moments], abs=1e-5
    )
    texts += [text[:-6] + end for text in texts[:500] for end in ("", "Z")]
    broken = [damaged(text, generator) for text in texts * 3]
    numbers = [generator.uniform(-1, 1) * 10 ** generator.randint(0, 16) for _ in range(500)]
    stamps = np.array([*(text[:19] for text in texts[:50]), "NaT"], "M8[ns]")
    for column in (
        texts,
        broken,
        [*texts[:40], None, 5, "a\nb", "\ud800"],
        [*texts[:40], None, 5, "2026"],
        numbers,
        np.array([*numbers, np.nan, np.inf]),
        stamps,
        DictionaryColumn(broken[:100], np.arange(300) % 100),
        times.read("t", texts[:50])[0],
    ):
        found, refusals = times.read("t", column)
        expected = list(one_by_one(column))
        assert sorted(refusals) == [row for row, each in enumerate(expected) if each is None]
        np.testing.assert_array_equal(
            np.column_stack([found.instants, found.offsets]),
            [each or (np.nan, 0) for each in expected],
        )

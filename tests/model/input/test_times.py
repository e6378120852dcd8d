import math
import random
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from streamnb.errors import Refused, SettingsError
from streamnb.model.input import times
from streamnb.model.input.columns import DictionaryColumn
from streamnb.model.input.time_spellings import checked_format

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
        (int(NOON) * 10**6 + 1, NOON + 1e-6, 0),
        (int(NOON) * 10**9 + 250_000_000, NOON + 0.25, 0),
        (Decimal(int(NOON)), NOON, 0),
        ("2026/07/01 12:00:00", NOON, 0),
        ("2026/7/1", NOON - 43_200, 0),
        ("2026.07.01 12:00", NOON, 0),
        ("2026-07-01 9:00:00", NOON - 10_800, 0),
        ("2026-7-1 12:00:01.25", NOON + 1.25, 0),
        ("1 Jul 2026 12:00:00", NOON, 0),
        ("01-JUL-2026 12:00", NOON, 0),
        ("01JUL2026", NOON - 43_200, 0),
        ("July 1st, 2026 at 1:30 PM", NOON + 5400, 0),
        ("Jul 1, 2026, 12:00:00 AM", NOON - 43_200, 0),
        ("2026-07-01T14:00:00+02:00[Europe/Paris]", NOON, 7200),
        ("2026-07-01T12:00:00Z[UTC]", NOON, 0),
        ("2026-07-01 12:00:00 +0000 UTC", NOON, 0),
        ("2026-07-01 14:00:00.5 +0200 CEST m=+0.0012", NOON + 0.5, 7200),
        ("Wed, 01 Jul 2026 12:00:00 GMT", NOON, 0),
        ("Wed, 1 Jul 2026 17:30:00 +0530", NOON, 19_800),
        ("Wed Jul 01 2026 14:00:00 GMT+0200 (Central European Summer Time)", NOON, 7200),
        ("Wed Jul  1 12:00:00 UTC 2026", NOON, 0),
        ("Wed Jul 01 08:00:00 -0400 2026", NOON, -14_400),
        ("30.06.2026 12:00", NOON - 86_400, 0),
        ("30-06-2026 12:00:00", NOON - 86_400, 0),
        ("01/07/2026 12:00 [day first]", NOON, 0),
        ("6/30/2026 1:00 PM", NOON - 82_800, 0),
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
    ["noon", "01/07/2026", "2026-02-29", "2026-07-01T24:01", True, 1e13, math.inf, 10**400, [1]],
)
def test_what_is_no_time_is_refused_by_name(value):
    with pytest.raises(Refused, match="feature 't' must be a time") as caught:
        times.read_one("t", value)
    assert caught.value.reason == "bad_time"


@pytest.mark.parametrize(
    "value",
    [
        *("01/07/2026", "1.7.2026 12:00", "7/1/26", "1-Jul-26", "26-07-01 12:00"),
        *("1 Jul 2026 12:00 CST", "2026-07-01 12:00:00 IST"),
        *(20260301, 20260301235930, 202603012359, "20260301", 46083.25, 0, -1),
    ],
)
def test_what_is_ambiguous_is_refused_and_names_the_option(value):
    with pytest.raises(Refused, match=r"which does not say .* time_formats"):
        times.read_one("t", value)
    assert len(times.read("t", [value] * 40)[1]) == 40


@pytest.mark.parametrize(
    "text",
    ["May", "Sat", "March 2026", "12:30", "1.2.10", "2026.3.1", "10-20-30", "A/5 21171", "3/4"],
)
def test_codes_and_parts_of_dates_are_no_times(text):
    assert not times.is_time(text)


@pytest.mark.parametrize(
    ("time_format", "value"),
    [
        ("%d/%m/%Y %H", "01/07/2026 12"),
        ("%m/%d/%y %I%p %z", "7/1/26 2PM +0200"),
        ("%Y%m%d%H%M%S", 20260701120000),
        ("%Y%m%d%H", 2026070112.0),
        ("day first", "1.7.2026 12:00"),
        ("month first", "7/1/2026 12:00"),
        ("spreadsheet", 46204.5),
        ("days", "20635.5"),
        ("seconds", NOON),
        ("milliseconds", NOON * 1000),
        ("%d/%m/%Y", "2026-07-01T12:00:00Z"),
        ("days", datetime(2026, 7, 1, 12)),
    ],
)
def test_a_format_says_how_to_read_the_rest(time_format, value):
    assert times.read_one("t", value, checked_format(time_format))[0] == NOON
    assert times.read("t", [value] * 40, time_format)[0].instants.tolist() == [NOON] * 40


@pytest.mark.parametrize("time_format", ["%d/%m/%Y", "day first"])
def test_a_value_that_contradicts_its_format_is_refused(time_format):
    with pytest.raises(Refused, match="does not fit the format"):
        times.read_one("t", "12/31/2026", time_format)


@pytest.mark.parametrize("time_format", ["", "dd/MM/yyyy", "%H:%M", "%Y-%M-%d", "%Q", "%d%d%m%Y"])
def test_a_format_must_hold_a_whole_date(time_format):
    with pytest.raises(SettingsError, match="a time format must be"):
        checked_format(time_format)


def test_every_unit_gives_the_same_microsecond():
    counts = np.random.default_rng(0).integers(10**15, 2 * 10**15, 1000)
    for column in (counts, counts * 1000, counts / 1e6):
        np.testing.assert_array_equal(times.read("t", column)[0].instants, counts / 1e6)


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
    numbers = [generator.uniform(-1, 1) * 10 ** generator.randint(0, 19) for _ in range(500)]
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
    ):
        found, refusals = times.read("t", column)
        expected = list(one_by_one(column))
        assert sorted(refusals) == [row for row, each in enumerate(expected) if each is None]
        np.testing.assert_array_equal(
            np.column_stack([found.instants, found.offsets]),
            [each or (np.nan, 0) for each in expected],
        )


def test_a_count_of_milliseconds_does_not_pass_for_a_compact_date():
    assert times.read_one("t", 20260301093000, "%Y%m%d%H%M%S")[0] == 1772357400
    assert times.read_one("t", "20260301093000250", "%Y%m%d%H%M%S%f")[0] == 1772357400.25
    for number, time_format in (1772111111000, "%Y%m%d%H%M%S"), (1032026, "%d%m%Y"):
        with pytest.raises(Refused, match="does not fit the format"):
            times.read_one("t", number, time_format)

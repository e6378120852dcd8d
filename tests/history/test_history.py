import _imp
import itertools
import statistics
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from streamnb import History, Refused, SettingsError
from streamnb.history import keys
from streamnb.model.input import values
from tests.history.samples import DAY, FEATURES, HOUR, START, payments

PLAIN = {"n": {"statistic": "count", "by": "card"}, "gap": FEATURES["gap"]}
DEVIATION = {"z": {"statistic": "deviation", "of": "amount", "by": "card"}}


def seen(history, card, seconds):
    event = history.extend_one({"card": card, "time": START + seconds})
    return event["n"], event["gap"]


def test_a_first_event_has_no_past_and_one_without_a_key_has_nothing():
    history = History(time="time", features=FEATURES, drop=["card"])
    event = {"time": START, "card": "a", "country": "DE", "amount": 5, "recent": "stale"}
    first = {"recent": 0, "gap": None, "usual": None, "here": 0}
    assert history.extend_one(event) == {"time": START, "country": "DE", "amount": 5} | first
    assert event["recent"] == "stale"
    for missing in (None, "", "N/A", np.nan):
        extended = history.extend_one(event | {"card": missing})
        assert [extended[name] for name in FEATURES] == [None] * 4
    assert history.extend_one(event | {"country": None})["here"] is None
    assert history.extend_one(event)["recent"] == 2


def test_a_late_event_gives_no_negative_gap_and_no_growing_count():
    history = History(time="time", features=PLAIN | {"n": FEATURES["recent"]})
    found = [seen(history, "a", at) for at in (2 * HOUR, 0, 3 * HOUR)]
    assert found == [(0, None), (1, 0), (pytest.approx(0.5 + 0.125), HOUR)]


def test_a_key_that_was_unseen_for_too_long_starts_afresh():
    history = History(time="time", features=PLAIN)
    found = [seen(history, "a", at) for at in (0, 90 * DAY, 181 * DAY, 181 * DAY + 5)]
    assert found == [(0, None), (1, 90 * DAY), (0, None), (1, 5)]


@pytest.mark.parametrize("stray", [200 * DAY, 20_000 * DAY, 10**8 - START])
@pytest.mark.parametrize("strays", [1, 3000])
def test_a_broken_clock_expires_nothing_not_even_its_own_key(stray, strays):
    history = History(time="time", features=PLAIN)
    for card in ("a", "b"):
        seen(history, card, 0)
    history.extend_many([{"card": "a", "time": START + stray}] * min(strays, 100))
    seen(history, "a", 3 * stray if stray > 0 else 400 * DAY)
    if stray > 1000 * DAY:  # Past the wall clock, no number of keys is believed.
        history.extend_many([{"card": n, "time": START + stray} for n in range(strays)])
    history.extend_many([{"card": "c", "time": START}] * strays)
    assert [seen(history, card, 10) for card in ("a", "b")] == [(1, 10)] * 2


@pytest.mark.parametrize("ahead", [HOUR, DAY, 30 * DAY, 89 * DAY, 200 * DAY, -HOUR, -30 * DAY])
def test_one_stray_time_at_any_distance_leaves_a_burst_its_gaps_and_counts(ahead):
    history = History(time="time", features=PLAIN | {"n": FEATURES["recent"]})
    clean = History(time="time", features=PLAIN | {"n": FEATURES["recent"]})
    for at in (0, 60, 120):
        assert seen(history, "a", at) == seen(clean, "a", at)
    seen(history, "a", ahead)
    for at in range(180, 900, 60):
        (count, gap), (expected, _) = seen(history, "a", at), seen(clean, "a", at)
        assert gap == 60
        assert expected - 1e-9 <= count <= expected + 1


@pytest.mark.parametrize("strays", [1, 2, 5])
def test_a_burst_recovers_after_one_event_from_strays_that_began_its_key(strays):
    history = History(time="time", features=PLAIN | {"n": FEATURES["recent"]})
    for number in range(strays):
        seen(history, "a", 30 * DAY + number)
    counts, gaps = zip(*(seen(history, "a", at) for at in range(0, 600, 60)), strict=True)
    assert set(gaps[1:]) == {60}
    assert list(counts) == sorted(set(counts))


def test_stray_times_in_a_row_change_no_other_key():
    events = payments(3000, late=0)
    strays = [{"card": "odd", "country": "DE", "time": "2000-01-01T00:00:00Z"}] * 2
    expected = History(time="time", features=FEATURES).extend_many(events)
    found = History(time="time", features=FEATURES).extend_many(
        strays + events[:1020] + strays + events[1020:]
    )
    assert [event for event in found if event.get("card") != "odd"] == expected


def test_past_the_limit_the_longest_idle_keys_go_first():
    history = History(time="time", features=PLAIN, max_keys=3)
    for card in "abcad":
        seen(history, card, 0)
    assert history.key_count == 3
    peeks = history.extend_many([{"card": card, "time": START} for card in "abcd"], count=False)
    assert [event["n"] for event in peeks] == [2, 0, 1, 1]


def test_a_mature_key_has_its_own_spread_whatever_other_keys_do():
    generator, history = np.random.default_rng(0), History(features=DEVIATION)
    amounts = generator.normal(5, 0.01, 200).tolist()
    for amount in amounts:
        history.extend_many(
            [{"card": "a", "amount": amount}, {"card": "b", "amount": 1e6 * amount}]
        )
    far = statistics.mean(amounts) + 3 * statistics.stdev(amounts)
    assert history.extend_one({"card": "a", "amount": far})["z"] == pytest.approx(3, rel=0.01)


def test_a_young_or_constant_key_leans_on_all_keys_and_no_wild_value_spoils_that():
    generator, history = np.random.default_rng(0), History(features=DEVIATION)
    history.extend_many({"card": np.arange(2000) % 50, "amount": generator.normal(0, 2, 2000)})
    history.extend_many([{"card": 0, "amount": 1e50}, {"card": "young", "amount": 100}])
    history.extend_many([{"card": "constant", "amount": 7}] * 100)
    assert history.extend_one({"card": "young", "amount": 106})["z"] == pytest.approx(2.1, rel=0.1)
    assert history.extend_one({"card": "constant", "amount": 7})["z"] == 0
    assert 3 < history.extend_one({"card": "constant", "amount": 13})["z"] < 20


@pytest.mark.parametrize("sentinel", [-999, 65535])
def test_one_sentinel_does_not_hide_its_keys_later_changes(sentinel):
    history = History(features=DEVIATION)
    amounts = [*np.random.default_rng(0).normal(60, 2, 300), sentinel]
    history.extend_many({"card": ["a"] * len(amounts), "amount": amounts})
    assert history.extend_one({"card": "a", "amount": 70})["z"] == pytest.approx(5, rel=0.2)


def test_keys_are_spelled_as_categories_are_but_never_cut():
    history, long = History(features={"n": PLAIN["n"]}), "x" * 100_000
    cards = [
        17,
        17.0,
        "17",
        " 17.0 ",
        np.int64(17),
        2**62 + 1,
        2**62,
        long + "a",
        long + "b",
        long + "a",
    ]
    counts = [history.extend_one({"card": card})["n"] for card in cards]
    assert counts == [0, 1, 2, 3, 4, 0, 0, 0, 0, 1]


def test_a_column_of_keys_gets_the_ids_of_its_values():
    parts = ["", " ", "\u00a0", "0", "1", "-", ".", ".0", "a", "é", "\n", "TRUE", "card-7"]
    texts = [*map("".join, itertools.product(parts, repeat=3))]
    texts += [spell(word) for word in values.PLACEHOLDERS for spell in (str.upper, str.title)]
    for column in (texts, [*texts, None], list(range(-20, 20)), [0.0, 1.5, np.nan, True] * 9):
        one_by_one = [keys.ids_of_spellings([keys.spelling("k", value)])[0] for value in column]
        assert keys.ids_of("k", column)[0].tolist() == one_by_one


def test_ids_are_siphash():
    """CPython hashes source files with SipHash-1-3."""
    texts = ["é" + "abcdefghij"[: size % 11] * (1 + size // 11) for size in range(40)]
    expected = b"".join(_imp.source_hash(0, text.encode()) for text in texts)
    assert keys.ids_of_spellings(texts).tobytes() == expected


def test_a_pandas_frame_keeps_its_index_and_types():
    frame = pd.DataFrame(payments(300)).set_axis(range(600, 0, -2)).astype({"country": "category"})
    expected = pd.DataFrame(History(time="time", features=FEATURES).extend_many(payments(300)))
    frame["time"] = pd.to_datetime(frame["time"], unit="s", utc=True).dt.tz_convert("Asia/Tokyo")
    before = frame.copy()
    found = History(time="time", features=FEATURES, drop=["card"]).extend_many(frame)
    pd.testing.assert_frame_equal(frame, before)
    pd.testing.assert_frame_equal(found.drop(columns=[*FEATURES]), frame.drop(columns="card"))
    np.testing.assert_array_equal(found[[*FEATURES]], expected[[*FEATURES]])


@pytest.mark.parametrize(("library", "maker"), [("polars", "DataFrame"), ("pyarrow", "table")])
def test_other_frames_come_back_as_they_came_with_null_for_missing(library, maker):
    make = getattr(pytest.importorskip(library), maker)
    moments = [datetime(2026, 1, 1, hour, tzinfo=UTC) for hour in (1, 2, 4)]
    columns = {"card": [2**62 + 1, None, 2**62 + 1], "time": moments}
    found = History(time="time", features=PLAIN).extend_many(make(columns))
    assert found.equals(make(columns | {"n": [0.0, None, 1.0], "gap": [None, None, 3.0 * HOUR]}))


def test_a_frame_without_the_key_draws_a_warning_and_an_array_is_refused():
    history = History(features={"n": PLAIN["n"]})
    with pytest.warns(UserWarning, match="no column 'card'"):
        assert history.extend_many(pd.DataFrame({"Card": ["a"]}))["n"].isna().all()
    with pytest.warns(UserWarning, match="no column 'card'"):
        assert history.extend_many([{"Card": "a"}]) == [{"Card": "a", "n": None}]
    with pytest.raises(Refused, match="data frame"):
        history.extend_many(np.zeros((2, 2)))
    assert history.extend_many([]) == []
    assert list(history.extend_many(pd.DataFrame({"card": []}))) == ["card", "n"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": {}}, "name some keys"),
        ({"features": {"f": {"statistic": "median", "by": "a"}}}, "median"),
        ({"features": {"f": {"statistic": "count"}}}, "`by`"),
        ({"features": {"f": {"statistic": "mean", "by": "a"}}}, "needs the field"),
        ({"features": {"f": {"statistic": "count", "by": "a", "of": "b"}}}, "neither of nor log"),
        ({"features": {"f": {"statistic": "count", "by": "a", "halflife": 1}}}, "halflife"),
        ({"features": {"f": {"statistic": "count", "by": "a", "half_life": "soon"}}}, "duration"),
        ({"features": {"a": {"statistic": "count", "by": "a"}}}, "a name of its own"),
        ({"features": {"f": {"statistic": "rate", "by": "a"}}}, "rate needs its class"),
        ({"keys": list("abcdefghi"), "time": "t"}, "keys may have at most 8 entries.* has 9"),
        ({"features": DEVIATION, "rates_of": ["x"]}, "rates_of applies to keys"),
        ({"keys": ["card"]}, "'card.gap' needs each event's time"),
        ({"features": PLAIN}, "'gap' needs each event's time"),
        ({"features": PLAIN, "time": "t", "expire": 0}, "at least 1ms"),
    ],
)
def test_a_bad_table_is_refused(arguments, message):
    with pytest.raises(SettingsError, match=message):
        History(**arguments)


@pytest.mark.parametrize("count", [1, 40])
def test_a_flag_is_a_number_however_it_is_spelled(count):
    def means(spelled):
        history = History(features={"m": {"statistic": "mean", "of": "x", "by": "card"}})
        history.extend_many([{"card": "a", "x": spelled(n % 4 == 0)} for n in range(count)])
        return history.extend_one({"card": "a", "x": spelled(False)})["m"]

    assert means(bool) == means(int) > 0


@pytest.mark.parametrize("spelled", ["{:05}", "{}"], ids=["as before", "without their zeros"])
def test_keys_that_miss_a_past_of_few_repeats_are_pointed_out_at_once(spelled, tmp_path, recwarn):
    cards = np.random.default_rng(0).integers(1600, size=2000).tolist()
    history = History(features={"n": PLAIN["n"]})
    history.extend_many({"card": [f"{it:05}" for it in cards[:1400]]})
    history.save(tmp_path / "past.snbh")
    History.load(tmp_path / "past.snbh").extend_many({"card": [*map(spelled.format, cards[1400:])]})
    assert ["leading zeros" in str(it.message) for it in recwarn] == [True] * (spelled == "{}")

"""The time family: its readings, its evidence beside a direct sum, and the laws."""

import json
import pickle
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

from streamnb import NaiveBayes, Refused
from streamnb.model.densities import time
from streamnb.model.engine import Engine
from tests.model.samples import MODES, TEXTBOOK, engine_of, learned, opened

MONDAY = int(datetime(2026, 1, 5, tzinfo=UTC).timestamp())
DECLARED = {"features": {"t": "time"}}


def stream(count, seed=0, weeks=(0, 8)):
    """Seconds since 1970, with a class for the hours around midnight and one for weekend days."""
    seconds = np.random.default_rng(seed).integers(*(w * 604_800 for w in weeks), count)
    is_night, is_weekend = (seconds // 3600 + 2) % 24 < 5, seconds // 86_400 % 7 >= 5
    return MONDAY + seconds, np.select([is_night, is_weekend], ["night", "weekend"], "work")


def iso(seconds, hours=0):
    """The same reading of the clock, in a zone `hours` from UTC."""
    zone = timezone(timedelta(hours=hours))
    return [datetime.fromtimestamp(s, UTC).replace(tzinfo=zone).isoformat() for s in seconds]


@pytest.mark.parametrize("mode", MODES)
def test_hours_and_days_carry_over_to_later_weeks(mode):
    (seconds, labels), (later, truth) = stream(6000), stream(3000, seed=1, weeks=(50, 60))
    model = learned({"t": seconds}, labels, **DECLARED, **MODES[mode])
    assert (model.predict_many({"t": later}) == truth).mean() > 0.95
    found = model.compile().predict_proba_many({"t": later})
    assert np.abs(found - model.predict_proba_many({"t": later})).max() < 1e-3


def test_every_spelling_of_a_clock_reading_gives_the_same_posteriors():
    seconds, labels = stream(300)
    naive = pd.to_datetime(seconds, unit="s")
    written = [iso(seconds), naive, naive.strftime("%d %b %Y %I:%M:%S %p")]
    model = learned({"t": seconds}, labels, **DECLARED)
    expected = model.predict_proba_many({"t": seconds})
    for column in (*written, seconds * 1000, list(map(str, seconds))):
        np.testing.assert_array_equal(model.predict_proba_many({"t": column}), expected)
        assert [*model.predict_proba_one({"t": column[7]}).values()] == expected[7].tolist()
    for column in written:
        unasked = learned(pd.DataFrame({"t": column}), labels)
        np.testing.assert_array_equal(unasked.predict_proba_many({"t": seconds}), expected)


@pytest.mark.parametrize("options", [{}, DECLARED])
@pytest.mark.parametrize(
    ("learned_at", "scored_at"), [("+09:00", "UTC"), ("-05:00", "UTC"), ("UTC", "+01:00")]
)
def test_on_one_clock_the_same_instant_gives_the_same_posterior(learned_at, scored_at, options):
    seconds, labels = stream(300)
    instants = pd.to_datetime(seconds, unit="s", utc=True)
    frame = pd.DataFrame({"t": instants.tz_convert(learned_at)})
    model = pickle.loads(pickle.dumps(learned(frame, labels, **options)))
    expected = model.predict_proba_many(frame)
    as_json = json.loads(frame.to_json(orient="records", date_format="iso"))
    for events in ({"t": instants.tz_convert(scored_at)}, as_json, {"t": seconds}):
        np.testing.assert_array_equal(model.predict_proba_many(events), expected)
    assert [*model.predict_proba_one(as_json[7]).values()] == expected[7].tolist()


def test_a_few_times_in_utc_at_the_start_do_not_decide_the_clock():
    seconds, labels = stream(300)
    model = learned({"t": iso(seconds[:3], 0) + iso(seconds[3:], 9)}, labels)
    in_utc = model.predict_proba_many({"t": seconds - 9 * 3600})
    np.testing.assert_array_equal(in_utc, model.predict_proba_many({"t": iso(seconds, 9)}))


def test_times_from_many_zones_each_keep_their_own_clock():
    seconds, labels = stream(300)
    mixed = [iso(seconds[row : row + 1], (9, 0, -5)[row % 3])[0] for row in range(300)]
    expected = learned({"t": seconds}, labels, **DECLARED).predict_proba_many({"t": seconds})
    found = learned({"t": mixed}, labels).predict_proba_many({"t": mixed})
    np.testing.assert_array_equal(found, expected)


def test_a_matrix_of_numbers_is_read_as_times_too():
    seconds, labels = stream(2000)
    model = learned(seconds[:, None].astype(float), labels, features={"x0": "time"})
    assert (model.predict_many(seconds[:, None] + 6048e3) == labels).mean() > 0.9
    assert model.predict_one({"x0": MONDAY + 6048e3}) == "night"


def test_the_evidence_is_a_ratio_of_kernel_sums_around_the_clock():
    seconds, labels = stream(500)
    seconds -= seconds % 900
    densities = (
        opened(learned({"t": seconds}, labels, **DECLARED, **TEXTBOOK))
        .predictor(exact=True)
        .densities
    )
    queries = np.arange(0, time.WEEK, 900.0 * 7)
    found = np.exp(densities.log_densities(np.zeros(len(queries), np.int64), queries))
    gaps = ((queries[:, None] - (seconds - MONDAY)) / time.DAY + 0.5) % 1 - 0.5
    same_day = queries[:, None] // time.DAY == (seconds - MONDAY) // time.DAY % 7
    for place, own in enumerate(labels == np.unique(labels)[:, None]):
        near = np.exp(-0.5 * (gaps / (time.WIDTH * own.sum() ** -0.2)) ** 2)
        for channel, kernel in zip(time.Time.channels.values(), (near, same_day), strict=True):
            expected = kernel[:, own].mean(axis=1) / kernel.mean(axis=1)
            np.testing.assert_allclose(found[channel, :, place], expected, atol=1e-6)


def test_events_just_before_midnight_speak_for_those_just_after():
    days = MONDAY + 86_400 * np.arange(70)
    model = learned({"t": np.r_[days - 1200, days + 43_200]}, ["a"] * 70 + ["b"] * 70, **DECLARED)
    assert model.predict_proba_one({"t": "2026-06-01T00:20:00"})["a"] > 0.9


@pytest.mark.parametrize("step", [1, 86_400], ids=["times", "dates"])
def test_a_time_that_says_nothing_leaves_a_rare_class_its_prior(step):
    seconds, _ = stream(10_000)
    seconds -= seconds % step
    model = learned({"t": seconds}, np.arange(10_000) % 50 == 0, calibrate=False, **DECLARED)
    rare = model.predict_proba_many({"t": seconds})[:, 1]
    assert rare.mean() == pytest.approx(0.02, rel=0.05)
    assert 0.01 < rare.min() < rare.max() < 0.035


def test_forgetting_follows_a_change_of_hours():
    seconds, labels = stream(8000)
    moved = seconds + 12 * 3600 * (np.arange(8000) >= 3000)
    model = learned({"t": moved}, labels == "night", half_life=500, **DECLARED)
    assert model.predict_one({"t": "2026-06-01T12:30:00"}) == "true"
    assert model.predict_one({"t": "2026-06-01T00:30:00"}) == "false"


@pytest.mark.parametrize("options", [{}, {"half_life": 40}, TEXTBOOK])
def test_batching_and_reloading_never_change_the_state(options):
    seconds, labels = stream(400)
    events = [{"t": t if row % 9 else None, "x": row % 5} for row, t in enumerate(iso(seconds))]
    engine = engine_of(events[:3], labels[:3], **options)
    for event, label in zip(events[3:100], labels[3:100], strict=True):
        engine.learn_one(event, label, 1.0)
    engine = Engine.from_bytes(engine.to_bytes())
    assert engine.learn(events[100:], labels[100:]) == {}
    assert engine.to_bytes() == engine_of(events, labels, **options).to_bytes()


@pytest.mark.parametrize("bad", ["yesterday", "2026-02-30T10:00:00", 1e30, True])
def test_what_is_no_time_is_refused(bad):
    model = NaiveBayes(**DECLARED)
    with pytest.raises(Refused, match="must be a time") as refusal:
        model.learn_many({"t": [MONDAY, bad]}, ["a", "b"])
    assert (refusal.value.reason, model.classes) == ("bad_time", [])


def test_a_number_can_be_restarted_as_a_time_and_is_then_summarised_by_hour_and_day():
    seconds, labels = stream(3000)
    engine = engine_of([{"t": s} for s in seconds.tolist()], labels)
    engine.change(features={"t": "time"})
    assert engine.learn([{"t": s} for s in seconds.tolist()], labels) == {}
    (feature,) = Engine.from_bytes(engine.to_bytes()).summary().features
    assert set(feature.weights) == {"time of day", "day of week"}
    assert {"Saturday", "Sunday"} < set(feature.classes["weekend"].categories)
    assert next(iter(feature.classes["night"].categories))[:2] in {"22", "23", "00", "01", "02"}
    night, weekend = feature.classes["night"], feature.classes["weekend"]
    assert (len(night.hours), len(weekend.days)) == (24, 7)
    assert (sum(night.hours), sum(weekend.days)) == pytest.approx((1, 1))
    assert night.hours[0] > 5 * night.hours[12]
    assert min(weekend.days[5:]) > max(weekend.days[:5])


@pytest.mark.parametrize(("days", "least", "most"), [(3, 0.5, 2), (7, 3, 6)])
def test_under_provisional_labels_a_weekday_counts_only_once_it_has_filled(days, least, most):
    """Of three days the last has just begun, with a fraud. Of seven it has many more frauds."""
    count, model = 2000 * (days - 1) + (2000 if days == 7 else 3), NaiveBayes(calibrate=False)
    day = np.arange(count) // 2000
    times = np.datetime64("2026-03-02T12:00:00") + day * np.timedelta64(1, "D")
    is_fraud = np.arange(count) % np.where(day == 6, 10, 100) == 0
    model.learn_many({"at": times}, np.where(is_fraud, "fraud", "fine"))
    model.learn_one({"at": times[0]}, "fraud", replaces="fine")
    model.__setstate__(model.__getstate__())
    found = model.predict_proba_many({"at": times[-1:]})[0, model.classes.index("fraud")]
    assert least < found / is_fraud.mean() < most

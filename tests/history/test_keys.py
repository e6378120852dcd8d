import math
import pickle

import pandas as pd
import pytest

from streamnb import History
from streamnb.errors import SettingsError
from tests.history.samples import START, payments


def test_keys_stand_for_named_features_and_drop_keeps_the_key_out():
    named = {
        "card.gap": {"statistic": "since_last", "by": "card"},
        "card.count_1h": {"statistic": "count", "by": "card", "half_life": "1h"},
        "card.count_30d": {"statistic": "count", "by": "card", "half_life": "30d"},
        "card.fraud_rate_2h": {"statistic": "rate", "of": "fraud", "by": "card", "half_life": "2h"},
        "card.fraud_rate_1d": {"statistic": "rate", "of": "fraud", "by": "card", "half_life": "1d"},
        "card.fraud_rate": {"statistic": "rate", "of": "fraud", "by": "card"},
        "card.amount_deviation": {
            "statistic": "deviation",
            "of": "amount",
            "by": "card",
            "log": True,
        },
        "card.country_share": {
            "statistic": "count",
            "by": ["card", "country"],
            "half_life": "30d",
            "over": "card.count_30d",
        },
    }
    own = {"total": {"statistic": "sum", "of": "amount", "by": "card"}}
    frame, found = pd.DataFrame(payments(400)), []
    for table in (
        {"features": named | own},
        {"keys": ["card"], "rates_of": ["fraud"], "features": own},
    ):
        history = History(time="time", drop=["card"], **table)
        history.label_many(frame, ["fraud", "fine"] * 200, frame["time"])
        found.append(history.extend_many(frame))
    pd.testing.assert_frame_equal(*found)
    assert "card" not in found[1]


def test_a_count_over_another_is_its_log_share_and_does_not_rise_with_the_stream():
    countries = ["DE", "DE", "DE", "FR"] * 500 + ["BR", None]
    events = [{"time": START, "card": "a", "country": each} for each in countries]
    extended = History(time="time", keys=["card"]).extend_many(events)
    shares = [event["card.country_share"] for event in extended]
    assert shares[:4] == pytest.approx([0, 0, 0, math.log(1 / 4)])
    assert [shares[403], shares[1999]] == pytest.approx([math.log(1 / 4)] * 2)
    assert shares[-2:] == [pytest.approx(-math.log(2001)), None]


@pytest.mark.parametrize(
    ("statistic", "over"),
    [
        ("count", "nothing"),
        ("count", "card.gap"),
        ("count", "own"),
        ("since_last", "card.count_1h"),
    ],
)
def test_only_a_count_can_be_over_a_plain_count(statistic, over):
    own = {"own": {"statistic": statistic, "by": "card", "over": over}}
    with pytest.raises(SettingsError, match=f"'own' is over '{over}'; both must be counts"):
        History(time="time", keys=["card"], features=own)


def test_the_count_that_shares_are_over_cannot_be_replaced_even_before_a_category_has_come():
    own = {"card.count_30d": {"statistic": "since_last", "by": "card"}}
    with pytest.raises(SettingsError, match=r"is over 'card\.count_30d'"):
        History(time="time", keys=["card"], features=own)


def test_a_field_that_comes_late_joins_whatever_the_batches():
    events = payments(300)
    for number, event in enumerate(events[100:]):
        event |= {"tip": number % 5 if number != 50 else "pending", "shop": f"s{number % 3}"}
    expected = pd.DataFrame(History(time="time", keys=["card"]).extend_many(events))
    history, found = History(time="time", keys=["card"]), []
    for number, event in enumerate(events):
        history = pickle.loads(pickle.dumps(history)) if number % 70 == 0 else history
        found.append(history.extend_one(event))
    pd.testing.assert_frame_equal(pd.DataFrame(found), expected, check_like=True)
    assert expected[["card.tip_deviation", "card.shop_share"]][200:].notna().mean().min() > 0.8


def test_the_set_is_bounded_and_leaves_out_ids_labels_times_and_dropped_fields():
    event = {f"n{n:02}": n for n in range(50)} | {f"c{n:02}": "x" for n in range(50)}
    event |= {"card": "a", "time": START, "id": 1, "label": 0, "born": "2000-01-01", "a": 1}
    added = History(time="time", keys=["card"], drop=["a"]).extend_one(event).keys() - event.keys()
    assert {name for name in added if "deviation" in name or "share" in name} == {
        *(f"card.n0{n}_deviation" for n in range(4)),
        *(f"card.c0{n}_share" for n in range(2)),
    }
    chosen = History(time="time", keys=["card"], numbers=["n40"], categories=[]).extend_one(event)
    assert sorted(chosen.keys() - event.keys())[3:] == ["card.n40_deviation"]

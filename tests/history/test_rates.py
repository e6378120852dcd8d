import math
import pickle
import random
import warnings
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from streamnb import HealthWarning, History, Refused, SettingsError
from streamnb.history.rates import Labels
from streamnb.history.spec import HistorySpec
from streamnb.history.tracker import Tracker
from tests.history.samples import DAY, HOUR, START, assert_close, payments

CLASSES = ["fine", "fraud", "refund"]
RATES = {
    f"{name} {half_life}": {"statistic": "rate", "of": name, "by": "card", "half_life": half_life}
    for name in CLASSES
    for half_life in (None, 2 * HOUR)
}
EVENTS = payments(500, late=0)


def labelled(events, seed=0):
    generator = random.Random(seed)
    labels = generator.choices(CLASSES, [8, 1, 2], k=len(events))
    return labels, [event["time"] + generator.choice([0, 60, HOUR, 5 * HOUR]) for event in events]


def twin(events, labels, times, of, half_life, **_):
    for event in events:
        rows = zip(events, labels, times, strict=True)
        known = [
            (e["card"], label, at) for e, label, at in rows if at < event["time"] and "card" in e
        ]
        share = (sum(label == of for _, label, _ in known) + 0.5) / (len(known) + 1)
        own = [
            (0.5 ** ((event["time"] - at) / (half_life or math.inf)), label == of)
            for card, label, at in known
            if card == event.get("card")
        ]
        lean = 0.5 / min(share, 1 - share)
        rate = (sum(w * hit for w, hit in own) + lean * share) / (sum(w for w, _ in own) + lean)
        odds = rate / (1 - rate) / (share / (1 - share))
        yield math.log(odds) if "card" in event else None


def told_ahead(events, labels, times, **table):
    history = History(**{"time": "time", "features": RATES} | table)
    history.label_many(events, labels, times)
    return history.extend_many(events)


def test_each_rate_equals_its_twin():
    labels, times = labelled(EVENTS)
    found = told_ahead(EVENTS, labels, times)
    for name, statistic in RATES.items():
        assert_close(found, name, list(twin(EVENTS, labels, times, **statistic)))


@pytest.mark.parametrize("seed", range(5))
def test_changing_a_label_changes_no_feature_before_it_arrives(seed):
    labels, times = labelled(EVENTS, seed)
    table = {"keys": ["card", "country"], "rates_of": ["fraud"]}
    expected = told_ahead(EVENTS, labels, times, **table)
    row = random.Random(seed).choice([n for n in range(150) if "card" in EVENTS[n]])
    labels[row] = "fine" if labels[row] == "fraud" else "fraud"
    found = told_ahead(EVENTS, labels, times, **table)
    before = sum(event["time"] <= times[row] for event in EVENTS)
    assert found[:before] == expected[:before]
    assert found[before:] != expected[before:]


def test_rates_find_the_bad_keys_and_say_nothing_of_shuffled_labels():
    generator = np.random.default_rng(0)
    events = {"card": generator.integers(0, 100, 8000), "time": START + 60 * np.arange(8000)}
    labels = generator.random(8000) < np.where(events["card"] < 20, 0.6, 0.1)
    for given, low, high in ((labels, 0.7, 1), (generator.permutation(labels), 0.47, 0.53)):
        rates = told_ahead(
            events, given, events["time"], features={}, keys=["card"], rates_of=[True]
        )
        for name in ("card.true_rate", "card.true_rate_2h")[: 1 if low > 0.5 else 2]:
            assert low < roc_auc_score(given, rates[name]) < high


@pytest.mark.filterwarnings("ignore:the events have no column")
@pytest.mark.parametrize("seed", range(3))
def test_batching_a_peek_and_a_save_and_load_change_nothing(seed):
    events, generator = payments(2500, seed, cards=300, late=0), random.Random(seed)
    labels, times = labelled(events, seed)
    table = {"time": "time", "features": RATES, "expire": "6h", "max_keys": 150}
    history, found = History(**table), []
    for start, end in pairwise([0, *sorted(generator.choices(range(2500), k=20)), 2500]):
        history.label_many(events[start:end], labels[start:end], times[start:end])
        before = pickle.dumps(history)
        peeked = history.extend_many(events[start : start + 1], count=False)
        assert pickle.dumps(history) == before
        history = pickle.loads(before)
        found += history.extend_many(events[start:end])
        assert start == end or found[start] == peeked[0]
    assert found == told_ahead(events, labels, times, **table)


def test_a_label_without_a_time_has_arrived_at_the_latest_event():
    history, old = History(time="time", features=RATES), {"card": "a", "time": START}
    assert history.extend_one(old)["fraud 7200"] == 0
    history.extend_one(now := {"card": "b", "time": START + DAY})
    history.label_many(pd.DataFrame([old, now]), pd.Series(["fraud", "fine"]))
    found = history.extend_many(
        [now | {"card": "a"}, {"card": "a", "time": START + DAY + 2 * HOUR}]
    )
    assert_close(found, "fraud 7200", np.log([3, 2]))


def test_rates_without_fading_need_no_time():
    history = History(features={"rate": RATES["fraud None"]})
    history.label_one({"card": "a"}, "fraud")
    history.label_one({"card": "b"}, "fine")
    assert_close(
        history.extend_many([{"card": card} for card in "abc"]), "rate", np.log([3, 1 / 3, 1])
    )
    with pytest.raises(SettingsError, match="give the history a time"):
        history.label_one({"card": "a"}, "fraud", START)


def test_a_stray_time_does_not_stop_later_labels_from_counting():
    history = History(time="time", features=RATES)
    for at, label in ((0, "fine"), (30 * DAY, "fine"), (60, "fraud"), (120, "fraud")):
        history.extend_one(event := {"card": "a", "time": START + at})
        history.label_many([event, event | {"card": "b"}], [label, "fine"])
    soon, later = (history.extend_one(event | {"time": START + at}) for at in (180, DAY))
    assert soon["fraud 7200"] > 0.5 > 0.01 > later["fraud 7200"]


def test_a_replaced_label_leaves_no_trace():
    spec = HistorySpec(time="time", keys=("card",), rates_of=("fraud", "fine"))
    direct, provisional = Tracker(spec), Tracker(spec)
    readings, _ = direct.read(EVENTS)
    labels, times = labelled(EVENTS)
    arrivals, real = 1e6 * np.array(times), np.array(labels) != "fine"
    direct.tell(Labels.read(readings.keys, labels, np.where(real, arrivals, readings.times))[0])
    provisional.tell(Labels.read(readings.keys, ["fine"] * 500, readings.times)[0])
    defaults, _ = Labels.read(readings.keys[real], ["fine"] * real.sum(), readings.times[real])
    provisional.tell(defaults.withdrawn(arrivals[real]))
    provisional.tell(Labels.read(readings.keys[real], np.array(labels)[real], arrivals[real])[0])
    later = readings._replace(times=np.full(500, arrivals.max() + 1))
    np.testing.assert_allclose(provisional.features(later), direct.features(later), atol=1e-9)


LATER = START + 86_000


@pytest.mark.parametrize(
    ("label", "time", "message"),
    [(None, LATER, "label is missing"), ("fraud", "soon", "label's time"), ("fine", None, "time")],
)
def test_a_refused_label_changes_nothing(label, time, message):
    history = History(time="time", features=RATES)
    before = pickle.dumps(history)
    with pytest.raises(Refused, match=f"row 1: .*{message}"):
        history.label_many(EVENTS[:2], ["fine", label], [LATER, time])
    assert pickle.dumps(history) == before


def test_labelling_events_whose_key_was_dropped_draws_a_warning():
    history = History(time="time", features=RATES, drop=["card"])
    with pytest.warns(UserWarning, match="no column 'card'"):
        history.label_one(history.extend_one({"card": "a", "time": START}), "fraud")


def test_a_class_that_never_comes_and_a_key_that_never_repeats_are_named():
    events = {"ref": np.arange(3000), "card": np.arange(3000) % 7, "time": START + np.arange(3000)}
    history = History(time="time", keys=["ref", "card"], rates_of=["Fraud"])
    history.label_many(events, ["fraud", "fine"] * 1500, events["time"])
    with pytest.warns(HealthWarning) as caught:
        history.extend_many(events)
    first, second = (str(each.message) for each in caught)
    assert "key 'ref' has come twice" in first
    assert "no label so far is 'Fraud'" in second


def test_a_rate_that_has_expired_does_not_come_back_with_the_next_label():
    rate = {"statistic": "rate", "of": "fraud", "by": "card"}
    history = History(time="time", expire="1d", features={"rate": rate})
    first = [{"time": START, "card": card} for card in "ab" * 20]
    history.label_many(first, ["fraud", "fine"] * 20)
    assert history.extend_one({"time": START + HOUR, "card": "a"})["rate"] > 3
    history.label_one({"card": "a"}, "fine", START + 20 * DAY)
    assert history.extend_one({"time": START + 20 * DAY + HOUR, "card": "a"})["rate"] < 0


def test_a_key_with_rates_is_one_key():
    history, events = History(time="time", keys=["card"], rates_of=["a"]), payments(50)
    history.label_many(events, ["a"] * 50)
    history.extend_many([{"time": it["time"], "card": it.get("card")} for it in events])
    assert history.key_count == len({it.get("card") for it in events} - {None})


def test_a_rate_that_is_added_is_not_judged_by_the_labels_before_it(tmp_path):
    rate = {"statistic": "rate", "of": "fraud", "by": "card"}
    events, history = [{"card": n % 7} for n in range(3000)], History(features={"old": rate})
    history.label_many(events, ["fraud", "fine"] * 1500)
    history.extend_many(events)
    history.save(tmp_path / "h")
    with pytest.warns(UserWarning, match="start afresh"):
        history = History.load(tmp_path / "h", features={"new": rate | {"of": "fine"}})
    with warnings.catch_warnings(action="error"):
        history.extend_many(events)

import pickle
import random
from itertools import pairwise

import msgspec
import pandas as pd
import pytest

from streamnb import History
from streamnb.history.recent import REMEMBERED
from streamnb.history.spec import HistorySpec
from streamnb.history.tracker import Tracker
from tests.history.samples import EVERY_KIND, START, payments

COUNT = {"n": {"statistic": "count", "by": "card"}}


def named(count):
    return [event | {"id": f"p-{number}"} for number, event in enumerate(payments(count))]


def test_a_repeat_gets_its_first_features_and_is_counted_once_however_it_is_batched():
    events, generator = named(600), random.Random(0)
    expected = History(time="time", features=EVERY_KIND).extend_many(events)
    order = list(range(600))
    for number in generator.choices(range(600), k=150):
        order.insert(order.index(number) + generator.choice([1, 2, 40]), number)
    history, found = History(time="time", features=EVERY_KIND), []
    for start, end in pairwise([0, *sorted(generator.choices(range(750), k=20)), 750]):
        batch = [events[number] for number in order[start:end]]
        found += map(history.extend_one, batch) if start % 2 else history.extend_many(batch)
        history = pickle.loads(pickle.dumps(history))
    assert found == [expected[number] for number in order]


def test_asking_about_an_event_that_was_just_counted_gives_its_features_with_or_without_its_id():
    history = History(time="time", features=EVERY_KIND, drop=["id"])
    counted = history.extend_many(events := named(200))
    for event, expected in zip(events[-20:], counted[-20:], strict=True):
        assert history.extend_one(event, count=False) == expected
        assert history.extend_one(event | {"id": None}, count=False) == expected


def test_events_that_only_look_alike_are_each_counted():
    history, event = History(time="time", features=COUNT), {"card": "a", "time": START}
    alike = [
        event,
        event,
        event | {"id": 1},
        event | {"id": 2},
        event | {"id": 2, "time": START + 1},
    ]
    assert [each["n"] for each in history.extend_many(alike)] == [0, 1, 2, 3, 4]


def test_an_id_that_is_the_key_makes_no_repeats():
    history = History(features={"n": {"statistic": "count", "by": "id"}})
    assert history.extend_many(pd.DataFrame({"id": ["a"] * 3}))["n"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("time", "counts"), [("2026-03-01 09:30", [0, 0]), ("2026-03-01", [0, 1])])
def test_a_machines_reading_is_known_by_its_time_of_day_and_its_values(time, counts):
    features = {"n": {"statistic": "count", "by": "id"}}
    features["usual"] = {"statistic": "mean", "of": "heat", "by": "id"}
    history, reading = History(features=features, time="at"), {"id": "m", "at": time, "heat": 5}
    assert [history.extend_one(reading)["n"] for _ in range(2)] == counts


def test_only_the_latest_events_are_remembered():
    history, count = History(features=COUNT), 2 * REMEMBERED + 10
    history.extend_many({"id": list(range(2, count + 2)), "card": ["a"] * count})
    again = [{"id": count + 2 - back, "card": "a"} for back in (REMEMBERED, REMEMBERED + 1)]
    assert [event["n"] for event in history.extend_many(again)] == [count - REMEMBERED, count]
    assert len(pickle.dumps(history)) < 41 * REMEMBERED


def test_a_copy_that_follows_the_rows_knows_each_new_event_and_forgets_the_oldest():
    spec = msgspec.convert({"features": COUNT}, HistorySpec)
    leader, follower, count = Tracker(spec), Tracker(spec), 0

    def asked(id_):
        return follower.extend_one({"id": id_, "card": "a"}, count=False)["n"]

    for table in leader.stores:
        table.take_changes()
    for more in (5, 1, REMEMBERED - 2, 3):
        events, count = [{"id": count + n, "card": "a"} for n in range(more)], count + more
        leader.features(leader.read(events)[0])
        for own, other in zip(follower.stores, leader.stores, strict=True):
            own.put(*other.take_changes())
        oldest = max(count - REMEMBERED, 0)
        assert [*map(asked, (oldest - 1, oldest, count - 1))] == [count, oldest, count - 1]

"""A model holds nobody's row. The people are made up, and the file is read as a stranger would."""

import re
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pytest
import zstandard

from streamnb import History, NaiveBayes
from streamnb.model.engine import Engine
from streamnb.model.input.feature import category_code
from streamnb.model.input.type_rules import is_card_number
from streamnb.model.options import Options

pytestmark = pytest.mark.filterwarnings("ignore::streamnb.HealthWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"


def cards(count, random):
    stems = 4 * 10**14 + random.choice(10**14, count, replace=False)
    return [
        next(n for n in range(10 * s, 10 * s + 10) if is_card_number(n)) for s in stems.tolist()
    ]


def people(count):
    random = np.random.default_rng(0)
    salary = random.lognormal(10.8, 0.4, count).round(2)
    columns = {
        "email": [f"person{n}@example.org" for n in range(count)],
        "card": [f"{n:_}".replace("_", " ") for n in cards(count, random)],
        "salary": salary,
        "debt": random.gamma(2, 9000, count).round(2),
        "age": random.integers(18, 80, count),
        "country": random.choice(["NL", "BR", "Tuvalu"], count, p=[0.6, 0.398, 0.002]).tolist(),
    }
    return columns, np.where(salary * random.lognormal(0, 0.3, count) > 60_000, "high", "low")


def trained(columns, labels, weights=None, **options):
    model = NaiveBayes(**options)
    model.learn_many(columns, labels, weights)
    return model


def raw(model):
    """The file's decompressed bytes, and what they decode to."""
    body = zstandard.decompress(model.__getstate__()[16:])
    return body, msgspec.msgpack.decode(body)


def kept_values(document):
    arrays = document["arrays"]
    return np.frombuffer(arrays["recent.values"] + arrays.get("memory.values", b""))


@pytest.mark.parametrize(
    ("count", "options"),
    [(20_000, {}), (300, {}), (5000, {"calibrate": False, "density": "gaussian"})],
)
def test_the_raw_arrays_hold_no_address_no_card_and_no_row(count, options):
    columns, labels = people(count)
    body, document = raw(trained(columns, labels, **options))
    assert b"@example.org" not in body
    assert not re.search(rb"\d[\d ]{15}", body)
    assert sorted(text for _, text in document["spellings"]) == ["BR", "NL"]

    kept = kept_values(document)
    assert len(kept) > 5 * min(count, 1000)
    hashes = [*map(category_code, columns["email"] + columns["card"])]
    assert not np.isin([*columns["salary"], *columns["debt"], *hashes], kept).any()
    # Nowhere do one person's two amounts lie near each other, as in a row.
    for array in document["arrays"].values():
        numbers = np.frombuffer(array[: len(array) // 8 * 8])
        owners = dict(zip(columns["salary"].tolist(), columns["debt"].tolist(), strict=True))
        for place in np.flatnonzero(np.isin(numbers, columns["salary"])).tolist():
            assert owners[numbers[place]] not in numbers[max(place - 6, 0) : place + 7]


@pytest.mark.parametrize("kind", [int, str, float])
def test_cards_that_come_as_plain_numbers_are_not_kept_as_numbers(kind):
    numbers = cards(2000, np.random.default_rng(0))
    numbers[0] += 1  # Mistyped.
    columns, labels = people(2000)
    body, _ = raw(trained({"card": [*map(kind, numbers)], "age": columns["age"]}, labels))
    for number in numbers:
        assert np.float64(number).tobytes() not in body
    assert not re.search(rb"\d{16}", body)


@pytest.mark.parametrize("share", [0.15, 0.4])
@pytest.mark.parametrize("others", [1, 10**8])
def test_cards_among_other_numbers_are_not_kept_as_numbers(share, others):
    """The others are 0 for cash, or the numbers of accounts."""
    random = np.random.default_rng(0)
    numbers, is_card = cards(2000, random), random.random(2000) < share
    paid_with = np.where(is_card, numbers, random.integers(others, size=2000)).tolist()
    body, _ = raw(trained({"paid_with": paid_with}, people(2000)[1]))
    assert not any(np.float64(number).tobytes() in body for number in numbers)


@pytest.mark.parametrize("seed", range(20))
def test_other_long_numbers_and_amounts_with_a_stray_card_stay_numbers(seed):
    random, engine = np.random.default_rng(seed), Engine(Options(density="gaussian"))
    amounts = cards(1, random) + random.gamma(2, 50, 99).tolist()
    sizes = random.integers(2 * 10**15, 7 * 10**15, 100).tolist()
    engine.learn([{"a": a, "b": b} for a, b in zip(amounts, sizes, strict=True)], ["x", "y"] * 50)
    assert [it.family for it in engine.vocabulary.features] == ["gaussian", "gaussian"]


@pytest.mark.parametrize("seed", range(10))
def test_one_size_that_passes_for_a_card_stays_a_number_but_a_few_cards_do_not(seed):
    random, engine = np.random.default_rng(seed), Engine(Options(density="gaussian"))
    sizes = np.where(random.random(600) < 0.1, 2**45, random.integers(10**9, size=600)).tolist()
    few = random.choice([*cards(3, random), 0], 600).tolist()
    engine.learn([{"a": a, "b": b} for a, b in zip(sizes, few, strict=True)], ["x", "y"] * 300)
    assert is_card_number(2**45)
    assert [it.family for it in engine.vocabulary.features] == ["gaussian", "categorical"]


@pytest.mark.parametrize("spell", [int, float, str, "0{}".format, lambda it: it * 1000 + 123])
@pytest.mark.parametrize("at_once", [1, 600])
def test_cards_that_stray_into_a_settled_number_keep_six_digits(spell, at_once):
    random, model = np.random.default_rng(0), NaiveBayes()
    strays = [*map(spell, cards(100, random))]
    events = [{"amount": it} for it in random.gamma(2, 50, 500).tolist() + strays]
    for start in range(0, 600, at_once):
        if at_once == 1:
            model.learn_one(events[start], start % 2)
        else:
            model.learn_many(events, [0, 1] * 300)
    body, _ = raw(model)
    assert not any(np.float64(it).tobytes() in body for it in strays)
    assert np.float64(f"{float(strays[-1]):.5e}").tobytes() in body


@pytest.mark.parametrize("declared", [None, {"x0": "auto"}])
@pytest.mark.parametrize(
    ("origin", "step"),
    [(4123456789012, 1), (4123456789012, 0.001), (1.7123456e18, 2.0**20), (4.123456e17, 2.0**20)],
)
def test_a_feature_whose_numbers_are_all_that_long_keeps_every_digit(declared, origin, step):
    random, labels = np.random.default_rng(0), np.arange(2000) % 2
    near = step * (random.integers(1000, size=(2000, 1)) + 500 * labels[:, None])
    far = near + origin
    models = [NaiveBayes(calibrate=False, features=declared) for _ in range(2)]
    for model, rows in zip(models, (near, far), strict=True):
        model.learn_many(rows, labels)
    expected = models[0].predict_proba_many(near)
    np.testing.assert_allclose(models[1].predict_proba_many(far), expected, atol=0.05)


def test_no_warning_advises_reading_cards_as_numbers():
    engine = Engine(Options())
    engine.learn([{"card": it} for it in cards(300, np.random.default_rng(0)) * 10], ["a"] * 3000)
    assert engine.health() == []


def test_a_history_does_not_take_a_card_for_an_amount():
    event = {"time": "2026-01-01T09:00:00Z", "shop": "a", "card": 4111111111111111, "amount": 5}
    extended = History(time="time", keys=["shop"]).extend_one(event)
    assert [name for name in extended if "deviation" in name] == ["shop.amount_deviation"]


def test_a_kept_number_does_not_point_to_its_support_point():
    """In a small model every value is a support point."""
    columns, labels = people(300)
    engine = Engine(Options())
    engine.learn([{"salary": x} for x in columns["salary"]], labels)
    kept, salaries = engine.recent.matrix()[:, 0], columns["salary"]
    nearest = np.abs(kept[:, None] - salaries).argmin(axis=1)
    assert (nearest == np.arange(300)).mean() < 0.3
    assert np.corrcoef(kept[20:], salaries[20:])[0, 1] > 0.98


@pytest.mark.parametrize("tie", ["half_life", "weights"])
def test_weights_do_not_tie_support_points_to_each_other(tie):
    columns, labels = people(600)
    amounts = {name: columns[name] for name in ("salary", "debt")}
    if tie == "weights":
        model = trained(amounts, labels, np.random.default_rng(0).uniform(1, 9, 600))
    else:
        model = trained(amounts, labels, half_life=200)
    weights = np.frombuffer(raw(model)[1]["arrays"]["support_weights"])
    shared_by = Counter(f"{weight:.6g}" for weight in weights)
    assert len(weights) > 500
    assert len(shared_by) < len(weights) / 10


def test_a_card_is_not_spelled_however_common_it_is():
    random = np.random.default_rng(0)
    few = [f"{n:_}".replace("_", "-") for n in cards(3, random)] + cards(3, random)
    model = trained({"card": few * 50}, ["a", "b"] * 150, features={"card": "categorical"})
    assert raw(model)[1]["spellings"] == []


def test_a_category_is_named_only_while_it_is_common():
    def named(towns, weights=None):
        model.learn_many({"town": towns}, ["a"] * len(towns), weights)
        return {text for _, text in raw(model)[1]["spellings"]}

    model = NaiveBayes()
    assert named(["Ede", "Oss", "Oss"], [50, 1, 1]) == {"Oss"}
    assert named(["Urk"] * 200) == {"Urk"}
    model = NaiveBayes()
    assert named([f"farm {n}" if n % 20 else "Urk" for n in range(9000)]) == {"Urk"}


def test_a_text_that_is_common_in_one_feature_is_not_shown_for_another():
    engine = Engine(Options())
    events = [{"shop": "Smith", "name": "Smith" if n == 7 else f"n{n}"} for n in range(300)]
    engine.learn(events, ["fraud" if n == 7 else "fine" for n in range(300)])
    shown = {each.name: each.classes["fraud"].categories for each in engine.summary().features}
    assert shown == {"shop": {"Smith": 1.0}, "name": {}}


@pytest.mark.parametrize("half_life", [None, 100])
def test_names_that_come_and_go_do_not_depend_on_saving(half_life):
    random = np.random.default_rng(0)
    events = [{"town": f"t{random.zipf(1.2) + row // 700}"} for row in range(3000)]
    labels = random.choice(["a", "b"], 3000).tolist()
    whole, saved = (Engine(Options(half_life=half_life, calibrate=False)) for _ in range(2))
    whole.learn(events, labels)
    for start in range(0, 3000, 37):
        saved.learn(events[start : start + 37], labels[start : start + 37])
        saved = Engine.from_bytes(saved.to_bytes())
    assert saved.to_bytes() == whole.to_bytes()


def test_an_old_model_that_is_saved_again_keeps_its_common_names_and_none_of_its_rows():
    path = FIXTURES / "model-v2.snb"
    before = msgspec.msgpack.decode(zstandard.decompress(path.read_bytes()[16:]))
    after = raw(NaiveBayes.load(path))[1]
    assert after["spellings"] == before["spellings"] != []
    values, counts = np.unique(kept_values(before), return_counts=True)
    assert (counts <= 2).sum() > 50  # An event may be in both buffers.
    assert not np.isin(values[counts <= 2], kept_values(after)).any()


def test_a_batch_too_long_to_keep_gives_the_model_that_short_ones_do():
    random = np.random.default_rng(0)
    X, y, weights = random.normal(size=(2500, 40)), np.arange(2500) % 2, np.arange(2500) % 7 > 0
    options = {"calibrate": False, "density": "gaussian"}
    whole, pieces = trained(X, y, 1.0 * weights, **options), NaiveBayes(**options)
    for rows in np.array_split(np.arange(2500), 10):
        pieces.learn_many(X[rows], y[rows], 1.0 * weights[rows])
    assert whole.__getstate__() == pieces.__getstate__()

"""What stays dropped, and what a job brings back, on a name whose history has several keys."""

import pytest

from tests.harness.chargebacks import START, challenger, done, manifest, service, set_job, teach

pytestmark = pytest.mark.usefixtures("in_folder")
KEYS = {"keys": ["card", "shop"]}
SAME_KEYS, PATH = 'history.keys = ["card", "shop"]\n', 'mapping.named.y = "extra"\n'


def learned(driver, *others):
    """Its features, after some more events. Each is learned at once with the default label."""
    rows = [
        {"x": n % 11, "card": f"c{n % 7}", "shop": n % 3, "till": f"t{n % 5}"} for n in range(40)
    ]
    for _ in range(6):
        for each in (*others, driver):
            each.step()
    driver.send("events", [{"features": it, "extra": it["x"] % 4} for it in rows], at=START + 200)
    driver.settle()
    return {*manifest(driver).features}


@pytest.fixture
def live():
    with service(history=KEYS) as driver:
        teach(driver, 0, 100)
        yield driver


@pytest.mark.parametrize(
    ("key", "pair"), [("card", "shop.card_share"), ("shop", "card.shop_share")]
)
def test_one_of_two_keys_is_dropped_and_added_again(live, key, pair):
    """It comes back as the later key."""
    before = learned(live)
    done(live, "model", "set", "--drop", key)
    assert learned(live) == {name for name in before if key not in name}
    set_job(live, SAME_KEYS)
    assert learned(live) == before - {key, "card.shop_share"} | {pair}


@pytest.mark.parametrize("withheld", [[], ["x", "till"]])
@pytest.mark.parametrize(("field", "made"), [("x", "x_deviation"), ("till", "till_share")])
def test_a_dropped_field_takes_along_what_the_keys_made_of_it(field, made, withheld):
    table = KEYS | {"numbers": ["x"], "categories": ["till"], "drop": withheld}
    with service(history=table) as live:
        teach(live, 0, 100)
        assert (gone := {f"card.{made}", f"shop.{made}"}) <= (before := learned(live))
        done(live, "model", "set", "--drop", field)
        assert learned(live) == before - gone - {field}


@pytest.mark.parametrize(
    "job", [SAME_KEYS, 'history.keys = ["till"]', 'mapping.named.till = ["a", "features.till"]']
)
def test_no_job_brings_back_a_statistic_that_was_dropped_by_name_even_under_another_name(live, job):
    assert {"card.gap", "card.till_share"} <= learned(live)
    done(live, "model", "set", "--drop", "card.gap", "--drop", "card.till_share")
    done(live, "model", "export", "-o", "m.snb")
    with service(model="m.snb", past=False) as other:
        other.settle()
        set_job(other, job)
        assert learned(other).isdisjoint({"card.gap", "card.till_share"})


@pytest.mark.parametrize(
    ("own", "job", "names"),
    [
        ({"history": {"keys": ["till"]}}, 'history.keys = ["till"]', {"till.x_deviation"}),
        ({"mapping": {"named": {"y": "extra"}}}, SAME_KEYS + PATH, {"y", "card.y_deviation"}),
        (
            {"history": KEYS | {"rates_of": ["fraud"]}},
            SAME_KEYS + 'history.rates_of = ["fraud"]',
            {"shop.fraud_rate"},
        ),
    ],
)
def test_a_challengers_features_are_learned_only_once_the_own_job_has_them(live, own, job, names):
    before = learned(live)
    with challenger(live, role="learner", **own) as new:
        assert learned(live, new) == before
    set_job(live, SAME_KEYS)
    assert learned(live) == before
    set_job(live, job)
    assert learned(live) >= names


def test_a_rollback_takes_a_path_out_until_a_job_adds_it_again(live):
    before, version = learned(live), manifest(live).version
    set_job(live, PATH)
    assert {"y", "card.y_deviation"} <= (more := learned(live))
    done(live, "model", "rollback", version, "--resume-from", "version")
    live.crash()
    assert learned(live) == before
    set_job(live, PATH)
    assert learned(live) == more


def test_a_rollback_spares_a_field_that_the_restored_job_still_reads(live):
    version = manifest(live).version
    set_job(live, 'mapping.named.till = ["desk", "features.till"]')
    done(live, "model", "rollback", version)
    assert {"till", "card.till_share"} <= learned(live)


def test_a_later_challenger_learns_a_path_that_was_rolled_back_and_added_again(live):
    version = manifest(live).version
    set_job(live, PATH)
    done(live, "model", "rollback", version)
    with challenger(live, role="learner") as new:
        learned(live, new)
        set_job(live, PATH)
        learned(live, new)
        new.settle(["learner"])
        assert "y" in manifest(new).features


def test_a_dropped_field_is_not_taken_for_a_statistic_of_a_new_key(live):
    def teach_owner():
        live.send("labelled", [{"features": {"x": 1, "till.owner": "a"}, "label": "fine"}])
        return "till.owner" in learned(live)

    assert teach_owner()
    done(live, "model", "set", "--drop", "till.owner")
    set_job(live, 'history.keys = ["till"]')
    assert not teach_owner()


@pytest.mark.parametrize("order", ["provisional", "arrival", "event"])
def test_a_new_keys_slow_count_is_left_out_where_it_would_tell_late_labels_from_others(order):
    def features():
        counts = {"till.count_30d": 1, "till.count_1h": 1}
        live.send("labelled", [{"features": counts, "label": "fine"}])
        live.settle()
        return {*manifest(live).features}

    with service(label_order=order) as live:
        live.send("labelled", [{"features": {"x": n}, "label": n % 2} for n in range(100)])
        live.settle()
        set_job(live, 'history.keys = ["till"]')
        assert "till.count_1h" in features()
        assert ("till.count_30d" in features()) == (order == "event")
        done(live, "model", "set", "--features", "till.count_30d=auto")
        set_job(live, 'window = "2d"')
        assert "till.count_30d" in features()


def test_a_new_key_makes_nothing_of_a_dropped_field(live):
    done(live, "model", "set", "--drop", "x")
    set_job(live, 'history.keys = ["till"]')
    assert "till.gap" in (names := learned(live))
    assert not [it for it in names if "x_dev" in it]


def test_a_challenger_keeps_the_slow_counts_that_its_champion_has(live):
    assert "shop.count_30d" not in learned(live)
    done(live, "model", "set", "--features", "shop.count_30d=auto")
    assert "shop.count_30d" in learned(live)
    with challenger(live, role="learner") as new:
        new.settle(["learner"])
        assert [it for it in manifest(new).features if "30d" in it] == ["shop.count_30d"]

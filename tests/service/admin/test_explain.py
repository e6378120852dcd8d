"""`explain` finds an event as it was when it was scored."""

import json

import pytest

from tests.harness.chargebacks import (
    done,
    service,
    set_job,
    teach,
)

pytestmark = pytest.mark.usefixtures("in_folder")


def test_an_event_is_explained_as_the_mapping_of_its_time_read_it():
    with service() as driver:
        teach(driver, 0, 200)
        driver.send("events", [{"id": 2.0, "features": {"y": 2, "card": "c1"}}])
        driver.settle()
        set_job(driver, 'mapping.named.x = ["features.y", "features.x"]')
        assert "x" not in json.loads(done(driver, "explain", "2", "--json"))["features"]


def test_an_event_from_before_the_history_is_explained_without_it():
    with service() as driver:
        teach(driver, 0, 100)
        set_job(driver, '[history]\ndrop = ["card"]\nfeatures.n = {statistic="count", by="card"}')
        assert [*json.loads(done(driver, "explain", "7", "--json"))["features"]] == ["x", "card"]


@pytest.mark.parametrize("later", [{"x": "oops"}, {}, 5])
def test_an_event_is_explained_though_a_later_one_of_its_id_was_refused(later):
    with service() as driver:
        teach(driver, 0, 100)
        driver.send("events", [{"id": "a", "features": it} for it in ({"x": 2}, later)])
        driver.settle()
        assert json.loads(done(driver, "explain", "a", "--json"))["features"] == {"x": 2}


def test_of_two_events_with_one_id_it_explains_the_one_that_got_the_posterior():
    with service() as driver:
        teach(driver, 0, 100)
        for x in (-1, 3):  # The second has yet to be scored.
            driver.settle()
            driver.send("events", [{"id": "a", "features": {"x": x}}])
        assert json.loads(done(driver, "explain", "a", "--json"))["features"] == {"x": -1}

"""The runbooks mend a mapping and then roll back. Producers do not roll back with the model."""

import pytest

from tests.harness.chargebacks import START, done, manifest, pay, service, set_job, teach

pytestmark = pytest.mark.usefixtures("in_folder")
MEND = """
[mapping]
aliases = { frod = "fraud" }
named.x = ["features.y", "features.x"]
named.extra = "features.z"
labels.id = "ref"
"""


def test_a_rollback_of_bad_labels_keeps_the_mended_mapping():
    with service() as driver:
        good = teach(driver, 0, 200)
        done(driver, "model", "set", "--threshold", "fraud=0.3")
        driver.send("labels", [it | {"label": "frod"} for it in pay(driver, 200, 50)])
        driver.settle()
        set_job(driver, MEND)
        done(driver, "model", "rollback", good)
        driver.send("events", [{"id": "a", "features": {"y": 3, "z": 1}}], at=START + 900)
        driver.send("labels", [{"ref": "a", "label": "frod"}])
        driver.settle()
        assert driver.read_json("labelled")[-1]["features"] == {"x": 3, "z": 1}
        assert manifest(driver).class_counts == {"fine": 180, "fraud": 20 + 1}


def test_fields_that_have_moved_keep_what_is_ignored_among_them():
    with service() as driver:
        good, _ = teach(driver, 0, 200), teach(driver, 200, 50)
        set_job(driver, 'mapping = { features = "data", ignore = ["email"] }')
        done(driver, "model", "rollback", good)
        driver.send("events", [{"data": {"x": 1, "email": "a@example.org"}}], at=START + 900)
        driver.settle()
        assert driver.read_json("labelled")[-1]["features"] == {"x": 1}


def test_a_rollback_to_just_before_a_change_undoes_it():
    with service() as driver:
        version, job = teach(driver, 0, 200), manifest(driver).job
        set_job(driver, MEND)
        pay(driver, 200, 50)
        driver.settle()
        done(driver, "model", "rollback", version)
        assert manifest(driver).job == job


def test_it_also_undoes_a_change_that_the_settings_still_hold():
    with service() as driver:
        version = teach(driver, 0, 200)
    wrong = {"named": {"x": ["features.risk", "features.x"]}}
    for rolls_back in True, True, False:  # Nor does a restart redo it.
        with service(cluster=driver.cluster, mapping=wrong) as again:
            again.settle()
            if rolls_back:
                done(again, "model", "rollback", version)
            again.send("events", [{"features": {"x": 1, "risk": 9}}], at=START + 900)
            again.settle()
            assert again.read_json("labelled")[-1]["features"]["x"] == 1

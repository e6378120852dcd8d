"""`send` to a name that has a joiner."""

from pathlib import Path

import pytest

from tests.harness.chargebacks import service

pytestmark = pytest.mark.usefixtures("in_folder")


def test_a_file_is_not_sent_without_the_keys_that_the_name_needs():
    Path("rows.csv").write_text("card,x\na,1\n")
    with service(partition_by="card", partitions=2) as driver:
        driver.settle(["joiner"])
        code, _, err = driver.command("send", "rows.csv")
        assert (code, "--partition-by" in err, driver.read("events")) == (2, True, [])
        assert driver.command("send", "rows.csv", "--partition-by", "card").code == 0


def test_each_of_two_files_without_ids_is_learned():
    Path("f.csv").write_text("x\n1\n2\n3\n")
    with service() as driver:
        driver.settle()
        for _ in range(2):
            assert driver.command("send", "f.csv").code == 0
        driver.settle(["joiner"])
        ids = [it["id"] for it in driver.read_json("labelled")]
    assert (sorted(ids[:3]), len({*ids})) == (["1", "2", "3"], 6)

import pytest

from tests.harness.commands import write_iris
from tests.harness.processes import streamnb


@pytest.mark.slow
def test_refused_rows_do_not_hold_the_demo_up(tmp_path):
    lines = (file := write_iris(tmp_path / "iris.csv")).read_text().splitlines()
    lines[3] = lines[100] = ",,,,1"  # One is among the first labels, and the other is scored.
    file.write_text("\n".join(lines))
    done = streamnb("demo", "--no-broker", "--data", file)
    assert "Scored 117 events" in done.stdout, done.stderr
    assert "Dead-lettered 1: the event has no value" in done.stdout

from collections import Counter

from streamnb.service.learner.quality_check import QualityCheck
from streamnb.service.runtime.counts import Counts
from streamnb.service.runtime.metrics import Metrics, serving
from streamnb.service.versions.quality import Quality, RecentScores
from tests.harness.driver import Driver, StepClock
from tests.harness.events import labelled_events
from tests.harness.processes import free_address, http_get, metric, samples


def test_label_values_stay_bounded_and_nothing_goes_uncounted():
    address, counted = free_address(), Metrics()
    counted.committed("scorer", Counts(predictions=Counter(map(str, range(1000)))))
    with serving(address, counted):
        assert sum(each.name.endswith("predictions_total") for each in samples(address)) == 201
        assert metric(address, "predictions_total") == 1000


def test_a_bad_spell_is_counted_though_it_ends_before_a_scrape(monkeypatch):
    low, high = RecentScores(weight=1, loss=0.2), RecentScores(weight=1, loss=0.7)
    with Driver(
        role="learner", model_options={"density": "gaussian", "calibrate": False}
    ) as driver:
        for quality in (Quality(low, high, 40), Quality(high, low, 60), Quality(low, high)):
            monkeypatch.setattr(QualityCheck, "test", lambda *_, quality=quality: quality)
            driver.send("labelled", labelled_events(5))
            driver.settle(["learner"])
    with serving(address := free_address(), driver.metrics):
        assert metric(address, "surprises_total") == 2
        assert metric(address, "worse_than_prior_total") == 1


def test_a_loop_that_finishes_no_step_is_unhealthy():
    address, counted = free_address(), Metrics(StepClock())
    counted.progress["learner"] = 0.0
    with serving(address, counted):
        assert http_get(address, "/healthz") == (200, "ok\n")
        counted.clock.seconds += 61
        assert http_get(address, "/healthz") == (503, "stalled: learner\n")

"""The learner's share of the metrics."""

from streamnb.service.runtime.metrics import Metrics
from streamnb.service.versions.quality import Quality
from streamnb.service.versions.snapshots import Manifest


def report_test(metrics: Metrics, quality: Quality) -> None:
    """The model adapts to bad labels, so its quality may have recovered by the next version."""
    metrics.worse_than_prior.inc(quality.model.loss > quality.prior.loss)
    metrics.surprises.inc(quality.is_surprised())


def report_version(metrics: Metrics, manifest: Manifest) -> None:
    metrics.set_model("learner", manifest.version, manifest.created)
    metrics.model_bytes.labels("learner").set(manifest.size)
    metrics.paused.labels("learner").set(manifest.progress.paused)
    quality = manifest.progress.quality
    for predictor, scores in (("model", quality.model), ("prior", quality.prior)):
        for figure, value in (scores.figures() or {}).items():
            metrics.quality[figure].labels(predictor).set(value)

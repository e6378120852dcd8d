"""One self-contained HTML page about an evaluation. The template escapes every name."""

import jinja2
import numpy as np
from markupsafe import Markup

from streamnb.evaluation import figures, plots
from streamnb.evaluation.prequential import Evaluation
from streamnb.evaluation.sample import Sample
from streamnb.model.summary import FeatureSummary
from streamnb.terminal import printable

_MOST_FEATURES, _MOST_CONFUSED, _MOST_CATEGORIES = 200, 40, 7
_GRID_POINTS = 300
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("streamnb", "evaluation"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: value if isinstance(value, Markup) else printable(value),
)


def render(name: str, evaluation: Evaluation, sample: Sample) -> str:
    engine, scores = evaluation.model.engine, evaluation.model.scores
    by_size = sorted(engine.classes, key=engine.class_counts.__getitem__, reverse=True)
    drawn = sorted(by_size[: len(plots.COLOURS)])
    summary = engine.summary()
    features = sorted(summary.features, key=lambda feature: -feature.contribution)

    rivals = {key: each for key, each in evaluation.rivals.items() if each is not evaluation.model}
    trials = zip(({"model": evaluation.model} | rivals).items(), plots.COLOURS, strict=False)
    lines = {key: (trial.scores.curve, colour) for (key, trial), colour in trials}
    lines["majority class"] = evaluation.baselines.majority.curve, plots.GREY
    lines["repeat last label"] = evaluation.baselines.repeat, plots.LIGHT_GREY

    histogram = scores.histogram()

    def densities(feature: str, low: float, high: float) -> str:
        grid = np.linspace(low, high, _GRID_POINTS)
        fitted = dict(zip(engine.classes, engine.density(feature, grid), strict=True))
        return plots.densities(grid, [(fitted[c], sample.values(feature, c)) for c in drawn])

    def categories(feature: FeatureSummary) -> list[tuple[str, list[float]]]:
        """The commonest, each with its share of each class."""
        found = [(c in feature.classes and feature.classes[c].categories) or {} for c in drawn]
        shares = {key: [each.get(key, 0) for each in found] for some in found for key in some}
        return sorted(shares.items(), key=lambda item: (-max(item[1]), item[0]))[:_MOST_CATEGORIES]

    return _TEMPLATES.get_template("report.html").render(
        name=name,
        evaluation=evaluation,
        figures=figures,
        colours=plots.COLOURS,
        learning_curve=plots.learning_curve(list(lines.values()), evaluation.rows - scores.rows),
        line_colours=[(key, colour) for key, (_, colour) in lines.items()],
        reliability=plots.reliability(scores.reliability()),
        precision_recall=histogram
        and plots.precision_recall(histogram, evaluation.within_budget()),
        log_reliability=histogram and plots.log_reliability(histogram),
        confused=scores.by_class(sorted(by_size[:_MOST_CONFUSED])),
        classes=by_size,
        class_colours=list(zip(drawn, plots.COLOURS, strict=False)),
        summary=summary,
        features=features,
        features_drawn=features[:_MOST_FEATURES],
        densities=densities,
        categories=categories,
    )

"""One self-contained HTML page about an evaluation. The template escapes every name."""

import jinja2
import numpy as np
from markupsafe import Markup

from streamnb.evaluation import figures, plots
from streamnb.evaluation.prequential import Evaluation
from streamnb.evaluation.ranking import FEWEST_EVENTS
from streamnb.files.chunk import Chunk
from streamnb.jit import Floats
from streamnb.model.input.values import for_display
from streamnb.model.summary import FeatureSummary, log_density_of_codes
from streamnb.terminal import printable

_MOST_FEATURES, _MOST_CONFUSED, _MOST_CATEGORIES = 200, 40, 7
_GRID_POINTS = 300
_MOST_PER_FEATURE, _MOST_IN_ALL = 20_000, 2_000_000
_KEY, _CLASS, _VALUE, _WEIGHT = range(4)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("streamnb", "evaluation"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: value if isinstance(value, Markup) else printable(value),
)


class Sample:
    """A uniform sample of each numeric feature: the values that drew the lowest random keys."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._classes: dict[object, int] = {}
        self._kept: dict[str, Floats] = {}

    def add(self, chunk: Chunk) -> None:
        keys, weights = self._random.random(len(chunk)), chunk.amounts
        classes = [self._classes.setdefault(label, len(self._classes)) for label in chunk.labels]
        width = len(self._kept.keys() | chunk.features.columns.keys())
        room = min(_MOST_PER_FEATURE, _MOST_IN_ALL // width)
        for name, column in chunk.features.columns.items():
            if isinstance(column, np.ndarray):
                new = np.column_stack([keys, classes, column, weights])[~np.isnan(column)]
                kept = np.concatenate([self._kept.get(name, new[:0]), new])
                if len(kept) > room:
                    kept = kept[np.argpartition(kept[:, _KEY], room)[:room]]
                self._kept[name] = kept

    def values(self, feature: str, label: str) -> Floats:
        """A row of the class's values, and a row of their weights."""
        kept = self._kept.get(feature, np.empty((0, 4)))
        is_own = (kept[:, _CLASS] == self._classes.get(label, -1)) & (kept[:, _WEIGHT] > 0)
        return np.asarray(kept[is_own, _VALUE:].T)


def render(name: str, evaluation: Evaluation, sample: Sample) -> str:
    engine, scores = evaluation.model.engine, evaluation.model.scores
    by_size = sorted(engine.classes, key=engine.class_counts.__getitem__, reverse=True)
    every_class = [*dict.fromkeys([*by_size, *scores.support])]  # A holdout may bring more.
    positive, counts = scores.positive(), engine.class_events
    # A class of a few events would set the scale of every plot by chance.
    drawn = [it for it in by_size if counts[it] >= FEWEST_EVENTS] or by_size
    drawn = sorted(sorted(drawn, key=lambda it: it != positive)[: len(plots.COLOURS)])
    summary, rows = engine.summary(), [engine.classes.index(c) for c in drawn]
    features = sorted(summary.features, key=lambda feature: -feature.contribution)

    # Beside a rare class every accuracy is near that of the majority, so it shows no learning.
    histogram, budget = scores.histogram(), evaluation.within_budget()
    figure, unscored = "log loss" if histogram else "accuracy", evaluation.rows - scores.rows
    rivals = {key: it.scores for key, it in evaluation.rivals.items() if it.scores is not scores}
    compared = [*zip(({"model": scores} | rivals).items(), plots.COLOURS, strict=False)]
    compared.append((("majority class", evaluation.majority), plots.GREY))
    lines = {key: (it.losses if histogram else it.hits, colour) for (key, it), colour in compared}
    if not histogram:
        lines["repeat last label"] = evaluation.repeat, plots.LIGHT_GREY

    def densities(feature: str, low: float, high: float) -> str:
        samples = [sample.values(feature, c) for c in drawn]
        # The model's range goes by variances, and so a long tail would leave one spike.
        ends = [end for it in samples if it.size for end in np.quantile(it[0], [0.05, 0.95])]
        if ends and (reach := (max(ends) - min(ends)) / 2):
            low, high = sorted([low, high, min(ends) - reach, max(ends) + reach])[1:3]
        grid = np.linspace(low, high, _GRID_POINTS)
        return plots.densities(grid, engine.density(feature, grid)[rows], samples)

    def profile(feature: FeatureSummary, part: str) -> str:
        return plots.profile([getattr(feature.classes.get(c), part, ()) for c in drawn])

    def categories(feature: FeatureSummary) -> list[tuple[str, list[float]]]:
        """The commonest that the model may name, each with its probability in every class."""
        named = engine.common.named([number := engine.vocabulary.numbers[feature.name]])
        (codes,) = for_display([{text: code for code, text in named.items()}])
        fitted = engine.predictor(exact=True).densities
        found = log_density_of_codes(fitted, number, np.array([*codes.values()], float))
        shares = sorted(zip(codes, np.exp(found[:, rows]).tolist(), strict=True))
        return sorted(shares, key=lambda item: -max(item[1]))[:_MOST_CATEGORIES]

    return _TEMPLATES.get_template("report.html").render(
        name=name,
        evaluation=evaluation,
        figures=figures,
        colours=plots.COLOURS,
        figure=figure,
        learning_curve=plots.learning_curve([*lines.values()], unscored, figure),
        line_colours=[(key, colour) for key, (_, colour) in lines.items()],
        reliability=plots.reliability(*scores.reliability()),
        precision_recall=histogram and plots.precision_recall(histogram, budget),
        log_reliability=histogram
        and plots.log_reliability(histogram, scores.support[positive or ""]),
        confused=sorted(every_class[:_MOST_CONFUSED]),
        classes=by_size,
        class_colours=list(zip(drawn, plots.COLOURS, strict=False)),
        summary=summary,
        features=features,
        features_drawn=features[:_MOST_FEATURES],
        densities=densities,
        profile=profile,
        categories=categories,
    )

"""An evaluation's figures as rows of text, for the terminal and the report alike."""

import math
from collections.abc import Iterable, Mapping

from streamnb.evaluation.prequential import Evaluation
from streamnb.evaluation.ranking import Threshold
from streamnb.model.summary import Summary

Table = list[list[str]]  # The first row is the heading.

# Each figure's heading, format, and format beside a rare class, in the order of showing.
_FIGURES = {
    "average_precision": ("average precision", ".3f", ".3f"),
    "roc_auc": ("ROC AUC", ".3f", ".3f"),
    "accuracy": ("accuracy", ".1%", ".2%"),
    "log_loss": ("log loss", ".3f", ".4f"),
    "ece": ("ECE", ".3f", ".4f"),
}


def method(evaluation: Evaluation) -> str:
    rows, block, scored = evaluation.rows, evaluation.block, evaluation.model.scores.rows
    if evaluation.holdout:
        how = f": the first {block:,} learned, and then the last {scored:,} scored"
    else:
        how = f" in blocks of {block:,}, each block predicted and then learned; {scored:,} scored"
    return f"{rows:,} events{how}. Labels were taken to come {evaluation.labels_came}."


def positive(evaluation: Evaluation) -> str | None:
    scores = evaluation.model.scores
    if not (name := scores.positive()):
        return None
    count, share = scores.support[name], scores.came[name] / scores.weight
    whole = "those scored" if scores.weight == scores.rows else "the weight"
    return (
        f"Average precision, ROC AUC and thresholds are for the class {name}: "
        f"{count:,} events, {share:.2%} of {whole}."
    )


def in_a_line(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {figures[key]:{how}}" for key, (name, how) in _shown(figures).items())


def _shown(figures: Mapping[str, float]) -> dict[str, tuple[str, str]]:
    """With a rare class, the usual figures differ only in later digits."""
    place = 2 if "roc_auc" in figures else 1
    return {key: (each[0], each[place]) for key, each in _FIGURES.items() if key in figures}


def side_by_side(figures: Mapping[str, Mapping[str, float]]) -> Table:
    """A row for each predictor, and a column for each figure that the first one has."""
    shown = _shown(next(iter(figures.values())))
    rows = [["", *(heading for heading, _ in shown.values())]]
    for name, own in figures.items():
        cells = (format(own[key], how) if key in own else "-" for key, (_, how) in shown.items())
        rows.append([name, *cells])
    return rows


def models(evaluation: Evaluation) -> Table:
    model, rivals = evaluation.model, evaluation.rivals.items()
    own = next((f"model ({name})" for name, trial in rivals if trial is model), "model")
    scores = {own: model.scores} | {name: it.scores for name, it in rivals if it is not model}
    scores |= {f"with {key} shuffled": each for key, each in model.shuffled.items()}
    scores["majority class"] = evaluation.majority
    figures = {name: each.figures() for name, each in scores.items()}
    return side_by_side(figures | {"repeat last label": {"accuracy": evaluation.repeat.accuracy}})


def thresholds(rows: Iterable[Threshold]) -> Table:
    return [["threshold", "alert rate", "precision", "recall"]] + [
        [_short(it.threshold), f"{it.alert_rate:.2%}", percent(it.precision), percent(it.recall)]
        for it in rows
    ]


def budget(evaluation: Evaluation) -> str | None:
    if not (evaluation.budget and (row := evaluation.within_budget())):
        return None
    name = evaluation.model.scores.positive()
    return (
        f"With --budget {name}={100 * evaluation.budget:g}%, "
        f"{row.alert_rate:.2%} of events were alerts: precision {row.precision:.1%}, recall "
        f"{row.recall:.1%}. Its threshold moves, and ended at {_short(row.threshold)}."
    )


def classes(evaluation: Evaluation) -> Table:
    return [["class", "precision", "recall", "events"]] + [
        [name, percent(scores.precision), percent(scores.recall), f"{scores.support:,}"]
        for name, scores in evaluation.classes().items()
    ]


def interactions(summary: Summary) -> Table:
    rows = ([" and ".join(pair.features), f"+{pair.gain:.3f}"] for pair in summary.interactions)
    return [["features that act together", "log loss if shuffled apart"], *rows]


def caveat(evaluation: Evaluation) -> str | None:
    """Why the figures may mislead, where the baselines show it."""
    repeat, majority = evaluation.repeat.accuracy, evaluation.majority.accuracy
    if repeat > max(evaluation.model.scores.accuracy, majority + 0.05):
        return (
            "Repeating the last label beats the model: labels come in runs. "
            "If that is only because the file is sorted, shuffle it."
        )
    return None


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _short(threshold: float) -> str:
    """Rounded down, so that the event which set it still reaches it.

    >>> [_short(each) for each in (0.0234567, 0.99998765432, 1.0)]
    ['0.02345', '0.99998765', '1']
    """
    nearest_end = min(threshold, 1 - threshold)
    if nearest_end < 1e-12:
        return repr(threshold).removesuffix(".0")
    digits = 3 - math.floor(math.log10(nearest_end))
    return f"{math.floor(threshold * 10**digits) / 10**digits:.{digits}f}"

"""An evaluation's figures as rows of text, for the terminal and the report alike."""

from streamnb.evaluation.prequential import Evaluation
from streamnb.evaluation.scores import Scores

Table = list[list[str]]  # The first row is the heading.


def method(evaluation: Evaluation) -> str:
    return (
        f"{evaluation.rows:,} events in blocks of {evaluation.block:,}, each block predicted and "
        f"then learned; {evaluation.model.scores.rows:,} scored."
    )


def models(evaluation: Evaluation) -> Table:
    rivals = evaluation.rivals.items()
    own = next((f"model ({name})" for name, trial in rivals if trial is evaluation.model), "model")
    return [
        ["", "accuracy", "log loss", "ECE"],
        _row(own, evaluation.model.scores),
        *(_row(name, trial.scores) for name, trial in rivals if trial is not evaluation.model),
        _row("majority class", evaluation.baselines.majority),
        ["repeat last label", percent(evaluation.baselines.repeat.accuracy), "-", "-"],
    ]


def classes(evaluation: Evaluation) -> Table:
    by_class = evaluation.model.scores.by_class(evaluation.model.engine.classes)
    return [
        ["class", "precision", "recall", "events"],
        *(
            [name, percent(scores.precision), percent(scores.recall), f"{scores.support:,}"]
            for name, scores in by_class.items()
        ),
    ]


def caveat(evaluation: Evaluation) -> str | None:
    """Why the figures may mislead, where the baselines show it."""
    repeat, majority = evaluation.baselines.repeat.accuracy, evaluation.baselines.majority.accuracy
    if repeat > max(evaluation.model.scores.accuracy, majority + 0.05):
        return (
            "Repeating the last label beats the model: labels come in runs. "
            "If that is only because the file is sorted, shuffle it."
        )
    return None


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _row(name: str, scores: Scores) -> list[str]:
    return [name, percent(scores.accuracy), f"{scores.log_loss:.3f}", f"{scores.ece:.3f}"]

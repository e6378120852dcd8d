"""One self-contained HTML page about an evaluation.

The page is built as a tree of elements and never from strings, so a name cannot become markup.
"""

import base64
from collections.abc import Iterable, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

import numpy as np

from streamnb.evaluation import figures, plots
from streamnb.evaluation.prequential import Evaluation
from streamnb.evaluation.sample import Sample
from streamnb.model.engine import Engine
from streamnb.model.summary import FeatureSummary
from streamnb.terminal import printable

_MOST_FEATURES, _MOST_CONFUSED, _MOST_CATEGORIES = 200, 40, 7
_GRID_POINTS = 300
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def render(name: str, evaluation: Evaluation, sample: Sample) -> str:
    engine, caveat = evaluation.model.engine, figures.caveat(evaluation)
    by_size = sorted(engine.classes, key=engine.class_counts.__getitem__, reverse=True)
    style = Element("style")
    style.text = files(__package__).joinpath("report.css").read_text("utf-8")
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", f"{name}: streamnb evaluation"),
        style,
    )
    scores = _section(
        "Scores", "Lower is better for log loss and ECE.", _table(figures.models(evaluation))
    )
    classes = _section("Classes", "Among the scored events.", _table(figures.classes(evaluation)))
    body = _tag(
        "body",
        _tag("h1", name),
        _tag("p", figures.method(evaluation)),
        *([_tag("p", caveat, class_="caveat")] if caveat else []),
        _tag("div", scores, classes, class_="row"),
        _tag("div", _learning_curve(evaluation), _reliability(evaluation), class_="row"),
        _confusion(evaluation, by_size),
        _features(engine, by_size, sample),
    )
    return "<!DOCTYPE html>\n" + tostring(_tag("html", head, body, lang="en"), "unicode", "html")


def _learning_curve(evaluation: Evaluation) -> Element:
    rivals = {
        name: each for name, each in evaluation.rivals.items() if each is not evaluation.model
    }
    trials = zip(({"model": evaluation.model} | rivals).items(), plots.COLOURS, strict=False)
    lines = {name: (trial.scores.curve, colour) for (name, trial), colour in trials}
    lines["majority class"] = evaluation.baselines.majority.curve, plots.GREY
    lines["repeat last label"] = evaluation.baselines.repeat, plots.LIGHT_GREY
    unscored = evaluation.rows - evaluation.model.scores.rows
    return _section(
        "Learning curve",
        "Accuracy in a moving window. A fall marks a change in the data.",
        _image(plots.learning_curve(list(lines.values()), unscored), "Accuracy against events"),
        _legend((name, colour) for name, (_, colour) in lines.items()),
        class_="wide",
    )


def _reliability(evaluation: Evaluation) -> Element:
    plot = plots.reliability(evaluation.model.scores.reliability())
    return _section(
        "Reliability",
        "Below the diagonal is overconfident.",
        _image(plot, "Accuracy against confidence; larger dots hold more events"),
    )


def _confusion(evaluation: Evaluation, by_size: Sequence[str]) -> Element:
    scores, classes = evaluation.model.scores, sorted(by_size[:_MOST_CONFUSED])
    rows = [_tag("tr", _tag("th"), *map(_name, classes))]
    for actual, own in scores.by_class(classes).items():
        cells = []
        for predicted in classes:
            count = scores.confusion[actual, predicted]
            hue = "0,114,178" if predicted == actual else "213,94,0"
            shade = f"background:rgba({hue},{0.55 * count / max(own.support, 1):.2f})"
            cells.append(_tag("td", f"{count:,}" if count else "·", style=shade))
        rows.append(_tag("tr", _name(actual), *cells))
    return _section(
        "Confusion matrix",
        "Rows are labels and columns are predictions." + _only(classes, by_size, "largest classes"),
        _tag("div", _tag("table", *rows), class_="scroll"),
    )


def _features(engine: Engine, by_size: Sequence[str], sample: Sample) -> Element:
    classes = sorted(by_size[: len(plots.COLOURS)])
    every = sorted(engine.summary().features, key=lambda feature: -sum(feature.weights.values()))
    drawn = every[:_MOST_FEATURES]
    cards = [
        _tag(
            "div",
            _tag("h3", feature.name),
            _tag("p", "weight: " + ", ".join(f"{k} {v:z.2f}" for k, v in feature.weights.items())),
            _densities(engine, feature, classes, sample)
            if feature.range
            else _categories(feature, classes),
        )
        for feature in drawn
    ]
    return _section(
        "Features",
        "Lines are the final model's densities and shading is the data; bars are each class's "
        "commonest categories. The features with most weight come first."
        + _only(classes, by_size, "largest classes")
        + _only(drawn, every, "features"),
        _legend(zip(classes, plots.COLOURS, strict=False)),
        _tag("div", *cards, class_="grid"),
        id="features",
    )


def _densities(
    engine: Engine, feature: FeatureSummary, classes: Sequence[str], sample: Sample
) -> Element:
    assert feature.range
    grid = np.linspace(*feature.range, _GRID_POINTS)
    fitted = dict(zip(engine.classes, engine.density(feature.name, grid), strict=True))
    curves = [(fitted[name], sample.values(feature.name, name)) for name in classes]
    return _image(plots.densities(grid, curves), "Density by class")


def _categories(feature: FeatureSummary, classes: Sequence[str]) -> Element:
    """The commonest categories, each with a bar for its share of each class."""
    found = {name: summary.categories or {} for name, summary in feature.classes.items()}
    shares = [found.get(name, {}) for name in classes]
    categories = sorted(
        {category for each in shares for category in each},
        key=lambda category: (-max(each.get(category, 0) for each in shares), category),
    )
    rows = []
    for category in categories[:_MOST_CATEGORIES]:
        bars = (
            _tag(
                "div", class_="bar", style=f"width:{each.get(category, 0):.1%};background:{colour}"
            )
            for each, colour in zip(shares, plots.COLOURS, strict=False)
        )
        rows.append(_tag("tr", _name(category), _tag("td", *bars)))
    return _tag("table", *rows)


def _only(shown: Sequence[object], every: Sequence[object], what: str) -> str:
    return (
        f" Only {len(shown)} {what} of {len(every)} are shown." if len(shown) < len(every) else ""
    )


def _section(title: str, note: str, *content: Element, **attributes: str) -> Element:
    return _tag("section", _tag("h2", title), _tag("p", note), *content, **attributes)


def _table(table: figures.Table) -> Element:
    rows = [_tag("tr", _name(name), *(_tag("td", c) for c in cells)) for name, *cells in table[1:]]
    return _tag("div", _tag("table", _tag("tr", *map(_name, table[0])), *rows), class_="scroll")


def _legend(entries: Iterable[tuple[str, str]]) -> Element:
    keys = (
        _tag("div", _tag("i", style=f"background:{colour}"), _tag("span", name))
        for name, colour in entries
    )
    return _tag("div", *keys, class_="legend")


def _name(name: str) -> Element:
    """A heading cell. Its tooltip has the whole of a name that is too long for it."""
    return _tag("th", name, title=name)


def _image(svg: str, description: str) -> Element:
    encoded = base64.b64encode(svg.encode()).decode()
    return _tag("img", src=f"data:image/svg+xml;base64,{encoded}", alt=description)


def _tag(name: str, /, *content: Element | str, **attributes: str) -> Element:
    element = Element(name, {key.rstrip("_"): printable(text) for key, text in attributes.items()})
    element.text = printable("".join(each for each in content if isinstance(each, str)))
    element.extend(each for each in content if isinstance(each, Element))
    return element

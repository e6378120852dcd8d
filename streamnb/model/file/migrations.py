"""All that reads a model of an older format, so that no part of the state knows of one.

The document is rewritten one format at a time, until the parts can restore it. The layouts and
numbers here are those of the old formats, and must not follow the code when that changes.
"""

import copy
import math
from typing import TypeVar

import msgspec
import numpy as np

from streamnb.model.file.storage import ArrayReader, Arrays, Document, blank, floats, unseal
from streamnb.model.input import values
from streamnb.model.input.type_rules import is_card_number
from streamnb.model.limits import COUNT
from streamnb.model.samples import POINTS, Table
from streamnb.model.state import State

_State = TypeVar("_State", bound=State)
_TALLY_1 = floats("total", "recent", "seen", "time")
_PROGRESS_1 = np.dtype(
    [(name, "<i8") for name in ("frozen_at", "due", "run_label", "run_length")]
    + [(name, "<f8") for name in ("rate", "mean_weight", "log_scale", "scale_squares")]
)
_PROGRESS_2 = np.dtype([*_PROGRESS_1.descr, ("block_start", "<i8"), ("losses", "<f8", 2)])


def opened(data: bytes, kind: type[_State]) -> _State:
    """The state in a model file of any format."""
    document, version = unseal(data)
    empty, has_weights = np.zeros(0), document.options.calibrate and document.events
    if version < 2:
        # What format 1 lacks is empty or turned off, so that the model gives the same posteriors.
        document.options = msgspec.structs.replace(document.options, interactions=False)
        fields = "classes", "weights", "lengths", "features", "values"
        document.put({f"recent.{name}": empty for name in fields} | {"recent.head": np.zeros(1)})
        if has_weights:
            document.put(_weights_of_format_1(document))
            document.put({"joint.choice": np.zeros(4), "joint.features": empty})
    if version < 3:
        tallies = np.zeros((len(document.features), 3))
        document.put({"common": tallies, "common.points": empty, "common.counts": empty})
        # A cell gains its recent weight, which starts as its count and its two extremes' weights.
        cells = ArrayReader(document.arrays).take("moments", np.dtype((float, 9))).reshape(-1, 9)
        document.put({"moments": np.c_[cells, cells[:, [0, 4, 6]].sum(axis=1)]})
        # Avro's times, and in format 1 Connect's too, were learned as the counts that they hold.
        document.features = [it._replace(counts_time=it.is_numeric) for it in document.features]
        if has_weights:
            _weights_of_format_2(document)
    state = kind(document.options)
    state.restore(document)
    if version < 2:
        _keep_readings_of_format_1(state)
    if version < 3:
        _blur_kept_events(state)
    return state


def _weights_of_format_1(document: Document) -> Arrays:
    """Format 1 scales the whole logit by one temperature. That becomes the stack's first weight."""
    take, classes = ArrayReader(dict(document.arrays)).take, len(document.classes)
    old = take("progress", _PROGRESS_1, 1, within={"log_scale": (-10.0, 10.0)})
    scale = math.exp(old["log_scale"][0])
    arrays = {
        "progress": np.array([(*old.item(), document.events, (32.0, 0.0))], _PROGRESS_2),
        "stack.weights": scale * np.eye(5)[0],
        "stack.loss": np.array([30.0]),
        "stack.information": 30.0 * np.eye(5),
        "stack.classes": np.zeros((classes, 7)),
    }
    # Each weight had a value and its squares. Its lagged copy and its mean start at the value.
    for name, channels in (("weights.shared", 4), ("weights.own", 4), ("weights.bias", 1)):
        size = len(document.arrays.get(name, b"")) // (16 * channels)
        weights = take(name, float, size, channels, 2, within=(-1e15, 1e15))
        arrays[name] = weights.transpose(0, 2, 1)[:, [0, 1, 0, 0]]
    # The temperature scaled the log prior too, and the stack does not: the bias makes that up.
    tallies = take("tallies", _TALLY_1, size, within={"recent": COUNT, "time": COUNT})
    decay = math.log(2.0) / (document.options.half_life or math.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.log(tallies["recent"]) + decay * (tallies["time"] - document.events)
        log_prior = logs - np.logaddexp.reduce(logs)
    arrays["weights.bias"][:, 3, 0] += (1 - 1 / scale) * log_prior.clip(-20.0)
    return arrays


def _weights_of_format_2(document: Document) -> None:
    """The weights now step when a block closes, so they need no tests of it and no lagged copy."""
    take = ArrayReader(document.arrays).take
    progress = take("progress", _PROGRESS_2, 1)
    progress["run_length"] = 0  # The open block's events will be counted again.
    arrays = {"progress": progress.view(np.uint8)[:-8], "stack.bars": np.array([3.0, 0.0])}
    for name, channels in (("weights.shared", 4), ("weights.own", 4), ("weights.bias", 1)):
        size = len(document.arrays.get(name, b"")) // (32 * channels)
        arrays[name] = take(name, float, size, 4, channels)[:, [0, 1, 3]]
    # The stack gains a last term, presence, whose weight starts at 0.
    arrays["stack.weights"] = np.append(take("stack.weights", float, 5), 0.0)
    arrays["stack.information"] = 30.0 * np.eye(6)
    arrays["stack.information"][:5, :5] = take("stack.information", float, 5, 5)
    by_class = take("stack.classes", float, len(document.classes), 7)
    arrays["stack.classes"] = np.pad(by_class, [(0, 0), (0, 1)])
    for name in ("tests.importances", "tests.sums"):
        document.arrays.pop(name, None)
    document.put(arrays)


def _keep_readings_of_format_1(state: State) -> None:
    """In format 1, "True", 1 and "null" were each a category of its own, and true no number."""
    statistics = state.statistics
    for number, feature in enumerate(list(state.vocabulary.features)):
        cells = statistics.cells_of(number)
        if feature.family == "categorical":
            codes = statistics.reservoir.sample(cells).values.tolist()
            held = {state.common.spellings.get(code, "") for code in codes}
            aliases = {}
            for text in sorted(held - {""}):
                if (usual := values.category("", text, declared=feature.declared)) != text:
                    aliases[text] = text
                    if usual and usual not in held:
                        aliases.setdefault(usual, text)
            state.vocabulary.put(feature._replace(aliases=aliases or None))
        else:
            ends = {*statistics.moments["low"][cells], *statistics.moments["high"][cells]}
            is_binary = ends <= {0.0, 1.0}
            state.vocabulary.put(feature._replace(binary=is_binary, counts_nanoseconds=True))


def _blur_kept_events(state: State) -> None:
    """Before format 3 a model kept its events exactly, and did not count its common values."""
    statistics, features = state.statistics, np.arange(state.statistics.features)
    buffers = [state.recent, state.calibration.sample] if state.calibration else [state.recent]
    matrices = [events.matrix() for events in buffers]
    table = blank(Table, features=statistics.features)
    for feature, column in enumerate(max(matrices, key=len).T):
        # A feature with long numbers that are no cards must go on learning all their digits.
        ends = statistics.moments[["low", "high"]][statistics.cells_of(feature)].tolist()
        if any(it >= 2e12 and not is_card_number(it) for pair in ends for it in pair):
            state.vocabulary.put(state.vocabulary.features[feature]._replace(cards=-1))
        found, weights = column[~np.isnan(column)], None
        if statistics.families.discrete[feature] and not statistics.is_weighted:  # It has counts.
            _, found, weights = statistics.reservoir.sample(statistics.cells_of(feature))
        points, places = np.unique(found, return_inverse=True)
        counts = np.rint(np.bincount(places, weights)).clip(1, 2**40)
        ties = np.random.default_rng(0).random(len(points))
        best = np.sort(np.argsort(ties - counts)[:POINTS])
        table.tallies[feature] = len(best), counts.sum(), np.count_nonzero(counts > 1)
        table.points[feature, : len(best)] = points[best]
        table.counts[feature, : len(best)] = counts[best]
    for events, matrix in zip(buffers, matrices, strict=True):
        labelled = events.slots.classes[: events.size], events.slots.weights[: events.size]
        batch = statistics.pack(matrix, features, *labelled)
        state.common.table = copy.deepcopy(table)  # These events are counted already.
        state.common.blur(batch, events.size)
        events.write(batch, 0)
    state.common.table = table

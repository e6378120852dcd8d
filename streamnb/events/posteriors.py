"""Posteriors as JSON, a batch at a time.

Building an object per event would cost more than scoring it. So each column is written in one
call (the ids, the probabilities, any extras) and a kernel interleaves them with the fixed text.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from streamnb._jit import Bytes, Floats, Ints, inlined, kernel
from streamnb.events.probabilities import rounded_json
from streamnb.model.scoring.compiled import CompiledPredictor
from streamnb.model.scoring.exact import Predictor

_NEWLINE, _COMMA, _CLOSE_LIST, _CLOSE_OBJECT = b"\n,]}"
_json = msgspec.json.Encoder()


class Posteriors(NamedTuple):
    """JSON Lines: row i is `text[bounds[i] : bounds[i + 1]]`, which ends in a newline."""

    text: Bytes
    bounds: Ints
    predictions: Ints


class PosteriorWriter:
    """Scores encoded rows with one version of the model and writes the output messages."""

    def __init__(self, predictor: Predictor, version: int, explain: int = 0) -> None:
        self._predictor = predictor
        self._version, self._explain = version, explain
        names = [_json.encode(name) for name in predictor.classes]
        pieces = [
            *(b',"prediction":%s,"posteriors":' % name for name in names),
            *((b"," if column else b"{") + name + b":" for column, name in enumerate(names)),
            b'},"model":%d' % version,
            b'{"id":',
        ]
        self._pieces = _array(b"".join(pieces))
        self._piece_bounds = np.cumsum([0, *map(len, pieces)], dtype=np.int64)

    def write(
        self,
        ids: Sequence[object] | Bytes,
        rows: Floats,
        fields: Sequence[dict[str, object] | None] | None = None,
    ) -> Posteriors:
        """`ids` may be JSON Lines already. `fields` holds what each event passes through."""
        lines = ids.data.toreadonly() if isinstance(ids, np.ndarray) else _json.encode_lines(ids)
        count = np.count_nonzero(ids == _NEWLINE) if isinstance(ids, np.ndarray) else len(ids)
        if count != len(rows) or (fields is not None and len(fields) != len(rows)):
            raise ValueError("every row needs one id and one set of fields")
        posteriors = self._predictor.posteriors(rows)
        predictions = np.asarray(self._predictor.decide(posteriors), dtype=np.int64)
        text, bounds = _interleave(
            _array(lines),
            self._numbers(posteriors.ravel()),
            _array(_json.encode_lines(self._extras(rows, fields))),
            predictions,
            self._pieces,
            self._piece_bounds,
        )
        return Posteriors(text, bounds, predictions)

    def message(
        self, id_: object, row: Floats, fields: dict[str, object] | None
    ) -> tuple[dict[str, object], Ints]:
        """What `write` gives for one row, decoded, without the fixed cost of bulk work."""
        posteriors = self._predictor.posteriors(row)
        predictions, classes = self._predictor.decide(posteriors), self._predictor.classes
        numbers = msgspec.json.decode(self._numbers(posteriors[0]).data)
        message = {
            "id": id_,
            "prediction": classes[predictions[0]],
            "posteriors": dict(zip(classes, numbers, strict=True)),
            "model": self._version,
        }
        for extras in self._extras(row, [fields] if fields else None):
            message |= extras
        return message, predictions

    def _numbers(self, posteriors: Floats) -> Bytes:
        if isinstance(self._predictor, CompiledPredictor):
            return _array(rounded_json(posteriors).data.toreadonly())
        return _array(_json.encode(posteriors.tolist()))

    def _extras(
        self, rows: Floats, fields: Sequence[dict[str, object] | None] | None
    ) -> list[dict[str, object]]:
        extras: list[dict[str, object]] = [{"fields": passed or {}} for passed in fields or ()]
        if self._explain:
            extras = extras or [{} for _ in rows]
            explanations = self._predictor.explain(rows, self._explain)
            for extra, explanation in zip(extras, explanations, strict=True):
                extra["explanation"] = explanation
        return extras


def _array(data: bytes | memoryview) -> Bytes:
    return np.frombuffer(data, np.uint8)


@kernel
def _interleave(
    ids: Bytes, numbers: Bytes, extras: Bytes, predictions: Ints, pieces: Bytes, piece_bounds: Ints
) -> tuple[Bytes, Ints]:
    classes = (len(piece_bounds) - 3) // 2
    size = len(ids) + len(numbers) + len(extras)
    for prediction in predictions:
        size += piece_bounds[prediction + 1] - piece_bounds[prediction]
        size += piece_bounds[-1] - piece_bounds[classes] + 2
    text = np.empty(size, np.uint8)
    bounds = np.zeros(len(predictions) + 1, np.int64)
    at, id_at, number_at, extra_at = 0, 0, 1, 0
    for row, prediction in enumerate(predictions):
        at = _copy_piece(pieces, piece_bounds, 2 * classes + 1, text, at)
        id_at, at = _copy_until(ids, id_at, _NEWLINE, _NEWLINE, text, at)
        at = _copy_piece(pieces, piece_bounds, prediction, text, at)
        for column in range(classes):
            at = _copy_piece(pieces, piece_bounds, classes + column, text, at)
            number_at, at = _copy_until(numbers, number_at, _COMMA, _CLOSE_LIST, text, at)
        at = _copy_piece(pieces, piece_bounds, 2 * classes, text, at)
        if len(extras):  # An object, whose opening brace gives way to a comma.
            text[at] = _COMMA
            extra_at, at = _copy_until(extras, extra_at + 1, _NEWLINE, _NEWLINE, text, at + 1)
        else:
            text[at] = _CLOSE_OBJECT
            at += 1
        text[at] = _NEWLINE
        at += 1
        bounds[row + 1] = at
    return text[:at], bounds


@inlined
def _copy_piece(pieces: Bytes, bounds: Ints, piece: int, text: Bytes, at: int) -> int:
    for source in range(bounds[piece], bounds[piece + 1]):
        text[np.uint64(at)] = pieces[np.uint64(source)]  # Unsigned is quicker.
        at += 1
    return at


@inlined
def _copy_until(
    column: Bytes, source: int, stop: int, other_stop: int, text: Bytes, at: int
) -> tuple[int, int]:
    """Copy up to a stop byte. Returns the positions after it and after the copy."""
    while True:
        byte = column[np.uint64(source)]
        if (byte == stop) | (byte == other_stop):
            return source + 1, at
        text[np.uint64(at)] = byte
        source, at = source + 1, at + 1

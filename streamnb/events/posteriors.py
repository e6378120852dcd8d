"""Posteriors as JSON, a batch at a time."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from streamnb.events.lines import NOTHING, Pieces, lines_of, rounded
from streamnb.events.mapping import Event
from streamnb.jit import Bytes, Floats, Ints
from streamnb.model.scoring.compiled import CompiledPredictor
from streamnb.model.scoring.exact import Predictor

_Columns = list[Ints | np.int64]
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode_lines


class Posteriors(NamedTuple):
    """JSON Lines: row i is `text[bounds[i] : bounds[i + 1]]`, which ends in a newline."""

    text: Bytes
    bounds: Ints
    predictions: Ints
    novelty: Floats | None


class PosteriorWriter:
    """Scores encoded rows with one version of the model and writes the output messages."""

    def __init__(
        self,
        predictor: Predictor,
        version: int,
        explain: int = 0,
        novelty: Callable[[Floats], Floats] | None = None,
    ) -> None:
        self._predictor, self._version = predictor, version
        self._explain, self._novelty = explain, novelty
        # A posterior from lookup tables has no more than 12 digits to keep.
        self._is_rounded = isinstance(predictor, CompiledPredictor)
        pieces, names = Pieces(), [_encode(name) for name in predictor.classes]

        def each(template: bytes, names: Sequence[bytes] = names) -> Ints:
            return pieces.texts(*(template % name for name in names))

        self._predictions = each(b',"prediction":%s,"posteriors":')
        members = [b"%s%s:" % (b"," if n else b"{", name) for n, name in enumerate(names)]
        self._classes = pieces.texts(*members)
        self._id, self._model, self._end = pieces.texts(b'{"id":', b'},"model":%d' % version, b"}")
        self._before_novelty, self._before_fields = pieces.texts(b',"novelty":', b',"fields":')
        if explain:
            features = [_encode(name) for name in predictor.features]
            self._best = each(b',"explanation":{"class":%s')
            self._versus = each(b',"versus":%s,"bias":', names if names[1:] else [b"null"])
            self._features = np.stack([each(b"%s:", features), each(b",%s:", features)])
            self._shares = pieces.texts(b',"features":{', b"}}")
        self._text = pieces.text()

    def write(
        self,
        ids: Sequence[object] | Bytes,
        rows: Floats,
        fields: Sequence[dict[str, object] | None] | None = None,
    ) -> Posteriors:
        """`ids` may be JSON Lines already. `fields` holds what each event passes through."""
        pieces = Pieces(self._text)
        id_spans = pieces.split(ids) if isinstance(ids, np.ndarray) else pieces.values(ids)
        if len(id_spans) != len(rows) or (fields is not None and len(fields) != len(rows)):
            raise ValueError("every row needs one id and one set of fields")
        posteriors = self._predictor.posteriors(rows)
        predictions = np.asarray(self._predictor.decide(posteriors), dtype=np.int64)
        columns: _Columns = [self._id, id_spans, self._predictions[predictions]]
        numbers = rounded(posteriors) if self._is_rounded else _spelled(posteriors, pieces)
        columns += [*chain(*zip(self._classes, numbers.T, strict=True)), self._model]
        novelty = self._novelty(rows) if self._novelty else None
        if novelty is not None:
            columns += [self._before_novelty, _spelled(novelty, pieces)]
        if fields:
            columns += [self._before_fields, pieces.values([passed or {} for passed in fields])]
        if self._explain:
            columns += self._explanations(rows, pieces)
        return Posteriors(*pieces.lines(len(rows), [*columns, self._end]), predictions, novelty)

    def messages(self, events: Sequence[Event], rows: Floats) -> tuple[list[dict[str, Any]], Ints]:
        """What `write` gives, decoded, and the predictions. For a few rows it is far quicker."""
        posteriors = self._predictor.posteriors(rows)
        predictions, classes = self._predictor.decide(posteriors), self._predictor.classes
        flat = posteriors.ravel()
        numbers = iter(_decode(lines_of(rounded(flat)).data) if self._is_rounded else flat.tolist())
        messages = [
            {
                "id": event.id,
                "prediction": classes[prediction],
                "posteriors": dict(zip(classes, numbers, strict=False)),
                "model": self._version,
            }
            for event, prediction in zip(events, predictions.tolist(), strict=True)
        ]
        if self._novelty:
            for message, novelty in zip(messages, self._novelty(rows).tolist(), strict=True):
                message["novelty"] = None if math.isnan(novelty) else novelty
        if events and events[0].fields:
            for message, event in zip(messages, events, strict=True):
                message["fields"] = event.fields
        if self._explain:
            explanations = self._predictor.explain(rows, self._explain)
            for message, explanation in zip(messages, explanations, strict=True):
                message["explanation"] = explanation
        return messages, predictions

    def _explanations(self, rows: Floats, pieces: Pieces) -> _Columns:
        found = self._predictor.explanations(rows, self._explain)
        shares = _spelled(found.shares, pieces)
        columns: _Columns = [self._best[found.best], self._versus[found.second]]
        columns += [_spelled(found.bias, pieces), self._shares[0]]
        for place in range(found.shares.shape[1]):
            names, is_present = self._features[min(place, 1)], place < found.counts
            columns.append(np.where(is_present, names[found.features[:, place]], NOTHING))
            columns.append(np.where(is_present, shares[:, place], NOTHING))
        return [*columns, self._shares[1]]


def _spelled(numbers: Floats, pieces: Pieces) -> Ints:
    return pieces.values(numbers.ravel().tolist()).reshape(numbers.shape)

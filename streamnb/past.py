"""The history file beside a model, from which `score` and a new service take the keys' past."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from streamnb.atomic import write_atomically
from streamnb.errors import ModelFileError, SettingsError
from streamnb.history import storage
from streamnb.history.spec import HistorySpec
from streamnb.history.tracker import Tracker
from streamnb.model.engine import Engine


def beside(model: str | Path) -> Path:
    """Where the past of a model file is kept.

    >>> beside("m.snb").name, beside("fraud.v2").name
    ('m.snbh', 'fraud.v2.snbh')
    """
    return Path(str(model).removesuffix(".snb") + ".snbh")


def is_expected(model: str | Path, engine: Engine) -> bool:
    """Whether `train` wrote a past for this model, or somebody has put one beside it."""
    return bool(engine.origin) or beside(model).exists()


def require_replaceable(model: Path) -> None:
    """`train` writes over the past of an earlier model, but not over a user's own history."""
    with suppress(FileNotFoundError, ModelFileError), (path := beside(model)).open("rb") as file:
        if not storage.read_document(file).state.origin:
            raise SettingsError(
                f"{path} is not from `train`, and would be lost; move it away first"
            )


def save_trained(tracker: Tracker, model: Path) -> str:
    """Save a new model's past, and return its origin: a digest, so that training is repeatable."""
    tracker.release()  # These came after the last event, but before the file was made.
    digest = hashlib.blake2b(digest_size=8)
    for part in storage.dump(tracker):
        digest.update(part)
    tracker.origin = digest.hexdigest()
    save(tracker, beside(model))
    return tracker.origin


def save(tracker: Tracker, path: Path) -> None:
    write_atomically(path, storage.dump(tracker))


def read(file: BinaryIO, spec: HistorySpec) -> Tracker:
    require_times((document := storage.read_document(file)).spec, spec)
    return storage.read_tables(file, document, spec)


def require_times(trained: HistorySpec | None, spec: HistorySpec | None) -> None:
    if trained and spec and spec.time and not trained.time:
        raise ModelFileError(
            f"the keys' past has no times, so under time = {spec.time!r} it would all expire; "
            "train with that time, or give --no-past"
        )


def load(path: Path, engine: Engine, spec: HistorySpec) -> Tracker:
    """The past of `engine`, to go on under `spec`. A file of another model is refused."""
    if not path.exists():
        advice = "put the file that `streamnb train` wrote there"
        if not engine.origin:
            advice = (
                "`model export` leaves it on the service's topic, so ask `streamnb serve`, name "
                "a file of `train` or `score --save-history` in --history"
            )
        raise ModelFileError(
            f"this model reads each key's history, and {path} is missing; {advice}, or give "
            "--no-past to start every key afresh"
        )
    try:
        with path.open("rb") as file:
            tracker = read(file, spec)
    except ModelFileError as error:
        raise ModelFileError(f"{path}: {error}") from None
    # The library's files have no origin, so only their statistics can tell.
    is_foreign = engine.origin and tracker.origin and engine.origin != tracker.origin
    if (lacking := [name for name in tracker.afresh if name in engine.features]) or is_foreign:
        why = f"it lacks the features {lacking}" if lacking else "it was trained with another"
        raise ModelFileError(
            f"{path} is not the history of this model: {why}; use the file that `streamnb train` "
            "wrote beside the model, or give --no-past"
        )
    return tracker

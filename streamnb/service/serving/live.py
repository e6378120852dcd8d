"""The newest model of a running service, for scoring within one's own process."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from streamnb.configuration import CONFIG_VARIABLE, load_settings
from streamnb.errors import ServiceError
from streamnb.events.connect import open_envelope
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.supervisor import Service
from streamnb.service.serving.responder import Responder
from streamnb.transport.cluster import KafkaCluster
from streamnb.transport.ports import Interrupted


class LiveModel:
    """Follows the model topic on a thread. It joins no group, and writes nothing.

    If a model is fit to serve, it is loaded before the constructor returns. Any thread may score.

    Args:
        bootstrap: Kafka brokers, as HOST:PORT[,HOST:PORT].
        name: The service's name.
        config: A TOML file of settings, such as the Kafka client's. The job comes with the model.
        settings: Any other setting, such as `explain=3`. Arguments override the `STREAMNB_*`
            variables, which override the file.
    """

    def __init__(
        self,
        bootstrap: str | None = None,
        name: str | None = None,
        config: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        path = config or os.environ.get(CONFIG_VARIABLE)
        given = {"bootstrap": bootstrap, "name": name, **settings}
        chosen, metrics = load_settings(Path(path) if path else None, os.environ, given), Metrics()
        self._responder, self._process = Responder(chosen, metrics), os.getpid()
        loops = self._responder.loops(lambda: KafkaCluster(chosen.bootstrap, chosen.kafka))
        with ExitStack() as unless_started:
            for loop in loops:
                unless_started.callback(loop.close)
            with suppress(Interrupted):  # Such as a topic that no learner has made yet.
                for loop in loops:
                    loop.step()
                while self._responder.history.backlog:
                    self._responder.history.step()
            unless_started.pop_all()
        self._running, self._failure = ExitStack(), "it is closed"
        self._stopping = self._running.enter_context(Service(loops, metrics)).stopping

    def score(
        self, event: Mapping[str, object] | bytes, key: bytes | None = None
    ) -> dict[str, Any]:
        """The posterior that the topic would carry for a record of this value and key.

        Raises `Refused` for a bad event, and `NotReady` while there is no model.
        """
        if self._stopping.is_set() or os.getpid() != self._process:
            raise self._stopped()
        document: object = event
        if isinstance(event, bytes):
            document = self._responder.reader.parse(event)
        elif isinstance(event, (dict, Mapping)):  # The first is much the quicker test.
            open_envelope(document := dict(event))
        served = self._responder.current()
        mapped = self._responder.event(document, key)
        row = served.predictor.encode_one(mapped.features)
        (message,), _ = served.writer.messages([mapped], row)
        return message

    @property
    def version(self) -> int | None:
        """The version in use, or None while there is no model."""
        return served.version if (served := self._responder.served) else None

    @property
    def age(self) -> float | None:
        """Seconds since that version was published. It goes on serving while Kafka is away."""
        return served.age() if (served := self._responder.served) else None

    def close(self) -> None:
        """Stop following the topic. If an error had stopped that already, raise it."""
        self._running.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stopped(self) -> ServiceError:
        """To go on scoring would be to miss every later version, rollbacks included."""
        if os.getpid() != self._process:
            return ServiceError("a LiveModel does not survive a fork; make one in each worker")
        try:
            self.close()
        except Exception as error:
            self._failure = str(error)
        return ServiceError(f"this LiveModel has stopped: {self._failure}")

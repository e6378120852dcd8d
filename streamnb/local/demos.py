"""The demos' traffic. Each event is scored before its label is learned, so the score is earned."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from streamnb.errors import InputError, ServiceError
from streamnb.jit import Ints
from streamnb.local.payments import DAY, DAYS, HISTORY, simulate
from streamnb.local.scoreboard import Scoreboard
from streamnb.local.sensors import Example
from streamnb.service.admin.send import Sender
from streamnb.service.assembly import loops_for
from streamnb.service.input.native import NativeEvent, encode_event
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.supervisor import Service
from streamnb.settings import Settings
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Cluster, TopicNeed
from streamnb.transport.records import Partition

_PATIENCE = 300.0  # A first start compiles the kernels.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 32, 8000
_BLOCK_SECONDS = 0.25  # Time for a block's labels to reach the scorer as a new version.
_TEACHING_DAYS, _DAY_SECONDS = 18, 0.5
_TOPICS = {"events_topic": "payments", "labels_topic": "chargebacks"}
_JOIN = {"role": "all", "window": "3d", "default_label": "fine", "label_order": "event"}
_MAPPING = {"id": "ref", "features": ".", "labels": {"id": "payment", "constant": "fraud"}}


class Stage:
    """Runs services on the cluster that `connect` reaches, and keeps the score of each.

    Only the model's `options` come from the user's settings, so their own cluster is never touched.
    """

    def __init__(
        self, connect: Callable[[], Cluster], options: dict[str, Any], stack: ExitStack
    ) -> None:
        self._connect, self._options, self.stack = connect, options, stack
        self.cluster = stack.enter_context(closing(connect()))
        self._answers = stack.enter_context(closing(self.cluster.reader()))
        self._boards: dict[Partition, Scoreboard] = {}
        self._services: dict[Service, Metrics] = {}

    def start(self, board: Scoreboard, **keys: Any) -> Settings:
        settings = msgspec.convert(keys | {"partitions": 1, "publish_interval": 0.2}, Settings)
        settings = msgspec.structs.replace(settings, model_options=self._options)
        metrics = Metrics()
        service = Service(loops_for(settings, self._connect, metrics), metrics)
        self._services[self.stack.enter_context(service)] = metrics
        for topic in settings.topics.posteriors, settings.topics.dead:
            self._boards[Partition(topic, 0)] = board
        self._answers.seek(dict.fromkeys(self._boards, 0))
        return settings

    def wait(self, is_done: Callable[[], bool], shown: Scoreboard) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not is_done():
            if any(it.stopping.is_set() for it in self._services) or time.monotonic() > deadline:
                raise ServiceError("the scorer did not answer")
            for records in self._answers.poll(0.1):
                self._boards[records.partition].note(records)
            shown.show()

    def has_answered(self) -> bool:
        return all(len(it.awaited) <= it.refused.total() for it in self._boards.values())

    def is_up_to_date(self) -> bool:
        """Whether no role has a backlog, and each scorer serves its learner's last version."""
        for metrics in self._services.values():
            samples = [each for family in metrics.registry.collect() for each in family.samples]
            lags = [each.value for each in samples if each.name == "streamnb_lag_records"]
            versions = [each.value for each in samples if each.name == "streamnb_model_version"]
            if len(versions) != 2 or versions[0] != versions[1] or any(lags):
                return False
        return True


def play_labelled(stage: Stage, route: str, feed: Iterator[Example]) -> list[str]:
    """Send growing blocks of events, and then their labels. Returns the lines of a summary."""
    board, classes = Scoreboard(), set[object]()
    settings = stage.start(board, min_labels=_SMALLEST_BLOCK // 2)
    labels = stage.stack.enter_context(closing(Sender(stage.cluster, settings, "labelled")))
    events = stage.stack.enter_context(closing(Sender(stage.cluster, settings, "events")))
    stage.stack.enter_context(board.live)
    while block := [*islice(feed, min(max(labels.sent // 4, _SMALLEST_BLOCK), _LARGEST_BLOCK))]:
        due, numbered = time.monotonic() + _BLOCK_SECONDS, [*enumerate(block, events.sent)]
        if len(classes) > 1:  # A model of one class is not served.
            board.awaited |= {id_: str(label) for id_, (_, label, _) in numbered}
            events.send([encode_event(NativeEvent(id=n, features=x)) for n, (x, _, _) in numbered])
            stage.wait(stage.has_answered, board)
        labels.send([encode_event(NativeEvent(features=x, label=y, weight=w)) for x, y, w in block])
        classes.update(label for _, label, _ in block)
        time.sleep(max(due - time.monotonic(), 0) if events.sent else 0)
    if not events.sent:
        raise InputError("the demo learns until it has two classes, and nothing was left to score")
    lines = [f"Scored {board.scored:,} events {route}, each before its label was sent."]
    if board.scored:
        majority = max(board.truths.values()) / board.scored
        lines.append(
            f"Accuracy {board.correct / board.scored:.1%}, against {majority:.1%} for the most "
            f"frequent class; the model reached version {board.version}."
        )
    return lines + [f"Dead-lettered {n:,}: {why}" for why, n in board.refused.most_common(3)]


def play_payments(stage: Stage, route: str, count: int) -> list[str]:
    """Send payments and late chargebacks by the day, to a service with history and one without.

    The first days are on the topics before the services start, and only teach.
    """
    start = (int(time.time()) // DAY - DAYS) * DAY
    payments, times, is_fraud = simulate(count, start)
    frauds = np.flatnonzero(is_fraud)
    disputed = times[frauds] + np.random.default_rng(0).integers(DAY // 8, 2 * DAY, len(frauds))
    frauds, disputed = frauds[np.argsort(disputed)], np.sort(disputed)
    # Simulated days lie in the past, so retention must not go by their timestamps.
    kept = TopicNeed(("WRITE",), 1, {"retention.ms": "-1"})
    stage.cluster.prepare(dict.fromkeys(_TOPICS.values(), kept))
    writer = stage.stack.enter_context(closing(stage.cluster.writer(None)))

    def write(topic: str, documents: list[Any], seconds: Ints) -> None:
        records = Outgoing.of([*map(msgspec.json.encode, documents)])
        writer.send(Partition(topic, 0), records._replace(timestamps=1000 * seconds))
        writer.commit({}, None)

    def send(first_day: int, end_day: int) -> range:
        span = start + DAY * np.array([first_day, end_day])
        due, refs = slice(*disputed.searchsorted(span)), range(*times.searchsorted(span))
        write("chargebacks", [{"payment": ref} for ref in frauds[due].tolist()], disputed[due])
        write("payments", [{"ref": ref} | payments[ref] for ref in refs], times[refs])
        return refs

    send(0, _TEACHING_DAYS)
    board, without, common = Scoreboard("fraud"), Scoreboard("fraud"), _TOPICS | _JOIN
    stage.start(board, name="with-history", mapping=_MAPPING, history=HISTORY, **common)
    stage.start(without, name="without-history", mapping=_MAPPING | {"ignore": ["card"]}, **common)
    stage.stack.enter_context(board.live)
    stage.wait(stage.is_up_to_date, board)
    for day in range(_TEACHING_DAYS, DAYS):
        due = time.monotonic() + _DAY_SECONDS
        for ref in send(day, day + 1):
            board.awaited[ref] = without.awaited[ref] = "fraud" if is_fraud[ref] else "fine"
        stage.wait(stage.has_answered, board)
        time.sleep(max(due - time.monotonic(), 0))
    return [
        f"Scored {board.scored:,} simulated payments {route}, each before its label was learned; "
        f"{board.truths['fraud']:,} were fraud.",
        f"Average precision {board.average_precision():.2f} with each card's history, and "
        f"{without.average_precision():.2f} without.",
    ]

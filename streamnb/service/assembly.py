"""From settings to the loops that `run` and `join` start."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from streamnb.service.enrich.role import Enricher
from streamnb.service.enrich.source import events_for
from streamnb.service.join.role import Joiner
from streamnb.service.learner.role import Learner
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.runner import Runner
from streamnb.service.runtime.supervisor import Loop
from streamnb.service.scorer.role import Scorer
from streamnb.service.versions.served import JobWatcher, ModelWatcher
from streamnb.service.versions.starting import with_job
from streamnb.settings import Settings
from streamnb.transport.ports import Cluster, Unavailable

_T = TypeVar("_T")
log = logging.getLogger(__name__)


def loops_for(settings: Settings, connect: Callable[[], Cluster], metrics: Metrics) -> list[Loop]:
    """The loops of the settings' roles. They meet only on topics."""
    settings, past = _patiently(with_job, cluster := connect(), settings)
    own, roles = Context(cluster, settings, metrics), settings.roles
    if roles == {"learner"}:
        return [Runner(_patiently(Learner, own, own, events_for))]
    watcher = ModelWatcher(own, "scorer", past) if "scorer" in roles else JobWatcher(own, past)
    if settings.role in ("both", "all"):  # A later job may bring a history.
        roles.add("enricher")
    loops: list[Loop] = []
    for role in (it for it in (Enricher, Joiner, Learner, Scorer) if it.name in roles):
        context = Context(connect(), settings, metrics)
        # The learner follows the job by itself, since it is the one that changes it.
        followed = own if role is Learner else watcher
        loops.append(Runner(_patiently(role, context, followed, events_for)))
    loops.insert(len(loops) - ("scorer" in roles), watcher)
    return loops


def _patiently(call: Callable[..., _T], *arguments: object) -> _T:
    """Wait out a failover: the cluster has answered, so its address is right."""
    while True:
        try:
            return call(*arguments)
        except Unavailable as error:
            log.warning("%s; trying again", error)
            time.sleep(0.25)

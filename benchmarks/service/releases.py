"""Each role beside an earlier release of it, whose interpreter `--release` names."""

import os
import subprocess
from collections.abc import Iterator
from functools import partial

import msgspec

from benchmarks.service import enriching, joining
from benchmarks.service.arena import Arena, Backlog, Contestant
from benchmarks.service.rows import Row, faster, in_turns
from benchmarks.service.throughput import USUAL
from benchmarks.service.workload import TRAINING_EVENTS
from streamnb.local.payments import HISTORY, simulate
from tests.harness.processes import STREAMNB

# Enough for several seconds, since transactions start small and take a moment to grow.
_SCORED, _LEARNED, _ENRICHED, _JOINED = 3_000_000, 400_000, 2_000_000, 400_000


def release(arena: Arena, rounds: int) -> Iterator[Row]:
    if arena.release is None:
        return
    programs = {"ours": STREAMNB, "theirs": (arena.release, "-P", "-m", "streamnb")}
    lessons = [
        msgspec.json.encode({"features": x, "label": y}) for x, y in USUAL.examples(_LEARNED)
    ]
    (past := arena.folder / "past.jsonl").write_bytes(b"\n".join(lessons[:TRAINING_EVENTS]))
    models = {program: arena.folder / f"{who}.snb" for who, program in programs.items()}
    for program, model in models.items():
        subprocess.run([*program, "train", past, "-o", model], check=True, capture_output=True)

    def draining(role: str, topic_flag: str, backlog: Backlog, environment: dict[str, str]):
        def contestant(program: tuple[str, ...]) -> Contestant:
            flags = ("run", "--role", role, *(() if environment else ("--model", models[program])))
            return lambda source, name: arena.streamnb(
                name, *flags, topic_flag, source, program=program, env=os.environ | environment
            )

        return lambda program: arena.drain(contestant(program), backlog, role)

    history = {"STREAMNB_HISTORY": msgspec.json.encode(HISTORY).decode()}
    payments = enriching.keyed(arena, simulate(_ENRICHED, enriching.START).events)
    labelled = Backlog(arena.topic(lessons), _LEARNED)
    roles = {
        "The scorer": draining("scorer", "--events-topic", arena.backlog(USUAL, _SCORED), {}),
        "The learner": draining("learner", "--labelled-topic", labelled, {}),
        "The enricher": draining("enricher", "--events-topic", payments, history),
        "The joiner, a label for each": joining.prepared(arena, _JOINED, labelled_every=1),
    }
    for measure, run in roles.items():
        rates = in_turns(rounds, **{who: partial(run, it) for who, it in programs.items()})
        yield faster(measure, rates["ours"], "the earlier release", rates["theirs"])

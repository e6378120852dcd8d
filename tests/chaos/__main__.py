"""The long fault run, on three brokers of its own: `python -m tests.chaos`."""

import argparse
import os
import random
import signal
import sys
import time
from collections import Counter
from functools import partial

from tests.chaos import faults, operations
from tests.chaos.audit import repeated_posteriors
from tests.chaos.trial import Trial
from tests.harness.brokers import LIGHT_JAVA, local_cluster
from tests.harness.witness import Witness

_STORMS = 4  # In each round.
_AUDIT_SECONDS = 900  # A run that takes this much longer than it was given is stuck.


def one_round(shuffler, history, tasks):
    """Steps, each with the titles of its faults. A storm has every fault of every role, once."""
    alone = faults.OF_TOPICS | faults.OF_BROKERS | operations.OF_OPERATORS
    alone |= operations.OF_LOST_STATE if history else {}
    if tasks > 1:  # Then the number of partitions may not change.
        del alone["add_partition"]
    steps = [([title], fault) for title, fault in alone.items()]
    roles = ("scorer", "learner", "enricher", "joiner")[: 2 + 2 * history]
    for _ in range(_STORMS):
        own = {role: [*faults.of_roles(role).values()] for role in roles}
        by_role = {role: shuffler.sample(each, len(each)) for role, each in own.items()}
        steps.append(([*faults.of_roles(*roles)], partial(Trial.storm, by_role=by_role)))
    return shuffler.sample(steps, len(steps))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--events", type=int, default=1_000_000, help="at least this many")
    parser.add_argument("--rate", type=int, default=400, help="events a second")
    parser.add_argument("--commit-interval", type=float, default=0.15, help="in seconds")
    parser.add_argument("--minutes", type=float, default=90, help="then go to the audit")
    parser.add_argument("--no-history", action="store_true", help="no enricher, and no joiner")
    parser.add_argument("--tasks", type=int, default=1, help="over 1 sets partition_by")
    arguments = parser.parse_args()
    os.environ.setdefault("JDK_JAVA_OPTIONS", LIGHT_JAVA)
    for number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, signal.default_int_handler)
    signal.alarm(round(60 * arguments.minutes) + _AUDIT_SECONDS)

    shuffler, plan = random.Random(arguments.seed), []
    history = not arguments.no_history
    done, started = Counter(), time.monotonic()
    with local_cluster(3) as brokers:
        kafka = Witness(",".join(broker.address for broker in brokers))
        conditions = {"seed": arguments.seed, "rate": arguments.rate, "history": history}
        conditions["tasks"] = arguments.tasks
        conditions["flags"] = ("--commit-interval", arguments.commit_interval)
        with Trial(kafka, "chaos", brokers=brokers, challenger=True, **conditions) as trial:
            while done.total() < arguments.faults:
                if time.monotonic() - started > 60 * arguments.minutes:
                    break
                plan = plan or one_round(shuffler, history, arguments.tasks)
                titles, fault = plan.pop()
                title = "a storm" if titles[1:] else titles[0]
                print(f"{time.strftime('%T')}, fault {done.total() + 1}: {title}", file=sys.stderr)
                trial.inject(fault)
                done.update(titles)
            with trial.load.lock:
                trial.load.burst(arguments.events - len(trial.load.ids))
            if violations := trial.verdict():
                print(trial.fleet.logs(of_removed=True), file=sys.stderr)
                for id_, places in repeated_posteriors(kafka, trial.name).items():
                    print(id_, *places, sep="; ", file=sys.stderr)
    for title, count in sorted(done.items()):
        print(f"{count:4} {title}")
    print(
        f"{done.total()} faults, {len(trial.load.ids):,} events, "
        f"{len(trial.load.labelled):,} labelled events, {len(trial.load.bad):,} bad records and "
        f"{len(trial.versions):,} versions in {time.monotonic() - started:.0f} s"
    )
    print(f"letters replayed: {len(trial.replayed):,}")
    failed_starts = trial.fleet.failed_starts + trial.challengers.failed_starts
    print(f"starts that failed, and were made again: {failed_starts or 'none'}")
    print(f"violations: {dict(violations) or 'none'}")
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()

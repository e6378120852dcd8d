"""What time and history features are worth, and their cost: `python -m benchmarks.history PART`.

`accuracy` and `kafka` learn the first 60% of each raw stream and score the rest. `useless` adds
features by a random key to other sets. Those three need the data folder that docs/accuracy.md
describes. The others make their own data.
"""

import argparse
import json
import resource
import tempfile
import time
import uuid
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from sklearn.metrics import average_precision_score, balanced_accuracy_score, roc_auc_score

from benchmarks.accuracy import print_row
from streamnb import History
from streamnb.local.payments import HISTORY, simulate
from tests.harness.brokers import any_broker
from tests.harness.commands import invoke
from tests.harness.threads import Running
from tests.harness.witness import Witness

START = 1_767_225_600
_FLEET = {
    f"{name}_deviation": {"statistic": "deviation", "of": name, "by": "machine"}
    for name in ("temperature", "vibration", "rpm")
}
_FLIGHTS = {
    "plane_gap": {"statistic": "since_last", "by": "tailnum"},
    "plane_recent": {"statistic": "count", "by": "tailnum", "half_life": "12h"},
    "origin_recent": {"statistic": "count", "by": "origin", "half_life": "30m"},
    "carrier_recent": {"statistic": "count", "by": ["carrier", "origin"], "half_life": "1h"},
}
# By stream: its time, its key, its features, the measure and the class that it is of.
STREAMS = {
    "payments": ("time", "card", HISTORY["features"], "average_precision", "fraud"),
    "fleet": ("time", "machine", _FLEET, "balanced_accuracy", None),
    "flights": ("scheduled", "tailnum", _FLIGHTS, "roc_auc", "late"),
}
USELESS = ("adult", "churn", "lending", "taxi", "dry_bean", "htru2", "pendigits", "spambase")


def succeed(*arguments: object) -> str:
    code, out, err = invoke(*arguments)
    assert code == 0, err
    return out


def evaluate(file: Path, config: dict, *flags: object) -> dict:
    with tempfile.NamedTemporaryFile(suffix=".toml") as toml:
        Path(toml.name).write_text(as_toml(config))
        return json.loads(succeed("evaluate", file, "-c", toml.name, "--json", *flags))


def as_toml(config: dict) -> str:
    def value(it: object) -> str:
        if isinstance(it, dict):
            return "{" + ", ".join(f"{key} = {value(each)}" for key, each in it.items()) + "}"
        return json.dumps(it)

    return "".join(f"{key} = {value(each)}\n" for key, each in config.items())


def accuracy(arguments: argparse.Namespace) -> None:
    print_row("Stream", "Measure", "Raw", "With time", "With history too", "Nothing dropped")
    print_row(*["---"] * 6)
    for name in arguments.sets or STREAMS:
        clock, key, features, measure, positive = STREAMS[name]
        table = {"time": clock, "features": features}
        configs = (
            {"mapping": {"ignore": [clock, key]}},
            {"mapping": {"ignore": [key]}},
            {"history": table | {"drop": [key]}},
            {"history": table},
        )
        flags = ("--holdout", "40%", *(("--positive", positive) if positive else ()))
        found = [evaluate(arguments.data / f"{name}.csv.gz", it, *flags)[measure] for it in configs]
        print_row(name, measure, *(f"{each:.3f}" for each in found))


def kafka(arguments: argparse.Namespace) -> None:
    print_row("Stream", "Measure", "Dropped", "With time and history, through Kafka")
    print_row(*["---"] * 4)
    with any_broker() as bootstrap, tempfile.TemporaryDirectory() as folder:
        for name, drops_key in product(arguments.sets or STREAMS, (True, False)):
            clock, key, features, measure, positive = STREAMS[name]
            rows = pd.read_csv(arguments.data / f"{name}.csv.gz", dtype=str)
            past, later = rows[: int(0.6 * len(rows))], rows[int(0.6 * len(rows)) :]
            table = {"time": clock, "features": features, "drop": [key] * drops_key}
            answers = through_kafka(bootstrap, Path(folder), table, past, later)
            if positive:
                score = average_precision_score if measure == "average_precision" else roc_auc_score
                found = score(
                    later.label == positive, [it["posteriors"][positive] for it in answers]
                )
            else:
                found = balanced_accuracy_score(later.label, [it["prediction"] for it in answers])
            print_row(name, measure, key if drops_key else "nothing", f"{found:.3f}")


def through_kafka(
    bootstrap: str, folder: Path, table: dict, past: pd.DataFrame, later: pd.DataFrame
) -> list[dict]:
    name, config, file = (
        f"bench-{uuid.uuid4().hex[:8]}",
        folder / "history.toml",
        folder / "rows.csv",
    )
    config.write_text(as_toml({"history": table}))
    flags = ("-b", bootstrap, "--name", name, "-c", config)
    with ExitStack() as stack:
        service, _ = (
            stack.enter_context(Running(command, bootstrap=bootstrap, name=name, history=table))
            for command in ("run", "join")
        )
        past.to_csv(file, index=False)
        succeed("send", file, "--label", "label", *flags)
        service.until_served(len(past))
        later.drop(columns="label").to_csv(file, index=False)
        succeed("send", file, *flags)
        answers = Witness(bootstrap).read_json(f"{name}.posteriors", len(past) + len(later))
    return answers[len(past) :]


def useless(arguments: argparse.Namespace) -> None:
    """Test-then-train on 20,000 rows, which come a minute apart and have one of 500 keys."""
    print_row("Set", "Accuracy", "With useless history", "Cost in points")
    print_row(*["---"] * 4)
    costs = []
    for name in arguments.sets or USELESS:
        rows = pd.read_csv(arguments.data / f"{name}.csv.gz", dtype=str, nrows=20_000)
        random, size = np.random.default_rng(0), len(rows)
        noise = {
            "time": START + 60 * np.arange(size),
            "card": random.integers(500, size=size),
            "country": random.integers(5, size=size),
            "amount": random.lognormal(3, 1, size),
        }
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            rows.add_prefix("own_").rename(columns={"own_label": "label"}).assign(**noise).to_csv(
                file.name, index=False
            )
            configs = {"mapping": {"ignore": [*noise]}}, {"history": HISTORY | {"drop": [*noise]}}
            plain, extended = (100 * evaluate(Path(file.name), it)["accuracy"] for it in configs)
        costs.append(plain - extended)
        print_row(name, f"{plain:.2f}%", f"{extended:.2f}%", f"{costs[-1]:.2f}")
    print_row("mean", "", "", f"{np.mean(costs):.2f}")


def speed(arguments: argparse.Namespace) -> None:
    """River's aggregates take one event at a time, and do not fade. Both keep the same four."""
    from river import feature_extraction, stats

    events = simulate(arguments.events or 200_000, START).events
    frame, few = pd.DataFrame(events), events[:20_000]
    like = {
        "count": ({"statistic": "count", "by": "card"}, stats.Count),
        "here": ({"statistic": "count", "by": ["card", "country"]}, stats.Count),
        "mean": ({"statistic": "mean", "of": "amount", "by": "card"}, stats.Mean),
        "spread": ({"statistic": "deviation", "of": "amount", "by": "card"}, stats.Var),
    }
    features = {name: ours for name, (ours, _) in like.items()}

    def river() -> None:
        peers = [feature_extraction.Agg("amount", it["by"], how()) for it, how in like.values()]
        for event in few:
            extended = dict(event)
            for peer in peers:
                extended |= peer.transform_one(event)
                peer.learn_one(event)

    runs = {
        "River's `Agg`": (river, len(few)),
        "`extend_many`, like statistics": (
            lambda: History(features=features).extend_many(frame),
            len(frame),
        ),
        "`extend_many`, the payments table": (
            lambda: History(**HISTORY).extend_many(frame),
            len(frame),
        ),
        "`extend_one`, like statistics": (
            lambda: [*map(History(features=features).extend_one, few)],
            len(few),
        ),
    }
    best = dict.fromkeys(runs, np.inf)
    for _ in range(5):
        for title, (run, count) in runs.items():
            started = time.process_time()
            run()
            best[title] = min(best[title], 1e6 * (time.process_time() - started) / count)
    print_row("Call", "µs per event", "Times River's rate")
    print_row(*["---"] * 3)
    for title, cost in best.items():
        print_row(title, f"{cost:.2f}", f"{best[next(iter(runs))] / cost:.2f}")


def memory(arguments: argparse.Namespace) -> None:
    """Each card pays once, so it is a key of both `by` in the payments table."""
    history, cards = History(**HISTORY), arguments.events or 5_000_000
    before = peak_megabytes()
    for start in range(0, cards, 50_000):
        numbers = np.arange(start, min(start + 50_000, cards))
        same = np.ones(len(numbers))
        names = [f"card-{number:016}" for number in numbers.tolist()]
        history.extend_many(
            {"time": START + numbers / 10, "card": names, "country": same, "amount": same}
        )
    with tempfile.NamedTemporaryFile() as file:
        history.save(file.name)
        del history
        started = time.monotonic()
        keys = History.load(file.name).key_count
        seconds, size = time.monotonic() - started, Path(file.name).stat().st_size
    print(
        f"{cards:,} cards, {keys:,} keys: the process grew from {before:.0f} MB to a peak of "
        f"{peak_megabytes():.0f} MB; "
        f"the file has {size / 1e6:.0f} MB and loads in {seconds:.1f} s"
    )


def key_bytes(arguments: argparse.Namespace) -> None:
    """Each card pays once and gets a label. By default the tables' indexes have just doubled."""
    table = {"time": "time", "keys": ["card"], "rates_of": ["fraud"], "numbers": ["amount"]}
    sizes, cards = [], arguments.events or 5_300_000
    for count in (100_000, cards):  # The first loads the kernels.
        history = History(**table)
        sizes.append(psutil.Process().memory_info().rss)
        for start in range(0, count, 10_000):
            numbers = np.arange(start, start + 10_000)
            events = {"time": START + numbers / 10, "card": numbers, "amount": numbers % 7}
            history.label_many(events, ["fraud", "fine"] * 5000)
            history.extend_many(events)
    grown = psutil.Process().memory_info().rss - sizes[-1]
    print(f"{cards:,} cards: the process grew by {grown / cards:.0f} bytes for each")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parts = {part.__name__: part for part in (accuracy, kafka, useless, speed, memory, key_bytes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, nargs="?", help="holds NAME.csv.gz for each set")
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--events", type=int, help="for speed and memory")
    arguments = parser.parse_args()
    if arguments.data is None and arguments.part not in ("speed", "memory", "key_bytes"):
        parser.error("this part needs the data folder")
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()

"""What the quality alerts see of a rare class: `python -m benchmarks.alerts DATA_FOLDER`.

The learner's own check runs on slices of 50 labels, with a version every 500. Each stream is run
healthy to its end. Then, from a copy made part of the way in, a share of its frauds that rises from
0 to 70% over 20,000 events is labelled fine. Recall is that of each version on held-out events with
their true labels. All streams are simulated.
"""

import argparse
import copy
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.accuracy import print_row
from streamnb import History
from streamnb.model.engine import Engine
from streamnb.model.input import frames
from streamnb.model.options import Options
from streamnb.service.learner.quality_check import QualityCheck
from streamnb.service.versions.quality import Quality

SLICE, VERSION, RAMP, WORST = 50, 500, 20_000, 0.7
HELD_OUT = 25_000
HISTORY = {
    "recent": {"statistic": "count", "by": "card", "half_life": "1h"},
    "gap": {"statistic": "since_last", "by": "card"},
    "usual": {"statistic": "deviation", "of": "amount", "by": "card", "log": True},
    "here": {"statistic": "count", "by": ["card", "country"]},
}


class Learner:
    def __init__(self) -> None:
        self.engine, self.check, self.quality = Engine(Options()), QualityCheck(), Quality()
        self.alerts: Counter[str] = Counter()

    def learn(self, events, labels) -> None:
        for start in range(0, len(labels), SLICE):
            some = events[start : start + SLICE], labels[start : start + SLICE].tolist()
            version = self.engine.events // VERSION
            self.quality = quality = self.check.test(self.quality, self.engine, version, *some)
            self.alerts["worse than prior"] += quality.is_worse_than_prior()
            self.alerts["surprised"] += quality.is_surprised()
            self.alerts["shortfall"] += bool(quality.short_classes())
            self.engine.learn(*some)

    def copy(self) -> "Learner":
        twin = Learner()
        twin.engine, twin.quality = Engine.from_bytes(self.engine.to_bytes()), self.quality
        twin.check = copy.deepcopy(self.check, {id(self.engine): twin.engine})
        return twin

    def recall(self, frauds) -> float:
        predictor = self.engine.predictor(exact=True)
        predictions = predictor.decide(predictor.posteriors(predictor.encode(frauds)[0]))
        return float(np.mean(predictions == predictor.classes.index("fraud")))


def generated(seed: int, share: float, shift: float) -> pd.DataFrame:
    random, count = np.random.default_rng(seed), 60_000 + HELD_OUT
    is_fraud = random.random(count) < share
    frame = pd.DataFrame(random.normal(size=(count, 4)) + shift * is_fraud[:, None]).add_prefix("x")
    return frame.assign(label=np.where(is_fraud, "fraud", "fine"))


def trial(frame: pd.DataFrame, seeds: list[int]) -> tuple[Counter[str], list[tuple]]:
    """The healthy alerts; by seed, the recall at first, up to the first alert, and at worst."""
    labels, table = frame["label"].to_numpy(), frame.drop(columns="label")
    events, start = frames.events(table), len(frame) - HELD_OUT - RAMP
    frauds = frames.events(table[-HELD_OUT:][labels[-HELD_OUT:] == "fraud"])
    healthy, outcomes = Learner(), []
    healthy.learn(events[:start], labels[:start])
    for seed in seeds:
        learner, at_alert = healthy.copy(), None
        lowest = before = learner.recall(frauds)
        is_lost = np.random.default_rng([seed, 1]).random(RAMP) < np.linspace(0, WORST, RAMP)
        wrong, ramp = np.where(is_lost, "fine", labels[start:][:RAMP]), events[start:]
        for first in range(0, RAMP, VERSION):
            learner.learn(ramp[first : first + VERSION], wrong[first : first + VERSION])
            if at_alert is None and learner.alerts.total():
                at_alert = first + VERSION, lowest
            lowest = min(lowest, learner.recall(frauds))
        outcomes.append((before, at_alert, lowest))
    healthy.learn(events[start:], labels[start:])
    return healthy.alerts, outcomes


def report(name: str, trials: list[tuple[Counter[str], list[tuple]]]) -> None:
    false = sum((alerts for alerts, _ in trials), Counter())
    outcomes = [each for _, some in trials for each in some]
    cells = ["-"] * 4
    if outcomes:
        before, alerts, lowest = zip(*outcomes, strict=True)
        in_time = sum(bool(alert and alert[1] > usual / 2) for usual, alert, _ in outcomes)
        halved = sum(low <= usual / 2 for usual, _, low in outcomes)
        after = f"{np.median([alert[0] for alert in alerts if alert]):,.0f}" if any(alerts) else "-"
        recalls = f"{np.mean(before):.2f} to {np.mean(lowest):.2f}"
        cells = [recalls, f"{halved} of {len(outcomes)}", f"{in_time} of {len(outcomes)}", after]
    print_row(name, ", ".join(f"{key} {n}" for key, n in false.items()) or "none", *cells)


def main() -> None:
    streams = ("2%", "0.3%", "payments", "payments-history")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds payments.csv.gz")
    parser.add_argument("--streams", nargs="+", choices=[s.rstrip("%") for s in streams])
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    seeds = list(range(arguments.seeds))
    print("| Stream | Alerts while healthy | Recall | Halved | Alert before that | After labels |")
    print("|---|---|--:|--:|--:|--:|")
    for name in streams:
        if arguments.streams and name.rstrip("%") not in arguments.streams:
            continue
        if name.endswith("%"):
            shape = (0.02, 2.2) if name == "2%" else (0.003, 2.5)
            report(f"{name} fraud", [trial(generated(seed, *shape), [seed]) for seed in seeds])
            continue
        frame = pd.read_csv(arguments.folder / "payments.csv.gz")
        if name == "payments":  # Its model never predicts a fraud, so it has no recall to lose.
            report(name, [trial(frame, [])])
        else:
            frame = History(time="time", features=HISTORY).extend_many(frame)
            report("payments, with history", [trial(frame.drop(columns="card"), seeds)])


if __name__ == "__main__":
    main()

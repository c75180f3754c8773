"""Records full sweeps with their scores at each possible rung, and replays halving's rules on them.

    python -m benchmarks.halving_rule tuning|aside FOLDER --tables FOLDER

The tables are those that `benchmarks.searches` names. A search that is recorded is only replayed.
"""

import argparse
import json
import math
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from anyrank.general_util.distributed.processes import call_in_fork
from anyrank.trainer.commands import attempt
from anyrank.trainer.commands.halving import rungs_of
from anyrank.trainer.loop.callbacks import Callback

from .searches import ASIDE, TUNING, overrides_of

Rule = tuple[str, list[tuple[int, int]]]
"""The score that it goes by, and its rungs as `rungs_of` gives them."""
RULES: dict[str, Rule] = {
    "anyrank's": ("forecast", rungs_of(27, 3)),
    "The same rungs, by the plain score": ("metrics", rungs_of(27, 3)),
    "One finalist, from 1/27 on": ("metrics", [(27, 9), (9, 3), (3, 1)]),
}
DIVISORS = sorted({divisor for _, rungs in RULES.values() for divisor, _ in rungs})


class Recorder(Callback):
    """At each rung, a fork of the run does what a paused job does."""

    def __init__(self, running: attempt.Attempt) -> None:
        self._attempt: Any = running
        total = self._attempt._parts.length.total_steps
        self._divisors, self._rungs = {total // d: d for d in DIVISORS}, dict[int, Any]()

    def after_step(self, run: Any) -> None:
        if divisor := self._divisors.get(run.step):
            self._rungs[divisor] = call_in_fork(partial(self._scores, run.step))[0]
            (run.folder / "rungs.json").write_text(json.dumps(self._rungs))

    def should_stop(self) -> bool:
        return False

    def _scores(self, step: int) -> dict[str, float]:
        scores: dict[str, float] = {}
        self._attempt.files.record_rung = lambda metrics, forecast, **_: scores.update(
            metrics=metrics["val/loss"], forecast=forecast["val/loss"]
        )
        self._attempt._evaluate_at_rung(self._attempt._parts.feed.batches(step, None), self)
        return scores


def with_recorder(self: Any, *arguments: Any) -> dict[str, Callback]:
    return _built_in_callbacks(self, *arguments) | {"recorder": Recorder(self)}


_built_in_callbacks = attempt.Attempt._built_in_callbacks
attempt.Attempt._built_in_callbacks = with_recorder  # type: ignore[assignment]


def replay(folder: Path, rule: Rule) -> tuple[float, float]:
    """How far the winner's loss is above the full sweep's best, and the share of the steps."""
    (by, rungs), runs = rule, []
    for path in sorted(folder.glob("*/rungs.json")):
        record = json.loads(path.with_name("run.json").read_text())
        final = record["metrics"]["val/loss"] if record["status"] == "finished" else math.inf
        runs.append((json.loads(path.read_text()), final, record["total_steps"]))

    def score(divisor: int, run: Any) -> float:
        value = (run[0].get(str(divisor)) or {}).get(by, math.inf)
        return math.inf if math.isnan(value) else value

    left, steps = runs, 0
    for divisor, places in rungs:
        steps += sum(int(attempt._FORECAST_SHARE * run[2]) for run in left if by == "forecast")
        ranked = sorted(left, key=partial(score, divisor))
        left, steps = ranked[:places], steps + sum(run[2] // divisor for run in ranked[places:])
    steps += sum(run[2] for run in left)
    excess = min(run[1] for run in left) / min(run[1] for run in runs) - 1
    return excess, steps / sum(run[2] for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("searches", choices=["tuning", "aside"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", default=".")
    options = parser.parse_args()
    print(f"| Above the best loss (steps) | {' | '.join(RULES)} |\n{'| --- ' * (len(RULES) + 1)}|")
    for name in TUNING if options.searches == "tuning" else ASIDE:
        if not (folder := options.folder / name).exists():
            overrides = [*overrides_of(name, options.tables), "imports=[benchmarks.halving_rule]"]
            command = [sys.executable, "train.py", "-m", *overrides, f"run_dir={folder}"]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=False)  # Some runs diverge.
        cells = ["{:.1%} ({:.1%})".format(*replay(folder, rule)) for rule in RULES.values()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

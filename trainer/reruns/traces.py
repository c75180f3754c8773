"""Finding where two traced runs first differ, and what probably caused it."""

import itertools
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

Event = dict[str, Any]
_STAGES = {"data": "data", "forward": "forward pass", "loss": "forward pass", "update": "update"}
_UNSEEDED = (
    "an unseeded generator, such as np.random.default_rng() or a torch.Generator of its own. Draw "
    "from the global generators of torch, NumPy or random, which anyrank seeds"
)
_OUTSIDE = "state outside state_dict"
CAUSES = {
    ("repeat", "data"): _UNSEEDED,
    ("repeat", "forward"): f"{_UNSEEDED}. On a GPU, also set trainer.deterministic=true",
    ("repeat", "loss"): _UNSEEDED,
    ("repeat", "update"): (
        "a backward kernel that is not deterministic (set trainer.deterministic=true), or an "
        "unseeded generator in the optimizer or in a callback"
    ),
    ("resume", "data"): (
        f"{_OUTSIDE}: the dataset, a transform or the collate function has a counter or a seeded "
        "generator of its own. Make each sample depend on its index and the global generators alone"
    ),
    ("resume", "forward"): (
        f"{_OUTSIDE}, such as a counter in a plain attribute. Keep it in a buffer, or define "
        "get_extra_state and set_extra_state"
    ),
    ("resume", "loss"): f"{_OUTSIDE}, in the task. Keep it in a buffer of the model",
    ("resume", "update"): f"{_OUTSIDE}, in the optimizer or in a callback",
    ("micro_batches", "data"): (
        "a collate function that mixes samples or draws at random, which it does per micro-batch. "
        "Keep trainer.micro_batch_size fixed"
    ),
    ("micro_batches", "forward"): (
        "a layer that mixes the samples of a micro-batch, or that changes with each call. Move "
        "what needs the whole batch into the combine of an anyrank.Task"
    ),
    ("micro_batches", "update"): (
        "a loss that mixes samples without combine, or a mean over tokens or pixels without count. "
        "Define those on an anyrank.Task"
    ),
    ("ranks", "data"): "a dataset whose samples depend on the rank, or on what was read before",
    ("ranks", "forward"): "a layer that changes with each call, or that asks for its rank",
    ("ranks", "loss"): "a task that changes with each call, or that talks to other ranks itself",
    ("ranks", "update"): "code that reduces or scales gradients across ranks itself",
}


@dataclass(frozen=True)
class Difference:
    step: int
    stage: str
    name: str

    def explain(self, check: str) -> str:
        where = f"The {_STAGES[self.stage]} differed first, at step {self.step}, in {self.name}."
        return f"{where}\n    The likely cause is {CAUSES[check, self.stage]}."


def read_trace(folder: Path) -> list[Event]:
    """In the order of one rank: by step, then by micro-batch."""
    lines = [
        line
        for path in sorted(folder.glob("trace-*.jsonl"))
        for line in path.read_text().splitlines()
    ]
    events = [json.loads(line) for line in lines]
    return sorted(events, key=lambda event: (event.get("step", 0), event.get("part", 0)))


def first_unequal(first: Path, second: Path, with_updates: bool = True) -> Difference | None:
    """Bit for bit."""
    traces = [
        [event for event in read_trace(folder) if with_updates or event["stage"] != "update"]
        for folder in (first, second)
    ]
    for a, b in itertools.zip_longest(*traces):
        if a != b:
            event = a or b
            return Difference(event["step"], event["stage"], event["name"])
    return None


def first_unequal_rows(first: Path, second: Path) -> Difference | None:
    """Sample by sample, for runs whose batches are cut differently."""
    tables: list[dict[tuple[str, str], list[Event]]] = [defaultdict(list), defaultdict(list)]
    for table, folder in zip(tables, (first, second), strict=True):
        for event in read_trace(folder):
            if "rows" in event and event["stage"] != "loss":
                table[event["stage"], event["name"]].append(event)
    for key, events in tables[0].items():
        others = tables[1][key]
        is_called_once = len({event["part"] for event in events}) == len(events)
        # Padding differs between cuts, and says nothing.
        if is_called_once and all(e["shape"] == events[0]["shape"] for e in [*events, *others]):
            a, b = ([row for event in own for row in event["rows"]] for own in (events, others))
            if len(a) == len(b) and not np.allclose(a, b, rtol=1e-3, atol=1e-6, equal_nan=True):
                return Difference(1, *key)
    return None


def unequal_update(first: Path, second: Path) -> Difference | None:
    """The parameter whose first update differs most, if that is more than rounding."""
    a, b = (
        safetensors.numpy.load_file(folder / "update.safetensors") for folder in (first, second)
    )
    sizes = {name: float(np.linalg.norm(a[name].astype(np.float64))) for name in a}
    floor = 1e-4 * math.hypot(*sizes.values()) + 1e-30
    errors = {
        name: float(np.linalg.norm(a[name].astype(np.float64) - b[name]))
        / (2e-3 * sizes[name] + floor)
        for name in a
    }
    worst = max(errors, key=errors.__getitem__)
    return None if errors[worst] <= 1 else Difference(1, "update", worst)

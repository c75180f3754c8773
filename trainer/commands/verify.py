"""`anyrank verify`: does the user's own experiment keep anyrank's promises?"""

import itertools
import json
import math
import tempfile
import uuid
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from ...general_util import JobFailed, log
from ...general_util.distributed.failure import FAILED, INTERRUPTED
from ...general_util.distributed.topology import Topology
from ..config import Job, Node, check_config, moved
from ..config.compose import Composer
from ..config.job import title_of
from ..config.schema import default_micro_batch_size
from ..launch.fork_server import ForkServer
from .rebuild import on_this_machine, refuse_launchers
from .start import run_here

_STEPS, _INTERRUPTED_AT = 4, 2
_CLAIMS = {
    "repeat": "The same command gives the same bits.",
    "resume": "A resumed run gives the same bits.",
    "micro_batches": "The micro-batch size does not matter. BatchNorm, dropout, other draws and "
    "data.batch_transform depend on it by nature, so they are held still.",
    "ranks": "The number of ranks does not matter.",
}
Event = dict[str, Any]
"""A line of a run's trace. A check returns the first that differs: its step, stage and name."""
_STAGES = {"data": "data", "forward": "forward pass", "loss": "forward pass", "update": "update"}
_CAUSES = {
    "repeat": "an unseeded generator, such as np.random.default_rng(). Draw from the global ones "
    "of torch, NumPy or random, which anyrank seeds. On a GPU, set trainer.deterministic=true",
    "resume": "state outside state_dict, such as a counter or a generator in a plain attribute. "
    "Keep it in a buffer of the model, and make each sample depend on its index alone",
    "micro_batches": "a collate function or a layer that mixes samples or draws at random, a loss "
    "that mixes samples without combine, or a mean without count. An anyrank.Task defines those",
    "ranks": "code that changes with each call, asks for its rank, or talks to other ranks itself",
}


def verify(composer: Composer, overrides: list[str]) -> int:
    refuse_launchers()
    config = composer.resolve(composer.compose(overrides))
    verdicts: dict[str, bool] = {}
    with (
        tempfile.TemporaryDirectory(prefix="anyrank-verify-") as scratch,
        closing(ForkServer()) as server,
    ):
        checks = _Checks(config, Path(scratch), server)
        log.info(f"Running {_STEPS} steps of {title_of(config)} in several ways.")
        checks.train("first", checks.usual)
        for name, claim in _CLAIMS.items():
            try:
                problem = (event := getattr(checks, name)()) and (
                    f"The {_STAGES[event['stage']]} differed first, at step {event['step']}, in "
                    f"{event['name']}.\n    The likely cause is {_CAUSES[name]}."
                )
            except JobFailed as failure:
                if failure.status == INTERRUPTED:
                    raise
                problem = "The run failed; its error is above."
            if problem and verdicts.get("repeat") is False:
                problem = "This cannot hold until the experiment repeats."
            verdicts[name] = problem is None
            log.info(f"FAILS  {claim}\n    {problem}" if problem else f"holds  {claim}")
    print(json.dumps(verdicts))
    return 0 if all(verdicts.values()) else FAILED


class _Checks:
    """Each run has fresh processes, so that nothing but its folder carries over."""

    def __init__(self, config: Node, scratch: Path, server: ForkServer) -> None:
        self._scratch, self._server = scratch, server
        settings = check_config(config)
        dist, self._batch_size = settings.dist, settings.trainer.batch_size
        self._replica = dist.tensor_parallel * dist.pipeline_parallel
        # The size for the configured ranks, although fewer run here: it is what fits their memory.
        data_ranks = max((dist.nproc or 1) * (dist.nnodes or 1) // self._replica, 1)
        size = settings.trainer.micro_batch_size or default_micro_batch_size(settings, data_ranks)
        trainer = config["trainer"] | {
            **dict.fromkeys(("max_epochs", "max_tokens", "max_minutes", "patience")),
            "batch_size": self._batch_size,
            "max_steps": _STEPS,
            "eval_every": _INTERRUPTED_AT,
            "max_eval_batches": 1,
            "micro_batch_size": size,
            "plot": False,
            "profile": False,
        }
        self.usual: Node = config | {
            "dist": on_this_machine(config["dist"], self._replica),
            "trainer": trainer,
            "engine": config["engine"] | {"name": settings.engine_name},
            "logger": None,
        }

    def train(self, name: str, config: Node, pause_at: int = _STEPS, **tracing: bool) -> Path:
        trace = {"_target_": "anyrank.trainer.loop.observers.StepTrace", **tracing}
        config = config | {"callbacks": {**(config.get("callbacks") or {}), "anyrank_trace": trace}}
        job = Job("train", moved(config, self._scratch / name), pause_at=pause_at, quiet=True)
        topology = Topology(job_key=uuid.uuid4().hex)
        JobFailed.raise_for(run_here(job, topology, isolated=True, server=self._server))
        return job.folder

    def repeat(self) -> Event | None:
        return _first_unequal(self._scratch / "first", self.train("second", self.usual))

    def resume(self) -> Event | None:
        self.train("resumed", self.usual, pause_at=_INTERRUPTED_AT)
        return _first_unequal(self._scratch / "first", self.train("resumed", self.usual))

    def _showing_gradients(self, micro_batch_size: int, **trainer: Any) -> Node:
        """One step of plain SGD in fp32, at a rate that lifts the gradient above all rounding."""
        trainer |= {"micro_batch_size": micro_batch_size, "precision": "fp32", "eval_every": _STEPS}
        trainer |= {"clip_grad_norm": None, "skip_steps": None, "compile": False, "ema": None}
        # The difference that a refusal would hide says more.
        trainer["approximate"] = True
        phases = [phase | {"optimizer": None} for phase in self.usual.get("phases") or []]
        # Such a step would wreck the next phase, so there the gradient is read from the momentum.
        options = {"lr": 0.0, "momentum": 0.5} if phases else {"lr": 1024.0}
        return self.usual | {
            "trainer": self.usual["trainer"] | trainer,
            "optimizer": {"name": "sgd", "_target_": "torch.optim.SGD", **options},
            "phases": phases or None,
            "scheduler": {"name": "constant"},
            **dict.fromkeys(("param_groups", "callbacks", "metrics", "optimized_metric")),
        }

    def micro_batches(self) -> Event | None:
        size = self.usual["trainer"]["micro_batch_size"]
        other = size // 3 + 1 if size > 2 else min(3 - size, self._batch_size)
        folders = []
        for name, micro_batch_size in (("whole", size), ("cut", other)):
            config = self._showing_gradients(micro_batch_size)
            config["data"] = config["data"] | {"batch_transform": None}
            folders.append(self.train(name, config, 1, holds_still=True, keeps_update=True))
        difference = _unequal_update(*folders)
        return difference and (_first_unequal_rows(*folders) or difference)

    def ranks(self) -> Event | None:
        size = min(self.usual["trainer"]["micro_batch_size"], math.ceil(self._batch_size / 2))
        config = self._showing_gradients(size, threads=self.usual["trainer"]["threads"] or 1)
        if config["engine"]["name"] == "data_parallel":
            config["engine"] = config["engine"] | {"name": "ddp"}
        one = self.train("one", config, 1, keeps_update=True)
        # gloo lets two ranks share a GPU.
        config["dist"] = config["dist"] | {"nproc": 2 * self._replica, "backend": "gloo"}
        two = self.train("two", config, 1, keeps_update=True)
        difference = _unequal_update(one, two)
        return difference and (_first_unequal(one, two, with_updates=False) or difference)


def _read_trace(folder: Path) -> list[Event]:
    """In the order of one rank: by step, then by micro-batch."""
    texts = (path.read_text() for path in sorted(folder.glob("trace-*.jsonl")))
    events = [json.loads(line) for text in texts for line in text.splitlines()]
    return sorted(events, key=lambda event: (event.get("step", 0), event.get("part", 0)))


def _first_unequal(first: Path, second: Path, with_updates: bool = True) -> Event | None:
    """Bit for bit."""
    traces = [
        [event for event in _read_trace(folder) if with_updates or event["stage"] != "update"]
        for folder in (first, second)
    ]
    return next((a or b for a, b in itertools.zip_longest(*traces) if a != b), None)


def _first_unequal_rows(first: Path, second: Path) -> Event | None:
    """Sample by sample, for runs whose batches are cut differently."""
    tables: list[dict[tuple[str, str], list[Event]]] = [defaultdict(list), defaultdict(list)]
    for table, folder in zip(tables, (first, second), strict=True):
        for event in _read_trace(folder):
            if "rows" in event and event["stage"] != "loss":
                table[event["stage"], event["name"]].append(event)
    for key, events in tables[0].items():
        others = tables[1][key]
        is_called_once = len({event["part"] for event in events}) == len(events)
        # Padding differs between cuts, and says nothing.
        if is_called_once and all(e["shape"] == events[0]["shape"] for e in [*events, *others]):
            a, b = ([row for event in run for row in event["rows"]] for run in (events, others))
            if len(a) == len(b) and not np.allclose(a, b, rtol=1e-3, atol=1e-6, equal_nan=True):
                return events[0] | {"step": 1}
    return None


def _unequal_update(first: Path, second: Path) -> Event | None:
    """The parameter whose first update differs most, if that is more than rounding."""
    a, b = (load_file(folder / "update.safetensors") for folder in (first, second))
    sizes = {name: float(np.linalg.norm(a[name].astype(np.float64))) for name in a}
    floor = 1e-4 * math.hypot(*sizes.values()) + 1e-30
    gaps = {name: float(np.linalg.norm(a[name].astype(np.float64) - b[name])) for name in a}
    errors = {name: gaps[name] / (2e-3 * sizes[name] + floor) for name in a}
    worst = max(errors, key=errors.__getitem__)
    return None if errors[worst] <= 1 else {"step": 1, "stage": "update", "name": worst}

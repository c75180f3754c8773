"""Where a run's time goes: the trace and table of debug=profile, and a hint if data is slow."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...data.batch import Batch
from ...general_util import log, replaced, table_lines
from .parts import TrainingParts
from .saving import Checkpoints

_LEAST_WAIT_S = 1.0


def hinting_at_slow_data(batches: Iterator[Batch], samples: Any) -> Iterator[Batch]:
    yield next(batches)  # This one waits for the workers to start.
    began, waited = time.monotonic(), 0.0
    while waited <= max(_LEAST_WAIT_S, (time.monotonic() - began) / 2):
        asked, batch = time.monotonic(), next(batches)
        waited += time.monotonic() - asked
        yield batch
    keys = "data.num_workers and data.lanes" if samples.stream else "data.num_workers"
    log.info(f"The run waits for data most of the time. Raise {keys}, if cores are free.")
    yield from batches


@contextmanager
def profiling(
    batches: Iterator[Batch], parts: TrainingParts, checkpoints: Checkpoints, folder: Path
) -> Iterator[Iterator[Batch]]:
    """Gives the batches to train on, and ends with the table."""
    seconds: Any = Counter({"loading data and model": time.monotonic() - parts.began})

    def timed(name: str, function: Callable[..., Any], *args: Any) -> Any:
        began, result = time.monotonic(), function(*args)
        if parts.engine.world.device.type != "cpu":
            torch.accelerator.synchronize()
        seconds[name] += time.monotonic() - began
        return result

    def next_batch() -> Batch:
        profiler.step()
        return timed("waiting for data", next, batches)

    path, steps = folder / "trace.json", parts.length.total_steps - parts.progress.step
    profiler = torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1 + min(2, steps // 2), active=5, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(path)),
        record_shapes=True,
    )
    with profiler, ExitStack() as stack:
        for owner, method, name in (
            (parts.engine, "train_step", "training steps"),
            (parts.evaluator, "run", "evaluation"),
            (checkpoints, "save", "checkpoints"),
        ):
            stack.enter_context(
                replaced(owner, method, partial(timed, name, getattr(owner, method)))
            )
        yield iter(next_batch, None)
    rows = [(name, f"{s:.3f}", f"{s / seconds.total():.0%}") for name, s in seconds.most_common()]
    columns = zip(("Where the time went", "seconds", "share"), *rows, strict=True)
    log.info("\n".join([*table_lines([*map(list, columns)]), f"Open {path} in Perfetto for more."]))

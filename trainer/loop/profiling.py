"""Where a run's time goes: the trace and table of debug=profile, and a hint if data is slow."""

import itertools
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

_QUICK_STEP_S, _LEAST_WAIT_S, _FEWEST_STEPS = 0.002, 1.0, 8


def until_data_is_slow(batches: Iterator[Batch], samples: Any) -> Iterator[Batch]:
    """The first batches, timed. It ends once it has given its hint, or has seen quick steps."""
    yield from itertools.islice(batches, 1)  # This one waits for the workers to start.
    began, waited = time.monotonic(), 0.0
    for count in itertools.count(1) if hasattr(samples, "workers") else ():
        asked = time.monotonic()
        batch = next(batches)
        now = time.monotonic()
        waited += now - asked
        yield batch
        if waited > max(_LEAST_WAIT_S, (now - began) / 2):
            log.info(
                f"The run waits for data {waited / (now - began):.0%} of the time. Raise "
                f"data.num_workers{' and data.lanes' if samples.stream else ''}, if cores are free."
            )
            return
        if count >= _FEWEST_STEPS and now - began < count * _QUICK_STEP_S:
            return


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

"""`anyrank status`: a line for each job. It writes no file, and loads neither torch nor Hydra."""

import json
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from ...general_util import table_lines
from ...general_util.logger import MISSING, speed
from ..runs import url_of
from .runs import RunSummary, count_by_status, counted, find_runs, no_runs_in, read_runs

_MAX_NOTE_LENGTH = 200
_INTERVAL_S, _SLURM_INTERVAL_S = 1.0, 5.0


def status(folders: Sequence[Path], watch: bool = False, as_json: bool = False) -> int:
    drawn = 0
    with suppress(KeyboardInterrupt) if watch else nullcontext():
        while True:
            jobs = read_runs(find_runs(folders), None)
            # A sweep makes its folder before it has checked its configs.
            if not (jobs or watch or any((path / "multirun.yaml").exists() for path in folders)):
                raise no_runs_in(folders)
            if as_json:
                states = [
                    {
                        "path": url_of(job.path) or str(job.path),
                        "status": job.status,
                        "step": job.step,
                        "total_steps": job.record.total_steps or None,
                    }
                    for job in jobs
                ]
                print(json.dumps(states), flush=True)
            elif watch and sys.stdout.isatty():
                drawn = _redraw(jobs, drawn)
            else:
                print(*_lines(jobs), sep="\n", end="\n\n" if watch else "\n", flush=True)
            if not watch:
                break
            time.sleep(_SLURM_INTERVAL_S if any(job.slurm_job for job in jobs) else _INTERVAL_S)
    return 0


def _redraw(jobs: list[RunSummary], drawn: int) -> int:
    """Over the last `drawn` lines. A line that wrapped or scrolled off could not be replaced."""
    width, height = shutil.get_terminal_size()
    if len(lines := _lines(jobs)) >= height:
        jobs = sorted(jobs, key=lambda job: (job.status != "running", job.status == "finished"))
        lines = _lines(jobs)
        kept = max(height - 2, 1)
        lines[kept:] = [f"and {len(lines) - kept:,} more"]
    up = f"\x1b[{drawn}F" if drawn else ""
    text = "".join(f"{line[: width - 1]}\x1b[K\n" for line in lines)
    print(f"{up}{text}\x1b[J", end="", flush=True)
    return len(lines)


def _lines(jobs: list[RunSummary]) -> list[str]:
    rows = list(map(_cells, jobs))
    columns = [
        [heading, *(MISSING if value is None else value for value in values)]
        for heading in (rows[0] if rows else ())
        if any(values := [row[heading] for row in rows])
    ]
    return [f"{counted(jobs, 'job')}: {count_by_status(jobs)}", "", *table_lines(columns)]


def _cells(job: RunSummary) -> dict[str, str | None]:
    total = job.record.total_steps
    rate = job.latest.get("samples_per_s") if job.status == "running" else None
    names = (job.optimized_metric, "test/acc", "test/loss", *job.record.metrics, "train/loss")
    metric = next((name for name in names if name in job.latest), None)
    note = "out of time" if job.record.out_of_time else job.error
    return {
        "job": job.name,
        "status": job.status,
        "progress": f"{job.step}/{total} {100 * job.step // total}%" if total else None,
        "samples/s": speed(rate) if rate else None,
        "left": _time_left(job) if rate else None,
        "metric": metric and f"{metric} {job.latest[metric]:.4g}",
        "SLURM job": job.slurm_job,
        "note": (job.detail or ("" if job.status == "queued" else note))[:_MAX_NOTE_LENGTH],
    }


def _time_left(job: RunSummary) -> str | None:
    """At the attempt's pace so far, which includes evaluations and checkpoints."""
    with suppress(LookupError, TypeError, ValueError, ArithmeticError):
        attempt = job.record.attempts[-1]
        seconds_a_step = attempt["seconds"] / (job.record.step - attempt["start_step"])
        seconds = round(max(job.record.total_steps - job.step, 0) * seconds_a_step)
        return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return None

"""`anyrank status`: a line for each job. It writes no file, and loads neither torch nor Hydra."""

import json
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ...general_util.errors import UserError
from .finding import find_runs
from .job_states import JobState, states_of
from .text import MISSING, printable, speed, table_lines

_WATCH_INTERVAL_S, _INTERVAL_WITH_SLURM_S = 1.0, 5.0
_LIVELIEST_FIRST = ("running", "dead", "failed", "unreadable", "paused", "queued", "interrupted")


def status(folders: Sequence[Path], watch: bool = False, as_json: bool = False) -> int:
    states = states_of(find_runs(folders))
    # A sweep makes its folder before it has checked its configs.
    if not (states or watch or any(map(_is_new_sweep, folders))):
        raise UserError(
            f"found no runs in {printable(', '.join(map(str, folders)))}.\n"
            "Name a run's folder, a sweep's, or one above them."
        )
    if not watch:
        print(_as_json(states) if as_json else "\n".join(_lines(states)))
        return 0
    drawn = 0
    with suppress(KeyboardInterrupt):
        while True:
            if sys.stdout.isatty() and not as_json:
                drawn = _redraw(states, drawn)
            else:
                print(_as_json(states) if as_json else "\n".join([*_lines(states), ""]), flush=True)
            uses_slurm = any(s.slurm_job and s.status in ("running", "queued") for s in states)
            time.sleep(_INTERVAL_WITH_SLURM_S if uses_slurm else _WATCH_INTERVAL_S)
            states = states_of(find_runs(folders))
    return 0


def _is_new_sweep(folder: Path) -> bool:
    return (folder / "multirun.yaml").exists()


def _as_json(states: list[JobState]) -> str:
    return json.dumps(
        [
            {
                "path": os.path.abspath(state.path),
                "status": state.status,
                "step": state.step,
                "total_steps": state.total_steps,
            }
            for state in states
        ]
    )


def _redraw(states: list[JobState], drawn: int) -> int:
    """Over the last `drawn` lines. A line that wrapped or scrolled off could not be replaced."""
    width, height = shutil.get_terminal_size()
    if len(lines := _lines(states)) >= height:
        order = {name: place for place, name in enumerate(_LIVELIEST_FIRST)}
        lines = _lines(sorted(states, key=lambda state: order.get(state.status, len(order))))
        kept = max(height - 2, 1)
        lines[kept:] = [f"and {len(lines) - kept:,} more"]
    up = f"\x1b[{drawn}F" if drawn else ""
    text = "".join(f"{line[: width - 1]}\x1b[K\n" for line in lines)
    print(f"{up}{text}\x1b[J", end="", flush=True)
    return len(lines)


def _lines(states: list[JobState]) -> list[str]:
    counts = Counter(state.status for state in states).most_common()
    headline = f"{len(states):,} job{'s' * (len(states) != 1)}"
    if not states:
        return [headline]
    base = os.path.commonpath({os.path.dirname(os.path.abspath(s.path)) for s in states})
    cells: dict[str, Callable[[JobState], str | None]] = {
        "job": lambda s: os.path.abspath(s.path).removeprefix(base).lstrip(os.sep),
        "status": lambda s: s.status,
        "progress": _progress,
        "samples/s": lambda s: speed(s.samples_per_s) if s.samples_per_s else None,
        "left": lambda s: None if s.seconds_left is None else _duration(s.seconds_left),
        "metric": lambda s: f"{s.metric[0]} {s.metric[1]:.4g}" if s.metric else None,
        "SLURM job": lambda s: s.slurm_job,
        "note": lambda s: s.note,
    }
    columns = [
        [heading, *(MISSING if value is None else value for value in values)]
        for heading, cell in cells.items()
        if any(values := list(map(cell, states)))
    ]
    summary = ", ".join(f"{count:,} {name}" for name, count in counts)
    return [f"{headline}: {summary}", "", *table_lines(columns)]


def _progress(state: JobState) -> str | None:
    if not state.total_steps:
        return None
    return f"{state.step}/{state.total_steps} {100 * state.step // state.total_steps}%"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(max(seconds, 0)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"

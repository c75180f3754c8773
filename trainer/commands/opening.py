"""Opening a stored run for a command: with which weights and code, and whether that may run."""

import os
import sys
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...general_util import UserError, log
from ...general_util.user_code import loaded_file
from ..config import Job, is_within, moved
from ..config.compose import absolute
from ..reports.comparison import Comparison
from ..reports.runs import read_runs, runs_of_sweep
from ..runs import (
    StoredRun,
    checkpoint_path,
    code,
    fetch,
    open_checkpoint,
    open_run,
    pinning,
    project,
    saved_steps,
    trust,
    url_of,
)
from ..runs.bucket import fetch_weights
from ..runs.checkpoint import DamagedCheckpoint
from ..runs.migrate import was_written_here
from ..runs.stored_run import checksums_of_code
from .rebuild import check_step, rebuild, rebuild_start

MODEL = ("imports", "model")
PREDICTION = (*MODEL, "data", "task")
EVALUATION = (*PREDICTION, "metrics", "tensor_plan")
PROCESS_STATE = threading.RLock()
"""Held while a call from Python borrows the generators, the import path or torch's settings."""
_WHOLE = {"data", "task", "imports"}
"""An override of one of these leaves nothing of what the run had there."""
_NAMES = ("final", "best", "last", "ema")
_USE_CURRENT = 'add --code current (in Python, code="current")'


@contextmanager
def to_train(
    folder: Path, choice: str, is_trusted: bool, step: int | None = None
) -> Iterator[StoredRun]:
    """For resume, fork and replay. With `choice` run, imports come from the whole snapshot."""
    run = _open(fetch(folder, "setup" if step is None else step), is_trusted)
    job, attempts = Job("train", run.config), [] if step is None else run.attempts_before(step)
    imported = []
    if choice == "run":
        job, imported = code.with_code_of(run, job, step), attempts or [run.attempt()]
    if not is_trusted:
        trust.require(run, run.config, may_import=not imported, imported=imported, rerun=attempts)
    with code.importing_from(job):
        yield run


def chosen_run(folder: Path, weights: object = None) -> Path:
    """A run's local folder. A sweep's stands for its best run."""
    if not (runs := sweeps_runs(folder, weights)):
        return absolute(fetch(folder, "record"))
    comparison = Comparison.of_sweep(read_runs(runs, "best" if weights == "best" else "last"))
    best, group = comparison.best_run(folder).path, comparison.groups[0]
    score = f"{comparison.ranked_on} {group.score_text(str(comparison.ranked_on))}"
    choice = f"Using {url_of(best) or best}, whose config is the best: {score}."
    log.info("\n".join([choice, comparison.headline, *comparison.cautions]))
    return best


def sweeps_runs(folder: Path, weights: object) -> list[Path]:
    """Empty for a run's folder."""
    if (runs := runs_of_sweep(folder.expanduser())) and weights not in (None, *_NAMES):
        raise UserError(f"the weights {weights} are one run's.\nName that run, and not {folder}.")
    return runs


class ChosenWeights(NamedTuple):
    """What `evaluate`, `predict`, `export` and `load_model` are asked to use."""

    folder: Path
    weights: str | os.PathLike[str] | None
    step: int | None
    code: str
    trust: bool

    @contextmanager
    def opened(
        self, groups: Collection[str], replaced: Collection[str] = (), is_submitted: bool = False
    ) -> Iterator[tuple[StoredRun, Job]]:
        """Within the block, `groups` of the config may be built, and `job.weights` exist.

        The job tells other processes how to import the same code. Overrides have `replaced` keys.
        """
        if self.code not in ("run", "current"):
            raise UserError(f'code must be "run" or "current", not {self.code!r}.')
        name = str(self.weights or "final") if self.weights in (None, *_NAMES) else ""
        needed = (name or "setup") if self.step is None else self.step
        run = _open(fetch(chosen_run(self.folder, self.weights), needed), self.trust)
        with ExitStack() as stack:
            if self.step is not None:
                weights = self._at_step(run, self.step, is_submitted, stack)
            elif name:
                weights = name
            # It is made absolute, since a rank may run in another directory.
            elif not os.path.exists(weights := str(absolute(fetch_weights(str(self.weights))))):
                raise UserError(
                    f"there are no weights {self.weights}.\n"
                    f"Give {', '.join(_NAMES)} or the path of a checkpoint's folder."
                )
            step = _step_of(run, weights) if self.step is None else max(self.step, 1)
            job = self._job_for(run, groups, replaced, step)
            with code.importing_from(job):
                yield run, replace(job, weights=weights)

    def _at_step(self, run: StoredRun, step: int, is_submitted: bool, stack: ExitStack) -> str:
        if run.status == "finished" and step == run.stored.final_step:
            return "final"
        with suppress(DamagedCheckpoint):  # Or missing. Rebuilding takes an earlier one.
            return str(open_checkpoint(checkpoint_path(run.path, step)).path)
        check_step(run, step, lowest=0)
        if is_submitted:
            raise UserError(
                f"{run.path} has no checkpoint of step {step}, and one that is rebuilt on this "
                "machine would not reach a SLURM job.\nLeave dist=slurm out."
            )
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="anyrank-step-")))
        with to_train(run.path, "current", self.trust, step):
            if step:
                rebuild(run, step, scratch, "current", self.trust)
            else:
                rebuild_start(run, scratch, self.trust)
        return str(checkpoint_path(scratch, step))

    def _job_for(
        self, run: StoredRun, groups: Collection[str], replaced: Collection[str], step: int | None
    ) -> Job:
        """With the code to import. Refuses what is not trusted, or has changed since `step`."""
        job, then = Job("evaluate", run.config), checksums_of_code(run.attempt(step), "modules")
        now = project.current_checksums(then, [*sys.path, os.getcwd()])
        changed = [name for name in then if now.get(name) != then[name]]
        if self.code == "run" and changed:
            snapshot = run.snapshot(step)
            kept = snapshot.checksums.values() if snapshot else ()
            script = loaded_file("__main__")  # Importing its copy would run it again.
            unfit = [n for n in changed if then[n] not in kept or (script and script[0].match(n))]
            if lost := [name for name in unfit if name in now]:
                raise UserError(
                    f"{pinning.some_of(lost)} has changed since {run.path} was trained, and its "
                    f"snapshot cannot stand in.\nRestore it, or {_USE_CURRENT} to use it as it is."
                )
            # Only what the run imported comes from the snapshot: an override may name newer code.
            job = code.with_snapshot(job, snapshot, only=then) if snapshot else job
        used = code.snapshot_in_use(job)
        if not self.trust:
            built = [*groups, *([] if run.stored.data else ["data"])]  # To describe it again.
            config = {key: run.config.get(key) for key in built if key not in _WHOLE & {*replaced}}
            imported = [run.attempt(step)] if used else []
            trust.require(run, config, may_import=not used, replaced=replaced, imported=imported)
        if self.code == "run":
            _check_inputs(run, job, [group for group in groups if group not in replaced], step)
        if used:
            log.info(
                f"The code has changed since the run ({pinning.some_of(changed)}), so its snapshot "
                f"is used. For the code as it is now, {_USE_CURRENT}."
            )
        return job


def _check_inputs(run: StoredRun, job: Job, groups: list[str], step: int | None) -> None:
    """What no snapshot holds: a notebook's definitions, and the files that the config names."""
    keys = [key for key in pinning.FOR_PREDICTION if is_within(key, *groups)]
    files = pinning.files_of(job, keys, but=pinning.needed_only_to_start(run.config))
    nodes = {group: run.config.get(group) for group in groups}
    now = pinning.Inputs(code=project.definitions_of(nodes).checksums, files=files)
    found = pinning.differences(pinning.Inputs.of_run(run, step), now)
    if changed := [*found.code, *dict.fromkeys(files[key]["path"] for key in found.files)]:
        raise UserError(
            f"{pinning.some_of(changed)} has changed since {run.path} was trained.\n"
            f"Restore it, or {_USE_CURRENT} to use it as it is."
        )


def _step_of(run: StoredRun, weights: str) -> int | None:
    """None stands for the run's latest weights."""
    steps = {str(checkpoint_path(run.path, step)): step for step in saved_steps(run.path)}
    return run.stored.best_step if weights == "best" else steps.get(weights)


def _open(folder: Path, is_trusted: bool) -> StoredRun:
    """Imports nothing yet, since an override may change `imports`."""
    run = open_run(absolute(folder))
    if is_trusted or was_written_here(run.path, run.stored):
        trust.remember(run.path, run.stored.attempts)
    # The user's code is looked for here first, then where the run was trained.
    if (is_trusted or trust.trusts(run)) and Path.cwd().is_relative_to(run.path.resolve()):
        sys.path[:] = dict.fromkeys([os.getcwd(), *sys.path])
    for attempt in run.stored.attempts[::-1]:
        if (is_trusted or trust.trusts(run, attempt)) and attempt["working_dir"] not in sys.path:
            sys.path.append(attempt["working_dir"])
    return replace(run, config=moved(run.config, run.path))

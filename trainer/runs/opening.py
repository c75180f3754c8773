"""Opening a stored run to execute what it names: whether that is allowed, and with which code."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...general_util.user_code import loaded_file
from ..config.compose import absolute
from ..config.identity import is_within, moved
from ..config.job import Job
from . import code, pinning, project, trust
from .migrate import was_written_here
from .pinning import Inputs, differences, some_of
from .stored_run import StoredRun, checksums_of_code, open_run

log = get_child_logger("code")
MODEL = ("imports", "model")
PREDICTION = (*MODEL, "data", "task")
EVALUATION = (*PREDICTION, "metrics", "tensor_plan")
_WHOLE = {"data", "task", "imports"}
"""An override of one of these leaves nothing of what the run had there."""
_USE_CURRENT = 'add --code current (in Python, code="current")'


@contextmanager
def to_train(
    folder: Path, choice: str, is_trusted: bool, step: int | None = None
) -> Iterator[StoredRun]:
    """For resume, fork and replay. With `choice` run, imports come from the whole snapshot."""
    run = _open(folder, is_trusted)
    job = Job("train", run.config)
    if choice == "run":
        job = code.with_code_of(run, job, step)
    if not is_trusted:
        attempts = [run.attempt()] if step is None else run.attempts_before(step)
        trust.require(
            run,
            run.config,
            may_import=choice != "run",
            imported=attempts if choice == "run" else (),
            repeated=() if step is None else attempts,
        )
    with code.importing_from(job):
        yield run


def check_snapshots(run: StoredRun, step: int) -> None:
    """Before importing those that trained the steps up to `step`."""
    trust.require(run, {}, imported=run.attempts_before(step))


@contextmanager
def to_use(
    folder: Path,
    groups: Collection[str],
    weights: str,
    choice: str,
    is_trusted: bool,
    replaced: Collection[str] = (),
    step: int | None = None,
) -> Iterator[tuple[StoredRun, Job]]:
    """For putting weights into a model. Only `groups` of the config will be built.

    The job tells other processes how to import the same code.
    `replaced` are the keys that overrides set. `step` is that of weights which were rebuilt.
    """
    if choice not in ("run", "current"):
        raise UserError(f'code must be "run" or "current", not {choice!r}.')
    run = _open(folder, is_trusted)
    step, job = step or _step_of(run, weights), Job("evaluate", run.config)
    then = checksums_of_code(run.attempt(step), "modules")
    now = project.current_checksums(then, [*sys.path, os.getcwd()])
    changed = [name for name in then if now.get(name) != then[name]]
    if choice == "run" and changed:
        snapshot = run.snapshot(step)
        _check_restorable(run, snapshot, {name: then[name] for name in changed if name in now})
        # Only what the run imported comes from the snapshot: an override may name newer code.
        job = code.with_snapshot(job, snapshot, only=then) if snapshot else job
    used = code.snapshot_in_use(job)
    if not is_trusted:
        built = [*groups, *([] if run.stored.data else ["data"])]  # To describe it again.
        config = {key: run.config.get(key) for key in built if key not in _WHOLE & {*replaced}}
        imported = [run.attempt(step)] if used else []
        trust.require(run, config, may_import=not used, replaced=replaced, imported=imported)
    if choice == "run":
        _check_inputs(run, job, [group for group in groups if group not in replaced], step)
    if used:
        log.info(
            f"The code has changed since the run ({some_of(changed)}), so its snapshot is used. "
            f"For the code as it is now, {_USE_CURRENT}."
        )
    with code.importing_from(job):
        yield run, job


def _check_inputs(run: StoredRun, job: Job, groups: list[str], step: int | None) -> None:
    """What no snapshot holds: a notebook's definitions, and the files that the config names."""
    keys = [key for key in pinning.FOR_PREDICTION if is_within(key, *groups)]
    files = pinning.files_of(job, keys, but=pinning.needed_only_to_start(run.config))
    defined = project.definitions_of({group: run.config.get(group) for group in groups})
    found = differences(Inputs.of_run(run, step), Inputs(code=defined.checksums, files=files))
    if changed := [*found.code, *dict.fromkeys(files[key]["path"] for key in found.files)]:
        raise UserError(
            f"{some_of(changed)} has changed since {run.path} was trained.\n"
            f"Restore it, or {_USE_CURRENT} to use it as it is."
        )


def _check_restorable(
    run: StoredRun, snapshot: project.Snapshot | None, edited: project.Modules
) -> None:
    kept = snapshot.checksums.values() if snapshot else ()
    script = loaded_file("__main__")  # Importing its copy would run it again.
    if lost := [n for n in edited if edited[n] not in kept or (script and script[0].match(n))]:
        raise UserError(
            f"{some_of(lost)} has changed since {run.path} was trained, and its snapshot cannot "
            f"stand in.\nRestore the file, or {_USE_CURRENT} to use it as it is."
        )


def _step_of(run: StoredRun, weights: str) -> int | None:
    """None stands for the run's latest weights."""
    if weights == "best":
        return run.stored.best_step
    number = Path(weights).name.removeprefix("step-")
    is_in_run = Path(weights).parent.parent == run.path
    return int(number) if is_in_run and number.isdecimal() else None


def _open(folder: Path, is_trusted: bool) -> StoredRun:
    """Imports nothing yet, since an override may change `imports`."""
    run = open_run(absolute(folder))
    if is_trusted or was_written_here(run.path, run.stored):
        trust.remember(run.path, run.stored.attempts)
    # The user's code is looked for here first, then where the run was trained.
    if (is_trusted or trust.trusts(run)) and Path.cwd().is_relative_to(run.path.resolve()):
        sys.path[:] = dict.fromkeys([os.getcwd(), *sys.path])
    for attempt in run.stored.attempts[::-1]:
        is_known = is_trusted or trust.trusts(run, attempt)
        if is_known and attempt["working_dir"] not in sys.path:
            sys.path.append(attempt["working_dir"])
    return replace(run, config=moved(run.config, run.path))

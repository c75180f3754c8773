"""`anyrank clean`: the checkpoints that finished runs can spare. Imports no torch."""

import re
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from ...general_util.distributed.failure import FAILED
from ...general_util.errors import RunError, UserError, print_error
from ...general_util.files import write_text
from ...general_util.logger import printable
from ..reports.runs import counted, find_runs
from ..runs import frozen
from ..runs.bucket import url_of
from ..runs.checkpoint import checkpoint_path, saved_steps
from ..runs.run_folder import (
    CHECKPOINTS,
    CLEANED,
    FROZEN,
    MANIFEST,
    QUEUED,
    WEIGHTS,
    claim,
    is_claimed,
)
from ..runs.stored_run import StoredRun, find_run, open_run

_OURS = re.compile(r"step-\d{9,}|(damaged-step-|\.partial-|\.removed).*")
_WHAT_IT_COSTS = (
    "Final and best weights stay. Without its last checkpoint, a run cannot be trained further, "
    "and --step and fork have to train its steps again."
)


def clean(folders: Sequence[Path], yes: bool) -> int:
    if any(map(url_of, folders)):
        raise UserError("clean deletes nothing in a bucket.\nName a folder on this machine.")
    runs = [run for run in map(find_run, find_runs(folders)) if run]
    named = [path for run in runs for path in _files_named_by(run)]
    roots = [folder.resolve() for folder in folders]
    status, sizes = 0, []
    for run in runs:
        is_inside = any(map(run.path.resolve().is_relative_to, roots))  # A link may lead out.
        if not (is_inside and _is_at_rest(run)) or is_claimed(run.path):
            continue
        try:
            with claim(run.path, patience_s=0) if yes else nullcontext():
                sizes += _clean(open_run(run.path), named, yes)  # As it is under the lock.
        except (OSError, RunError) as error:
            print_error(printable(f"cannot clean {run.path}: {error}"))
            status = FAILED
    total = f"{_in_megabytes(sum(sizes))} in {counted(sizes, 'folder')}"
    if not sizes:
        print("No finished run has a checkpoint to spare.")
    else:
        print(f"Deleted {total}." if yes else f"{_WHAT_IT_COSTS}\nTo delete {total}, add --yes.")
    return status


def _files_named_by(run: StoredRun) -> list[Path]:
    """Such as the checkpoint of init_from, which its first steps and its teacher are made from."""
    start = run.attempt(0).get("working_dir", "")
    paths = (Path(file["path"]).expanduser() for file in run.stored.files.values())
    return [Path(start, path).resolve() for path in paths]


def _is_at_rest(run: StoredRun) -> bool:
    """One that is queued, or whose time ran out, is meant to be trained further."""
    goes_on = run.stored.out_of_time or (run.path / QUEUED).exists()
    return run.status == "finished" and not (goes_on or run.is_recovered)


def _clean(run: StoredRun, named: list[Path], deletes: bool) -> list[int]:
    """Lists what the run can spare, and returns the sizes."""
    if not _is_at_rest(run) or not (spare := _spare_folders(run, named)):
        return []
    if not all(map(run.is_intact, {WEIGHTS, *run.stored.checksums})):
        raise RunError("its final weights are damaged. anyrank resume writes them again.")
    sizes = [sum(path.lstat().st_size for path in folder.iterdir()) for folder in spare]
    for folder, size in zip(spare, sizes, strict=True):
        print(f"{_in_megabytes(size):>12}  {printable(str(folder))}")
    if deletes:
        # First, so that no later command takes an earlier checkpoint for the last.
        write_text(run.path / CHECKPOINTS / CLEANED, f"{run.stored.step}\n")
        for folder in spare:
            # Renamed first, so that a kill leaves no half of a checkpoint.
            shutil.rmtree(folder.rename(folder.with_name(f".removed-{folder.name}")))
        frozen.shorten(run.path)
    return sizes


def _spare_folders(run: StoredRun, named: list[Path]) -> list[Path]:
    root, record = run.path / CHECKPOINTS, run.stored
    if root.is_symlink() or (root / FROZEN).is_symlink():
        return []
    # A fork's steps can be rebuilt only from the checkpoint that it started at.
    steps = {record.parent["step"]} if record.parent else set()
    steps |= {record.best_step} - {record.final_step}
    kept = [
        path
        for step in saved_steps(run.path)
        if (path := checkpoint_path(run.path, step)).is_symlink()
        or step in steps
        or any(file.is_relative_to(path.resolve()) for file in named)
    ]
    # The frozen weights stay with any checkpoint, also one that the user has copied or renamed.
    ours = [path for path in sorted(root.glob("*")) if _OURS.fullmatch(path.name)]
    spare = [path for path in ours if path not in kept and path.is_dir() and not path.is_symlink()]
    is_all = all(path.parent in spare for path in root.glob(f"*/{MANIFEST}"))
    return [*spare, root / FROZEN] if is_all and (root / FROZEN).is_dir() else spare


def _in_megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"

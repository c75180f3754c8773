"""`anyrank clean`: the checkpoints that finished runs can spare. Imports no torch."""

import re
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from ...general_util import RunError, UserError, print_error, printable
from ...general_util.distributed.failure import FAILED
from ..reports.runs import counted, find_runs
from ..runs import StoredRun, checkpoint_path, find_run, frozen, open_checkpoint, open_run, url_of
from ..runs.run_folder import CHECKPOINTS, FROZEN, QUEUED, claim, is_claimed

_OURS = re.compile(r"step-\d{9,}|(damaged-step-|\.partial-).*")
_WHAT_STAYS = "Each run keeps its final weights, and its last and its best checkpoint."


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
        print(f"Deleted {total}." if yes else f"{_WHAT_STAYS}\nTo delete {total}, add --yes.")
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
    open_checkpoint(checkpoint_path(run.path, run.stored.step))  # If damaged, it needs the others.
    sizes = [sum(path.lstat().st_size for path in folder.iterdir()) for folder in spare]
    for folder, size in zip(spare, sizes, strict=True):
        print(f"{_in_megabytes(size):>12}  {printable(str(folder))}")
        if deletes:  # It is renamed first, so that a kill leaves no half of a checkpoint.
            shutil.rmtree(folder.rename(folder.with_name(f".partial-{folder.name}")))
    if deletes:
        frozen.shorten(run.path)
    return sizes


def _spare_folders(run: StoredRun, named: list[Path]) -> list[Path]:
    root, record = run.path / CHECKPOINTS, run.stored
    if root.is_symlink() or (root / FROZEN).is_symlink():
        return []
    steps = {record.step, *record.steps_kept_with({"best_step": record.best_step})}
    kept = [checkpoint_path(run.path, step) for step in steps]
    return [
        path
        for path in sorted(root.glob("*/"))
        if _OURS.fullmatch(path.name) and path not in kept and not path.is_symlink()
        if not any(file.is_relative_to(path.resolve()) for file in named)
    ]


def _in_megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"

"""The Python entry points, behind `anyrank.train` and `anyrank.load_model`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..general_util.distributed.failure import INTERRUPTED
from ..general_util.errors import RunError
from .commands.opening import MODEL, ChosenWeights
from .commands.start import start
from .commands.train import single_job
from .config.compose import Composer
from .config.overrides import literal
from .config.targets import import_modules
from .runs.project import note_callers_modules
from .runs.run_folder import RECORD
from .runs.stored_run import StoredRun, open_run

if TYPE_CHECKING:
    from torch import nn


def train(
    overrides: Sequence[str] | Mapping[str, Any] | str = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_path: str | os.PathLike[str] | None = None,
    config_name: str | None = None,
) -> StoredRun:
    """Train as the command line would, and return the finished run.

    `overrides` are Hydra's, as in ["data=mnist", "seed=1"] or {"data": "mnist", "seed": 1}.
    The other arguments are --config-dir, --config-path and --config-name.
    A run that does not finish raises: KeyboardInterrupt if it was interrupted, the exception of
    your own code if that ran in this process, and otherwise `anyrank.RunError`.
    """
    note_callers_modules()
    if isinstance(overrides, Mapping):
        lines = [f"{key}={literal(value)}" for key, value in overrides.items()]
    else:
        lines = overrides.split() if isinstance(overrides, str) else list(overrides)
    folders = [Path(config_dir)] if config_dir else []
    composer = Composer(folders, Path(config_path) if config_path else None, config_name)
    job = single_job("train", composer, composer.compose(lines), lines)
    status = start(job, raises=True)
    if status == INTERRUPTED:
        raise KeyboardInterrupt(f"the run was interrupted; go on with run_dir={job.folder}")
    run = open_run(job.folder) if (job.folder / RECORD).exists() else None
    if status or not run or run.status != "finished":
        raise RunError((run and run.stored.error) or f"the run in {job.folder} did not finish.")
    return run


def load_model(
    run: StoredRun | str | os.PathLike[str],
    weights: str | os.PathLike[str] = "final",
    *,
    code: str = "run",
    trust: bool = False,
) -> "nn.Module":
    """A run's plain model, on the CPU, to evaluate.

    `weights` is "final", "best", "last", "ema" or a checkpoint's folder. If your code has changed
    since the run, the model is built from the run's snapshot, unless `code` is "current".
    `trust` allows executing what someone else's run names.
    """
    from ..general_util.seeding import keeping_generators
    from .loop import stored_model

    folder = run.path if isinstance(run, StoredRun) else Path(run)
    chosen = ChosenWeights(folder, weights, None, code, trust)
    with keeping_generators(), chosen.opened(MODEL) as (opened, job):
        import_modules(opened.config.get("imports"))
        return stored_model.load_model(opened, job.weights)

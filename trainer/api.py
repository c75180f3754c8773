"""The Python interface: `train`, `sweep`, `load_run` and `load_model`, and what they return."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from ..general_util import RunError
from ..general_util.distributed.failure import INTERRUPTED
from .commands.arguments import Arguments, Objects, as_held_out, objects_of, using
from .commands.evaluate import evaluate_quietly
from .commands.opening import MODEL, ChosenWeights, chosen_run
from .commands.start import start
from .commands.train import single_job
from .config import import_modules
from .config.compose import Composer
from .config.overrides import Overrides, lines_of
from .reports.comparison import Comparison
from .reports.runs import read_runs
from .runs import StoredRun, find_run, open_run, read_record
from .runs.project import note_callers_modules

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import nn

Folder = str | os.PathLike[str]


class Run(StoredRun):
    """A run's `path`, `status`, `metrics`, `config`, `record` and `history()`, and its model."""

    def __init__(
        self, run: StoredRun, objects: Objects, chosen: ChosenWeights | None = None
    ) -> None:
        super().__init__(run.path, run.stored, run.config, run.is_recovered)
        self._objects = objects
        self._chosen = chosen or ChosenWeights(run.path, "final", None, "run", False)
        self._predictors: dict[tuple[str, ...], Any] = {}

    @overload
    def predict(self, inputs: Sequence[Any], overrides: Overrides = ()) -> list[dict[str, Any]]: ...
    @overload
    def predict(self, inputs: "DataFrame", overrides: Overrides = ()) -> "DataFrame": ...
    def predict(self, inputs: Any, overrides: Overrides = ()) -> Any:
        """The columns of `anyrank predict`, for a DataFrame or a list of rows, texts or images.

        The first call loads the model. Several threads may call it.
        """
        if (lines := tuple(lines_of(overrides))) not in self._predictors:
            from .commands.predict import load_predictor

            parts = {key: self._objects[key] for key in self._objects if "." not in key}
            with self._in_use(parts):  # No dataset is needed, so each may have changed.
                if lines not in self._predictors:
                    self._predictors[lines] = load_predictor(self._chosen, lines)
        return self._predictors[lines](inputs)

    def evaluate(self, overrides: "Overrides | DataFrame" = ()) -> dict[str, float]:
        """The metrics of `anyrank evaluate`, with its overrides, or on a DataFrame's rows."""
        with self._in_use(self._objects), as_held_out(overrides, self.config) as lines:
            return evaluate_quietly(Composer(), lines, self._chosen)

    def _in_use(self, objects: Objects) -> AbstractContextManager[None]:
        """Its metrics, its predictions and its evaluations must all be of one model."""
        if self.stored.checksums and read_record(self.path).checksums != self.stored.checksums:
            raise RunError(
                f"{self.path} has been trained further since this Run was opened.\n"
                "Use the one that anyrank.train has returned, or anyrank.load_run(run)."
            )
        return using(objects)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, status={self.status!r}, metrics={self.metrics})"

    def _repr_html_(self) -> str:
        from .reports.notebook import of_run

        return of_run(self)


class Sweep(list[Run]):
    """A sweep's runs in the order of its jobs, with those that failed or were pruned."""

    def __init__(self, path: Path, runs: list[Run], swept: list[str]) -> None:
        super().__init__(runs)
        summaries = read_runs([run.path for run in runs], "last")
        self.path, self._comparison = path, Comparison.of_sweep(summaries, swept)

    @property
    def best(self) -> Run:
        """Of the config with the best mean over seeds and folds, the run that scored best."""
        best = self._comparison.best_run(self.path)
        return next(run for run in self if run.path == best.path)

    def __repr__(self) -> str:
        return f"Sweep({str(self.path)!r}, {self._comparison.headline})"

    def _repr_html_(self) -> str:
        from .reports.notebook import of_sweep

        return of_sweep(self.path, self._comparison)


def train(
    overrides: Overrides = (),
    *,
    data: Any = None,
    model: Any = None,
    task: Any = None,
    config_dir: Folder | None = None,
    config_path: Folder | None = None,
    config_name: str | None = None,
) -> Run:
    """Train as the command line would, and return the finished run.

    `overrides` are Hydra's, as in ["data=mnist", "seed=1"] or {"data": "mnist", "seed": 1}.
    `data` is a DataFrame or a Dataset, or a dict of them for "train", "val" and "test". `model` is
    a module, which is left with the final weights, and `task` a loss or an `anyrank.Task`.
    The other arguments are --config-dir, --config-path and --config-name.
    A run that does not finish raises: KeyboardInterrupt if it was interrupted, the exception of
    your own code if that ran in this process, and otherwise `anyrank.RunError`.
    """
    composer = _composer(config_dir, config_path, config_name)
    given = Arguments(lines_of(overrides), model, data, task, sweeps=False)
    job = given.continuing(
        single_job("train", composer, composer.compose(given.lines), given.lines)
    )
    with given.in_use():
        given.prepare(job)
        status = start(job, raises=True)
    if status == INTERRUPTED:
        raise KeyboardInterrupt(f"the run was interrupted; go on with run_dir={job.folder}")
    run = find_run(job.folder)
    if status and run and run.status == "finished" and job.settings.remote:
        raise RunError(f"the run in {job.folder} is finished, but is not all in its bucket.")
    if status or not run or run.status != "finished":
        raise RunError((run and run.stored.error) or f"the run in {job.folder} did not finish.")
    given.hand_over(run)
    return Run(run, given.objects)


def sweep(
    overrides: Overrides = (),
    *,
    data: Any = None,
    model: Any = None,
    task: Any = None,
    config_dir: Folder | None = None,
    config_path: Folder | None = None,
    config_name: str | None = None,
) -> Sweep:
    """Sweep as `anyrank train -m` would. It takes the arguments of `train`.

    The values to try are given as in ["seed=0,1"] or {"seed": [0, 1]}. Every job starts from
    `model` as it was passed, and leaves it so. A job that fails in training is among the runs.
    If none has finished, or one was refused, it raises `anyrank.RunError`.
    """
    from .commands.sweep import run_sweep

    composer = _composer(config_dir, config_path, config_name)
    given = Arguments(lines_of(overrides, sweeps=True), model, data, task, sweeps=True)
    cfg = composer.compose(given.lines, sweep=True)
    with given.in_use():
        status, root, statuses, swept = run_sweep(composer, cfg, given.lines, given.prepare)
    if status == INTERRUPTED:
        raise KeyboardInterrupt(f"the sweep was interrupted; go on with run_dir={root}")
    runs = [run for run in map(find_run, statuses) if run]
    # A job that was refused may leave results in its folder that are not its own.
    refused = [run for run in runs if statuses[run.path] and run.status != "failed"]
    if refused or (status and not any(run.status == "finished" for run in runs)):
        cause = next((run.stored.error for run in runs if run.stored.error), None)
        raise RunError(f"the sweep in {root} has failed. {cause or 'The reason is printed above.'}")
    for run in runs:
        given.hand_over(run)
    return Sweep(root, [Run(run, given.objects) for run in runs], swept)


def _composer(folder: Folder | None, path: Folder | None, name: str | None) -> Composer:
    note_callers_modules()
    return Composer([Path(folder)] if folder else [], Path(path) if path else None, name)


def load_run(
    run: Folder, weights: Folder = "final", *, code: str = "run", trust: bool = False
) -> Run:
    """Open a run's folder or URL, or a sweep's best run, which executes nothing.

    The other arguments are `load_model`'s.
    """
    stored = open_run(chosen_run(Path(run), weights))
    objects = run._objects if isinstance(run, Run) else objects_of(stored)
    return Run(stored, objects, ChosenWeights(stored.path, weights, None, code, trust))


def load_model(
    run: Folder, weights: Folder = "final", *, code: str = "run", trust: bool = False
) -> "nn.Module":
    """A run's plain model, on the CPU, to evaluate.

    `weights` is "final", "best", "last", "ema" or a checkpoint's folder. If your code has changed
    since the run, the model is built from the run's snapshot, unless `code` is "current".
    `trust` allows executing what someone else's run names.
    """
    from ..general_util.seeding import keeping_generators
    from .loop import stored_model

    found = load_run(run, weights, code=code, trust=trust)
    with using(found._objects), keeping_generators(), found._chosen.opened(MODEL) as (opened, job):
        import_modules(opened.config.get("imports"))
        return stored_model.load_model(opened, job.weights)

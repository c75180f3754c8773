"""Rebuilding a step that has no checkpoint, by training a copy of the run from an earlier one."""

import os
import shutil
from dataclasses import dataclass, replace
from math import isclose
from pathlib import Path

from ...general_util import JobFailed, UserError, log
from ...general_util.distributed.topology import detect_launcher
from ..config import Job, Node, moved
from ..runs import (
    Progress,
    Record,
    RecordWriter,
    StoredRun,
    checkpoint_path,
    finite_or_none,
    frozen,
    open_checkpoint,
    read_record,
    resuming,
    run_folder,
    saved_steps,
)
from ..runs.checkpoint import DamagedCheckpoint
from ..runs.code import with_code_of
from ..runs.trust import require
from .start import start

_SETTINGS = ("trainer", "engine", "tensor_plan")
_CHOICES = ("precision", "layout", "threads")
_SIZES = ("eval_micro_batch_size", "max_micro_batch_size", "max_eval_batch_size")
# The keys of run.json that tell how the run ended, or of its sweep. A copy has their defaults.
_RESET = "error stopped_early stopped_by_callback out_of_time final_step checksums sweep_keys rungs"


def refuse_launchers() -> None:
    if detect_launcher(os.environ) in ("torchrun", "deepspeed", "mpirun", "pods"):
        raise UserError("this command starts its own ranks.\nRun it without a launcher.")


def check_step(run: StoredRun, step: int, lowest: int) -> None:
    refuse_launchers()
    if not run.stored.has_started:
        raise UserError(f"{run.path} failed before its first step, so it has no steps.")
    logged = [line["step"] for line in run.history()[-1:]]
    last = max(run.stored.step, *logged, *saved_steps(run.path), 0)
    if not lowest <= step <= last:
        raise UserError(
            f"{run.path} has reached step {last}, so it has no step {step}.\n"
            f"Give a --step from {lowest} to {last}."
        )


def rebuild(
    run: StoredRun, step: int, folder: Path, code: str, trust: bool, dist: Node | None = None
) -> None:
    """Fill `folder` with the run as it was after `step`, whichever code goes on from there."""
    saved = max((other for other in saved_steps(run.path) if other <= step), default=0)
    rebuilt = _copy_to_train(run, _stretch_ends(run, saved, step), folder, code, trust)
    rebuilt.copy_up_to(step)
    rebuilt.train_to(step, dist)
    if (parted := rebuilt.first_difference()) is None:
        return
    cause = f"the rebuilt loss differs from the logged one from step {parted} on"
    is_on_cpu = run.attempt(parted).get("device", "cpu") == "cpu"
    if is_on_cpu or rebuilt.job_of("train", parted).config["trainer"]["deterministic"]:
        steps = ", ".join(map(str, saved_steps(run.path))) or "none"
        raise UserError(
            f"{cause}, so step {step} of {run.path} cannot be rebuilt.\n"
            f"Give a --step that has a checkpoint ({steps}). anyrank verify may find the cause."
        )
    log.warning(f"{cause}: on a GPU, a run repeats exactly only with trainer.deterministic=true.")


def rebuild_start(run: StoredRun, folder: Path, trust: bool) -> None:
    """Gives `folder` a checkpoint of step 0, which no run keeps, by beginning the run again."""
    rebuilt = _copy_to_train(run, [1], folder, "current", trust)
    rebuilt.refuse_steps_of_parent(0)
    rebuilt.copy_up_to(0)
    rebuilt.train(replace(rebuilt.job_of("train", 1), pause_at=0))


def _copy_to_train(
    run: StoredRun, steps: list[int], folder: Path, code: str, trust: bool
) -> "RunCopy":
    """With the run's own code, if that of any of the steps has changed."""
    if any(resuming.changed_modules(run, Job("train", run.config), step) for step in steps):
        code = "run"
        if not trust:
            require(run, {}, imported=run.attempts_before(steps[-1]))
    return RunCopy(run, folder, code)


@dataclass(frozen=True)
class RunCopy:
    """A scratch folder in which steps of `run` are trained again. `code` is that of --code."""

    run: StoredRun
    folder: Path
    code: str

    def copy_up_to(self, step: int) -> None:
        """Fill the folder with the run as it was at its last sound checkpoint up to `step`."""
        run, progress = self.run, self._copy_checkpoints(step)
        attempts = run.attempts_before(step)
        diffs = [os.path.basename(attempt.get("git_diff") or "") for attempt in attempts]
        frames = [path.name for path in run.path.glob("data-*.parquet")]
        for name in (run_folder.TRAINED_SAMPLES, *diffs, *frames):
            if (run.path / name).is_file():
                shutil.copyfile(run.path / name, self.folder / name)
        for path in [*run.path.glob("code-*/"), *run.path.glob("tokenizer-*/")]:
            shutil.copytree(path, self.folder / path.name, symlinks=True)
        lines = file.read_bytes() if (file := run.path / run_folder.METRICS).exists() else b""
        end = lines.rfind(b"\n", 0, progress.metrics_bytes) + 1
        (self.folder / run_folder.METRICS).write_bytes(lines[:end])
        writer = RecordWriter(self.folder, run.stored)
        writer.write_config(moved(run.config, self.folder))
        # The run may have halved its sizes only later.
        sizes = {key: value for key, value in run.attempt(step + 1).items() if key in _SIZES}
        writer.update(
            **{key: getattr(progress, key) for key in ("step", "best_step", "stale_evaluations")},
            **{key: getattr(Record(), key) for key in _RESET.split()},
            status="interrupted",
            metrics={name: finite_or_none(value) for name, value in progress.metrics.items()},
            best_value=finite_or_none(progress.best_value),
            checkpoint_step=progress.step or None,
            attempts=attempts,
            choices=run.stored.choices | sizes,
        )

    def _copy_checkpoints(self, step: int) -> Progress:
        """The newest up to `step`, and the one that was best by then. Returns the former's."""
        progress = None
        for saved in reversed(saved_steps(self.run.path)):
            if saved > step or (progress and saved != progress.best_step):
                continue
            try:
                checkpoint = open_checkpoint(checkpoint_path(self.run.path, saved))
            except DamagedCheckpoint as error:
                log.warning(f"{error} An earlier one is used.")
                continue
            for path in [*checkpoint.files, checkpoint.path / run_folder.MANIFEST]:
                target = self.folder / path.relative_to(self.run.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                if frozen.is_shortened(path):
                    target.write_bytes(frozen.whole_content(path))
                else:
                    shutil.copyfile(path, target)
            progress = progress or Progress(**checkpoint.progress)
        return progress or Progress()

    def train_to(self, step: int, dist: Node | None = None) -> None:
        """Each stretch as the run itself trained it. `dist` is for ranks that cannot start here."""
        if (reached := read_record(self.folder).step) < step:
            log.info(f"Rebuilding steps {reached + 1} to {step} of {self.run.path}")
            self.refuse_steps_of_parent(reached)
        for end in _stretch_ends(self.run, reached, step):
            job = self.job_of("train", end)
            config = job.config | {"dist": job.config["dist"] | (dist or {})}
            self.train(replace(job, config=config, pause_at=end))

    def train(self, job: Job) -> None:
        RecordWriter(self.folder).write_config(job.config)
        JobFailed.raise_for(start(job))

    def refuse_steps_of_parent(self, reached: int) -> None:
        if (parent := self.run.stored.parent) and reached < parent["step"]:
            raise UserError(
                f"the steps up to {parent['step']} of {self.run.path} are those of its parent, "
                f"whose recipe may differ.\nUse the parent for them: {parent['path']}"
            )

    def job_of(self, kind: str, step: int) -> Job:
        """With the config, the micro-batches and the code that `step` had, on this machine."""
        attempt, cut = self.run.attempt(step), None
        kept = {key: node for key, node in attempt.get("settings", {}).items() if key in _SETTINGS}
        config = moved(self.run.config | kept | {"logger": None}, self.folder)
        config["trainer"] |= {key: attempt[key] for key in _CHOICES if key in attempt}
        config["trainer"] |= {"plot": False, "profile": False, "keep_checkpoints": 1}
        config["engine"]["name"] = attempt.get("engine", config["engine"]["name"])
        dist = config["dist"] | attempt.get("mesh", {})
        config["dist"] = on_this_machine(dist, attempt.get("world_size", dist["nproc"]))
        if "micro_batch_size" in attempt:
            cut = attempt["micro_batch_size"], attempt.get("norms_see", "micro_batch")
        return self.with_code(Job(kind, config, cut=cut), step)

    def with_code(self, job: Job, step: int) -> Job:
        """The snapshot is taken from the copy, which may outlive the run."""
        if self.code != "run":
            return job
        return with_code_of(replace(self.run, path=self.folder), job, step)

    def first_difference(self) -> int | None:
        """The first step whose logged training loss the copy does not repeat."""
        logged, repeated = map(run_folder.logged_losses, (self.run.path, self.folder))
        steps = (step for step in repeated if step in logged)
        return next((n for n in steps if not isclose(repeated[n], logged[n], rel_tol=1e-6)), None)


def on_this_machine(dist: Node, ranks: int) -> Node:
    kept = ("backend", "timeout_s", "tensor_parallel", "pipeline_parallel")
    return {key: dist[key] for key in kept} | {"name": "vanilla", "nproc": ranks}


def _stretch_ends(run: StoredRun, reached: int, step: int) -> list[int]:
    """A stretch is the steps that one attempt trained."""
    ends = {attempt["start_step"] for attempt in run.stored.attempts} | {step}
    return sorted(end for end in ends if reached < end <= step)

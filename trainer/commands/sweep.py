"""Hydra's multirun. Its sweeper chooses the jobs, and this module stands in for its launcher."""

import logging
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, read_write

from ...general_util.distributed.failure import FAILED, INTERRUPTED, MISTAKE
from ...general_util.distributed.processes import handling_stop_signals
from ...general_util.errors import UserError, print_error
from ...general_util.files import json_sha256
from ...general_util.logger import Redacting, get_child_logger, tolerating_closed_output
from ..config.checks import check_config, check_dist
from ..config.compose import Composer, folder_asked_for
from ..config.identity import commits, defines_experiment, flatten, identity, is_within
from ..config.job import Job, safe_name
from ..config.overrides import literal, quoted
from ..config.schema import Node
from ..config.sweep_secrets import SweepSecrets
from ..launch.ranks import choose_folder, own_topology
from ..runs import resuming
from ..runs.pinning import Files, Inputs
from ..runs.record_writer import record_death
from ..runs.resuming import planned_steps
from ..runs.run_folder import (
    RECORD,
    Queued,
    holds_run,
    make_folder,
    read_queued,
    record_queued,
    remove_queued,
)
from ..runs.stored_run import open_run
from .halving import REPEATS, Halving, OtherDirection, SearchDirection, check_halving
from .sweep_inputs import FrozenInputs
from .sweep_runners import DirectRunner, Followers, RemoteTask, holds_results, run_through_plugin

# Keeping each job's queued.json true, so that `status` and reports show it before it starts.


def enter(job: Job) -> None:
    if not (job.settings.dist.dry_run or _only_compares_data(job)):
        earlier = read_queued(job.folder)
        # Whether an earlier SLURM job still waits is found out on submitting.
        is_submitted = earlier and earlier.slurm_job and job.settings.dist.name == "slurm"
        if not (is_submitted or (earlier and earlier == Queued(earlier.config))):
            record_queued(job.folder, job.config)


def _only_compares_data(job: Job) -> bool:
    with suppress(UserError):
        run = open_run(job.folder)
        return run.status == "finished" and planned_steps(run, job) == run.stored.total_steps
    return False


def leave(job: Job, status: int) -> None:
    """For a job that has had its turn, or has lost it to an interruption."""
    if status not in (0, INTERRUPTED) and not holds_run(job.folder):
        record_death(job.folder, "the job failed before it could write to its folder.", job.config)
    if status != INTERRUPTED:
        remove_queued(job.folder)


def dissolve(folders: Iterable[Path]) -> None:
    """At the sweep's end. A job that never started has nothing else to show that it exists."""
    for folder in folders:
        if (queued := read_queued(folder)) and not queued.slurm_job and holds_run(folder):
            remove_queued(folder)


# Giving each job of a sweep its folder.


_READABLE_LENGTH = 80


def distinguishing_keys(config: Node, batch: list[Node], swept: list[str]) -> list[str]:
    """The keys that are no part of a job's experiment, but set it apart from other jobs."""
    flat, own = flatten(config), identity(config)
    keys = {key for key in flat if is_within(key, *swept)}
    for twin in (flatten(other) for other in batch if identity(other) == own):
        keys |= {key for key in flat | twin if flat.get(key) != twin.get(key)}
    return sorted(key for key in keys if not defines_experiment(key) or key in commits(config))


class SweepFolders:
    """A job gets the folder that already holds its experiment, or else a new one."""

    def __init__(self, root: Path, swept: list[str]) -> None:
        self._root, self._swept = root, swept
        self._known: dict[str, dict[Path, tuple[Node, list[str]]]] = defaultdict(dict)
        for record in sorted(root.glob(f"*/{RECORD}")):
            with suppress(UserError):
                run = open_run(record.parent)
                held = flatten(run.config), run.stored.sweep_keys
                keys = identity(run.config)
                for known_as in (keys, Inputs(keys, files=run.stored.files).experiment):
                    self._known[json_sha256(known_as)][run.path] = held

    def folder_for(
        self, config: Node, keys: list[str], overrides: dict[str, str], files: Files | None = None
    ) -> Path:
        """`keys` distinguish the job. Those that a folder has stored count too."""
        flat, own = flatten(config), identity(config)
        twins = self._known[json_sha256(own)]
        moved = self._known[json_sha256(Inputs(own, files=files or {}).experiment)]
        for folder, (other, other_keys) in (twins | moved).items():
            if all(flat.get(key) == other.get(key) for key in [*keys, *other_keys]):
                return folder
        shown = sorted(key for key in overrides if key in self._swept)
        shown = shown or sorted(filter(defines_experiment, overrides))
        readable = safe_name("_".join(f"{key}-{overrides[key]}" for key in shown))
        mark = json_sha256([own, {key: flat.get(key) for key in keys}])
        while (
            folder := self._root / f"{readable[:_READABLE_LENGTH] or 'run'}_{mark[:8]}"
        ) in twins:
            mark = json_sha256(mark)
        twins[folder] = flat, keys
        return folder


log = get_child_logger("sweep")


@tolerating_closed_output()
def run_sweep(composer: Composer, cfg: DictConfig, overrides: list[str]) -> int:
    with composer.explaining(overrides):
        keys = ("name", "nnodes", "node_rank", "init_method", "timeout_s")
        dist = check_dist({key: cfg.dist[key] for key in keys})
    topology = own_topology(dist)
    followers = Followers(topology, dist.timeout_s)
    if topology.rank > 0:
        with handling_stop_signals(lambda _: None):  # The leader decides when the sweep ends.
            return followers.follow()
    status = FAILED
    try:
        status = _Sweep(composer, cfg, overrides, followers).run()
    except UserError as error:
        print_error(str(error))  # Before the others exit, and their launcher ends this process.
        status = MISTAKE
    finally:
        followers.dismiss(status)
    return status


class _Sweep:
    """Stands in for the sweeper's launcher."""

    def __init__(
        self, composer: Composer, cfg: DictConfig, overrides: list[str], followers: Followers
    ):
        self._composer, self._cfg, self._overrides = composer, cfg, overrides
        self._runner = DirectRunner(followers)
        HydraConfig.instance().set_config(cfg)
        params = OmegaConf.select(cfg, "hydra.sweeper.params") or {}
        parsed = composer.parse([*overrides, *(f"{key}={value}" for key, value in params.items())])
        swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
        if "run_dir" in swept:
            raise UserError("run_dir is the whole sweep's folder.\nGive it one value.")
        if own := [key for key in swept if key.startswith("sweep.")]:
            raise UserError(f"{own[0]} is for the whole sweep.\nGive it one value.")
        asked = folder_asked_for(cfg, "run_dir", "hydra.sweep.dir", "hydra.run.dir")
        self._root = choose_folder(cfg, asked, "sweep", overrides)
        if (self._root / RECORD).exists():
            raise UserError(f"{self._root} holds a single run.\nGive the sweep another run_dir.")
        self._swept, self._folders = swept, SweepFolders(self._root, swept)
        self._frozen = FrozenInputs(self._root)
        self._statuses: dict[Path, int] = {}
        self._launched = 0
        self._remote, self._plugin = RemoteTask(), None
        self._is_launching, self._secrets = False, SweepSecrets(cfg)
        self._direction = SearchDirection(cfg)

    def run(self) -> int:
        from ..reports.report import sweep_table

        cfg = self._cfg
        make_folder(self._root)
        with read_write(cfg.hydra):
            cfg.hydra.sweep.dir = str(self._root)
            cfg.hydra.overrides.hydra.append(f"hydra.sweep.dir={literal(self._root)}")
        if self._direction.is_optuna:
            (handler := logging.StreamHandler(sys.stdout)).setFormatter(Redacting())
            logging.basicConfig(handlers=[handler], level=logging.INFO)
        is_interrupted = False
        try:
            try:
                self._sweep()
            except OtherDirection as turn:
                log.info(str(turn))
                self._is_launching = False
                self._sweep()
        except _Interrupted:
            is_interrupted = True
            again = quoted(f"run_dir={self._root}")
            log.info(f"The sweep was interrupted. Run it again with {again}")
        except ValueError as error:
            if self._is_launching:
                raise
            # Optuna raises this when no trial has succeeded, which the table below shows.
            if not any(self._statuses.values()):
                raise UserError(f"the sweeper refuses its settings: {error}") from error
        finally:
            self._runner.close()
            dissolve(self._statuses)
        if not self._runner.only_submits:
            # A job that was refused leaves results in its folder that are not its own.
            own = [f for f, status in self._statuses.items() if not (status and holds_results(f))]
            print(f"\n{sweep_table(own)}")
            report = shlex.join(["anyrank", "report", str(self._root)])
            log.info(f"The runs are in {self._root}; compare them with: {report}")
        statuses = self._statuses.values()
        if is_interrupted or INTERRUPTED in statuses:
            return INTERRUPTED
        return FAILED if any(statuses) else 0

    def _sweep(self) -> None:
        cfg = self._cfg
        context = HydraContext(self._composer.loader, Callbacks(cfg))
        with self._composer.explaining(self._overrides):
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=self._remote, config=cfg
            )
            holder: Any = getattr(sweeper, "sweeper", sweeper)
            if not cfg.hydra.launcher._target_.endswith(".BasicLauncher"):
                self._plugin = holder.launcher
            holder.config = holder.launcher.config = self._secrets.hidden_cfg(cfg)
            holder.launcher = self
            # `launch` checks every config. Composing one takes as long as a tiny job does.
            holder.validate_batch_is_legal = lambda _batch: None
            sweeper.sweep(self._secrets.hidden(cfg.hydra.overrides.task))

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        self._is_launching = True
        # Every job's config is checked before the first one starts.
        configs: list[Node] = []
        for overrides in job_overrides:
            configs.append(self._config(list(overrides)))
            if len(configs) == 1 and not self._plugin:
                self._runner.expect(Job("train", configs[0]), len(job_overrides))
        twins, marks = defaultdict(list), [json_sha256(identity(config)) for config in configs]
        for mark, config in zip(marks, configs, strict=True):
            twins[mark].append(config)
        jobs = list(map(self._job, configs, job_overrides, map(twins.__getitem__, marks)))
        if len({job.settings.sweep for job in jobs}) > 1:
            raise UserError("the jobs differ in the keys under sweep.\nGive each key one value.")
        jobs = self._frozen.with_code(jobs)
        self._launched = max(self._launched, initial_job_idx)
        self._run_batch(jobs, job_overrides)
        results = [self._result(*pair) for pair in zip(jobs, job_overrides, strict=True)]
        self._is_launching = False
        return results

    def _run_batch(self, jobs: list[Job], job_overrides: Sequence[Sequence[str]]) -> None:
        overrides: dict[Path, Sequence[str]] = {}
        batch = []
        for job, own in zip(jobs, job_overrides, strict=True):
            if job.folder not in overrides:
                overrides[job.folder] = own
                batch.append(job)
        if not (pending := list(filter(self._needs_running, batch))):
            return
        run, first = partial(self._run, overrides), batch[0].settings
        if first.sweep.halving and not first.dist.dry_run:
            configs = defaultdict(list)
            for job in batch:
                configs[self._config_of(overrides[job.folder])].append(job)
            folders = {job.folder for job in pending}
            halving = Halving(self._root, first.sweep.halving, run, self._statuses, folders)
            run_all = partial(halving.run, list(configs.values()))
        else:
            run_all = partial(run, pending)
        for job in pending:  # Counting the GPUs waits for torch.
            if not (first.sweep.halving and holds_run(job.folder)):
                enter(job)
        if not self._plugin:
            self._runner.plan(batch)
        elif (first.sweep.parallel or 1) > 1:
            log.info("sweep.parallel is not used, since Hydra's launcher decides where jobs run.")
        run_all()

    def _run(self, overrides: dict[Path, Sequence[str]], jobs: list[Job]) -> None:
        """Run the jobs, and note their statuses."""
        for job in jobs:
            enter(job)
        if self._plugin and jobs:
            log.info(f"Launching {len(jobs)} job(s); their logs are in {self._root / '.submitit'}")
            numbered = dict(enumerate(jobs, self._launched))
            lines = [overrides[job.folder] for job in jobs]
            statuses = run_through_plugin(self._plugin, numbered, lines)
        else:
            statuses = self._runner.run(jobs)
        self._launched += len(jobs)
        for job, status in zip(jobs, statuses, strict=True):
            self._statuses[job.folder] = status
            if not self._runner.only_submits:
                leave(job, status)
        # A plugin's other jobs are not affected, but none may be ranked before all have arrived.
        needs_all = not self._plugin or any(job.settings.sweep.halving for job in jobs)
        if self._runner.was_told_to_stop or (INTERRUPTED in statuses and needs_all):
            raise _Interrupted

    def _config_of(self, overrides: Sequence[str]) -> tuple[str | None, ...]:
        """By its overrides, since a seed or a fold may be copied to other keys of a config."""
        parsed = self._composer.parse(overrides)
        return tuple(o.input_line for o in parsed if o.key_or_group not in REPEATS)

    def _config(self, overrides: list[str]) -> Node:
        cfg = self._composer.loader.load_sweep_config(self._cfg, self._secrets.restored(overrides))
        config = self._composer.resolve(cfg)
        self._direction.check_settings(settings := check_config(config))
        check_halving(settings, self._cfg.hydra.sweeper)
        self._secrets.check_distinct(config)
        return self._frozen.with_commits(config, is_launched_here=not self._plugin)

    def _job(self, config: Node, overrides: Sequence[str], twins: list[Node]) -> Job:
        values = {o.key_or_group: str(o.value()) for o in self._composer.parse(overrides)}
        keys = distinguishing_keys(config, twins, self._swept)
        files = self._frozen.files_of(config)
        folder = self._folders.folder_for(config, keys, values, files)
        return Job(
            "train",
            {**config, "run_dir": str(folder)},
            config_files=sorted(self._composer.loader.files_read),
            sweep_keys=keys,
            sweep_files=files,
            sweep_data=self._frozen.data_file(config),
        )

    def _needs_running(self, job: Job) -> bool:
        if job.folder in self._statuses:  # A search may try a config again, even a pruned one.
            is_pruned = not (self._statuses[job.folder] or holds_results(job.folder))
            return is_pruned and job.settings.sweep.halving is not None
        self._statuses[job.folder] = FAILED
        try:
            run = resuming.earlier_run(job)
        except UserError as error:
            print_error(str(error))
            return False
        is_complete = run and resuming.is_complete(run, job)
        self._statuses[job.folder] = 0
        if is_complete:
            log.info(f"{job.folder.name} is already finished.")
            return False
        return True

    def _result(self, job: Job, overrides: Sequence[str]) -> JobReturn:
        """A failed job gives a value too, since an exception would end the whole search."""
        value: float | str | None = None
        has_failed = self._statuses[job.folder] != 0
        if not has_failed and holds_results(job.folder):
            run = open_run(job.folder)
            self._direction.check_result(job.settings, run.stored)
            value = run.metrics.get(
                str(job.settings.optimized_metric or run.stored.optimized_metric)
            )
        if value is None:
            is_pruned = bool(job.settings.sweep.halving) and not has_failed
            value = self._direction.value_without_result(is_pruned)
        result = JobReturn(overrides=list(overrides), working_dir=str(job.folder))
        return replace(result, status=JobStatus.COMPLETED, _return_value=value)


class _Interrupted(BaseException):
    """Ends the sweeper, which would take an ordinary exception for one failed trial."""

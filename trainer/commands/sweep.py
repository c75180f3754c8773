"""Hydra's multirun. Its sweeper chooses the jobs, and this module stands in for its launcher."""

import logging
import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, read_write

from ...general_util.distributed.failure import FAILED, INTERRUPTED, MISTAKE
from ...general_util.errors import UserError, print_error
from ...general_util.files import json_sha256
from ...general_util.logger import Redacting, get_child_logger, tolerating_closed_output
from ..config.checks import check_config, check_dist
from ..config.compose import Composer, folder_asked_for
from ..config.identity import identity
from ..config.job import Job
from ..config.overrides import literal, quoted
from ..config.schema import Node
from ..config.sweep_secrets import SweepSecrets
from ..launch.ranks import choose_folder, current_topology
from ..runs import resuming
from ..runs.run_folder import (
    RECORD,
    holds_run,
    make_folder,
)
from ..runs.stored_run import StoredRun, find_run
from .halving import REPEATS, Halving, check_halving
from .sweep_jobs import (
    FrozenInputs,
    SweepFolders,
    distinguishing_keys,
    mark_as_ended,
    mark_as_queued,
    remove_stale_mark,
)
from .sweep_runners import DirectRunner, RemoteTask, run_through_plugin
from .sweep_search import OtherDirection, SearchDirection

log = get_child_logger("sweep")


@tolerating_closed_output()
def run_sweep(composer: Composer, cfg: DictConfig, overrides: list[str]) -> int:
    with composer.explaining(overrides):
        keys = ("name", "nnodes", "node_rank", "init_method", "timeout_s")
        dist = check_dist({key: cfg.dist[key] for key in keys})
    topology = current_topology(dist)
    runner = DirectRunner(topology, dist.timeout_s)
    status = FAILED
    try:
        if topology.rank:
            return runner.follow()
        status = _Sweep(composer, cfg, overrides, runner).run()
    except UserError as error:
        print_error(str(error))  # Before the others exit, and their launcher ends this process.
        status = MISTAKE
    finally:
        runner.close(status)
    return status


class _Sweep:
    """Stands in for the sweeper's launcher."""

    def __init__(
        self, composer: Composer, cfg: DictConfig, overrides: list[str], runner: DirectRunner
    ) -> None:
        self._composer, self._cfg, self._overrides, self._runner = composer, cfg, overrides, runner
        HydraConfig.instance().set_config(cfg)
        params = OmegaConf.select(cfg, "hydra.sweeper.params") or {}
        parsed = composer.parse([*overrides, *(f"{key}={value}" for key, value in params.items())])
        swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
        for key in swept:
            if key == "run_dir" or key.startswith("sweep."):
                raise UserError(f"{key} is for the whole sweep.\nGive it one value.")
        asked = folder_asked_for(cfg, "run_dir", "hydra.sweep.dir", "hydra.run.dir")
        self._root = choose_folder(cfg, asked, "sweep", overrides)
        if (self._root / RECORD).exists():
            raise UserError(f"{self._root} holds a single run.\nGive the sweep another run_dir.")
        self._swept, self._folders = swept, SweepFolders(self._root, swept)
        self._frozen = FrozenInputs(self._root)
        self._statuses: dict[Path, int] = {}
        self._overrides_by_folder: dict[Path, Sequence[str]] = {}
        self._next_job_number = 0
        self._plugin = None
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
            for folder in self._statuses:
                remove_stale_mark(folder)
        if not self._runner.only_submits:
            # A job that was refused leaves results in its folder that are not its own.
            shown = [f for f, status in self._statuses.items() if not (status and _finished_run(f))]
            print(f"\n{sweep_table(shown)}")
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
                hydra_context=context, task_function=RemoteTask(), config=cfg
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
        self._next_job_number = max(self._next_job_number, initial_job_idx)
        batch: dict[Path, Job] = {}
        for job, overrides in zip(jobs, job_overrides, strict=True):
            if batch.setdefault(job.folder, job) is job:
                self._overrides_by_folder[job.folder] = overrides
        self._run_batch(list(batch.values()))
        results = [self._result(*pair) for pair in zip(jobs, job_overrides, strict=True)]
        self._is_launching = False
        return results

    def _run_batch(self, batch: list[Job]) -> None:
        if not (pending := list(filter(self._needs_running, batch))):
            return
        settings = batch[0].settings
        for job in pending:  # First, because counting the GPUs waits for torch.
            if not (settings.sweep.halving and holds_run(job.folder)):
                mark_as_queued(job)
        if not self._plugin:
            self._runner.plan(batch)
        elif (settings.sweep.parallel or 1) > 1:
            log.info("sweep.parallel is not used, since Hydra's launcher decides where jobs run.")
        if not settings.sweep.halving or settings.dist.dry_run:
            return self._run(pending)
        configs = defaultdict(list)
        for job in batch:
            # By its overrides, since a seed or a fold may be copied to other keys of a config.
            parsed = self._composer.parse(self._overrides_by_folder[job.folder])
            lines = tuple(o.input_line for o in parsed if o.key_or_group not in REPEATS)
            configs[lines].append(job)
        halving = Halving(self._root, settings.sweep.halving, self._run, self._statuses, pending)
        halving.run(list(configs.values()))

    def _run(self, jobs: list[Job]) -> None:
        """Run the jobs, and note their statuses."""
        for job in jobs:
            mark_as_queued(job)
        if self._plugin and jobs:
            log.info(f"Launching {len(jobs)} job(s); their logs are in {self._root / '.submitit'}")
            numbered = dict(enumerate(jobs, self._next_job_number))
            overrides = [self._overrides_by_folder[job.folder] for job in jobs]
            statuses = run_through_plugin(self._plugin, numbered, overrides)
        else:
            statuses = self._runner.run(jobs)
        self._next_job_number += len(jobs)
        for job, status in zip(jobs, statuses, strict=True):
            self._statuses[job.folder] = status
            if not self._runner.only_submits:
                mark_as_ended(job, status)
        # A plugin's other jobs are not affected, but none may be ranked before all have arrived.
        needs_all = not self._plugin or any(job.settings.sweep.halving for job in jobs)
        if self._runner.signals.is_cancelled() or (INTERRUPTED in statuses and needs_all):
            raise _Interrupted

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
            is_pruned = not (self._statuses[job.folder] or _finished_run(job.folder))
            return is_pruned and job.settings.sweep.halving is not None
        self._statuses[job.folder] = FAILED
        try:
            run = resuming.earlier_run(job)
        except UserError as error:
            print_error(str(error))
            return False
        self._statuses[job.folder] = 0
        if is_complete := run and resuming.is_complete(run, job):
            log.info(f"{job.folder.name} is already finished.")
        return not is_complete

    def _result(self, job: Job, overrides: Sequence[str]) -> JobReturn:
        """A failed job gives a value too, since an exception would end the whole search."""
        value: float | str | None = None
        has_failed = self._statuses[job.folder] != 0
        if not has_failed and (run := _finished_run(job.folder)):
            self._direction.check_result(job.settings, run.stored)
            value = run.metrics.get(
                str(job.settings.optimized_metric or run.stored.optimized_metric)
            )
        if value is None:
            is_pruned = bool(job.settings.sweep.halving) and not has_failed
            value = self._direction.value_without_result(is_pruned)
        result = JobReturn(overrides=list(overrides), working_dir=str(job.folder))
        return replace(result, status=JobStatus.COMPLETED, _return_value=value)


def _finished_run(folder: Path) -> StoredRun | None:
    return run if (run := find_run(folder)) and run.status == "finished" else None


class _Interrupted(BaseException):
    """Ends the sweeper, which would take an ordinary exception for one failed trial."""

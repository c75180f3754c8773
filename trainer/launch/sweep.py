"""Hydra's multirun. Its sweeper chooses the jobs; this module gives them folders and runs them."""

import itertools
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, read_write

from ...general_util import slurm
from ...general_util.errors import UserError
from ...general_util.lifeline import FAILED, INTERRUPTED, MISTAKE, print_error
from ...general_util.logger import get_child_logger
from ...general_util.processes import environment, handling_stop_signals
from .. import resuming
from ..config.checks import check_config, check_dist
from ..config.compose import Composer, literal
from ..config.schema import Node
from ..job import Job
from ..run_folder import RECORD, open_run
from ..run_record import make_folder, record_death
from .children import PACKAGE_PARENT
from .crew import Crew
from .folders import SweepFolders, choose_folder, telling_keys
from .start import hand_to_slurm, locate, run_here, start, wants_slurm

log = get_child_logger("sweep")


def run_sweep(composer: Composer, cfg: DictConfig, overrides: list[str]) -> int:
    with composer.explaining(overrides):
        keys = ("name", "nnodes", "node_rank", "init_method", "timeout_s")
        dist = check_dist({key: cfg.dist[key] for key in keys})
    topology = locate(dist)
    crew = Crew(topology, dist.timeout_s)
    if topology.rank > 0:
        with handling_stop_signals(lambda _: None):  # The leader decides when the sweep ends.
            return crew.follow()
    status = FAILED
    try:
        status = _Sweep(composer, cfg, overrides, crew).run()
    except UserError as error:
        print_error(str(error))  # Before the others exit, and their launcher ends this process.
        status = MISTAKE
    finally:
        crew.dismiss(status)
    return status


@dataclass
class _RemoteTask:
    """What a launcher plugin runs on each of a job's tasks."""

    jobs: dict[int, Job] = field(default_factory=dict)

    def __call__(self, _cfg: DictConfig) -> tuple[int, str | None]:
        job = self.jobs[int(HydraConfig.get().job.num)]
        try:
            status = run_here(job, locate(job.settings.dist), isolated=True)
        except UserError as error:
            print_error(str(error))
            record_death(job.folder, str(error), job.config)
            status = MISTAKE
        return status, slurm.own_job_id(os.environ)


class _Sweep:
    """Stands in for the sweeper's launcher."""

    def __init__(self, composer: Composer, cfg: DictConfig, overrides: list[str], crew: Crew):
        self._composer, self._cfg, self._overrides, self._crew = composer, cfg, overrides, crew
        HydraConfig.instance().set_config(cfg)
        params = OmegaConf.select(cfg, "hydra.sweeper.params") or {}
        parsed = composer.parse([*overrides, *(f"{key}={value}" for key, value in params.items())])
        swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
        if "run_dir" in swept:
            raise UserError("run_dir is the whole sweep's folder.\nGive it one value.")
        with composer.explaining(overrides):
            asked = cfg.run_dir or cfg.hydra.sweep.dir or cfg.hydra.run.dir
        self._root = choose_folder(cfg, asked, "sweep", overrides)
        if (self._root / RECORD).exists():
            raise UserError(f"{self._root} holds a single run.\nGive the sweep another run_dir.")
        self._swept, self._folders = swept, SweepFolders(self._root, swept)
        self._statuses: dict[Path, int] = {}
        self._signalled: list[object] = []
        self._remote, self._plugin = _RemoteTask(), None
        self._only_submits = False

    def run(self) -> int:
        from ..reports.report import sweep_table

        cfg = self._cfg
        make_folder(self._root)
        with read_write(cfg.hydra):
            cfg.hydra.sweep.dir = str(self._root)
            cfg.hydra.overrides.hydra.append(f"hydra.sweep.dir={literal(self._root)}")
        if "optuna" in cfg.hydra.sweeper._target_:
            logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
        context = HydraContext(self._composer.loader, Callbacks(cfg))
        try:
            with self._composer.explaining(self._overrides):
                sweeper = Plugins.instance().instantiate_sweeper(
                    hydra_context=context, task_function=self._remote, config=cfg
                )
                holder: Any = getattr(sweeper, "sweeper", sweeper)
                if not cfg.hydra.launcher._target_.endswith(".BasicLauncher"):
                    self._plugin = holder.launcher
                holder.launcher = self
                sweeper.sweep(list(cfg.hydra.overrides.task))
        except _Interrupted:
            log.info(f"The sweep was interrupted. Run it again with run_dir={self._root}")
        except ValueError as error:  # Optuna's, when no trial has succeeded.
            if not any(self._statuses.values()):
                raise UserError(f"the sweeper refuses its settings: {error}") from error
        if not self._only_submits:
            print(f"\n{sweep_table(list(self._statuses))}")
            log.info(
                f"The runs are in {self._root}; compare them with: anyrank report {self._root}"
            )
        statuses = self._statuses.values()
        return INTERRUPTED if INTERRUPTED in statuses else FAILED if any(statuses) else 0

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        # Every job's config is checked before the first one starts.
        configs = [self._config(list(overrides)) for overrides in job_overrides]
        jobs = [self._job(*pair, configs) for pair in zip(configs, job_overrides, strict=True)]
        to_run: dict[Path, tuple[Job, Sequence[str]]] = {}
        for job, overrides in zip(jobs, job_overrides, strict=True):
            if job.folder not in self._statuses and self._is_owed(job):
                to_run[job.folder] = job, overrides
        owed = [job for job, _ in to_run.values()]
        if self._plugin and owed:
            statuses = self._through_plugin(owed, [o for _, o in to_run.values()], initial_job_idx)
        else:
            statuses = self._directly(owed)
        self._statuses |= dict(zip(to_run, statuses, strict=True))
        if self._must_stop() or (INTERRUPTED in statuses and not self._plugin):
            raise _Interrupted
        return [self._result(*pair) for pair in zip(jobs, job_overrides, strict=True)]

    def _config(self, overrides: list[str]) -> Node:
        cfg = self._composer.loader.load_sweep_config(self._cfg, overrides)
        config = self._composer.resolve(cfg)
        check_config(config)
        if (subdir := str(cfg.hydra.sweep.subdir)) != ".":
            raise UserError(
                f"hydra.sweep.subdir={subdir}: anyrank names a sweep's folders from their "
                "experiments.\nLeave it out."
            )
        return config

    def _job(self, config: Node, overrides: Sequence[str], batch: list[Node]) -> Job:
        values = {o.key_or_group: str(o.value()) for o in self._composer.parse(overrides)}
        keys = telling_keys(config, batch, self._swept)
        folder = self._folders.folder_for(config, keys, values)
        return Job("train", {**config, "run_dir": str(folder)}, options={"sweep_keys": keys})

    def _must_stop(self) -> bool:
        """A warning that came too late for one job must not keep the next from requeueing."""
        return not set(self._signalled).isdisjoint((signal.SIGINT, signal.SIGTERM))

    def _is_owed(self, job: Job) -> bool:
        self._statuses[job.folder] = FAILED
        try:
            run = resuming.earlier_run(job)
        except UserError as error:
            print_error(str(error))
            return False
        if run and resuming.is_complete(run, job):
            log.info(f"{job.folder.name} is already finished.")
            self._statuses[job.folder] = 0
            return False
        return True

    def _directly(self, jobs: list[Job]) -> list[int]:
        statuses: list[int] = []
        with handling_stop_signals(self._signalled.append):
            for for_slurm, group in itertools.groupby(jobs, wants_slurm):
                alike = list(group)
                if any(job.settings.dist.dry_run for job in alike):
                    self._only_submits = True
                    statuses += map(start, alike)
                elif for_slurm and (handed := hand_to_slurm(alike)) is not None:
                    queued = "SLURM_JOB_ID" not in os.environ
                    self._only_submits = queued and not alike[0].settings.dist.wait
                    statuses += handed
                else:
                    for job in alike:
                        if self._must_stop() or INTERRUPTED in statuses:
                            statuses.append(INTERRUPTED)
                            continue
                        log.info(f"\nJob {len(statuses) + 1} of {len(jobs)}: {job.folder.name}")
                        statuses.append(self._crew.lead(job))
        return statuses

    def _through_plugin(self, jobs: list[Job], overrides: list[Any], first: int) -> list[int]:
        self._remote.jobs = dict(enumerate(jobs, first))
        log.info(f"Launching {len(jobs)} job(s); their logs are in {self._root / '.submitit'}")
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), PACKAGE_PARENT]))
        try:
            with environment({"PYTHONPATH": path}):
                returns = self._plugin.launch(overrides, first)  # type: ignore[attr-defined]
        except RuntimeError as error:  # submitit's, for a job that was refused or killed.
            print_error(f"Hydra's launcher gave up: {error}")
            return [0 if _is_finished(job) else FAILED for job in jobs]
        statuses = []
        for job, returned in zip(jobs, returns, strict=True):
            status, job_id = returned.return_value
            # A job that has requeued itself has returned, but is not done.
            while status and job_id and (state := slurm.job_state(job_id)) and not state.has_ended:
                time.sleep(2)
            statuses.append(0 if status and _is_finished(job) else status)
        return statuses

    def _result(self, job: Job, overrides: Sequence[str]) -> JobReturn:
        """A failed job gives NaN, which sweepers pass over, and not an exception that ends all."""
        value = None
        if self._statuses[job.folder] == 0 and _is_finished(job):
            run = open_run(job.folder)
            value = run.metrics.get(job.settings.optimized_metric or run.record["optimized_metric"])
        result = JobReturn(overrides=list(overrides), working_dir=str(job.folder))
        return replace(
            result, status=JobStatus.COMPLETED, _return_value=math.nan if value is None else value
        )


def _is_finished(job: Job) -> bool:
    return (job.folder / RECORD).exists() and open_run(job.folder).status == "finished"


class _Interrupted(BaseException):
    """Ends the sweeper, which would take an ordinary exception for one failed trial."""

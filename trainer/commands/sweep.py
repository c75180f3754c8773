"""Hydra's multirun. Its sweeper chooses the jobs, and this module stands in for its launcher."""

import logging
import math
import random
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, read_write

from ...general_util import UserError, in_notebook, log, print_error
from ...general_util.distributed.failure import FAILED, INTERRUPTED, MISTAKE
from ...general_util.logger import tolerating_closed_output
from ..config import Job, Node, Settings, check_config
from ..config.checks import NAME_A_METRIC, check_dist
from ..config.compose import Composer, folder_asked_for
from ..config.identity import LABEL
from ..config.overrides import literal, quoted
from ..launch.mirror import mirrored_sweep, working_copy_of
from ..launch.ranks import choose_folder, current_topology
from ..reports.report import sweep_table
from ..runs import MetricKey, StoredRun, find_run, pinning, resuming, run_folder
from ..runs.metrics import mode_of
from ..runs.stored_run import record_death
from .halving import REPEATS, Halving, SameGoal, check_halving, may_have_validation
from .start import destination_of
from .sweep_jobs import FrozenInputs, SweepFolders, SweptOverrides, mark_as_queued
from .sweep_runners import DirectRunner, RemoteTask, run_through_plugin

_NO_VALIDATION = (
    "this search has no val split, and would choose by the test set or by nothing.\n"
    "Hold one out, as with data.val_fraction=0.1, or name a metric in optimized_metric."
)


# Neither is an Exception, which a sweeper would take for one failed trial.
class _Interrupted(BaseException):
    """Ends the sweeper."""


class _OtherDirection(BaseException):
    """The search has to start again."""


class Outcome(NamedTuple):
    status: int
    root: Path
    statuses: dict[Path, int]
    """The jobs' exit statuses, by folder. Only a launcher's first process knows them."""
    swept: list[str]


@tolerating_closed_output()
def run_sweep(
    composer: Composer,
    cfg: DictConfig,
    overrides: list[str],
    prepare: Callable[[Job], None] | None = None,
) -> Outcome:
    """Python's callers `prepare` each job's folder, and a mistake is raised for them."""
    with composer.explaining(overrides):
        keys = ("name", "nnodes", "node_rank", "init_method", "timeout_s")
        dist = check_dist({key: cfg.dist[key] for key in keys})
    topology = current_topology(dist)
    runner = DirectRunner(topology, dist.timeout_s)
    outcome = Outcome(FAILED, Path(), {}, [])
    try:
        if topology.rank:
            outcome = outcome._replace(status=runner.follow())
        else:
            outcome = _Sweep(composer, cfg, overrides, runner, prepare or (lambda _: None)).run()
    except UserError as error:
        outcome = outcome._replace(status=MISTAKE)
        if prepare:
            raise
        print_error(str(error))  # Before the others exit, and their launcher ends this process.
    finally:
        runner.close(outcome.status)
    return outcome


class _Sweep:
    """Stands in for the sweeper's launcher."""

    def __init__(
        self,
        composer: Composer,
        cfg: DictConfig,
        overrides: list[str],
        runner: DirectRunner,
        prepare: Callable[[Job], None],
    ) -> None:
        self._composer, self._cfg, self._overrides = composer, cfg, overrides
        self._runner, self._prepare = runner, prepare
        asked = folder_asked_for(cfg, "run_dir", "hydra.sweep.dir", "hydra.run.dir")
        self._swept = SweptOverrides(composer, cfg, overrides)
        self._search = _Search(cfg.hydra.sweeper, self._swept.keys)
        self._remote = OmegaConf.select(cfg, "remote")
        default = self._remote and working_copy_of(self._remote)
        self._root = choose_folder(cfg, asked or default, "sweep", overrides)
        if (self._root / run_folder.RECORD).exists():
            raise UserError(f"{self._root} holds a single run.\nGive the sweep another run_dir.")
        self._statuses: dict[Path, int] = {}
        self._overrides_by_folder: dict[Path, list[str]] = {}

    def run(self) -> Outcome:
        cfg, root, swept = self._cfg, self._root, self._swept.keys
        run_folder.make_folder(root)
        with read_write(cfg.hydra):
            cfg.hydra.sweep.dir = str(root)
            cfg.hydra.overrides.hydra.append(f"hydra.sweep.dir={literal(root)}")
        is_mirrored = self._remote and not OmegaConf.select(cfg, "dist.dry_run")
        with mirrored_sweep(self._remote, root) if is_mirrored else nullcontext():
            self._folders, self._frozen = SweepFolders(root, swept), FrozenInputs(root)
            status = self._run_all()
        if not self._runner.only_submits:
            # A job that was refused leaves results in its folder that are not its own.
            shown = [f for f, failed in self._statuses.items() if not (failed and _finished_run(f))]
            if not in_notebook():  # There, what is returned shows it.
                print(f"\n{sweep_table(shown, swept)}")
            over = " --over data.fold" if "data.fold" in swept else ""
            log.info(
                f"The runs are in {root}; compare them with: "
                f"anyrank report {shlex.quote(str(root))}{over}"
            )
        return Outcome(status, root, self._statuses, swept)

    def _run_all(self) -> int:
        """Lets the sweeper call `launch` until it has no more jobs. Returns the exit status."""
        try:
            with self._composer.explaining(self._overrides):
                self._sweeper().sweep(self._swept.for_sweeper())
        except _OtherDirection as turn:
            log.info(str(turn))
            return self._run_all()
        except _Interrupted:
            again = quoted(f"run_dir={self._root}")
            log.info(f"The sweep was interrupted. Run it again with {again}")
            return INTERRUPTED
        except ValueError as error:
            if not self._statuses:
                raise UserError(f"the sweeper refuses its settings: {error}") from error
            # Optuna also raises this when no trial has succeeded, which the sweep's table shows.
            if not all(self._statuses.values()):
                raise
        finally:
            # A job that never started keeps its mark: nothing else shows that it exists.
            for folder in filter(run_folder.holds_run, self._statuses):
                if (queued := run_folder.read_queued(folder)) and not queued.slurm_job:
                    run_folder.remove_queued(folder)
        return FAILED if any(self._statuses.values()) else 0

    def _sweeper(self) -> Any:
        cfg = self._cfg
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=HydraContext(self._composer.loader, Callbacks(cfg)),
            task_function=RemoteTask(),
            config=cfg,
        )
        holder: Any = getattr(sweeper, "sweeper", sweeper)
        self._plugin = None if "BasicLauncher" in cfg.hydra.launcher._target_ else holder.launcher
        holder.config = holder.launcher.config = self._swept.disguised_cfg()
        holder.launcher = self
        holder.validate_batch_is_legal = lambda _batch: None  # `launch` does that, and quickly.
        return sweeper

    def launch(self, chosen: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        job_overrides = list(map(self._swept.unzipped, chosen))
        jobs = self._jobs(self._checked_configs(job_overrides), job_overrides)
        self._overrides_by_folder.update(zip((j.folder for j in jobs), job_overrides, strict=True))
        distinct = {job.folder: job for job in jobs}
        for job in jobs:  # One run cannot stand in a table under two names.
            if (ours := job.config.get(LABEL)) != (other := distinct[job.folder].config.get(LABEL)):
                raise UserError(
                    f"{' '.join(ours or ())} and {' '.join(other or ())} give the same config.\n"
                    "Leave one out, or check that its file changes a value that no override sets."
                )
        self._run_batch(list(distinct.values()))
        # A failed job gives a value too, since an exception would end the whole search.
        values = [self._search.value_of(job, self._statuses[job.folder] != 0) for job in jobs]
        return [JobReturn(status=JobStatus.COMPLETED, _return_value=value) for value in values]

    def _checked_configs(self, job_overrides: list[list[str]]) -> list[Node]:
        """Every job's config is checked before the first one starts."""
        configs: dict[int, Node] = {}
        count = len(job_overrides)
        for place, config in self._swept.configs(job_overrides):
            if count > 1 and len(configs) % 100 == 0:
                log.info(f"Checking the config of job {len(configs) + 1:,} of {count:,}.")
            settings = check_config(config)
            self._check_fits_sweep(config, settings, first=next(iter(configs.values()), config))
            # Elsewhere a job asks the Hub itself: its nodes may have nothing but their cache.
            if not self._plugin and destination_of(settings.dist) == "here":
                config = pinning.with_commits(config, self._frozen.commits)
                if not configs:
                    self._runner.begin_importing(Job("train", config), count)
            configs[place] = config
        return [configs[place] for place in range(count)]

    def _check_fits_sweep(self, config: Node, settings: Settings, first: Node) -> None:
        # An option that is swept over may set these too, after the command has read them.
        unread = (
            settings.sweep.zip and not self._swept.zipped,
            settings.remote and not self._remote,
        )
        if config["sweep"] != first["sweep"] or any(unread):
            raise UserError(
                "remote and the keys under sweep are for the whole sweep.\n"
                "Set them in the command, and not in an option that it sweeps over."
            )
        if (settings.sweep.halving or settings.remote) and not settings.dist.wait:
            raise UserError(
                "a sweep that halves or uploads its jobs has to wait for them.\n"
                "Leave dist.wait=false out. If the command is ended, running it again goes on."
            )
        check_halving(settings, self._cfg.hydra.sweeper)
        self._search.check(config, settings)

    def _jobs(self, configs: list[Node], job_overrides: list[list[str]]) -> list[Job]:
        files = list(map(self._frozen.files_of, configs))
        values = [
            {o.key_or_group: str(o.value()) for o in map(self._swept.parse, lines)}
            for lines in job_overrides
        ]
        template = self._frozen.template(configs, sorted(self._composer.loader.files_read))
        places = zip(configs, files, self._folders.assign(configs, values, files), strict=True)
        return [
            replace(
                template,
                config={**config, "run_dir": str(folder), "remote": None},  # The sweep mirrors it.
                secrets={},
                sweep_keys=keys,
                sweep_files=own_files,
                sweep_data=self._frozen.data_file(flat),
            )
            for config, own_files, (folder, keys, flat) in places
        ]

    def _run_batch(self, batch: list[Job]) -> None:
        self._batch, settings = batch, batch[0].settings
        pending = list(filter(self._needs_running, batch))
        if not (pending and settings.sweep.halving) or settings.dist.dry_run:
            return self._run(pending)
        configs: dict[Any, list[Job]] = defaultdict(list)
        for job in batch:
            # By its overrides, since a seed or a fold may be copied to other keys of a config.
            parsed = map(self._swept.parse, self._overrides_by_folder[job.folder])
            configs[tuple(o.input_line for o in parsed if o.key_or_group not in REPEATS)] += [job]
        halving = Halving(self._root, self._run, self._statuses, {job.folder for job in pending})
        halving.run(list(configs.values()), settings.sweep.halving, settings.sweep.finalists)

    def _run(self, jobs: list[Job]) -> None:
        """Run the jobs, and note their statuses."""
        if not jobs:
            return
        for job in jobs:
            self._prepare(job)
            mark_as_queued(job)
        if self._plugin:
            log.info(f"Hydra's launcher runs {len(jobs)} job(s). See {self._root}/.submitit")
            overrides = [self._overrides_by_folder[job.folder] for job in jobs]
            statuses = run_through_plugin(self._plugin, jobs, overrides)
        else:
            self._runner.plan(self._batch)
            statuses = self._runner.run(jobs)
        for job, status in zip(jobs, statuses, strict=True):
            self._statuses[job.folder] = status
            if not self._runner.only_submits and status != INTERRUPTED:  # It may not have started.
                if status and not run_folder.holds_run(job.folder):
                    record_death(job.folder, "the job failed before it could start.", job.config)
                run_folder.remove_queued(job.folder)
        if self._runner.is_interrupted(statuses):
            raise _Interrupted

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


def _finished_run(folder: Path) -> StoredRun | None:
    return run if (run := find_run(folder)) and run.status == "finished" else None


class _Search:
    """Gives a sweeper its values, and makes Optuna go the way that their metric improves.

    Only a run can tell whether its task has an accuracy, and which way a torchmetrics class points.
    So the search starts on what the config says, and its first result may turn it round.
    """

    def __init__(self, sweeper: DictConfig, swept: list[str]) -> None:
        self._sweeper, self._asked, self._scored = sweeper, SameGoal(), SameGoal()
        self._is_search = not sweeper._target_.endswith(".BasicSweeper")
        if self._is_search and (repeats := set(swept).intersection(REPEATS)):
            raise UserError(
                f"a search would take {min(repeats)} for a hyperparameter, and find the luckiest."
                "\nGive it one value, and sweep over it afterwards with the best config."
            )
        self._is_optuna = "optuna" in sweeper._target_
        if not self._is_optuna:
            return
        # What the search says is then printed as anyrank's own lines are, without secrets.
        logging.getLogger("hydra_plugins.hydra_optuna_sweeper").parent = log
        # The plugin's default is an Enum, and is `minimize` whatever the metric.
        self._direction = getattr(sweeper.direction, "name", sweeper.direction)
        self._is_settled = not hasattr(sweeper.direction, "name") or bool(sweeper.storage)
        # So that a search which starts again repeats its first trials, and finds them finished.
        if sweeper.sampler.get("seed", 0) is None:
            with read_write(sweeper):
                sweeper.sampler.seed = random.SystemRandom().randrange(2**32)

    def check(self, config: Node, settings: Settings) -> None:
        """Before a job starts."""
        metric = settings.optimized_metric
        if metric and (self._is_search or settings.sweep.halving):
            self._asked.check(config, metric, settings.optimized_mode)
        if self._is_search and not metric and settings.phases:
            raise UserError(f"a search needs a metric to go by.\n{NAME_A_METRIC}")
        if self._is_search and not (metric or may_have_validation(settings)):
            raise UserError(_NO_VALIDATION)
        # A metric's class, which is not built yet, outranks its name.
        named = None if settings.metrics else mode_of(MetricKey.parse(metric or "").last_name)
        if mode := named if settings.optimized_mode == "auto" else settings.optimized_mode:
            self._follow(metric or "the metric", mode)

    def value_of(self, job: Job, has_failed: bool) -> float | str:
        if self._is_search and not has_failed and (run := _finished_run(job.folder)):
            asked, record = job.settings.optimized_metric, run.stored
            metric = asked or record.optimized_metric or ""
            if not asked and MetricKey.parse(metric).split != "val":
                raise UserError(_NO_VALIDATION)
            if record.optimized_mode and metric == record.optimized_metric:
                self._follow(metric, record.optimized_mode)
            self._scored.check(job.config, metric, run=record)
            self._is_settled = True
            if (value := run.metrics.get(metric)) is not None:
                return value
        if not self._is_optuna:
            return math.nan
        if job.settings.sweep.halving and not has_failed:  # It was pruned.
            return math.inf if self._direction == "minimize" else -math.inf
        # Optuna's sweeper passes over a trial that gives no number, but breaks off at NaN.
        return "a job without a result"

    def _follow(self, metric: str, mode: str) -> None:
        wanted = "minimize" if mode == "min" else "maximize"
        if not self._is_optuna or self._direction == wanted:
            return
        if self._is_settled:
            raise UserError(
                f"the search's direction is {self._direction}, and {metric} has optimized_mode="
                f"{mode}.\nSet hydra.sweeper.direction={wanted}, or another optimized_metric or "
                "optimized_mode."
            )
        with read_write(self._sweeper):
            self._sweeper.direction = self._direction = wanted
        self._is_settled = True
        raise _OtherDirection(f"The search is set up anew, to {wanted} {metric}.")

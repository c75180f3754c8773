"""Hydra's multirun. Its sweeper chooses the jobs, and this module stands in for its launcher."""

import copy
import logging
import math
import random
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, read_write

from ...general_util.distributed.failure import FAILED, INTERRUPTED, MISTAKE
from ...general_util.errors import UserError, print_error
from ...general_util.files import json_sha256
from ...general_util.logger import get_child_logger, in_notebook, tolerating_closed_output
from ..config.checks import NAME_A_METRIC, check_config, check_dist
from ..config.compose import Composer, folder_asked_for
from ..config.identity import flatten, identity
from ..config.job import Job
from ..config.overrides import hidden_override, literal, quoted, secrets_written_in
from ..config.schema import Node, Settings
from ..config.secrets import Rules, hidden, marks_in
from ..config.tree import leaves, map_leaves
from ..launch.ranks import choose_folder, current_topology
from ..runs import pinning, resuming
from ..runs.metrics import MetricKey, mode_of
from ..runs.run_folder import RECORD, holds_run, make_folder, read_queued, remove_queued
from ..runs.stored_run import StoredRun, find_run, record_death
from .halving import REPEATS, Halving, check_halving, may_have_validation
from .start import destination_of
from .sweep_jobs import FrozenInputs, SweepFolders, distinguishing_keys, mark_as_queued
from .sweep_runners import DirectRunner, RemoteTask, run_through_plugin

log = get_child_logger("sweep")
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


@dataclass(repr=False, eq=False)
class _Sweep:
    """Stands in for the sweeper's launcher."""

    _composer: Composer
    _cfg: DictConfig
    _overrides: list[str]
    _runner: DirectRunner
    _prepare: Callable[[Job], None]

    def __post_init__(self) -> None:
        composer, cfg, overrides = self._composer, self._cfg, self._overrides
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
        self._plugin, self._is_launching = None, False
        self._secrets, self._search = _Secrets(cfg), _Search(cfg.hydra.sweeper)

    def run(self) -> Outcome:
        from ..reports.report import sweep_table

        cfg = self._cfg
        make_folder(self._root)
        with read_write(cfg.hydra):
            cfg.hydra.sweep.dir = str(self._root)
            cfg.hydra.overrides.hydra.append(f"hydra.sweep.dir={literal(self._root)}")
        # What the search says is then printed as anyrank's own lines are, without secrets.
        logging.getLogger("hydra_plugins.hydra_optuna_sweeper").parent = log
        is_interrupted = False
        try:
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
            # A job that never started keeps its mark: nothing else shows that it exists.
            for folder in filter(holds_run, self._statuses):
                if (queued := read_queued(folder)) and not queued.slurm_job:
                    remove_queued(folder)
        if not self._runner.only_submits:
            # A job that was refused leaves results in its folder that are not its own.
            shown = [f for f, status in self._statuses.items() if not (status and _finished_run(f))]
            if not in_notebook():  # There, what is returned shows it.
                print(f"\n{sweep_table(shown, self._swept)}")
            over = ["--over", "data.fold"] if "data.fold" in self._swept else []
            report = shlex.join(["anyrank", "report", str(self._root), *over])
            log.info(f"The runs are in {self._root}; compare them with: {report}")
        status = FAILED if any(self._statuses.values()) else 0
        status = INTERRUPTED if is_interrupted or INTERRUPTED in self._statuses.values() else status
        return Outcome(status, self._root, self._statuses, self._swept)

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
            holder.config = holder.launcher.config = self._secrets.disguised_cfg(cfg)
            holder.launcher = self
            # `launch` checks every config. Composing one takes as long as a tiny job does.
            holder.validate_batch_is_legal = lambda _batch: None
            try:
                sweeper.sweep(list(map(self._secrets.disguised, cfg.hydra.overrides.task)))
            except _OtherDirection as turn:
                log.info(str(turn))
                self._is_launching = False
                self._sweep()

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        self._is_launching = True
        jobs = self._jobs(job_overrides)
        self._overrides_by_folder.update(zip((j.folder for j in jobs), job_overrides, strict=True))
        self._run_batch(list({job.folder: job for job in jobs}.values()))
        results = []
        for job, overrides in zip(jobs, job_overrides, strict=True):
            result = JobReturn(list(overrides), working_dir=str(job.folder))
            # A failed job gives a value too, since an exception would end the whole search.
            result.status = JobStatus.COMPLETED
            result.return_value = self._search.value_of(job, self._statuses[job.folder] != 0)
            results.append(result)
        self._is_launching = False
        return results

    def _jobs(self, job_overrides: Sequence[Sequence[str]]) -> list[Job]:
        """Every job's config is checked before the first one starts."""
        configs: list[Node] = []
        for overrides in job_overrides:
            lines = list(map(self._secrets.restored, overrides))
            cfg = self._composer.loader.load_sweep_config(self._cfg, lines)
            settings = check_config(config := self._composer.resolve(cfg))
            self._search.check_settings(settings)
            check_halving(settings, self._cfg.hydra.sweeper)
            self._secrets.check_distinct(config)
            # Elsewhere a job asks the Hub itself: its nodes may have nothing but their cache.
            if not self._plugin and destination_of(settings.dist) == "here":
                config = pinning.with_commits(config, self._frozen.commits)
                if not configs:
                    self._runner.begin_importing(Job("train", config), len(job_overrides))
            configs.append(config)
        twins = defaultdict(list)
        for config in configs:
            twins[json_sha256(identity(config))].append(config)
        jobs = [self._job(*job, twins) for job in zip(configs, job_overrides, strict=True)]
        if len({job.settings.sweep for job in jobs}) > 1:
            raise UserError("the jobs differ in the keys under sweep.\nGive each key one value.")
        return self._frozen.with_code(jobs)

    def _job(self, config: Node, overrides: Sequence[str], twins: dict[str, list[Node]]) -> Job:
        values = {o.key_or_group: str(o.value()) for o in self._composer.parse(overrides)}
        keys = distinguishing_keys(config, twins[json_sha256(identity(config))], self._swept)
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
        folders = {job.folder for job in pending}
        halving = Halving(self._root, settings.sweep.halving, self._run, self._statuses, folders)
        halving.run(list(configs.values()))

    def _run(self, jobs: list[Job]) -> None:
        """Run the jobs, and note their statuses."""
        for job in jobs:
            self._prepare(job)
            mark_as_queued(job)
        if self._plugin and jobs:
            log.info(f"Launching {len(jobs)} job(s); their logs are in {self._root / '.submitit'}")
            overrides = [self._overrides_by_folder[job.folder] for job in jobs]
            statuses = run_through_plugin(self._plugin, jobs, overrides)
        else:
            statuses = self._runner.run(jobs)
        for job, status in zip(jobs, statuses, strict=True):
            self._statuses[job.folder] = status
            if not self._runner.only_submits and status != INTERRUPTED:  # It may not have started.
                if status and not holds_run(job.folder):
                    error = "the job failed before it could write to its folder."
                    record_death(job.folder, error, job.config)
                remove_queued(job.folder)
        # A plugin's other jobs are not affected, but none may be ranked before all have arrived.
        needs_all = not self._plugin or any(job.settings.sweep.halving for job in jobs)
        if self._runner.signals.is_cancelled() or (INTERRUPTED in statuses and needs_all):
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


class _Secrets:
    """A sweeper logs and stores all that it gets, so it sees secret-0- and the like instead."""

    def __init__(self, cfg: DictConfig) -> None:
        self._rules = Rules.of(cfg)
        self._words: dict[str, str] = {}
        self._seen: dict[str, Node] = {}

    def _word_for(self, secret: str) -> str:
        return self._words.setdefault(secret, f"secret-{len(self._words)}-")

    def disguised(self, line: str) -> str:
        return hidden_override(line, self._rules, self._word_for)

    def restored(self, line: str) -> str:
        secrets = {word: secret for secret, word in self._words.items()}
        return re.sub(r"secret-\d+-", lambda word: secrets.get(word[0], word[0]), line)

    def disguised_cfg(self, cfg: DictConfig) -> DictConfig:
        """A copy for multirun.yaml."""
        shown, written = copy.deepcopy(cfg), OmegaConf.to_container(cfg)
        if (changed := map_leaves(written, self._hide)) != written:
            with read_write(shown.hydra):
                shown.merge_with(changed)
        return shown

    def _hide(self, key: str, value: Any) -> Any:
        if key.startswith("hydra.overrides."):
            return self.disguised(value)
        secrets = [] if key == "hydra.sweep.dir" else secrets_written_in(key, value, self._rules)
        for secret in secrets:
            value = str(value).replace(secret, self._word_for(secret))
        return value

    def check_distinct(self, config: Node) -> None:
        """Jobs that differ only in a secret would be taken for one, and only the first be run."""
        if not (keys := {key for key, _ in marks_in(hidden(config))}):
            return
        values = {key: [value for k, value in leaves(config) if k == key] for key in keys}
        first = self._seen.setdefault(json_sha256(repr(flatten(config))), values)
        if differing := sorted(key for key in keys if first.get(key) != values[key]):
            raise UserError(
                f"jobs of this sweep differ only in {differing[0]}, which is taken for a secret, "
                "so their runs could not be told apart.\n"
                f"If it is no secret, add plain_keys=[{differing[0]}]. Otherwise give it one value."
            )


class _Search:
    """Gives a sweeper its values, and makes Optuna go the way that their metric improves.

    Only a run can tell whether its task has an accuracy, and which way a torchmetrics class points.
    So the search starts on what the config says, and its first result may turn it round.
    """

    def __init__(self, sweeper: DictConfig) -> None:
        self._sweeper = sweeper
        self._is_search = not sweeper._target_.endswith(".BasicSweeper")
        self._is_optuna = "optuna" in sweeper._target_
        if not self._is_optuna:
            return
        given = sweeper.direction if OmegaConf.is_list(sweeper.direction) else [sweeper.direction]
        if len(given) != 1:
            raise UserError("a run gives a search one value.\nSet one hydra.sweeper.direction.")
        # The plugin's default is an Enum, and is `minimize` whatever the metric.
        self._direction = getattr(given[0], "name", given[0])
        self._is_settled = isinstance(given[0], str) or bool(sweeper.storage)
        # So that a search which starts again repeats its first trials, and finds them finished.
        if sweeper.sampler.get("seed", 0) is None:
            with read_write(sweeper):
                sweeper.sampler.seed = random.SystemRandom().randrange(2**32)

    def check_settings(self, settings: Settings) -> None:
        """Before a job starts."""
        metric = settings.optimized_metric
        if self._is_search and not metric and settings.phases:
            raise UserError(f"a search needs a metric to go by.\n{NAME_A_METRIC}")
        if self._is_search and not (metric or may_have_validation(settings)):
            raise UserError(_NO_VALIDATION)
        mode = None if settings.optimized_mode == "auto" else settings.optimized_mode
        if metric and not settings.metrics:
            split, name = MetricKey.parse(metric)[:2]
            set_name, _, rest = name.partition("/")  # A set may be called "errors".
            sets = {"val": settings.data.val, "test": settings.data.test}.get(split) or {}
            mode = mode or mode_of(rest if rest and set_name in sets else name)
        if mode:
            self._follow(metric or "the metric", mode)

    def value_of(self, job: Job, has_failed: bool) -> float | str:
        if not has_failed and (run := _finished_run(job.folder)):
            asked, record = job.settings.optimized_metric, run.stored
            metric = asked or record.optimized_metric or ""
            if self._is_search and not asked and MetricKey.parse(metric).split != "val":
                raise UserError(_NO_VALIDATION)
            if record.optimized_mode and metric == record.optimized_metric:
                self._follow(metric, record.optimized_mode)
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

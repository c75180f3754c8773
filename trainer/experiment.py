"""One attempt at a training run, on one rank: open the folder, build the parts, loop, wrap up."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch

from ..data.feed import Feed
from ..general_util.errors import UserError
from ..general_util.lifeline import INTERRUPTED, MISTAKE, Failure
from ..general_util.logger import get_child_logger, logging_to
from ..general_util.slurm import own_job_id
from ..general_util.world import World
from . import building, resuming
from .checkpoint import Checkpoint
from .checkpointing import Checkpoints, from_rank_0, newest_usable, set_aside_later
from .config.compose import absolute
from .config.identity import differences, identity
from .consensus import Consensus
from .datasets import DataInfo, load_data
from .display import format_metrics
from .engines import Engine, Ingredients, create_engine
from .job import Job
from .loop import run_loop
from .progress import Length, Objective, Progress
from .provenance import describe_attempt
from .records import Records
from .run_folder import LOCK, WEIGHTS, Run, claim, read_history
from .run_record import RunRecord, make_folder, record_death
from .runtime import keep_freed_memory, torch_switches
from .schedules import build_schedule, depends_on_length
from .stopping import Reason, StopRequests
from .targets import build
from .tasks import build_task
from .weights import load_weights, read_weights, write_weights

log = get_child_logger("train")
# Kept memory fragments. Beyond this size that costs more than the page faults that it saves.
_MAX_PARAMETERS_TO_KEEP_MEMORY = 2**25


class Attempt:
    def __init__(self, job: Job, requests: StopRequests, cleanup: ExitStack) -> None:
        """`cleanup` outlasts the process group, so the folder is held until a failure is recorded."""
        self.job, self._requests, self._cleanup = job, requests, cleanup
        self._earlier: Run | None = None
        self._record: RunRecord | None = None
        """Rank 0's, once it holds the folder."""
        self._has_begun = False

    def run(self, world: World) -> int:
        self._world = world
        self._agree_on_job()
        if not self._open_folder():
            return 0
        with torch_switches(self.job.settings.trainer, world):
            self._build()
            return self._train()

    def record_failure(self, failure: Failure, rank: int) -> None:
        if rank > 0:
            record_death(self.job.folder, failure.message)
        elif self._record and self._has_begun:
            self._record.fail(failure.message)
        elif self._record and not self._earlier and failure.status != INTERRUPTED:
            if failure.status != MISTAKE or self.job.options.get("in_sweep"):
                with suppress(OSError):
                    self._record.write_config(self.job.config)
                self._record.fail(failure.message)
        if self._record and os.listdir(self.job.folder) == [LOCK]:
            with suppress(OSError):
                (self.job.folder / LOCK).unlink()
                self.job.folder.rmdir()

    def _agree_on_job(self) -> None:
        """All follow rank 0, whose clock named the folder; only where things are may differ."""
        first, own = self._world.broadcast(self.job), self.job
        if changes := differences(identity(first.config), identity(own.config)):
            raise UserError(
                f"ranks 0 and {self._world.rank} were given different experiments "
                f"({'; '.join(changes)}).\nStart every rank with the same command."
            )
        local = {"data": own.config["data"], "dist": own.config["dist"]}
        self.job = replace(first, config={**first.config, **local})

    def _open_folder(self) -> bool:
        """False if there is nothing to do."""
        job, complete = self.job, False
        if self._world.rank == 0:
            make_folder(job.folder)
            resuming.earlier_run(job)  # Refuse a stranger's folder before leaving a lock in it.
            self._cleanup.enter_context(claim(job.folder))
            self._earlier = run = resuming.earlier_run(job)
            self._record = RunRecord(job.folder, run.record if run else None)
            if run and (complete := resuming.is_complete(run, job)):
                log.info(resuming.describe_complete(run))
        self._earlier, complete = self._world.broadcast((self._earlier, complete))
        if self._earlier:
            self.job = replace(job, config=resuming.continued_config(job.config, self._earlier))
        return not complete

    def _build(self) -> None:
        settings, world = self.job.settings, self._world
        stored = self._earlier.record if self._earlier else {}
        splits, self._info = load_data(settings.data)
        self._check_data(stored.get("data"), list(splits))
        model = building.build_model(settings.model, self._info, settings.seed)
        if settings.trainer.overfit:
            building.prepare_for_overfitting(model, splits, settings.trainer.batch_size)
        task = build_task(settings.task, self._info.classes is not None)
        samples = splits.pop("train")
        example = building.example_of(samples, self._info)
        workload, names = building.try_out(model, task, example, self._info)
        self._objective = Objective.of(settings, list(splits), names)
        self._parameters = sum(parameter.numel() for parameter in model.parameters())
        choices = building.make_choices(settings, world, workload, stored.get("choices", {}))
        self._choices = choices
        self._feed = building.training_feed(samples, self._info, settings, world, choices)
        self._held_out: dict[str, Feed] = building.evaluation_feeds(
            splits, self._info, settings, world, choices.channels_last
        )
        self._length = Length.of(settings.trainer, self._feed.plan.steps_per_epoch)
        if settings.trainer.overfit:
            self._length = replace(self._length, total_steps=self._length.steps_per_epoch)

        checkpoint = self._load_starting_weights(model)
        self._engine: Engine = create_engine(
            Ingredients(
                model,
                example.inputs,
                building.on_device(task, world.device),
                building.optimizer_factory(settings, choices.precision),
                world,
                settings,
                choices.precision,
                choices.channels_last,
            )
        )
        parts = checkpoint.parts(weights=False) if checkpoint else ()
        self._engine.import_optimizer(from_rank_0(world, parts))
        if self._parameters <= _MAX_PARAMETERS_TO_KEEP_MEMORY:
            keep_freed_memory()

    def _check_data(self, stored: dict | None, splits: list[str]) -> None:
        if len(splits) < 2:
            raise UserError("there is no data to evaluate on.\nSet data.val_fraction above 0.")
        mark, allowed = self._info.fingerprint, self.job.settings.data.allow_changed
        if mark != self._world.broadcast(mark) and not allowed:
            raise UserError(
                f"ranks 0 and {self._world.rank} see different data.\nGive every node the same "
                "files. If a dataset only differs in rounding, set data.allow_changed=true."
            )
        if stored and DataInfo(**stored) != self._info and not allowed:
            raise UserError(
                f"the data has changed since {self.job.folder} was trained on it.\nRestore it, "
                "choose another run_dir, or go on regardless with data.allow_changed=true."
            )

    def _load_starting_weights(self, model: torch.nn.Module) -> Checkpoint | None:
        """Sets the progress too. Only rank 0 gets the checkpoint."""
        world, folder, init_from = self._world, self.job.folder, self.job.settings.init_from
        checkpoint = None
        if world.rank == 0 and self._earlier:
            checkpoint = newest_usable(folder, self._earlier.record.get("checkpoint_step"))
        self._progress = Progress(**world.broadcast(checkpoint.progress if checkpoint else {}))
        if self._progress.step:
            entries = from_rank_0(world, checkpoint.parts(weights=True) if checkpoint else ())
            load_weights(model, ((k.removeprefix("model/"), v) for k, v in entries), folder)
        elif init_from:
            weights = read_weights(absolute(init_from)) if world.rank == 0 else {}
            parts = ({name: tensor.clone()} for name, tensor in weights.items())
            load_weights(model, from_rank_0(world, parts), Path(init_from))
        return checkpoint

    def _train(self) -> int:
        settings, world, progress = self.job.settings, self._world, self._progress
        self._requests.is_training = True
        world.barrier()  # From here on every rank saves before it stops, and none has a mistake.
        logger = None
        if self._record and settings.logger:
            offered = {"run_dir": self.job.folder, "start_step": progress.step}
            logger = build(settings.logger, "logger", **offered, config=self.job.config)
        self._begin()
        length, every = self._length, settings.trainer.log_every
        records = Records(world, progress, length, self._objective, every, self._record, logger)
        checkpoints = Checkpoints(self.job.folder, self._engine, records, self._parameters)
        consensus = Consensus(world, self._requests, checkpoints.is_overdue)
        schedule = build_schedule(settings.scheduler, length.steps_per_epoch, length.total_steps)
        with (
            closing(records),
            closing(self._feed.batches(progress.step, length.total_steps)) as batches,
            self._profiling() as after_step,
        ):
            parts = (self._held_out, schedule, length, records, checkpoints, consensus)
            finished = run_loop(self._engine, batches, *parts, after_step)
        if finished:
            self._finish(records)
        elif world.rank == 0:
            self._leave_interrupted(records, consensus.reason)
        return 0 if finished else INTERRUPTED

    def _begin(self) -> None:
        """The first writes to the folder."""
        job, world, choices, step = self.job, self._world, self._choices, self._progress.step
        name = f"train-rank{world.rank}.log" if world.rank else "train.log"
        with suppress(OSError):  # Another node may not see the folder.
            self._cleanup.enter_context(logging_to(job.folder / name))
        if record := self._record:
            set_aside_later(job.folder, step)
            attempts = record.content["attempts"]
            where = {"world_size": world.size, "engine": job.settings.engine_name}
            attempt = describe_attempt(job, len(attempts) + 1) | where | asdict(choices)
            attempt |= {
                "start_step": step,
                "hosts": list(dict.fromkeys(world.hosts)),
                "launcher": world.topology.launcher,
                "device": world.device.type,
                "slurm_job": own_job_id(os.environ),
            }
            record.write_config(job.config)
            self._has_begun = True
            record.update(
                **where,
                status="running",
                error=None,
                parameters=self._parameters,
                steps_per_epoch=self._length.steps_per_epoch,
                total_steps=self._length.total_steps,
                optimized_metric=self._objective.metric,
                optimized_mode=self._objective.mode,
                choices=asdict(choices),
                data=asdict(self._info),
                attempts=[*attempts, attempt],
            )
        self._introduce()

    def _introduce(self) -> None:
        settings, world, choices = self.job.settings, self._world, self._choices
        log.info(
            f"{self.job.title}: {self._parameters:,} parameters, {self._length.total_steps:,} "
            f"steps of {settings.trainer.batch_size} samples, in {self.job.folder}"
        )
        log.info(
            f"{world.size} × {world.device.type}, engine {settings.engine_name}, "
            f"{choices.precision}, {choices.layout}, micro-batches of {choices.micro_batch_size}, "
            f"threads {choices.threads}"
        )
        if not self._earlier:
            return
        stored = self._earlier.record
        if self._progress.step:
            log.info(f"Resuming from step {self._progress.step}.")
        else:
            log.warning("the last attempt ended before its first checkpoint; starting from step 0.")
        if settings.trainer.micro_batch_size is None and not settings.trainer.bitwise:
            log.info(
                f"The default trainer.micro_batch_size is derived again: it was "
                f"{stored['choices']['micro_batch_size']}, and is {choices.micro_batch_size}."
            )
        before, now = stored["total_steps"], self._length.total_steps
        if before != now and depends_on_length(settings.scheduler):
            log.warning(
                f"the {settings.scheduler.name} schedule now stretches over {now} steps instead "
                f"of {before}, so the rate jumps, unlike in a run that was this long from the start."
            )

    @contextmanager
    def _profiling(self) -> Iterator[Callable[[], None]]:
        if not self.job.settings.trainer.profile or self._world.rank != 0:
            yield lambda: None
            return
        path = self.job.folder / "trace.json"
        steps = self._length.total_steps - self._progress.step
        with torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=min(2, steps // 2), active=5, repeat=1),
            on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
            record_shapes=True,
        ) as profiler:
            yield profiler.step
        log.info(f"The trace is {path}; open it in Perfetto or chrome://tracing.")

    def _finish(self, records: Records) -> None:
        folder, progress, first = self.job.folder, self._progress, self._world.rank == 0
        write_weights(self._engine.export_weights(), folder / WEIGHTS if first else None)
        if first and self.job.settings.trainer.plot:
            from .reports.plots import plot_curves

            plot_curves(read_history(folder), folder / "curves.png")
        early = progress.step < self._length.total_steps
        records.update(status="finished", stopped_early=early)
        if early:
            log.info(f"{self._objective.metric} has not improved since step {progress.best_step}.")
        log.info(f"Finished after {progress.step:,} steps: {format_metrics(progress.metrics)}")
        log.info(f"Weights, metrics and log are in {folder}")

    def _leave_interrupted(self, records: Records, reason: Reason) -> None:
        records.update(status="interrupted")
        log.info(f"Interrupted by {reason}, and saved at step {self._progress.step}.")
        if self._requests.requeue(reason):
            log.info("The job is requeued, and will go on by itself.")
        else:
            log.info(f"Go on with: anyrank resume {self.job.folder}")

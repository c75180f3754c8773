"""`anyrank evaluate`: a stored run's weights on its data or on other data. Imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ...general_util import JobFailed, UserError, log, print_error, silenced
from ...general_util.distributed.failure import INTERRUPTED, MISTAKE
from ..config import Job, TrainerSettings, is_within
from ..config.compose import Composer, absolute
from ..reports.runs import count_by_status, read_runs
from ..runs import outputs, url_of
from .opening import EVALUATION, PROCESS_STATE, ChosenWeights, sweeps_runs
from .rebuild import refuse_launchers
from .start import start
from .train import overridden_keys, refuse_other_keys

_KEYS = (
    *("data", "imports", "metrics", "task"),
    *("trainer.device", "trainer.threads", "trainer.eval_batch_size", "trainer.max_eval_batches"),
)
# These described the run's training and its machine, so they get their defaults again.
_RESET = ("device", "threads", "max_eval_batches", "bitwise", "compile", "activation_checkpointing")


def evaluate(
    composer: Composer, overrides: list[str], chosen: ChosenWeights, output: Path | None
) -> int:
    """For a sweep's folder, it scores each finished run. One that fails does not stop the rest."""
    if not (folders := sweeps_runs(chosen.folder, chosen.weights)):
        return _evaluate_run(composer, overrides, chosen, output)
    refuse_launchers()
    runs = read_runs(folders, None)
    if not (finished := [run.path for run in runs if run.status == "finished"]):
        raise UserError(f"no run in {chosen.folder} has finished.\nName one, with --weights last.")
    log.info(f"Scoring the finished runs of {chosen.folder}: {count_by_status(runs)}.")
    statuses = []
    for folder in finished:
        log.info(f"\n{folder.name}")
        try:
            one, place = chosen._replace(folder=folder), output and output / folder.name
            statuses.append(_evaluate_run(composer, overrides, one, place))
        except JobFailed as failure:
            statuses.append(failure.status)
        except UserError as error:
            print_error(str(error))
            statuses.append(MISTAKE)
        if statuses[-1] == INTERRUPTED:
            break
    return max(statuses)


def _evaluate_run(
    composer: Composer, overrides: list[str], chosen: ChosenWeights, output: Path | None
) -> int:
    folder = ""
    if url_of(chosen.folder):  # Its copy in the cache is no place for a picture.
        output = output or Path(chosen.folder.name)
    if output and output.resolve() != absolute(chosen.folder).resolve():
        outputs.check_folder(output, "confusion.png")
        folder = str(absolute(output))
    with evaluation_job(composer, overrides, chosen) as job:
        return start(replace(job, output=folder))


def evaluate_quietly(
    composer: Composer, overrides: list[str], chosen: ChosenWeights
) -> dict[str, float]:
    """The command's metrics, from this process alone. It prints nothing and writes nothing."""
    from .evaluate_job import scoring_here

    refuse_other_keys(overridden_keys(composer, overrides), _KEYS, "an evaluation in Python")
    with (
        PROCESS_STATE,
        silenced(),
        evaluation_job(composer, overrides, chosen) as job,
        scoring_here(job) as scorer,
    ):
        return scorer.evaluator().run() or {}


@contextmanager
def evaluation_job(
    composer: Composer, overrides: list[str], chosen: ChosenWeights
) -> Iterator[Job]:
    given = overridden_keys(composer, overrides)
    refuse_other_keys(given, (*_KEYS, "dist", "engine", "tensor_plan"), "an evaluation")
    if fixed := {"data.mean", "data.std"}.intersection(given):
        raise UserError(f"an evaluation keeps the run's {min(fixed)}.\nLeave it out.")
    with chosen.opened(EVALUATION, given, "dist=slurm" in overrides) as (run, job):
        trainer = run.config["trainer"] | {key: getattr(TrainerSettings, key) for key in _RESET}
        config = composer.amend(
            run.config | {"trainer": trainer}, overrides, fresh=["dist", "engine"]
        )
        if "data" in given and "data.root" not in given:
            config["data"]["root"] = run.config["data"]["root"]
        config["run_dir"] = str(run.path)
        yield replace(job, config=config, other_data=any(is_within(key, "data") for key in given))

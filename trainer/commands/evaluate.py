"""`anyrank evaluate`: a stored run's weights on its data or on other data. Imports no torch."""

from dataclasses import replace
from pathlib import Path

from ..config.compose import Composer, absolute
from ..config.identity import is_within
from ..config.schema import TrainerSettings
from ..runs.outputs import check_folder
from .opening import EVALUATION, ChosenWeights
from .start import start
from .train import overridden_keys, refuse_other_keys

_KEYS = (
    *("data", "dist", "engine", "imports", "metrics", "task", "tensor_plan"),
    *("trainer.device", "trainer.threads", "trainer.eval_batch_size", "trainer.max_eval_batches"),
)
# These described the run's training and its machine, so they get their defaults again.
_RESET = ("device", "threads", "max_eval_batches", "bitwise", "compile", "activation_checkpointing")


def evaluate(
    composer: Composer, overrides: list[str], chosen: ChosenWeights, output: Path | None
) -> int:
    given = overridden_keys(composer, overrides)
    refuse_other_keys(given, _KEYS, "an evaluation")
    folder = ""
    if output and output.resolve() != absolute(chosen.folder).resolve():
        check_folder(output, "confusion.png")
        folder = str(absolute(output))
    with chosen.opened(EVALUATION, given, "dist=slurm" in overrides) as (run, job):
        trainer = run.config["trainer"] | {key: getattr(TrainerSettings, key) for key in _RESET}
        config = composer.amend(
            run.config | {"trainer": trainer}, overrides, fresh=["dist", "engine"]
        )
        if "data" in given and "data.root" not in given:
            config["data"]["root"] = run.config["data"]["root"]
        config["run_dir"] = str(run.path)
        other_data = any(is_within(key, "data") for key in given)
        return start(replace(job, config=config, output=folder, other_data=other_data))

"""A run's plain model and its weights, from its folder alone."""

import torch
from torch import nn

from ...data.load import load_data
from ...data.splits import DataInfo
from ...general_util.errors import UserError
from ..config.checks import check_config
from ..config.schema import TrainerSettings, eval_micro_batch_size
from ..runs.run_folder import Run
from .build_model import Masters, build_model
from .huggingface import for_stored_weights
from .stored_weights import load_model_state, load_weights, open_weights


def stored_info(run: Run) -> DataInfo:
    if run.stored.data is None:
        raise UserError(f"{run.path} failed before its first step, so it has no model.")
    if not run.stored.data:  # run.json was lost, so the data itself must tell.
        return load_data(check_config(run.config), stored=run.stored)[1]
    return DataInfo(**run.stored.data)


def eval_size_of(run: Run, trainer: TrainerSettings, limit: int | None = None) -> int:
    """As the run itself evaluated, unless `trainer` names a size."""
    choices = run.stored.choices
    return eval_micro_batch_size(
        trainer, choices, None, limit or choices.get("max_eval_batch_size")
    )


def was_channels_last(run: Run) -> bool:
    """Only in training's layout do the outputs agree with the run's to the last bit."""
    return run.stored.choices.get("layout") == "channels_last"


def untrained_model(run: Run, seed: int | None = None) -> nn.Module:
    seed = run.config["seed"] if seed is None else seed
    with for_stored_weights():
        model = build_model(run.config["model"], stored_info(run), seed)
    if run.stored.choices.get("masters") == "fp32":
        Masters(None, {}).widen(model)
    return model


def load_model(run: Run, which: str) -> nn.Module:
    model, weights = untrained_model(run), open_weights(run, which)
    load_weights(model, weights.entries(model), run.path)
    load_model_state(model, weights.state(), torch.device("cpu"))
    model.eval()
    return model

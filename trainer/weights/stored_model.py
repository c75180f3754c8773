"""A run's plain model and its weights, from its folder alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...data.splits import DataInfo
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...general_util.tensors import cpu_copy
from ..config.checks import check_config
from ..datasets.load import load_data
from ..storage.checkpoint import (
    MANIFEST,
    Checkpoint,
    checkpoint_path,
    newest_usable,
    open_checkpoint,
)
from ..storage.integrity import EMA_WEIGHTS, STATE, is_intact, resume_command
from ..storage.loading import load_weights, under_own_names
from ..storage.run_folder import WEIGHTS, Run, open_run
from ..storage.weights import read_safetensors, read_weights
from .masters import Masters
from .model import build_model
from .stored_state import STATE_KEYS, flattened, load_model_state

log = get_child_logger("weights")
WeightChunks = Iterator[dict[str, Any]]


def stored_info(run: Run) -> DataInfo:
    if run.stored.data is None:
        raise UserError(f"{run.path} failed before its first step, so it has no model.")
    if not run.stored.data:  # run.json was lost, so the data itself must tell.
        return load_data(check_config(run.config), stored=run.stored)[1]
    return DataInfo(**run.stored.data)


def stored_weights(run: Run, which: str) -> tuple[WeightChunks, dict[str, Any]]:
    """The weights, and the state that goes with them, by the keys of state.safetensors.

    `which` is final, ema, last, best, or a checkpoint's folder.
    """
    source = _source_of(run, which)
    if isinstance(source, Checkpoint):
        parts = source.parts(weights=False, only=STATE_KEYS)
        state = dict(flattened(entry for part in parts for entry in part.items()))
        return checkpoint_weights(source), state
    has_state = STATE in run.stored.checksums or (run.is_recovered and (run.path / STATE).exists())
    state = read_safetensors(_finished(run, STATE)) if has_state else {}
    return _one_by_one(read_weights(source)), state


def _source_of(run: Run, which: str) -> Path | Checkpoint:
    if which == "ema" and not run.config["trainer"].get("ema"):
        raise UserError(f"{run.path} kept no average of its weights.\nThat needs trainer.ema.")
    if which in ("final", "ema"):
        return _finished(run, WEIGHTS if which == "final" else EMA_WEIGHTS)
    if which == "best" and not (run.stored.best_step or run.stored.optimized_metric):
        which = "last"  # Without a val split, nothing has chosen.
    if which == "last":
        checkpoint = newest_usable(run.path, None)
        if checkpoint is None:
            raise UserError(
                f"{run.path} has no checkpoint.\nGo on with: {resume_command(run.path)}"
            )
        log.info(f"Taking the weights of {checkpoint.path}")
        return checkpoint
    path = checkpoint_path(run.path, run.stored.best_step or 0) if which == "best" else Path(which)
    if which == "best" and not path.exists():
        raise UserError(f"{run.path} has no checkpoint of a best evaluation.\nUse --weights last.")
    if not (path / MANIFEST).exists():
        raise UserError(
            f"weights must be final, best, last, ema or a checkpoint's folder, not {which!r}."
        )
    return open_checkpoint(path)


def _finished(run: Run, name: str) -> Path:
    if run.status != "finished":
        raise UserError(
            f"{run.path} is {run.status}, so it has no final weights.\n"
            "Take its last checkpoint's with --weights last, or finish it with anyrank resume."
        )
    if not is_intact(run, name):
        raise UserError(
            f"{run.path / name} is missing or damaged.\n"
            f"Write it again from the last checkpoint with: {resume_command(run.path)}"
        )
    return run.path / name


def checkpoint_weights(checkpoint: Checkpoint) -> WeightChunks:
    for chunk in checkpoint.parts(weights=True):
        yield {key.removeprefix("model/"): value for key, value in chunk.items()}


def initial_weights(source: Path, model: nn.Module) -> WeightChunks:
    """What `init_from` names: a file of weights, a checkpoint, or a run as far as it has come."""
    if (source / MANIFEST).exists():
        return checkpoint_weights(open_checkpoint(source))
    if source.is_dir():
        run = open_run(source)
        return stored_weights(run, "final" if run.status == "finished" else "last")[0]
    return _one_by_one(under_own_names(read_weights(source), model))


def _one_by_one(weights: dict[str, Any]) -> WeightChunks:
    # Each is copied, since a view would be sent to the other ranks with all that it is a view of.
    return ({name: cpu_copy(value)} for name, value in weights.items())


def untrained_model(run: Run) -> nn.Module:
    model = build_model(run.config["model"], stored_info(run), run.config["seed"])
    if run.stored.choices.get("masters") == "fp32":
        Masters(None, {}).widen(model)
    return model


def load_model(run: Run, which: str) -> nn.Module:
    return load_model_and_state(run, which)[0]


def load_model_and_state(run: Run, which: str) -> tuple[nn.Module, dict[str, Any]]:
    model, (chunks, state) = untrained_model(run), stored_weights(run, which)
    load_weights(model, (entry for chunk in chunks for entry in chunk.items()), run.path)
    load_model_state(model, state, torch.device("cpu"))
    model.eval()
    return model, state

"""A run's plain model, from its folder alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from ...data.splits import DataInfo
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..storage.checkpoint import checkpoint_path, newest_usable, open_checkpoint
from ..storage.run_folder import WEIGHTS, Run, open_run
from ..storage.weights import load_weights, read_weights
from .model import build_model

log = get_child_logger("weights")
WeightChunks = Iterator[dict[str, Any]]


def stored_info(run: Run) -> DataInfo:
    if run.stored.data is None:
        raise UserError(f"{run.path} failed before its first step, so it has no model.")
    return DataInfo(**run.stored.data)


def stored_weights(run: Run, which: str) -> WeightChunks:
    if which == "final":
        if run.status != "finished":
            raise UserError(
                f"{run.path} is {run.status}, so it has no final weights.\n"
                "Take its last checkpoint's with --weights last, or finish it with anyrank resume."
            )
        return _from_file(run.path / WEIGHTS)
    if which == "last":
        checkpoint = newest_usable(run.path, None)
        if checkpoint is None:
            raise UserError(f"{run.path} has no checkpoint.\nGo on with: anyrank resume {run.path}")
        log.info(f"Taking the weights of {checkpoint.path}")
    elif which == "best":
        path = checkpoint_path(run.path, run.stored.best_step or 0)
        if not path.exists():
            raise UserError(
                f"{run.path} has no checkpoint of a best evaluation.\nUse --weights last."
            )
        checkpoint = open_checkpoint(path)
    else:
        raise UserError(f"weights must be final, best or last, not {which!r}.")
    parts = checkpoint.parts(weights=True)
    return ({key.removeprefix("model/"): value for key, value in part.items()} for part in parts)


def initial_weights(source: Path) -> WeightChunks:
    """What `init_from` names: a file of weights, or a run as far as it has come."""
    if not source.is_dir():
        return _from_file(source)
    run = open_run(source)
    return stored_weights(run, "final" if run.status == "finished" else "last")


def _from_file(path: Path) -> WeightChunks:
    # Each is cloned, since a view would be sent to the other ranks with all that it is a view of.
    return ({name: tensor.clone()} for name, tensor in read_weights(path).items())


def untrained_model(run: Run) -> nn.Module:
    return build_model(run.config["model"], stored_info(run), run.config["seed"])


def load_model(run: Run, which: str) -> nn.Module:
    model = untrained_model(run)
    entries = (entry for part in stored_weights(run, which) for entry in part.items())
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        model.load_state_dict(dict(entries))  # This sizes the lazy layers.
    else:
        load_weights(model, entries, run.path)
    return model.eval()

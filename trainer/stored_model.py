"""A run's plain model, from its folder alone."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..general_util.errors import UserError
from .building import build_model
from .checkpoint import checkpoint_path, open_checkpoint
from .datasets import DataInfo
from .resuming import has_started
from .run_folder import Run
from .weights import load_weights, read_weights


def stored_info(run: Run) -> DataInfo:
    if not has_started(run):
        raise UserError(f"{run.path} failed before its first step, so it has no model.")
    return DataInfo(**run.record["data"])


def stored_weights(run: Run, which: str) -> Iterator[dict[str, Any]]:
    if which == "final":
        if run.status != "finished":
            raise UserError(
                f"{run.path} is {run.status}, so it has no final weights.\n"
                "Take the best ones so far with --weights best, or finish it with anyrank resume."
            )
        yield from ({name: tensor} for name, tensor in read_weights(run.path).items())
        return
    if which != "best":
        raise UserError(f"weights must be final or best, not {which!r}.")
    path = checkpoint_path(run.path, run.record.get("best_step") or 0)
    if not path.exists():
        raise UserError(f"{run.path} has no checkpoint of a best evaluation.")
    for part in open_checkpoint(path).parts(weights=True):
        yield {key.removeprefix("model/"): value for key, value in part.items()}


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

"""Tasks that call the model once, and then compare its outputs with the targets."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ...data.batch import IGNORED, MicroBatch, has_several_inputs, is_pair, target_key, targets_of
from ...general_util import UserError
from ...general_util.tensors import in_full_precision
from .task import DescribeOutputs, Ratio, Row, TaskRunner


class OutputTask(TaskRunner):
    """A pipeline can run these, since the last stage needs only the outputs and the batch."""

    scores_outputs = predicts_from_outputs = True
    _passes_targets = False

    def step(self, model: Any, batch: Any) -> Any:
        if has_members(model) and model.training and is_pair(batch):
            # The loss sees one member at a time, in the shape that a plain model's outputs have.
            members = model(batch[0], each_member=True).unbind(1)
            return _mean_of([self.score_in_fp32(outputs, batch) for outputs in members])
        return self.score_in_fp32(self.call(model, batch), batch)

    def call(self, model: Any, batch: Any) -> Any:
        if is_pair(batch):
            return model(batch[0])
        if has_several_inputs(batch):
            _check_takes(_class_of(model), len(batch) - 1)
            return model(*batch[:-1])
        if not isinstance(batch, Mapping):
            raise UserError(
                f"this task takes (input, …, target) tuples or dicts, not a {type(batch).__name__}."
                "\nChange the dataset or data.collate, or write an anyrank.Task."
            )
        key = target_key(batch)
        left_out = None if key and self._takes_targets(model, key) else key
        return model(**{name: value for name, value in batch.items() if name != left_out})

    def _takes_targets(self, model: nn.Module, key: str) -> bool:
        """A model that merely can take them would compute a loss of its own, for nothing."""
        parameters = forward_parameters(model)
        needs_them = key in parameters and parameters[key].default is inspect.Parameter.empty
        # An encoder-decoder makes its decoder's inputs from the labels.
        needs_them |= is_encoder_decoder(model)
        return needs_them or (self._passes_targets and accepts(model, key))

    def score_in_fp32(self, outputs: Any, batch: Any) -> Any:
        for device in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device):
                with torch.autocast(device, enabled=False):
                    return self.score(outputs, batch)
        return self.score(outputs, batch)

    def score(self, outputs: Any, batch: Any) -> Any:
        raise NotImplementedError

    def units_in_sample(self, sample: Any) -> float:
        """The terms are those of the sample's tokens, pixels or labels."""
        return 1 if self.counts_samples else float(self.count(sample))

    def predicted_rows(self, model: Any, part: MicroBatch, describe: DescribeOutputs) -> list[Row]:
        if not self.predicts_from_outputs:
            return super().predicted_rows(model, part, describe)
        return describe(self.call(model, part.data), part.size)


def has_members(model: Any) -> bool:
    """Whether its class says that `model(x, each_member=True)` gives [batch, members, …]."""
    return getattr(_class_of(model), "has_members", False)


def _mean_of(scores: list[Any]) -> Any:
    first = scores[0]
    if isinstance(first, Mapping):
        names = (name for name in first if name != "metric_inputs")
        return {name: _mean_of([score[name] for score in scores]) for name in names}
    if isinstance(first, Ratio):  # Its count follows from the targets, which the members share.
        return first._replace(terms=_mean_of([score.terms for score in scores]))
    return sum(scores[1:], 1.0 * first) / len(scores)


def compared_part(batch: Any) -> Any:
    """The targets that an OutputTask compares with, or None."""
    return batch[-1] if has_several_inputs(batch) else targets_of(batch)


def forward_parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    return _parameters_of(_class_of(model))


def accepts(model: Any, name: str) -> bool:
    """Whether its `forward` may be given this keyword."""
    parameters = forward_parameters(model)
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _class_of(model: Any) -> Any:
    model = model.module if isinstance(model, nn.DataParallel) else model
    return getattr(model, "_orig_mod", model).__class__


@cache
def _check_takes(kind: Any, count: int) -> None:
    try:
        inspect.signature(kind.forward).bind(None, *range(count))
    except TypeError as error:
        raise UserError(
            f"each sample has {count + 1} parts, so the model gets the first {count} and the last "
            f"is the target, but {kind.__name__}.forward does not take {count} inputs.\nChange the "
            "samples or forward. For parts such as weights, write an anyrank.Task."
        ) from error


@cache
def _parameters_of(kind: Any) -> Mapping[str, inspect.Parameter]:
    return dict(list(inspect.signature(kind.forward).parameters.items())[1:])


def logits_of(outputs: Any) -> Tensor:
    """The one tensor, or the main one of a Hugging Face or torchvision model's outputs."""
    found = outputs if isinstance(outputs, Tensor) else named_output(outputs, "logits")
    if found is None and isinstance(outputs, Mapping):
        found = outputs.get("out")
    if not isinstance(found, Tensor):
        raise UserError(
            f"the model gives a {type(outputs).__name__}, and this task needs a tensor or outputs "
            'with "logits".\nReturn one of those, or use task=model_loss or task=custom.'
        )
    return in_full_precision(found)


def named_output(outputs: Any, name: str) -> Any:
    """An entry or an attribute of a model's outputs, or None."""
    return getattr(outputs, name, outputs.get(name) if isinstance(outputs, Mapping) else None)


def class_logits(outputs: Any, targets: Tensor) -> Tensor:
    """With the classes on axis 1, as torch wants them."""
    logits = logits_of(outputs)
    if targets.shape[0] == 1 and (logits.dim() < 2 or len(logits) != 1):
        return logits.reshape(1, -1) if logits.dim() < 2 else logits[None]  # After .squeeze().
    # Hugging Face's token classifiers have the classes last.
    if not isinstance(outputs, Tensor) and logits.dim() == 3 and logits.shape[:2] == targets.shape:
        return logits.transpose(1, 2)
    return logits if logits.dim() > 1 else logits[:, None]


def target_tensor(batch: Any) -> Tensor:
    is_plain = type(batch) in (list, tuple) and len(batch) > 1  # Saves calls in every step.
    targets = batch[-1] if is_plain else compared_part(batch)
    if not isinstance(targets, Tensor):
        raise UserError(
            f"this task needs numeric targets, and the batch has {type(targets).__name__}.\n"
            'Make each sample an (input, target) pair or a dict with "labels", or use task=custom.'
        )
    return targets


def shaped_like(outputs: Tensor, targets: Tensor) -> Tensor:
    """Outputs that differ from the targets only in axes of size one, or in being flattened."""
    if outputs.shape == targets.shape:
        return outputs
    is_flat = min(outputs.dim(), targets.dim()) == 2 and outputs.shape[0] == targets.shape[0]
    same_axes = outputs.squeeze().shape == targets.squeeze().shape
    if outputs.numel() != targets.numel() or not (is_flat or same_axes):
        raise UserError(
            f"the model gives shape {list(outputs.shape)}, and the targets have shape "
            f"{list(targets.shape)}.\nMake the model's last layer match the targets."
        )
    return outputs.reshape(targets.shape)


def counted_rows(logits: Tensor, targets: Tensor, ignored: int = IGNORED) -> tuple[Tensor, Tensor]:
    """For metrics: a row of probabilities and a class for each counted position, classes last.

    torchmetrics would guess batch by batch whether it was given logits.
    """
    counted = targets != ignored
    return in_full_precision(logits[counted]).softmax(-1), targets[counted]

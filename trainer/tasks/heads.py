"""Noticing a model that gives probabilities to a task that takes logits."""

import re
from typing import Any

from torch import Tensor, nn

from ...general_util.errors import UserError

# The steps of autograd's graph that only move, copy or cast values. The last two are ZeRO 3's.
_PASSING_ON = re.compile(
    r"(View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Select|Slice|Transpose|Permute|T|Alias|Clone"
    r"|ToCopy|AsStrided|Clamp|ClampMin|Gather"
    r"|PreBackwardFunctionForModule|PostBackwardFunctionModule)Backward\d*"
)
_NAMES = {"SigmoidBackward0": "sigmoid", "SoftmaxBackward0": "softmax"}


def refuse_probabilities(outputs: Tensor, model: nn.Module | None) -> None:
    """It asks the graph, since a new model's logits may well all lie between 0 and 1."""
    node: Any = outputs.grad_fn
    while node is not None and _PASSING_ON.fullmatch(node.name()):
        node = node.next_functions[0][0]
    name = node.name() if node is not None else ""
    found = _NAMES.get(name) or (_behind_compiled(outputs, model) if "Compiled" in name else None)
    if found:
        raise UserError(
            f"the model ends in a {found}, so it gives probabilities, and this task takes logits "
            f"and would apply one again.\nRemove the {found}; anyrank predict gives probabilities "
            "anyway. To keep it, name a loss for probabilities, with task=custom."
        )


def _behind_compiled(outputs: Tensor, model: nn.Module | None) -> str | None:
    """A compiled model's graph is one step, which leaves its values and its last layer."""
    values = outputs.detach()
    if not ((values >= 0) & (values <= 1)).all():
        return None
    is_wide = values.dim() > 1 and min(values.shape[:2]) > 1
    if is_wide and ((values.sum(1) - 1).abs() < 0.01).all():
        return "softmax"
    layers = list(model.modules()) if model else []
    return "sigmoid" if layers and isinstance(layers[-1], nn.Sigmoid) else None

"""What the trials of a language model share, and the one that shows whether it sees its answers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ...data.batch import IGNORED
from .task import TaskRunner

# Experts of limited capacity let a later token displace an earlier one, but seldom the same one.
_DRAWS = 4
ROUNDING, ROUNDING_IN_HALF = 1e-4, 5e-2
"""Results that differ by less may have been computed from the same."""
RunOnModel = Callable[[Callable[[nn.Module], Any]], Any]
"""Calls a function with the model, each time in the same state, and returns its result."""


def trial_tokens(model: Any, shape: tuple[int, int]) -> Tensor:
    """From the middle of the vocabulary, where no token has a special meaning."""
    size = model.get_input_embeddings().weight.shape[0]
    draws = torch.Generator().manual_seed(0)
    return torch.randint(size // 4, size // 2 + 1, shape, generator=draws)


def wake_zero_layers(model: nn.Module) -> None:
    """A layer that starts at zero, or nearly, hides a leak only until it is trained."""
    draws = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        is_trained = weight.requires_grad and not nn.parameter.is_lazy(weight) and weight.numel()
        if is_trained and weight.flatten()[:: weight.numel() // 256 | 1].abs().max() < 1e-3:
            values = torch.randn(weight.shape, generator=draws)
            weight.data = (values / weight.shape[-1:].numel() ** 0.5).to(weight)


def is_close(found: Tensor, expected: Tensor, model: Any) -> bool:
    is_half = any(p.is_floating_point() and p.itemsize < 4 for p in model.parameters())
    return differs_by(found, expected) < (ROUNDING_IN_HALF if is_half else ROUNDING)


def differs_by(found: Tensor, expected: Tensor) -> float:
    """Relative to the logits' spread, since a shift of them all means nothing."""
    spread = expected - expected.mean(-1, keepdim=True) if expected.dim() else expected
    return float((found - expected).norm() / spread.norm())


def sees_later_tokens(
    task: TaskRunner, batch: Any, run: RunOnModel, rounding: float = ROUNDING
) -> bool:
    """Whether the logits at a counted position change with the tokens after it, in every draw."""
    if not isinstance(batch, Mapping) or not batch.keys() & {"input_ids", "labels"}:
        return False
    labels = batch["labels"] if "labels" in batch else batch["input_ids"]
    is_target = (labels != IGNORED) & (torch.arange(labels.shape[1], device=labels.device) > 0)
    if getattr(batch.get("attention_mask"), "shape", None) == labels.shape:
        is_target &= batch["attention_mask"] != 0
    tokens, row = labels[is_target].unique(), int(is_target.sum(1).argmax())
    alike = [key for key in batch if getattr(batch[key], "shape", None) == labels.shape]
    answering = [
        key for key in alike if key != "labels" and (batch[key] == labels)[is_target].all()
    ]
    keys = ["input_ids"] if "input_ids" in alike else answering
    if len(tokens) < 2 or not keys:
        return False

    def logits_at(place: int, training: bool, choices: Tensor, model: nn.Module) -> Tensor | None:
        for module in model.train(training).modules():
            if isinstance(module, _BatchNorm):  # In training, its statistics span all positions.
                module.eval()
        changed = {key: tokens[choices].where(is_target, batch[key]).to(batch[key]) for key in keys}
        torch.manual_seed(0)
        with _WithoutDropout():
            logits = task.next_token_logits(model, {**batch, **changed})
        if logits is None:
            return None
        # Prompt tuning puts logits for virtual tokens in front.
        return logits[row, place - labels.shape[1]].nan_to_num(neginf=0).cpu()

    def changes(target: int, training: bool, seed: int) -> bool:
        draws = torch.Generator().manual_seed(seed)
        before = torch.randint(len(tokens), labels.shape, generator=draws)
        after = before.clone()
        after[row, target:] = (before[row, target:] + 1) % len(tokens)
        one, other = (run(partial(logits_at, target - 1, training, ids)) for ids in (before, after))
        return one is not None and other is not None and differs_by(one, other) > rounding

    # Two neighbours, since a model that pools pairs of tokens shows only every other answer.
    targets = is_target[row].nonzero()[:, 0].tolist()[:6][-2:]
    tried = ((target, training) for target in targets for training in (True, False))
    return any(all(changes(*case, seed) for seed in range(_DRAWS)) for case in tried)


class _WithoutDropout(TorchFunctionMode):
    """Within experts, the draws that a token gets depend on where the later ones are sent."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.dropout else func(*args, **(kwargs or {}))

"""What the trials of a language model share, and the one that shows whether it sees its answers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from .output_task import IGNORED

# Experts of limited capacity let a later token displace an earlier one, but seldom the same one.
_DRAWS = 4


def trial_tokens(model: Any, shape: tuple[int, int]) -> Tensor:
    """From the middle of the vocabulary, where no token has a special meaning."""
    size = model.get_input_embeddings().weight.shape[0]
    draws = torch.Generator().manual_seed(0)
    return torch.randint(size // 4, size // 2 + 1, shape, generator=draws)


def wake_zero_layers(model: nn.Module) -> None:
    """A layer that starts at zero, or nearly, hides a leak only until it is trained."""
    draws = torch.Generator().manual_seed(0)
    for own in model.parameters():
        is_trained = own.requires_grad and not nn.parameter.is_lazy(own) and own.numel()
        if is_trained and own.flatten()[:: own.numel() // 256 | 1].abs().max() < 1e-3:
            values = torch.randn(own.shape, generator=draws)
            own.data = (values / own.shape[-1:].numel() ** 0.5).to(own)


def is_close(found: Tensor, expected: Tensor, model: Any) -> bool:
    is_half = any(p.is_floating_point() and p.itemsize < 4 for p in model.parameters())
    return differs_by(found, expected) < (5e-2 if is_half else 1e-4)


def differs_by(found: Tensor, expected: Tensor) -> float:
    """Relative to the logits' spread, since a shift of them all means nothing."""
    spread = expected - expected.mean(-1, keepdim=True) if expected.dim() else expected
    return float((found - expected).norm() / spread.norm())


def sees_later_tokens(
    batch: Mapping[str, Any],
    call: Callable[[nn.Module, Any], Tensor],
    run: Callable[[Callable[[nn.Module], Tensor]], Tensor],
) -> bool:
    """Whether the logits at a counted position change with the tokens after it, in every draw.

    `call` gives a model's logits for a batch, and `run` gives a function the model to call.
    """
    labels = batch["labels"] if "labels" in batch else batch["input_ids"]
    is_target = (labels != IGNORED) & (torch.arange(labels.shape[1]) > 0)
    if getattr(batch.get("attention_mask"), "shape", None) == labels.shape:
        is_target &= batch["attention_mask"] != 0
    tokens, row = labels[is_target].unique(), int(is_target.sum(1).argmax())
    alike = [key for key, own in batch.items() if getattr(own, "shape", None) == labels.shape]
    answering = [
        key for key in alike if key != "labels" and (batch[key] == labels)[is_target].all()
    ]
    keys = ["input_ids"] if "input_ids" in alike else answering
    if len(tokens) < 2 or not keys:
        return False

    def logits_at(place: int, training: bool, choices: Tensor, model: nn.Module) -> Tensor:
        for module in model.train(training).modules():
            if isinstance(module, _BatchNorm):  # In training, its statistics span all positions.
                module.eval()
        changed = {key: tokens[choices].where(is_target, batch[key]).to(batch[key]) for key in keys}
        torch.manual_seed(0)
        with _WithoutDropout():
            logits = call(model, {**batch, **changed})
        # Prompt tuning puts logits for virtual tokens in front.
        return logits[row, place - labels.shape[1]].nan_to_num(neginf=0).cpu()

    def changes(target: int, training: bool, seed: int) -> bool:
        draws = torch.Generator().manual_seed(seed)
        before = torch.randint(len(tokens), labels.shape, generator=draws)
        after = before.clone()
        after[row, target:] = (before[row, target:] + 1) % len(tokens)
        pair = (run(partial(logits_at, target - 1, training, own)) for own in (before, after))
        return differs_by(*pair) > 1e-4

    # Two neighbours, since a model that pools pairs of tokens shows only every other answer.
    targets = is_target[row].nonzero()[:, 0].tolist()[:6][-2:]
    tried = ((target, training) for target in targets for training in (True, False))
    return any(all(changes(*own, seed) for seed in range(_DRAWS)) for own in tried)


class _WithoutDropout(TorchFunctionMode):
    """Within experts, the draws that a token gets depend on where the later ones are sent."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.dropout else func(*args, **(kwargs or {}))

"""Running a micro-batch as one row without padding, and the trial that its samples stay apart.

Attention alone sees them padded again, in groups of similar length, so the row needs no mask.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ...general_util.trial import TrialFailed, try_on_copy
from .kernels import Groups, attention_of, masking, takes_groups
from .output_task import logits_of

# A group may have a quarter of padding, and this much more, which costs less than another call.
_PADDING_ON_CPU, _PADDING_ON_GPU = 64, 1024
_TRIED_LENGTHS = (7, 4, 6)
ROUNDING, ROUNDING_IN_HALF = 1e-4, 5e-2
"""Results that differ by less may have been computed from the same."""


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """From the host, without waiting for a GPU."""
    is_cuda = device.type == "cuda"
    return tensor.pin_memory().to(device, non_blocking=True) if is_cuda else tensor.to(device)


def packed(
    model: Any, ids: Tensor, positions: Tensor, is_real: Tensor, device: torch.device
) -> tuple[dict[str, Any], AbstractContextManager[None]]:
    """The model's inputs, and the context to call it in. A sample ends where positions jump."""
    is_first = torch.ones_like(is_real)
    is_first[:, 1:] = (positions.diff() != 1) | (positions[:, 1:] == 0)
    row = sent_to(device, torch.stack([ids.cpu()[is_real], positions[is_real]]))
    inputs = {"input_ids": row[:1], "position_ids": row[1:], "use_cache": False}
    if not takes_groups(model):  # transformers then masks the whole row, by its positions.
        return inputs, nullcontext()
    # Given a mask, transformers does not ask the device where the samples begin.
    inputs["attention_mask"] = torch.ones_like(row[:1])
    return inputs, masking(_groups_of(is_first[is_real], device))


def _groups_of(is_first: Tensor, device: torch.device) -> Groups:
    starts = is_first.nonzero()[:, 0]
    lengths, order = starts.diff(append=torch.tensor([len(is_first)])).sort(
        descending=True, stable=True
    )
    spare = _PADDING_ON_CPU if device.type == "cpu" else _PADDING_ON_GPU
    shapes: list[tuple[int, int]] = []
    tokens = 0
    for length in lengths.tolist():
        samples, longest = shapes[-1] if shapes else (0, 0)
        if samples and (samples + 1) * longest <= 1.25 * (tokens + length) + spare:
            shapes[-1], tokens = (samples + 1, longest), tokens + length
        else:
            shapes.append((1, length))
            tokens = length
    widths = torch.tensor([length for samples, length in shapes for _ in range(samples)])
    sample = torch.repeat_interleave(widths)
    offsets = torch.arange(len(sample)) - (widths.cumsum(0) - widths)[sample]
    is_real = offsets < lengths[sample]
    positions = starts[order][sample] + offsets * is_real  # Padding repeats a sample's first token.
    places = torch.empty(len(is_first), dtype=torch.int64)
    places[positions[is_real]] = is_real.nonzero()[:, 0]
    return shapes, sent_to(device, positions), sent_to(device, places)


def reason_against(model: Any, insists: bool) -> str | None:
    """Why this model's samples are better grouped than packed, as the end of a sentence."""
    if attention_of(model) is None:
        return "the model is not one of transformers"
    if not insists and not takes_groups(model):
        return f"{attention_of(model)} attention would compute all pairs of them"
    try:
        if not try_on_copy(model, _keeps_samples_apart, exact=False):
            return "they would see each other in this model"
    except TrialFailed as error:
        return f"the model fails a trial on the CPU ({str(error).splitlines()[0][:200]})"
    return None


def _keeps_samples_apart(model: Any) -> bool:
    wake_zero_layers(model.eval())
    ids = trial_tokens(model, (len(_TRIED_LENGTHS), max(_TRIED_LENGTHS)))
    is_real = torch.arange(ids.shape[1]) < torch.tensor(_TRIED_LENGTHS)[:, None]

    def in_one_row() -> Tensor:
        inputs, context = packed(model, ids, is_real.cumsum(1) - 1, is_real, ids.device)
        with context:
            return logits_of(model(**inputs))[0]

    padded = logits_of(model(input_ids=ids, attention_mask=is_real.long()))[is_real]
    together, first = in_one_row(), _TRIED_LENGTHS[0]
    # Half precision's rounding could hide a leak, but not from the same pass on other tokens.
    ids[0] = ids[0].flip(0)
    is_apart = differs_by(in_one_row()[first:], together[first:]) < 1e-5
    return is_apart and together.shape == padded.shape and is_close(together, padded, model)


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


def has_half_weights(model: nn.Module) -> bool:
    return any(p.is_floating_point() and p.itemsize < 4 for p in model.parameters())


def is_close(found: Tensor, expected: Tensor, model: nn.Module) -> bool:
    return differs_by(found, expected) < (ROUNDING_IN_HALF if has_half_weights(model) else ROUNDING)


def differs_by(found: Tensor, expected: Tensor) -> float:
    """Relative to the logits' spread, since a shift of them all means nothing."""
    spread = expected - expected.mean(-1, keepdim=True) if expected.dim() else expected
    return float((found - expected).norm() / spread.norm())

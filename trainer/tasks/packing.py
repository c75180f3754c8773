"""Running a padded micro-batch as one row without padding, where its samples stay apart.

transformers keeps them apart by a mask, which it makes where the positions start again.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...general_util.trial import TrialFailed, try_on_copy
from .output_task import logits_of

_BLOCKS = "anyrank_blocks"
# Short samples share a call of attention, where more calls would cost more than they save.
_BLOCK_ON_CPU, _BLOCK_ON_GPU = 128, 1024
_TRIED_LENGTHS = (7, 4, 6)


def packed(model: Any, ids: Tensor, is_real: Tensor) -> dict[str, Any]:
    positions = is_real.cumsum(1) - 1
    inputs = {"input_ids": ids[is_real][None], "position_ids": positions[is_real][None]}
    # A compiled model would be compiled again for each list of blocks.
    if _attention_of(model) != "sdpa" or hasattr(model, "_orig_mod"):
        return inputs | {"use_cache": False}
    blocks, most = [0], _BLOCK_ON_CPU if ids.is_cpu else _BLOCK_ON_GPU
    for length in is_real.sum(1).tolist():
        if blocks[-1] and blocks[-1] + length > most:
            blocks.append(0)
        blocks[-1] += length
    _attend_by_blocks()
    return inputs | {"use_cache": False, _BLOCKS: tuple(blocks)}


def _attention_of(model: Any) -> str | None:
    return getattr(getattr(model, "config", None), "_attn_implementation", None)


@cache
def _attend_by_blocks() -> None:
    """Attention over a whole row would compute all pairs of samples, only to mask them."""
    from transformers import AttentionInterface

    plain = AttentionInterface()["sdpa"]

    def attention(
        module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
    ) -> Any:
        blocks = options.pop(_BLOCKS, ())
        mask = args[0] if len(args) == 1 else None
        has_tensors = any(isinstance(v, Tensor) and v.dim() > 2 for v in options.values())
        fits = mask is not None and mask.shape[2:] == (sum(blocks),) * 2
        if len(blocks) < 2 or not fits or has_tensors:
            return plain(module, query, key, value, *args, **options)
        outputs, start = [], 0
        for own in zip(*(tensor.split(blocks, 2) for tensor in (query, key, value)), strict=True):
            block = slice(start, start := start + own[0].shape[2])
            outputs.append(plain(module, *own, args[0][:, :, block, block], **options)[0])
        return torch.cat(outputs, 1), None

    AttentionInterface.register("sdpa", attention)


def reason_against(model: Any, insists: bool) -> str | None:
    """Why this model's samples are better grouped than packed, as the end of a sentence."""
    if not hasattr(model, "get_input_embeddings"):
        return "the model is not one of transformers"
    try:
        if not try_on_copy(model, _keeps_samples_apart):
            return "they would see each other in this model"
    except TrialFailed as error:
        return f"the model fails a trial on the CPU ({str(error).splitlines()[0][:200]})"
    if not insists and _attention_of(model) != "sdpa":
        return f"{_attention_of(model)} attention would compute all pairs of them"
    return None


def _keeps_samples_apart(model: Any) -> bool:
    model.eval()
    for parameter in model.parameters():
        # A layer that starts at zero hides a leak only until it is trained.
        if parameter.requires_grad and not parameter.flatten()[:256].any():
            parameter.data = torch.randn_like(parameter) * 0.02
    ids = trial_tokens(model, (len(_TRIED_LENGTHS), max(_TRIED_LENGTHS)))
    is_real = torch.arange(ids.shape[1]) < torch.tensor(_TRIED_LENGTHS)[:, None]
    padded = logits_of(model(input_ids=ids, attention_mask=is_real.long()))[is_real]
    together = logits_of(model(**packed(model, ids, is_real)))[0]
    # Half precision's rounding could hide a leak, but not from the same pass on other tokens.
    ids[0] = ids[0].flip(0)
    again, first = logits_of(model(**packed(model, ids, is_real)))[0], _TRIED_LENGTHS[0]
    is_apart = _differs_by(again[first:], together[first:]) < 1e-5
    return is_apart and together.shape == padded.shape and is_close(together, padded, model)


def trial_tokens(model: Any, shape: tuple[int, int]) -> Tensor:
    """From the middle of the vocabulary, where no token has a special meaning."""
    size = model.get_input_embeddings().weight.shape[0]
    draws = torch.Generator().manual_seed(0)
    return torch.randint(size // 4, size // 2 + 1, shape, generator=draws)


def is_close(found: Tensor, expected: Tensor, model: Any) -> bool:
    is_half = any(p.is_floating_point() and p.itemsize < 4 for p in model.parameters())
    return _differs_by(found, expected) < (5e-2 if is_half else 1e-4)


def _differs_by(found: Tensor, expected: Tensor) -> float:
    """Relative to the logits' spread, since a shift of them all means nothing."""
    spread = expected - expected.mean(-1, keepdim=True) if expected.dim() else expected
    return float((found - expected).norm() / spread.norm())

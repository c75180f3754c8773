"""How a model of transformers runs during a job: packed rows, attention and experts.

A packed micro-batch is one row without padding. Attention alone sees its samples padded again, in
groups of similar length, so the row needs no mask.

transformers' functions are wrapped through its public interfaces, under their own names, since
some models ask for their implementation by name. They are put back when the job ends.
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...general_util import replaced
from ...general_util.compat import not_compiled
from ...general_util.patches import undoing_patches, when_run_ends
from ...general_util.trial import TrialFailed, try_on_copy
from .output_task import logits_of

# Padding a sample to this length costs less than another call of attention.
_PADDING_ON_CPU, _PADDING_ON_GPU = 16, 128
_TRIED_LENGTHS = (7, 4, 6)
_ROUNDING, _ROUNDING_IN_HALF = 1e-4, 5e-2
"""Results that differ by less may have been computed from the same."""
Groups = tuple[list[tuple[int, int]], Tensor, Tensor]
"""A packed row's samples in groups of similar length: each group's number of samples and padded
length, the row's position for each place of all groups, and the place of each position."""
PADDED_ON_THE_RIGHT = "padded on the right"
# Beyond this length, a mask that might not be needed costs more than asking the device.
_LONGEST_UNASKED_MASK = 2048
_job = SimpleNamespace(wrapped=None, layout=None)
"""`wrapped` has the patched entries, by registry and name, and is None outside a job."""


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
    """The longest sample of a group has at most 1.4 times the tokens of its shortest."""
    samples = sorted(torch.arange(len(is_first)).tensor_split(is_first.nonzero()[1:, 0]), key=len)
    least = _PADDING_ON_CPU if device.type == "cpu" else _PADDING_ON_GPU
    alike = itertools.groupby(samples, lambda sample: int(2 * math.log2(max(len(sample), least))))
    groups = [pad_sequence(list(group), batch_first=True, padding_value=-1) for _, group in alike]
    positions = torch.cat([group.flatten() for group in groups])
    places = positions.argsort()[-len(is_first) :]
    shapes = [(len(group), group.shape[1]) for group in groups]
    # No real token sees the padding after it, so that may repeat any.
    return shapes, sent_to(device, positions.clamp(min=0)), sent_to(device, places)


def reason_against(model: Any, insists: bool) -> str | None:
    """Why this model's samples are better grouped than packed, as the end of a sentence."""
    if attention_of(model) is None:
        return "the model is not one of transformers"
    if not insists and not takes_groups(model):
        return f"{attention_of(model)} attention would compute all pairs of them"
    try:
        are_apart = try_on_copy(model, _keeps_samples_apart, exact=False)
    except TrialFailed as error:
        return f"the model fails a trial on the CPU ({error})"
    return None if are_apart else "they would see each other in this model"


def _keeps_samples_apart(model: Any) -> bool:
    _wake_zero_layers(model.eval())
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
    is_alike = together.shape == padded.shape and differs_by(together, padded) < rounding_of(model)
    return is_apart and is_alike


def trial_tokens(model: Any, shape: tuple[int, int]) -> Tensor:
    """From the middle of the vocabulary, where no token has a special meaning."""
    size = model.get_input_embeddings().weight.shape[0]
    draws = torch.Generator().manual_seed(0)
    return torch.randint(size // 4, size // 2 + 1, shape, generator=draws)


def _wake_zero_layers(model: nn.Module) -> None:
    """A layer that starts at zero, or nearly, hides a leak only until it is trained."""
    draws = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        is_trained = weight.requires_grad and not nn.parameter.is_lazy(weight) and weight.numel()
        if is_trained and weight.flatten()[:: weight.numel() // 256 | 1].abs().max() < 1e-3:
            values = torch.randn(weight.shape, generator=draws)
            weight.data = (values / weight.shape[-1:].numel() ** 0.5).to(weight)


def rounding_of(model: nn.Module, has_autocast: bool = False) -> float:
    has_half_weights = any(p.is_floating_point() and p.itemsize < 4 for p in model.parameters())
    return _ROUNDING_IN_HALF if has_autocast or has_half_weights else _ROUNDING


def differs_by(found: Tensor, expected: Tensor) -> float:
    """Relative to the logits' spread, since a shift of them all means nothing."""
    spread = expected - expected.mean(-1, keepdim=True) if expected.dim() else expected
    return float((found - expected).norm() / spread.norm())


@contextmanager
def adapting_kernels() -> Iterator[None]:
    """Surrounds a job. Only its model shows whether it uses transformers, whose import is slow."""
    with undoing_patches(), replaced(_job, "wrapped", set(_job.wrapped or ())):
        yield


def adapt_kernels(model: nn.Module, lengths_vary: bool) -> None:
    if _job.wrapped is None or "transformers.modeling_utils" not in sys.modules:
        return
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ExpertsInterface

    for name in AttentionInterface():
        if (name == "sdpa" or "flash" in name) and name in AttentionMaskInterface():
            _wrap(AttentionInterface, name, _attention if name == "sdpa" else _flash_attention)
            _wrap(AttentionMaskInterface, name, _mask if name == "sdpa" else _flash_mask)
    for name in {"auto", "grouped_mm"} & set(ExpertsInterface()):
        _wrap(ExpertsInterface, name, _experts)
    takes_text = any(getattr(m, "main_input_name", "") == "input_ids" for m in model.modules())
    if takes_text and lengths_vary:  # cuDNN compiles its attention again for each new length.
        when_run_ends(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)


def takes_groups(model: Any) -> bool:
    return ("AttentionInterface", attention_of(model)) in (_job.wrapped or ())


def attention_of(model: Any) -> str | None:
    return getattr(getattr(model, "config", None), "_attn_implementation", None)


def _wrap(registry: Any, name: str, wrapper: Callable[..., Any]) -> None:
    if (registry.__name__, name) not in _job.wrapped:
        _job.wrapped.add((registry.__name__, name))
        when_run_ends(registry.register, name, plain := registry()[name])
        registry.register(name, partial(wrapper, plain))


def masking(layout: Groups | str) -> AbstractContextManager[None]:
    """Tells the causal masks of one forward pass what the host knows about its batch."""
    return replaced(_job, "layout", layout)


def _mask(plain: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if isinstance(_job.layout, tuple):
        return _mask_of_groups(plain, options)
    if _job.layout and options.get("allow_is_causal_skip"):
        options["attention_mask"] = None  # No token that counts comes after any padding.
    padding = options.get("attention_mask")
    # transformers would wait for the device, to learn whether there is any padding.
    if padding is not None and padding.is_cuda and padding.shape[-1] <= _LONGEST_UNASKED_MASK:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return plain(*args, **options)


def _flash_mask(plain: Callable[..., Any], *args: Any, **options: Any) -> Any:
    from transformers.masking_utils import sdpa_mask

    padding = options.get("attention_mask")
    device = torch.device(options.get("device", "cuda") if padding is None else padding.device)
    return _mask(sdpa_mask if device.type == "cpu" else plain, *args, **options)


class _GroupMasks:
    """Reaches each layer in place of a packed row's mask, also where a layer is recomputed."""

    def __init__(self, groups: Groups, masks: list[Tensor | None]) -> None:
        self.groups, self.masks = groups, masks


@not_compiled  # It would be compiled again for each list of groups.
def _mask_of_groups(plain: Callable[..., Any], options: dict[str, Any]) -> _GroupMasks:
    """The model's own mask for a sample of each length: None, unless it has a window."""
    masks = []
    for _, length in _job.layout[0]:
        sizes = {"q_length": length, "kv_length": length, "attention_mask": None}
        if "cache_position" in options:  # The first releases of transformers 5 take no q_length.
            sizes["cache_position"] = options["cache_position"][:length]
        masks.append(plain(**options | sizes))
    return _GroupMasks(_job.layout, masks)


def _attention(plain: Callable[..., Any], module: Any, *args: Any, **options: Any) -> Any:
    if "attention_mask" in options and len(args) == 3:
        args += (options.pop("attention_mask"),)
    if len(args) > 3 and isinstance(args[3], _GroupMasks):
        return _attention_in_groups(plain, module, args[:3], args[3], options)
    return plain(module, *args, **options)


@not_compiled
def _attention_in_groups(
    plain: Callable[..., Any], module: Any, inputs: Any, given: _GroupMasks, options: Any
) -> tuple[Tensor, None]:
    shapes, positions, places = given.groups
    assert all(t.shape[::2] == (1, len(places)) for t in inputs), "not the packed row's tokens"
    options.pop("position_ids", None)
    sizes = [samples * length for samples, length in shapes]
    # Heads come before positions in the inputs, and after them in the outputs.
    split = [t[0].transpose(0, 1).index_select(0, positions).split(sizes) for t in inputs]
    outputs = []
    for shape, mask, *group in zip(shapes, given.masks, *split, strict=True):
        padded = (t.unflatten(0, shape).transpose(1, 2) for t in group)
        outputs.append(plain(module, *padded, mask, **options)[0].flatten(0, 1))
    return torch.cat(outputs).index_select(0, places)[None], None


def _flash_attention(plain: Callable[..., Any], module: Any, *args: Any, **options: Any) -> Any:
    """It runs in half precision alone, and on no CPU, where the trials are."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    query = args[0]
    if query.is_cpu:
        return _attention(sdpa_attention_forward, module, *args, **options | {"softcap": None})
    if query.dtype != torch.float32 or torch.is_autocast_enabled(query.device.type):
        return _attention(plain, module, *args, **options)
    halves = (t.bfloat16() for t in args[:3])
    return _attention(plain, module, *halves, *args[3:], **options)[0].float(), None


def _experts(
    plain: Callable[..., Any], module: Any, hidden: Tensor, *args: Any, **more: Any
) -> Any:
    """Autocast does not know the grouped product, which then computes in its weights' type."""
    device, weight = hidden.device.type, module.down_proj
    # In half precision, that product needs rows of whole multiples of eight values.
    suits = weight.dtype == torch.float32 and weight.shape[1] % 8 == weight.shape[2] % 8 == 0
    if not (suits and torch.is_autocast_enabled(device)):
        return plain(module, hidden, *args, **more)
    dtype = torch.get_autocast_dtype(device)
    return plain(_InHalf(module, dtype), hidden.to(dtype), *args, **more).to(hidden.dtype)


class _InHalf:
    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._module, self._dtype = module, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if isinstance(value, Tensor) and value.dim() == 3:
            setattr(self, name, value := value.to(self._dtype))
        return value

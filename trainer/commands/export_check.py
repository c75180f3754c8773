"""Proving an export: running the code that loads it, and comparing the result with the run's model.

Only a `Reference` outlives the run's model, so the two models are never in memory together. Its
samples are drawn at random, since a run is often exported where its data is not.
"""

import gc
import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...data.splits import DataInfo
from ...general_util.accelerator import CPU
from ...general_util.distributed.failure import explain_lack_of_room
from ...general_util.errors import UserError
from ...general_util.tensors import digest, map_tensors, tensors_in

# Stands for the export's path in the code that loads it, which runs before the export is moved.
PATH = "\0"
Batch = tuple[tuple[Tensor, ...], dict[str, Tensor]]
# Shares of the outputs' standard deviation that rounding may account for.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2
_TOKENS = 8


def with_path(code: str, path: Path) -> str:
    return code.replace(PATH, json.dumps(str(path.absolute()), ensure_ascii=False)[1:-1])


def run_code(code: str, path: Path, **variables: Any) -> dict[str, Any]:
    """Returns its variables."""
    gc.collect()  # An earlier model may hang in a cycle.
    # As in a new process. Under the run's seed, a weight that is left out would be drawn right.
    CPU.seed_everything(secrets.randbits(32))
    exec(with_path(code, path), variables)
    return variables


@contextmanager
def refusing_on_failure(advice: str) -> Iterator[None]:
    """Around loading an export and comparing it."""
    try:
        yield
    except Exception as error:
        if explain_lack_of_room(error):
            raise
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise UserError(
            f"loaded back, the export is not the run's model, so it was not written: {cause}.\n"
            f"{advice}"
        ) from error


class Reference:
    """A model's outputs on a few batches, or its weights' checksums where no batch is known."""

    def __init__(self, model: nn.Module, info: DataInfo, sizes: Sequence[int] = (3,)) -> None:
        self.batches: list[Batch] = []
        self._outputs: list[list[Tensor]] = []
        for batches in _candidate_batches(model, info, sizes):
            for batch in batches:
                with suppress(Exception):  # The model does not take such values, or so many.
                    outputs = _outputs_of(model, batch)
                    if outputs and not any(output.isnan().any() for output in outputs):
                        self.batches.append(batch)
                        self._outputs.append(outputs)
            if self.batches:
                break
        self._checksums = {} if self.batches else checksums_of(model)
        self.is_half = any(p.dtype in (torch.bfloat16, torch.float16) for p in model.parameters())
        self._noise = 0.0
        compared = "outputs" if self.batches else "weights"
        self.verdict = f"Loaded as follows, it has the run's {compared}."

    def allow_other_draws(self, model: nn.Module) -> None:
        """For a model that samples even in evaluation, under a runtime with its own generator."""
        for batch in self.batches:
            first, other, again = (torch.cat(_outputs_of(model, batch, s)) for s in (0, 1, 0))
            if first.equal(again):  # Otherwise it keeps state, which is no excuse.
                self._noise = max(self._noise, _largest(first - other))

    def compare(self, model: Any) -> None:
        found = checksums_of(model) if self._checksums else {}
        for name, checksum in self._checksums.items():
            if found.get(name) != checksum:
                raise ValueError(f"its {name} is not the run's")
        if not self.batches:
            return
        tolerance = _HALF_TOLERANCE if self.is_half else _TOLERANCE
        outputs = [_outputs_of(model, batch) for batch in self.batches]
        if [list(map(len, row)) for row in outputs] != [list(map(len, r)) for r in self._outputs]:
            raise ValueError("its outputs have other shapes than the run's")
        for place in range(max(map(len, outputs))):
            expected, actual = (
                torch.cat([row[place] for row in rows if row[place:]])
                for rows in (self._outputs, outputs)
            )
            # Masked logits, at or near minus infinity, must not widen the margin of the others.
            spread = expected[expected.abs() < 1e8].std(correction=0).nan_to_num().item()
            margin = tolerance * spread + 3 * self._noise
            if not torch.allclose(actual, expected, rtol=tolerance / 10, atol=margin):
                raise ValueError(f"its outputs are up to {_largest(actual - expected):.3g} off")


def checksums_of(model: nn.Module) -> dict[str, str]:
    return {name: digest(value) for name, value in model.state_dict().items()}


def inputs_of(info: DataInfo) -> list[tuple[list[int], str]]:
    """The shape and the type of each, where they are known."""
    if info.input_shape is not None:
        return [(info.input_shape, info.input_dtype)]
    return [(entry["shape"], entry["dtype"]) for entry in info.several_inputs or ()]


def reads_tokens(model: Any, info: DataInfo) -> bool:
    return bool(info.text) or getattr(model, "main_input_name", None) == "input_ids"


def _largest(differences: Tensor) -> float:
    return differences.nan_to_num(0).abs().max().item() if len(differences) else 0.0


def _outputs_of(model: Any, batch: Batch, seed: int = 0) -> list[Tensor]:
    """Flat, since a graph keeps the axis that `squeeze` takes from a batch of one."""
    args, kwargs = map_tensors(torch.clone, batch)  # A model may change its input.
    CPU.seed_everything(seed)
    with torch.no_grad():
        return [out.to_dense().flatten().double() for out in tensors_in(model(*args, **kwargs))]


def _candidate_batches(model: Any, info: DataInfo, sizes: Sequence[int]) -> Iterator[list[Batch]]:
    """From varied values to those that any model takes, as logarithms and embeddings need."""
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: Sequence[int], dtype: torch.dtype, high: int | None) -> Tensor:
        if high is None and dtype.is_floating_point:
            return torch.randn(*shape, generator=generator).to(dtype)
        values = torch.rand(*shape, generator=generator) * (high or 32)
        return (values if dtype.is_floating_point else values.floor()).to(dtype)

    kinds = [(shape, getattr(torch, dtype)) for shape, dtype in inputs_of(info)]
    for high in (None, 2, 1) if kinds else ():
        yield [(tuple(drawn([n, *shape], t, high) for shape, t in kinds), {}) for n in sizes]
    if reads_tokens(model, info):
        config: Any = getattr(model, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        count = getattr(config, "vocab_size", None) or (info.text or {}).get("highest_id", 1) + 1
        ids = drawn([2, _TOKENS], torch.int64, count)
        yield [((), _token_batch(ids[:rows], config)) for rows in (1, 2)]
        yield [((ids,), {})]


def _token_batch(ids: Tensor, config: Any) -> dict[str, Tensor]:
    """A second row ends in padding, by which a decoder's classifier finds its last token."""
    mask = torch.ones_like(ids)
    mask[1:, _TOKENS // 2 :] = 0
    ids = ids.masked_fill(mask == 0, getattr(config, "pad_token_id", None) or 0)
    if not getattr(config, "is_encoder_decoder", False):
        return {"input_ids": ids, "attention_mask": mask}
    if isinstance(end := getattr(config, "eos_token_id", None), int):  # Its classifier reads there.
        ids[torch.arange(len(ids)), mask.sum(1) - 1] = end
    return {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids}

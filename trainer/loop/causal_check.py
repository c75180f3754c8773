"""Refusing a language model that sees the tokens that it is to predict.

The live model is tried, since some run only on their GPU. A layer that starts at zero hides a leak
until it is trained, so each evaluation makes the check again.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...data.batch import IGNORED, MicroBatch
from ...general_util import UserError, replaced
from ...general_util.tensors import moved_to
from ..engines.base import Engine
from ..engines.inputs import shortened
from ..engines.modules import batch_norms
from ..engines.state_tree import StateSnapshot
from ..tasks.packing import attention_of, differs_by, rounding_of

# Experts of limited capacity let a later token displace an earlier one, but seldom the same one.
_DRAWS = 4
# A GPU's kernels, in TF32 above all, round otherwise where later tokens go to other experts.
_ROUNDING_ON_GPU = 3e-3


def refuse_seeing_later_tokens(engine: Engine, example: MicroBatch) -> None:
    """Collective. It leaves no trace on the model or the generators."""
    batch = moved_to(engine.world.device, example.data)
    if not isinstance(batch, Mapping) or not batch.keys() & {"input_ids", "labels"}:
        return
    with engine.evaluating(), engine.forward_state.rehearsal.trying() as state:
        logits_of = partial(_logits_of, engine, example, state)
        rounding = rounding_of(engine.model, engine.settings.trainer.eval_precision != "fp32")
        rounding = rounding if engine.device.type == "cpu" else max(rounding, _ROUNDING_ON_GPU)
        # The first tokens are cheap, and clear most models. But a prompt may rightly be read both
        # ways, so only the real samples count against it. A user's model may need one length, and
        # would be left half gathered if it were sharded and failed.
        with suppress(Exception):
            short = {**shortened(batch), "labels": shortened(batch["input_ids"])}
            if "attention_mask" in short:  # Packed training never gives flash attention padding.
                short["attention_mask"] = torch.ones_like(short["attention_mask"])
            may_try = attention_of(engine.model) or not engine.traits.shards_weights
            is_varied = len(short["labels"].unique()) > 2
            if may_try and is_varied and not _changes(short, logits_of, rounding):
                return
        if _changes(batch, logits_of, rounding):
            raise UserError(
                "the model sees the later tokens that it is to predict, so its loss would mean "
                "nothing.\nUse a causal decoder, or mask its attention. For an encoder such as "
                "BERT, add +model.is_decoder=true"
            )


def _logits_of(
    engine: Engine, example: MicroBatch, state: StateSnapshot, batch: Any, place: Any, mode: bool
) -> Tensor | None:
    """Rank 0's logits at one place, in training mode or not. All ranks make the same passes."""
    found = []

    def step(model: nn.Module, _batch: Any) -> Tensor:
        for norm in batch_norms(model.train(mode)):
            norm.eval()  # In training, its statistics span all positions.
        torch.manual_seed(0)
        with _WithoutDropout():
            logits = engine.task.next_token_logits(model, batch)
        found.append(None if logits is None else logits[place].nan_to_num(neginf=0).cpu())
        return torch.zeros(())

    try:
        with replaced(engine.task, "step", step):  # Only in a step does an engine gather weights.
            engine.inference(example)
    except Exception as error:
        error.add_note(
            "The model ran without gradients, to check that it does not see later tokens. If it "
            "cannot, compute its loss in an anyrank.Task, which is not checked."
        )
        raise
    finally:
        state.restore()  # A model may carry a state from pass to pass.
    return engine.world.broadcast(found[0])


def _changes(batch: Any, logits_of: Callable[..., Tensor | None], rounding: float) -> bool:
    """Whether the logits at a counted position change with the tokens after it, in every draw."""
    labels = batch["labels"] if "labels" in batch else batch["input_ids"]
    is_target = (labels != IGNORED) & (torch.arange(labels.shape[1], device=labels.device) > 0)
    alike = [key for key in batch if getattr(batch[key], "shape", None) == labels.shape]
    if "attention_mask" in alike:
        is_target &= batch["attention_mask"] != 0
    tokens, row = labels[is_target].unique(), int(is_target.sum(1).argmax())
    answering = (k for k in alike if k != "labels" and (batch[k] == labels)[is_target].all())
    keys = ["input_ids"] if "input_ids" in alike else list(answering)

    def with_tokens(choices: Tensor) -> Any:
        changed = {key: tokens[choices].where(is_target, batch[key]).to(batch[key]) for key in keys}
        return {**batch, **changed}

    def changes(target: int, training: bool, seed: int) -> bool:
        draws = torch.Generator().manual_seed(seed)
        before = torch.randint(len(tokens), labels.shape, generator=draws)
        after = before.clone()
        after[row, target:] = (before[row, target:] + 1) % len(tokens)
        # From the end, since prompt tuning puts logits for virtual tokens in front.
        place = row, target - 1 - labels.shape[1]
        one, other = (logits_of(with_tokens(ids), place, training) for ids in (before, after))
        return one is not None and other is not None and differs_by(one, other) > rounding

    # Two neighbours, since a model that pools pairs of tokens shows only every other answer.
    targets = is_target[row].nonzero()[:, 0].tolist()[:6][-2:] if keys and len(tokens) > 1 else []
    tried = ((target, training) for target in targets for training in (True, False))
    return any(all(changes(*case, seed) for seed in range(_DRAWS)) for case in tried)


class _WithoutDropout(TorchFunctionMode):
    """Within experts, the draws that a token gets depend on where the later ones are sent."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.dropout else func(*args, **(kwargs or {}))

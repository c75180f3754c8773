"""Refusing a language model that sees the tokens that it is to predict."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...data.batch import IGNORED, MicroBatch
from ...general_util.errors import UserError
from ...general_util.patches import replaced
from ...general_util.seeding import keeping_generators
from ...general_util.tensors import moved_to
from ...general_util.trial import TrialFailed, try_on_copy
from ..engines.base import Engine
from ..engines.inputs import shortened
from ..engines.modules import batch_norms
from ..engines.state_tree import Holders, StateSnapshot
from ..engines.task_step import StoredTypes
from ..tasks.packing import ROUNDING, differs_by, rounding_of, wake_zero_layers
from ..tasks.task import TaskRunner

# Experts of limited capacity let a later token displace an earlier one, but seldom the same one.
_DRAWS = 4
# A GPU's kernels, in TF32 above all, round otherwise where later tokens go to other experts.
_ROUNDING_ON_DEVICE = 3e-3
_REFUSAL = (
    "the model sees the later tokens that it is to predict, so its loss would mean nothing.\n"
    "Use a causal decoder, or mask its attention. For an encoder such as BERT, add "
    "+model.is_decoder=true"
)
RunOnModel = Callable[[Callable[[nn.Module], Any]], Any]
"""Calls a function with the model, each time in the same state, and returns its result."""


def check_copies(
    model: nn.Module,
    task: TaskRunner,
    example: Callable[[], MicroBatch],
    stored_types: dict[str, torch.dtype],
) -> MicroBatch | None:
    """If no copy runs on the CPU, it returns the example, for `check_live_model`."""

    def on_copy(function: Callable[[nn.Module], Any]) -> Any:
        def prepared(copy: nn.Module) -> Any:
            wake_zero_layers(copy)
            StoredTypes(copy, stored_types, copy)
            return function(copy)

        return try_on_copy(model, prepared, exact=False)

    def passes_on_first_tokens(copy: nn.Module) -> bool:
        short = {**shortened(part.data)}
        short["labels"] = short["input_ids"]
        is_varied = short["labels"].unique().numel() > 2
        return is_varied and not _sees_later_tokens(task, short, lambda f: f(copy), ROUNDING)

    part = example()
    with suppress(TrialFailed):  # This is cheap, and clears most models.
        if on_copy(passes_on_first_tokens):
            return None
    # A prompt may rightly be read both ways, and a model may carry a state from pass to pass.
    # So only fresh copies on real samples count against it.
    with suppress(TrialFailed):
        if _sees_later_tokens(task, part.data, on_copy, ROUNDING):
            raise UserError(_REFUSAL)
        return None
    return part


def check_live_model(engine: Engine, example: MicroBatch) -> None:
    """Collective. For a model of which no copy runs on a CPU, as with kernels for GPUs alone.

    Its layers that start at zero cannot be woken, so each evaluation makes this check again.
    """
    task, results = engine.task, []

    def on_live_model(function: Callable[[nn.Module], Any]) -> Any:
        def step(model: nn.Module, _batch: Any) -> Tensor:
            results.append(function(model))
            return torch.zeros(())

        with replaced(task, "step", step):  # Only within a step does an engine gather the weights.
            engine.inference(example)
        before.restore()
        return engine.world.broadcast(results.pop())  # All ranks must make the same passes.

    has_autocast = engine.settings.trainer.eval_precision != "fp32"
    rounding = max(rounding_of(engine.model, has_autocast), _ROUNDING_ON_DEVICE)
    try:
        with keeping_generators(), engine.evaluating():
            before = StateSnapshot(Holders(engine.model))
            batch = moved_to(engine.world.device, example.data)
            sees_them = _sees_later_tokens(task, batch, on_live_model, rounding)
    except Exception as error:
        error.add_note(
            "The model ran without gradients, to check that it does not see later tokens. If it "
            "cannot, compute its loss in an anyrank.Task, which is not checked."
        )
        raise
    if sees_them:
        raise UserError(_REFUSAL)


def _sees_later_tokens(task: TaskRunner, batch: Any, run: RunOnModel, rounding: float) -> bool:
    """Whether the logits at a counted position change with the tokens after it, in every draw."""
    if not isinstance(batch, Mapping) or not batch.keys() & {"input_ids", "labels"}:
        return False
    labels = batch["labels"] if "labels" in batch else batch["input_ids"]
    is_target = (labels != IGNORED) & (torch.arange(labels.shape[1], device=labels.device) > 0)
    if getattr(batch.get("attention_mask"), "shape", None) == labels.shape:
        is_target &= batch["attention_mask"] != 0
    tokens, row = labels[is_target].unique(), int(is_target.sum(1).argmax())
    alike = [key for key in batch if getattr(batch[key], "shape", None) == labels.shape]
    answering = (k for k in alike if k != "labels" and (batch[k] == labels)[is_target].all())
    keys = ["input_ids"] if "input_ids" in alike else list(answering)
    if len(tokens) < 2 or not keys:
        return False

    def logits_at(place: int, training: bool, choices: Tensor, model: nn.Module) -> Tensor | None:
        for norm in batch_norms(model.train(training)):
            norm.eval()  # In training, its statistics span all positions.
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

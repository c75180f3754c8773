"""Splitting a plain model's linear layers over the tensor ranks, by a plan of names."""

import random
from collections.abc import Callable
from contextlib import nullcontext, suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...general_util import UserError, suggestion
from ...general_util.distributed.world import World, fairscale_groups
from ...general_util.seeding import derive
from ...general_util.tensors import tensors_in
from ...general_util.trial import TrialFailed, try_on_copy
from ...models.net import OneDnnLinear
from ..config.schema import TensorPlan
from .collectives import broadcast_all, gathered

_Recording = tuple[list[tuple[Tensor, Tensor]], Tensor]
"""This rank's share of the input and the whole output of each row layer's call, and the loss."""
_ADVICE = (
    "\nEach column layer must feed a row layer through elementwise operations alone, "
    "such as activations and dropout."
)


def split_dimension(parameter: Tensor) -> int | None:
    return getattr(parameter, "split_dimension", None)


def gather(parameter: Tensor, shard: Tensor) -> Tensor:
    """The whole of a tensor that is split as `parameter` is."""
    if (dimension := split_dimension(parameter)) is None:
        return shard
    return torch.cat(gathered(shard, fairscale_groups().get_model_parallel_group()), dimension)


def take_shard(parameter: Tensor, whole: Tensor) -> Tensor:
    if (dimension := split_dimension(parameter)) is None:
        return whole
    groups = fairscale_groups()
    shards = whole.chunk(groups.get_model_parallel_world_size(), dimension)
    return shards[groups.get_model_parallel_rank()].clone(memory_format=torch.contiguous_format)


def share_unsplit(parameters: list[nn.Parameter]) -> None:
    """Peers each update their own copy, and kernels that are not deterministic let those drift."""
    unsplit = [parameter for parameter in parameters if split_dimension(parameter) is None]
    broadcast_all(unsplit, fairscale_groups().get_model_parallel_group())


def apply_plan(
    model: nn.Module, plan: TensorPlan, world: World, run: Callable[..., object]
) -> None:
    """Replace the planned layers of a model on the CPU, and check that it computes the same."""
    columns, rows = _matching(model, plan.column), _matching(model, plan.row)
    if both := set(columns) & set(rows):
        raise UserError(f"tensor_plan has {min(both)} as both a column and a row.\nChoose one.")
    record = partial(_record, rows, world, run)
    try:
        recordings = {False: try_on_copy(model, partial(record, False))}
    except TrialFailed as error:
        raise UserError(f"tensor_plan cannot be checked on the CPU: {error}") from error
    with suppress(TrialFailed):  # A training step may need gradients, which a trial lacks.
        recordings[True] = try_on_copy(model, partial(record, True))
    for dimension, names in enumerate([columns, rows]):
        for name in names:
            _split(model, name, dimension, world.mesh.tensor)
    fault = None
    try:
        for training, recording in recordings.items():
            replay = partial(_replay, columns, rows, run, training, recording)
            fault = fault or try_on_copy(model, replay)
    except TrialFailed as error:
        fault = f"the model does not run under tensor_plan: {error}{_ADVICE}"
    for message in filter(None, world.gather(fault)):
        raise UserError(message)
    for name in columns + rows:
        model.get_submodule(name).register_forward_hook(partial(_reseed, world, name in columns))


def _record(
    rows: list[str], world: World, run: Callable[..., object], training: bool, model: nn.Module
) -> _Recording:
    """A trial of the whole model."""
    calls = []

    def note(_layer: nn.Module, inputs: Any, output: Tensor) -> None:
        share = inputs[0].tensor_split(world.mesh.tensor, -1)[world.mesh.tensor_rank]
        calls.append((share.clone(), output.clone()))

    for name in rows:
        model.get_submodule(name).register_forward_hook(note)
    return calls, _loss_of(model, run, training)


def _replay(
    columns: list[str],
    rows: list[str],
    run: Callable[..., object],
    training: bool,
    recording: _Recording,
    model: nn.Module,
) -> str | None:
    """What is wrong with the split model. A trial has no peers, so rows give what was recorded."""
    (calls, loss), wrong = recording, []

    def column(layer: Any, input: Tensor) -> Tensor:
        return nn.functional.linear(input, layer.weight, layer.bias)

    def row(name: str, input: Tensor) -> Tensor:
        share, output = calls.pop(0)
        if not _is_close(input, share, 1e-3):
            wrong.append(name)
        return output

    for name in columns + rows:
        layer = model.get_submodule(name)
        layer.forward = partial(row, name) if name in rows else partial(column, layer)
    actual = _loss_of(model, run, training)
    if wrong:
        return f"tensor_plan changes what the model computes before {wrong[0]}.{_ADVICE}"
    if not _is_close(actual, loss, 1e-5):  # Nothing was rounded otherwise on the way to it.
        return (
            "tensor_plan changes the loss, which uses a split layer's weights or a column layer's "
            "outputs. A rank has only a part of those.\nTake that layer off tensor_plan, or set "
            "optimizer.weight_decay in place of an L2 penalty."
        )
    return None


def _loss_of(model: nn.Module, run: Callable[..., object], training: bool) -> Tensor:
    """Or the rows for `combine`, as one vector."""
    random.seed(0)  # Python seeds it anew in each forked process.
    with _WithoutNoise() if training else nullcontext():
        result = run(model, training=training)
    return torch.cat([tensor.flatten().float() for tensor in tensors_in(result)])


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    actual, expected = (tensor.float().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    distance = (actual - expected).norm() if actual.shape == expected.shape else torch.inf
    return bool(distance <= tolerance * expected.norm())


class _WithoutNoise(TorchFunctionMode):
    """Drops nothing and makes other noise constant, since a share draws unlike the whole."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "dropout" in getattr(func, "__name__", ""):
            return args[0]
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        if not torch.get_rng_state().equal(before):
            torch.set_rng_state(before)
            if isinstance(result, Tensor) and result.dtype != torch.int64:  # Indices stay valid.
                result.fill_(0.75)  # As a uniform draw, it keeps what most rates would drop.
        return result


def _matching(model: nn.Module, patterns: list[str]) -> list[str]:
    # Any other subclass may compute something else.
    linear = [n for n, layer in model.named_modules() if type(layer) in (nn.Linear, OneDnnLinear)]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in linear):
            raise UserError(
                f"tensor_plan names {pattern}, which is no nn.Linear of this model.\n"
                + suggestion(pattern, linear[:50])
            )
    return [name for name in linear if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _split(model: nn.Module, name: str, dimension: int, ranks: int) -> None:
    from fairscale.nn.model_parallel.layers import ColumnParallelLinear, RowParallelLinear

    plain: Any = model.get_submodule(name)
    size = plain.weight.shape[dimension]
    if size % ranks:
        fitting = [str(count) for count in range(1, 65) if size % count == 0]
        raise UserError(
            f"dist.tensor_parallel={ranks} does not divide the {size} "
            f"{('outputs', 'inputs')[dimension]} of {name}.\nUse one of {', '.join(fitting)}."
        )
    if sum(p is plain.weight for _, p in model.named_parameters(remove_duplicate=False)) > 1:
        raise UserError(f"{name} shares its weight with another layer.\nTake it off tensor_plan.")
    hooks = [plain._forward_pre_hooks, plain._forward_hooks, plain._backward_pre_hooks]
    hooks += [p._backward_hooks or p._post_accumulate_grad_hooks for p in plain.parameters()]
    if plain._backward_hooks or any(hooks):
        raise UserError(
            f"{name} or one of its parameters has a hook, which would see only a part of the "
            "split layer.\nTake it off tensor_plan, or use engine=fsdp."
        )
    shape = (plain.in_features, plain.out_features, plain.bias is not None)
    if dimension == 0:
        layer = ColumnParallelLinear(*shape, gather_output=False, init_method=lambda w: w)
    else:
        layer = RowParallelLinear(*shape, input_is_parallel=True, init_method=lambda w: w)
    for kind, whole in plain.named_parameters():
        parameter: Any = nn.Parameter(whole.detach(), whole.requires_grad)
        if kind == "weight" or dimension == 0:
            parameter.split_dimension = dimension
            parameter.model_parallel = True  # DeepSpeed's clipping reads this.
            parameter.data = take_shard(parameter, whole.detach())
        setattr(layer, kind, parameter)
    model.set_submodule(name, layer)


def _reseed(world: World, is_column: bool, layer: nn.Module, *_: Any) -> None:
    """Peers must drop different units after a column layer, and the same ones after a row layer."""
    if layer.training:
        # The seed's high half stays shared. All state is in the generator, which recomputation
        # restores when it replays a part of the forward pass.
        seed = derive(torch.initial_seed() >> 32, int(is_column))
        if is_column:
            seed = seed >> 32 << 32 | derive(seed >> 32, world.mesh.tensor_rank) % 2**32
        world.accelerator.seed_torch(seed)

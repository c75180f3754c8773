"""Splitting a plain model's linear layers over the tensor ranks, by a plan of names."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...general_util import UserError, suggestion
from ...general_util.distributed.world import World, fairscale_groups
from ...general_util.seeding import derive
from ...general_util.tensors import tensors_in
from ...general_util.trial import TrialFailed, deep_copy, try_on_copy
from ...models.net import OneDnnLinear
from ..config.schema import TensorPlan
from .collectives import broadcast_all, gathered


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
    model: nn.Module, plan: TensorPlan, world: World, run: Callable[[nn.Module], object]
) -> None:
    """Replace the planned layers of a model on the CPU, and check that it computes the same."""
    columns, rows = _matching(model, plan.column), _matching(model, plan.row)
    if both := set(columns) & set(rows):
        raise UserError(f"tensor_plan has {min(both)} as both a column and a row.\nChoose one.")
    try:
        expected = try_on_copy(model, partial(_outputs_of, rows, run))
    except TrialFailed as error:
        raise UserError(f"tensor_plan cannot be checked on the CPU: {error}") from error
    for dimension, names in enumerate([columns, rows]):
        for name in names:
            layer = _split(model, name, dimension, world.mesh.tensor)
            layer.register_forward_hook(partial(_reseed, world, dimension == 0))
    # Between a column and its row, only elementwise operations leave the result as it was.
    advice = (
        "\nEach column layer must feed a row layer through elementwise operations alone, "
        "such as activations and dropout."
    )
    copy = deep_copy(model, world)
    for layer in map(copy.get_submodule, columns + rows):
        layer.forward = partial(_visiting_device, layer, world.device)
    try:
        actual = _outputs_of(rows, run, copy)
    except (RuntimeError, IndexError, UserError) as error:
        raise UserError(f"the model does not run under tensor_plan: {error}{advice}") from error
    tolerance = 1e-2 if torch.backends.cuda.matmul.allow_tf32 else 1e-3
    distance = (actual - expected).norm() if actual.shape == expected.shape else torch.inf
    if not all(world.gather(bool(distance <= tolerance * expected.norm()))):
        raise UserError(f"tensor_plan changes what the model computes.{advice}")


def _outputs_of(rows: list[str], run: Callable[[nn.Module], object], model: nn.Module) -> Tensor:
    """All that the row layers and the task give, as one vector. It spoils the model's hooks."""
    seen: list[Any] = []
    for name in rows:
        model.get_submodule(name).register_forward_hook(lambda _, __, output: seen.append(output))
    with torch.no_grad():
        seen.append(run(model))
    return torch.cat([tensor.flatten().float().cpu().nan_to_num() for tensor in tensors_in(seen)])


def _visiting_device(layer: nn.Module, device: torch.device, input: Tensor) -> Tensor:
    """A split layer is on the device only while it runs, since all of them may not fit."""
    output = type(layer).forward(layer.to(device), input.to(device))
    layer.cpu()
    return output.cpu()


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


def _split(model: nn.Module, name: str, dimension: int, ranks: int) -> nn.Module:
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
    return layer


def _reseed(world: World, is_column: bool, layer: nn.Module, *_: Any) -> None:
    """Peers must drop different units after a column layer, and the same ones after a row layer."""
    if layer.training:
        # The seed's high half stays shared. All state is in the generator, which recomputation
        # restores when it replays a part of the forward pass.
        seed = derive(torch.initial_seed() >> 32, int(is_column))
        if is_column:
            seed = seed >> 32 << 32 | derive(seed >> 32, world.mesh.tensor_rank) % 2**32
        world.accelerator.seed_torch(seed)

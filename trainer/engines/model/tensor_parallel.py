"""Splitting a plain model's linear layers over the tensor ranks, by a plan of names."""

from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ....general_util.distributed.world import World, fairscale_groups
from ....general_util.errors import UserError, suggestion
from ....general_util.seeding import derive, seed_torch
from ....general_util.tensors import map_tensors
from ....models.layers import Linear
from ...config.schema import TensorPlan
from .modules import probe


def split_dimension(parameter: Tensor) -> int | None:
    return getattr(parameter, "split_dimension", None)


def gather(parameter: Tensor, shard: Tensor) -> Tensor:
    """The whole of a tensor that is split as `parameter` is."""
    if (dimension := split_dimension(parameter)) is None:
        return shard
    group = fairscale_groups().get_model_parallel_group()
    shards = [torch.empty_like(shard) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shards, shard.detach(), group=group)
    return torch.cat(shards, dimension)


def take_shard(parameter: Tensor, whole: Tensor) -> Tensor:
    if (dimension := split_dimension(parameter)) is None:
        return whole
    groups = fairscale_groups()
    shards = whole.chunk(groups.get_model_parallel_world_size(), dimension)
    return shards[groups.get_model_parallel_rank()].clone(memory_format=torch.contiguous_format)


def apply_plan(model: nn.Module, plan: TensorPlan, world: World, example: Any) -> None:
    """Replace the planned layers of a model on the CPU, and check that it computes the same."""
    columns, rows = _matching(model, plan.column), _matching(model, plan.row)
    if both := set(columns) & set(rows):
        raise UserError(f"tensor_plan has {min(both)} as both a column and a row.\nChoose one.")
    expected = _flat(probe(model, example)[0])
    for name in columns:
        layer = _split(model, name, 0, world.mesh.tensor)
        layer.register_forward_hook(partial(_diverge, world))
    for name in rows:
        layer = _split(model, name, 1, world.mesh.tensor)
        layer.register_forward_hook(partial(_rejoin, world))
    # Between a column and its row, only elementwise operations leave the result as it was.
    advice = (
        "\nEach column layer must feed a row layer through elementwise operations alone, "
        "such as activations and dropout."
    )
    try:
        actual = _flat(_probe_over(world, model, example))
    except RuntimeError as error:
        raise UserError(f"the model does not run under tensor_plan: {error}{advice}") from error
    tolerance = 1e-2 if torch.backends.cuda.matmul.allow_tf32 else 1e-3
    same = (
        actual.shape == expected.shape and (actual - expected).norm() <= tolerance * expected.norm()
    )
    if not all(world.gather(bool(same))):
        raise UserError(f"tensor_plan changes what the model computes.{advice}")


def _probe_over(world: World, model: nn.Module, example: Any) -> Any:
    """Probe with each layer on the device just while it runs: all of them may not fit."""
    if world.device.type == "cpu":
        return probe(model, example)[0]

    def load(layer: nn.Module, inputs: Any) -> Any:
        layer.to(world.device)
        return tuple(map_tensors(lambda tensor: tensor.to(world.device), inputs))

    def unload(layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        layer.cpu()
        return output.cpu()

    split = [layer for layer in model.modules() if getattr(layer, "is_split", False)]
    hooks = [layer.register_forward_pre_hook(load) for layer in split]
    hooks += [layer.register_forward_hook(unload) for layer in split]
    try:
        return probe(model, example)[0]
    finally:
        for hook in hooks:
            hook.remove()


def _flat(outputs: Any) -> Tensor:
    pieces: list[Tensor] = []
    map_tensors(lambda tensor: pieces.append(tensor.flatten().float()), outputs)
    return torch.cat(pieces)


def _matching(model: nn.Module, patterns: list[str]) -> list[str]:
    # Any other subclass may compute something else.
    linear = [name for name, layer in model.named_modules() if type(layer) in (nn.Linear, Linear)]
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
    layer.is_split = True
    model.set_submodule(name, layer)
    return layer


def _diverge(world: World, layer: nn.Module, *_: Any) -> None:
    """Peers must drop different units of a split activation."""
    if layer.training:
        # The seed's high half stays shared, for `_rejoin`. All state is in the generator, which
        # recomputation restores when it replays a part of the forward pass.
        key = derive(torch.initial_seed() >> 32, 1) >> 32
        seed_torch(key << 32 | derive(key, world.mesh.tensor_rank) % 2**32, world.device)


def _rejoin(world: World, layer: nn.Module, *_: Any) -> None:
    """Peers must drop the same units of a shared activation."""
    if layer.training:
        seed_torch(derive(torch.initial_seed() >> 32, 0), world.device)

"""Noticing what a model does that its engine would silently get wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist
from torch import nn

from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.trial import TrialFailed, try_on_copy
from ..config.schema import Settings
from ..tasks.task import Task
from .collectives import broadcast_all
from .model.modules import checksums, has_sparse_gradients
from .model.writes import before_writes


def check_model_fits(model: nn.Module, task: Task, settings: Settings, world: World) -> None:
    engine, is_shared = settings.engine_name, world.mesh.data > 1
    if engine == "data_parallel" and not task._scores_outputs:
        raise UserError(
            "engine=data_parallel needs a task of (outputs, targets).\nUse engine=ddp instead."
        )
    is_bitwise = settings.trainer.bitwise
    on_gloo = not is_shared or dist.get_backend() == "gloo"
    if has_sparse_gradients(model) and (engine != "ddp" or is_bitwise or not on_gloo):
        where = (
            "trainer.bitwise"
            if is_bitwise
            else f"engine={engine}" + ("" if on_gloo else " on NCCL")
        )
        raise UserError(
            f"{where} does not take sparse gradients.\nBuild the model with sparse=False."
        )
    types = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if engine == "deepspeed" and torch.float64 in types:
        raise UserError("engine=deepspeed does not train in float64.\nUse engine=ddp or fsdp.")
    if is_bitwise and len(types) > 1:
        raise UserError("trainer.bitwise needs all trained parameters in one type.\nConvert them.")
    for name, module in model.named_modules():
        if getattr(module, "max_norm", None) is not None and (is_shared or is_sharded(settings)):
            raise UserError(
                f"{name} has max_norm, so its forward pass changes the rows that a rank looks up, "
                "and only on that rank.\nTrain on one rank with engine=ddp, or leave max_norm out."
            )


def is_sharded(settings: Settings) -> bool:
    zero_3 = settings.engine_name == "deepspeed" and settings.engine.zero_stage == 3
    return zero_3 or settings.engine_name == "fsdp"


def check_weights_are_only_read(model: nn.Module, run: Callable[..., object], world: World) -> None:
    """A sharded layer runs on a gathered copy of its weights, where any change would be lost."""

    def changed(copy: nn.Module) -> list[str]:
        written: list[str] = []
        with before_writes(copy.named_parameters(), lambda name, _: written.append(name)):
            run(copy, training=True)
        return written

    names = []
    with suppress(TrialFailed):
        names = try_on_copy(model, changed, exact=False) if world.rank == 0 else []
    for name in world.broadcast(names):
        raise UserError(
            f"the forward pass changes the parameter {name}, which ZeRO 3 and FSDP would lose.\n"
            "Use engine=ddp, or start from initialised weights with init_from."
        )


@contextmanager
def sharing_initialisation(model: nn.Module, world: World) -> Iterator[None]:
    """For trainer.approximate: layers such as ActNorm set themselves from their first samples."""
    before = checksums(model)
    yield
    own = [name for name, value in checksums(model).items() if value != before[name]]
    if changed := sorted({name for of_rank in world.gather(own) for name in of_rank}):
        broadcast_all([p for n, p in model.named_parameters() if n in changed], world.data_group)


class TrainedSet:
    """The optimizer and the engines are built for one set of trained parameters."""

    def __init__(self, model: nn.Module) -> None:
        self._named = dict(model.named_parameters())
        self._flags = [parameter.requires_grad for parameter in self._named.values()]

    def check(self) -> None:
        flags = [parameter.requires_grad for parameter in self._named.values()]
        if flags != self._flags:
            name = next(
                n for n, a, b in zip(self._named, flags, self._flags, strict=True) if a != b
            )
            raise UserError(
                f"requires_grad of {name} changed during the run.\nTo train a layer from some step "
                "on, leave it trainable, and give it a param_groups entry with start_step."
            )

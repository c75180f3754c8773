"""The process-wide switches of torch, for the length of a job."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ...general_util.distributed.devices import choose_threads, count_cores
from ...general_util.distributed.processes import environment
from ...general_util.distributed.world import World
from ..config.schema import TrainerSettings
from ..tasks.kernels import adapting_kernels
from .onednn import onednn_matmul


def threads_for(trainer: TrainerSettings, world: World) -> int:
    if trainer.threads or trainer.bitwise:
        return trainer.threads or 1
    ranks_here = world.hosts.count(world.hosts[world.rank])
    return choose_threads(os.environ, world.topology.launcher, ranks_here, *count_cores())


@contextmanager
def torch_switches(trainer: TrainerSettings, world: World) -> Iterator[None]:
    deterministic = trainer.deterministic or trainer.bitwise
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads_for(trainer, world))
        stack.enter_context(onednn_matmul(trainer.onednn_matmul, world.device))
        stack.enter_context(adapting_kernels())
        if deterministic:
            # cuBLAS reads this before its first call.
            workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.enter_context(environment({"CUBLAS_WORKSPACE_CONFIG": workspace}))
            before = torch.are_deterministic_algorithms_enabled()
            stack.callback(torch.use_deterministic_algorithms, before)
            torch.use_deterministic_algorithms(True)
            flags, fills = torch.utils.deterministic, "fill_uninitialized_memory"
            stack.callback(setattr, flags, fills, getattr(flags, fills))
            setattr(flags, fills, False)
        stack.enter_context(world.accelerator.choosing_kernels(trainer.precision, deterministic))
        yield

"""The process-wide switches of torch, for the length of a job."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from ...general_util.distributed.devices import choose_threads, count_cores
from ...general_util.distributed.processes import environment
from ...general_util.distributed.world import World
from ..config.schema import TrainerSettings
from .onednn import onednn_matmul


def threads_for(trainer: TrainerSettings, world: World) -> int:
    if trainer.threads or trainer.bitwise:
        return trainer.threads or 1
    ranks_here = world.hosts.count(world.hosts[world.rank])
    return choose_threads(os.environ, world.topology.launcher, ranks_here, *count_cores())


class CudaSwitches(NamedTuple):
    benchmark: bool
    tf32_convolutions: bool
    tf32_matmul: bool


def choose_cuda_switches(precision: str, deterministic: bool, is_rocm: bool) -> CudaSwitches:
    return CudaSwitches(
        # On ROCm this flag starts an exhaustive search for each new shape.
        benchmark=not deterministic and not is_rocm,
        # As in plain PyTorch, except for runs that are meant to be compared closely.
        tf32_convolutions=precision == "tf32" or not deterministic,
        tf32_matmul=precision == "tf32",
    )


@contextmanager
def _set(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def torch_switches(trainer: TrainerSettings, world: World) -> Iterator[None]:
    deterministic = trainer.deterministic or trainer.bitwise
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads_for(trainer, world))
        stack.enter_context(onednn_matmul(trainer.onednn_matmul, world.device))
        if deterministic:
            # cuBLAS reads this before its first call.
            workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.enter_context(environment({"CUBLAS_WORKSPACE_CONFIG": workspace}))
            before = torch.are_deterministic_algorithms_enabled()
            stack.callback(torch.use_deterministic_algorithms, before)
            torch.use_deterministic_algorithms(True)
            stack.enter_context(_set(torch.utils.deterministic, "fill_uninitialized_memory", False))
        if world.device.type == "cuda":
            cuda = choose_cuda_switches(trainer.precision, deterministic, bool(torch.version.hip))
            backends = torch.backends
            stack.enter_context(_set(backends.cudnn, "benchmark", cuda.benchmark))
            stack.enter_context(_set(backends.cudnn, "allow_tf32", cuda.tf32_convolutions))
            stack.enter_context(_set(backends.cuda.matmul, "allow_tf32", cuda.tf32_matmul))
        yield

"""Distributed set-up for anyrank's runs and for your own loops. See docs/own-loop.md.

The setup functions are context managers. `cfg` is an anyrank config, a dict with any of its `dist`
keys and `trainer.device`, or None. They join ranks that a launcher started, and start none.
"""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch.utils.data import Dataset, DistributedSampler

from .distributed.processes import environment, launcher_pids
from .distributed.topology import Mesh, Topology, detect_launcher, place_only, read_topology
from .distributed.world import World, fairscale_groups, joined
from .errors import UserError
from .patches import patched

__all__ = [
    "get_pipeline_parallel_rank",
    "get_pipeline_parallel_world_size",
    "prepare_distributed_sampler",
    "print_all_ranks",
    "print_rank_0",
    "setup_deepspeed_distributed",
    "setup_slurm_distributed",
    "vanilla_torch_dist",
]

_Config = Mapping[Any, Any] | None


def vanilla_torch_dist(cfg: _Config, backend: str | None = None) -> AbstractContextManager[World]:
    """Join the ranks of whichever launcher started this process. Alone, it makes no group."""
    return _join(cfg, _topology(cfg), backend)


def setup_slurm_distributed(
    cfg: _Config, backend: str | None = None, port: int | None = None
) -> AbstractContextManager[World]:
    """Join the tasks of an srun step. They meet at `port`, or at one derived from job and step."""
    # With no step around it, dist.nnodes describes a job to submit, and this process is alone.
    topology = _topology(cfg) if detect_launcher(os.environ) != "none" else Topology()
    return _join(cfg, replace(topology, master_port=port) if port else topology, backend)


@contextmanager
def setup_deepspeed_distributed(cfg: _Config, backend: str | None = None) -> Iterator[World]:
    """Join the ranks under any launcher, or none, and make them ready for deepspeed.initialize."""
    with _join(cfg, _topology(cfg), backend, always_group=True) as world:
        # DeepSpeed takes LOCAL_RANK for the GPU's number, which under SLURM it need not be.
        index = world.device.index
        variables = {"DS_ACCELERATOR": world.device.type}
        for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"):
            if index is not None and name in os.environ:
                variables[name] = str(index)
        with environment(variables):
            deepspeed = _import_deepspeed()
            # Its first start on a CPU would compile an op, which takes half a minute.
            ops = deepspeed.ops.__compatible_ops__ | {"deepspeed_shm_comm": False}
            with patched("deepspeed.ops.__compatible_ops__", ops):
                deepspeed.init_distributed(
                    dist.get_backend(), auto_mpi_discovery=False, verbose=False
                )
            try:
                yield world
            finally:
                # DeepSpeed has no teardown, and would hand the next job this one's groups.
                deepspeed.comm.comm.cdb = None
                deepspeed.utils.groups._WORLD_GROUP = None
                deepspeed.utils.groups.mpu = None


def print_rank_0(msg: object, rank: int | None = None) -> None:
    """Print on rank 0 alone. `rank` stands in for this process's own."""
    if _current_rank(rank) == 0:
        print(msg, flush=True)


def print_all_ranks(tag: str, value: object, rank: int | None = None) -> None:
    """Print one whole line from each rank that calls it. It waits for no other rank."""
    sys.stdout.write(f"[rank {_current_rank(rank)}] {tag}: {value}\n")
    sys.stdout.flush()


def get_pipeline_parallel_world_size() -> int:
    """The number of pipeline stages: 1 without a pipeline."""
    groups = fairscale_groups()
    return dist.get_world_size(groups.get_pipeline_parallel_group()) if groups else 1


def get_pipeline_parallel_rank() -> int:
    """This rank's pipeline stage: 0 without a pipeline."""
    groups = fairscale_groups()
    return dist.get_rank(groups.get_pipeline_parallel_group()) if groups else 0


def prepare_distributed_sampler(
    dataset: Dataset, random_seed: int = 42, shuffle: bool = True
) -> DistributedSampler:
    """A sampler that splits by data-parallel rank, so model-parallel peers get the same samples.

    Like any DistributedSampler, it needs `set_epoch`, and repeats samples to even the ranks out.
    """
    size, rank = 1, 0
    if dist.is_initialized():
        groups = fairscale_groups()
        group = groups.get_data_parallel_group() if groups else None
        size, rank = dist.get_world_size(group), dist.get_rank(group)
    return DistributedSampler(dataset, size, rank, shuffle=shuffle, seed=random_seed)


def _current_rank(given: int | None) -> int:
    if given is not None:
        return given
    if dist.is_initialized():
        return dist.get_rank()
    return place_only(os.environ).rank


def _setting(cfg: _Config, group: str, key: str, default: Any = None) -> Any:
    value = ((cfg or {}).get(group) or {}).get(key)
    return default if value is None else value


def _topology(cfg: _Config) -> Topology:
    topology = read_topology(
        os.environ,
        nnodes=_setting(cfg, "dist", "nnodes"),
        node_rank=_setting(cfg, "dist", "node_rank"),
        init_method=_setting(cfg, "dist", "init_method"),
        launcher_pid=next(iter(launcher_pids()), None),
    )
    nproc = _setting(cfg, "dist", "nproc", 1)
    if topology.launcher == "none" and nproc != topology.local_world_size:
        raise UserError(
            f"dist.nproc={nproc}, but a setup function starts no processes.\n"
            f"Start them with: torchrun --nproc-per-node {nproc} SCRIPT"
        )
    return topology


def _join(
    cfg: _Config, topology: Topology, backend: str | None, always_group: bool = False
) -> AbstractContextManager[World]:
    mesh = Mesh.of(
        topology.rank,
        topology.world_size,
        tensor=_setting(cfg, "dist", "tensor_parallel", 1),
        pipeline=_setting(cfg, "dist", "pipeline_parallel", 1),
    )
    return joined(
        topology,
        mesh,
        device=_setting(cfg, "trainer", "device", "auto"),
        backend=backend or _setting(cfg, "dist", "backend"),
        timeout_s=_setting(cfg, "dist", "timeout_s", 600),
        always_group=always_group or _setting(cfg, "engine", "name") == "fsdp",
    )


def _import_deepspeed() -> Any:
    # Its import warns of every optional op that this machine could not build.
    logging.disable(logging.WARNING)
    try:
        import deepspeed
    finally:
        logging.disable(logging.NOTSET)
    return deepspeed

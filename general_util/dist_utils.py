"""Distributed set-up for anyrank's runs and for your own loops. See docs/reference/python.md.

The setup functions are context managers. `cfg` is an anyrank config, a dict with any of its `dist`
keys and `trainer.device`, or None. They join ranks that a launcher started, and start none.
"""

import os
from contextlib import AbstractContextManager
from dataclasses import replace

import torch.distributed as dist
from torch.utils.data import Dataset, DistributedSampler

from .distributed.processes import launcher_pids
from .distributed.topology import Topology, detect_launcher, place_only, read_topology
from .distributed.world import Config, World, fairscale_groups, joined, setting
from .errors import UserError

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


def vanilla_torch_dist(cfg: Config, backend: str | None = None) -> AbstractContextManager[World]:
    """Join the ranks of whichever launcher started this process. Alone, it makes no group."""
    return joined(cfg, _topology(cfg), backend)


def setup_slurm_distributed(
    cfg: Config, backend: str | None = None, port: int | None = None
) -> AbstractContextManager[World]:
    """Join the tasks of an srun step. They meet at `port`, or at one derived from job and step."""
    # With no step around it, dist.nnodes describes a job to submit, and this process is alone.
    topology = _topology(cfg) if detect_launcher(os.environ) != "none" else Topology()
    return joined(cfg, replace(topology, master_port=port) if port else topology, backend)


def setup_deepspeed_distributed(
    cfg: Config, backend: str | None = None
) -> AbstractContextManager[World]:
    """Join the ranks under any launcher, or none, and make them ready for deepspeed.initialize."""
    return joined(cfg, _topology(cfg), backend, deepspeed=True)


def print_rank_0(msg: object, rank: int | None = None) -> None:
    """Print on rank 0 alone. `rank` stands in for this process's own."""
    if _current_rank(rank) == 0:
        print(msg, flush=True)


def print_all_ranks(tag: str, value: object, rank: int | None = None) -> None:
    """Print one whole line from each rank that calls it. It waits for no other rank."""
    print(f"[rank {_current_rank(rank)}] {tag}: {value}\n", end="", flush=True)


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
    size, rank = (None, None) if dist.is_initialized() else (1, 0)  # None stands for all ranks.
    if groups := fairscale_groups():
        size, rank = groups.get_data_parallel_world_size(), groups.get_data_parallel_rank()
    return DistributedSampler(dataset, size, rank, shuffle=shuffle, seed=random_seed)


def _current_rank(given: int | None) -> int:
    if given is not None:
        return given
    return dist.get_rank() if dist.is_initialized() else place_only(os.environ).rank


def _topology(cfg: Config) -> Topology:
    place = [setting(cfg, f"dist.{key}") for key in ("nnodes", "node_rank", "init_method")]
    topology = read_topology(os.environ, *place, *launcher_pids()[:1])
    nproc = setting(cfg, "dist.nproc", 1)
    if topology.launcher == "none" and nproc != topology.local_world_size:
        raise UserError(
            f"dist.nproc={nproc}, but a setup function starts no processes.\n"
            f"Start them with: torchrun --nproc-per-node {nproc} SCRIPT"
        )
    return topology

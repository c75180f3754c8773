"""What each rank of `anyrank doctor` does: find the others, and time an all-reduce."""

import os
import timeit
from statistics import median

import torch
import torch.distributed as dist

from ...general_util import RunError
from ...general_util.dist_utils import print_rank_0
from ...general_util.distributed.world import World

_VARIABLES = """
    RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE LOCAL_SIZE MASTER_ADDR MASTER_PORT NPROC_PER_NODE
    CUDA_VISIBLE_DEVICES SLURM_JOB_ID SLURM_STEP_ID SLURM_PROCID SLURM_LOCALID SLURM_STEP_NUM_TASKS
    SLURM_STEP_NODELIST OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE TORCHELASTIC_RUN_ID
    NCCL_SOCKET_IFNAME GLOO_SOCKET_IFNAME
"""
_PAYLOAD_BYTES = 32 * 2**20


def run_doctor(_job: object, world: World) -> int:
    topology, mesh, device = world.topology, world.mesh, world.device
    variables = " ".join(f"{n}={os.environ[n]}" for n in _VARIABLES.split() if n in os.environ)
    line = (
        f"{world.hosts[world.rank]} rank {world.rank} of {world.size}, local rank "
        f"{topology.local_rank} of {topology.local_world_size}, data rank {mesh.data_rank}, "
        f"device {world.accelerator}, launcher {topology.launcher}\n    {variables}"
    )
    print_rank_0("\n".join(world.gather(line)))
    if world.size == 1:
        total = torch.ones(8, device=device).sum().item()
        print_rank_0(f"One rank, so nothing to all-reduce; {device} adds 8 ones to {total:g}. OK")
        return 0
    ranks = torch.tensor([world.rank], device=device)
    dist.all_reduce(ranks)
    if (total := int(ranks)) != (expected := sum(range(world.size))):
        raise RunError(f"all-reducing the rank numbers gave {total}, not {expected}.")
    print_rank_0(f"All-reduce over {dist.get_backend()}: the rank numbers sum to {total}. OK")
    payload = torch.zeros(_PAYLOAD_BYTES // 4, device=device)

    def all_reduce() -> None:
        dist.all_reduce(payload)
        payload[0].item()  # Waits for the device.

    seconds = median(timeit.repeat(all_reduce, world.barrier, repeat=5, number=1))
    print_rank_0(
        f"Bandwidth: {_PAYLOAD_BYTES / seconds / 1e9:.2f} GB/s "
        f"({_PAYLOAD_BYTES // 2**20} MiB all-reduced in {seconds * 1e3:.1f} ms)"
    )
    return 0

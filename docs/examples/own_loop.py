"""Your own training loop, on any launcher: torchrun --nproc-per-node 2 own_loop.py"""

import torch
from omegaconf import OmegaConf
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from anyrank.general_util import dist_utils
from anyrank.general_util.logger import get_child_logger

log = get_child_logger("own_loop")

with dist_utils.vanilla_torch_dist(OmegaConf.from_cli()) as world:
    torch.manual_seed(0)
    inputs = torch.randn(256, 2)
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    sampler = dist_utils.prepare_distributed_sampler(dataset, random_seed=1)
    dist_utils.print_all_ranks("first samples", list(sampler)[:3])
    stage = dist_utils.get_pipeline_parallel_rank()
    stages = dist_utils.get_pipeline_parallel_world_size()
    dist_utils.print_all_ranks("stage", f"{stage} of {stages}")

    model = torch.nn.Linear(2, 1).to(world.device)
    if world.size > 1:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(dataset, batch_size=16, sampler=sampler):
            loss = (model(x.to(world.device)) - y.to(world.device)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        log.info(f"epoch {epoch + 1} done")
    dist_utils.print_rank_0(f"final loss {loss.item():.6f}")

"""One rank of torch's own FSDP in bf16, measured as `on_device.Report` measures a run."""

import os

import on_device
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F

torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl")
model = on_device.wide()
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for layer in [*(layer for layer in model if list(layer.parameters())), model]:
    fully_shard(layer, mp_policy=policy)
inputs, targets = torch.randn(8, 5, device="cuda"), torch.zeros(8, dtype=torch.long, device="cuda")
for _ in range(2):
    with on_device.Traffic() as traffic:
        before = torch.cuda.memory_allocated()
        loss = F.cross_entropy(model(inputs).float(), targets)
        held = torch.cuda.memory_allocated() - before
        loss.backward()
on_device.write_report(".", held, traffic)
dist.destroy_process_group()

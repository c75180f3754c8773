"""What each rank holds of a large MLP under each engine: python -m benchmarks.memory

Each engine trains through the command line, so its peak includes building and saving.
"""

import atexit
import json
import os
import resource
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .measure import Anyrank

WIDTH, LAYERS = 2048, 24
_REPORT = "MEMORY_REPORT"
ENGINES = {
    "ddp": [],
    "deepspeed, ZeRO 1": ["engine=deepspeed", "engine.zero_stage=1"],
    "deepspeed, ZeRO 2": ["engine=deepspeed", "engine.zero_stage=2"],
    "deepspeed, ZeRO 3": ["engine=deepspeed", "engine.zero_stage=3"],
    "fsdp": ["engine=fsdp"],
    "tensor_parallel=2": ["dist.tensor_parallel=2"],
    "pipeline_parallel=2": ["dist.pipeline_parallel=2"],
}


def noise(size: int) -> torch.utils.data.Dataset:
    return torch.utils.data.TensorDataset(torch.randn(size, WIDTH), torch.randn(size, WIDTH))


def held_bytes(tensors: Iterable[Any]) -> int:
    """The memory behind the tensors, with what they share counted once."""
    local = (getattr(t, "_local_tensor", getattr(t, "ds_tensor", t)) for t in tensors)
    storages = [tensor.untyped_storage() for tensor in local if isinstance(tensor, Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def mlp() -> nn.Module:
    """The model, which reports on its own process as that ends."""
    model, held = nn.Sequential(), dict[str, int]()
    for index in range(LAYERS):
        model.add_module(f"{('up', 'down')[index % 2]}{index // 2}", nn.Linear(WIDTH, WIDTH))
        model.add_module(f"act{index}", nn.GELU())

    def after_step(optimizer: Any, *_: Any) -> None:
        stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        gradients = [parameter.grad for parameter in [*model.parameters(), *stepped]]
        # ZeRO 3 keeps its gradients, and a second copy of its slice, outside the optimizer.
        zero = getattr(next(model.parameters()), "_z3_optimizer", None)
        gradients.append(getattr(zero, "grad_partitions_flat_buffer", None))
        own = [*model.parameters(), *stepped, *getattr(zero, "fp32_partitioned_groups_flat", [])]
        state = [value for entry in optimizer.state.values() for value in entry.values()]
        for name, tensors in (("parameters", own), ("gradients", gradients), ("optimizer", state)):
            held[name] = max(held.get(name, 0), held_bytes(tensors))

    def report(rank: str) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if torch.cuda.is_initialized():
            peak = torch.cuda.max_memory_allocated()
        with open(os.environ[_REPORT], "a") as file:
            file.write(json.dumps({"rank": int(rank), **held, "peak": peak}) + "\n")

    register_optimizer_step_post_hook(after_step)
    atexit.register(report, os.environ["RANK"])
    return model


def main() -> None:
    common = ["model=custom", "model._target_=benchmarks.memory.mlp", "data=custom", "dist.nproc=2"]
    for split in ("train", "test"):
        common += [f"data.{split}._target_=benchmarks.memory.noise", f"+data.{split}.size=24"]
    common.append("data.allow_overlap=true")
    common += ["trainer.batch_size=8", "trainer.max_epochs=1", "trainer.precision=fp32"]
    common += ["tensor_plan.column=[up*]", "tensor_plan.row=[down*]", "trainer.plot=false"]
    print("| Engine | Rank | Parameters | Gradients | Optimizer | State, of DDP's | Peak |")
    print("| --- " * 7 + "|")
    ddp_state = 0
    for name, overrides in ENGINES.items():
        if sys.argv[1:] and name != "ddp" and not any(word in name for word in sys.argv[1:]):
            continue
        with tempfile.NamedTemporaryFile("r") as file:
            os.environ[_REPORT] = file.name
            Anyrank([*common, *overrides])()
            ranks = sorted(map(json.loads, file), key=lambda entry: entry["rank"])
        for entry in ranks:
            parts = [entry[key] for key in ("parameters", "gradients", "optimizer")]
            ddp_state = ddp_state or sum(parts)
            sizes = " | ".join(f"{size / 2**20:,.0f}" for size in parts)
            share, peak = sum(parts) / ddp_state, entry["peak"] / 2**20
            print(f"| {name} | {entry['rank']} | {sizes} | {share:.0%} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    main()

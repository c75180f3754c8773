"""Prints this machine's description and matrix-multiply rates, and each workload's arithmetic."""

import json
import platform
import re
import time
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from anyrank.general_util.accelerator import accelerator_of

from .baselines import DEVICE
from .plain_models import Net, PyramidNet


def matmul_rate(dtype: torch.dtype) -> float:
    """The best of torch's libraries: on AMD's processors, its default one reaches half the rate."""
    size = 8192 if DEVICE.type == "cuda" else 2048
    matrix, times = torch.randn(size, size, device=DEVICE).to(dtype), []
    operands = [matrix]
    if DEVICE.type == "cpu" and torch.backends.mkldnn.is_available():
        operands.append(matrix.to_mkldnn())
    for operand in operands * 16:
        started = time.perf_counter()
        F.linear(operand, operand).to_dense()[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def flops_a_sample(model: torch.nn.Module, shape: tuple[int, ...]) -> float:
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(2, *shape)).sum().backward()
    return counter.get_total_flops() / 2


def device_name() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name, kind = (
        found[1] if found else platform.processor(),
        torch.backends.cpu.get_cpu_capability(),
    )
    return f"{torch.get_num_threads()} cores of {name} ({kind})"


if __name__ == "__main__":
    rates = {"fp32": matmul_rate(torch.float32)}
    if accelerator_of(DEVICE).fast_half_precision() == "bf16":
        rates["bf16"] = matmul_rate(torch.bfloat16)
    flops = {"net": flops_a_sample(Net(), (1, 28, 28))}
    flops["pyramidnet"] = flops_a_sample(PyramidNet(), (3, 32, 32))
    name = f"{device_name()}, torch {torch.__version__}"
    print(json.dumps({"name": name, "device": DEVICE.type, "rates": rates, "flops": flops}))

"""Builds the runtime, and runs a command on it."""

import argparse
import os
import subprocess
import sys
import zlib
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = Path(find_spec("torch").origin).parents[1]
HEADERS = [PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include"]


def built_runtime():
    source = HERE / "runtime.c"
    library = HERE / "__pycache__" / f"{zlib.crc32(source.read_bytes()):x}" / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{h}" for h in HEADERS)]
        unfinished = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["gcc", *flags, source, "-o", unfinished], check=True, timeout=120)
        unfinished.replace(library)
    return str(library)


def variables():
    runtime = built_runtime()
    paths = [str(HERE / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "LD_PRELOAD": runtime,
        "STANDIN_RUNTIME": runtime,
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTORCH_KERNEL_CACHE_PATH": str(Path(runtime).parent),
        "TORCH_DISABLE_NATIVE_JIT": "1",  # Triton's kernels need a driver.
        "USE_HUB_KERNELS": "NO",  # Once transformers sees a GPU, it asks the Hub for kernels.
    }


def has_gpu():
    import torch

    return torch.cuda.is_available()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.standin")
    parser.add_argument(
        "--if-needed", action="store_true", help="not beside a real GPU, nor where it cannot run"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    can_run = sys.platform == "linux" and all(folder.is_dir() for folder in HEADERS)
    if not can_run and not options.if_needed:
        parser.error("the stand-in needs Linux, and torch's CUDA 13 wheel with triton")
    if can_run and not (options.if_needed and has_gpu()):
        os.environ.update(variables())
    os.execvp(options.command[0], options.command)

"""Starting and saving 300M parameters on four FSDP ranks: python -m benchmarks.large [TRAIN_PY]

TRAIN_PY is the train.py of another checkout to measure instead. It needs Linux and 12 GB of memory.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

WIDTH, LAYERS, RANKS = 4096, 18, 4
_REPORT = "LARGE_REPORT"
_LIMIT_S = 900


def noise(size: int) -> torch.utils.data.Dataset:
    return torch.utils.data.TensorDataset(torch.randn(size, WIDTH), torch.randn(size, WIDTH))


def _sizes(path: str, *names: str) -> int:
    """The sum of these lines of a file in /proc, in KiB."""
    return sum(
        map(int, re.findall(rf"(?m)^(?:{'|'.join(names)}):\s+(\d+)", Path(path).read_text()))
    )


def mlp() -> nn.Module:
    """The model, which notes when each step begins and ends."""
    model, own = nn.Sequential(), os.getpid()
    for _ in range(LAYERS):
        model.extend([nn.Linear(WIDTH, WIDTH), nn.GELU()])

    def note(event: str) -> None:
        if os.getpid() == own:  # Not in a trial's forked process.
            entry = [event, os.environ["RANK"], time.time(), _sizes("/proc/self/status", "VmHWM")]
            with open(os.environ[_REPORT], "a") as file:
                file.write(json.dumps(entry) + "\n")

    def before(module: nn.Module, _: Any) -> None:
        if module.training:
            note("begin")

    model.register_forward_pre_hook(before)
    register_optimizer_step_post_hook(lambda *_: note("end"))
    return model


def measure(script: Path, folder: Path, is_new: bool) -> str:
    words = ["model=custom", "model._target_=large_mlp.mlp", "data=custom", "engine=fsdp"]
    for split, size in (("train", 24), ("test", 4)):
        words += [f"data.{split}._target_=large_mlp.noise", f"+data.{split}.size={size}"]
    words.append("data.allow_overlap=true")
    words += [f"dist.nproc={RANKS}", "trainer.batch_size=4", "trainer.precision=fp32"]
    words += ["trainer.plot=false", "trainer.checkpoint_every=1", f"run_dir={folder / 'run'}"]
    (report := folder / "report").write_text("")
    paths = os.pathsep.join([str(script.parent), str(folder)])
    variables = {**os.environ, _REPORT: str(report), "PYTHONPATH": paths}
    shared_before, peak = _sizes("/proc/meminfo", "Shmem"), 0
    process = psutil.Popen(
        [sys.executable, script, *words],
        env=variables,
        cwd=folder,
        stdout=subprocess.DEVNULL,
    )
    while process.poll() is None and not report.stat().st_size:
        # Each page counts once, however many processes map it, and even if none does.
        now = _sizes("/proc/meminfo", "Shmem") - shared_before
        with suppress(OSError, psutil.Error):
            for member in [process, *process.children(recursive=True)]:
                now += _sizes(f"/proc/{member.pid}/smaps_rollup", "Pss_Anon", "Pss_File")
            peak = max(peak, now)
        time.sleep(0.1)
    # Steps are slow, so the run is killed once it has begun step 2 and has saved step 1.
    deadline, begun = time.monotonic() + _LIMIT_S, RANKS * (2 if is_new else 1)
    while report.read_text().count("begin") < begun or not list(folder.glob("run/*/step-*")):
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError("the run failed")
        time.sleep(0.2)
    family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    psutil.wait_procs(family, 5)
    events = [json.loads(line) for line in report.read_text().splitlines()]
    resident = sum({rank: size for _, rank, _, size in reversed(events)}.values())
    first = [(event, at) for event, rank, at, _ in events if rank == "0"]
    ends, begins = ([at for event, at in first if event == kind] for kind in ("end", "begin"))
    held = f"{begins[1] - max(at for at in ends if at < begins[1]):.1f}" if begins[1:] else ""
    return f"{peak / 2**20:.2f} | {resident / 2**20:.2f} | {held}"


def main() -> None:
    script = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parents[1] / "train.py").resolve()
    print("| Start | Together, GiB | Ranks' peaks, GiB | Held up, s |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "large_mlp.py").write_text(Path(__file__).read_text())
        print(f"| New | {measure(script, folder, is_new=True)} |", flush=True)
        print(f"| Resumed | {measure(script, folder, is_new=False)} |", flush=True)


if __name__ == "__main__":
    main()

"""The one way in which anyrank changes another library, and the list of what it changes.

A patch lasts for a `with` block, or until the run ends. Methods of objects that anyrank makes for
one run, such as DeepSpeed's optimizer, need no entry: they go with their objects.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pkgutil import resolve_name
from typing import Any

PATCHES = {
    "torch.nn.functional.batch_norm": "Its statistics are pooled over ranks and micro-batches.",
    "torch.nn.SyncBatchNorm.forward": "Its synchronisation needs GPUs, and would count fillers.",
    "torch.nn.Module.train": "The modes that a callback sets are noted, so that they last.",
    "torch.distributed.GroupMember.WORLD": "A trial of an optimizer must not reach other ranks.",
    "torch.distributed.get_world_size": "A stream that calls it may split itself among ranks.",
    "torch.distributed.reduce_scatter_tensor": "Before torch 2.11, gloo sums for an average.",
    "torch.distributed.distributed_c10d.default_pg_timeout": "For groups that others make.",
    "torch.distributed.distributed_c10d.default_pg_nccl_timeout": "The same, with NCCL.",
    "torch.utils.data._utils.worker._worker_info": "A stream must not split itself among workers.",
    "deepspeed.ops.__compatible_ops__": "On a CPU, DeepSpeed would compile an op as it starts.",
    "omegaconf.base.Container._resolve_interpolation_from_parse_tree": "To limit their growth.",
    "omegaconf.base.Container._evaluate_custom_resolver": "To note the variables that are read.",
    "transformers.AttentionInterface": "Packed samples attend only to themselves.",
    "transformers.AttentionMaskInterface": "A mask is left out where the host knows it is causal.",
    "transformers.integrations.moe.ExpertsInterface": "The experts' kernel suits the device.",
    "submitit.Job.results": "At a killed job, Hydra's launcher would abandon those that still run.",
    "os._exit": "A rank that leaves with status 0 would make the others wait for it.",
}

_runs = [ExitStack()]  # The innermost is last. Outside any run, a patch lasts with the process.


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for a block. For a library's module or class, use `patched`."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def patched(name: str, value: Any) -> AbstractContextManager[None]:
    """Put `value` in place of an entry of PATCHES."""
    return replaced(*_locate(name), value)


def until_run_ends(patch: AbstractContextManager[Any]) -> None:
    _runs[-1].enter_context(patch)


def when_run_ends(undo: Callable[..., Any], *arguments: Any) -> None:
    _runs[-1].callback(undo, *arguments)


@contextmanager
def undoing_patches() -> Iterator[None]:
    """Surrounds a run."""
    with ExitStack() as run:
        _runs.append(run)
        run.callback(_runs.pop)
        yield


@cache
def _locate(name: str) -> tuple[Any, str]:
    assert name in PATCHES, f"{name} needs an entry in PATCHES, and a test"
    owner, _, attribute = name.rpartition(".")
    return resolve_name(owner), attribute

"""Each patch to another library still fits that library, and is gone when its run ends."""

import inspect
from datetime import timedelta
from pkgutil import resolve_name

import pytest
import torch

from anyrank.general_util.patches import PATCHES, patched
from tests import chats

C10D = "torch.distributed.distributed_c10d"
CONTAINER = "omegaconf.base.Container"


def takes(*names):
    return lambda function: list(inspect.signature(function).parameters)[: len(names)] == [*names]


def is_named_in(reader, text):
    return lambda _: text in inspect.getsource(resolve_name(reader))


def is_registry_of(key):
    return lambda registry: callable(registry()[key]) and callable(registry.register)


def hides_the_group(_):
    with patched("torch.distributed.GroupMember.WORLD", object()):
        return torch.distributed.is_initialized()


def is_what_workers_ask(_):
    with patched("torch.utils.data._utils.worker._worker_info", "asked"):
        return torch.utils.data.get_worker_info() == "asked"


def is_timeout_of(backend, name):
    def check(_):
        with patched(f"{C10D}.{name}", timedelta(seconds=7)):
            return resolve_name(C10D)._get_default_timeout(backend) == timedelta(seconds=7)

    return check


ASSUMPTIONS = {
    "torch.nn.functional.batch_norm": lambda function: (
        takes("input", "running_mean", "running_var", "weight", "bias", "training")(function)
        and is_named_in("torch.nn.BatchNorm2d.forward", "F.batch_norm(")(function)
    ),
    "torch.nn.SyncBatchNorm.forward": takes("self", "input"),
    "torch.nn.Module.train": is_named_in("torch.nn.Module.eval", "self.train(False)"),
    "torch.distributed.GroupMember.WORLD": hides_the_group,
    "torch.distributed.get_world_size": takes("group"),
    "torch.distributed.reduce_scatter_tensor": takes("output", "input", "op", "group", "async_op"),
    f"{C10D}.default_pg_timeout": is_timeout_of("gloo", "default_pg_timeout"),
    f"{C10D}.default_pg_nccl_timeout": is_timeout_of("nccl", "default_pg_nccl_timeout"),
    "torch.utils.data._utils.worker._worker_info": is_what_workers_ask,
    "deepspeed.ops.__compatible_ops__": is_named_in(
        "deepspeed.comm.torch:build_shm_op", "__compatible_ops__"
    ),
    f"{CONTAINER}._resolve_interpolation_from_parse_tree": is_named_in(
        f"{CONTAINER}._maybe_resolve_interpolation", "self._resolve_interpolation_from_parse_tree("
    ),
    f"{CONTAINER}._evaluate_custom_resolver": takes(
        "self", "key", "node", "inter_type", "inter_args"
    ),
    "transformers.AttentionInterface": is_registry_of("sdpa"),
    "transformers.AttentionMaskInterface": is_registry_of("sdpa"),
    "transformers.integrations.moe.ExpertsInterface": is_registry_of("grouped_mm"),
    "submitit.Job.results": is_named_in(
        "hydra_plugins.hydra_submitit_launcher.submitit_launcher:BaseSubmititLauncher", ".results()"
    ),
    "os._exit": takes("status"),
}


@pytest.mark.parametrize("name", PATCHES)
def test_the_library_is_as_its_patch_assumes(name):
    assert ASSUMPTIONS[name](resolve_name(name))


def test_a_run_leaves_no_patch_behind(train, tmp_path):
    def current():
        values = {name: resolve_name(name) for name in PATCHES if "deepspeed" not in name}
        return {n: dict(v()) if n.endswith("Interface") else v for n, v in values.items()}

    base = chats.save_base(tmp_path / "base", "llama")
    rows = chats.write_rows(tmp_path / "rows.jsonl", chats.chat_rows(16))
    before = current()
    train(*chats.on_text(base, rows, "trainer.max_steps=1", "trainer.plot=false"))
    assert current() == before

import inspect
import sys

import pytest
import torch
import torch.distributed as dist

from anyrank.general_util import dist_utils
from anyrank.general_util.errors import UserError
from anyrank.general_util.logger import get_child_logger
from tests.support import free_port


def test_the_public_signatures_are_those_that_scripts_depend_on():
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return ", ".join(str(p.replace(annotation=p.empty)) for p in parameters)

    assert {name: described(getattr(dist_utils, name)) for name in dist_utils.__all__} == {
        "vanilla_torch_dist": "cfg, backend=None",
        "setup_slurm_distributed": "cfg, backend=None, port=None",
        "setup_deepspeed_distributed": "cfg, backend=None",
        "print_rank_0": "msg, rank=None",
        "print_all_ranks": "tag, value, rank=None",
        "get_pipeline_parallel_world_size": "",
        "get_pipeline_parallel_rank": "",
        "prepare_distributed_sampler": "dataset, random_seed=42, shuffle=True",
    }


def test_everything_works_with_no_process_group(capsys):
    with dist_utils.vanilla_torch_dist(None) as world:
        assert (world.rank, world.size, dist.is_initialized()) == (0, 1, False)
        dist_utils.print_rank_0("shown")
        dist_utils.print_rank_0("hidden", rank=1)
        dist_utils.print_all_ranks("tag", 3, rank=2)
        get_child_logger("mine").info("logged")
    assert capsys.readouterr().out == "shown\n[rank 2] tag: 3\nlogged\n"
    assert dist_utils.get_pipeline_parallel_rank() == 0


def test_the_sampler_honours_its_seed():
    def order(**options):
        return list(dist_utils.prepare_distributed_sampler(range(20), **options))

    assert order(random_seed=1) == order(random_seed=1) != order(random_seed=0)
    assert sorted(order()) == order(shuffle=False) == list(range(20))


def test_a_setup_function_does_not_silently_ignore_nproc():
    with pytest.raises(UserError, match="torchrun"):
        dist_utils.vanilla_torch_dist({"dist": {"nproc": 2}})


def test_nccl_is_refused_on_a_cpu():
    setup = dist_utils.vanilla_torch_dist({"trainer": {"device": "cpu"}}, backend="nccl")
    with pytest.raises(UserError, match="nccl needs CUDA"), setup:
        pass


# Rank 1 joins the all-reduce once rank 0 has let go of the tensor, so gloo's thread frees that.
LATE_THREAD = """
import hashlib, threading, torch, torch.distributed as dist
from anyrank.general_util import dist_utils

class SlowToFree:
    def __del__(self):
        is_freeing.set()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 10**6)  # Works without the GIL, then asks for it.
        print("freed by", type(threading.current_thread()).__name__)

is_freeing = threading.Event()
with dist_utils.vanilla_torch_dist({"trainer": {"device": "cpu"}}) as world:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    tensor = torch.ones(1)
    if world.rank == 0:
        tensor.note = SlowToFree()
        dist.all_reduce(tensor, async_op=True)
        del tensor
        world.barrier()
        assert is_freeing.wait(60)
    else:
        world.barrier()
        dist.all_reduce(tensor)
print("left")
"""


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.skipif(torch.__version__ < "2.11", reason="gloo's threads have no names")
@pytest.mark.extended
def test_leaving_waits_for_gloos_threads_while_a_ddp_model_holds_the_group(spawn):
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    first, second = (
        spawn(sys.executable, "-c", LATE_THREAD, RANK=rank, LOCAL_RANK=rank, **env)
        for rank in range(2)
    )
    assert first.finish().splitlines() == ["freed by _DummyThread", "left"]
    second.finish()

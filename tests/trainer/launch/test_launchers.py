"""One config, one result, under every launcher that needs no cluster."""

import re
import shutil
import socket
import sys

import pytest

from anyrank.general_util.distributed.rendezvous import candidate_ports
from anyrank.general_util.distributed.topology import read_topology
from anyrank.trainer.runs.stored_run import open_run
from tests.support import (
    ANYRANK,
    BIN,
    ROOT,
    SMALL,
    SMOOTH,
    TRAIN,
    assert_agree,
    deepspeed,
    free_port,
    torchrun,
)

pytestmark = pytest.mark.slow

SCRIPT = [ROOT / "train.py", *SMOOTH]


def only_run(tmp_path):
    (folder,) = (tmp_path / "outputs").iterdir()
    return folder


@pytest.mark.extended
def test_torchruns_ranks_share_one_default_folder(spawn, tmp_path, reference):
    output = spawn(*torchrun("--nproc-per-node=2"), *SCRIPT).finish()
    assert_agree(only_run(tmp_path), reference(), world_size=2)
    assert output.count("Finished at") == 1
    code_dir = open_run(only_run(tmp_path)).record["attempts"][0]["code_dir"]
    assert {path.name for path in only_run(tmp_path).glob("[!.]*")} - {code_dir} == {
        *("config.yaml", "run.json", "metrics.jsonl", "model.safetensors", "checkpoints"),
        *("train.log", "train-rank1.log", "trained-samples.safetensors"),
    }
    assert not list(tmp_path.rglob(".hydra"))


@pytest.mark.extended
def test_the_old_launch_module(spawn, tmp_path, reference):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    spawn(sys.executable, "-m", "torch.distributed.launch", *options, *SCRIPT).finish()
    assert_agree(only_run(tmp_path), reference(), world_size=2)


def test_two_nodes_started_by_hand(spawn, tmp_path, reference):
    shared = ["dist.nnodes=2", f"dist.init_method=tcp://127.0.0.1:{free_port()}"]
    nodes = [spawn(*TRAIN, *SMOOTH, *shared, f"dist.node_rank={rank}") for rank in (1, 0)]
    for node in nodes:
        node.finish()
    assert_agree(only_run(tmp_path), reference(), world_size=2)


def test_two_pods_whose_variables_count_nodes(spawn, tmp_path, reference):
    env = {"WORLD_SIZE": 2, "NPROC_PER_NODE": 2, "MASTER_ADDR": "127.0.0.1"}
    env["MASTER_PORT"] = free_port()
    for pod in [spawn(*TRAIN, *SMOOTH, RANK=rank, **env) for rank in (0, 1)]:
        pod.finish()
    assert_agree(only_run(tmp_path), reference(), world_size=4)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun(spawn, tmp_path, reference):
    local = ["--mca", "oob_tcp_if_include", "lo", "--allow-run-as-root", "--oversubscribe"]
    spawn("mpirun", *local, "-n", "2", *TRAIN, *SMOOTH).finish()
    assert_agree(only_run(tmp_path), reference(), world_size=2)


@pytest.mark.extended
def test_two_bare_deepspeed_commands_share_a_node(spawn, tmp_path):
    """Both default to port 29500."""
    pyramid = ["model=pyramidnet", "model.depth=8", "trainer.max_steps=2", "data.test_size=8"]
    commands = [
        spawn(*deepspeed(2), ROOT / "train.py", *pyramid, "run_dir=two", "trainer.device=cpu"),
        spawn(BIN / "deepspeed", ROOT / "train.py", "debug=dry_run", "run_dir=one"),
    ]
    for command, name in zip(commands, ("two", "one"), strict=True):
        command.finish()
        assert open_run(tmp_path / name).record["engine"] == "deepspeed"


def test_the_deepspeed_engine_needs_no_launcher(spawn, tmp_path, reference):
    spawn(*TRAIN, *SMOOTH, "dist=deepspeed", "engine.offload=true").finish()
    assert_agree(only_run(tmp_path), reference(), world_size=1, engine="deepspeed")


def test_without_slurm_it_says_so_and_runs_here(spawn, tmp_path, reference):
    command = spawn("env", f"PATH={BIN}", *TRAIN, *SMOOTH, "dist=slurm", "dist.nnodes=2")
    assert command.finish().count("no SLURM") == 1
    assert_agree(only_run(tmp_path), reference(), world_size=1)


@pytest.mark.extended
def test_doctor_checks_the_sum_beside_a_stranger_on_its_first_port(spawn):
    env = {"SUBMITIT_LOCAL_JOB_ID": str(free_port()), "SUBMITIT_LOCAL_NTASKS": "3"}
    first = candidate_ports(read_topology({**env, "SUBMITIT_LOCAL_GLOBALID": "0"}))[0]
    with socket.create_server(("127.0.0.1", first)):
        doctor = [*ANYRANK, "doctor", "trainer.device=cpu"]
        ranks = [spawn(*doctor, **env, SUBMITIT_LOCAL_GLOBALID=rank) for rank in range(3)]
        output = "".join(rank.finish() for rank in ranks)
    assert re.findall(r"rank (\d) of 3, local rank \1 of 3.* device cpu", output) == list("012")
    assert "sum to 3. OK" in output
    assert re.search(r"Bandwidth: [\d.]+ GB/s", output)


@pytest.mark.parametrize("node_rank", [0, 1])
def test_a_rank_that_never_connects_is_an_error_naming_the_address(spawn, node_rank):
    address = f"127.0.0.1:{free_port()}"
    options = ["dist.nnodes=2", f"dist.node_rank={node_rank}", f"dist.init_method=tcp://{address}"]
    output = spawn(*TRAIN, *SMALL, *options, "dist.timeout_s=1").finish(1, seconds=60)
    assert address in output
    assert "Traceback" not in output


def test_ranks_given_different_experiments_are_refused(spawn):
    shared = ["dist.nnodes=2", f"dist.init_method=tcp://127.0.0.1:{free_port()}"]
    nodes = [spawn(*TRAIN, *SMALL, *shared, f"dist.node_rank={n}", f"seed={n}") for n in (0, 1)]
    for node in nodes:
        assert "seed: 0 -> 1" in node.finish(2)


def test_a_mistake_under_a_launcher_is_shown_once(spawn):
    output = spawn(*torchrun("--nproc-per-node=3"), *SCRIPT, "trainer.batchsize=1").finish(
        "failure"
    )
    assert output.count("Did you mean trainer.batch_size?") == 1


@pytest.mark.extended
def test_the_example_loop_runs_on_a_mesh(spawn):
    script = [ROOT / "docs/examples/own_loop.py", "dist.pipeline_parallel=2"]
    output = spawn(*torchrun("--nproc-per-node=4"), *script).finish()
    firsts = dict(re.findall(r"\[rank (\d)\] first samples: (.*)", output))
    assert firsts["0"] == firsts["1"] != firsts["2"] == firsts["3"]
    assert sorted(re.findall(r"\[rank (\d)\] stage: (\d of 2)", output)) == [
        (str(rank), f"{rank % 2} of 2") for rank in range(4)
    ]
    assert float(re.search(r"final loss (\S+)", output)[1]) < 0.01


REPEATED_SETUPS = """
import os, sys, torch, torch.distributed as dist
from anyrank.general_util import dist_utils as utils
import deepspeed  # It sets variables of its own.
before = dict(os.environ), sys.excepthook
for setup, stages in [
    (utils.vanilla_torch_dist, 2),
    (utils.setup_deepspeed_distributed, 1),
    (utils.setup_slurm_distributed, 2),
    (utils.setup_deepspeed_distributed, 1),
]:
    with setup({"dist": {"pipeline_parallel": stages}, "trainer": {"device": "cpu"}}) as world:
        total = torch.tensor(world.rank + 1)
        (deepspeed.comm if stages == 1 else dist).all_reduce(total)
        assert (total, utils.get_pipeline_parallel_world_size()) == (3, stages)
    assert not dist.is_initialized() and utils.get_pipeline_parallel_world_size() == 1
    assert (dict(os.environ), sys.excepthook) == before
utils.print_rank_0("all four were torn down")
"""


@pytest.mark.extended
def test_setup_functions_leave_the_process_as_they_found_it(spawn, tmp_path):
    (tmp_path / "script.py").write_text(REPEATED_SETUPS)
    output = spawn(*torchrun("--nproc-per-node=2"), "script.py").finish()
    assert output.count("all four were torn down") == 1


def test_a_process_that_the_users_code_starts_is_no_rank(spawn):
    model = "model._target_=zoo.asks_a_child_for_its_place"
    assert spawn(*TRAIN, *SMOOTH, model, "dist.nproc=2").finish().count("child: none 1 False") == 2

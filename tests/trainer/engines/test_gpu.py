"""The CUDA and NCCL paths. `make test-gpu` runs them on a machine's own torch."""

import os
import shutil

import pytest
import torch
from rewinding import rewind

from anyrank.data import feed
from anyrank.general_util.errors import UserError
from anyrank.trainer import commands
from anyrank.trainer.storage.run_folder import open_run
from tests.plain import own
from tests.support import (
    ANYRANK,
    BIN,
    INTERRUPTED,
    NOISY,
    ROOT,
    SMOOTH,
    TRAIN,
    TRIPWIRE,
    USER_CODE,
    assert_agree,
    assert_identical,
    free_port,
    weights_of,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
CUDA = ["trainer.device=cuda", "trainer.deterministic=true"]
# CUDA has no deterministic backward pass for Smooth's adaptive pooling.
NET = [o for o in SMOOTH if not o.startswith("model")] + CUDA
NO_DROPOUT = [*SMOOTH, "+model.dropout=0.0", "tensor_plan.column=[6]", "tensor_plan.row=[9]"]
ENGINES = ["ddp", "data_parallel", "fsdp", "deepspeed", "deepspeed engine.zero_stage=3"]
FIRST_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


@pytest.fixture
def run(spawn):
    """Like `spawn`, but packages on PYTHONPATH stay in reach, and fp32 is not rounded to TF32."""
    paths = [str(USER_CODE), str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    shared = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "NVIDIA_TF32_OVERRIDE": 0}
    return lambda *command, **env: spawn(*command, **shared, **env)


def command(name):
    found = shutil.which(name, path=f"{BIN}{os.pathsep}{os.environ['PATH']}")
    assert found, f"{name} is not on PATH"
    return found


@pytest.mark.parametrize("precision", ["auto", "fp32", "tf32", "bf16", "fp16"])
def test_net_learns_in_each_precision(train, precision):
    run = train("trainer.device=cuda", f"trainer.precision={precision}", "trainer.plot=false")
    assert run.metrics["test/acc"] > 0.9
    assert {tensor.dtype for tensor in weights_of(run.path).values()} == {torch.float32}


@pytest.mark.parametrize("engine", ENGINES)
def test_each_engine_agrees_with_the_cpu(run, tmp_path, reference, engine):
    options = [*f"engine={engine}".split(), "trainer.device=cuda", "run_dir=run"]
    run(*TRAIN, *NO_DROPOUT, *options, **FIRST_GPU).finish()
    assert_agree(tmp_path / "run", reference(*NO_DROPOUT), world_size=1, engine=engine.split()[0])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("engine", ["data_parallel", "fsdp", "deepspeed"])
def test_each_engine_learns_in_half_precision(run, tmp_path, engine, precision):
    options = [f"engine={engine}", f"trainer.precision={precision}", "trainer.plot=false"]
    run(*TRAIN, *options, "trainer.device=cuda", "run_dir=run").finish()
    assert open_run(tmp_path / "run").metrics["test/acc"] > 0.9


def test_the_deepspeed_command_trains_on_the_gpu(run, tmp_path, reference):
    launcher = [command("deepspeed"), f"--master_port={free_port()}", ROOT / "train.py"]
    run(*launcher, *NO_DROPOUT, "trainer.device=cuda", "run_dir=run", **FIRST_GPU).finish()
    assert_agree(tmp_path / "run", reference(*NO_DROPOUT), world_size=1, engine="deepspeed")


@pytest.mark.parametrize("layout", ["engine=ddp", "dist.tensor_parallel=2"])
def test_two_ranks_share_one_gpu_over_gloo(run, tmp_path, reference, layout):
    launcher = [command("torchrun"), "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options = [layout, "trainer.device=cuda", "dist.backend=gloo", "run_dir=run"]
    launcher += ["--nproc-per-node=2", ROOT / "train.py"]
    run(*launcher, *NO_DROPOUT, *options, **FIRST_GPU).finish()
    assert_agree(tmp_path / "run", reference(*NO_DROPOUT), world_size=2)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "deepspeed"])
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=two_gpus)])
def test_batchnorm_sees_the_whole_batch_on_two_ranks(run, tmp_path, reference, engine, backend):
    config = [*NO_DROPOUT, "trainer.micro_batch_size=null"]
    options = [f"engine={engine}", "trainer.device=cuda", f"dist.backend={backend}", "dist.nproc=2"]
    run(*TRAIN, *config, *options, "run_dir=run", **FIRST_GPU if backend == "gloo" else {}).finish()
    assert_agree(tmp_path / "run", reference(*config), world_size=2, engine=engine)


def test_a_loss_that_depends_on_the_cut_is_refused(train):
    summed = ["task=custom", "task._target_=cuts.Variational", "+task.reduction=sum"]
    with pytest.raises(UserError, match="no mean over samples"):
        train(*own("Small", "Table", *summed, *CUDA))
    assert (
        train(*own("normed", "Table", *summed, "task.reduction=mean", *CUDA)).status == "finished"
    )


@pytest.mark.parametrize(
    "options",
    [
        ["task=custom", "task._target_=stateful.Margin", "optimizer.lr=0.01"],
        ["task=custom", "task._target_=stateful.Centred"],
        ["model._target_=cuts.Cooling"],
        ["model._target_=stateful.Halved", "freeze=[0.*]"],
    ],
    ids=["task", "loss", "attributes", "masters"],
)
def test_state_comes_back_on_the_device(train, tmp_path, options):
    config = own("Small", "Table", "trainer.checkpoint_every=2", *options, *CUDA)
    rewind(unbroken := train(*config).path, 2, tmp_path / "resumed")
    assert_identical(train(*config, f"run_dir={tmp_path / 'resumed'}").path, unbroken)
    assert commands.evaluate(unbroken, [], [], "final", None) == 0


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resuming_is_bit_identical(run, tmp_path, precision):
    config = [*TRAIN, *NET, *TRIPWIRE, "optimizer=adamw", f"trainer.precision={precision}"]
    unbroken = run(*config, "run_dir=unbroken")
    run(*config, "run_dir=run", TRIP="0 4 SIGTERM").finish(INTERRUPTED)
    run(*config, "run_dir=run").finish()
    unbroken.finish()
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def test_streamed_data_trains_as_data_on_the_device_does(train, reference, monkeypatch):
    on_device, in_process = reference(*NET), reference(*NOISY, *CUDA)
    assert_identical(train(*NOISY, *CUDA, "data.num_workers=2").path, in_process)
    monkeypatch.setattr(feed, "fits_on_device", lambda *_: False)
    assert_identical(train(*NET).path, on_device)


@pytest.mark.parametrize("mode", ["true", "reduce-overhead"])
def test_compiled_training_learns(train, mode):
    run = train("trainer.device=cuda", f"trainer.compile={mode}", "trainer.plot=false")
    assert run.metrics["test/acc"] > 0.9


@two_gpus
@pytest.mark.parametrize(
    ("layout", "engine"),
    [
        ("engine=ddp", "ddp"),
        ("engine=fsdp", "fsdp"),
        ("engine=deepspeed", "deepspeed"),
        ("dist.tensor_parallel=2", "ddp"),
        ("dist.pipeline_parallel=2", "pipeline"),
    ],
)
def test_two_gpus_agree_with_the_cpu(run, tmp_path, reference, layout, engine):
    run(*TRAIN, *NO_DROPOUT, "trainer.device=cuda", layout, "dist.nproc=2", "run_dir=run").finish()
    assert_agree(tmp_path / "run", reference(*NO_DROPOUT), world_size=2, engine=engine)


@two_gpus
def test_doctor_talks_over_nccl(run):
    assert "over nccl" in run(*ANYRANK, "doctor", "dist.nproc=2").finish()


@two_gpus
def test_a_frozen_rank_is_named_before_nccl_aborts_the_one_that_waits(run, tmp_path):
    options = ["dist.nproc=2", "dist.timeout_s=30", "run_dir=run"]
    output = run(*TRAIN, *NET, *TRIPWIRE, *options, TRIP="1 3 SIGSTOP").finish(1)
    assert "error: rank 1 on " in output
    assert (tmp_path / "run/stacks-rank0.txt").exists()

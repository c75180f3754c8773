"""The CUDA and NCCL paths. `make test-gpu` runs them on a machine's own torch."""

import os
import shutil

import pytest
import torch
from rewinding import rewind

from anyrank.data import batch_feed
from anyrank.general_util.errors import UserError
from tests import standin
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
    assert_agree,
    assert_identical,
    free_port,
    run_command,
    weights_of,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
two_gpus = pytest.mark.two_gpus
CUDA = ["trainer.device=cuda", "trainer.deterministic=true"]
# CUDA has no deterministic backward pass for Smooth's adaptive pooling.
NET = [o for o in SMOOTH if not o.startswith("model")] + CUDA
NO_DROPOUT = [*SMOOTH, "+model.dropout=0.0", "tensor_plan.column=[6]", "tensor_plan.row=[9]"]
LEARNING = ["trainer.device=cuda", "trainer.plot=false", "data.image_size=12", "data.test_size=200"]
LEARNING.append("trainer.max_steps=40")
LEARNT = 0.5  # Of ten classes. In fp32, those steps reach about 0.7.
ENGINES = ["ddp", "data_parallel", "fsdp", "deepspeed", "deepspeed engine.zero_stage=3"]
WHOLE_BATCH = [*NO_DROPOUT, "trainer.micro_batch_size=null"]  # As BatchNorm then sees it.
SHARING = ["ddp", "fsdp", "deepspeed"]
ON_GPU, EXACT = "trainer.device=cuda", {"NVIDIA_TF32_OVERRIDE": 0}
FIRST_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


@pytest.fixture
def run(spawn):
    """Like `spawn`, but fp32 is not rounded to TF32."""
    return lambda *command, **env: spawn(*command, **EXACT, **env)


def command(name):
    found = shutil.which(name, path=f"{BIN}{os.pathsep}{os.environ['PATH']}")
    assert found, f"{name} is not on PATH"
    return found


@pytest.mark.parametrize("precision", ["auto", "tf32", "bf16", "fp16"])
def test_net_learns_in_each_precision(train, precision):
    run = train(*LEARNING, f"trainer.precision={precision}")
    assert run.metrics["test/acc"] > LEARNT
    assert {tensor.dtype for tensor in weights_of(run.path).values()} == {torch.float32}


def test_each_engine_agrees_with_the_cpu(on_ranks, tmp_path, reference):
    jobs = {f"run{n}": [*NO_DROPOUT, *f"engine={e}".split(), ON_GPU] for n, e in enumerate(ENGINES)}
    assert on_ranks(1, jobs, **EXACT, **FIRST_GPU) == dict.fromkeys(jobs)
    for name, engine in zip(jobs, ENGINES, strict=True):
        assert_agree(
            tmp_path / name, reference(*NO_DROPOUT), world_size=1, engine=engine.split()[0]
        )


@pytest.mark.parametrize(
    ("engine", "precision"),
    [("data_parallel", "bf16"), *((engine, "fp16") for engine in ENGINES[2:])],
)
def test_each_engine_learns_in_half_precision(train, engine, precision):
    run = train(*LEARNING, *f"engine={engine}".split(), f"trainer.precision={precision}")
    assert run.metrics["test/acc"] > LEARNT


@pytest.mark.extended
def test_the_deepspeed_command_trains_on_the_gpu(run, tmp_path, reference):
    launcher = [command("deepspeed"), f"--master_port={free_port()}", ROOT / "train.py"]
    run(*launcher, *NO_DROPOUT, "trainer.device=cuda", "run_dir=run", **FIRST_GPU).finish()
    assert_agree(tmp_path / "run", reference(*NO_DROPOUT), world_size=1, engine="deepspeed")


def test_two_ranks_share_one_gpu_over_gloo(on_ranks, tmp_path, reference):
    layouts = {"whole": WHOLE_BATCH, "split": [*NO_DROPOUT, "dist.tensor_parallel=2"]}
    jobs = {name: [*own, ON_GPU, "dist.backend=gloo"] for name, own in layouts.items()}
    assert on_ranks(2, jobs, **EXACT, **FIRST_GPU) == dict.fromkeys(jobs)
    assert_agree(tmp_path / "whole", reference(*WHOLE_BATCH), world_size=2)
    assert_agree(tmp_path / "split", reference(*NO_DROPOUT), world_size=2)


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
    assert run_command("evaluate", unbroken) == 0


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
    monkeypatch.setattr(batch_feed, "fits_on_device", lambda *_: False)
    assert_identical(train(*NET).path, on_device)


@pytest.mark.real_gpu
@pytest.mark.parametrize("mode", ["true", "reduce-overhead"])
def test_compiled_training_learns(train, mode):
    run = train("trainer.device=cuda", f"trainer.compile={mode}", "trainer.plot=false")
    assert run.metrics["test/acc"] > 0.9


@two_gpus
def test_two_gpus_agree_with_the_cpu(on_ranks, tmp_path, reference):
    layouts = [
        *[(config, f"engine={e}", e) for config in (NO_DROPOUT, WHOLE_BATCH) for e in SHARING],
        (NO_DROPOUT, "dist.tensor_parallel=2", "ddp"),
        (NO_DROPOUT, "dist.pipeline_parallel=2", "pipeline"),
    ]
    jobs = {f"run{n}": [*config, layout, ON_GPU] for n, (config, layout, _) in enumerate(layouts)}
    assert on_ranks(2, jobs, **EXACT) == dict.fromkeys(jobs)
    for name, (config, _, engine) in zip(jobs, layouts, strict=True):
        assert_agree(tmp_path / name, reference(*config), world_size=2, engine=engine)


@two_gpus
def test_doctor_talks_over_nccl(run):
    backend = "cuda:gloo" if standin.IS_ACTIVE else "nccl"
    assert f"over {backend}" in run(*ANYRANK, "doctor", "dist.nproc=2").finish()


@two_gpus
@pytest.mark.real_gpu
def test_a_frozen_rank_is_named_before_nccl_aborts_the_one_that_waits(run, tmp_path):
    options = ["dist.nproc=2", "dist.timeout_s=30", "run_dir=run"]
    output = run(*TRAIN, *NET, *TRIPWIRE, *options, TRIP="1 3 SIGSTOP").finish(1)
    assert "error: rank 1 on " in output
    assert (tmp_path / "run/stacks-rank0.txt").exists()

"""The CUDA and NCCL paths."""

import pytest
import torch
import zoo

from anyrank.data import feed
from tests.support import (
    ANYRANK,
    NOISY,
    SMOOTH,
    TRAIN,
    TRIPWIRE,
    assert_agree,
    assert_identical,
    weights_of,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
CUDA = ["trainer.device=cuda", "trainer.deterministic=true"]
# CUDA has no deterministic backward pass for Smooth's adaptive pooling.
NET = [o for o in SMOOTH if not o.startswith("model")] + CUDA
NO_DROPOUT = [*SMOOTH, "+model.dropout=0.0"]


@pytest.mark.parametrize("precision", ["auto", "fp32", "tf32", "bf16", "fp16"])
def test_net_learns_in_each_precision(train, precision):
    run = train("trainer.device=cuda", f"trainer.precision={precision}")
    assert run.metrics["test/acc"] > 0.9
    assert {tensor.dtype for tensor in weights_of(run.path).values()} == {torch.float32}


@pytest.mark.parametrize(
    "engine", ["ddp", "data_parallel", "fsdp", "deepspeed", "deepspeed engine.zero_stage=3"]
)
def test_each_engine_agrees_with_the_cpu(spawn, tmp_path, reference, engine):
    options = [*f"engine={engine}".split(), "trainer.device=cuda", "run_dir=run"]
    spawn(*TRAIN, *NO_DROPOUT, *options, CUDA_VISIBLE_DEVICES=0).finish()
    assert_agree(tmp_path / "run", reference(*NO_DROPOUT), world_size=1, engine=engine.split()[0])


def test_resuming_is_bit_identical(train, reference, tmp_path, monkeypatch):
    config = [*NET, *TRIPWIRE, "optimizer=adamw"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("TRIP", "0 4 SIGTERM")
        patch.setattr(zoo, "_training_calls", 0)
        train(*config)
    assert_identical(train(*config, f"run_dir={tmp_path / 'run0'}").path, reference(*config))


def test_streamed_data_trains_as_data_on_the_device_does(train, reference, monkeypatch):
    on_device, in_process = reference(*NET), reference(*NOISY, *CUDA)
    assert_identical(train(*NOISY, *CUDA, "data.num_workers=2").path, in_process)
    monkeypatch.setattr(feed, "fits_on_device", lambda *_: False)
    assert_identical(train(*NET).path, on_device)


@pytest.mark.parametrize("mode", ["true", "reduce-overhead"])
def test_compiled_training_learns(train, mode):
    assert train("trainer.device=cuda", f"trainer.compile={mode}").metrics["test/acc"] > 0.9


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
def test_two_gpus_agree_with_the_cpu(spawn, tmp_path, reference, layout, engine):
    options = ["tensor_plan.column=[6]", "tensor_plan.row=[9]", "trainer.device=cuda"]
    spawn(*TRAIN, *NO_DROPOUT, *options, layout, "dist.nproc=2", "run_dir=run").finish()
    assert_agree(tmp_path / "run", reference(*NO_DROPOUT), world_size=2, engine=engine)


@two_gpus
def test_doctor_talks_over_nccl(spawn):
    assert "over nccl" in spawn(*ANYRANK, "doctor", "dist.nproc=2").finish()

"""Sharded engines gather in half precision and compile, and train as DDP does."""

import pytest
import torch

from anyrank.trainer.runs.stored_run import open_run
from tests.plain import ENGINES, own
from tests.support import assert_agree, extended, weights_of

pytestmark = pytest.mark.slow
TOKENS = [f"data.{split}._target_=on_device.tokens" for split in ("train", "test")]
TOKENS += ["+data.train.size=41", "+data.test.size=9"]
# DeepSpeed would keep parameters of this size whole.
ZERO = [*ENGINES["zero3"], "+engine.config.zero_optimization.stage3_param_persistence_threshold=0"]


@pytest.mark.parametrize("kinds", ["routed recomputed", extended("convolving spectral")])
def test_bf16_trains_as_under_ddp_and_evaluates_in_fp32(on_ranks, train, tmp_path, kinds):
    models = {
        "routed": ["model._target_=on_device.Routed", *TOKENS],
        "convolving": ["model._target_=on_device.wide", "+model={width:8,depth:2,convolves:true}"],
        "spectral": ["model._target_=cuts.spectral"],
    }
    models["recomputed"] = [*models["convolving"], "trainer.activation_checkpointing=true"]
    configs = {n: own("Small", "Table", "trainer.precision=bf16", *m) for n, m in models.items()}
    engines = {"ddp": [], "fsdp": ENGINES["fsdp"], "zero": ZERO}
    jobs = {f"{n}-{e}": [*configs[n], *engines[e]] for n in kinds.split() for e in engines}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for name in (name for name in jobs if not name.endswith("ddp")):
        kind, folder = name.partition("-")[0], tmp_path / name
        expected = weights_of(tmp_path / f"{kind}-ddp")
        # Only an embedding's rows, and the layer outside autocast, are rounded where DDP's are not.
        tolerance = 2e-3 if kind == "routed" or name.endswith("zero") else 1e-6
        torch.testing.assert_close(weights_of(folder), expected, atol=tolerance, rtol=0)
        frozen = [f"init_from={folder}", "optimizer.lr=0", "trainer.skip_steps=[1,2,3]"]
        in_fp32 = train(*configs[kind], *frozen, "trainer.precision=fp32").metrics["test/loss"]
        assert open_run(folder).metrics["test/loss"] == pytest.approx(in_fp32, rel=1e-6)


@pytest.mark.parametrize("generates_code", [extended(False), extended(True)])
def test_compiling_combines_with_fsdp_and_recomputing(
    on_ranks, reference, tmp_path, generates_code
):
    blocks = own("Small", "Table", "model._target_=on_device.Transformer", *TOKENS)
    normed = own("normed", "Table", "trainer.micro_batch_size=6")
    recomputing = ["trainer.activation_checkpointing=true"]
    variants = {
        "fsdp": (blocks, ["engine=fsdp"]),
        "both": (blocks, ["engine=fsdp", *recomputing]),
        "normed": (normed, recomputing),
    }
    compiling = [
        "trainer.compile=true",
        *([] if generates_code else ["imports=[without_inductor]"]),
    ]
    jobs = {name: [*config, *more, *compiling] for name, (config, more) in variants.items()}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for name, (config, _) in variants.items():
        engine = "ddp" if name == "normed" else "fsdp"
        assert_agree(tmp_path / name, reference(*config), world_size=2, engine=engine)
    assert generates_code or int((tmp_path / "graphs").read_text()) > 0

import random
from functools import partial

import large
import psutil
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from anyrank.general_util.accelerator import CPU
from anyrank.trainer.loop.build_model import NeedsWeights, build_hollow, is_blank
from tests.support import SMALL, assert_agree, assert_identical, extended, weights_of


def transformer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, batch_first=True), 2)
    for parameter in model.parameters():
        if parameter.dim() == 2:
            nn.init.orthogonal_(parameter)
    return model.to(torch.bfloat16)


@pytest.mark.parametrize("build", [partial(large.Wide, 144, 10), transformer])
def test_a_hollow_model_differs_only_in_its_large_weights(build):
    def built(function):
        CPU.seed_everything(3)
        model = function()
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        return tensors, getattr(model, "order", None), torch.rand(1).item(), random.random()

    (hollow, *draws), (whole, *wanted) = built(partial(build_hollow, build)), built(build)
    assert draws == wanted
    assert [(n, t.shape, t.dtype) for n, t in hollow.items()] == [
        (n, t.shape, t.dtype) for n, t in whole.items()
    ]
    for name, tensor in hollow.items():
        assert is_blank(tensor) if tensor.numel() >= 2**16 else torch.equal(tensor, whole[name])


def test_a_hollow_model_never_holds_its_weights():
    sizes = []

    def layer():
        sizes.append(psutil.Process().memory_info().rss)
        return nn.Linear(1024, 1024)

    build_hollow(lambda: nn.Sequential(*(layer() for _ in range(50))))
    assert max(sizes) - sizes[1] < 50 * 2**20  # Of 200 MiB.


@pytest.mark.parametrize("quirk", ["reads", "numpy", "keeps"])
def test_a_constructor_that_needs_its_weights_is_noticed(quirk):
    with pytest.raises(NeedsWeights):
        build_hollow(partial(large.Wide, 144, 10, quirk))


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [extended("new run"), extended("skip half pickle reads lazy")])
def test_sharded_runs_start_as_one_rank_does(on_ranks, train, tmp_path, chosen):
    common = [
        *SMALL,
        "model=custom",
        "model._target_=large.Wide",
        "+model.depth=2",
        "optimizer=sgd",
    ]
    common += [
        "task=custom",
        "task._target_=large.Taught",
        "optimizer.lr=0.001",
        "data.test_size=5",
    ]
    common += ["trainer.max_steps=2", "trainer.checkpoint_every=1", "trainer.keep_checkpoints=2"]
    source = train(*common, "seed=5").path
    halved = {name: value.bfloat16() for name, value in weights_of(source).items()}
    save_file(halved, tmp_path / "half.safetensors")
    torch.save(weights_of(source), tmp_path / "pickle.pt")
    cases = {
        "new": [],
        "run": [f"init_from={source}"],
        "skip": [f"init_from={source}/checkpoints/step-000000001", "init_skip=[first.*]"],
        "half": [f"init_from={tmp_path}/half.safetensors"],
        "pickle": [f"init_from={tmp_path}/pickle.pt"],
        "reads": ["+model.quirk=reads"],
        "lazy": ["+model.quirk=lazy"],
    }
    cases = {name: cases[name] for name in chosen.split()}
    jobs = {name: [*common, *case, "engine=fsdp"] for name, case in cases.items()}
    jobs["still"] = [*common, "engine=fsdp", "optimizer.lr=0"]
    if "new" in cases:
        zero = ["engine=deepspeed", "engine.zero_stage=3"]
        jobs |= {f"zero-{name}": [*common, *case, *zero] for name, case in cases.items()}
    else:
        jobs["omits"] = [*common, "engine=fsdp", "+model.quirk=omits", "freeze=[first.*]"]
    resumed = [name for name in ("new", "reads", "omits", "zero-new") if name in jobs]
    jobs |= {f"{name}-again": [f"from={name}:1", *jobs[name]] for name in resumed}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)

    for name, case in cases.items():
        reference = train(*common, *case).path
        assert_agree(tmp_path / name, reference, world_size=2, engine="fsdp")
        if f"zero-{name}" in jobs:
            assert_agree(tmp_path / f"zero-{name}", reference, world_size=2, engine="deepspeed")
    for name in resumed:
        assert_identical(tmp_path / f"{name}-again", tmp_path / name)
    initial = weights_of(train(*common, "optimizer.lr=0").path)
    torch.testing.assert_close(weights_of(tmp_path / "still"), initial, atol=0, rtol=0)

import pytest
import torch

from anyrank.general_util import compat
from anyrank.general_util.accelerator import accelerator_of
from anyrank.trainer.config.schema import (
    DistSettings,
    Settings,
    TrainerSettings,
    default_micro_batch_size,
)
from anyrank.trainer.loop import auto
from anyrank.trainer.loop.auto import ModelFacts, choose_layout, choose_precision
from tests.support import REGRESSION, SMALL


@pytest.mark.parametrize(
    ("device", "cpu_has_bf16", "cuda_major", "precision", "layout"),
    [
        ("cpu", False, None, "fp32", "channels_last"),
        ("cpu", True, None, "bf16", "channels_last"),
        ("cuda", False, 9, "bf16", "channels_last"),
        ("cuda", True, 7, "fp16", "channels_last"),
        ("cuda", True, 6, "fp32", "contiguous"),
        ("mps", True, None, "fp32", "contiguous"),
    ],
)
def test_auto_suits_the_hardware_and_leaves_tiny_models_in_fp32(
    monkeypatch, device, cpu_has_bf16, cuda_major, precision, layout
):
    monkeypatch.setattr(compat, "cpu_has_bf16", lambda: cpu_has_bf16)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (cuda_major, 0))
    hardware = accelerator_of(torch.device(device))
    net, regression = ModelFacts(12 * 10**6, True, None), ModelFacts(2, False, None)
    assert choose_precision(hardware, net, 64) == precision
    assert choose_layout(hardware, net, precision) == layout
    assert choose_precision(hardware, regression, 32) == "fp32"
    assert choose_precision(hardware, ModelFacts(10**9, True, "it fails"), 64) == "fp32"
    assert choose_layout(hardware, regression, "fp32") == "contiguous"


def test_default_micro_batches():
    bitwise = Settings(trainer=TrainerSettings(bitwise=True))
    assert default_micro_batch_size(Settings(), 3) == 22
    assert default_micro_batch_size(Settings(dist=DistSettings(pipeline_parallel=2)), 2) == 8
    assert {default_micro_batch_size(bitwise, ranks) for ranks in (1, 2, 3)} == {16}


def test_auto_takes_half_precision_only_for_classifiers_that_run_in_it(train, monkeypatch):
    monkeypatch.setattr(compat, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(auto, "_MIN_WORK_FOR_HALF", 0)
    scattering = [*SMALL, "model=custom", "model._target_=zoo.Scattering"]
    for overrides, precision in ((SMALL, "bf16"), (scattering, "fp32"), (REGRESSION, "fp32")):
        run = train(*overrides, "trainer.precision=auto")
        assert run.record["choices"]["precision"] == precision
    with pytest.raises(RuntimeError, match=r"Try trainer\.precision=fp32"):
        train(*scattering, "trainer.precision=bf16")


def strided(stride, in_channels, num_classes):
    layers = torch.nn.AdaptiveAvgPool2d(2), torch.nn.Conv2d(in_channels, num_classes, 3, stride, 1)
    return torch.nn.Sequential(*layers, torch.nn.Flatten())


@pytest.mark.parametrize(("stride", "precision"), [(2, "bf16"), (3, "fp32")])
def test_auto_avoids_bf16_where_a_convolutions_gradient_would_be_garbage(
    train, monkeypatch, stride, precision
):
    monkeypatch.setattr(compat, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(auto, "_MIN_WORK_FOR_HALF", 0)
    model = ["model=custom", f"model._target_={__name__}.strided", f"+model.stride={stride}"]
    run = train(*SMALL, *model, "trainer.precision=auto", "trainer.device=cpu")
    assert run.record["choices"]["precision"] == precision

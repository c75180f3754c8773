import pytest

from anyrank.trainer.builders import auto, parts
from anyrank.trainer.builders.auto import Hardware, Workload, choose_layout, choose_precision
from anyrank.trainer.config.batches import default_micro_batch_size
from anyrank.trainer.config.schema import DistSettings, Settings, TrainerSettings
from tests.support import REGRESSION, SMALL


@pytest.mark.parametrize(
    ("hardware", "precision", "layout"),
    [
        (Hardware("cpu"), "fp32", "channels_last"),
        (Hardware("cpu", cpu_has_bf16=True), "bf16", "channels_last"),
        (Hardware("cuda", 9), "bf16", "channels_last"),
        (Hardware("cuda", 7), "fp16", "channels_last"),
        (Hardware("cuda", 6), "fp32", "contiguous"),
    ],
)
def test_auto_suits_the_hardware_and_leaves_tiny_models_in_fp32(hardware, precision, layout):
    net, regression = Workload(12 * 10**6, True, True), Workload(2, False, True)
    assert choose_precision(hardware, net, 64) == precision
    assert choose_layout(hardware, net, precision) == layout
    assert choose_precision(hardware, regression, 32) == "fp32"
    assert choose_precision(hardware, Workload(10**9, True, False), 64) == "fp32"
    assert choose_layout(hardware, regression, "fp32") == "contiguous"


def test_default_micro_batches():
    bitwise = Settings(trainer=TrainerSettings(bitwise=True))
    assert default_micro_batch_size(Settings(), 3) == 22
    assert default_micro_batch_size(Settings(dist=DistSettings(pipeline_parallel=2)), 2) == 8
    assert {default_micro_batch_size(bitwise, ranks) for ranks in (1, 2, 3)} == {16}


def test_auto_takes_half_precision_only_for_classifiers_that_run_in_it(train, monkeypatch):
    monkeypatch.setattr(parts, "describe_hardware", lambda _: auto.Hardware("cpu", 0, True))
    monkeypatch.setattr(auto, "_MIN_WORK_FOR_HALF", 0)
    scattering = [*SMALL, "model=custom", "model._target_=zoo.Scattering"]
    for overrides, precision in ((SMALL, "bf16"), (scattering, "fp32"), (REGRESSION, "fp32")):
        run = train(*overrides, "trainer.precision=auto")
        assert run.record["choices"]["precision"] == precision
    with pytest.raises(RuntimeError, match=r"Try trainer\.precision=fp32"):
        train(*scattering, "trainer.precision=bf16")

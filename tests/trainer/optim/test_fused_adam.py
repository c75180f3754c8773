import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support import SMOOTH, assert_identical


@pytest.mark.parametrize("name", ["AdamW", "Adam"])
def test_adams_kernel_gives_the_optimizers_bits_and_yields_to_hooks(train, monkeypatch, name):
    config = [*SMOOTH, "optimizer=adamw", f"optimizer._target_=torch.optim.{name}"]
    kind = getattr(torch.optim, name)
    steps, ordinary = [], kind._init_group

    def counting(*arguments):
        steps.append(1)
        return ordinary(*arguments)

    monkeypatch.setattr(kind, "_init_group", counting)
    direct = train(*config)
    assert len(steps) == 1
    hooked = []
    with register_optimizer_step_post_hook(lambda *_: hooked.append(1)):
        assert_identical(direct.path, train(*config).path)
    assert len(hooked) == 5

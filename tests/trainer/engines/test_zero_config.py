import pytest

from anyrank.general_util.errors import UserError
from anyrank.trainer.config.schema import EngineSettings, Settings
from anyrank.trainer.engines.zero_config import deepspeed_config


def test_deepspeed_settings_are_merged_and_conflicts_named():
    def merged(**extra):
        return deepspeed_config(Settings(engine=EngineSettings("deepspeed", config=extra)), "fp32")

    assert merged()["gradient_clipping"] == 0
    harmless = {"fp16": {"enabled": False, "loss_scale": 0}, "train_batch_size": "auto"}
    zero = merged(**harmless, zero_optimization={"stage": 2, "overlap_comm": True})
    assert zero["zero_optimization"]["overlap_comm"]
    assert "train_batch_size" not in zero
    for conflict, fix in [
        ({"zero_optimization": {"stage": 3}}, "engine.zero_stage"),
        ({"bf16": {"enabled": True}}, "trainer.precision"),
        ({"optimizer": {"type": "Adam"}}, "optimizer="),
        ({"gradient_clipping": 1.0}, "trainer.clip_grad_norm"),
    ]:
        with pytest.raises(UserError, match=fix):
            merged(**conflict)

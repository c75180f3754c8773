import json
import re
import shlex
from contextlib import nullcontext

import pytest
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from anyrank.general_util.errors import UserError
from anyrank.trainer.config.checks import check_config
from anyrank.trainer.config.compose import Composer
from anyrank.trainer.engines.zero import deepspeed_config
from tests.support import config_of

AUTOMATIC = {
    "train_batch_size": "auto",
    "gradient_accumulation_steps": 1,
    "fp16": {"enabled": "auto", "initial_scale_power": 12},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "reduce_bucket_size": "auto",
        "prefetch_bucket_size": 5e8,
    },
}


@pytest.fixture
def using(tmp_path):
    """The overrides for a DeepSpeed file with this content."""

    def write(content):
        raw = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "ds config.json").write_bytes(raw)
        return ["engine=deepspeed", f"engine.config_file={tmp_path / 'ds config.json'}"]

    return write


def merged(*overrides):
    return deepspeed_config(check_config(config_of(*overrides)), "fp32")


def test_auto_means_anyranks_value_and_what_is_replaced_is_logged(using, capsys):
    config = merged(*using(AUTOMATIC))
    zero = DeepSpeedZeroConfig(**config["zero_optimization"])
    assert (zero.stage, zero.prefetch_bucket_size, zero.reduce_bucket_size) == (3, 5 * 10**8, 2**23)
    assert (zero.offload_optimizer.device, zero.offload_optimizer.pin_memory) == ("cpu", True)
    assert config["gradient_clipping"] == 0
    assert not {"optimizer", "scheduler", "fp16", "train_batch_size"} & config.keys()
    logged = capsys.readouterr().out
    assert "anyrank's optimizer takes the place of DeepSpeed's optimizer.type=\"AdamW\"" in logged
    assert "fp16.initial_scale_power=12" in logged


def test_stage_and_offload_are_adopted_unless_the_command_line_sets_them(using, capsys):
    def adopted(config):
        return config["engine"]["zero_stage"], config["engine"]["offload"]

    file = using(AUTOMATIC)
    assert adopted(config_of(*file)) == (3, True)
    assert adopted(config_of(*file, "engine.zero_stage=0")) == (0, False)
    own = [*file, "engine.zero_stage=2", "engine.offload=false"]
    assert adopted(Composer().amend(config_of(*own), ["trainer.max_epochs=9"])) == (2, False)
    assert adopted(Composer().amend(config_of(), file)) == (3, True)
    zero = DeepSpeedZeroConfig(**merged(*own)["zero_optimization"])
    assert (zero.stage, zero.offload_optimizer) == (2, None)
    assert "zero_optimization.stage=3" in capsys.readouterr().out
    old_names = {"zero_optimization": {"stage": 1, "cpu_offload": True, "overlap_comm": True}}
    assert adopted(config_of(*using(old_names))) == (1, True)
    assert (
        not {"cpu_offload", "overlap_comm"} & merged(*using(old_names))["zero_optimization"].keys()
    )


@pytest.mark.parametrize(
    ("key", "refusal"),
    [
        ("gradient_cliping", "Did you mean gradient_clipping"),
        ("max_norm", "Remove it"),
        ("wall_clock_breakdwn", "Did you mean wall_clock_breakdown"),
        ("_comment", None),
    ],
)
def test_a_key_that_deepspeed_ignores_is_refused_unless_it_is_harmless(using, key, refusal):
    config = merged(*using({key: 1}))
    DeepSpeedConfig(config)
    with pytest.raises(UserError, match=refusal) if refusal else nullcontext():
        config.check_ignored_keys()


def test_the_files_precision_is_taken_where_anyranks_is_auto(using):
    assert config_of(*using({"bf16": {"enabled": True}}))["trainer"]["precision"] == "bf16"


def test_all_conflicts_are_listed_with_overrides_that_end_them(using):
    content = {
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "Adam", "params": {"lr": 3e-4, "betas": [0.8, 0.99]}},
    }
    overrides = [*using(content), "trainer.precision=fp32"]
    with pytest.raises(UserError) as caught:
        check_config(config_of(*overrides))
    fixes = re.findall(r"^  .* is .*: (.*)$", str(caught.value), re.M)
    assert len(fixes) == 7
    settings = check_config(config_of(*overrides, *shlex.split(" ".join(fixes))))
    trainer, optimizer = settings.trainer, settings.optimizer
    assert (trainer.batch_size, trainer.micro_batch_size, trainer.clip_grad_norm) == (16, 4, 1)
    assert (optimizer["name"], optimizer["lr"], optimizer["betas"]) == ("adamw", 3e-4, [0.8, 0.99])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_with_comments_from_windows_is_read(using, encoding):
    text = '{\r\n  // Shard less.\r\n  "zero_optimization": {"stage": 1,},\r\n}\r\n'
    assert merged(*using(text.encode(encoding)))["zero_optimization"]["stage"] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1', "cannot read"),
        (b"", "no JSON object"),
        (b'{"a": 1, "a": 2}', "sets a twice"),
        pytest.param(b'{"a":' * 10**4, "cannot read", id="deep"),
        ({"zero_optimization": {"stage": 4}}, "from 0 to 3"),
        ({"zero_optimization": 2}, "must be a JSON object"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "CPU memory only"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}, "warmup_steps=9"),
        ({"tensor_parallel": {"autotp_size": 2}}, "dist.tensor_parallel=2"),
    ],
)
def test_a_file_that_cannot_be_followed_names_its_cause(using, content, message):
    with pytest.raises(UserError, match=message):
        merged(*using(content))

"""DeepSpeed's JSON config: anyrank's own keys, and the user's beside them."""

import json
from pathlib import Path
from typing import Any

from ...general_util.errors import UserError
from ..config.identity import flatten, is_within
from ..config.schema import Node, Settings

_MAX_FILE_BYTES = 2**20
# DeepSpeed's keys that anyrank decides, and the setting that decides each.
_OWNERS = {
    "train_batch_size": "trainer.batch_size",
    "train_micro_batch_size_per_gpu": "trainer.micro_batch_size",
    "gradient_accumulation_steps": "trainer.micro_batch_size",
    "managed_gradient_accumulation": "trainer.micro_batch_size",
    "gradient_clipping": "trainer.clip_grad_norm",
    "optimizer": "optimizer=",
    "zero_allow_untested_optimizer": "optimizer=",
    "zero_force_ds_cpu_optimizer": "optimizer=",
    "scheduler": "scheduler=",
    "fp16": "trainer.precision",
    "bf16": "trainer.precision",
    "bfloat16": "trainer.precision",
    "amp": "trainer.precision",
    "torch_autocast": "trainer.precision",
    "zero_optimization.stage": "engine.zero_stage",
    "zero_optimization.offload_optimizer.device": "engine.offload",
    "zero_optimization.offload_param.device": "engine.offload",
    "zero_optimization.cpu_offload": "engine.offload",
    "tensor_parallel": "dist.tensor_parallel",
    "pipeline": "dist.pipeline_parallel",
}


class WatchedConfig(dict[str, Any]):
    """Notes which keys are asked for, since DeepSpeed passes over unknown ones in silence."""

    def __init__(self, content: Node) -> None:
        super().__init__(content)
        self.asked: set[str] = set()

    def __contains__(self, key: Any) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is get)


def deepspeed_config(settings: Settings, precision: str) -> WatchedConfig:
    engine = settings.engine
    zero: Node = {"stage": engine.zero_stage}
    # The default buckets of 500 million values would outweigh most models' whole state.
    zero |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 2**23)
    if engine.zero_stage == 3:
        zero |= {"stage3_prefetch_bucket_size": 2**23, "stage3_max_reuse_distance": 2**24}
        zero |= {"sub_group_size": 2**24}
    if engine.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if engine.offload and engine.zero_stage == 3:
        zero["offload_param"] = {"device": "cpu"}
    config: Node = {
        # anyrank cuts the batches, weighs the losses and says when to step.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": settings.trainer.clip_grad_norm or 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
    if precision in ("bf16", "fp16"):
        config["torch_autocast"] = {
            "enabled": True,
            "dtype": "bfloat16" if precision == "bf16" else "float16",
            "lower_precision_safe_modules": [],
        }
    ours = flatten(config)
    sources = {engine.config_file: _read(engine.config_file), "engine.config": engine.config or {}}
    for source, extra in sources.items():
        for key, value in flatten(extra).items():
            owner = next((_OWNERS[name] for name in _OWNERS if is_within(key, name)), None)
            switched_off = key not in ours and value in (False, "none")
            agrees = ours.get(key) == value and key != "train_micro_batch_size_per_gpu"
            if value == "auto" or (owner and (agrees or switched_off)):
                continue
            if owner:
                raise UserError(
                    f"{source} sets DeepSpeed's {key} to {json.dumps(value)}, which anyrank sets "
                    f"itself.\nRemove it there, and use {owner}"
                )
            _put(config, key, value)
    return WatchedConfig(config)


def _put(config: Node, key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        config = config.setdefault(parent, {})
    config[name] = value


def _read(name: str | None) -> Node:
    if name is None:
        return {}
    try:
        if Path(name).stat().st_size > _MAX_FILE_BYTES:
            raise ValueError("it is over 1 MiB")
        content = json.loads(Path(name).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read engine.config_file={name} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"engine.config_file={name} must hold a JSON object.")
    return content

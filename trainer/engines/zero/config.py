"""DeepSpeed's JSON config: anyrank's own keys, and the user's beside them."""

import json
from typing import Any

from ....general_util.errors import UserError
from ....general_util.logger import get_child_logger
from ...config.deepspeed_file import OFFLOADS, OWNERS, checked_settings
from ...config.identity import flatten, is_within
from ...config.schema import Node, Settings

log = get_child_logger("deepspeed")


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
    _add_users_settings(config, checked_settings(settings))
    return WatchedConfig(config)


def _add_users_settings(config: Node, theirs: Node) -> None:
    ours, zero = flatten(config), config["zero_optimization"]
    unused = [name for name in OFFLOADS if f"{name}.device" not in ours]
    replaced: dict[str, list[str]] = {}
    for key, value in theirs.items():
        owner = next((OWNERS[name] for name in OWNERS if is_within(key, name)), None)
        owner = "engine.offload" if is_within(key, *unused) else owner
        if key == "zero_optimization.overlap_comm" and value and zero["stage"] < 2:
            owner = "gradient accumulation"  # Below stage 2, DeepSpeed cannot combine the two.
        if owner is None:
            # Stage 3's keys have a second spelling, and DeepSpeed refuses to get both.
            zero.pop(key.replace("zero_optimization.", "stage3_"), None)
            _put(config, key, value)
        elif ours.get(key, "none") != value:
            replaced.setdefault(owner, []).append(f"{key}={json.dumps(value)}")
    for owner, values in replaced.items():
        log.info(f"anyrank's {owner} takes the place of DeepSpeed's {', '.join(values)}.")


def _put(config: Node, key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        config = config.setdefault(parent, {})
        if not isinstance(config, dict):
            raise UserError(f"DeepSpeed's {parent} is a single value.\nRemove {key}.")
    if isinstance(config.get(name), dict):
        raise UserError(f"DeepSpeed's {key} must be a JSON object, not {value!r}.\nChange it.")
    config[name] = value

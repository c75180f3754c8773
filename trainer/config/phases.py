"""What `phases` may hold, and what it combines with."""

import re

from ...general_util.errors import UserError
from .schema import Node, Settings

_NAME = re.compile(r"(?!ema_)[A-Za-z]\w{0,63}", re.ASCII)
_MAX_PHASES = 64

NAME_A_METRIC = (
    "With phases, the loss is the mean of theirs, which may oppose each other. Name one of the "
    "task's values in optimized_metric, or val/loss if that mean does measure the model."
)


def check_phases(settings: Settings) -> None:
    if settings.phases is None:
        return
    if not 0 < len(settings.phases) <= _MAX_PHASES:
        raise UserError(f"phases must have 1 to {_MAX_PHASES} entries.\nWrite null for none.")
    names = [phase.name for phase in settings.phases]
    for number, phase in enumerate(settings.phases):
        key = f"phases[{number}]"
        if not _NAME.fullmatch(phase.name):
            raise UserError(
                f"{key}.name is {phase.name!r}, which cannot be part of a metric's key.\nGive it a "
                "name of letters, digits and underscores that does not begin with ema_."
            )
        if phase.name in names[:number]:
            raise UserError(f"two phases have the name {phase.name}.\nRename one, or use repeat.")
        if not phase.match:
            raise UserError(
                f'{key} selects no parameters.\nGive it patterns, as in match: ["{phase.name}.*"]'
            )
        if phase.optimizer is not None and "_target_" not in phase.optimizer:
            raise UserError(
                f"{key}.optimizer names no class.\nAdd a _target_, such as torch.optim.Adam."
            )
    if obstacle := obstacle_to(settings, "ddp", "fsdp"):
        raise UserError(
            f"phases does not combine with {obstacle}.\n"
            "Use engine=ddp or fsdp, without tensor parallelism."
        )


def obstacle_to(settings: Settings, *engines: str) -> str | None:
    """What stands in the way of a feature that needs one of these engines, and whole layers."""
    if settings.engine_name not in engines:
        return f"engine={settings.engine_name}"
    return "dist.tensor_parallel" if settings.dist.tensor_parallel > 1 else None


def stored_part(config: Node) -> list[tuple[object, ...]]:
    """What a fork cannot change of the phases, since their optimizers' state depends on it."""

    def of_optimizer(node: Node) -> Node:
        # Other optimizers' settings come back from the checkpoint, with their counters.
        is_torchs = str(node["_target_"]).startswith("torch.optim.")
        return {k: node[k] for k in node if k == "_target_" or not (is_torchs or k == "lr")}

    return [
        (phase["name"], phase["match"], of_optimizer(phase.get("optimizer") or config["optimizer"]))
        for phase in config.get("phases") or []
    ]

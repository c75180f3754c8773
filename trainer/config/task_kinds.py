"""Which built-in task a config names."""

from .schema import Node

_BUILT_IN = "anyrank.trainer.tasks."


def task_kind(node: Node) -> str:
    """A built-in task's name, "auto" or "custom". The node's own `name` is only a label."""
    target = str(node.get("_target_", f"{_BUILT_IN}auto"))
    return target.removeprefix(_BUILT_IN) if target.startswith(_BUILT_IN) else "custom"

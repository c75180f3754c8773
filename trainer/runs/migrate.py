"""Bringing a stored run into today's form. No other code asks how old a run is.

What an old run needs is written as ordinary config values and recorded choices. That happens in
memory, each time the run is opened, until an attempt saves the result under today's version.
"""

from ..config.data_sources import NO_AUGMENTATION
from ..config.schema import Node
from .record import Record

_MOVED_TARGETS = {
    "anyrank.trainer.weights.huggingface.load": "anyrank.trainer.loop.huggingface.load",
    "anyrank.trainer.loggers.tensorboard.TensorBoard": "anyrank.trainer.loggers.TensorBoard",
}


def migrate(record: Record, config: Node) -> None:
    """Changes both as they were read. Doing it twice changes nothing more."""
    # Another program's run.json and config.yaml are refused later, by name.
    has_groups = all(isinstance(config.get(group), dict) for group in ("model", "data", "trainer"))
    if has_groups and record.format_version < 4:
        _to_format_4(record, config)


def _to_format_4(record: Record, config: Node) -> None:
    _move_targets(config)
    if record.status == "finished":
        record.final_step = record.step
    # The mean of the phases' losses chose the best step.
    if config.get("phases") and not config.get("optimized_metric"):
        config["optimized_metric"] = record.optimized_metric
    # A transform silently replaced these.
    if (config["data"].get("transform") or {}).get("_target_"):
        for key in NO_AUGMENTATION.keys() & config["data"].keys():
            config["data"][key] = NO_AUGMENTATION[key]
    if record.data:
        record.data.setdefault("cuts_by_content", False)
    if record.init_sha256:
        record.files = {"init_from": {"path": config["init_from"], "sha256": record.init_sha256}}
        record.init_sha256 = None
    if config["trainer"].get("patience"):
        config["trainer"].setdefault("final_weights", "last")
    if text := (record.data or {}).get("text"):
        began = record.attempts[0].get("started", "")[:10] if record.attempts else None
        text.setdefault("date", began or None)
        text.setdefault("turn_weights", False)
        text.setdefault("splits_by_file_name", False)


def _move_targets(node: Node) -> None:
    if moved := _MOVED_TARGETS.get(str(node.get("_target_"))):
        node["_target_"] = moved
    for child in node.values():
        if isinstance(child, dict):
            _move_targets(child)

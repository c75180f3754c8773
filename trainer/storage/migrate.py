"""Bringing a stored run into today's form. No other code asks how old a run is.

What an old run needs is written as ordinary config values and recorded choices. That happens in
memory, each time the run is opened, until an attempt saves the result under today's version.
"""

from ..config.schema import Node
from .record import Record


def migrate(record: Record, config: Node) -> None:
    """Changes both as they were read. Doing it twice changes nothing more."""
    # Another program's run.json and config.yaml are refused later, by name.
    has_groups = all(isinstance(config.get(group), dict) for group in ("model", "data", "trainer"))
    if has_groups and record.format_version < 4:
        _to_format_4(record, config)


def _to_format_4(record: Record, config: Node) -> None:
    if config["trainer"].get("patience"):
        config["trainer"].setdefault("final_weights", "last")

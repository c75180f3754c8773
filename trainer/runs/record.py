"""The content of run.json, for those who write it and those who read it."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ...general_util.errors import UserError

FORMAT_VERSION = 4
_KEYS_OF_A_RUNG = {"step", "metrics", "metric", "mode", "asked"}


@dataclass
class Record:
    """docs/formats.md explains each key."""

    format_version: int = FORMAT_VERSION
    status: str = "running"
    step: int = 0
    epoch: int = 0
    world_size: int | None = None
    engine: str | None = None
    parameters: int | None = None
    metrics: dict = field(default_factory=dict)
    error: str | None = None
    attempts: list = field(default_factory=list)
    steps_per_epoch: int = 0
    total_steps: int = 0
    checkpoint_step: int | None = None
    optimized_metric: str | None = None
    optimized_mode: str | None = None
    best_step: int | None = None
    final_step: int | None = None
    best_value: float | int | None = None
    stale_evaluations: int = 0
    stopped_early: bool = False
    stopped_by_callback: bool = False
    sweep_keys: list = field(default_factory=list)
    rungs: list = field(default_factory=list)
    choices: dict = field(default_factory=dict)
    data: dict | None = None
    checksums: dict = field(default_factory=dict)
    parent: dict | None = None
    files: dict = field(default_factory=dict)

    @property
    def has_started(self) -> bool:
        """A run that failed before its first step holds nothing, and binds no later attempt."""
        return self.data is not None

    def rung_at(self, step: int) -> dict[str, Any] | None:
        return next((rung for rung in self.rungs if rung["step"] == step), None)

    @property
    def is_paused(self) -> bool:
        """At a rung of successive halving."""
        return self.status == "interrupted" and self.rung_at(self.step) is not None

    @classmethod
    def parse(cls, content: dict[str, Any]) -> "Record":
        """Raises ValueError for content that anyrank cannot have written."""
        statuses = ("running", "interrupted", "pruned", "finished", "failed")
        if content.get("status") not in statuses or "metrics" not in content:
            raise ValueError("it lacks a status or metrics")
        types: dict[str, Any] = {key.name: key.type for key in fields(cls) if key.name in content}
        for name, expected in types.items():
            if not isinstance(content[name], expected):
                raise ValueError(f"{name} has the wrong type")
        for name, value in content["metrics"].items():
            if value is not None and type(value) not in (int, float):
                raise ValueError(f"the metric {name} is not a number")
        for rung in content.get("rungs", ()):
            if not (isinstance(rung, dict) and rung.keys() >= _KEYS_OF_A_RUNG):
                raise ValueError("one of its rungs lacks a key")
        return cls(**{name: content[name] for name in types})


class NewerFormat(UserError):
    pass


def check_format_version(content: dict[str, Any], path: Path) -> None:
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this anyrank reads up to version "
            f"{FORMAT_VERSION}.\nUpgrade anyrank."
        )

"""What is to be run, as a value that can be handed to another process."""

import json
import os
import re
import shlex
import sys
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import yaml

from .checks import check_config
from .identity import in_run_folder
from .overrides import literal
from .schema import Node, Settings


@dataclass(frozen=True)
class Job:
    kind: str
    """train, evaluate or doctor."""
    config: Node
    """Resolved, with its `run_dir` set."""
    options: Node = field(default_factory=dict)
    command: list[str] = field(default_factory=lambda: list(sys.argv))
    working_dir: str = field(default_factory=os.getcwd)
    import_paths: list[str] = field(default_factory=lambda: [os.path.abspath(p) for p in sys.path])
    """Where the user's modules are found."""

    def __post_init__(self) -> None:
        if self.config.get("run_dir"):
            object.__setattr__(self, "config", in_run_folder(self.config))

    @cached_property
    def settings(self) -> Settings:
        return check_config(self.config)

    @property
    def folder(self) -> Path:
        return Path(self.config["run_dir"])

    @property
    def title(self) -> str:
        return title_of(self.config) if self.kind == "train" else self.kind

    @property
    def in_sweep(self) -> bool:
        return "sweep_keys" in self.options

    def to_json(self) -> str:
        # JSON alone would turn the keys of {0: 1.0} into text.
        return json.dumps(asdict(self) | {"config": yaml.safe_dump(self.config, sort_keys=False)})

    @classmethod
    def from_json(cls, text: str) -> "Job":
        fields = json.loads(text)
        if isinstance(fields["config"], str):  # An earlier release may have queued the job.
            fields["config"] = yaml.safe_load(fields["config"])
        return cls(**fields)


def title_of(config: Node) -> str:
    return safe_name(f"{config['model'].get('name')}-{config['data'].get('name')}")


def safe_name(text: str) -> str:
    """Needs no quoting in a shell, nor in one of Hydra's overrides."""
    return re.sub(r"[^A-Za-z0-9._+-]+", "_", text).strip("._")


def path_override(key: str, path: object) -> str:
    """KEY=PATH for a message, safe for both the shell and Hydra."""
    is_plain = re.fullmatch(r"[A-Za-z0-9./_+-]+", str(path))
    return f"{key}={path}" if is_plain else shlex.quote(f"{key}={literal(str(path))}")

"""What is to be run, as a value that can be handed to another process."""

import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from ...general_util import UserError
from ...general_util.redaction import HIDDEN, is_distinctive, remember
from .checks import check_config
from .identity import in_run_folder
from .limits import MAX_VALUES, load_yaml
from .overrides import hidden_words, literal
from .schema import Node, Settings
from .secrets import Rules, marks_in, revealed, split_secrets
from .targets import how_to_name, keys_bound_to_process


@dataclass(frozen=True)
class Job:
    kind: str
    """train, evaluate, replay or doctor."""
    config: Node
    """Resolved, with its `run_dir` set, and with a mark in place of each secret."""
    _: KW_ONLY
    command: list[str] = field(default_factory=lambda: list(sys.argv))
    working_dir: str = field(default_factory=os.getcwd)
    import_paths: list[str] = field(default_factory=lambda: [os.path.abspath(p) for p in sys.path])
    """Where the user's modules are found."""
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    """Values for the variables that the marks name. They must reach the ranks, and no file."""
    config_files: list[str] | None = None
    """What the config was composed from. None for a job that goes on with a stored run."""
    snapshot: str | None = None
    """The folder of the snapshot that the user's code is imported from."""
    snapshot_modules: dict[str, str] | None = None
    """The checksums by module, if only these are taken from the snapshot."""

    # What a sweep gives each of its jobs.
    sweep_keys: list[str] | None = None
    """The keys that are no part of the experiment, but set the job apart in its sweep."""
    sweep_files: dict[str, dict[str, str]] | None = None
    """The files that the config names, as they were when the sweep began."""
    sweep_data: str | None = None
    """The file in which the first job to load this data describes it."""
    date: str | None = None
    """The day on which the sweep began, for chat templates."""
    rung: int | None = None
    """N, for a job that pauses after 1/N of its steps."""

    # For training a stored run's steps again.
    pause_at: int | None = None
    cut: Sequence[Any] | None = None
    """The micro-batch size that the steps had, and what their norm layers saw."""
    quiet: bool = False

    # What a restart has settled, after autocast failed or memory ran out.
    precision: str | None = None
    max_micro_batch_size: int | None = None
    max_eval_batch_size: int | None = None

    # The arguments of evaluate and replay.
    weights: str = "final"
    output: str = ""
    other_data: bool = False

    def __post_init__(self) -> None:
        config, found = split_secrets(self.config)
        if config.get("run_dir"):
            config = in_run_folder(config)
        for secret in (secrets := self.secrets | found).values():
            remember(secret)
        object.__setattr__(self, "config", config)
        object.__setattr__(self, "secrets", secrets)
        command = hidden_words(self.command, Rules.of(config))
        for secret in filter(is_distinctive, self.variables.values()):  # Under any other key.
            command = [word.replace(secret, HIDDEN) for word in command]
        object.__setattr__(self, "command", command)

    @property
    def variables(self) -> dict[str, str]:
        """The values of all secrets that are at hand, by variable."""
        named = (name for _, name in marks_in(self.config))
        return {name: os.environ[name] for name in named if name in os.environ} | self.secrets

    @cached_property
    def settings(self) -> Settings:
        config = dict(self.config)
        # These two are used by anyrank itself, and are no arguments of a target.
        for group, key in (("data", "mirror"), ("engine", "config")):
            with suppress(UserError, KeyError, TypeError):
                value = revealed(config[group][key], key, self.variables)
                config[group] = config[group] | {key: value}
        return check_config(config)

    @property
    def folder(self) -> Path:
        return Path(self.config["run_dir"])

    @property
    def title(self) -> str:
        return title_of(self.config) if self.kind == "train" else self.kind

    @property
    def in_sweep(self) -> bool:
        return self.sweep_keys is not None

    @property
    def is_composed(self) -> bool:
        """Whether it asks for what a config describes, and not to go on with a stored run."""
        return self.config_files is not None

    @property
    def is_rebuilding(self) -> bool:
        """Whether it trains a stored run's steps again, in a scratch copy."""
        return self.pause_at is not None

    def to_json(self, *, for_file: bool = False) -> str:
        """With the secrets, unless it is `for_file`."""
        for key in keys_bound_to_process(self.config):
            raise UserError(
                f"{key} exists only in this Python process, so another rank or a SLURM job cannot "
                f"rebuild it.\n{how_to_name(key)}"
            )
        # JSON alone would turn the keys of {0: 1.0} into text.
        config = yaml.safe_dump(self.config, sort_keys=False)
        secrets = {} if for_file else self.variables
        return json.dumps(asdict(self) | {"config": config, "secrets": secrets})

    @classmethod
    def from_json(cls, text: str) -> "Job":
        fields = json.loads(text)
        return cls(**fields | {"config": load_yaml(fields["config"], max_values=10 * MAX_VALUES)})


def title_of(config: Node) -> str:
    return safe_name(f"{config['model'].get('name')}-{config['data'].get('name')}")


def safe_name(text: str) -> str:
    """Needs no quoting in a shell, nor in one of Hydra's overrides."""
    return re.sub(r"[^A-Za-z0-9._+-]+", "_", text).strip("._")


def path_override(key: str, path: object) -> str:
    """KEY=PATH for a message, safe for both the shell and Hydra."""
    is_plain = re.fullmatch(r"[A-Za-z0-9./_+-]+", str(path))
    return f"{key}={path}" if is_plain else shlex.quote(f"{key}={literal(str(path))}")

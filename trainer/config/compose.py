"""Hydra, at the boundary: overrides go in, a resolved plain dict comes out.

Hydra's own entry point would make a folder on every rank, and picks a run's folder by the clock.
So this module and the sweep use the objects beneath it, which is why Hydra is bounded to 1.3.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ...general_util.distributed.topology import detect_launcher
from ...general_util.errors import UserError, suggestion
from .identity import flatten
from .schema import Node
from .user_folder import BUILT_IN, check_user_folder, config_files

_UNUSED_HYDRA_KEYS = ("job.chdir", "job.env_set", "callbacks")


class Composer:
    def __init__(self, config_dirs: Sequence[Path] = ()) -> None:
        self._folders = [folder.absolute() for folder in config_dirs]
        search_path = create_config_search_path(f"file://{BUILT_IN}")
        for folder in self._folders:
            check_user_folder(folder)
            search_path.prepend("user", f"file://{folder}", SearchPathQuery(provider="schema"))
        setup_globals()
        JobRuntime().set("name", "anyrank")
        self.loader = ConfigLoaderImpl(search_path)

    def compose(self, overrides: Sequence[str], *, sweep: bool = False) -> DictConfig:
        """The config with its `hydra` node, unresolved."""
        overrides = list(overrides)
        keys = [override.key_or_group for override in self.parse(overrides)]
        if detect_launcher(os.environ) == "deepspeed" and "dist" not in keys:
            overrides.insert(0, "dist=deepspeed")
        with self.explaining(overrides):
            mode = RunMode.MULTIRUN if sweep else RunMode.RUN
            cfg = self.loader.load_configuration("config", overrides, mode)
        for source in cfg.hydra.searchpath:
            if not source.startswith("pkg://"):
                check_user_folder(Path(source.removeprefix("file://")))
        for key in _UNUSED_HYDRA_KEYS:
            if OmegaConf.select(cfg.hydra, key):
                raise UserError(f"hydra.{key} has no effect in anyrank.\nLeave it out.")
        return cfg

    def resolve(self, cfg: DictConfig) -> Node:
        """Plain values, the same on any node and from any working directory."""
        if "hydra" in cfg:
            HydraConfig.instance().set_config(cfg)
        with self.explaining([]):
            visible = OmegaConf.masked_copy(cfg, [str(key) for key in cfg if key != "hydra"])
            config = cast(
                Node, OmegaConf.to_container(visible, resolve=True, throw_on_missing=True)
            )
        for group in ("model", "optimizer", "task"):
            if "hydra" in cfg and isinstance(config.get(group), dict):
                config[group].setdefault("name", cfg.hydra.runtime.choices.get(group))
        for group, key in (("data", "root"), ("engine", "config_file")):
            if isinstance(config.get(group), dict) and config[group].get(key) is not None:
                config[group][key] = str(absolute(str(config[group][key])))
        return config

    def amend(self, stored: Node, overrides: Sequence[str], fresh: Sequence[str] = ()) -> Node:
        """A stored config with overrides applied. The `fresh` groups return to their defaults."""
        parsed = self.parse(overrides)
        choices = [o for o in parsed if self.loader.repository.group_exists(o.key_or_group)]
        groups = [override.key_or_group for override in choices]
        if {"experiment", "debug"} & set(groups):
            raise UserError("a stored run keeps its experiment and debug mode.\nSet single keys.")
        if detect_launcher(os.environ) == "deepspeed":
            fresh = [*fresh, "dist"]
        # Defaults can depend on the model, as synthetic data does.
        model = stored["model"].get("name")
        known = model in self.loader.get_group_options("model") and "model" not in groups
        lines = [f"model={model}"] if known else []
        lines += [str(override.input_line) for override in choices]
        defaults = cast(Node, OmegaConf.to_container(self.compose(lines)))
        config = {**stored, **{group: defaults.get(group) for group in [*fresh, *groups]}}
        for group in ("trainer", "dist", "engine"):
            config[group] = {**defaults[group], **config[group]}
        cfg = OmegaConf.create(config)
        OmegaConf.set_struct(cfg, True)
        with self.explaining(overrides, known_keys=list(flatten(config))):
            self.loader._apply_overrides_to_config([o for o in parsed if o not in choices], cfg)
        return self.resolve(cfg)

    def parse(self, overrides: Sequence[str]) -> list[Override]:
        try:
            return OverridesParser.create(self.loader).parse_overrides(list(overrides))
        except OverrideParseException as error:
            raise UserError(
                f"cannot parse the override {error.override!r}.\nWrite key=value. A value with "
                "unusual characters needs quotes that survive the shell: \"key='value'\"."
            ) from error

    @contextmanager
    def explaining(
        self, overrides: Sequence[str], known_keys: Sequence[str] = ()
    ) -> Iterator[None]:
        """Turn Hydra's errors into ones that say how to fix the mistake."""
        try:
            yield
        except MissingConfigException as error:
            raise UserError(self._missing_option(str(error.missing_cfg_file))) from error
        except MissingMandatoryValue as error:
            raise UserError(f"{error.full_key} is not set.\nAdd {error.full_key}=…") from error
        except yaml.YAMLError as error:
            raise UserError(f"a config file is not valid YAML: {error}") from error
        except (HydraException, OmegaConfBaseException) as error:
            message = str(error).strip()
            if match := re.match(r"Could not override '(.+?)'", message):
                message = self._unknown_key(match[1], overrides, known_keys)
            elif match := re.match(r"Ambiguous value for argument '(.+)'", message):
                message = f"{match[1]} gives several values.\nAdd -m to sweep over them."
            elif error.__cause__:
                message += f"\n{str(error.__cause__).splitlines()[0]}"
            raise UserError(message) from error

    def _missing_option(self, name: str) -> str:
        for folder in self._folders:
            for path in config_files(folder):
                if path.with_suffix("") == folder / name and path.suffix != ".yaml":
                    return f"Hydra reads only .yaml files.\nRename {path} to {path.stem}.yaml."
        group, _, option = name.rpartition("/")
        advice = suggestion(option, self.loader.get_group_options(group))
        for usual in ("conf", "configs", "config"):
            if Path(usual, f"{name}.yaml").is_file():
                advice = f"To use {usual}/{name}.yaml, add --config-dir {usual}"
        return f"{group or 'the config folder'} has no option {option}.\n{advice}"

    def _unknown_key(self, key: str, overrides: Sequence[str], known_keys: Sequence[str]) -> str:
        known = list(known_keys)
        if not known:
            exists = self.loader.repository.group_exists
            choices = [line for line in overrides if exists(line.split("=")[0]) and "," not in line]
            cfg = self.loader.load_configuration("config", choices, RunMode.RUN)
            flat = flatten(cast(Node, OmegaConf.to_container(cfg)))
            known = [name for name in flat if name.startswith("hydra.") == key.startswith("hydra")]
        nearest = suggestion(key, [*known, *self.loader.list_groups("")])
        advice = [nearest] if nearest.startswith("Did") else []
        if owners := _options_with(key):
            advice = [f"It comes with {' or '.join(owners)}."]
        if key.startswith(("model.", "optimizer.", "task.", "logger.")) or key.count(".") > 1:
            advice.append(f"To pass a new argument, write +{key}=…")
        return f"{key} is not a setting here.\n{' '.join(advice) or 'See them all with --cfg job.'}"


def _options_with(key: str) -> list[str]:
    """The built-in options that define a key, as dist=slurm does dist.time."""
    group, _, name = key.partition(".")
    owners = []
    for path in sorted((BUILT_IN / group).glob("*.yaml")) if group.isidentifier() else ():
        content = yaml.safe_load(path.read_bytes())
        if name in content.get(group, content):
            owners.append(f"{group}={path.stem}")
    return owners


def absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.path.expanduser(str(path))))


def literal(value: Any) -> str:
    """A value in the grammar of overrides."""
    if isinstance(value, str | os.PathLike):
        escaped = str(value).replace("'", "\\'")
        return f"'{escaped}'"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(literal, value))}]"
    return "null" if value is None else str(value)

"""Hydra, at the boundary: overrides go in, a resolved plain dict comes out.

Hydra's own entry point would make a folder on every rank, and picks a run's folder by the clock.
So this module and the sweep use the objects beneath it, which is why Hydra is bounded to 1.3.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import (
    MissingMandatoryValue,
    OmegaConfBaseException,
    UnsupportedInterpolationType,
)

from ...general_util.distributed.topology import detect_launcher
from ...general_util.errors import UserError, suggestion
from .checks import with_defaults, with_types
from .data_nodes import is_set, make_text_paths_absolute
from .data_sources import NO_AUGMENTATION, PATH_KEYS
from .deepspeed_file import adopt_settings
from .identity import RUN_FOLDER, defines_experiment, flatten, is_within
from .limits import TOO_DEEP
from .loader import BASE, Loader, allow_deleting_nulls, has_default
from .overrides import literal, parse_overrides, quoted
from .resolving import add_labels, escaped, to_plain
from .schema import Node, key_info
from .secrets import marks_in, split_secrets
from .tree import leaves
from .user_folder import BUILT_IN, import_modules

# Checking the `hydra` node, where a template may ask for what anyrank does in its own way.


_UNUSED_KEYS = ("job.chdir", "job.env_set", "callbacks")
# A job's number would go to another experiment once the sweep is changed, so jobs have none.
_JOB_NUMBER = re.compile(r"\$\{hydra[.:]job\.(num|id)\}")


def check_hydra_settings(cfg: DictConfig, sweep: bool) -> None:
    for key in _UNUSED_KEYS:
        if OmegaConf.select(cfg.hydra, key):
            raise UserError(f"hydra.{key} has no effect in anyrank.\nLeave it out.")
    subdir = _as_written(cfg, "hydra.sweep.subdir")
    if (sweep or cfg.hydra.mode == RunMode.MULTIRUN) and subdir not in (".", "./", "", None):
        raise UserError(
            f"hydra.sweep.subdir={subdir}: anyrank names a sweep's folders from their experiments, "
            "so that the same command goes on with them.\n"
            "Leave it out, or add hydra.sweep.subdir=. to the command."
        )
    for key, value in leaves(OmegaConf.to_container(cfg)):
        if _JOB_NUMBER.search(str(value)) and defines_experiment(key):
            raise UserError(
                f"{key}={value}, but anyrank does not number its jobs.\n"
                f"Sweep over the values themselves, as in -m {key}=0,1,2"
            )


def folder_asked_for(cfg: DictConfig, *keys: str) -> str | None:
    """The first of these keys, such as hydra.run.dir, that names a folder."""
    HydraConfig.instance().set_config(cfg)
    for key in keys:
        if _JOB_NUMBER.search(str(written := _as_written(cfg, key))):
            raise UserError(
                f"{key}={written}, but anyrank does not number its jobs.\n"
                "Leave that part out, or give run_dir=FOLDER."
            )
        try:
            if folder := OmegaConf.select(cfg, key, throw_on_missing=True):
                return str(folder)
        except OmegaConfBaseException as error:
            raise UserError(
                f"cannot resolve {key}: {str(error).splitlines()[0]}.\n"
                "Change it, or give run_dir=FOLDER."
            ) from error
    return None


def _as_written(cfg: DictConfig, key: str) -> object:
    group, _, name = key.rpartition(".")
    node = OmegaConf.select(cfg, group)._get_node(name, validate_access=False)
    return None if node is None else node._value()


__all__ = ["Composer", "absolute", "in_folder", "literal"]

_ZERO_KEYS = ("engine.zero_stage", "engine.offload")
_OTHER_LIMITS = ("max_steps", "max_tokens")
"""Set alone, either of these ends the run in place of the default number of epochs."""


class Composer:
    def __init__(
        self,
        config_dirs: Sequence[Path] = (),
        config_path: Path | None = None,
        config_name: str | None = None,
    ) -> None:
        """The arguments are Hydra's --config-dir, --config-path and --config-name."""
        first = absolute(config_path) if config_path else None
        others = [absolute(folder) for folder in config_dirs]
        self._folders = [first, *others] if first else others
        for folder in self._folders:
            if not folder.is_dir():
                raise UserError(
                    f"the config folder {folder} does not exist.\n"
                    "Give the path of a folder, from the working directory."
                )
        self.config_name = (config_name or "config").removesuffix(".yaml")
        setup_globals()
        JobRuntime().set("name", "anyrank")
        self.loader = Loader(others, first)

    def compose(self, overrides: Sequence[str], *, sweep: bool = False) -> DictConfig:
        """The config with its `hydra` node, unresolved."""
        parsed = self.parse(overrides)
        overrides = [str(override.input_line) for override in parsed]
        keys = [override.key_or_group for override in parsed]
        if detect_launcher(os.environ) == "deepspeed" and "dist" not in keys:
            overrides.insert(0, "dist=deepspeed")
        if "logger._target_" in keys:  # That key replaces TensorBoard's class, as users expect.
            overrides = [
                re.sub("^logger=tensorboard$", "logger=custom", line) for line in overrides
            ]
        for override in parsed:
            # This early, a module may also add options to Hydra's ConfigStore.
            if override.key_or_group == "imports" and not override.is_sweep_override():
                names = override.value()
                if isinstance(names, list) and "${" not in str(names):
                    import_modules(names)
        with self.explaining(overrides):
            mode = RunMode.MULTIRUN if sweep else RunMode.RUN
            cfg = self.loader.load_configuration(self.config_name, overrides, mode)
            check_hydra_settings(cfg, sweep)
        return cfg

    def resolve(self, cfg: DictConfig, folder: Path | None = None) -> Node:
        """Plain values, the same on any node and from any working directory.

        Without `folder`, a placeholder stands for the run folder until a Job is made.
        """
        check_hydra_settings(cfg, sweep=False)  # Each job of a sweep has its own.
        given = [line.partition("=")[0].lstrip("+") for line in cfg.hydra.overrides.task]
        with self.explaining([]), in_folder(cfg, str(folder or RUN_FOLDER)):
            config = to_plain(OmegaConf.masked_copy(cfg, [str(k) for k in cfg if k != "hydra"]))
        add_labels(config, cfg.hydra.runtime.choices)
        if self.config_name != "config" and "model" not in config:
            raise UserError(
                f"the primary config {self.config_name} has no model.\n"
                f"Start it with the line: defaults: [{BASE}, _self_]"
            )
        config = _completed(config, given)
        _drop_replaced_defaults(config, partial(has_default, cfg))
        if cfg.hydra.mode == RunMode.MULTIRUN or config["run_dir"] == RUN_FOLDER:
            config["run_dir"] = None  # The folder of this job is yet to be chosen.
        return config

    def amend(self, stored: Node, overrides: Sequence[str], fresh: Sequence[str] = ()) -> Node:
        """A stored config with overrides applied. The `fresh` groups return to their defaults."""
        parsed = self.parse(overrides)
        choices = [o for o in parsed if self.loader.repository.group_exists(o.key_or_group)]
        changes = [override for override in parsed if override not in choices]
        groups = [override.key_or_group for override in choices]
        if {"experiment", "debug"} & set(groups):
            raise UserError("a stored run keeps its experiment and debug mode.\nSet single keys.")
        if detect_launcher(os.environ) == "deepspeed":
            fresh = [*fresh, "dist"]
        # Defaults can depend on the model, as synthetic data does.
        model = stored["model"].get("name")
        known = model in self.loader.get_group_options("model") and "model" not in groups
        lines = [f"model={model}"] if known else []
        self.loader.repository.used_groups = groups
        try:
            composed = self.compose([*lines, *(str(override.input_line) for override in choices)])
        finally:
            self.loader.repository.used_groups = None
        defaults = cast(Node, OmegaConf.to_container(composed))
        config = escaped(stored) | {group: defaults.get(group) for group in [*fresh, *groups]}
        for group in ("trainer", "dist", "engine"):
            config[group] = {**defaults[group], **(config.get(group) or {})}
        secret_keys = {key for key, _ in marks_in(split_secrets(stored)[0])}
        for override in changes:
            # The run may be older than the key, and a secret is given again as it was at first.
            is_new = override.type is OverrideType.CHANGE and key_info(override.key_or_group).kind
            if is_new or (override.is_add() and override.key_or_group in secret_keys):
                override.type = OverrideType.FORCE_ADD
        with self.explaining(overrides, known_keys=list(flatten(config))):
            self.loader.validate_sweep_overrides_legal(changes, RunMode.RUN, True)
            cfg = OmegaConf.create(with_defaults(config))
            allow_deleting_nulls(cfg, changes)
            OmegaConf.set_struct(cfg, True)
            self.loader._apply_overrides_to_config(changes, cfg)
            names = cfg.get("imports")
        import_modules(list(names) if OmegaConf.is_list(names) else names)
        with self.explaining([]), in_folder(composed, stored.get("run_dir") or RUN_FOLDER):
            config = to_plain(cfg)
        add_labels(config, {group: composed.hydra.runtime.choices.get(group) for group in groups})
        given = [override.key_or_group for override in changes]
        if not any(is_within(key, "engine.config_file", "engine.config") for key in given):
            given += _ZERO_KEYS  # The run took them from its DeepSpeed file when it began.
        config = _completed(config, given)
        limits = [config["trainer"][key] for key in _OTHER_LIMITS if f"trainer.{key}" in given]
        if any(limits) and "trainer.max_epochs" not in given:
            config["trainer"]["max_epochs"] = None
        return config

    def parse(self, overrides: Sequence[str]) -> list[Override]:
        with self.explaining(overrides):
            return parse_overrides(overrides, self.loader)

    def unused_primary_config(self) -> Path | None:
        """A config.yaml in a --config-dir folder, which the user may take to be in use."""
        paths = [folder / "config.yaml" for folder in self._folders if folder != BUILT_IN]
        sources = [Path(source.path) for source in self.loader.get_sources()]
        hidden = [path for path in paths if sources.index(path.parent) > sources.index(BUILT_IN)]
        return next(filter(Path.is_file, hidden), None) if self.config_name == "config" else None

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
        except RecursionError:
            raise UserError(
                f"cannot read the config: it includes itself, or {TOO_DEEP}.\n"
                "Check its defaults lists and interpolations."
            ) from None
        except (HydraException, OmegaConfBaseException) as error:
            message = str(error).strip()[:2000]
            if match := re.match(r"Could not override '(.+?)'", message):
                message = self._unknown_key(match[1], overrides, known_keys)
            elif match := re.match(r"Ambiguous value for argument '(.+)'", message):
                message = (
                    f"{match[1]} gives several values.\n"
                    f"Add -m to sweep over them. If it is one value, write {quoted(match[1])}"
                )
            elif isinstance(error, UnsupportedInterpolationType):
                message = (
                    f"{error.full_key}: {message.splitlines()[0]}.\n"
                    "Name the module that registers this resolver, as in imports=[resolvers]"
                )
            elif error.__cause__:
                message += f"\n{str(error.__cause__).partition(chr(10))[0]}"
            raise UserError(message) from error

    def _missing_option(self, name: str) -> str:
        for folder in self._folders:
            for suffix in (".yml", ".YAML", ".YML", ".yaml.txt"):
                if os.path.isfile(path := folder / f"{name}{suffix}"):
                    return (
                        f"Hydra reads only .yaml files.\nRename {path} to {Path(name).name}.yaml."
                    )
        group, _, option = name.rpartition("/")
        advice = suggestion(option, self.loader.get_group_options(group))
        for usual in ("conf", "configs", "config"):
            if os.path.isfile(f"{usual}/{name}.yaml"):
                advice = f"To use {usual}/{name}.yaml, add --config-dir {usual}"
        return f"{group or 'the config folder'} has no option {option}.\n{advice}"

    def _unknown_key(self, key: str, overrides: Sequence[str], known_keys: Sequence[str]) -> str:
        known = list(known_keys)
        if not known:
            exists = self.loader.repository.group_exists
            choices = [line for line in overrides if exists(line.split("=")[0]) and "," not in line]
            cfg = self.loader.load_configuration(BASE, [], RunMode.RUN)
            with suppress(HydraException):  # The mistake may be one of the choices.
                cfg = self.loader.load_configuration(self.config_name, choices, RunMode.RUN)
            flat = flatten(cast(Node, OmegaConf.to_container(cfg)))
            known = [name for name in flat if name.startswith("hydra.") == key.startswith("hydra")]
        nearest = suggestion(key, [*known, *self.loader.list_groups("")])
        advice = [nearest] if nearest.startswith("Did") else []
        if owners := _options_with(key):
            advice = [f"It comes with {' or '.join(owners)}."]
        if key.startswith(("model.", "optimizer.", "task.", "logger.")) or key.count(".") > 1:
            advice.append(f"To pass a new argument, write +{key}=…")
        return f"{key} is not a setting here.\n{' '.join(advice) or 'See them all with --cfg job.'}"


def _drop_replaced_defaults(config: Node, is_default: Callable[[str], bool]) -> None:
    if is_default("trainer.max_epochs") and any(map(config["trainer"].get, _OTHER_LIMITS)):
        config["trainer"]["max_epochs"] = None
    # A published set comes with an augmentation, which a transform is meant to replace.
    for key, off in NO_AUGMENTATION.items() if is_set(config["data"].get("transform")) else ():
        if key in config["data"] and is_default(f"data.{key}"):
            config["data"][key] = off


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


@contextmanager
def in_folder(cfg: DictConfig, folder: str) -> Iterator[None]:
    """Let ${hydra:…} resolve, with `folder` as Hydra's output folder."""
    run = cfg.hydra.run
    has_no_dir = run._get_node("dir")._value() == ""
    with read_write(cfg.hydra):
        cfg.hydra.runtime.output_dir = escaped(folder)
        if has_no_dir:
            run.dir = escaped(folder)
    HydraConfig.instance().set_config(cfg)
    try:
        yield
    finally:
        if has_no_dir:
            with read_write(cfg.hydra):
                run.dir = ""


def _completed(config: Node, given: Collection[str]) -> Node:
    """With every common key, typed values, absolute paths and the DeepSpeed file's settings."""
    split_secrets(config)  # An error may quote any value.
    config = with_types(with_defaults(config))
    for group, key in (*(("data", key) for key in ("root", *PATH_KEYS)), ("engine", "config_file")):
        if (path := config[group].get(key)) is not None and not str(path).startswith(RUN_FOLDER):
            config[group][key] = str(absolute(path))
    make_text_paths_absolute(config)
    adopt_settings(config, kept=given)
    return with_types(config)

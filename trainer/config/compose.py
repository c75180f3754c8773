"""Composing a config with Hydra: overrides go in, and a plain dict, or --cfg's text, comes out.

Hydra's own entry point would make a folder on every rank, and picks a run's folder by the clock.
So this module and the sweep use the objects beneath it, which is why Hydra is bounded to 1.3.
"""

import io
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, errors, read_write

from ...general_util.distributed.topology import detect_launcher
from ...general_util.errors import UserError, suggestion
from ...general_util.patches import replaced
from ...general_util.redaction import redacted
from .checks import with_defaults, with_types
from .data_sources import NO_AUGMENTATION, PATH_KEYS, SOURCES
from .deepspeed_file import adopt_settings
from .identity import LABEL, RUN_FOLDER, defines_experiment, is_within, moved
from .limits import TOO_DEEP
from .loader import BASE, Loader, allow_deleting_nulls, is_left_at_default
from .overrides import escaped, hidden_words, parse_overrides, secrets_written_in
from .resolvers import register_resolvers
from .resolving import add_labels, to_plain
from .schema import BUILT_IN, HUGGINGFACE, TIMM, Node, is_set, key_info
from .secrets import Rules, hidden, marks_in
from .targets import import_modules
from .tree import leaves, walk

_UNUSED_HYDRA_KEYS = ("job.chdir", "job.env_set", "callbacks")
# A job's number would go to another experiment once the sweep is changed, so jobs have none.
_JOB_NUMBER = re.compile(r"\$\{hydra[.:]job\.(num|id)\}")
_ZERO_KEYS = ("engine.zero_stage", "engine.offload")
_LIMITS = ("max_steps", "max_tokens")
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
        register_resolvers()
        JobRuntime().set("name", "anyrank")
        self.loader = Loader(others, first)

    def compose(self, overrides: Sequence[str], *, sweep: bool = False) -> DictConfig:
        """The config with its `hydra` node, unresolved."""
        parsed = self.parse(overrides)
        overrides = [str(override.input_line) for override in parsed]
        keys = [override.key_or_group for override in parsed]
        if detect_launcher(os.environ) == "deepspeed" and "dist" not in keys:
            overrides.insert(0, "dist=deepspeed")
        for override in parsed:
            # This early, a module may also add options to Hydra's ConfigStore.
            names = override.value() if override.key_or_group == "imports" else None
            if isinstance(names, list) and "${" not in str(names):
                import_modules(names)
        with self.explaining(overrides):
            mode = RunMode.MULTIRUN if sweep else RunMode.RUN
            cfg = self.loader.load_configuration(self.config_name, overrides, mode)
            _check_hydra_settings(cfg, sweep)
        return cfg

    def resolve(self, cfg: DictConfig, folder: Path | None = None) -> Node:
        """Plain values, the same on any node and from any working directory.

        Without `folder`, a placeholder stands for the run folder until a Job is made.
        """
        _check_hydra_settings(cfg, sweep=False)  # Each job of a sweep has its own.
        with self.explaining(), _in_folder(cfg, str(folder or RUN_FOLDER)):
            return self.resolve_again(cfg)

    def resolve_again(self, cfg: DictConfig) -> Node:
        """For the config that was resolved last, after plain values in it have changed."""
        given = [line.partition("=")[0].lstrip("+") for line in cfg.hydra.overrides.task]
        with self.explaining():
            config = to_plain(cfg)
        add_labels(config, cfg.hydra.runtime.choices)
        if variants := _own_choices(cfg):
            config[LABEL] = variants
        if self.config_name != "config" and "model" not in config:
            raise UserError(
                f"the primary config {self.config_name} has no model.\n"
                f"Start it with the line: defaults: [{BASE}, _self_]"
            )
        if is_left_at_default(cfg, "data.from_model"):  # A stored config has a mean either way.
            given += [key for key in ("data.mean", "data.std") if not is_left_at_default(cfg, key)]
        config = _completed(config, given)
        trainer, data = config["trainer"], config["data"]
        if is_left_at_default(cfg, "trainer.max_epochs") and any(map(trainer.get, _LIMITS)):
            trainer["max_epochs"] = None
        # A published set comes with an augmentation, which a transform is meant to replace.
        for key, off in NO_AUGMENTATION.items() if is_set(data.get("transform")) else ():
            if key in data and is_left_at_default(cfg, f"data.{key}"):
                data[key] = off
        # Fine-tuning gains from crops and flips. A frozen body runs once only without them.
        is_tuned = config["model"].get("_target_") == TIMM and not config["model"].get("head_only")
        if is_tuned and data.get("augment", False) is None and not is_set(data.get("transform")):
            data["augment"] = True
        if data.get("augment") and is_left_at_default(cfg, "data.flip"):
            data["flip"] = True
        if cfg.hydra.mode == RunMode.MULTIRUN or config["run_dir"] == RUN_FOLDER:
            config["run_dir"] = None  # The folder of this job is yet to be chosen.
        return config

    def amend(self, stored: Node, overrides: Sequence[str], fresh: Sequence[str] = ()) -> Node:
        """A stored config with overrides applied. The `fresh` groups return to their defaults."""
        parsed = self.parse(overrides)
        choices = [o for o in parsed if self.loader.repository.group_exists(o.key_or_group)]
        changes = [override for override in parsed if override not in choices]
        groups = [override.key_or_group for override in choices]
        for group in groups:
            if group in ("experiment", "debug") or not key_info(group).kind:
                raise UserError(f"a stored run cannot take another {group}.\nSet single keys.")
        if detect_launcher(os.environ) == "deepspeed":
            fresh = [*fresh, "dist"]
        # Defaults can depend on the model, as synthetic data does.
        model = stored["model"].get("name")
        known = model in self.loader.get_group_options("model") and "model" not in groups
        lines = [f"model={model}"] if known else []
        with replaced(self.loader, "used_groups", groups):
            composed = self.compose([*lines, *(str(override.input_line) for override in choices)])
        defaults = cast(Node, OmegaConf.to_container(composed))
        config = escaped(stored) | {group: defaults.get(group) for group in [*fresh, *groups]}
        for group in ("trainer", "dist", "engine"):
            config[group] = {**defaults[group], **(config.get(group) or {})}
        secret_keys = {key for key, _ in marks_in(hidden(stored))}
        for override in changes:
            # The run may be older than the key, and a secret is given again as it was at first.
            is_new = override.type is OverrideType.CHANGE and key_info(override.key_or_group).kind
            if is_new or (override.is_add() and override.key_or_group in secret_keys):
                override.type = OverrideType.FORCE_ADD
        with self.explaining(overrides):
            self.loader.validate_sweep_overrides_legal(changes, RunMode.RUN)
            cfg = OmegaConf.create(with_defaults(config))
            allow_deleting_nulls(cfg, changes)
            OmegaConf.set_struct(cfg, True)
            self.loader._apply_overrides_to_config(changes, cfg)
            names = cfg.get("imports")
        import_modules(names)
        with self.explaining(), _in_folder(composed, stored.get("run_dir") or RUN_FOLDER):
            config = to_plain(cfg)
        add_labels(config, {group: composed.hydra.runtime.choices.get(group) for group in groups})
        given = [override.key_or_group for override in changes]
        if not any(is_within(key, "engine.config_file", "engine.config") for key in given):
            given += _ZERO_KEYS  # The run took them from its DeepSpeed file when it began.
        config = _completed(config, given)
        limits = [config["trainer"][key] for key in _LIMITS if f"trainer.{key}" in given]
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
    def explaining(self, overrides: Sequence[str] = ()) -> Iterator[None]:
        """Turn Hydra's errors into ones that say how to fix the mistake."""
        try:
            yield
        except MissingConfigException as error:
            raise UserError(self._missing_option(str(error.missing_cfg_file))) from error
        except errors.MissingMandatoryValue as error:
            raise UserError(f"{error.full_key} is not set.\nAdd {error.full_key}=…") from error
        except RecursionError:
            raise UserError(
                f"cannot read the config: it includes itself, or {TOO_DEEP}.\n"
                "Check its defaults lists and interpolations."
            ) from None
        except errors.UnsupportedInterpolationType as error:
            raise UserError(
                f"{error.full_key}: {_first_line(error)}.\n"
                "Name the module that registers this resolver, as in imports=[resolvers]"
            ) from error
        except (HydraException, errors.OmegaConfBaseException) as error:
            message, cause = str(error).strip()[:2000], error.__cause__
            if isinstance(cause, errors.ConfigAttributeError | errors.ConfigKeyError):
                for key in (line.partition("=")[0] for line in overrides):
                    if is_within(key, str(cause.full_key)):
                        raise UserError(self._unknown_key(key, cause.parent_node)) from error
            raise UserError(f"{message}\n{_first_line(cause)}" if cause else message) from error

    def _missing_option(self, name: str) -> str:
        for path in filter(os.path.isfile, (folder / f"{name}.yml" for folder in self._folders)):
            return f"Hydra reads only .yaml files.\nRename {path} to {path.stem}.yaml."
        group, _, option = name.rpartition("/")
        advice = suggestion(option, self.loader.get_group_options(group))
        for usual in ("conf", "configs", "config"):
            if os.path.isfile(f"{usual}/{name}.yaml"):
                advice = f"To use {usual}/{name}.yaml, add --config-dir {usual}"
        return f"{group or 'the config folder'} has no option {option}.\n{advice}"

    def _unknown_key(self, key: str, parent: Any) -> str:
        flat = leaves(OmegaConf.to_container(parent._get_root()), into=dict)
        known = [name for name, _ in flat if name.startswith("hydra.") == key.startswith("hydra")]
        nearest = get_close_matches(key, [*known, *self.loader.list_groups("")], n=1)
        advice = [f"Did you mean {name}?" for name in nearest]
        # A built-in option may define the key, as dist=slurm does dist.time.
        group, _, name = key.partition(".")
        paths = sorted((BUILT_IN / group).glob("*.yaml")) if group.isidentifier() else []
        options = {f"{group}={path.stem}": yaml.safe_load(path.read_bytes()) for path in paths}
        if owners := [option for option, keys in options.items() if name in keys.get(group, keys)]:
            advice = [f"It comes with {' or '.join(owners)}."]
        if key.startswith(("model.", "optimizer.", "task.", "logger.")) or key.count(".") > 1:
            advice.append(f"To pass a new argument, write +{key}=…")
        return f"{key} is not a setting here.\n{' '.join(advice) or 'See them all with --cfg job.'}"


def _is_own(group: str) -> bool:
    return not (group.startswith("hydra/") or (BUILT_IN / group.partition("@")[0]).is_dir())


def _own_choices(cfg: DictConfig) -> list[str]:
    """The options of the user's own groups, such as variant=small, which reports show."""
    choices = cfg.hydra.runtime.choices.items()
    return [f"{group}={option}" for group, option in choices if option and _is_own(group)]


def _check_hydra_settings(cfg: DictConfig, sweep: bool) -> None:
    """A project's template may ask Hydra for what anyrank does in its own way."""
    for key in _UNUSED_HYDRA_KEYS:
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
        except errors.OmegaConfBaseException as error:
            raise UserError(
                f"cannot resolve {key}: {_first_line(error)}.\nChange it, or give run_dir=FOLDER."
            ) from error
    return None


def _as_written(cfg: DictConfig, key: str) -> object:
    group, _, name = key.rpartition(".")
    node = OmegaConf.select(cfg, group)._get_node(name, validate_access=False)
    return None if node is None else node._value()


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.path.expanduser(str(path))))


@contextmanager
def _in_folder(cfg: DictConfig, folder: str) -> Iterator[None]:
    """Let ${hydra:…} resolve, with `folder` as Hydra's output folder."""
    written = _as_written(cfg, "hydra.run.dir")
    with read_write(cfg.hydra):
        cfg.hydra.runtime.output_dir = escaped(folder)
        cfg.hydra.run.dir = written or escaped(folder)
    HydraConfig.instance().set_config(cfg)
    try:
        yield
    finally:
        with read_write(cfg.hydra):
            cfg.hydra.run.dir = written


def _completed(config: Node, given: Collection[str]) -> Node:
    """With every common key, typed values, absolute paths and the DeepSpeed file's settings."""
    hidden(config)  # Learns its secrets, since an error may quote any value.
    config = with_types(with_defaults(config))
    _make_paths_absolute(config)
    data = config["data"]
    # A lone transform was written to match the mean that the other splits get.
    is_lone = is_set(data["transform"]) != is_set(data["eval_transform"])
    if is_lone and (config["model"] or {}).get("_target_") != TIMM:
        data["from_model"] = None
    elif isinstance(data["from_model"], list):
        data["from_model"] = [key for key in data["from_model"] if f"data.{key}" not in given]
    adopt_settings(config, kept=given)
    return with_types(config)


def _make_paths_absolute(config: Node) -> None:
    """A stored run must find its files from any working directory."""
    data, model = config["data"], config["model"]
    is_text = any(source.is_text for name, source in SOURCES.items() if name == data["name"])
    paths = [(data, name) for name in ("root", "labels", *PATH_KEYS)]
    paths.append((config["engine"], "config_file"))
    paths += [
        (node, "path")
        for key, node in (walk(data, into=dict) if is_text else ())
        if re.fullmatch(r"(train|val|test)\.[^.]+", key) and type(node) is dict and not is_set(node)
    ]
    # A model or a tokenizer that is no folder is a name on the Hub.
    is_pretrained = isinstance(model, dict) and model.get("_target_") in (HUGGINGFACE, TIMM)
    if is_pretrained and isinstance(model.get("path"), str):  # As timm's model cards write it.
        model["path"] = re.sub("^(hf.hub|local-dir):", "", model["path"])
    for node, name in ((data, "tokenizer"), (model if is_pretrained else {}, "path")):
        if isinstance(node.get(name), str) and os.path.isdir(os.path.expanduser(node[name])):
            paths.append((node, name))
    for node, name in paths:
        if node.get(name) is not None and not str(node[name]).startswith(RUN_FOLDER):
            node[name] = str(absolute(node[name]))


def format_config(
    composer: Composer, cfg: DictConfig, part: str, package: str | None, resolve: bool
) -> str:
    """For --cfg, whose `part` is job, hydra or all. The job is resolved, as it would run."""
    shown: Any = {} if part == "hydra" else hidden(_job_as_shown(composer, cfg, resolve))
    if part != "job":
        with composer.explaining(), _in_folder(cfg, RUN_FOLDER if resolve else ""):
            sanitized = Hydra.get_sanitized_hydra_cfg(cfg).hydra
            sanitized._set_parent(cfg)
            hydra: Any = OmegaConf.to_container(sanitized, resolve=resolve, enum_to_str=True)
        hydra["overrides"]["task"] = hidden_words(hydra["overrides"]["task"], Rules.of(cfg))
        hydra = hidden(hydra) if resolve else hydra
        is_alone = part == "hydra" and not (package or "").startswith("hydra")
        shown = hydra if is_alone else {"hydra": hydra, **shown}
    names = package.split(".") if package and package != "_global_" else []
    for name in names:
        known = shown if isinstance(shown, dict) else {}
        if name not in known:
            advice = suggestion(name, map(str, known)) if known else "Name a group or a key."
            raise UserError(f"--package {package}: the config has no {name}.\n{advice}")
        shown = known[name]
    if not isinstance(shown, dict | list):
        return f"{shown}\n"
    header = f"# @package {package}\n" if names else ""
    return header + yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)


def _job_as_shown(composer: Composer, cfg: DictConfig, resolve: bool) -> Node:
    try:
        config = composer.resolve(cfg)
    except UserError as error:
        if resolve or not isinstance(error.__cause__, errors.MissingMandatoryValue):
            raise
        as_written: Any = OmegaConf.to_container(cfg, enum_to_str=True)  # It shows what is ???.
        return {key: value for key, value in as_written.items() if key != "hydra"}
    asked = config["run_dir"]
    return {**moved(config, absolute(asked)), "run_dir": asked} if asked else config


def show_info(composer: Composer, cfg: DictConfig, topic: str) -> None:
    overrides = [*cfg.hydra.overrides.hydra, *cfg.hydra.overrides.task]
    secrets_written_in("", OmegaConf.to_container(cfg), Rules.of(cfg))
    with composer.explaining(overrides), redirect_stdout(io.StringIO()) as text:
        Hydra("anyrank", composer.loader).show_info(topic, composer.config_name, overrides)
    print(redacted(text.getvalue()), end="")


def complete(composer: Composer, request: str, typed: Sequence[str]) -> None:
    """Answer install=SHELL, uninstall=SHELL or query=SHELL. The last typed word is unfinished."""
    os.environ["COMP_LINE"] = " ".join(["anyrank", *typed])
    with suppress(UserError), composer.explaining():  # A half-typed line has no answer.
        Hydra("anyrank", composer.loader).shell_completion(composer.config_name, [request])

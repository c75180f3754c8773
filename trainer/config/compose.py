"""Composing a config with Hydra: overrides go in, and a plain dict, or --cfg's text, comes out.

Hydra's own entry point would make a folder on every rank, and picks a run's folder by the clock.
So this module and the sweep use the objects beneath it, which is why Hydra is bounded to 1.3.
"""

import io
import json
import numbers
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from copy import deepcopy
from enum import Enum
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import Container, DictConfig, ListConfig, OmegaConf, errors, read_write

from ...general_util import UserError, patched, redacted, replaced, suggestion
from ...general_util.distributed.topology import detect_launcher
from .checks import with_defaults, with_types
from .data_sources import NO_AUGMENTATION, PATH_KEYS, URL
from .deepspeed_file import adopt_settings
from .identity import LABEL, LABELLED_GROUPS, RUN_FOLDER, is_within, moved, teachers
from .keys import BUILT_IN, catalogue, explained, hint_for, options_of
from .limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, size_of
from .loader import Loader, allow_deleting_nulls, check_hydra_settings, is_given, users_files
from .overrides import escaped, hidden_words, parse_override, secrets_written_in
from .schema import HUGGINGFACE, TIMM, Node, is_set, key_info
from .secrets import MARK, Rules, hidden, marks_in, note_fallback
from .targets import import_modules
from .tree import walk

_LIMITS = ("max_steps", "max_tokens")
"""Set alone, either of these ends the run in place of the default number of epochs."""
_NOT_RELATIVE = re.compile(f"{RUN_FOLDER}|{URL.pattern}")
_SCALARS: dict[Any, Any] = {numbers.Integral: int, numbers.Real: float, str | os.PathLike: str}
_NOT_GLOBAL = (
    "the keys in the file of {0} land under `{0}`, where they have no effect.\n"
    "Start that file with the line: # @package _global_"
)


class Composer:
    def __init__(
        self,
        config_dirs: Sequence[Path] = (),
        config_path: Path | None = None,
        config_name: str | None = None,
    ) -> None:
        """The arguments are Hydra's --config-dir, --config-path and --config-name."""
        for folder in map(absolute, filter(None, [config_path, *config_dirs])):
            if not folder.is_dir():
                raise UserError(f"the config folder {folder} does not exist.\nName another.")
        self.config_name = (config_name or "config").removesuffix(".yaml")
        setup_globals()
        for resolver in (if_set, if_architecture):
            OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)
        JobRuntime().set("name", "anyrank")
        self.loader = Loader([*map(absolute, config_dirs)], config_path and absolute(config_path))

    def compose(self, overrides: Sequence[str], *, sweep: bool = False) -> DictConfig:
        """The config with its `hydra` node, unresolved."""
        lines = [str(override.input_line) for override in self.parse(overrides)]
        has_dist = any(re.match(r"[+~]*dist(=|$)", line) for line in lines)
        if detect_launcher(os.environ) == "deepspeed" and not has_dist:
            lines.insert(0, "dist=deepspeed")
        with self.explaining(lines):
            mode = RunMode.MULTIRUN if sweep else RunMode.RUN
            cfg = self.loader.load_configuration(self.config_name, lines, mode)
            check_hydra_settings(cfg, sweep or cfg.hydra.mode == RunMode.MULTIRUN)
        return cfg

    def resolve(self, cfg: DictConfig, folder: Path | None = None) -> Node:
        """Plain values, the same on any node and from any working directory.

        Without `folder`, a placeholder stands for the run folder until a Job is made.
        """
        _enter_folder(cfg, folder)
        return self.resolve_again(cfg)

    def resolve_again(self, cfg: DictConfig) -> Node:
        """For the config that was resolved last, after plain values in it have changed."""
        with self.explaining():
            config = _to_plain(cfg)
        choices, copies = dict(cfg.hydra.runtime.choices), teachers(config)
        _add_labels(config, choices)
        for group in config.keys() & choices.keys():
            if not key_info(group).kind:
                raise UserError(_NOT_GLOBAL.format(group))
        # Reports name a run after the options of the user's own groups, such as variant=small.
        own = [g for g in choices if not (BUILT_IN / re.split("[/@]", g)[0]).is_dir()]
        if labels := [f"{group}={choices[group]}" for group in own if choices[group]]:
            config[LABEL] = labels
        given = [line.partition("=")[0].lstrip("+") for line in cfg.hydra.overrides.task]
        if not is_given(cfg, "data.from_model"):  # A stored config has a mean either way.
            given += [key for key in ("data.mean", "data.std") if is_given(cfg, key)]
        config = _completed(config, given)
        _replace_defaults(config, cfg)
        _copy_model_to(copies, config)
        if cfg.hydra.mode == RunMode.MULTIRUN or config["run_dir"] == RUN_FOLDER:
            config["run_dir"] = None  # The folder of this job is yet to be chosen.
        return config

    def amend(self, stored: Node, overrides: Sequence[str], fresh: Sequence[str] = ()) -> Node:
        """A stored config with overrides applied. The `fresh` groups return to their defaults."""
        parsed = self.parse(overrides)
        choices = [o for o in parsed if self.loader.repository.group_exists(o.key_or_group)]
        changes = [override for override in parsed if override not in choices]
        groups, given = ([o.key_or_group for o in each] for each in (choices, changes))
        for group in groups:
            if not key_info(group).kind:  # Such as experiment, whose keys lie in other groups.
                raise UserError(f"a stored run cannot take another {group}.\nSet single keys.")
        # Defaults can depend on the model, as synthetic data does.
        model = stored["model"].get("name")
        is_known = model in self.loader.get_group_options("model") and "model" not in groups
        lines = [f"model={model}"] * is_known + [str(override.input_line) for override in choices]
        with replaced(self.loader, "used_groups", groups):
            composed = self.compose(lines)
        defaults = cast(Node, OmegaConf.to_container(composed))
        renewed = [*fresh, *groups, *["dist"] * (detect_launcher(os.environ) == "deepspeed")]
        config = escaped(stored) | {group: defaults.get(group) for group in renewed}
        for group in ("trainer", "dist", "engine"):
            config[group] = defaults[group] | (config.get(group) or {})
        secret_keys = {key for key, _ in marks_in(hidden(stored))}
        for override in changes:
            # The run may be older than the key, and a secret is given again as it was at first.
            is_new = override.type is OverrideType.CHANGE and key_info(override.key_or_group).kind
            if is_new or (override.is_add() and override.key_or_group in secret_keys):
                override.type = OverrideType.FORCE_ADD
        _enter_folder(composed, stored.get("run_dir"))
        with self.explaining(overrides):
            self.loader.validate_sweep_overrides_legal(changes, RunMode.RUN, from_shell=True)
            cfg = OmegaConf.create(with_defaults(config), flags={"struct": True})
            allow_deleting_nulls(cfg, changes)
            self.loader._apply_overrides_to_config(changes, cfg)
            import_modules(cfg.get("imports"))
            config = _to_plain(cfg)
        _add_labels(config, {group: composed.hydra.runtime.choices.get(group) for group in groups})
        if not any(is_within(key, "engine.config_file", "engine.config") for key in given):
            given += ["engine.zero_stage", "engine.offload"]  # It took them from its file at first.
        config = _completed(config, given)
        if "task" not in groups:
            kept = [
                k for k in teachers(stored) if not any(is_within(g, f"task.{k}") for g in given)
            ]
            _copy_model_to(kept, config)
        limits = [config["trainer"][key] for key in _LIMITS if f"trainer.{key}" in given]
        if any(limits) and "trainer.max_epochs" not in given:
            config["trainer"]["max_epochs"] = None
        return config

    def parse(self, overrides: Sequence[str]) -> list[Override]:
        hidden_words(overrides)  # An error may quote any of them.
        with self.explaining(overrides):
            return [parse_override(line, self.loader) for line in overrides if line != "\r"]

    def unused_primary_config(self) -> Path | None:
        """A config.yaml in a --config-dir folder, which the user may take to be in use."""
        paths = users_files(self.loader, "config") if self.config_name == "config" else []
        return next((path for path in paths if str(path) not in self.loader.files_read), None)

    @contextmanager
    def explaining(self, overrides: Sequence[str] = ()) -> Iterator[None]:
        """Turn Hydra's errors into ones that say how to fix the mistake."""
        try:
            yield
        except RecursionError:
            advice = "Check its defaults lists and interpolations."
            raise UserError(f"the config includes itself, or {TOO_DEEP}.\n{advice}") from None
        except (HydraException, errors.OmegaConfBaseException) as error:
            raise UserError(self._explanation(error, overrides)) from error

    def _explanation(self, error: Exception, overrides: Sequence[str]) -> str:
        message, cause = str(error).strip()[:2000], error.__cause__
        if isinstance(error, errors.MissingMandatoryValue):
            return f"{error.full_key} is not set.\nAdd {error.full_key}=…"
        if isinstance(error, errors.UnsupportedInterpolationType):
            return f"{message}\nName the module that registers it, as in imports=[resolvers]"
        if isinstance(error, MissingConfigException):
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            others = set(self.loader.get_group_options(group)) - {option}
            return explained(
                f"{group or 'the config folder'} has no option {option}.\n"
                f"{suggestion(option, others)} A config file of your own must be named "
                f"FOLDER/{error.missing_cfg_file}.yaml, and needs --config-dir FOLDER.",
                group,
            )
        if added := re.search(r"To append to your default list use \+((\S+)=.*)", message):
            return f"{added[2]} is a group of your own, so it needs a plus.\nWrite +{added[1]}"
        if misplaced := re.search(r"Could not override '\w+@(\w+)\.", message):
            return _NOT_GLOBAL.format(misplaced[1])
        if isinstance(cause, errors.ConfigAttributeError | errors.ConfigKeyError):
            for key in (line.partition("=")[0] for line in overrides):
                if is_within(key, str(cause.full_key)):
                    return self._unknown_key(key, cause.parent_node)
        return "\n".join([message, *str(cause or "").strip().splitlines()[:1]])

    def _unknown_key(self, key: str, parent: Any) -> str:
        keys = dict(walk(OmegaConf.to_container(parent._get_root()), into=dict))
        groups = [f"+{group}" for group in self.loader.list_groups("") if group not in catalogue()]
        hint = hint_for(key, [name for name in keys if not name.startswith("hydra")] + groups)
        if "+" not in hint and re.match(r"(model|optimizer|task|logger|\w+\.\w+)\.", key):
            hint += f" To pass a new argument, write +{key}=…"
        return explained(f"{key} is not a setting here.\n{hint}", key)


def absolute(path: Any) -> Path:
    if isinstance(path, str) and URL.match(path):
        raise UserError(
            f"{path} is a URL, where a local path is needed.\n"
            "To keep a run in a bucket, give the URL in remote, and not in run_dir."
        )
    return Path(os.path.abspath(os.path.expanduser(str(path))))


def _enter_folder(cfg: DictConfig, folder: object = None) -> None:
    """Let ${hydra:…} resolve, with `folder` as Hydra's output folder."""
    with read_write(cfg.hydra):
        cfg.hydra.runtime.output_dir = escaped(str(folder or RUN_FOLDER))
    HydraConfig.instance().set_config(cfg)


def folder_asked_for(cfg: DictConfig, *keys: str) -> str | None:
    """The first of these keys, such as hydra.run.dir, that names a folder."""
    _enter_folder(cfg)
    for key in keys:
        try:
            folder = OmegaConf.select(cfg, key, throw_on_missing=True)
        except errors.OmegaConfBaseException as error:
            raise UserError(f"cannot resolve {key}: {error}\nGive run_dir=FOLDER.") from error
        if folder and folder != RUN_FOLDER:
            return str(folder)
    return None


def if_set(key: str, value: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """A resolver, with which a pretrained model's file chooses its recipe."""
    return value if OmegaConf.select(_root_, key) else otherwise


def if_architecture(pattern: str, value: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """Likewise, by the start of timm's name for the model, which a folder has in config.json."""
    name = str(OmegaConf.select(_root_, "model.path")).removeprefix("local-dir:")
    with suppress(OSError, ValueError, KeyError, RuntimeError):
        name = json.loads(Path(name, "config.json").expanduser().read_bytes())["architecture"]
    return value if re.match(pattern, Path(name).name) else otherwise


def _to_plain(cfg: DictConfig) -> Node:
    """Resolved values that JSON and YAML can hold, without the `hydra` node.

    A secret that comes from an environment variable is replaced by a mark that names the variable.
    """
    resolve = Container._resolve_interpolation_from_parse_tree
    evaluate = Container._evaluate_custom_resolver
    rules, size, variables = Rules.of(cfg), 0, dict[str, str]()

    def grow(key: object, amount: int, depth: int = 0) -> None:
        nonlocal size
        size += amount
        if size > MAX_VALUES or depth > MAX_DEPTH:
            raise UserError(
                f"at {str(key)[:80]}, the config expands to over {MAX_VALUES:,} values or "
                f"{MAX_DEPTH} levels deep.\nCheck its interpolations, and keep large data in files."
            )

    def counting(*args: Any, **kwargs: Any) -> Any:
        """OmegaConf resolves a reference anew at each use, so ${a}${a} can double at every line."""
        result = resolve(*args, **kwargs)
        grow(kwargs["key"], size_of("${") + size_of(None if result is None else result._value()))
        return result

    def noting(*args: Any, **kwargs: Any) -> Any:
        name = str(next(iter(kwargs["inter_args"]), ""))
        fits_mark = MARK.fullmatch(f"<secret ${name}>")
        if kwargs["inter_type"] in ("oc.env", "env") and fits_mark:
            note_fallback(*kwargs["inter_args"])
            if os.environ.get(name):
                variables[name] = os.environ[name]
        return evaluate(*args, **kwargs)

    def convert(value: Any, key: str, depth: int) -> Any:
        grow(key, size_of(value), depth)
        if isinstance(value, Mapping):
            # Hydra leaves the ??? arguments of a partial for its caller to give.
            has_mark = isinstance(value, DictConfig) and "_partial_" in value.keys()  # noqa: SIM118
            is_partial = has_mark and value.get("_partial_") is True  # A miss would be slow.
            names = [n for n in value if not (is_partial and OmegaConf.is_missing(value, n))]
            return {name: convert(value[name], f"{key}.{name}", depth + 1) for name in names}
        if isinstance(value, list | tuple | ListConfig):
            return [convert(value[index], key, depth + 1) for index in range(len(value))]
        value = rules.with_marks(key, _scalar(value, key), variables)
        variables.clear()
        return value

    with (
        patched("omegaconf.base.Container._resolve_interpolation_from_parse_tree", counting),
        patched("omegaconf.base.Container._evaluate_custom_resolver", noting),
    ):
        return {str(name): convert(cfg[name], str(name), 1) for name in cfg if name != "hydra"}


def _scalar(value: Any, key: str) -> Any:
    if isinstance(value, bool | Enum | None):
        return value.name if isinstance(value, Enum) else value
    for kind, plain in _SCALARS.items():
        if isinstance(value, kind):
            return plain(value)
    raise UserError(
        f"{key} resolves to a {type(value).__name__}, which a run's config.yaml cannot hold.\n"
        "Give it a _target_ instead, such as hydra.utils.get_object with a path."
    )


def _add_labels(config: Node, choices: Mapping[str, Any]) -> None:
    """Name each group after its option, and note where `name` is no argument of the target."""
    for group in (group for group in LABELLED_GROUPS if isinstance(config.get(group), dict)):
        node, choice = config[group], choices.get(group)
        is_built_in = node.get("name") == choice and str(choice) in options_of(group)
        is_ours = "name" not in node or is_built_in or node.get(LABEL) == "anyrank"
        if group == "model" and "_target_" in node:
            # What ${model} has left in other nodes.
            for copy in [other for _, other in walk(config) if other == node and other is not node]:
                copy[LABEL] = "anyrank" if is_ours else "user"
        target = str(node.get("_target_") or "")
        node.setdefault("name", choice or target.rpartition(".")[2] or None)
        # The label "custom" never reaches a target, and these targets take no name.
        may_take_name = target and not target.startswith(("anyrank.", "torch."))
        if is_ours and may_take_name and node["name"] != "custom":
            node[LABEL] = "anyrank"


def _copy_model_to(keys: list[str], config: Node) -> None:
    """A teacher gets the weights of init_from only while its node equals the model's."""
    for key in keys:
        label = config["task"][key].get(LABEL, "anyrank")
        config["task"][key] = deepcopy(config["model"]) | {LABEL: label}


def _replace_defaults(config: Node, cfg: DictConfig) -> None:
    """Those that give way to other keys of the user's."""
    trainer, data, model = config["trainer"], config["data"], config["model"]
    if any(map(trainer.get, _LIMITS)) and not is_given(cfg, "trainer.max_epochs"):
        trainer["max_epochs"] = None
    if is_set(data["transform"]):  # It is meant to replace a published set's augmentation.
        left = [key for key in NO_AUGMENTATION if key in data and not is_given(cfg, f"data.{key}")]
        data |= {key: NO_AUGMENTATION[key] for key in left}
    # Fine-tuning gains from crops and flips. A frozen body runs once only without them.
    elif model.get("_target_") == TIMM and not model.get("head_only") and "augment" in data:
        data["augment"] = True if data["augment"] is None else data["augment"]
    if data.get("augment") and not is_given(cfg, "data.flip"):
        data["flip"] = True


def _completed(config: Node, given: Collection[str]) -> Node:
    """With every common key, typed values, absolute paths and the DeepSpeed file's settings."""
    hidden(config)  # Learns its secrets, since an error may quote any value.
    config = with_types(with_defaults(config))
    _make_paths_absolute(config)
    data = config["data"]
    # A lone transform was written to match the mean that the other splits get.
    is_lone = is_set(data["transform"]) != is_set(data["eval_transform"])
    if is_lone and config["model"].get("_target_") != TIMM:
        data["from_model"] = None
    elif isinstance(data["from_model"], list):
        data["from_model"] = [key for key in data["from_model"] if f"data.{key}" not in given]
    adopt_settings(config, kept=given)
    return config | {"engine": with_types(config["engine"], "engine")}


def _make_paths_absolute(config: Node) -> None:
    """A stored run must find its files from any working directory."""
    data, model = config["data"], config["model"]
    paths = [(data, name) for name in ("root", "labels", *PATH_KEYS)]
    paths += [(config["engine"], "config_file")] + [
        (node, "path")
        for key, node in (walk(data, into=dict) if "tokenizer" in data else ())  # Files of text.
        if re.fullmatch(r"(train|val|test)\.[^.]+", key) and type(node) is dict and not is_set(node)
    ]
    is_pretrained = model.get("_target_") in (HUGGINGFACE, TIMM)
    if is_pretrained and isinstance(model.get("path"), str):  # As timm's model cards write it.
        model["path"] = re.sub("^(hf.hub|local-dir):", "", model["path"])
    # A model or a tokenizer that is no folder is a name on the Hub.
    for node, name in ((data, "tokenizer"), (model if is_pretrained else {}, "path")):
        if isinstance(node.get(name), str) and os.path.isdir(os.path.expanduser(node[name])):
            paths.append((node, name))
    for node, name in paths:
        if node.get(name) is not None and not _NOT_RELATIVE.match(str(node[name])):
            node[name] = str(absolute(node[name]))


def format_config(
    composer: Composer, cfg: DictConfig, part: str, package: str | None, resolve: bool
) -> str:
    """For --cfg, whose `part` is job, hydra or all. The job is resolved, as it would run."""
    shown = {} if part == "hydra" else hidden(_job_as_shown(composer, cfg, resolve))
    if part != "job":
        _enter_folder(cfg)
        sanitized = Hydra.get_sanitized_hydra_cfg(cfg).hydra
        sanitized._set_parent(cfg)
        with composer.explaining():
            hydra: Any = OmegaConf.to_container(sanitized, resolve=resolve, enum_to_str=True)
        hydra["overrides"]["task"] = hidden_words(hydra["overrides"]["task"], Rules.of(cfg))
        shown = {"hydra": hidden(hydra) if resolve else hydra, **shown}
    parts, key = dict(walk(shown, into=dict)), (package or "").removeprefix("_global_")
    if key not in parts:
        raise UserError(f"--package: the config has no {key}.\n{hint_for(key, parts)}")
    if not isinstance(parts[key], dict | list):
        return str(parts[key])
    header = f"# @package {key}\n" if key else ""
    return header + yaml.safe_dump(parts[key], sort_keys=False, allow_unicode=True).rstrip("\n")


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


def format_info(composer: Composer, cfg: DictConfig, topic: str) -> str:
    overrides = [*cfg.hydra.overrides.hydra, *cfg.hydra.overrides.task]
    secrets_written_in("", OmegaConf.to_container(cfg), Rules.of(cfg))
    with composer.explaining(overrides), redirect_stdout(io.StringIO()) as text:
        Hydra("anyrank", composer.loader).show_info(topic, composer.config_name, overrides)
    return redacted(text.getvalue()).rstrip("\n")


def complete(composer: Composer, request: str, typed: Sequence[str]) -> None:
    """Answer install=SHELL, uninstall=SHELL or query=SHELL. The last typed word is unfinished."""
    os.environ["COMP_LINE"] = " ".join(["anyrank", *typed])
    with composer.explaining():
        Hydra("anyrank", composer.loader).shell_completion(composer.config_name, [request])

"""Hydra's config loader, with checks of each file that it loads and of Hydra's own settings."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from ...general_util import UserError
from .identity import RUN_FOLDER, defines_experiment
from .keys import BUILT_IN
from .limits import load_yaml, read_limited
from .overrides import escaped, hidden_override
from .secrets import Rules
from .targets import import_modules
from .tree import leaves

BASE = "anyrank"
"""Another name of the built-in config.yaml, for users whose own file is called config.yaml."""
_MAX_LOADS = 200  # Hydra asks for a file about twice each time that a defaults list includes it.


class _FileSource(FileConfigSource):
    def file_of(self, config_path: str) -> Path:
        is_base = config_path == BASE and Path(self.path) == BUILT_IN
        return Path(self.path, self._normalize_file_name("config" if is_base else config_path))

    def is_config(self, config_path: str) -> bool:
        return os.path.isfile(self.file_of(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.file_of(config_path)
        try:
            text = read_limited(path).decode("utf-8-sig")
            if not isinstance(content := load_yaml(text, get_yaml_loader()), dict | list | None):
                raise ValueError("it holds no `key: value` lines")
            # Hydra would see only a line that no other comment precedes.
            package = re.search(r"^ *#[ \t]*@package[ \t]+(\S+)\s*?(#.*)?$", text, re.MULTILINE)
            if package and re.search(r"^ *[^#%\s-]", text[: package.start()], re.MULTILINE):
                raise ValueError("its @package line comes after its first key")
            config = OmegaConf.create({} if content is None else content)
        except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
            cause = str(error).replace("<unicode string>", path.name)
            raise UserError(f"cannot read {path} as YAML in UTF-8: {cause}\nChange it.") from error
        values = str(len(list(leaves(content))))
        header = {"package": package and package[1], "values": values, "file": str(path)}
        return ConfigResult(self.provider, f"file://{self.path}", config, header)


class _Repository(ConfigRepository):
    """Reads every folder, also that of an installed package, as a `_FileSource`."""

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        for index, source in enumerate(self.sources):
            if source.scheme() == "file":
                self.sources[index] = _FileSource(source.provider, source.path)
            elif (
                source.scheme() == "pkg" and "searchpath" in source.provider and source.available()
            ):
                self.sources[index] = _FileSource(source.provider, str(files(source.path)))


class _CheckingRepository(CachingConfigRepository):
    """Lives for one composition, and checks each file that a defaults list includes."""

    def __init__(self, loader: "Loader", overrides: list[str]) -> None:
        super().__init__(loader.repository)
        self._loader, self._loads = loader, Counter[str]()
        self.overrides = OverridesParser.create().parse_overrides(overrides)

    def load_config(self, config_path: str) -> ConfigResult | None:
        name = "hydra/output/anyrank" if config_path == "hydra/output/default" else config_path
        try:
            result = super().load_config(name)
        except ValueError as error:  # A malformed defaults list.
            raise UserError(f"{error}.\nChange the defaults list of {name}.") from error
        header = result.header if result else {}
        # A large file counts as several, so that its copies stay within the limit on values.
        self._loads[name] += 1 + int(header.get("values") or 0) // 1000
        if self._loads[name] > _MAX_LOADS:
            raise UserError(
                f"the config {name} includes itself, or the defaults lists include too much.\n"
                f"Check those that name {name}. For anyrank's own config.yaml, write `- {BASE}`."
            )
        if file := header.get("file"):
            self._loader.files_read.add(file)
            group, used = name.rpartition("/")[0], self._loader.used_groups
            if Path(file).is_relative_to(BUILT_IN) and group and (used is None or group in used):
                for path in users_files(self, name):
                    raise UserError(f"{path} has the name of a built-in config.\nRename it.")
        return result


class Loader(ConfigLoaderImpl):
    used_groups: Sequence[str] | None = None
    """The groups whose options end up in the config, if not all do."""

    def __init__(self, folders: Sequence[Path], first_folder: Path | None) -> None:
        """The built-in configs come after `first_folder`, and before `folders`."""
        search_path = create_config_search_path(f"file://{BUILT_IN}")
        for folder in folders:
            search_path.prepend("user", f"file://{folder}", SearchPathQuery(provider="schema"))
        if first_folder:
            search_path.prepend("user", f"file://{first_folder}", SearchPathQuery(provider="main"))
        super().__init__(search_path)
        self.repository = _Repository(search_path)
        self.files_read: set[str] = set()

    def load_configuration(self, *args: Any, **kwargs: Any) -> DictConfig:
        cfg = super().load_configuration(*args, **kwargs)
        _hide_secrets_in_dirname(cfg)
        cfg.hydra.runtime.output_dir = RUN_FOLDER
        cfg.hydra.job.chdir = bool(cfg.hydra.job.chdir)  # Hydra's launchers take null for true.
        # Reading this list must give the overrides as typed, for each job of a sweep to resolve.
        cfg.hydra.overrides.task = escaped(OmegaConf.to_container(cfg.hydra.overrides.task))
        import_modules(cfg.get("imports"))
        return cfg

    def load_sweep_config(self, *args: Any, **kwargs: Any) -> DictConfig:
        cfg = super().load_sweep_config(*args, **kwargs)
        check_hydra_settings(cfg, sweep=False)
        cfg.hydra.mode = RunMode.MULTIRUN
        return cfg

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        # The loader must not keep the overrides: a launcher plugin pickles it, secrets and all.
        repository = _CheckingRepository(self, overrides)
        self._process_config_searchpath(config_name, repository.overrides, repository)
        return repository.overrides, repository

    def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
        cfg = super()._compose_config_from_defaults_list(defaults, repo)
        given = [(override.key_or_group, override.value()) for override in repo.overrides]
        for default in defaults:
            file = repo.load_config(default.config_path)
            if file.path != f"file://{BUILT_IN}" and not default.package.startswith("hydra"):
                given.append((default.package, OmegaConf.to_container(file.config)))
        keys = {key for package, content in given for key, _ in leaves(content, package)}
        cfg._set_flag([f"given {key}" for key in keys], True)  # Each call visits every node.
        is_group = self.repository.group_exists
        allow_deleting_nulls(cfg, [o for o in repo.overrides if not is_group(o.key_or_group)])
        return cfg


def users_files(repository: Any, name: str) -> list[Path]:
    """Those of this name, such as model/net, in any folder but the built-in one."""
    sources = [each for each in repository.get_sources() if isinstance(each, _FileSource)]
    paths = [each.file_of(name) for each in sources if Path(each.path).resolve() != BUILT_IN]
    return list(filter(Path.is_file, paths))


def is_given(cfg: DictConfig, key: str) -> bool:
    """Whether a file or an override of the user's has set it. Only a default may give way."""
    return bool(cfg._get_flag(f"given {key}"))


def allow_deleting_nulls(cfg: DictConfig, overrides: Sequence[Override]) -> None:
    """Hydra takes a null key for a missing one and refuses ~key, so such a key gets a value."""
    for key in (o.key_or_group for o in overrides if o.is_delete() and o.value() is None):
        if OmegaConf.select(cfg, key, default=0, throw_on_resolution_failure=False) is None:
            OmegaConf.update(cfg, key, "removed")


def check_hydra_settings(cfg: DictConfig, sweep: bool) -> None:
    """A project's template may ask Hydra for what anyrank does in its own way."""
    for key in ("hydra.job.chdir", "hydra.job.env_set", "hydra.callbacks"):
        if OmegaConf.select(cfg, key):
            raise UserError(f"{key} has no effect in anyrank.\nLeave it out.")
    folders = ["run_dir", "hydra.run.dir", *["hydra.sweep.dir"] * sweep]
    for key, value in leaves(OmegaConf.to_container(cfg)):
        if sweep and key == "hydra.sweep.subdir" and value not in (".", "./", "", None):
            raise UserError(
                f"{key}={value}, but anyrank names a sweep's folders after their experiments.\n"
                f"Leave it out, or add {key}=. to the command."
            )
        # A job's number would go to another experiment once the sweep is changed.
        has_number = re.search(r"\$\{hydra[.:]job\.(num|id)\}", str(value))
        if has_number and (key in folders or defines_experiment(key)):
            raise UserError(
                f"{key}={value}, but anyrank does not number its jobs.\n"
                "Leave the number out, or sweep over the values themselves, as in -m seed=0,1,2"
            )


def _hide_secrets_in_dirname(cfg: DictConfig) -> None:
    """${hydra.job.override_dirname} names folders after the overrides."""
    job, rules = cfg.hydra.job, Rules.of(cfg)
    separator = job.config.override_dirname.kv_sep
    for _, line in leaves(OmegaConf.to_container(cfg.hydra.overrides.task)):
        shown = hidden_override(line, rules, lambda _: "secret")
        shown = re.sub(r"\$\{oc\.env:(\w+)[^{}]*\}", partial(_name_if_secret, rules), shown)
        if shown != line:
            old, new = (text.replace("=", separator) for text in (line, shown))
            job.override_dirname = job._get_node("override_dirname")._value().replace(old, new)


def _name_if_secret(rules: Rules, variable: re.Match[str]) -> str:
    key, value = variable.string.partition("=")[0].lstrip("+"), os.environ.get(variable[1])
    is_secret = any(rules.spans(name, value) for name in (key, variable[1]))
    return variable[1] if is_secret else variable[0]

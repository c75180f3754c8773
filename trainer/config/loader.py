"""Hydra's config loader, with a check of each file that it loads and limits on their size."""

import os
import pickle
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from importlib import resources
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from ...general_util.errors import UserError
from .limits import MAX_VALUES, count_values, load_yaml, read_limited
from .overrides import escaped, hidden_override, quoted
from .schema import BUILT_IN
from .secrets import Rules
from .targets import import_modules
from .tree import leaves

BASE = "anyrank"
"""Another name of the built-in config.yaml, for users whose own file is called config.yaml."""
_REPLACEABLE_KEYS = (
    *("trainer.max_epochs", "data.crop_padding", "data.flip"),
    *("data.mean", "data.std", "data.from_model"),
)
"""Their defaults give way to other keys of the user's. What the user has set never does."""
# Hydra asks for a file about twice each time that a defaults list includes it.
_MAX_LOADS, _MAX_LOADED_VALUES = 200, 4 * MAX_VALUES
_FOLDERS = (
    ("run", "dir", "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}", ""),
    ("sweep", "dir", "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}", ""),
    ("sweep", "subdir", "${hydra.job.num}", "."),
)


@lru_cache(maxsize=64)
def _parsed(text: str) -> bytes:
    """A sweep reads the same files for each job. Unpickling is the quickest way to a copy."""
    if not isinstance(content := load_yaml(text, get_yaml_loader()), dict | list | None):
        raise ValueError("it holds no `key: value` lines")
    header = {"package": _package_of(text), "values": str(count_values(text))}
    return pickle.dumps((header, OmegaConf.create({} if content is None else content)))


def _package_of(text: str) -> str | None:
    """The @package among a file's opening comments. Hydra sees only one on the first line."""
    has_content = False
    for line in text.splitlines():
        match = re.fullmatch(r"# *@package\s+(\S+)\s*(#.*)?", line if has_content else line.strip())
        if match and has_content:
            raise ValueError("its @package line comes after its first key")
        if match:
            return match[1]
        has_content = has_content or not re.match(r"\s*(#|$)|---|%YAML", line)
    return None


class _FileSource(FileConfigSource):
    def file_of(self, config_path: str) -> Path:
        is_base = config_path == BASE and Path(self.path) == BUILT_IN
        return Path(self.path, self._normalize_file_name("config" if is_base else config_path))

    def is_config(self, config_path: str) -> bool:
        return os.path.isfile(self.file_of(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.file_of(config_path)
        try:
            header, config = pickle.loads(_parsed(read_limited(path).decode("utf-8-sig")))
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from error
        except yaml.YAMLError as error:
            cause = str(error).replace("<unicode string>", path.name)
            raise UserError(f"{path} is not valid YAML: {cause}") from error
        except (OSError, ValueError, OmegaConfBaseException) as error:
            cause = str(error).splitlines()[0]
            raise UserError(f"cannot read {path}: {cause}.\nChange that file.") from error
        header["file"] = str(path)
        return ConfigResult(self.provider, f"file://{self.path}", config, header)


class _Repository(ConfigRepository):
    """Reads every folder, also that of an installed package, as a `_FileSource`."""

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        for index, source in enumerate(self.sources):
            folder: object = Path(source.path) if source.scheme() == "file" else None
            if source.scheme() == "pkg" and source.provider.startswith("hydra.searchpath"):
                with suppress(ImportError, ValueError, TypeError):  # Hydra warns of these.
                    folder = resources.files(source.path)
            if isinstance(folder, Path):
                self.sources[index] = _FileSource(source.provider, str(folder))


class _CheckingRepository(CachingConfigRepository):
    """Lives for one composition, and checks each file that a defaults list includes."""

    def __init__(self, loader: "Loader", overrides: list[str]) -> None:
        super().__init__(loader.repository)
        self._loader = loader
        self.overrides = OverridesParser.create().parse_overrides(overrides)
        self._loads: Counter[str] = Counter()
        self._values = 0
        self.user_files: dict[str, Any] = {}

    def load_config(self, config_path: str) -> ConfigResult | None:
        try:
            if (result := super().load_config(config_path)) is None:
                return None
        except ValueError as error:  # A malformed defaults list.
            raise UserError(f"{error}.\nChange the defaults list of {config_path}.") from error
        if file := result.header.get("file"):
            self._loader.files_read.add(file)
        group, used = config_path.rpartition("/")[0], self._loader.used_groups
        if result.path != f"file://{BUILT_IN}":
            self.user_files[config_path] = result.config
        elif group and (used is None or group in used) and config_path not in self._loads:
            self._refuse_hidden_file(config_path)
        self._loads[config_path] += 1
        self._values += int(result.header.get("values") or 0)
        if self._loads[config_path] > _MAX_LOADS or self._values > _MAX_LOADED_VALUES:
            name = self._loads.most_common(1)[0][0]
            raise UserError(
                f"the config {name} includes itself, or the defaults lists include too much.\n"
                f"Check those that name {name}. For anyrank's own config.yaml, write `- {BASE}`."
            )
        return result

    def _refuse_hidden_file(self, config_path: str) -> None:
        sources = [each for each in self.get_sources() if isinstance(each, _FileSource)]
        paths = [s.file_of(config_path) for s in sources if Path(s.path).resolve() != BUILT_IN]
        for path in filter(Path.is_file, [*paths, *(path.with_suffix(".yml") for path in paths)]):
            raise UserError(
                f"{path} has the name of a built-in config, which would win over it.\n"
                f"Rename it, such as to my_{path.stem}.yaml."
            )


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
        cfg.hydra.job.chdir = bool(cfg.hydra.job.chdir)  # Hydra's launchers take null for true.
        # A primary config that leaves out anyrank's has Hydra's folders, which go by the clock.
        for group, key, hydras, ours in _FOLDERS if cfg.hydra.output_subdir == ".hydra" else ():
            if cfg.hydra[group]._get_node(key)._value() == hydras:
                cfg.hydra[group][key] = ours
        # Reading this list must give the overrides as typed, for each job of a sweep to resolve.
        cfg.hydra.overrides.task = escaped(OmegaConf.to_container(cfg.hydra.overrides.task))
        import_modules(cfg.get("imports"))
        return cfg

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        cfg = super().load_sweep_config(master_config, sweep_overrides)
        cfg.hydra.mode = RunMode.MULTIRUN
        return cfg

    @staticmethod
    def validate_sweep_overrides_legal(
        overrides: list[Override], run_mode: RunMode, from_shell: bool = True
    ) -> None:
        for override in overrides if run_mode == RunMode.RUN else ():
            if override.value_type is ValueType.SIMPLE_CHOICE_SWEEP:
                raise UserError(
                    f"{override.input_line} gives several values.\nAdd -m to sweep over them. "
                    f"If it is one value, write {quoted(str(override.input_line))}"
                )
        ConfigLoaderImpl.validate_sweep_overrides_legal(overrides, run_mode, from_shell)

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
        given += [
            (default.package, OmegaConf.to_container(repo.user_files[default.config_path]))
            for default in defaults
            if default.config_path in repo.user_files
        ]
        keys = {key for package, content in given for key, _ in leaves(content, package)}
        for key in _REPLACEABLE_KEYS:
            cfg._set_flag(f"default {key}", key not in keys)
        is_group = self.repository.group_exists
        allow_deleting_nulls(cfg, [o for o in repo.overrides if not is_group(o.key_or_group)])
        return cfg


def allow_deleting_nulls(cfg: DictConfig, overrides: Sequence[Override]) -> None:
    """Hydra takes a null key for a missing one and refuses ~key, so such a key gets a value."""
    for key in (o.key_or_group for o in overrides if o.is_delete() and o.value() is None):
        if OmegaConf.select(cfg, key, default=0, throw_on_resolution_failure=False) is None:
            OmegaConf.update(cfg, key, "removed")


def is_left_at_default(cfg: DictConfig, key: str) -> bool:
    """Whether no file or override of the user's has set this one of the `_REPLACEABLE_KEYS`."""
    return bool(cfg._get_flag(f"default {key}"))


def _hide_secrets_in_dirname(cfg: DictConfig) -> None:
    """${hydra.job.override_dirname} names folders after the overrides."""
    job, rules = cfg.hydra.job, Rules.of(cfg)
    separator = job.config.override_dirname.kv_sep
    for line in cast(list[str], OmegaConf.to_container(cfg.hydra.overrides.task)):
        shown = hidden_override(line, rules, lambda _: "secret")
        shown = re.sub(r"\$\{oc\.env:(\w+)[^{}]*\}", _name_if_secret, shown)
        if shown != line:
            old, new = (text.replace("=", separator) for text in (line, shown))
            job.override_dirname = job._get_node("override_dirname")._value().replace(old, new)


def _name_if_secret(variable: re.Match[str]) -> str:
    key, value = variable.string.partition("=")[0], os.environ.get(variable[1])
    is_secret = any(Rules().spans(name, value) for name in (key, variable[1]))
    return variable[1] if is_secret else variable[0]

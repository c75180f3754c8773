"""Hydra's flags that print something and stop: --cfg, --info and shell completion."""

import io
import os
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

import yaml
from hydra._internal.hydra import Hydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue

from ...general_util.errors import UserError, suggestion
from ...general_util.redaction import redacted
from .compose import Composer, absolute, in_folder
from .identity import RUN_FOLDER, moved
from .overrides import hidden_words, secrets_written_in
from .schema import Node
from .secrets import Rules, hidden


def format_config(
    composer: Composer, cfg: DictConfig, part: str, package: str | None, resolve: bool
) -> str:
    """`part` is job, hydra or all. The job is shown as it would run, so always resolved."""
    shown: Any = {} if part == "hydra" else hidden(_job(composer, cfg, resolve))
    if part != "job":
        with composer.explaining(), in_folder(cfg, RUN_FOLDER if resolve else ""):
            sanitized = Hydra.get_sanitized_hydra_cfg(cfg).hydra
            sanitized._set_parent(cfg)
            hydra: Any = OmegaConf.to_container(sanitized, resolve=resolve, enum_to_str=True)
        hydra["overrides"]["task"] = hidden_words(hydra["overrides"]["task"], Rules.of(cfg))
        hydra = hidden(hydra) if resolve else hydra
        is_alone = part == "hydra" and not (package or "").startswith("hydra")
        shown = hydra if is_alone else {"hydra": hydra, **shown}
    if package in (None, "_global_"):
        return yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)
    for name in str(package).split("."):
        known = shown if isinstance(shown, dict) else {}
        if name not in known:
            advice = suggestion(name, map(str, known)) if known else "Name a group or a key."
            raise UserError(f"--package {package}: the config has no {name}.\n{advice}")
        shown = known[name]
    if not isinstance(shown, dict | list):
        return f"{shown}\n"
    return f"# @package {package}\n{yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)}"


def _job(composer: Composer, cfg: DictConfig, resolve: bool) -> Node:
    try:
        config = composer.resolve(cfg)
    except UserError as error:
        if resolve or not isinstance(error.__cause__, MissingMandatoryValue):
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
    hydra = Hydra("anyrank", composer.loader)
    if request.startswith("query="):
        with suppress(UserError), composer.explaining():  # A half-typed line has no answer.
            hydra.shell_completion(composer.config_name, [request])
    else:
        hydra.shell_completion(composer.config_name, [request])

"""Checking the `hydra` node, where a template may ask for what anyrank does in its own way."""

import re

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...general_util.errors import UserError
from .identity import defines_experiment
from .secrets import leaves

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

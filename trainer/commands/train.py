"""`anyrank train`, `resume` and `doctor`: from a command line to a job. Imports no torch."""

import os
from pathlib import Path

from omegaconf import DictConfig

from ...general_util import UserError, log
from ...general_util.distributed.topology import detect_launcher
from ..config import DistSettings, Job, Node, Settings, check_config, is_within, moved
from ..config.checks import foreign_engine_keys
from ..config.compose import Composer, folder_asked_for, format_config, format_info
from ..config.job import title_of
from ..config.schema import EngineSettings
from ..launch.mirror import working_copy_of
from ..launch.ranks import choose_folder
from ..runs import fetch, url_of
from ..runs.code import with_code_of
from ..runs.trust import trusts
from .opening import to_train
from .start import start


def train(
    composer: Composer,
    overrides: list[str],
    multirun: bool,
    show: str | None,
    package: str | None,
    resolve: bool,
    info: str | None,
) -> int | str:
    if (package or resolve) and not show:
        raise UserError("--package and --resolve say how to print the config.\nAdd --cfg job.")
    cfg = composer.compose(overrides, sweep=multirun)
    if show:
        return format_config(composer, cfg, show, package, resolve)
    if info:
        return format_info(composer, cfg, info)
    if unused := composer.unused_primary_config():
        log.warning(f"{unused} is not used. To start from it, name its folder with --config-path.")
    if multirun or str(cfg.hydra.mode) == "RunMode.MULTIRUN":
        from .sweep import run_sweep

        return run_sweep(composer, cfg, overrides).status
    return start(single_job("train", composer, cfg, overrides))


def doctor(composer: Composer, overrides: list[str]) -> int:
    return start(single_job("doctor", composer, composer.compose(overrides), overrides))


def single_job(kind: str, composer: Composer, cfg: DictConfig, overrides: list[str]) -> Job:
    for group in ("hydra/launcher", "hydra/sweeper"):
        if (choice := cfg.hydra.runtime.choices[group]) != "basic":
            raise UserError(f"{group}={choice} has no effect on a single run.\nAdd -m.")
    for key in overridden_keys(composer, overrides):
        if is_within(key, "sweep"):
            raise UserError(f"{key} has no effect on a single run.\nAdd -m.")
    config = composer.resolve(cfg)
    check_config(config)
    asked = config["run_dir"] or folder_asked_for(cfg, "hydra.run.dir")
    if config["remote"] and not asked:
        asked = working_copy_of(config["remote"])
    folder = choose_folder(cfg, asked, title_of(config) if kind == "train" else kind, overrides)
    if "${hydra:" in repr(cfg):  # A resolver may compute something from the folder.
        config = composer.resolve(cfg, folder)
    files = sorted(composer.loader.files_read)
    return Job(kind, {**config, "run_dir": str(folder)}, config_files=files)


def resume(composer: Composer, overrides: list[str], folder: Path, code: str, trust: bool) -> int:
    url, keys = url_of(folder), overridden_keys(composer, overrides)
    if "run_dir" in keys:
        raise UserError("resume goes on in the run's own folder.\nUse anyrank fork for another.")
    with to_train(fetch(folder, "setup"), code, trust) as run:
        remote = url or run.config.get("remote")
        if "remote" in keys and url:
            raise UserError("a run that is resumed by its URL goes on there.\nLeave remote out.")
        if remote and not (url or "remote" in keys or trust or trusts(run)):
            raise UserError(
                f"this account did not make {run.path}, which would be uploaded to {remote}.\n"
                "Add --trust for that, or remote=null."
            )
        config = resumed_config(run.config, composer, overrides, remote)
        job = Job("train", moved(config, working_copy_of(url) if url else run.path))
        return start(with_code_of(run, job) if code == "run" else job)


def resumed_config(
    stored: Node, composer: Composer, overrides: list[str], remote: str | None = None
) -> Node:
    # What tied the last attempt to its machines does not carry over.
    dist = stored["dist"] | {"node_rank": None, "init_method": None}
    if dist["name"] != "slurm":
        dist["nnodes"] = None
    if detect_launcher(os.environ) != "none":
        dist |= {"nproc": None, "nnodes": None}
    config = composer.amend(stored | {"dist": dist, "remote": remote}, overrides)
    # The last attempt's engine may have had settings that mean nothing to this one.
    ranks = DistSettings(**{key: config["dist"][key] for key in ("name", "pipeline_parallel")})
    engine = Settings(dist=ranks, engine=EngineSettings(config["engine"]["name"])).engine_name
    for key in foreign_engine_keys(engine):
        if f"engine.{key}" not in overridden_keys(composer, overrides):
            config["engine"][key] = getattr(EngineSettings, key)
    return config


def overridden_keys(composer: Composer, overrides: list[str]) -> list[str]:
    return [override.key_or_group for override in composer.parse(overrides)]


def refuse_other_keys(given: list[str], taken: tuple[str, ...], command: str) -> None:
    for key in given:
        if not is_within(key, *taken):
            raise UserError(f"{key} has no effect on {command}.\nIt takes: {', '.join(taken)}.")

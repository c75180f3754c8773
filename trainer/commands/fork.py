"""`anyrank fork`: a new run with another's state and history up to a step."""

from pathlib import Path
from typing import Any

from ...general_util import RunError, UserError, log, replacing
from ...general_util.distributed.processes import environment
from ..config import Job, Node, check_config, is_within, moved, path_override
from ..config.checks import stored_part
from ..config.compose import Composer, absolute
from ..config.identity import identity
from ..config.secrets import split_secrets
from ..runs import RecordWriter, StoredRun, open_run, url_of
from ..runs.metrics import copy_pictures
from ..runs.run_folder import holds_run, make_folder
from ..runs.trust import remember
from .opening import to_train
from .rebuild import RunCopy, check_step, rebuild
from .start import start
from .train import resumed_config


def fork(
    composer: Composer, overrides: list[str], folder: Path, step: int, code: str, trust: bool
) -> int:
    """The same command goes on with a fork that exists already."""
    parsed = composer.parse(overrides)
    places = [override for override in parsed if override.key_or_group == "run_dir"]
    if not places:
        raise UserError("a fork needs a folder of its own.\nAdd run_dir=NEW.")
    changes = [str(override.input_line) for override in parsed if override not in places]
    target = absolute(places[-1].value())
    with to_train(folder, code, trust, step) as run:
        last, dist = run.attempt(), run.config["dist"]
        if dist["name"] != "slurm" and len(last.get("hosts", ())) == 1 and last["world_size"] > 1:
            # Ranks that a launcher started are started by anyrank now, to keep the same bits.
            dist = dist | {"nproc": last["world_size"]}
        config = moved(resumed_config(run.config | {"dist": dist}, composer, changes), target)
        with environment(split_secrets(config)[1]):  # Rebuilding the parent's steps needs them too.
            check_step(run, step, lowest=0)
            check_config(config)
            _create(run, step, config, code, trust)
            return start(RunCopy(run, target, code).with_code(Job("train", config), step))


def _create(run: StoredRun, step: int, config: Node, code: str, trust: bool) -> None:
    """Unless it is there. In a scratch folder first, so that it appears whole or not at all."""
    folder, dist = Path(config["run_dir"]), config["dist"]
    before, after = identity(run.config), identity(config)
    changed = sorted(key for key in before | after if before.get(key) != after.get(key))
    if fixed := [key for key in changed if _is_in_checkpoint(key, run.config, config)]:
        raise UserError(
            f"a fork takes over the weights and the optimizer's state, so {fixed[0]} cannot change."
            f"\nTrain a new run with {path_override('init_from', run.path)}, or from a "
            "checkpoint's folder."
        )
    if folder.resolve().is_relative_to(run.path.resolve()):
        raise UserError(f"run_dir={folder} lies in the run that is forked.\nChoose another folder.")
    parent = {"path": url_of(run.path) or str(run.path), "step": step}
    if holds_run(folder) and open_run(folder).stored.parent == parent:
        return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists already.\nGive the fork a new run_dir.")
    make_folder(folder.parent)
    submitted = dist | {"wait": True, "dry_run": False} if dist["name"] == "slurm" else None
    try:
        with replacing(folder) as scratch:
            scratch.mkdir()
            copy_pictures(run.path, scratch, step)
            rebuild(run, step, scratch, code, trust, submitted)
            writer = RecordWriter(scratch, open_run(scratch).stored)
            data = writer.record.data
            if data and any(is_within(key, "data") for key in changed):
                data = data | {"fingerprint": "", "sizes": None, "repeats": True}
            writer.write_config(config)
            remember(scratch, [])
            # Under trainer.max_minutes, a fork has a budget of its own.
            attempts = [each | {"seconds": 0} for each in run.attempts_before(step)]
            writer.update(status="interrupted", parent=parent, data=data, attempts=attempts)
            if any(is_within(key, "data", "model", "task") for key in changed):
                writer.update(metrics={}, best_step=None, best_value=None)  # Those of the parent.
            for log_file in scratch.glob("train*.log"):
                log_file.unlink()
    except OSError as error:
        raise RunError(f"cannot copy {run.path} to {folder}: {error}") from error
    log.info(f"Forked {run.path} at step {step} into {folder}")


def _is_in_checkpoint(key: str, before: Node, after: Node) -> bool:
    """Whether the fork would take a key's value from the checkpoint, whatever its config says."""
    if key in ("init_from", "init_skip", "optimizer._target_", "model._target_"):
        return True
    # Other optimizers than torch's take their settings from it, with their counters.
    keeps_settings = not str(before["optimizer"]["_target_"]).startswith("torch.optim.")
    if key == "phases":
        return stored_part(before) != stored_part(after)
    if key == "param_groups":
        return keeps_settings or _group_optimizers(before) != _group_optimizers(after)
    return keeps_settings and is_within(key, "optimizer") and key != "optimizer.lr"


def _group_optimizers(config: Node) -> list[tuple[Any, ...]]:
    return [
        (group.get("match"), group.get("max_ndim"), group["optimizer"].get("_target_"))
        for group in config.get("param_groups") or []
        if "optimizer" in group
    ]

"""Bringing a stored run into today's form. No other code asks how old a run is.

What an old run needs is written as ordinary config values and recorded choices. That happens in
memory, each time the run is opened, until an attempt saves the result under today's version.
"""

import os
import re
import shlex
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from ...general_util import UserError, redacted
from ...general_util.redaction import is_secret, may_hold_secret
from ..config import Node, leaves
from ..config.data_sources import NO_AUGMENTATION
from ..config.overrides import hidden_words
from ..config.schema import HUGGINGFACE
from ..config.secrets import Rules, hidden
from ..config.tree import walk
from .project import reachable_modules, snapshot_of
from .run_folder import CONFIG, FORMAT_VERSION, RECORD, RECORD_COPY, WEIGHTS, Record, read_mapping

_MOVED_TARGETS = {
    "anyrank.trainer.weights.huggingface.load": HUGGINGFACE,
    "anyrank.trainer.loggers.tensorboard.TensorBoard": "anyrank.trainer.loggers.TensorBoard",
}
_FROM_VARIABLE = re.compile(r"[\s'+]([\w.]{1,250})=[^=$]{0,256}\$\{oc\.env:(\w+)")
_CONFIG_WRITTEN_WITHIN_S = 3


def needs_migration(record: Record) -> bool:
    return record.format_version < FORMAT_VERSION


def migrate(folder: Path, record: Record, config: Node) -> None:
    """Changes the record and the config in place. Doing it twice changes nothing more."""
    if not needs_migration(record):
        return
    attempts = [attempt for attempt in record.attempts if isinstance(attempt, dict)]
    _hide_secrets(record, attempts, config)
    # Another program's run.json and config.yaml are refused later, by name.
    if not all(isinstance(config.get(group), dict) for group in ("model", "data", "trainer")):
        return
    for _, node in walk(config):
        if isinstance(node, dict) and (moved := _MOVED_TARGETS.get(str(node.get("_target_")))):
            node["_target_"] = moved
    for attempt in attempts:
        with suppress(LookupError, TypeError, ValueError):
            trainer = attempt["settings"]["trainer"]
            limits = trainer["max_steps"], (trainer["max_epochs"] or 0) * record.steps_per_epoch
            attempt.setdefault("total_steps", min(filter(None, limits)))
        attempt.setdefault("total_steps", record.total_steps)  # Format 1 recorded no settings.
        # Format 2 did not record what was imported, but its snapshot tells.
        if "modules" not in attempt and (snapshot := snapshot_of(folder, attempt)):
            attempt["modules"] = reachable_modules(config, snapshot.copied_import_paths)
    if record.status == "finished":
        record.final_step = record.step
    for name in (RECORD_COPY, RECORD) if config.get("init_from") else ():
        with suppress(UserError):
            if checksum := read_mapping(folder / name).get("init_sha256"):
                record.files = {"init_from": {"path": config["init_from"], "sha256": checksum}}
    # The mean of the phases' losses chose the best step.
    if config.get("phases") and not config.get("optimized_metric"):
        config["optimized_metric"] = record.optimized_metric
    # A transform silently replaced these.
    if (config["data"].get("transform") or {}).get("_target_"):
        for key in NO_AUGMENTATION.keys() & config["data"].keys():
            config["data"][key] = NO_AUGMENTATION[key]
    config["data"].pop("cache_mb", None)  # It limited memory, and would shrink the shared cache.
    _keep_splits(record, config)
    if record.data and (config.get("task") or {}).get("pos_weight"):
        record.data.setdefault("positive", 1)  # It weighed the second class.
    if config["trainer"].get("patience"):
        config["trainer"].setdefault("final_weights", "last")
    if text := (record.data or {}).get("text"):
        began = attempts[0].get("started", "")[:10] if attempts else None
        text.setdefault("date", began or None)
        text.setdefault("split_words", {})


def migrate_progress(progress: Node) -> None:
    """A checkpoint of format 1 had one count for all of its unlogged sums."""
    unlogged = progress.get("unlogged", {})
    if count := unlogged.pop("count", None):
        unlogged |= {f"{name}/count": count for name in unlogged}


def was_written_here(folder: Path, record: Record) -> bool:
    """For a run from before the list of trusted runs: whether its files are those that it wrote.

    No download, archive or copy can set the time at which a file's inode last changed.
    """
    with suppress(OSError, LookupError, TypeError, ValueError):
        last, config = record.attempts[-1], (folder / CONFIG).lstat()
        started = datetime.fromisoformat(last["started"]).timestamp()
        manifests = [path.lstat() for path in folder.glob("code-*/.snapshot.json")]
        written = [RECORD, WEIGHTS] if record.status == "finished" else [RECORD]
        later = [(folder / name).lstat() for name in written]
        return (
            record.format_version < 3
            and config.st_uid == os.stat(last["working_dir"]).st_uid == os.getuid()
            and started <= config.st_ctime <= started + _CONFIG_WRITTEN_WITHIN_S
            and 0 <= config.st_ctime - config.st_mtime < 1
            and all(manifest.st_ctime_ns <= config.st_ctime_ns for manifest in manifests)
            and all(config.st_ctime_ns <= file.st_ctime_ns for file in later)
        )
    return False


def _hide_secrets(record: Record, attempts: list[Node], config: Node) -> None:
    """Earlier releases stored them. The config keeps its values, since the run may need them."""
    for attempt in attempts:
        if isinstance(command := attempt.get("command"), str) and may_hold_secret(command):
            if keys := _keys_read_from_secrets(command, config):
                config["secret_keys"] = list(dict.fromkeys([*Rules.of(config).secret, *keys]))
            with suppress(ValueError):
                words = shlex.split(command)
                if (shown := hidden_words(words, Rules.of(config))) != words:
                    attempt["command"] = shlex.join(shown)
        settings = attempt.get("settings")
        if isinstance(settings, dict) and may_hold_secret(str(settings.get("engine"))):
            shown_config = hidden(settings | {"plain_keys": config.get("plain_keys")})
            settings["engine"] = shown_config["engine"]
    if record.error:
        hidden(config)  # Learns which texts to leave out.
        record.error = redacted(record.error)


def _keys_read_from_secrets(command: str, config: Node) -> list[str]:
    """Only the command tells of a secret under an innocent key. URLs give theirs away."""
    variables = dict(_FROM_VARIABLE.findall(command))
    return [
        key
        for key, value in (leaves(config) if variables else ())
        if is_secret(variables.get(key, ""), value) and not re.search("<secret|://", str(value))
    ]


def _keep_splits(record: Record, config: Node) -> None:
    """A run keeps the samples that it held out, and the metric that chose its best step."""
    info, data = record.data or {}, config["data"]
    has_val = "val" in (info.get("sizes") or ()) or "val/count" in record.metrics
    is_asked = data.get("val_fraction") or (data.get("val") or {}).get("_target_")
    if data.get("name") == "custom" and has_val and not is_asked:
        data["val_fraction"] = 0.1  # A training set that was given alone lost a tenth.
    if not info or "shortens_at_random" in info:
        return
    info.setdefault("cuts_by_content", False)
    info["shortens_at_random"] = began_in_format_3 = info.pop("rules", 1) > 1
    # Before that, a test set without a val chose the best step, and might overlap.
    if not (began_in_format_3 or has_val):
        config["optimized_metric"] = config.get("optimized_metric") or record.optimized_metric
        data["allow_overlap"] = True

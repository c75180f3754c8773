"""What a run pins: checksums of all that decides its results, and how they differ. No torch."""

import copy
import json
import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path

from ...general_util import UserError, file_sha256, json_sha256, write_json, write_text
from ...general_util.files import cache_folder
from ..config import Job, Node, identity, is_within, leaves
from ..config.identity import commits, is_commit, teachers
from ..config.schema import HUGGINGFACE, TIMM
from ..config.secrets import revealed
from ..config.tree import walk
from .bucket import NotInBucket, fetch_weights, url_of
from .run_folder import CHECKPOINTS, MANIFEST, RECORD, WEIGHTS, Record
from .stored_run import StoredRun, checksums_of_code, find_run, read_record

Files = dict[str, dict[str, str]]
"""From a config key to the `path` that it gives, and the `sha256` of what was there.

A pretrained model's folder has up to three: KEY for its weights, KEY/config and KEY/tokenizer.
"""
FOR_PREDICTION = ("model", "data.collate", "data.eval_transform")
_FOR_SCORING = ("init_from", "task", "metrics")
# Datasets and samplers have the data's fingerprint. A callback's files are mostly its output.
_PINNED = (
    *(*FOR_PREDICTION, *_FOR_SCORING, "data.transform", "data.batch_transform", "data.tokenizer"),
    *("optimizer", "scheduler", "param_groups", "phases", "engine.config_file"),
)
_NAMES_NO_INPUT = re.compile(
    r"\.(name|_target_|_label_|(\w+_)?(cache|log|out|output|save|offload)(_\w+)?)$"
)
_PICKLES = r"(?!optimizer|scheduler|rng_state|training_args).*\.(bin|pth?|ckpt)"
_CONFIG = r"((generation|adapter)_)?config\.json|(modeling|configuration)_.*\.py"
_TOKENIZER = r"(tokenizer|vocab|merges|chat_template|\w+_tokens|\w*processor_).*|.*\.model"
_HUB_KEYS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")
_LARGE_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Inputs:
    """A checksum that is not known, on either side, makes no difference."""

    config: Node = field(default_factory=dict)
    """The dotted keys that define the experiment."""
    code: dict[str, str] = field(default_factory=dict)
    """Of the user's modules, and of what a script or a notebook defines."""
    files: Files = field(default_factory=dict)
    data: dict[str, str] = field(default_factory=dict)
    """By "SPLIT: what". `checked_data` compares these with the data that a job has loaded."""

    @classmethod
    def of_config(cls, config: Node, files: Files, **checksums: dict[str, str]) -> "Inputs":
        return cls(identity.identity(config) | commits(config), files=files, **checksums)

    @classmethod
    def of_run(cls, run: StoredRun, step: int | None = None) -> "Inputs":
        """With the code that trained `step`, or else the last attempt's."""
        code, data = checksums_of_code(run.attempt(step)), data_checksums(run.stored.data)
        return cls.of_config(run.config, run.stored.files, code=code, data=data)

    @cached_property
    def experiment(self) -> Node:
        """The config with each file's content in place of its path, since a file may move."""
        contents: Node = {}
        for name in sorted(self.files):
            contents.setdefault(config_key(name), []).append(self.files[name]["sha256"])
        return {key: contents.get(key, value) for key, value in self.config.items()}


@dataclass(frozen=True)
class Differences:
    config: list[str]
    """A line for each key. The other lists have names."""
    code: list[str]
    files: list[str]
    data: list[str]


def differences(a: Inputs, b: Inputs) -> Differences:
    def differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
        return sorted(name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name])

    def is_settled(key: str) -> bool:
        # Of a model whose commit could not be looked up, only the branch is known, if that.
        is_known = [is_commit(key, side.config.get(key)) for side in (a, b)]
        return is_known[0] != is_known[1] or a.experiment.get(key) == b.experiment.get(key)

    configs = ({k: v for k, v in side.config.items() if not is_settled(k)} for side in (a, b))
    files = ({key: file["sha256"] for key, file in side.files.items()} for side in (a, b))
    code, data = differing(a.code, b.code), differing(a.data, b.data)
    return Differences(identity.differences(*configs), code, differing(*files), data)


def config_key(name: str) -> str:
    """Of an entry of `Files`."""
    return name.partition("/")[0]


def data_checksums(data: Node | None) -> dict[str, str]:
    """From the data's description in run.json."""
    if not (data and data.get("fingerprint")):
        return {}
    checksums = data.get("checksums") or {"all: spaced": data["fingerprint"]}
    # Of a dataset that draws from a generator of its own, these differ at each reading.
    unsteady = () if data.get("repeats", True) else (": spaced", ": samples")
    return {name: value for name, value in checksums.items() if not name.endswith(unsteady)}


def some_of(names: list[str], most: int = 5) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")


def init_from_path(job: Job) -> Path:
    """A relative path means what it meant where the run was first started."""
    asked, started_in = job.config["init_from"], job.working_dir
    if url_of(str(asked)):
        return fetch_weights(asked)
    if (run := find_run(job.folder)) and run.stored.attempts and run.config["init_from"] == asked:
        started_in = run.stored.attempts[0]["working_dir"]
    return started_in / Path(str(asked)).expanduser()


def starting_data(job: Job) -> Node | None:
    """The data's description in the run that `init_from` names, or names a part of."""
    with suppress(NotInBucket):  # A run that has a checkpoint goes on without it.
        path = init_from_path(job).resolve() if job.config.get("init_from") else None
        # A checkpoint's files lie three deep.
        for folder in (path, *path.parents[:3]) if path else ():
            with suppress(UserError, OSError):
                return read_record(folder).data
    return None


def files_of(job: Job, groups: Collection[str] = _PINNED, but: Collection[str] = ()) -> Files:
    """One that cannot be read is left out, and loading it will explain."""
    config, files = job.config, {}
    free = [*(config.get("allow_changed_files") or ())]
    free += ["data"] if config["data"].get("allow_changed") else []
    for key, value in leaves(config, numbered=True):
        if not is_within(key, *groups) or is_within(key, *free) or _NAMES_NO_INPUT.search(key):
            continue
        with suppress(OSError, UserError, ValueError, RuntimeError):
            for name, paths in _contents(job, key, value).items() if isinstance(value, str) else ():
                if paths and name not in but:
                    found = [p if isinstance(p, str) else file_checksum(p) for p in paths]
                    checksum = found[0] if len(found) == 1 else json_sha256(found)
                    files[name] = {"path": value, "sha256": checksum}
    return files


def checked(job: Job, stored: Record | None, resumes: bool) -> Files:
    """The checksums to record. Refuses a job that would read other files than its run has."""
    in_checkpoint = needed_only_to_start(job.config) if resumes else []
    # `opening` has checked the rest for an evaluation.
    now = files_of(job, _FOR_SCORING, in_checkpoint) if job.kind == "evaluate" else files_of(job)
    if (planned := job.sweep_files) is not None:
        now = {key: now[key] for key in now if key in planned}
    needed = {key: now[key] for key in now if key not in in_checkpoint}
    check_unchanged(planned or {}, needed, "this sweep began", "Restore them.")
    # Any other run without a checkpoint simply starts again.
    if not stored or not (resumes or stored.parent or job.kind != "train" or job.is_rebuilding):
        return now
    needs = "its teacher is made from them" if resumes else "its first steps need them"
    advice = f"Restore them: {needs}." if "init_from" in needed else "Restore them."
    check_unchanged(stored.files, needed, "this run started from them", advice)
    return {
        key: now.get(key, then) | ({"sha256": then["sha256"]} if key in in_checkpoint else {})
        for key, then in stored.files.items()
    }


def check_unchanged(then: Files, now: Files, since: str, advice: str) -> None:
    """A key that names another file than it did is a change of the config, and not of a file."""
    for key in differences(Inputs(files=then), Inputs(files=now)).files:
        if (path := now[key]["path"]) == then[key]["path"]:
            key = config_key(key)
            raise UserError(
                f"the contents of {path}, which {key} names, have changed since {since}.\n{advice} "
                f"To train although they change, add allow_changed_files=[{key}]"
            )


def check_sweeps_data(job: Job, data: Node) -> None:
    if not job.sweep_data or job.settings.data.allow_changed:
        return
    path, now = Path(job.sweep_data), data_checksums(data)
    with suppress(OSError):  # A node may not see the sweep's folder.
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, now)
        if differences(Inputs(data=json.loads(path.read_bytes())), Inputs(data=now)).data:
            raise UserError(
                "the data has changed since this sweep began.\n"
                "Restore it, or go on regardless with data.allow_changed=true."
            )


def needed_only_to_start(config: Node) -> list[str]:
    """The files that a run's checkpoint and its copy of the tokenizer stand in for."""
    keys = ["data.tokenizer/tokenizer", *([] if teachers(config) else ["init_from"])]
    is_pretrained = config["model"].get("_target_") in (HUGGINGFACE, TIMM)
    return [*keys, "model.path", "model.path/tokenizer"] if is_pretrained else keys


def with_commits(config: Node, known: dict[str, str]) -> Node:
    """With the commit of each model on the Hub as its `revision`, so that all loads get that one.

    `known` keeps the Hub's answers for the other jobs of a command.
    """
    config = copy.deepcopy(config)
    for _, node in walk(config):
        if isinstance(node, dict) and not is_commit(".revision", node.get("revision")):
            with suppress(Exception):  # Loading explains any failure.
                if (name := _repository_of(node)) and not os.path.exists(name):
                    asked = f"{name}@{node.get('revision')}"
                    node["revision"] = known[asked] = known.get(asked) or _commit_of(name, node)
    return config


def with_commits_of(earlier: Node, config: Node) -> Node:
    config = copy.deepcopy(config)
    for key, commit in commits(earlier).items():
        _node_of(config, key)["revision"] = commit
    return config


def _repository_of(node: Node) -> str | None:
    """Its name on the Hub, or a local folder, if the node loads a pretrained model."""
    target, path = str(node.get("_target_")), node.get("path") or ""
    if target == HUGGINGFACE or (target == TIMM and "/" in path):
        return path
    if target == TIMM and node.get("pretrained") is not False:
        if "." in path:  # With its weights' tag it needs no timm, which imports torch.
            return f"timm/{path}"
        return import_module("timm").get_pretrained_cfg(path).hf_hub_id
    if re.fullmatch(r"transformers\..*\.from_pretrained", target):
        return [*(node.get("_args_") or ()), node.get("pretrained_model_name_or_path")][0]
    return None


def _commit_of(name: str, node: Node) -> str:
    """Asks as transformers does: the Hub, or else the cache."""
    from huggingface_hub import hf_hub_download

    options = revealed({key: node[key] for key in _HUB_KEYS if key in node}, "model")
    parts = Path(hf_hub_download(name, "config.json", **options)).parts
    return next(part for part in reversed(parts) if is_commit(".revision", part))


def _node_of(config: Node, key: str) -> Node:
    """The mapping that holds a dotted key, or an empty one."""
    node = dict(walk(config, numbered=True)).get(key.rpartition(".")[0])
    return node if isinstance(node, dict) else {}


def _contents(job: Job, key: str, value: str) -> dict[str, list[Path | str]]:
    """The files, or their known checksums, that stand for a value, by the name to pin them by."""
    path = Path(value).expanduser().absolute()
    if key == "init_from":
        path = init_from_path(job)
    elif not value or path.is_relative_to(job.config["run_dir"] or os.devnull):
        return {}
    if path.is_file():
        return {key: [path]}
    if (path / MANIFEST).is_file():  # A checkpoint's has its files' checksums.
        return {key: [path / MANIFEST]}
    if (path / RECORD).is_file():
        if (record := read_record(path)).status == "finished":
            return {key: [record.checksums.get(WEIGHTS) or path / WEIGHTS]}
        return {key: [max((path / CHECKPOINTS).glob(f"step-*/{MANIFEST}"))]}
    if not path.is_dir() or Path.cwd().is_relative_to(path.resolve()):
        return {}
    node = _node_of(job.config, key)
    files = sorted((path / str(node.get("subfolder") or "")).iterdir())

    def matching(pattern: str) -> list[Path | str]:
        return [file for file in files if re.fullmatch(pattern, file.name)]

    has_model = key != "data.tokenizer"
    has_weights = has_model and node.get("pretrained") is not False
    return {
        key: (matching(r".*\.safetensors") or matching(_PICKLES)) if has_weights else [],
        f"{key}/config": matching(_CONFIG) if has_model else [],
        f"{key}/tokenizer": matching(_TOKENIZER),
    }


def file_checksum(path: Path) -> str:
    """Its SHA-256, which for a large file is kept in the cache until the file changes.

    No program can set the time of an inode's last change. But some file systems count whole
    seconds, so a new file could be written again under the same time.
    """
    status = path.stat()
    if status.st_size < _LARGE_BYTES or time.time() - status.st_ctime < 1:
        return file_sha256(path)
    version = [str(path.resolve()), status.st_ino, status.st_size, status.st_ctime_ns]
    note = cache_folder("checksums") / json_sha256(version)
    with suppress(OSError):
        return note.read_text()
    checksum = file_sha256(path)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        write_text(note, checksum)
    return checksum

"""What `anyrank.train` and `anyrank.sweep` are given as model=, data= and task=.

Each becomes overrides, and a file for the run's folder or an object that the config stands for.
torch is imported only for an object.
"""

import hashlib
import inspect
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...general_util import UserError, json_sha256, replaced, replacing
from ..config import Job, Node, is_within, leaves, targets
from ..config.identity import RUN_FOLDER, teachers
from ..config.overrides import lines_of, name_of
from ..runs import StoredRun, find_run, resuming, run_folder
from .opening import PROCESS_STATE

Objects = dict[str, Any]
"""By their config keys. The model is a template without weights."""
_PATH_KEYS = {"data.train": "data.path", "data.val": "data.val_path", "data.test": "data.test_path"}
_of_runs: dict[str, tuple[Objects, Mapping[str, Any]]] = {}
"""A run's model and task, and its datasets for as long as the program keeps them."""
_started_as: dict[str, Node] = {}
"""By a folder and the state in which its run has left a module: the node that it began with."""


@contextmanager
def using(objects: Objects, lender: Any = None) -> Iterator[None]:
    """Targets find these objects within the block, for which other threads wait."""
    passed = {}
    for key, value in objects.items():
        from .objects import instance_of

        make = lender.lend if lender and key == "model" else partial(instance_of, key, value)
        passed[key] = targets.Passed(value, make)
    with PROCESS_STATE, replaced(targets, "passed", passed), ExitStack() as stack:
        # Reading text sets it to NO, under which the program's own models of transformers fail.
        if "USE_HUB_KERNELS" not in os.environ:
            stack.callback(os.environ.pop, "USE_HUB_KERNELS", None)
            os.environ.update({"USE_HUB_KERNELS": "YES"} if {"model", "task"} & {*objects} else {})
        yield


def objects_of(run: StoredRun) -> Objects:
    """Those that this process has trained it on, and still has."""
    parts, datasets = _of_runs.get(_key_of(run), ({}, {}))
    return {**parts, **datasets}


def _key_of(run: StoredRun) -> str:
    """A folder may move, and the runs on the same objects share an entry."""
    model, task = (run.config.get(key) or {} for key in ("model", "task"))
    pins = [model.get("attributes"), task.get("_target_"), run.attempt().get("definitions")]
    return json_sha256([pins, (run.stored.data or {}).get("fingerprint")])


class Arguments:
    def __init__(self, lines: list[str], model: Any, data: Any, task: Any, sweeps: bool) -> None:
        own = (line for line in lines if not line.endswith(("=custom", "='custom'")))
        self._keys = [line.partition("=")[0].lstrip("+~") for line in own]
        has_images = "data=image_folder" in (line.replace("'", "") for line in lines)
        self._path_keys = _PATH_KEYS | ({"data.train": "data.labels"} if has_images else {})
        self._sweeps, self._overrides = sweeps, dict[str, Any]()
        self._frames: dict[str, Any] = {}
        """By the name of its file, each one's Parquet."""
        self._files: dict[str, Path] = {}
        self._lender: Any = None
        self._cleanup = ExitStack()
        self.objects: Objects = {}
        for key, value in {"model": model, "data": data, "task": task}.items():
            if value is not None:
                self._add(key, value)
        self.lines = [*lines_of(self._overrides), *lines]

    def _add(self, key: str, value: Any) -> None:
        # A notebook's loss is kept as it is, since its cell may be edited.
        is_named = not (name_of(value) or "__main__.").startswith("__main__.")
        is_code = inspect.isclass(value) or (inspect.isroutine(value) and key == "model")
        if isinstance(value, str) or (key != "data" and (is_code or is_named)):
            self._refuse(key, key)
            self._overrides[key] = value
        elif key != "data":
            self._add_object(key, value)
        else:
            given = value if isinstance(value, Mapping) else {"train": value}
            splits = {k: v for k, v in leaves(dict(given), key, into=dict) if v is not None}
            if not (splits and all(is_within(name, *_PATH_KEYS) for name in splits)):
                raise UserError(f"data= has {list(value)}.\nIts keys are train, val and test.")
            are_frames = all(_is_frame(splits[name]) and name in _PATH_KEYS for name in splits)
            for name, split in splits.items():
                (self._add_frame if are_frames else self._add_object)(name, split)

    def _refuse(self, argument: str, *keys: str) -> None:
        for key in set(keys) & set(self._keys):
            raise UserError(f"{argument}= and the override of {key} conflict.\nLeave one out.")

    def _add_frame(self, key: str, frame: Any) -> None:
        self._refuse("data", self._path_keys[key])
        content = _parquet_of(frame)
        # By its content, so that a changed frame never replaces the one that a run has.
        name = f"{key.replace('.', '-')}-{hashlib.sha256(content).hexdigest()[:12]}.parquet"
        self._frames[name] = content
        self._overrides |= {} if "data" in self._keys else {"data": "table"}
        self._overrides[self._path_keys[key]] = f"{RUN_FOLDER}/{name}"

    def _add_object(self, key: str, value: Any) -> None:
        from .objects import Lender, node_of

        group, free = key.partition(".")[0], (f"{key}.name", *targets.OBJECT_PINS)
        self._refuse(group, group, *(k for k in self._keys if is_within(k, key) and k not in free))
        if key == "model":
            self._lender = Lender(value)
            self._cleanup.callback(self._lender.take_back)
            # All jobs of a sweep must start from one draw, also after it was interrupted.
            node, value = self._lender.node(is_exact=self._sweeps), self._lender.template
        else:
            node = node_of(key, value)
        if key == "task" and self._lender:
            self._lender.refuse_shared_weights(value)
        self.objects[key] = value
        self._overrides |= {group: "custom"} | {f"++{key}.{name}": node[name] for name in node}

    def continuing(self, job: Job) -> Job:
        """A module that this folder's run has trained counts as the one that it started from."""
        if self._lender:
            state, run = self._state_in(job.folder), find_run(job.folder)
            if run and run.config["model"] == _started_as.get(state):
                job = replace(job, config=job.config | {"model": run.config["model"]})
            _started_as[state] = job.config["model"]
        return job

    def hand_over(self, run: StoredRun) -> None:
        """Keep the objects for the run. A single run's module gets the final weights."""
        parts = {key: value for key, value in self.objects.items() if "." not in key}
        # A list can have no weak reference.
        datasets = {k: v for k, v in self.objects.items() if "." in k and type(v).__weakrefoffset__}
        if self.objects:
            _of_runs[_key_of(run)] = parts, weakref.WeakValueDictionary(datasets)
        if self._lender and not self._sweeps:
            self._lender.fill(run)
            _started_as[self._state_in(run.path)] = run.config["model"]

    def _state_in(self, folder: Path) -> str:
        return json_sha256([str(folder), self._lender.node(is_exact=True)])

    def prepare(self, job: Job) -> None:
        """Put the frames into its folder."""
        if self._lender and teachers(job.config):
            raise UserError(
                "${model} cannot be built again from model=.\nPass an anyrank.Task as task=, with "
                "the teacher as an attribute."
            )
        for name, content in self._frames.items():
            if not (path := job.folder / name).exists():
                resuming.earlier_run(job)  # It refuses a folder that belongs to something else.
                run_folder.make_folder(job.folder)
                with replacing(path) as scratch:
                    try:  # A sweep's jobs share one file.
                        os.link(self._files.setdefault(name, path), scratch)
                    except OSError:
                        scratch.write_bytes(content)
                self._cleanup.callback(_remove_unless_named, path)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Afterwards the module is as it was passed, and no folder has a frame that it refused."""
        with using(self.objects, self._lender), self._cleanup:
            yield


def _is_frame(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def _parquet_of(frame: Any) -> Any:
    from ...data.rows import arrow, arrow_table

    arrow().parquet.write_table(arrow_table(frame), stream := arrow().BufferOutputStream())
    return stream.getvalue()


@contextmanager
def as_held_out(given: Any, config: Node) -> Iterator[list[str]]:
    """The overrides of an evaluation. A DataFrame is a file meanwhile."""
    if not _is_frame(given):
        yield lines_of(given)
        return
    key = {"table": "path", "image_folder": "labels"}.get(config["data"]["name"], "test_path")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "DataFrame.parquet")).write_bytes(_parquet_of(given))
        yield lines_of({f"data.{key}": path})


def _remove_unless_named(path: Path) -> None:
    folder = path.parent
    with suppress(OSError):
        files = filter(Path.exists, (folder / run_folder.CONFIG, folder / run_folder.QUEUED))
        if not any(path.name.encode() in file.read_bytes() for file in files):
            path.unlink()
            if os.listdir(folder) == [run_folder.LOCK]:
                (folder / run_folder.LOCK).unlink()
            folder.rmdir()

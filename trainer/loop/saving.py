"""Saving checkpoints: when, which ones to keep, and writing each whole or not at all."""

import hashlib
import itertools
import json
import os
import re
import shutil
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor

from ...general_util import RunError, file_sha256, json_sha256, replacing, write_text
from ...general_util.files import sync
from ...general_util.tensors import cpu_copy, dense_parts, is_sparse
from ..config import Node
from ..runs import Checkpoint, checkpoint_path, saved_steps
from ..runs.checkpoint import NESTED, decode
from ..runs.run_folder import CHECKPOINTS, FORMAT_VERSION, FROZEN, MANIFEST, METRICS
from ..runs.weights import Entry, encode, save_tensors, standalone
from .metrics_log import Diverged, MetricsLog
from .parts import TrainingParts
from .run_files import RunFiles

# An epoch's checkpoint is skipped until training has had this many times the last save's time.
_WORK_PER_SAVE = 20
_MAX_HELD_PARAMETERS = 2**24
# A smaller model's checkpoint takes a moment, so rank 0 writes it alone and at once.
_MIN_LARGE_PARAMETERS = 2**22
_FILE_BYTES = 32 * 2**20
# By the controller of each cgroup version: the file of the limit, and what cannot be evicted.
_CGROUPS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_background_writes = weakref.WeakSet[Future[None]]()
# A forked loader would keep the snapshot for its whole life, and any lock that the thread held.
os.register_at_fork(before=lambda: wait(list(_background_writes)))


class Draft:
    """An unfinished checkpoint. One rank makes and commits it, and any may write its files."""

    def __init__(self, run: Path, progress: dict[str, Any]) -> None:
        self.run, self.progress = run, progress
        self.final, mark = checkpoint_path(run, progress["step"]), uuid.uuid4().hex[:8]
        self.final.parent.mkdir(exist_ok=True)
        for abandoned in self.final.parent.glob(".partial*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # Over NFS, a name that was used before could still lead other nodes to the renamed folder.
        self.folder = self.final.with_name(f".partial-{mark}")
        self.folder.mkdir()
        # An evaluation after a resume rewrites its step, whose files must last until it is done.
        self.prefix = f"tensors-{mark}" if self.final.exists() else "tensors"

    def write(self, entries: Iterable[Entry], frozen: Container[str], rank: int = 0) -> Node:
        """Returns this rank's part of the manifest. Only rank 0 may have nested state.

        The entries named in `frozen` go into files that all of the run's checkpoints share.
        """
        prefix = f"{self.prefix}-rank{rank}" if rank else self.prefix
        files, shared = _Files(self.folder, prefix), _Files(self.folder.parent / FROZEN, None)
        values, nested_keys = {}, (f"{NESTED}{number}" for number in itertools.count())
        for key, value in entries:
            if isinstance(value, Tensor) and not is_sparse(value):
                (shared if key in frozen else files).add(key, value)
            else:
                values[key] = encode(value, key, lambda part: files.add(next(nested_keys), part))
        return {"files": files.flush(), "frozen_files": shared.flush(), "values": values}

    def commit(self, parts: list[Node], facts: Node) -> None:
        manifest = {"format_version": FORMAT_VERSION, "progress": self.progress, **facts}
        for key in parts[0]:
            manifest[key] = {name: entry for part in parts for name, entry in part[key].items()}
        for path in Checkpoint(self.folder, manifest).files:
            path.stat()  # Another rank's file has to be here, and not just on its own disk.
        text = json.dumps({**manifest, "sha256": json_sha256(manifest)}, indent=1)
        write_text(self.folder / MANIFEST, text)
        if self.final.exists():
            # The manifest goes last, so a kill leaves either the old checkpoint or the new.
            names = sorted(os.listdir(self.folder), key=lambda name: name == MANIFEST)
            for name in names:
                (self.folder / name).replace(self.final / name)
                sync(self.final)
            for stale in set(os.listdir(self.final)) - set(names):
                (self.final / stale).unlink()
        else:
            self.folder.rename(self.final)
        sync(self.final.parent)
        sync(self.run)

    def close(self) -> None:
        """Removes whatever was not committed."""
        shutil.rmtree(self.folder, ignore_errors=True)


class Checkpoints(AbstractContextManager["Checkpoints"]):
    """A write may still be under way when `save` returns. Leaving the `with` block waits for it."""

    def __init__(self, files: RunFiles, parts: TrainingParts, log: MetricsLog) -> None:
        self._files, self._parts, self._log = files, parts, log
        self._folder, self._progress, engine = files.job.folder, parts.progress, parts.engine
        # The body of model.head_only never changes, so only an attempt's first checkpoint reads it.
        self._has_fixed_body, self._body = hasattr(engine.model, "_head_on_features"), list[Node]()
        parameters = sum(g.size for g in parts.groups) if self._has_fixed_body else parts.parameters
        self._world, self._trainer = engine.world, engine.settings.trainer
        self._can_hold = parameters <= _MAX_HELD_PARAMETERS
        self._is_large = parameters >= _MIN_LARGE_PARAMETERS
        self._held_best: tuple[list[Entry], dict[str, Any]] | None = None
        self._saved = self._version()
        self._saved_at, self._cost_s = time.monotonic(), 0.0
        self._pending: Future[None] | None = None
        # The writing threads need a group of their own, since training goes on using the others.
        has_threads = self._is_large and self._world.size > 1
        self._group: Any = dist.new_group(backend="gloo") if has_threads else self._world.control

    def __exit__(self, _type: object, failure: BaseException | None, _traceback: object) -> None:
        if not failure:
            self._finish_pending()
        elif self._pending:  # The first failure is the one to report.
            wait([self._pending])

    def is_overdue(self) -> bool:
        """By this rank's clock, so the ranks have to agree on it."""
        return time.monotonic() - self._saved_at > self._trainer.checkpoint_minutes * 60

    def is_due(self) -> bool:
        """Asked before each step, so a write that has failed meanwhile is raised here."""
        if self._pending and self._pending.done():
            self._finish_pending()
        every = self._trainer.checkpoint_every
        return every is not None and self._progress.step % every == 0

    def after_evaluation(self) -> None:
        """Save, unless epochs are short. A skipped best waits in memory for the next save."""
        worthwhile = time.monotonic() - self._saved_at > _WORK_PER_SAVE * self._cost_s
        worthwhile &= not self._pending or self._pending.done()
        if self._world.broadcast(worthwhile) or (self._progress.is_best and not self._can_hold):
            self.save()
        elif self._progress.is_best:
            self._held_best = list(self._entries([0])), asdict(self._progress)

    def save(self) -> None:
        is_over = self._parts.length.is_over(self._progress)
        # The seed alone gives the state of step 0, so that is saved only where a run ends there.
        if self._version() == self._saved and not (is_over and self._progress.step == 0):
            return
        self._finish_pending()
        started = time.monotonic()
        self._log.settle()
        self._parts.engine.forward_state.compare_copies()
        draft = self._on_all(self._begin, first_only=True)[0]
        self._saved, self._held_best = self._version(), None
        # The ranks that find the folder which rank 0 has just made share its disk.
        shares = self._world.gather(os.access(draft.folder, os.W_OK)) if self._is_large else []
        entries = self._entries([0, *(rank for rank in range(1, len(shares)) if shares[rank])])
        snapshot: deque[Entry] = deque()
        if self._is_large and not is_over and self._copy_to_memory(entries, snapshot):
            self._saved_at = time.monotonic()
            writer = ThreadPoolExecutor(1, "anyrank-checkpoint")
            self._pending = writer.submit(self._write, draft, _drain(snapshot), started)
            _background_writes.add(self._pending)
        else:
            self._write(draft, itertools.chain(_drain(snapshot), entries), started)

    def _version(self) -> tuple[int, int]:
        """An evaluation changes a step's progress, and perhaps the callbacks' state."""
        return self._progress.step, self._progress.evaluated_step

    def _finish_pending(self) -> None:
        if self._pending:
            self._pending.result()

    def _copy_to_memory(self, entries: Iterator[Entry], snapshot: deque[Entry]) -> bool:
        """Whether all fit. The snapshots on a node may take half of its free memory."""
        hosts = self._world.hosts
        room = free_memory() // (2 * hosts.count(hosts[self._world.rank]))
        for key, value in entries:
            snapshot.append((key, value))
            room -= value.nbytes if isinstance(value, Tensor) and not is_sparse(value) else 0
            if room < 0:
                return False
        return True

    def _facts(self) -> Node:
        scoring = self._parts.scoring | self._parts.objective.goal()
        return {"choices": asdict(self._parts.choices), "scoring": scoring}

    def _begin(self) -> Draft:
        self._files.check_in_place()
        sync(self._folder / METRICS)
        if self._held_best and not self._progress.is_best:
            entries, progress = self._held_best
            with closing(Draft(self._folder, progress)) as best:
                best.commit([best.write(entries, self._parts.frozen), *self._body], self._facts())
        return Draft(self._folder, asdict(self._progress))

    def _write(self, draft: Draft, entries: Iterator[Entry], started: float) -> None:
        def write_share() -> dict[str, Any]:
            try:
                return draft.write(entries, self._parts.frozen, self._world.rank)
            except OSError:
                deque(entries, maxlen=0)  # The other ranks still need this one's slices.
                raise

        try:
            parts = self._on_all(write_share)
            self._on_all(partial(self._commit, draft, parts + self._body), first_only=True)
            if self._has_fixed_body and not self._body:
                self._body = [part | {"files": {}, "values": {}} for part in parts]
        finally:
            if self._world.rank == 0:
                draft.close()
        self._saved_at = time.monotonic()
        self._cost_s = self._saved_at - started

    def _commit(self, draft: Draft, parts: list[dict[str, Any]]) -> None:
        draft.commit(parts, self._facts())
        self._files.update_record(checkpoint_step=draft.progress["step"])
        old = saved_steps(self._folder)[: -self._trainer.keep_checkpoints]
        root = draft.final.parent
        for step in set(old) - self._files.record.steps_kept_with(draft.progress):
            # Renamed first, so that a kill leaves no half of one.
            doomed = checkpoint_path(self._folder, step).rename(root / f".partial-step-{step}")
            shutil.rmtree(doomed, ignore_errors=True)
        # The frozen weights that no checkpoint uses any more go too. If in doubt, all stay.
        with suppress(OSError, ValueError, AttributeError):
            unused = {path.name for path in (root / FROZEN).glob("*")}
            for manifest in root.glob(f"*/{MANIFEST}") if unused else ():
                unused -= set(json.loads(manifest.read_bytes()).get("frozen_files", ()))
            for name in unused:
                (root / FROZEN / name).unlink()

    def _on_all(self, action: Callable[[], Any], first_only: bool = False) -> list[Any]:
        """Each rank's result. If the disk fails one rank, they all fail."""
        try:
            outcome = None if first_only and self._world.rank else action()
        except OSError as error:
            outcome = error
        outcomes = [outcome] * self._world.size
        if self._world.size > 1:
            dist.all_gather_object(outcomes, outcome, self._group)
        for failure in outcomes:
            if isinstance(failure, OSError):
                raise RunError(
                    f"cannot write a checkpoint in {self._folder / CHECKPOINTS}: {failure}\n"
                    "The earlier ones are whole. Make room, then resume."
                ) from failure
        return outcomes

    def _entries(self, writers: list[int]) -> Iterator[Entry]:
        engine, stored = self._parts.engine, self._parts.frozen if self._body else ()
        for key, value in engine.state.export_share(writers, but=stored):
            # Weights that have just blown up must not push the sound checkpoints out.
            is_weight = key.startswith("model/") and isinstance(value, Tensor)
            if is_weight and dense_parts(value)[-1].isnan().any():
                name = key.removeprefix("model/")
                raise Diverged(f"the weight {name} is NaN", self._progress.step)
            yield key, value
        for key, state in engine.saved.entries():
            if self._world.rank == 0:
                # A copy, which deepcopy could not make of a tensor that has a gradient function.
                yield key, decode(encode(state, key, cpu_copy), lambda tensor: tensor)


def _drain(snapshot: deque[Entry]) -> Iterator[Entry]:
    """Frees each entry once it is written, so that none is left when a loader forks."""
    while snapshot:
        yield snapshot.popleft()


class _Files:
    """Collects tensors, and writes them whenever they fill a file.

    Without a `prefix`, files are named by their content. That is for frozen weights, which are
    mostly there already, but can still change, as a teacher's do.
    """

    def __init__(self, folder: Path, prefix: str | None) -> None:
        self._folder, self._prefix, self._listing = folder, prefix, dict[str, Any]()
        self._waiting, self._bytes = dict[str, Tensor](), 0

    def add(self, key: str, tensor: Tensor) -> str:
        self._waiting[key] = tensor
        self._bytes += tensor.nbytes
        if self._bytes >= _FILE_BYTES:
            self.flush()
        return key

    def flush(self) -> dict[str, Any]:
        """Returns the manifest's listing of all files so far."""
        if not self._waiting:
            return self._listing
        if self._prefix:
            path = self._folder / f"{self._prefix}-{len(self._listing):05d}.safetensors"
            save_tensors(self._waiting, path)
            sync(path)
            checksum = file_sha256(path)
        else:
            content = save(standalone(self._waiting), metadata={"format": "pt"})
            checksum = hashlib.sha256(content).hexdigest()
            path = self._folder / f"{checksum[:24]}.safetensors"
            if not path.exists() or file_sha256(path) != checksum:
                self._folder.mkdir(exist_ok=True)
                with replacing(path) as scratch:
                    scratch.write_bytes(content)
        self._listing[path.name] = {"bytes": path.stat().st_size, "sha256": checksum}
        self._waiting, self._bytes = {}, 0
        return self._listing


def free_memory(root: Path = Path("/")) -> int:
    """In bytes, within the limits of a SLURM job or a container."""
    free, groups = psutil.virtual_memory().available, ""
    with suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text()
    for controller, path in re.findall(r"(?m)^\d+:(|memory):/(.*)$", groups):
        limit, kinds = _CGROUPS[controller]
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError):  # Without a limit, the file says "max".
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = sum(int(usage.get(kind, 0)) for kind in kinds)
                free = min(free, int((folder / limit).read_text()) - used)
    return max(free, 0)

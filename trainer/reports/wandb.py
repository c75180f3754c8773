"""Sending metrics to Weights & Biases."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.schema import Node
from .trackers import Request, Row, Tracker, require_package

_BLOCK_BYTES = 2**15
_HEADER = struct.Struct("<IHB")  # A checksum, a length, and which part of a record follows.
_WHOLE, _LAST = 1, 4
_LONGEST_PROJECT, _NOT_IN_PROJECT, _LONGEST_TAG = 128, "/\\#?%:", 64


class Wandb(Tracker):
    def __init__(
        self,
        run_dir: Path,
        start_step: int,
        config: Node,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: str | None = None,
        close_timeout_s: float = 30,
    ) -> None:
        require_package("wandb", "logger=wandb", "wandb")
        if mode not in (None, "online", "offline", "disabled"):
            raise ValueError(f"mode must be online, offline or disabled, not {mode!r}")
        if not isinstance(tags, list | None):
            raise ValueError(f"tags must be a list, such as [a,b], not {tags!r}")
        if name is None:
            name = os.environ.get("WANDB_NAME") or Path(run_dir).name
        project = project or os.environ.get("WANDB_PROJECT") or "anyrank"
        texts = {"project": project, "entity": entity, "name": name, "group": group, "mode": mode}
        options: Node = {key: str(value) for key, value in texts.items() if value is not None}
        options["tags"] = [str(tag) for tag in tags] if tags else None
        _check_limits(options["project"], options["tags"] or [])
        super().__init__("wandb", run_dir, start_step, config, options, close_timeout_s)


def _check_limits(project: str, tags: list[str]) -> None:
    """W&B's client refuses these only when it connects, and the run would go on unlogged."""
    if len(project) > _LONGEST_PROJECT or set(project) & set(_NOT_IN_PROJECT):
        raise ValueError(
            f"project may have {_LONGEST_PROJECT} characters, and none of {_NOT_IN_PROJECT}, so "
            f"it cannot be {project!r}"
        )
    for tag in tags:
        if not 1 <= len(tag) <= _LONGEST_TAG:
            raise ValueError(f"a tag must have 1 to {_LONGEST_TAG} characters, unlike {tag!r}")


class WandbConnection:
    def __init__(self, request: Request) -> None:
        # If the user's own code uses W&B too, its service is not ours to share or to end.
        os.environ.pop("WANDB_SERVICE", None)
        import wandb

        wandb.teardown(exit_code=1)  # Whatever a failed connection has left.
        self._run = run = wandb.init(
            **request.options,
            id=request.run_id,
            resume="allow",
            dir=request.run_dir,
            config=request.config,
            allow_val_change=True,
            settings=wandb.Settings(console="off", x_stats_pid=request.trainer_pid),
        )
        # W&B drops a row whose own step does not rise, as after a kill or within one of our steps.
        # So its step only counts rows, and the charts use ours.
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        self.run_id, self._run_dir = request.run_id, Path(request.run_dir)
        self.rows_stored: int | None
        if run.offline or run.disabled:
            self.rows_stored = _rows_on_disk(request.folder, request.run_id, Path(run.dir).parent)
            self.address = f"{request.folder}, for `wandb sync`" if run.offline else "nowhere"
        else:
            run.log({}, commit=False)  # Until a first row is begun, a resumed run's step reads 0.
            self.rows_stored, self.address = run.step, run.url

    def send(self, rows: Sequence[Row], first_index: int) -> None:
        for index, row in enumerate(rows, first_index):
            # Offline, the client would count from 0 again in each attempt.
            number = index if self._run.offline else None
            values = {name: self._loaded(value) for name, value in row.values.items()}
            self._run.log({**values, "step": row.step}, step=number, commit=True)

    def _loaded(self, value: float | str) -> Any:
        import wandb

        if not isinstance(value, str):
            return value
        with suppress(OSError):  # A picture that has gone must not hold the metrics up.
            return wandb.Image(str(self._run_dir / value))
        return None

    def finish(self, status: str) -> None:
        if status == "interrupted":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if status == "finished" else 1)


def _rows_on_disk(folder: Path, run_id: str, current: Path) -> int | None:
    """The client buffers its file, so a killed attempt has stored fewer rows than it was given."""
    from wandb.proto.wandb_internal_pb2 import Record

    files = [path for path in folder.glob(f"*run-*-*/run-{run_id}.wandb") if path.parent != current]
    rows = 0
    for path in files:
        with suppress(Exception):  # What follows a damaged record counts as lost.
            for record in map(Record.FromString, _records(path)):
                if record.HasField("history"):
                    rows = max(rows, record.history.step.num + 1)
    # Without a file, the earlier attempts have been synced and cleaned away.
    return rows if files else None


def _records(path: Path) -> Iterator[bytes]:
    """The whole records of a .wandb file, which is a LevelDB log. The client offers no reader."""
    with path.open("rb") as file:
        record, position = b"", _HEADER.size  # The file has a header of the same size.
        while block := file.read(_BLOCK_BYTES):
            while position + _HEADER.size <= len(block):
                _, length, part = _HEADER.unpack_from(block, position)
                position += _HEADER.size + length
                if position > len(block):
                    return
                record += block[position - length : position]
                if part in (_WHOLE, _LAST):
                    yield record
                    record = b""
            position = 0

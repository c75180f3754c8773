"""The one way to stored weights: for init_from, resuming, teachers, and using a trained model."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...general_util.tensors import cpu_copy
from ..engines.state import Entry
from ..storage.checkpoint import (
    MANIFEST,
    Checkpoint,
    checkpoint_path,
    newest_usable,
    open_checkpoint,
)
from ..storage.integrity import EMA_WEIGHTS, STATE, is_intact, resume_command
from ..storage.run_folder import WEIGHTS, Run, open_run
from ..storage.weights import read_safetensors, read_weights
from .loading import under_own_names
from .shared_disk import all_ranks_see
from .stored_state import STATE_KEYS, flattened

log = get_child_logger("weights")
Source = Path | Run | Checkpoint


@dataclass(frozen=True)
class Weights:
    """Found and verified, but not yet read."""

    stored_in: Checkpoint | Path
    run: Run | None = None
    """The finished run that the file belongs to, if any."""

    def entries(self, model: nn.Module) -> Iterator[Entry]:
        """Under the model's own names. The tensors may be mappings of the files."""
        if isinstance(self.stored_in, Checkpoint):
            for key, value in self.stored_in.entries(weights=True):
                yield key.removeprefix("model/"), value
        else:
            weights = read_weights(self.stored_in)
            yield from (weights if self.run else under_own_names(weights, model)).items()

    def entries_from_rank_0(self, model: nn.Module, world: World) -> Iterator[Entry]:
        # Each is copied, since a view would be sent with all that it is a view of.
        copies = ({name: cpu_copy(value)} for name, value in self.entries(model))
        return world.broadcast_items(copies if world.rank == 0 else ())

    def all_ranks_can_map(self, world: World) -> bool:
        """Collective."""
        if isinstance(self.stored_in, Checkpoint):
            return all_ranks_see(world, list(self.stored_in.files))
        return self.stored_in.suffix == ".safetensors" and all_ranks_see(world, [self.stored_in])

    def state(self) -> dict[str, Any]:
        """What goes with the weights, by the keys of state.safetensors."""
        if isinstance(self.stored_in, Checkpoint):
            return dict(flattened(self.stored_in.entries(weights=False, only=STATE_KEYS)))
        if (run := self.run) and (
            STATE in run.stored.checksums or (run.is_recovered and (run.path / STATE).exists())
        ):
            return read_safetensors(_final_file(run, STATE))
        return {}


def open_weights(source: Source, which: str | None = None) -> Weights:
    """`source` is a file of weights, a checkpoint or a run, or the folder of one of those.

    `which` chooses among a run's: final, ema, last, best, or a checkpoint's folder. Without it,
    a run is taken as far as it has come.
    """
    if isinstance(source, Checkpoint):
        return Weights(source)
    if isinstance(source, Path) and (source / MANIFEST).exists():
        return Weights(open_checkpoint(source))
    if isinstance(source, Path) and not source.is_dir():
        return Weights(source)
    run = open_run(source) if isinstance(source, Path) else source
    which = which or ("final" if run.status == "finished" else "last")
    if which == "ema" and not run.config["trainer"].get("ema"):
        raise UserError(f"{run.path} kept no average of its weights.\nThat needs trainer.ema.")
    if which in ("final", "ema"):
        return Weights(_final_file(run, WEIGHTS if which == "final" else EMA_WEIGHTS), run)
    return Weights(_checkpoint_of(run, which))


def open_weights_for_all(world: World, source: Source, which: str | None = None) -> Weights:
    """Collective: rank 0 opens them, since nodes need not share a disk."""
    return world.from_rank_0(lambda: open_weights(source, which))


def _checkpoint_of(run: Run, which: str) -> Checkpoint:
    if which == "best" and not (run.stored.best_step or run.stored.optimized_metric):
        which = "last"  # Without a val split, nothing has chosen.
    if which == "last":
        checkpoint = newest_usable(run.path, None)
        if checkpoint is None:
            raise UserError(
                f"{run.path} has no checkpoint.\nGo on with: {resume_command(run.path)}"
            )
        log.info(f"Taking the weights of {checkpoint.path}")
        return checkpoint
    path = checkpoint_path(run.path, run.stored.best_step or 0) if which == "best" else Path(which)
    if which == "best" and not path.exists():
        raise UserError(f"{run.path} has no checkpoint of a best evaluation.\nUse --weights last.")
    if not (path / MANIFEST).exists():
        raise UserError(
            f"weights must be final, best, last, ema or a checkpoint's folder, not {which!r}."
        )
    return open_checkpoint(path)


def _final_file(run: Run, name: str) -> Path:
    if run.status != "finished":
        raise UserError(
            f"{run.path} is {run.status}, so it has no final weights.\n"
            "Take its last checkpoint's with --weights last, or finish it with anyrank resume."
        )
    if not is_intact(run, name):
        raise UserError(
            f"{run.path / name} is missing or damaged.\n"
            f"Write it again from the last checkpoint with: {resume_command(run.path)}"
        )
    return run.path / name

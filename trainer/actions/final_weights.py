"""The files of weights that a finished run leaves: its last step's, or its best step's."""

from pathlib import Path

from torch import nn

from ...general_util.errors import RunError
from ...general_util.files import file_sha256
from ..attempts.progress import Progress
from ..engines.base import Engine
from ..storage.checkpoint import Checkpoint, DamagedCheckpoint, checkpoint_path, open_checkpoint
from ..storage.integrity import EMA_WEIGHTS, STATE, resume_command
from ..storage.run_folder import WEIGHTS
from ..storage.weights import write_weights
from ..weights.stored_state import STATE_KEYS, flattened


def write_final_weights(
    engine: Engine, folder: Path, progress: Progress, step: int
) -> tuple[dict[str, str], dict[str, float]]:
    """Collective. Returns each file's checksum, and the evaluation of `step`."""
    names = _write_live(engine, folder) if step == progress.step else []

    def finish() -> tuple[dict[str, str], dict[str, float]]:
        written, metrics = names, progress.metrics
        if step != progress.step:
            best = _open_best(folder, step)
            written, metrics = _write_stored(best, engine.model, folder), best.progress["metrics"]
        return {name: file_sha256(folder / name) for name in written}, metrics

    return engine.world.from_rank_0(finish)


def _write_live(engine: Engine, folder: Path) -> list[str]:
    state, names = engine.state, [WEIGHTS]

    def path_of(name: str) -> Path | None:
        return folder / name if engine.world.rank == 0 else None

    with state.optimizer_in_eval_mode():
        others = list(flattened([*state.export_task(), *engine.saved.entries()]))
        write_weights(state.export_weights(), path_of(WEIGHTS))
        if others:
            write_weights(others, path_of(STATE))
            names.append(STATE)
    if engine.average:
        with engine.average.swapped_in():
            write_weights(state.export_weights(), path_of(EMA_WEIGHTS))
        names.append(EMA_WEIGHTS)
    return names


def _open_best(folder: Path, step: int) -> Checkpoint:
    try:
        return open_checkpoint(checkpoint_path(folder, step))
    except DamagedCheckpoint as error:
        raise RunError(
            f"the run cannot end with its best weights, since {error}\n"
            f"End it with the last ones: {resume_command(folder)} trainer.final_weights=last"
        ) from error


def _write_stored(checkpoint: Checkpoint, model: nn.Module, folder: Path) -> list[str]:
    files = {
        WEIGHTS: dict(checkpoint.entries(weights=True)),
        STATE: dict(flattened(checkpoint.entries(weights=False, only=STATE_KEYS))),
    }
    if averages := dict(checkpoint.entries(weights=False, only=("ema/",))):
        # A tied weight has one average, under its first name.
        first_names = {parameter: name for name, parameter in model.named_parameters()}
        files[EMA_WEIGHTS] = files[WEIGHTS] | {
            f"model/{name}": averages[key]
            for name, value in model.state_dict(keep_vars=True).items()
            if isinstance(value, nn.Parameter) and (key := f"ema/{first_names[value]}") in averages
        }
    written = [name for name in files if files[name] or name == WEIGHTS]
    for name in written:
        write_weights(files[name].items(), folder / name)
    return written

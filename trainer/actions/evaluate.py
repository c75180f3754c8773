"""`anyrank evaluate`: a stored run's weights on its own data or on other data."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...data.batch import MicroBatch
from ...data.splits import DataInfo
from ...general_util.dist_utils import print_rank_0
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..builders.data import load_data
from ..builders.feeds import evaluation_feeds
from ..builders.model import example_of, try_out
from ..builders.stored_model import stored_info, stored_weights, untrained_model
from ..builders.task import build_task, on_device
from ..builders.torch_settings import torch_switches
from ..config.job import Job
from ..engines import EngineInputs, create_engine
from ..storage.run_folder import open_run
from ..storage.weights import load_weights
from ..training.evaluation import evaluate

log = get_child_logger("evaluate")
_MAX_CONFUSION_CLASSES = 2_000


def run_evaluation(job: Job, world: World) -> int:
    settings, run = job.settings, open_run(job.folder)
    known = stored_info(run)
    with torch_switches(settings.trainer, world):
        data = settings.data
        if data.name == "image_folder" and job.options["other_data"]:
            data = replace(data, val_fraction=data.val_fraction or 0.0)
        splits, found = load_data(data, known)
        _check_fit(known, found)
        changed = found.fingerprint != known.fingerprint
        if data.name == "custom":  # Its fingerprint would need the training set.
            changed = job.options["other_data"]
        elif changed and not job.options["other_data"]:
            log.warning("the data has changed since the run was trained on it.")
        model, task = untrained_model(run), build_task(settings.task, known.classes is not None)
        example = example_of(next(iter(splits.values())), known)
        try_out(model, task, example, known)
        parts = stored_weights(run, job.options["weights"]) if world.rank == 0 else ()
        load_weights(model, world.broadcast_items(parts), job.folder)
        channels_last = run.stored.choices["layout"] == "channels_last"
        task, optimizers = on_device(task, world.device), _idle_optimizer
        engine = create_engine(
            EngineInputs(
                model, example.inputs, task, optimizers, world, settings, "fp32", channels_last
            )
        )
        feeds = evaluation_feeds(splits, known, settings, world, channels_last)
        confusion = _Confusion(list(splits)[-1], known.classes or [])
        metrics = evaluate(engine, feeds, observe=confusion.observe)
    matrix = sum(world.gather(confusion.matrix))
    if world.rank == 0 and matrix.any():  # type: ignore[union-attr]
        # The picture of the run's own data and final weights is not overwritten by any other.
        marks = [] if job.options["weights"] == "final" else [job.options["weights"]]
        if changed:
            marks += [data.name, found.fingerprint[:8]]
        folder = Path(job.options["output"] or job.folder)
        name = "confusion" if job.options["output"] else "-".join(["confusion", *marks])
        _show_classes(matrix, known.classes or [], folder / f"{name}.png")
    print_rank_0(json.dumps(metrics))
    return 0


def _idle_optimizer(parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.0)


def _check_fit(known: DataInfo, found: DataInfo) -> None:
    pixels_agree = (known.mean is None) == (found.mean is None)
    too_many = len(found.classes or ()) > len(known.classes or ())
    if found.input_shape != known.input_shape or too_many or not pixels_agree:
        raise UserError(
            f"the run takes inputs of shape {known.input_shape} and has {known.num_outputs} "
            f"outputs; this data has {found.input_shape} and {found.num_outputs}"
            f"{'' if pixels_agree else ', and is prepared in another way'}.\nChoose data that fits."
        )
    named = [c for c in (known.classes, found.classes) if c and not c[0].isdigit()]
    if len(named) == 2 and named[0] != named[1]:
        log.warning("this data has other class names than the run; their numbers are compared.")


class _Confusion:
    """Counts by true class (rows) and predicted class, on one split."""

    def __init__(self, split: str, classes: list[str]) -> None:
        self._split = split
        self._size = len(classes) if len(classes) <= _MAX_CONFUSION_CLASSES else 0
        self.matrix = torch.zeros(self._size, self._size, dtype=torch.int64)

    def observe(self, split: str, outputs: Any, part: MicroBatch) -> None:
        is_row = getattr(outputs, "shape", None) == (part.size, self._size)
        if split == self._split and is_row and part.targets.numel() == part.size:
            cells = (part.targets.flatten().long().cpu(), outputs.argmax(1).cpu())
            self.matrix.index_put_(cells, torch.ones((), dtype=torch.int64), accumulate=True)


def _show_classes(matrix: Any, classes: list[str], path: Path) -> None:
    from ..reports.plots import plot_confusion

    width = max(len("class"), *map(len, classes))
    log.info(f"{'class':<{width}}  samples  accuracy")
    for name, count, right in zip(classes, matrix.sum(1), matrix.diagonal(), strict=True):
        accuracy = f"{right / count:.2%}" if count else "-"
        log.info(f"{name:<{width}}  {int(count):>7}  {accuracy:>8}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        plot_confusion(matrix.numpy(), classes, path)
        log.info(f"The confusion matrix is {path}")
    except OSError as error:
        log.warning(f"cannot write {path}: {error.strerror}. Choose a folder with --output.")

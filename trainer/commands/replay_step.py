"""What `anyrank replay` shows of one step."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...data.batch import Batch
from ...data.images.decoding import as_picture
from ...general_util import log, printable, write_json
from ...general_util.distributed.world import World
from ...general_util.tensors import map_tensors, tensors_in
from ..config import Job
from ..engines.base import Engine
from ..engines.task_step import StepCall
from ..loop.callbacks import Hooks, LiveRun, grid_of
from ..loop.evaluation import totals_of
from ..loop.parts import TrainingParts
from ..loop.torch_settings import torch_switches
from ..reports.tables import write_csv
from ..runs import finite_or_none, open_run, outputs, pinning
from ..runs.checkpoint import newest_usable
from ..tasks.task import means_of

_SHOWN_SAMPLES, _SHOWN_LAYERS, _MAX_SHEET_IMAGES = 10, 15, 256


class _Sample(NamedTuple):
    number: int
    file: str
    loss: float | None
    has_finite_data: bool
    image: Tensor | None

    def badness(self) -> tuple[bool, bool, float]:
        # Through BatchNorm, one sample's NaN reaches the losses of its whole micro-batch.
        is_finite = self.loss is None or math.isfinite(self.loss)
        return not self.has_finite_data, not is_finite, (self.loss or 0.0) if is_finite else 0.0


def run_replay(job: Job, world: World) -> int:
    """The job's folder is a copy of the run, one step earlier. The findings go into replay.json."""
    stored = open_run(job.folder).stored
    with torch_switches(job.settings.trainer, world):
        checkpoint = newest_usable(job.folder, stored.checkpoint_step)
        pinning.checked(job, stored, resumes=checkpoint is not None)
        parts = TrainingParts(job, world, stored, checkpoint)
        done = parts.progress.step
        with closing(parts.feed.batches(done, done + 1)) as batches:
            batch = next(batches)
        # As on resuming, since a callback may steer the model.
        run = LiveRun(job, parts.engine, parts.progress, parts.length, parts.datasets)
        hooks = Hooks(run, parts.callbacks, {"plateau": parts.plateau} if parts.plateau else {})
        hooks.register(parts.callback_states)
        hooks.call("on_start")
        watch = _Watch(parts.engine)
        # At the run's own rate, since a phase sees the updates of those before it.
        sums = parts.engine.train_step(batch, parts.schedule(done))
    (totals,) = totals_of(world, [sums])
    loss = means_of(parts.engine.task, totals).get("loss", 0.0)
    total = totals.get("loss", 0) + parts.progress.unlogged.get("loss", 0)
    count = totals.get("loss/count", 0) + parts.progress.unlogged.get("loss/count", 0)
    by_rank = world.gather(map_tensors(Tensor.cpu, _samples(parts, batch, watch)))
    samples = [sample for of_rank in by_rank for sample in of_rank]
    if world.rank > 0:
        return 0
    samples.sort(key=_Sample.badness, reverse=True)
    norm = math.hypot(*watch.norms.values()) if watch.norms else math.inf
    log.info(f"Step {done + 1}: loss {loss:.6g}, gradient norm {norm:.6g}, {len(samples)} samples")
    _show(samples, watch.norms)
    if not math.isfinite(loss + norm):
        log.info(f"The first value that is not finite comes from {watch.origin(samples, loss)}.")
    _write_files(samples, Path(job.output))
    has_losses = any(sample.loss is not None for sample in samples)
    losses = [finite_or_none(sample.loss) for sample in samples]
    result = {
        "step": done + 1,
        "loss": finite_or_none(loss),
        "samples": [sample.number for sample in samples],
        "sample_losses": losses if has_losses else None,
        "grad_norm": finite_or_none(norm),
        "mean_since_last_line": finite_or_none(total / (count or 1)),
    }
    write_json(job.folder / "replay.json", result)
    return 0


class _Watch:
    """Notes each micro-batch's losses, each layer's gradient norm, and the first bad output."""

    def __init__(self, engine: Engine) -> None:
        self.losses: dict[int, dict[str | None, Tensor]] = {}
        """By micro-batch, and then by phase."""
        self.norms: dict[str, float] = {}
        self._engine, self._first_bad_module = engine, ""
        engine.watchers.append(self._note_losses)
        for update in engine.updates:
            update.watchers.append(self._note_gradients)
        for name, module in engine.model.named_modules():
            module.register_forward_hook(partial(self._note_output, name or "the model itself"))

    @contextmanager
    def _note_losses(self, _step: int, call: StepCall) -> Iterator[None]:
        yield
        if hasattr(call, "scores"):  # Each phase's first pass counts.
            by_phase = self.losses.setdefault(call.part.span.number, {})
            by_phase.setdefault(self._engine.update.plan.phase, call.scores.loss.detach())

    def _note_gradients(self) -> None:
        for name, parameter in self._engine.state.parameters.items():
            if parameter.grad is not None:
                layer = name.rpartition(".")[0] or name
                norm = float(parameter.grad.to_dense().double().norm())
                self.norms[layer] = math.hypot(self.norms.get(layer, 0), norm)

    def _note_output(self, name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
        if not self._first_bad_module and not _is_finite(output):
            self._first_bad_module = f"{name} ({type(module).__name__})"

    def origin(self, samples: list[_Sample], loss: float) -> str:
        module = self._first_bad_module
        if not samples[0].has_finite_data:
            reaching = f", and reaches {module}" if module else ""
            return f"the data of sample {samples[0].number}{reaching}"
        if not math.isfinite(loss):
            return f"the module {module}" if module else "the task's loss"
        layers = [name for name, norm in self.norms.items() if not math.isfinite(norm)]
        return f"the backward pass, at {layers[-1]}" if layers else "the backward pass"


def _is_finite(value: Any) -> bool:
    return all(bool(t.isfinite().all()) for t in tensors_in(value) if t.is_floating_point())


def _samples(parts: TrainingParts, batch: Batch, watch: _Watch) -> list[_Sample]:
    task, indices, samples = parts.engine.task, parts.feed.indices_of(batch.step), []
    for part in (part for part in batch.parts if not part.span.is_filler):
        terms = sum(watch.losses.get(part.span.number, {}).values())
        for row in range(part.size):
            sample = _row_of(part.data, row, part.size)
            loss = None
            if isinstance(terms, Tensor) and terms.shape[:1] == (part.size,):
                count = task.units_in_sample(sample)
                loss = float(terms[row].sum()) / count if count else 0.0
            images = (t[0] for t in tensors_in(sample) if t.dim() == 4 and t.shape[1] in (1, 3))
            index = indices[part.span.number * parts.feed.plan.part_size(batch.size) + row]
            file = parts.feed.file_of(index)
            samples.append(_Sample(index, file, loss, _is_finite(sample), next(images, None)))
    return samples


def _row_of(data: Any, row: int, size: int) -> Any:
    return map_tensors(lambda t: t[row : row + 1] if t.shape[:1] == (size,) else t[None][:0], data)


def _show(samples: list[_Sample], norms: dict[str, float]) -> None:
    log.info(f"\n{'sample':>10}  {'loss':>12}")
    for sample in samples[:_SHOWN_SAMPLES]:
        loss = "" if sample.loss is None else f"{sample.loss:.6g}"
        log.info(f"{sample.number:>10}  {loss:>12}  {printable(sample.file)}".rstrip())
    largest = sorted(norms, key=lambda name: (math.isfinite(norms[name]), -norms[name]))
    lines = [f"{norms[name]:>13.6g}  {name}" for name in largest[:_SHOWN_LAYERS]]
    log.info("\n".join(["", "gradient norm  layer", *lines, ""]))


def _write_files(samples: list[_Sample], folder: Path) -> None:
    rows = [("sample", "loss", "file"), *((s.number, s.loss, s.file) for s in samples)]
    write_csv(rows, folder / "samples.csv")
    images = [sample.image for sample in samples[:_MAX_SHEET_IMAGES] if sample.image is not None]
    if len({image.shape for image in images}) == 1:
        values = torch.stack(images).float().nan_to_num(0, 0, 0)
        # Each image is stretched to the full range of brightness.
        values -= values.amin((1, 2, 3), keepdim=True)
        values /= values.amax((1, 2, 3), keepdim=True).clamp(min=1e-12)
        sheet = as_picture(grid_of((values * 255).byte()).permute(1, 2, 0).numpy())
        with outputs.writing(folder / "samples.png") as scratch:
            sheet.convert("RGB").save(scratch, "png")
    log.info(f"All samples, the worst first, are in {folder}")

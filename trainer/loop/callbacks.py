"""Callbacks: what they see of a run, the pictures that they log, and calling their hooks."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Subset, TensorDataset

from ...data.images.decoding import as_picture
from ...data.read_samples import TensorSamples
from ...data.splits import Splits
from ...general_util import UserError, log
from ...general_util.seeding import Stream, derive, keeping_generators
from ..config import Job
from ..engines.base import Engine
from ..runs import Length, Progress
from ..runs.metrics import check_name

_CHANNELS, _GAP, _MAX_PIXELS = (1, 3, 4), 2, 2**26
_HOOKS = ("on_start", "after_step", "after_evaluation", "on_end")
_CALLBACK_DRAWS = 2**62  # Takes a pipeline stage's place in the seed, and is no stage's number.


def to_picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGBA")
    values = torch.from_numpy(image.copy()) if isinstance(image, np.ndarray) else image
    values = values.detach() if isinstance(values, Tensor) else torch.empty(0)
    values = values[(None,) * (4 - values.dim())] if values.dim() in (2, 3) else values
    if values.dim() == 4 and values.shape[1] not in _CHANNELS:
        values = values.movedim(3, 1)
    is_image = values.dim() == 4 and values.shape[1] in _CHANNELS
    if not (is_image and 0 < values[:, 0].numel() <= _MAX_PIXELS):
        raise UserError(
            f"run.log_image cannot draw {getattr(image, 'shape', type(image))}.\nGive it a PIL "
            "image, or a tensor or array of H×W, C×H×W, H×W×C or a batch of those, with 1, 3 or 4 "
            f"channels and up to {_MAX_PIXELS:,} pixels."
        )
    if values.is_floating_point() or values.dtype == torch.bool:
        values = (values.float().nan_to_num(0).clamp(0, 1) * 255).round()
    return as_picture(grid_of(values.clamp(0, 255).byte().cpu()).permute(1, 2, 0).numpy())


def grid_of(images: Tensor) -> Tensor:
    """A batch as one image that is about square, row by row."""
    if len(images) == 1:
        return images[0]
    columns = math.ceil(math.sqrt(len(images)))
    framed = F.pad(images, (_GAP, 0, _GAP, 0, 0, 0, 0, -len(images) % columns))
    rows = framed.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4)
    return F.pad(rows.flatten(3).flatten(1, 2), (0, _GAP, 0, _GAP))


def datasets_of(splits: Splits) -> dict[str, Any]:
    """The user's own objects, or the parts of them that the splits are. Of a stream, lane 0."""

    def dataset_of(samples: Any) -> Any:
        if isinstance(samples, TensorSamples):
            return TensorDataset(samples.inputs, samples.targets)
        if samples.stream:
            with keeping_generators():
                return samples.stream.build(0)
        is_part = len(samples.indices) < len(samples.dataset)
        return Subset(samples.dataset, samples.indices.tolist()) if is_part else samples.dataset

    return {name: dataset_of(samples) for name, samples in splits.items()}


class LiveRun:
    """What a callback sees of the run."""

    def __init__(
        self,
        job: Job,
        engine: Engine,
        progress: Progress,
        length: Length,
        data: dict[str, Any],
        write_line: Callable[[dict[str, float]], None] = lambda _: None,
        write_picture: Callable[[str, Any], None] = lambda *_: None,
    ) -> None:
        self.rank, self.world_size = engine.world.rank, engine.world.size
        self.folder, self.config = job.folder, copy.deepcopy(job.config)
        self._engine, self._progress, self._length = engine, progress, length
        self.data = data
        """The datasets, by split."""
        self._write_line, self._write_picture = write_line, write_picture
        self._wants_to_stop = False

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._progress.step

    @property
    def epoch(self) -> int:
        """The epoch of the latest step, from 1."""
        return self._length.epoch_of(self.step)

    @property
    def model(self) -> nn.Module:
        """Your own module, with this rank's part of the weights."""
        return self._engine.model

    def weights(self, which: str | None = None) -> dict[str, Any]:
        """A copy of the whole state dict, on the CPU. Every rank must ask for it together.

        "ema" gives the average that trainer.ema keeps, with the model's own buffers.
        """
        average: Any = self._engine.average
        if which is not None and not (which == "ema" and average):
            raise UserError('run.weights takes nothing, or "ema" if trainer.ema is set.')
        with average.swapped_in() if which else nullcontext():
            return self._engine.state.whole_weights()

    def log(self, values: Mapping[str, Any]) -> None:
        """Add a line to metrics.jsonl and the loggers. Only rank 0's values are written."""
        try:
            line = {str(name): float(value) for name, value in values.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"run.log takes a dict of single numbers: {error}") from error
        if "step" in line or "epoch" in line:
            raise UserError("run.log adds the step and the epoch itself.\nChoose other names.")
        self._write_line(line)

    def log_image(self, name: str, image: Any) -> None:
        """Write rank 0's picture to images/NAME/step-N.png, and to the loggers.

        It takes a PIL image, or a tensor or array with floats from 0 to 1. A batch becomes a grid.
        """
        check_name(name)
        if self.rank == 0:
            self._write_picture(name, to_picture(image))

    def stop(self) -> None:
        """Finish the run at this step, after an evaluation. One rank's call is enough."""
        self._wants_to_stop = True


class Callback:
    """Code of your own around the loop. Every rank calls it, and rank 0's state is saved."""

    def on_start(self, run: LiveRun) -> None:
        """Before the first step, and again whenever the run resumes, after `load_state_dict`."""

    def after_step(self, run: LiveRun) -> None:
        """After each step."""

    def after_evaluation(self, run: LiveRun, metrics: dict[str, float]) -> None:
        """After each evaluation, with the model in eval mode."""

    def on_end(self, run: LiveRun) -> None:
        """Once the run is complete and its weights are written. An interruption is no end."""

    def state_dict(self) -> Any:
        """What a checkpoint keeps: tensors, arrays, numbers and text, in dicts and lists."""
        return {}

    def load_state_dict(self, state: Any) -> None:
        """Take back what `state_dict` gave."""


class Hooks:
    def __init__(
        self, run: LiveRun, users: dict[str, Callback], built_in: dict[str, Callback]
    ) -> None:
        self.run, self.users, self.built_in = run, users, built_in
        self._is_stopping = False
        # A hook that no user's callback defines costs nothing, and no rank waits for another in it.
        self._used = {hook for hook in _HOOKS if any(defines(c, hook) for c in users.values())}

    def call(self, hook: str, *arguments: Any) -> None:
        if hook in self._used:
            self._call_users(hook, arguments)
        self.run._progress.stop_requested |= self._is_stopping and self.run.step > 0
        for callback in self.built_in.values():
            getattr(callback, hook)(self.run, *arguments)

    def _call_users(self, hook: str, arguments: tuple[Any, ...]) -> None:
        run, engine = self.run, self.run._engine
        key = derive(engine.settings.seed, Stream.MODEL, _CALLBACK_DRAWS, run.step)
        engine.world.accelerator.seed_everything(derive(key, _HOOKS.index(hook)))
        with engine.running_callbacks(in_eval_mode=hook in ("after_evaluation", "on_end")):
            for callback in self.users.values():
                getattr(callback, hook)(run, *map(copy.deepcopy, arguments))
        wishes = torch.tensor(int(run._wants_to_stop))
        if run.world_size > 1:
            dist.all_reduce(wishes, group=engine.world.control)
        self._is_stopping = bool(wishes)

    def register(self, stored: Mapping[str, Any]) -> None:
        """Add the callbacks that have a state to the run's, and give them back what is stored."""
        engine = self.run._engine
        named = {f"callback/{name}": callback for name, callback in self.users.items()}
        named |= {f"built_in/{name}": callback for name, callback in self.built_in.items()}
        stateful = {k: c for k, c in named.items() if defines(c, "state_dict")}
        for key in stateful.keys() - stored.keys() if self.run.step else ():
            name = key.partition("/")[2]
            log.warning(f"the checkpoint has no state of callbacks.{name}, so it starts anew.")
        engine.saved.update(stateful)
        engine.saved.load(stored, keys=stateful)


def defines(callback: Callback, name: str) -> bool:
    """Whether it has a method of its own, and not that of `Callback`."""
    return getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)

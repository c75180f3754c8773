"""model.head_only: a frozen body, which runs once for each sample where nothing augments it.

The features' bits must not depend on ranks, folds, seeds or the cache. So the samples of all splits
are sorted by their content and cut into fixed blocks, and one thread computes each block. A block's
samples have one shape, so text needs no padding.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from ...data.batch import targets_of
from ...data.build_feeds import is_augmented
from ...data.cache import Cache, Files
from ...data.images.transforms import normalizer_for
from ...data.read_samples import Request, TensorSamples
from ...data.splits import DataInfo, Splits
from ...general_util import UserError, log
from ...general_util.distributed.world import World
from ...general_util.tensors import digest, map_tensors, moved_to, tensors_in
from ..config import Settings, is_set, task_kind
from ..config.checks import obstacle_to
from ..config.schema import sampler_key
from ..engines.modules import in_eval_mode
from ..tasks.output_task import logits_of
from .callbacks import Callback, LiveRun

_CPU_BLOCK, _GPU_BLOCK = 16, 64
_BLOCKS_IN_ENTRY = 32
"""An entry of the cache is one rank's piece of work, and the most that an interruption loses."""


def freeze_body(model: Any, heads: Sequence[nn.Module], from_features: Callable[..., Any]) -> None:
    """All but the `heads` is frozen, and stays in eval mode.

    `from_features(model, features)` gives the outputs from the inputs of the first trained layer.
    """
    model.requires_grad_(False).eval()
    trained = set(nn.ModuleList(heads).requires_grad_(True).modules())
    body = {name: module for name, module in model.named_modules() if module not in trained}
    for module in body.values():
        module.train = partial(_train_children, module)
    model._body_keys = [key for key in model.state_dict() if key.rpartition(".")[0] in body]
    model._head_on_features = partial(from_features, model)


def _train_children(module: nn.Module, mode: bool = True) -> nn.Module:
    for child in module.children():
        child.train(mode)
    return module


class FixedBodyCheck(Callback):
    """Stored features and checkpoints would miss what a user's callback writes to the body."""

    def __init__(self, run: LiveRun) -> None:
        self._at_start = self._checksum(run)

    def _checksum(self, run: LiveRun) -> Any:
        return digest(itemgetter(*cast(Any, run.model)._body_keys)(run.weights()))

    def after_evaluation(self, run: LiveRun, metrics: dict[str, float]) -> None:
        if self._checksum(run) != self._at_start:
            raise UserError(
                "a callback has changed the body's weights, which model.head_only keeps fixed.\n"
                "Leave them as they are, or use freeze instead of model.head_only."
            )


def can_store_features(model: nn.Module, task: Any, settings: Settings) -> bool:
    """Whether the body is frozen, and gives the same for a sample in every step."""
    data, trainer = settings.data, settings.trainer
    is_dry_run = trainer.max_steps == 1 and trainer.max_eval_batches
    if is_dry_run or not hasattr(model, "_head_on_features"):
        return False  # A dry run is over sooner than a pass over all samples.
    transforms = data.transform, data.eval_transform, data.batch_transform
    obstacles = {
        "the images are augmented": is_augmented(settings),
        "your own code prepares the samples": data.source.is_code or any(map(is_set, transforms)),
        "a sampler or a mixture reads the samples": sampler_key(data) or data.train,
        "the task calls the model": not task.scores_outputs
        or task_kind(settings.task) == "model_loss",
        "the model is compiled or split": trainer.compile or obstacle_to(settings, "ddp"),
        "trainer.group_by_length is set": trainer.group_by_length,
    }
    if reason := next(filter(obstacles.get, obstacles), None):
        log.info(f"The frozen body runs in every step, since {reason}.")
    return not reason


def stored_features(
    model: Any, task: Any, splits: Splits, info: DataInfo, settings: Settings, world: World
) -> Splits | None:
    """Collective. The splits with features for inputs, which the model then takes as well."""
    keys, targets = {}, {}
    for name, samples in splits.items():
        keys[name], targets[name] = zip(*map(_key_and_target, _singly(samples)), strict=True)
    places = {key: (name, place) for name in keys for place, key in enumerate(keys[name])}
    rows = {key: row for row, key in enumerate(sorted(places))}
    size = _CPU_BLOCK if world.device.type == "cpu" else _GPU_BLOCK
    of_one_shape = (list(group) for _, group in itertools.groupby(rows, itemgetter(0)))
    blocks = [block for group in of_one_shape for block in _pieces(group, size)]

    def read(part: list[Any]) -> list[Any]:
        """A micro-batch for each of these blocks."""
        found: dict[Any, Any] = {}
        for name, samples in splits.items():
            own = {k: places[k][1] for block in part for k in block if places[k][0] == name}
            found.update(zip(own, _singly(samples, own.values()), strict=True))
        return [default_collate([map_tensors(itemgetter(0), found[k]) for k in b]) for b in part]

    def features_of(part: list[Any]) -> Tensor:
        def fill(files: Files) -> None:
            files["values"].writelines(block.numpy().data for block, _ in pool.map(run, read(part)))

        entry = Cache.of(settings.data).entry("features", [key, part], {"values": "f4"}, fill)
        return entry.tensor("values").clone()

    with _running_body(model, task, info, settings, world) as (run, pool):
        sample, outputs = run(*read([blocks[-1][:1]]))
        if not all(world.gather(_head_gives(logits_of(outputs), model, sample))):
            log.info("The frozen body runs in every step, since the head takes more than a vector.")
            return None
        log.info(f"The frozen body runs once for each of {len(rows):,} samples, unless cached.")
        frozen = [v for v in model.state_dict(keep_vars=True).values() if not v.requires_grad]
        # One sample's bits stand for what else decides them: options, libraries and hardware.
        key: list[Any] = [digest(frozen, sample), str(getattr(model, "config", ""))]
        key += [info.mean, info.std, torch.__version__, settings.trainer.onednn_matmul]
        found: list[Tensor] = []
        for parts in _pieces(_pieces(blocks, _BLOCKS_IN_ENTRY), world.size):
            shares = world.gather([features_of(part) for part in parts[world.rank :][:1]])
            found += itertools.chain(*shares)
    features = torch.cat(found).view(len(rows), -1)
    model.forward = partial(_forward, model)
    return {
        name: TensorSamples(
            features[[rows[k] for k in keys[name]]], torch.cat(targets[name]), s.indices, s.files
        )
        for name, s in splits.items()
    }


def _pieces(items: list[Any], size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _singly(samples: Any, places: Any = None) -> Iterator[Any]:
    """A micro-batch for each sample, which this process reads."""
    samples = replace(samples, workers=0) if getattr(samples, "workers", 0) else samples
    places = range(len(samples)) if places is None else places
    return samples.fetch(Request(np.array([place]), 0) for place in places)


def _key_and_target(batch: Any) -> tuple[Any, Tensor]:
    """The key is the shape and the checksum of the inputs."""
    inputs = [tensor for tensor in tensors_in(batch) if tensor is not targets_of(batch)]
    return (inputs[0].shape, digest(inputs)), targets_of(batch)


def _forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Neither images nor tokens are a matrix of floats. A callback may still pass those."""
    if args and args[0].dim() == 2 and args[0].is_floating_point():
        return model._head_on_features(args[0])
    return type(model).forward(model, *args, **kwargs)


def _head_gives(logits: Tensor, model: Any, features: Tensor) -> bool:
    """A decoder's head does not, since it takes all tokens."""
    with suppress(Exception), torch.no_grad():
        again = model._head_on_features(features.to(logits.device))
        return logits_of(again).allclose(logits, atol=1e-5)
    return False


@contextmanager
def _running_body(
    model: Any, task: Any, info: DataInfo, settings: Settings, world: World
) -> Iterator[tuple[Callable[[Any], tuple[Tensor, Any]], ThreadPoolExecutor]]:
    """A function from a micro-batch to its features and outputs, and the threads to call it in."""
    is_last, seen = settings.trainer.layout != "contiguous", threading.local()
    normalizer = normalizer_for(info, world.device, channels_last=is_last)

    def note(_layer: nn.Module, inputs: Any) -> None:
        seen.inputs.append(inputs[0])

    @torch.no_grad()
    def run(batch: Any) -> tuple[Tensor, Any]:
        batch, seen.inputs = moved_to(world.device, batch), []
        outputs = task.call(model, (normalizer(batch[0]), batch[1]) if normalizer else batch)
        return seen.inputs[0].flatten(1).float().cpu().contiguous(), outputs

    threads = torch.get_num_threads()
    workers = threads if world.device.type == "cpu" else 1
    kernels = world.accelerator.choosing_kernels("fp32", deterministic=True)
    with ExitStack() as stack, in_eval_mode(model), kernels:
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(1)
        stack.callback(model.to, "cpu", memory_format=torch.contiguous_format)  # As it was built.
        layout = torch.channels_last if is_last else torch.contiguous_format
        for layer in model.to(world.device, memory_format=layout).modules():
            if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
                stack.enter_context(layer.register_forward_pre_hook(note))
        with ThreadPoolExecutor(workers, "body", torch.set_num_threads, (1,)) as pool:
            yield run, pool

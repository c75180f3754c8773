"""model.head_only: a frozen body, which runs once for each sample where nothing augments it.

The features' bits must not depend on ranks, folds, seeds or the cache. So the samples of all splits
are sorted by their content and cut into fixed blocks, and one thread computes each block. A block's
samples have one shape, so text needs no padding.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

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
from ...general_util.distributed.world import World
from ...general_util.logger import get_child_logger
from ...general_util.tensors import digest, map_tensors, moved_to, tensors_in
from ..config.checks import obstacle_to
from ..config.schema import Settings, is_set, sampler_key, task_kind
from ..engines.modules import in_eval_mode
from ..tasks.output_task import logits_of

log = get_child_logger("model")
_CPU_BLOCK, _GPU_BLOCK = 16, 64
_BLOCKS_IN_ENTRY = 32
"""An entry of the cache is one rank's piece of work, and the most that an interruption loses."""


def freeze_body(model: Any, heads: Sequence[nn.Module], from_features: Callable[..., Any]) -> None:
    """All but the `heads` is frozen, and stays in eval mode.

    `from_features(model, features)` gives the outputs from the inputs of the first trained layer.
    """
    model.requires_grad_(False).eval()
    trained = set(nn.ModuleList(heads).requires_grad_(True).modules())
    for module in set(model.modules()) - trained:
        module.train = partial(_train_children, module)
    model._head_on_features = partial(from_features, model)


def _train_children(module: nn.Module, mode: bool = True) -> nn.Module:
    for child in module.children():
        child.train(mode)
    return module


def can_store_features(model: nn.Module, task: Any, settings: Settings) -> bool:
    """Whether the body is frozen, and gives the same for a sample in every step."""
    data, trainer = settings.data, settings.trainer
    if not hasattr(model, "_head_on_features") or (
        trainer.max_steps == 1 and trainer.max_eval_batches
    ):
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
    # Each sample's shape and checksum, and a place where each distinct one is found.
    keys, targets, places = dict[str, list[Any]](), dict[str, Tensor](), dict[Any, Any]()
    for name, samples in splits.items():
        keys[name], labels = [], []
        for place, batch in enumerate(_singly(samples, range(len(samples)))):
            labels.append(targets_of(batch))
            inputs = [tensor for tensor in tensors_in(batch) if tensor is not labels[-1]]
            keys[name].append(key := (inputs[0].shape, digest(inputs)))
            places[key] = name, place
        targets[name] = torch.cat(labels)
    size = _CPU_BLOCK if world.device.type == "cpu" else _GPU_BLOCK
    groups = (list(group) for _, group in itertools.groupby(sorted(places), itemgetter(0)))
    blocks = [group[n : n + size] for group in groups for n in range(0, len(group), size)]

    def read(part: list[Any]) -> list[Any]:
        """A micro-batch for each block."""
        found: dict[Any, Any] = {}
        for name, samples in splits.items():
            own = {k: places[k][1] for block in part for k in block if places[k][0] == name}
            found.update(zip(own, _singly(samples, own.values()), strict=True))
        return [default_collate([map_tensors(itemgetter(0), found[k]) for k in b]) for b in part]

    with ExitStack() as stack:
        body = _Body(model, task, info, settings, world, stack)
        if not all(world.gather(body.is_apart_from_head(*read([blocks[-1][:1]])))):
            log.info("The frozen body runs in every step, since the head takes more than a vector.")
            return None
        parts = [blocks[n : n + _BLOCKS_IN_ENTRY] for n in range(0, len(blocks), _BLOCKS_IN_ENTRY)]
        log.info(f"The frozen body runs once for each of {len(places):,} samples, unless cached.")

        def of_part(part: list[Any]) -> np.ndarray:
            def fill(files: Files) -> None:
                files["values"].writelines(body.features_of_blocks(read(part)))

            entry = Cache.of(settings.data).entry(
                "features", [body.key, part], {"values": "f4"}, fill
            )
            return entry.arrays["values"].copy()

        rounds = [parts[n : n + world.size] for n in range(0, len(parts), world.size)]
        found = [world.gather([*map(of_part, r[world.rank : world.rank + 1])]) for r in rounds]
    values = np.concatenate([array for shares in found for share in shares for array in share])
    rows = {key: row for row, key in enumerate(sorted(places))}
    features = torch.from_numpy(values).view(len(rows), -1)
    model.forward = partial(_forward, model)
    return {
        name: TensorSamples(
            features[[rows[k] for k in keys[name]]], targets[name], s.indices, s.files
        )
        for name, s in splits.items()
    }


def _singly(samples: Any, places: Any) -> Iterator[Any]:
    """A micro-batch for each sample, which this process reads."""
    samples = replace(samples, workers=0) if getattr(samples, "workers", 0) else samples
    return samples.fetch(Request(np.array([place]), 0) for place in places)


def _forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Neither images nor tokens are a matrix of floats. A callback may still pass those."""
    if args and args[0].dim() == 2 and args[0].is_floating_point():
        return model._head_on_features(args[0])
    return type(model).forward(model, *args, **kwargs)


class _Body:
    """Runs the model as evaluation does, and keeps what its first trained layer is given."""

    def __init__(
        self,
        model: Any,
        task: Any,
        info: DataInfo,
        settings: Settings,
        world: World,
        stack: ExitStack,
    ) -> None:
        self._model, self._task, self._device, self._seen = (
            model,
            task,
            world.device,
            threading.local(),
        )
        is_last = settings.trainer.layout != "contiguous"
        self._normalizer = normalizer_for(info, world.device, channels_last=is_last)
        frozen = [v for v in model.state_dict(keep_vars=True).values() if not v.requires_grad]
        self.key: list[Any] = [
            digest(frozen),
            str(getattr(model, "config", "")),
            info.mean,
            info.std,
        ]
        self.key += [torch.__version__, settings.trainer.onednn_matmul]
        threads = torch.get_num_threads()
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(1)
        pool = ThreadPoolExecutor(
            threads if world.device.type == "cpu" else 1, "body", torch.set_num_threads, (1,)
        )
        self._pool = stack.enter_context(pool)
        stack.enter_context(world.accelerator.choosing_kernels("fp32", deterministic=True))
        stack.enter_context(in_eval_mode(model))
        stack.callback(model.to, "cpu", memory_format=torch.contiguous_format)  # As it was built.
        layout = torch.channels_last if is_last else torch.contiguous_format
        for layer in model.to(world.device, memory_format=layout).modules():
            if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
                stack.enter_context(layer.register_forward_pre_hook(self._note))

    def _note(self, _layer: nn.Module, inputs: Any) -> None:
        vars(self._seen).setdefault("features", inputs[0])

    @torch.no_grad()
    def _run(self, batch: Any) -> tuple[Tensor, Any]:
        batch = moved_to(self._device, batch)
        if self._normalizer:
            batch = self._normalizer(batch[0]), batch[1]
        vars(self._seen).clear()
        outputs = self._task.call(self._model, batch)
        return self._seen.features.flatten(1).float(), outputs

    def is_apart_from_head(self, batch: Any) -> bool:
        """Whether the head gives the model's outputs from the features. A decoder's does not."""
        features, outputs = self._run(batch)
        # These bits stand for all else that decides the features: options, libraries and hardware.
        self.key.append(digest(features))
        with suppress(Exception), torch.no_grad():
            return logits_of(self._model._head_on_features(features)).allclose(
                logits_of(outputs), atol=1e-5
            )
        return False

    def features_of_blocks(self, blocks: list[Any]) -> Iterator[bytes]:
        return (found.cpu().numpy().tobytes() for found, _ in self._pool.map(self._run, blocks))

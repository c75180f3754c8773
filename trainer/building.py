"""Building a job's model, optimizer and feeds from its settings."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.augment import Augmentation, Normalizer
from ..data.feed import Feed, MicroBatch
from ..data.order import BatchPlan
from ..data.samples import Samples
from ..general_util.errors import UserError
from ..general_util.seeding import seed_everything
from ..general_util.world import World
from .choices import Choices
from .config.schema import Node, Settings
from .datasets import DataInfo, Splits
from .engines.modules import probe, switch_off_dropout
from .targets import build, locate, parameters_of
from .tasks import Task, is_classification, per_sample

_CPU = torch.device("cpu")
_NOT_ELEMENTWISE = ("Adafactor", "Muon")


def build_model(node: Node, info: DataInfo, seed: int) -> nn.Module:
    """The same on every rank, and the same as a script's after torch.manual_seed(seed)."""
    shape = info.input_shape
    if str(node["_target_"]).startswith("torchvision.models."):
        node = {"num_classes": info.num_outputs, **node}  # They take it through **kwargs.
    locate(node, "model")  # Importing the user's module may draw random numbers.
    seed_everything(seed, _CPU)
    model = build(
        node,
        "model",
        input_shape=tuple(shape) if shape else None,
        in_channels=shape[0] if shape else None,
        in_features=math.prod(shape) if shape else None,
        num_classes=info.num_outputs,
        num_outputs=info.num_outputs,
    )
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_={node['_target_']} gave no nn.Module.")
    return model


def optimizer_factory(
    settings: Settings, precision: str, model: nn.Module
) -> Callable[[list[nn.Parameter]], torch.optim.Optimizer]:
    node, engine = settings.optimizer, settings.engine_name
    target = locate(node, "optimizer")
    zero = engine == "deepspeed" and settings.engine.zero_stage > 0
    if target is torch.optim.LBFGS:
        raise UserError("LBFGS evaluates the loss many times a step.\nChoose another optimizer.")
    if target.__name__ in _NOT_ELEMENTWISE and (
        zero or engine == "fsdp" or settings.dist.tensor_parallel > 1
    ):
        raise UserError(f"{target.__name__} needs whole parameters.\nUse engine=ddp or pipeline.")
    can_fuse = "fused" in parameters_of(target) and not node.get("foreach")
    # In a first step that the loss scaler skips, fused SGD leaves its momentum uninitialised.
    can_fuse = can_fuse and not (precision == "fp16" and target is torch.optim.SGD)
    can_fuse = can_fuse and not any(getattr(m, "sparse", None) is True for m in model.modules())
    # Of the fused kernels, only these know FSDP's sharded tensors.
    can_fuse = can_fuse and (engine != "fsdp" or target in (torch.optim.Adam, torch.optim.AdamW))

    def make(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        if not parameters:
            raise UserError("the model, or one of its stages, has no parameter to train.")
        fused = can_fuse and all(parameter.is_floating_point() for parameter in parameters)
        return build(node, "optimizer", parameters, fused=fused or None)

    return make


def normalizer_for(
    info: DataInfo, device: torch.device, channels_last: bool = False
) -> Normalizer | None:
    if info.mean is None or info.std is None:
        return None
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return Normalizer(info.mean, info.std, device, layout)


def example_of(samples: Samples, info: DataInfo) -> MicroBatch:
    """Two samples on the CPU, to try the model and the task on."""
    pair = samples.subset(np.array([0, len(samples) - 1]))
    feed = Feed(pair, BatchPlan(2, 2, 2), _CPU, normalizer=normalizer_for(info, _CPU))
    return list(feed.batches(0, 1))[0].parts[0]  # noqa: RUF015 (the list closes the feed)


def try_out(
    model: nn.Module, task: Task, example: MicroBatch, info: DataInfo
) -> tuple[int, list[str]]:
    """A sample's multiply-adds, and the names of the task's values. This also sizes lazy layers."""
    try:
        outputs, work = probe(model, example.inputs)
    except RuntimeError as error:
        if not any(word in str(error) for word in ("shape", "size", "type")):
            raise
        raise UserError(
            f"the model does not take {info.input_dtype} inputs of shape {info.input_shape}: "
            f"{error}\nChange the data, or give the model's constructor an input_shape argument."
        ) from error
    is_row = isinstance(outputs, Tensor) and outputs.dim() == 2
    if info.classes and is_classification(task) and is_row and outputs.shape[1] < len(info.classes):
        raise UserError(
            f"the model has {outputs.shape[1]} outputs, and the data has {len(info.classes)} "
            "classes.\nGive its constructor a num_classes argument, which anyrank fills in."
        )
    names = list(per_sample(task, outputs, example))
    return sum(work.values()) // example.size, names


def prepare_for_overfitting(model: nn.Module, splits: Splits, batch_size: int) -> None:
    switch_off_dropout(model)
    splits["train"] = splits["train"].subset(np.arange(min(batch_size, len(splits["train"]))))


def training_feed(
    samples: Samples, info: DataInfo, settings: Settings, world: World, choices: Choices
) -> Feed:
    trainer, mesh = settings.trainer, world.mesh
    count, batch_size = len(samples), trainer.batch_size
    augmentation = Augmentation(settings.data.crop_padding, settings.data.flip)
    if trainer.overfit:  # One long epoch of the one batch.
        count, batch_size = count * (trainer.max_steps or 100), count
    return Feed(
        samples,
        BatchPlan(count, batch_size, choices.micro_batch_size, mesh.data, mesh.data_rank),
        world.device,
        seed=settings.seed,
        shuffle=not trainer.overfit,
        normalizer=normalizer_for(info, world.device, choices.channels_last),
        augmentation=augmentation if info.mean and not trainer.overfit else None,
        channels_last=choices.channels_last,
    )


def evaluation_feeds(
    splits: Splits, info: DataInfo, settings: Settings, world: World, channels_last: bool
) -> dict[str, Feed]:
    trainer, mesh = settings.trainer, world.mesh
    feeds = {}
    for name, samples in splits.items():
        size = trainer.eval_batch_size
        count = min(len(samples), size * (trainer.max_eval_batches or len(samples)))
        if not trainer.bitwise:  # There the cuts, like all else, must not depend on the ranks.
            size = min(size, math.ceil(count / mesh.data))
        feeds[name] = Feed(
            samples,
            BatchPlan(count, size * mesh.data, size, mesh.data, mesh.data_rank),
            world.device,
            normalizer=normalizer_for(info, world.device, channels_last),
            channels_last=channels_last,
        )
    return feeds


def on_device(task: Any, device: torch.device) -> Task:
    """A task that is a module may hold tensors, such as class weights."""
    return task.to(device) if isinstance(task, nn.Module) else task

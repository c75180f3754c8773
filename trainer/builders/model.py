"""Building the model, and trying it on two samples."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ...data.batch import MicroBatch
from ...data.feed import Feed
from ...data.order import BatchPlan
from ...data.samples import Samples
from ...data.splits import DataInfo, Splits
from ...general_util.errors import UserError
from ...general_util.seeding import seed_everything
from ..config.schema import Node
from ..engines.model.modules import probe, switch_off_dropout
from ..tasks.supervised import Task, is_classification, per_sample
from .feeds import normalizer_for
from .targets import build, locate

_CPU = torch.device("cpu")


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
    return work.get("", 0) // example.size, names


def prepare_for_overfitting(model: nn.Module, splits: Splits, batch_size: int) -> None:
    switch_off_dropout(model)
    splits["train"] = splits["train"].subset(np.arange(min(batch_size, len(splits["train"]))))

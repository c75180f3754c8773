"""What task=auto chooses, from the model and a few samples."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ...data.batch import target_key
from ...data.splits import DataInfo
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..tasks.amounts import Regression
from ..tasks.language import CausalLM
from ..tasks.output_task import compared_part, forward_parameters
from ..tasks.own_loss import ModelLoss, guess_unit
from ..tasks.supervised import Binary, GuessedClassification
from ..tasks.task import Task

log = get_child_logger("task")


def choose_task(info: DataInfo, model: nn.Module, batches: list[Any]) -> Task:
    targets = [compared_part(batch) for batch in batches]
    task: Task
    if isinstance(batches[0], Mapping):
        # A model that takes the labels has a loss of its own, which may have further terms.
        parameters = forward_parameters(model)
        has_loss = targets[0] is not None and target_key(batches[0]) in parameters
        is_causal = not has_loss and guess_unit(model, batches) == "next_tokens"
        task = CausalLM() if is_causal else ModelLoss()
        name, reason = "causal_lm" if is_causal else "model_loss", "the samples are dicts"
    elif not isinstance(targets[0], Tensor):
        raise UserError(
            "task=auto needs samples that are dicts, or pairs with numeric targets.\n"
            "Choose task=model_loss, or task=custom with an anyrank.Task."
        )
    elif info.classes:
        task, name = GuessedClassification(info.classes, info.is_strict), "classification"
        reason = f"the targets are {'classes' if info.table else 'whole numbers'}"
    elif info.table and info.table["task"] == "binary":
        task, name, reason = Binary(), "binary", "each target has two classes"
    else:
        task, name = Regression(), "regression"
        reason = f"the targets are {'amounts' if info.table else 'floats'}"
    log.info(f"task=auto chose task={name}, since {reason}. Set task= to change that.")
    return task

"""Next-token prediction, with every counted token weighing the same."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ...general_util.errors import UserError
from .output_task import IGNORED, OutputTask, counted_rows, logits_of
from .task import Ratio


class CausalLM(OutputTask):
    names = ("loss", "perplexity")

    def count(self, batch: Any) -> Any:
        return (next_tokens(batch) != IGNORED).sum()

    def score(self, outputs: Any, batch: Any) -> Any:
        logits = logits_of(outputs[0] if type(outputs) is tuple else outputs)
        labels = next_tokens(batch)
        # Prompt tuning puts logits for virtual tokens in front.
        logits = logits[:, -labels.shape[1] :]
        if logits.shape[:2] != labels.shape:
            raise UserError(
                f"the logits have shape {list(logits.shape)}, and the labels {list(labels.shape)}."
                "\nReturn logits of shape [samples, positions, vocabulary]."
            )
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        loss = loss.view(labels.shape)
        if self._wants_metric_inputs:
            return {"loss": Ratio(loss), "metric_inputs": counted_rows(logits, labels)}
        return {"loss": Ratio(loss)}

    def _derive(self, means: dict[str, float]) -> dict[str, float]:
        return perplexity_of(means)


def perplexity_of(means: dict[str, float]) -> dict[str, float]:
    if "loss" not in means:
        return {}
    return {"perplexity": math.exp(means["loss"]) if means["loss"] < 700 else math.inf}


def next_tokens(batch: Any) -> Tensor:
    """The label that each position predicts. Without labels, those are the unmasked inputs."""
    if not isinstance(batch, Mapping) or not ("labels" in batch or "input_ids" in batch):
        raise UserError(
            'task=causal_lm needs batches that are dicts with "input_ids" and "labels", which it '
            "shifts itself.\nReturn those from the dataset or from data.collate."
        )
    labels = batch["labels"] if "labels" in batch else batch["input_ids"]
    if "labels" not in batch and "attention_mask" in batch:
        labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORED)
    return F.pad(labels[:, 1:].long(), (0, 1), value=IGNORED)

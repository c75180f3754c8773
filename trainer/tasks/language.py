"""Next-token prediction, with every counted token weighing the same."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ...general_util.errors import UserError
from .output_task import IGNORED, OutputTask, counted_rows, logits_of
from .task import BALANCING_LOSS, Ratio

_ROUTER_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef")


class CausalLM(OutputTask):
    _logged_names = ("loss", "perplexity")
    _predicts_from_outputs = False

    @property
    def _classifies(self) -> bool:
        return True

    def _check_model(self, model: nn.Module) -> None:
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            raise UserError(
                "task=causal_lm shifts the labels, and an encoder-decoder's outputs already line "
                "up with them.\nUse task=model_loss."
            )

    def step(self, model: Any, batch: Any) -> Any:
        outputs = self.call(model, batch)
        values = self.score_in_fp32(outputs, batch)
        if _auxiliary_loss(outputs) is None:
            return values
        if (balancing := balancing_loss(model, outputs)) is None:
            raise UserError(
                "the model's outputs hold an aux_loss of unknown weight, which task=causal_lm "
                "would leave out.\nUse task=model_loss, or give the model a router_aux_loss_coef."
            )
        loss = values["loss"].terms.sum() / self.count(batch) + balancing
        return values | {"loss": loss, BALANCING_LOSS: balancing}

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
    entropy = means["loss"] - means.get(BALANCING_LOSS, 0)
    return {"perplexity": math.exp(entropy) if entropy < 700 else math.inf}


def _auxiliary_loss(outputs: Any) -> Tensor | None:
    found = outputs.get("aux_loss") if isinstance(outputs, Mapping) else None
    found = getattr(outputs, "aux_loss", found)
    return found if isinstance(found, Tensor) and found.dim() == 0 else None


def router_weights(owner: Any) -> list[str]:
    """The attributes under which transformers keeps the weight of a router's loss."""
    return [name for name in _ROUTER_WEIGHTS if isinstance(getattr(owner, name, None), int | float)]


def balancing_loss(model: Any, outputs: Any) -> Tensor | None:
    """What a mixture of experts adds to its loss, if it gives that and its weight is known."""
    if (auxiliary := _auxiliary_loss(outputs)) is not None:
        config = getattr(model, "config", None)
        for owner in (model, config, getattr(config, "text_config", None)):
            for name in router_weights(owner):
                return getattr(owner, name) * auxiliary.float()
    return None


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

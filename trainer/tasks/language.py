"""Predicting tokens, with every counted token weighing the same."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.batch import MicroBatch
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...general_util.trial import TrialFailed, try_on_copy
from . import packing
from .counted_head import CountedHead, ends_in_head, head_of
from .generating import Generation, answers_in, checked_options, split_answers
from .output_task import IGNORED, OutputTask, counted_rows, forward_parameters, logits_of
from .rows import DescribeOutputs, Row
from .task import BALANCING_LOSS, Ratio, read_scores

log = get_child_logger("task")
_ROUTER_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef")


@dataclass(frozen=True)
class LanguageSetup:
    facts: dict[str, Any]
    """`DataInfo.text`, which is empty for the user's own data."""
    pack: bool | None
    """None leaves it to the task."""
    tokenizer: Callable[[], Any]
    peek: Callable[[], Any]
    """Gives a batch of a few samples."""


class LanguageTask(OutputTask):
    _logged_names: tuple[str, ...] = ("loss", "perplexity")
    _predicts_from_outputs = False

    def __init__(self, generate: dict[str, Any] | None = None) -> None:
        self._options = None if generate is None else checked_options(generate)
        self._generation: Generation | None = None
        self._head: CountedHead | None = None
        self._is_evaluating = False
        if self._options is not None:
            self._logged_names += ("exact_match",)

    def labels_of(self, batch: Any) -> Tensor:
        """What each position of the outputs predicts."""
        raise NotImplementedError

    def inputs_of(self, model: Any, batch: Any) -> tuple[Any, Tensor]:
        """The batch as the model gets it, and the labels of its outputs."""
        raise NotImplementedError

    def said_and_wanted(self, model: Any, batch: Any, by: Generation) -> tuple[list[str], ...]:
        raise NotImplementedError

    @property
    def _classifies(self) -> bool:
        return True

    @property
    def _counts_tokens(self) -> bool:
        return True

    def _adapt_to_language(self, model: nn.Module, setup: LanguageSetup) -> None:
        self._check_model(model)
        if self._options is not None:
            self._generation = Generation(model, setup.tokenizer(), self._options, setup.facts)
        if head_of(model) is not None:
            with suppress(TrialFailed):
                chunks = try_on_copy(model, self._try_head)
                self._head = None if chunks is None else CountedHead(chunks)

    def _try_head(self, model: Any) -> bool | None:
        """Whether the loss is the same in chunks, or else from counted positions, or neither."""
        ids = packing.trial_tokens(model, (2, 5))
        batch = {"input_ids": ids, "labels": ids.masked_fill(torch.eye(2, 5).bool(), IGNORED)}
        model.eval()
        inputs = self.inputs_of(model, batch)[0]
        is_last = ends_in_head(model, lambda: _logits(self.call(model, inputs)))

        def loss_with(head: CountedHead | None) -> Tensor:
            return read_scores(self._loss(model, batch, head), 2, 1).loss.sum()

        expected = loss_with(None)
        for chunks in (True, False) if is_last else (False,):
            with suppress(Exception):  # The model may go on to use all logits.
                if packing.is_close(loss_with(CountedHead(chunks)), expected, model):
                    return chunks
        return None

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._is_evaluating = True
        try:
            yield
        finally:
            self._is_evaluating = False

    def step(self, model: Any, batch: Any) -> Any:
        batch, written = split_answers(batch)
        values = self._loss(model, batch, self._head)
        if self._generation and self._is_evaluating:
            said, wanted = self.said_and_wanted(model, batch, self._generation)
            wanted = self._generation.as_written(wanted, written)
            hits = torch.tensor([one == other for one, other in zip(said, wanted, strict=True)])
            values |= {"exact_match": Ratio(hits, len(hits)), "metric_inputs": (said, wanted)}
        return values

    def _loss(self, model: Any, batch: Any, head: CountedHead | None) -> Any:
        inputs, labels = self.inputs_of(model, batch)
        wants_logits = self._wants_metric_inputs and not self._generation
        if not head or head_of(model) is None:  # DataParallel's replicas hide the head.
            outputs = self.call(model, inputs)
            values = self._scored(outputs, labels, wants_logits)
        else:
            with head.scoring(model, labels, wants_logits):
                outputs = self.call(model, inputs)
            if head.gives_loss:
                values = {"loss": Ratio(_logits(outputs).reshape(1))}
            else:
                values = self._scored(outputs, labels[labels != IGNORED][None], wants_logits)
        if _auxiliary_loss(outputs) is None:
            return values
        if (balancing := balancing_loss(model, outputs)) is None:
            raise UserError(
                "the model's outputs hold an aux_loss of unknown weight, which this task would "
                "leave out.\nUse task=model_loss, or give the model a router_aux_loss_coef."
            )
        loss = values["loss"].terms.sum() / self.count(batch) + balancing
        return values | {"loss": loss, BALANCING_LOSS: balancing}

    def count(self, batch: Any) -> Any:
        return (self.labels_of(batch) != IGNORED).sum()

    def score(self, outputs: Any, batch: Any) -> Any:
        return self._scored(outputs, self.labels_of(batch), self._wants_metric_inputs)

    def _scored(self, outputs: Any, labels: Tensor, wants_logits: bool) -> Any:
        logits = _logits(outputs)
        # Prompt tuning puts logits for virtual tokens in front.
        logits = logits[:, -labels.shape[1] :]
        if logits.shape[:2] != labels.shape:
            raise UserError(
                f"the logits have shape {list(logits.shape)}, and the labels {list(labels.shape)}."
                "\nReturn logits of shape [samples, positions, vocabulary]."
            )
        with torch.autocast(logits.device.type, enabled=False):
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
            values = {"loss": Ratio(loss.view(labels.shape))}
            return values | (
                {"metric_inputs": counted_rows(logits, labels)} if wants_logits else {}
            )

    def _derive(self, means: dict[str, float]) -> dict[str, float]:
        return perplexity_of(means)

    def _predicted_rows(self, model: Any, part: MicroBatch, describe: DescribeOutputs) -> list[Row]:
        with self._evaluating():
            (row,) = super()._predicted_rows(model, part, describe)
        if self._generation:
            (row["prediction"],) = json.loads(row["prediction"])
        return [row]


class CausalLM(LanguageTask):
    _drops_masks = False

    def _check_model(self, model: nn.Module) -> None:
        if _is_encoder_decoder(model):
            raise UserError(
                "task=causal_lm shifts the labels, and an encoder-decoder's outputs already line "
                "up with them.\nUse task=seq2seq."
            )

    def _adapt_to_language(self, model: nn.Module, setup: LanguageSetup) -> None:
        super()._adapt_to_language(model, setup)
        if self._generation:
            batch = setup.peek()
            if "position_ids" in batch or not any(len(p) > 1 for p, _ in self._answers(batch)):
                raise UserError(
                    "task.generate needs padded samples with a prompt that is not learnt, and "
                    "these have none.\nUse chats, or prompts and completions, or leave it out."
                )
        # Padding on the right comes after every token that is read, so it needs no mask.
        taken = forward_parameters(model)
        takes_any = any(own.kind is own.VAR_KEYWORD for own in taken.values())
        self._drops_masks = bool(setup.facts) and not ("attention_mask" in taken or takes_any)
        if setup.pack is not False:
            reason = packing.reason_against(model, insists=bool(setup.pack))
            self._packs = reason is None
            log.info(
                f"Samples are not packed, since {reason}."
                if reason
                else "Each micro-batch is packed into one row, whose samples do not see each other."
            )

    def labels_of(self, batch: Any) -> Tensor:
        return next_tokens(batch)

    def inputs_of(self, model: Any, batch: Any) -> tuple[Any, Tensor]:
        labels = next_tokens(batch)
        if self._packs and batch.keys() == {"input_ids", "attention_mask", "labels"}:
            is_real = batch["attention_mask"].bool()
            return packing.packed(model, batch["input_ids"], is_real), labels[is_real][None]
        if self._drops_masks:
            batch = {name: value for name, value in batch.items() if name != "attention_mask"}
        return batch, labels

    def _answers(self, batch: Any) -> list[tuple[Tensor, Tensor]]:
        return answers_in(batch["input_ids"], next_tokens(batch), batch.get("attention_mask"))

    def said_and_wanted(self, model: Any, batch: Any, by: Generation) -> tuple[list[str], ...]:
        prompts, answers = zip(*self._answers(batch), strict=True)
        return by.texts_for(model, prompts), [by.text_of(own) for own in answers]


class Seq2Seq(LanguageTask):
    def _check_model(self, model: nn.Module) -> None:
        if hasattr(model, "can_generate") and not _is_encoder_decoder(model):
            raise UserError("task=seq2seq needs an encoder-decoder.\nUse task=causal_lm.")

    def labels_of(self, batch: Any) -> Tensor:
        if not isinstance(batch, Mapping) or "labels" not in batch:
            raise UserError(
                'task=seq2seq needs batches that are dicts with the inputs and "labels".\n'
                "Return those from the dataset or from data.collate."
            )
        return torch.as_tensor(batch["labels"]).long()

    def inputs_of(self, model: Any, batch: Any) -> tuple[Any, Tensor]:
        """Given the labels, a model would compute a loss of its own from all logits."""
        labels = self.labels_of(batch)
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        if not shift and "decoder_input_ids" not in batch:
            return batch, labels
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        if shift and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = shift(labels)
        return inputs, labels

    def _takes_targets(self, model: nn.Module, key: str) -> bool:
        return key in forward_parameters(model) or super()._takes_targets(model, key)

    def said_and_wanted(self, model: Any, batch: Any, by: Generation) -> tuple[list[str], ...]:
        inputs = {k: v for k, v in batch.items() if k != "labels" and not k.startswith("decoder_")}
        wanted = [by.text_of(own[own != IGNORED]) for own in self.labels_of(batch)]
        return by.texts_from(model, inputs), wanted


def _is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _logits(outputs: Any) -> Tensor:
    return logits_of(outputs[0] if type(outputs) is tuple else outputs)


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

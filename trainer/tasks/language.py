"""Predicting tokens, with every counted token weighing the same."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ...data.batch import IGNORED, MicroBatch
from ...general_util import UserError, log, replaced
from ...general_util.tensors import map_tensors, tensors_in
from ...general_util.trial import TrialFailed, try_on_copy
from . import packing
from .generating import Generation, checked_options, split_answers
from .output_task import (
    OutputTask,
    accepts,
    counted_rows,
    forward_parameters,
    is_encoder_decoder,
    logits_of,
    named_output,
)
from .task import BALANCING_LOSS, DescribeOutputs, Ratio, Row, Scores, TaskSetup, read_scores

_LOGITS_ON_CPU, _LOGITS_ON_GPU, _FEWEST_ROWS = 2**24, 2**26, 256
_ROUTER_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef")
Texts = tuple[list[str], list[str]]


def _has_head(model: Any) -> bool:
    return isinstance(getattr(model, "get_output_embeddings", lambda: None)(), nn.Module)


def ends_in_head(model: Any, logits: Callable[[], Tensor]) -> bool:
    """Whether the model leaves its head's outputs as they are. Only large ones reveal a cap."""
    given: list[Tensor] = []

    def enlarge(_head: nn.Module, _inputs: Any, outputs: Tensor) -> Tensor:
        given.append(outputs * 100 + 1000)
        return given[-1].clone()

    with model.get_output_embeddings().register_forward_hook(enlarge):
        found = logits()
    return len(given) == 1 and torch.equal(found, given[0].to(found.dtype))


class CountedHead:
    """A language model's last layer at the counted positions only, and its loss a chunk at a time.

    The head's own `forward` is replaced during a pass. The engines' hooks around it then gather its
    weights as ever, and what it gives leaves the model as its logits.
    """

    def __init__(self, may_chunk: bool) -> None:
        self._may_chunk = may_chunk
        self.gives_loss = False
        """Whether the pass gave the summed loss, or else the logits, as one row."""
        # One function for all passes, so that a compiled model is not compiled again.
        self._forward = torch.compiler.disable(self._counted)

    @contextmanager
    def scoring(
        self, model: Any, length: int, places: Tensor, labels: Tensor, wants_logits: bool
    ) -> Iterator[None]:
        """`places` numbers the counted positions through all rows, which have this `length`."""
        head = model.get_output_embeddings()
        patched = vars(head).get("forward")
        is_linear = type(head).forward is nn.Linear.forward and patched is None
        self.gives_loss = self._may_chunk and is_linear and not wants_logits
        self._pass: Any = head, head.forward, length, places, labels
        head.forward = self._forward
        try:
            yield
        finally:
            self._pass = None
            del head.forward
            if patched:
                head.forward = patched

    def _counted(self, hidden: Tensor) -> Tensor:
        head, forward, length, places, labels = self._pass
        # Prompt tuning puts virtual tokens in front.
        hidden = hidden[:, -length:].flatten(0, 1).index_select(0, places)
        if not self.gives_loss:
            return forward(hidden[None])
        operands, device = [hidden, head.weight, head.bias], hidden.device.type
        operands = operands if torch.is_grad_enabled() else map_tensors(Tensor.detach, operands)
        is_cast = torch.is_autocast_enabled(device) and hidden.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if is_cast else head.weight.dtype
        with torch.autocast(device, enabled=False):
            return _ChunkedLoss.apply(*operands, labels, dtype)


class _ChunkedLoss(torch.autograd.Function):
    """The sum's gradients are made while each chunk of logits is at hand, so none is made twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, dtype: torch.dtype
    ) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32)
        needed = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        gradients = [t.new_zeros(t.shape, dtype=wide) if needs else None for t, needs in needed]
        of_hidden, of_weight, of_bias = gradients
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        most = (_LOGITS_ON_CPU if hidden.is_cpu else _LOGITS_ON_GPU) // len(weight)
        chunks = -(-len(hidden) // max(most, _FEWEST_ROWS))
        size = max(-(-len(hidden) // max(chunks, 1)), 1)
        buffer, total = hidden.new_empty(size, len(weight)), hidden.new_zeros(1, 1, 1, dtype=wide)
        for start in range(0, len(hidden), size):
            rows, targets = hidden[start : start + size], labels[start : start + size, None]
            logits = torch.mm(rows, weight.T, out=buffer[: len(rows)]).to(wide)
            if bias is not None:
                logits += bias
            logits -= logits.amax(1, keepdim=True)
            chosen = logits.gather(1, targets)
            sums = logits.exp_().sum(1, keepdim=True)
            total += (sums.log() - chosen).sum()
            if not any(ctx.needs_input_grad):
                continue
            slopes = logits.div_(sums).scatter_add_(1, targets, torch.full_like(chosen, -1))
            if of_bias is not None:
                of_bias += slopes.sum(0)
            slopes = slopes.to(dtype)
            if of_hidden is not None:
                of_hidden[start : start + size] = slopes @ weight
            if of_weight is not None and dtype == wide:
                of_weight.addmm_(slopes.T, rows)
            elif of_weight is not None:
                of_weight += slopes.T @ rows
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> Any:
        return *map_tensors(factor.reshape(()).mul, ctx.saved_tensors), None, None


class Pass(NamedTuple):
    inputs: Any
    """The batch as the model gets it."""
    labels: Tensor
    """Those of its outputs, on the host."""
    masking: AbstractContextManager[None] = nullcontext()


class LanguageTask(OutputTask):
    logged_names: tuple[str, ...] = ("loss", "perplexity")
    predicts_from_outputs = False
    compares_logits = counts_tokens = True
    _generation: Generation | None = None
    _head: CountedHead | None = None
    _is_evaluating = False
    _on_host: Any = None

    def __init__(self, generate: dict[str, Any] | None = None) -> None:
        self._options = None if generate is None else checked_options(generate)
        self.logged_names += ("exact_match",) if self._options else ()

    @abstractmethod
    def pass_of(self, model: Any, batch: Any, on_host: Any) -> Pass:
        """Whatever decides a shape is read from the host's copy, so that no GPU is waited for."""

    @abstractmethod
    def generated_and_expected(self, model: Any, batch: Any, by: Generation) -> Texts:
        """Each sample's answer, as the model gives it and as the batch has it."""

    def adapt(self, setup: TaskSetup) -> None:
        model, facts = setup.model, setup.info.text or {}
        if self._options:
            self._generation = Generation(model, setup.tokenizer(), self._options, facts)
        if _has_head(model):
            with suppress(TrialFailed):
                chunks = try_on_copy(model, self._try_head, exact=False)
                self._head = None if chunks is None else CountedHead(chunks)

    def _try_head(self, model: Any) -> bool | None:
        """True if chunks give the same loss, False if only counted positions do, and else None."""
        ids = packing.trial_tokens(model, (2, 5))
        batch = {"input_ids": ids, "labels": ids.masked_fill(torch.eye(2, 5).bool(), IGNORED)}
        model.eval()
        inputs = self.pass_of(model, batch, batch).inputs
        is_last = ends_in_head(model, lambda: logits_in(self.call(model, inputs)))

        def loss_with(head: CountedHead | None) -> Tensor:
            return read_scores(self._loss(model, batch, head), 2, 1).loss.sum()

        expected, rounding = loss_with(None), packing.rounding_of(model)
        for chunks in (True, False) if is_last else (False,):
            with suppress(Exception):  # The model may go on to use all logits.
                if packing.differs_by(loss_with(CountedHead(chunks)), expected) < rounding:
                    return chunks
        return None

    def evaluating(self) -> AbstractContextManager[None]:
        return replaced(self, "_is_evaluating", True)

    def scores(self, model: Any, part: MicroBatch, count: float, phase: str | None) -> Scores:
        # A user's subclass may change the batch before it reaches `_loss`.
        with replaced(self, "_on_host", part.on_host if self.user_object is None else None):
            return super().scores(model, part, count, phase)

    def step(self, model: Any, batch: Any) -> Any:
        batch, written = split_answers(batch)
        values = self._loss(model, batch, self._head)
        if self._generation and self._is_evaluating:
            generated, expected = self.generated_and_expected(model, batch, self._generation)
            expected = self._generation.as_written(expected, written)
            hits = torch.tensor([a == b for a, b in zip(generated, expected, strict=True)])
            values["exact_match"] = Ratio(hits, len(hits))
            values["metric_inputs"] = generated, expected
        return values

    def _loss(self, model: Any, batch: Any, head: CountedHead | None) -> Any:
        inputs, labels, masking = self.pass_of(model, batch, self._on_host or batch)
        wants_logits = self.feeds_metrics and not (torch.is_grad_enabled() or self._generation)
        device = tensors_in(batch)[0].device
        if not head or not _has_head(model):  # DataParallel's replicas hide the head.
            with masking:
                outputs = self.call(model, inputs)
            values = self._scored(outputs, packing.sent_to(device, labels), wants_logits)
        else:
            places = (labels.flatten() != IGNORED).nonzero()[:, 0]
            places, counted = packing.sent_to(device, torch.stack([places, labels.take(places)]))
            with masking, head.scoring(model, labels.shape[1], places, counted, wants_logits):
                outputs = self.call(model, inputs)
            if head.gives_loss:
                values = {"loss": Ratio(logits_in(outputs).reshape(1))}
            else:
                values = self._scored(outputs, counted[None], wants_logits)
        if (balancing := balancing_loss(model, outputs, is_required=True)) is None:
            return values
        loss = values["loss"].terms.sum() / self.count(batch) + balancing
        return values | {"loss": loss, BALANCING_LOSS: balancing}

    def _scored(self, outputs: Any, labels: Tensor, wants_logits: bool) -> Any:
        # Prompt tuning puts logits for virtual tokens in front.
        logits = logits_in(outputs)[:, -labels.shape[1] :]
        if logits.shape[:2] != labels.shape:
            raise UserError(
                f"the logits have shape {list(logits.shape)}, and the labels {list(labels.shape)}."
                "\nReturn logits of shape [samples, positions, vocabulary]."
            )
        with torch.autocast(logits.device.type, enabled=False):
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
            rows = counted_rows(logits, labels) if wants_logits else None
        return {"loss": Ratio(loss.view(labels.shape)), "metric_inputs": rows}

    def predicted_rows(self, model: Any, part: MicroBatch, describe: DescribeOutputs) -> list[Row]:
        with self.evaluating():
            (row,) = super().predicted_rows(model, part, describe)
        return [row | {"prediction": json.loads(row["prediction"])[0]} if self._generation else row]


class CausalLM(LanguageTask):
    predicts_next_tokens = True
    _drops_masks = False

    def adapt(self, setup: TaskSetup) -> None:
        model, has_built_in_text = setup.model, bool(setup.info.text)
        if is_encoder_decoder(model):
            raise UserError("task=causal_lm shifts an encoder-decoder's labels.\nUse task=seq2seq.")
        super().adapt(setup)
        if self._generation:
            batch = setup.small_batch()
            if "position_ids" in batch or not any(len(p) > 1 for p, _ in _answers(batch)):
                raise UserError(
                    "task.generate needs padded samples with a prompt that is not learnt, and "
                    "these have none.\nUse chats, or prompts and completions, or leave it out."
                )
        # Padding on the right comes after every token that is read, so it needs no mask.
        self._drops_masks = has_built_in_text and not accepts(model, "attention_mask")
        if setup.pack is not False:
            reason = packing.reason_against(model, insists=bool(setup.pack))
            self.packs = reason is None
            log.info(
                f"Samples are not packed, since {reason}."
                if reason
                else "Each micro-batch is packed into one row, whose samples do not see each other."
            )
        elif packing.takes_groups(model) and not has_built_in_text:  # The user's collator may pack.
            batch = setup.small_batch()
            is_packed = isinstance(batch, Mapping) and "position_ids" in batch
            self.packs = is_packed and not packing.reason_against(model, insists=False)

    def count(self, batch: Any) -> Any:
        return (next_tokens(batch) != IGNORED).sum()

    def next_token_logits(self, model: Any, batch: Any) -> Tensor:
        left_out = "attention_mask" if self._drops_masks else None
        return logits_in(self.call(model, {key: batch[key] for key in batch if key != left_out}))

    def pass_of(self, model: Any, batch: Any, on_host: Any) -> Pass:
        labels, keys = next_tokens(on_host).cpu(), batch.keys() - {"labels"}
        if self._drops_masks:
            return Pass({key: batch[key] for key in batch if key != "attention_mask"}, labels)
        is_packed = self.packs and keys == {"input_ids", "position_ids"}
        is_padded = keys - {"attention_mask"} == {"input_ids"}
        # A DataParallel, which would cut the one row, does not count as a model of transformers.
        if not (packing.attention_of(model) and (is_packed or is_padded)):
            return Pass(batch, labels)
        is_real = on_host.get("attention_mask", torch.ones_like(labels)).cpu() != 0
        if is_real.shape != labels.shape:
            return Pass(batch, labels)
        if self.packs:
            positions = on_host.get("position_ids", is_real.cumsum(1) - 1).cpu().expand_as(labels)
            ids, device = on_host["input_ids"], batch["input_ids"].device
            inputs, masking = packing.packed(model, ids, positions, is_real, device)
            return Pass(inputs, labels[is_real][None], masking)
        if (is_real[:, 1:] > is_real[:, :-1]).any() or (labels[~is_real] != IGNORED).any():
            return Pass(batch, labels)
        # Without any mask, transformers would ask the device whether the rows are packed.
        inputs = {"attention_mask": torch.ones_like(batch["input_ids"]), **batch}
        return Pass(inputs, labels, packing.masking(packing.PADDED_ON_THE_RIGHT))

    def generated_and_expected(self, model: Any, batch: Any, by: Generation) -> Texts:
        prompts, answers = zip(*_answers(batch), strict=True)
        return by.texts_for(model, prompts), [by.text_of(answer) for answer in answers]


class Seq2Seq(LanguageTask):
    def adapt(self, setup: TaskSetup) -> None:
        if hasattr(setup.model, "can_generate") and not is_encoder_decoder(setup.model):
            raise UserError("task=seq2seq needs an encoder-decoder.\nUse task=causal_lm.")
        super().adapt(setup)

    def count(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping) or not isinstance(batch.get("labels"), Tensor):
            raise UserError(
                'task=seq2seq needs batches that are dicts with the inputs and "labels".\n'
                "Return those from the dataset or from data.collate."
            )
        return (batch["labels"] != IGNORED).sum()

    def pass_of(self, model: Any, batch: Any, on_host: Any) -> Pass:
        """Given the labels, a model would compute a loss of its own from all logits."""
        labels = on_host["labels"].long().cpu()
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        if shift and "decoder_input_ids" not in batch:
            batch = {**batch, "decoder_input_ids": shift(batch["labels"].long())}
        left_out = "labels" if "decoder_input_ids" in batch else None
        return Pass({name: batch[name] for name in batch if name != left_out}, labels)

    def _takes_targets(self, model: nn.Module, key: str) -> bool:
        return key in forward_parameters(model) or super()._takes_targets(model, key)

    def generated_and_expected(self, model: Any, batch: Any, by: Generation) -> Texts:
        inputs = {k: v for k, v in batch.items() if k != "labels" and not k.startswith("decoder_")}
        expected = [by.text_of(row[row != IGNORED]) for row in batch["labels"]]
        return by.texts_from(model, inputs), expected


def _answers(batch: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """For each sample, all before its last learnt stretch, and that stretch."""
    ids, labels = batch["input_ids"].cpu(), next_tokens(batch).cpu()
    masks = batch.get("attention_mask", torch.ones_like(ids)).bool().cpu()
    for tokens, wanted, is_real in zip(ids, labels, masks, strict=True):
        counted = (wanted[is_real] != IGNORED).tolist()
        stop = max((place + 1 for place, flag in enumerate(counted) if flag), default=len(counted))
        start = max((place + 1 for place in range(stop) if not counted[place]), default=0)
        yield tokens[is_real][: start + 1], wanted[is_real][start:stop]


def logits_in(outputs: Any) -> Tensor:
    return logits_of(outputs[0] if type(outputs) is tuple else outputs)


def router_weights(owner: Any) -> list[str]:
    """The attributes under which transformers keeps the weight of a router's loss."""
    return [name for name in _ROUTER_WEIGHTS if isinstance(getattr(owner, name, None), int | float)]


def balancing_loss(model: Any, outputs: Any, is_required: bool = False) -> Tensor | None:
    """What a mixture of experts adds to its loss, if it gives that and its weight is known."""
    auxiliary, config = named_output(outputs, "aux_loss"), getattr(model, "config", None)
    if not isinstance(auxiliary, Tensor) or auxiliary.dim():
        return None
    for owner in (model, config, getattr(config, "text_config", None)):
        for name in router_weights(owner):
            return getattr(owner, name) * auxiliary.float()
    if is_required:
        raise UserError(
            "the model's outputs hold an aux_loss of unknown weight, which this task would "
            "leave out.\nUse task=model_loss, or give the model a router_aux_loss_coef."
        )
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

"""Generating text with a model of transformers, for evaluation and for `anyrank predict`."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...data.text.datasets import ANSWERS
from ...general_util import UserError, suggestion
from .output_task import is_encoder_decoder

_DEFAULTS = {"max_new_tokens": 128, "do_sample": False}
# The first would depend on the micro-batch's padding, and the others change what is returned.
_REFUSED = ("max_length", "num_return_sequences", "return_dict_in_generate")


def checked_options(options: Any) -> dict[str, Any]:
    """Checked at the start, since the first evaluation may be hours away."""
    if not isinstance(options, Mapping):
        raise UserError("task.generate is no mapping.\nWrite +task.generate={max_new_tokens:32}")
    from transformers import GenerationConfig

    known = [key for key in vars(GenerationConfig()) if key[0] != "_" and key not in _REFUSED]
    for key in sorted(set(options) - set(known)):
        raise UserError(f"task.generate takes no {key}.\n{suggestion(key, known)}")
    options = _DEFAULTS | dict(options)
    if type(options["max_new_tokens"]) is not int or options["max_new_tokens"] < 1:
        raise UserError("task.generate.max_new_tokens must be a whole number above 0.")
    try:
        GenerationConfig(**options)
    except (ValueError, TypeError) as error:
        raise UserError(f"task.generate: {error}\nChange its settings.") from error
    return options


def split_answers(batch: Any) -> tuple[Any, list[str]]:
    """The batch as the model may get it, and its answers as a file of text has written them."""
    if not isinstance(batch, dict) or getattr(batch.get(ANSWERS), "dtype", None) != torch.uint8:
        return batch, []
    written = [row.tobytes().rstrip(b"\0").decode() for row in batch[ANSWERS].cpu().numpy()]
    return {name: value for name, value in batch.items() if name != ANSWERS}, written


class Generation:
    def __init__(
        self, model: Any, tokenizer: Any, options: dict[str, Any], facts: dict[str, Any]
    ) -> None:
        """`facts` is `DataInfo.text`."""
        if tokenizer is None or not hasattr(model, "generate"):
            raise UserError(
                "generating needs a tokenizer, and a model of transformers.\nName the tokenizer in "
                "data.tokenizer, or let the collate function of your own data hold it."
            )
        self._tokenizer, self._stop_text = tokenizer, facts.get("stop_text")
        self._stops = stop_tokens(model, tokenizer, facts, options.get("eos_token_id"))
        special = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        size = getattr(getattr(model, "config", None), "vocab_size", math.inf)
        pads = [facts.get("pad_token_id"), tokenizer.pad_token_id, *self._stops, 0]
        self._pad = next(token for token in pads if token is not None and token < size)
        self._options = {"pad_token_id": self._pad, **options, "eos_token_id": self._stops or None}
        self._options |= {"tokenizer": tokenizer} if options.get("stop_strings") else {}
        self._has_encoder = is_encoder_decoder(model)

    def texts_for(self, model: Any, prompts: Sequence[Tensor]) -> list[str]:
        side, device = "right" if self._has_encoder else "left", next(model.parameters()).device
        ids = pad_sequence(list(prompts), True, self._pad, side).to(device)
        mask = pad_sequence(list(map(torch.ones_like, prompts)), True, 0, side).to(device)
        return self.texts_from(model, {"input_ids": ids, "attention_mask": mask})

    def texts_from(self, model: Any, inputs: dict[str, Any]) -> list[str]:
        start = 1 if self._has_encoder else inputs["input_ids"].shape[1]
        try:
            tokens = model.generate(**inputs, **self._options)
        except IndexError as error:
            raise UserError(
                f"the model has no position for {self._options['max_new_tokens']} new tokens after "
                f"{start}.\nLower task.generate.max_new_tokens or data.max_length."
            ) from error
        return [self.text_of(row) for row in tokens[:, start:].cpu()]

    def text_of(self, tokens: Tensor) -> str:
        """Up to the first token that ends an answer."""
        kept = itertools.takewhile(lambda token: token not in self._stops, tokens.tolist())
        return self._answer_in(self._tokenizer.decode(list(kept), skip_special_tokens=True))

    def as_written(self, wanted: list[str], written: list[str]) -> list[str]:
        """Answers that came back from tokens lack what the tokenizer cannot spell."""
        return [
            self._answer_in(self._special.sub("", text)) if text else decoded
            for decoded, text in itertools.zip_longest(wanted, written)
        ]

    def _answer_in(self, text: str) -> str:
        return (text.partition(self._stop_text)[0] if self._stop_text else text).strip()


def stop_tokens(model: Any, tokenizer: Any, facts: dict[str, Any], given: Any = None) -> list[int]:
    """The model's own, and those that ended the answers in training."""
    if given is None:
        ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        given = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        given.append(facts.get("stop_token"))
    listed = given if isinstance(given, list) else [given]
    return list(dict.fromkeys(token for token in listed if token is not None))

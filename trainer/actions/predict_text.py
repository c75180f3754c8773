"""`anyrank predict` on a file of new text: a class, a number or a generated text for each row."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ...data.splits import DataInfo
from ...data.text.cache import in_batches, tokenizer_checksum
from ...data.text.datasets import Padding
from ...data.text.encoding import Encoder, Format
from ...data.text.rows import Row as TextRow
from ...data.text.rows import read_rows, suffix_of
from ...general_util.accelerator import accelerator_of
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...general_util.seeding import derive
from ..config.schema import Settings
from ..datasets.text import dialect_of
from ..datasets.tokenizer import find_tokenizer
from ..tasks.generating import Generation, checked_options
from ..tasks.output_task import logits_of
from ..tasks.rows import Row

log = get_child_logger("predict")


def runs_tokenizer(settings: Settings, info: DataInfo, model: Any) -> Any:
    """None if there is none. One that has changed since the run is refused."""
    tokenizer, facts = find_tokenizer(settings, model), info.text or {}
    if "tokenizer" in facts and not tokenizer_checksum(tokenizer).startswith(facts["tokenizer"]):
        message = f"the tokenizer or the chat template of {tokenizer.name_or_path} has changed"
        if len(tokenizer) != facts["vocab_size"]:
            raise UserError(f"{message}, and has another vocabulary than in the run.\nRestore it.")
        log.warning(f"{message} since the run, or transformers reads it otherwise.")
    return tokenizer


def text_rows(
    source: Path, model: Any, settings: Settings, info: DataInfo, size: int, device: torch.device
) -> Iterator[Row]:
    facts, data = info.text or {}, settings.data
    if (tokenizer := runs_tokenizer(settings, info, model)) is None:
        raise UserError(
            "this run was trained on token ids, and has no tokenizer to read text with.\n"
            "Add data.tokenizer=NAME"
        )
    encoder = Encoder(tokenizer, Format(facts["task"], facts["max_length"], data.text))
    is_lines = suffix_of(source) == ".txt"
    rows = read_rows(source, dialect_of(data), [] if is_lines else [data.text or "text"])
    if is_lines and facts.get("has_chats"):
        rows = (TextRow(own.place, {"messages": [_asking(own.cells["text"])]}) for own in rows)
    predict = _predictor(model.to(device), tokenizer, settings, info, device)
    count = cut = 0
    for batch in in_batches(rows):
        encoded = encoder.encode_inputs(batch)
        inputs = [torch.from_numpy(~own.sequences[0]).long() for own in encoded]
        # Those of like length go together, so that little is padding.
        order = sorted(range(len(inputs)), key=lambda n: -len(inputs[n]))
        found: dict[int, Row] = {}
        for start in range(0, len(order), size):
            accelerator_of(device).seed_everything(derive(settings.seed, count + start))
            places = order[start : start + size]
            found |= dict(zip(places, predict([inputs[n] for n in places]), strict=True))
        yield from ({"input": count + place, **found[place]} for place in range(len(inputs)))
        count, cut = count + len(inputs), cut + sum(own.cut > 0 for own in encoded)
    if not count:
        raise UserError(f"{source} has no rows.")
    if cut:
        log.warning(f"{cut:,} of {count:,} inputs were cut to {facts['max_length']:,} tokens.")


def _asking(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _predictor(
    model: Any, tokenizer: Any, settings: Settings, info: DataInfo, device: torch.device
) -> Callable[[list[torch.Tensor]], list[Row]]:
    facts, classes = info.text or {}, info.classes or []
    if facts["task"] not in ("classification", "regression"):
        options = checked_options(settings.task.get("generate") or {})
        generation = Generation(model, tokenizer, options, facts)
        return lambda inputs: [{"prediction": own} for own in generation.texts_for(model, inputs)]

    def scored(inputs: list[torch.Tensor]) -> list[Row]:
        batch = Padding(facts["pad_token_id"])([{"input_ids": own} for own in inputs])
        values = logits_of(model(**{k: v.to(device) for k, v in batch.items() if k != "labels"}))
        if not classes:
            return [{"prediction": f"{value:.9g}"} for value in values.flatten().tolist()]
        best, numbers = values.softmax(1)[:, : len(classes)].max(1)
        pairs = zip(numbers.tolist(), best.tolist(), strict=True)
        return [{"label": classes[number], "probability": f"{p:.7g}"} for number, p in pairs]

    return scored

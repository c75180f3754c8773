"""`anyrank predict` on a file of new text: a class, a number or a generated text for each row."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...data.rows import read_rows, refuse_lost_column, suffix_of
from ...data.splits import DataInfo
from ...data.tables.labels import label_rows
from ...data.text.datasets import Padding, TokenisedText, in_batches
from ...data.text.encoding import LABELLED, Encoder, Format
from ...data.text.source import LONGEST_SAMPLE
from ...data.text.tokenizer import find_tokenizer, length_limit
from ...general_util.accelerator import accelerator_of
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...general_util.seeding import derive
from ..config.schema import Settings
from ..tasks.generating import Generation, checked_options
from ..tasks.output_task import logits_of
from ..tasks.task import Row

log = get_child_logger("predict")


def numbers_in_file(samples: Any, indices: list[int]) -> list[int]:
    """Rows may be left out or split, so a sample's index is not its row's number."""
    if isinstance(dataset := getattr(samples, "dataset", None), TokenisedText):
        return dataset.row_numbers(indices).tolist()
    rows = getattr(samples, "row_numbers", None)
    return indices if rows is None else rows[indices].tolist()


def text_rows(
    source: Path, model: Any, settings: Settings, info: DataInfo, size: int, device: torch.device
) -> Iterator[Row]:
    facts, data = info.text or {}, settings.data
    if (tokenizer := find_tokenizer(settings, model, facts)) is None:
        raise UserError(
            "this run was trained on token ids, and has no tokenizer to read text with.\n"
            "Add data.tokenizer=NAME"
        )
    length = data.max_length or facts["max_length"]
    form = Format.of(facts, text=data.text, target=None, max_length=length)
    if suffix_of(source) == ".txt":
        # It is a table only if the run's file was, and if it has that table's column of text.
        column, is_table = data.text or "text", False
        if (data.text or data.target) and suffix_of(Path(data.path or "")) == ".txt":
            with suppress(UserError):
                is_table = bool(read_rows(source, data, [column]).find(column))
        lines = replace(form, text=None, wraps_prompts=bool(facts.get("has_chats")))
        form = replace(form, text=column) if is_table else lines
    encoder, rows = Encoder(tokenizer, form), iter(form.read(source, data))
    limit = length_limit(getattr(model, "config", None), tokenizer)
    room = max(limit or LONGEST_SAMPLE, facts["max_length"])
    predict = _predictor(model.to(device), tokenizer, settings, info, device)
    count, cut, blank = 0, 0, facts.get("pad_token_id", 0)
    for batch in in_batches(rows):
        encoded = encoder.encode_inputs(batch, room, data.max_length or 0)
        # An empty text gets its answer too, and no model takes a sample without tokens.
        inputs = [torch.tensor((~one.sequences[0]).tolist() or [blank]) for one in encoded]
        # Those of like length go together, so that little is padding.
        order = sorted(range(len(inputs)), key=lambda n: -len(inputs[n]))
        found: dict[int, Row] = {}
        for start in range(0, len(order), size):
            accelerator_of(device).seed_everything(derive(settings.seed, count + start))
            places = order[start : start + size]
            found |= dict(zip(places, predict([inputs[n] for n in places]), strict=True))
        yield from ({"input": row.number, **found[place]} for place, row in enumerate(batch))
        count, cut = count + len(inputs), cut + sum(one.is_cut for one in encoded)
    if not count:
        raise UserError(f"{source} has no rows.")
    if not (encoder.has_text or data.allow_changed):
        refuse_lost_column(source, form.text or "text", count)
    if cut:
        log.info(f"{cut:,} of {count:,} inputs were cut to {form.max_length:,} tokens.")


def _predictor(
    model: Any, tokenizer: Any, settings: Settings, info: DataInfo, device: torch.device
) -> Callable[[list[torch.Tensor]], list[Row]]:
    facts = info.text or {}
    if facts["task"] not in LABELLED:
        options = checked_options(settings.task.get("generate") or {})
        generation = Generation(model, tokenizer, options, facts)
        return lambda inputs: [{"prediction": text} for text in generation.texts_for(model, inputs)]

    def scored(inputs: list[torch.Tensor]) -> list[Row]:
        batch = Padding(facts["pad_token_id"])([{"input_ids": ids} for ids in inputs])
        values = logits_of(model(**{k: v.to(device) for k, v in batch.items() if k != "labels"}))
        if info.classes:
            return label_rows(values, info.classes)
        return [{"prediction": f"{value:.9g}"} for value in values.flatten().tolist()]

    return scored

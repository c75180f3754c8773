"""Predicting for new text: a class, an amount or a generated text for each row."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...data.rows import Rows, read_rows, refuse_lost_column, rows_in_memory, suffix_of
from ...data.splits import DataInfo
from ...data.tables.columns import as_list
from ...data.text.datasets import Padding, in_batches
from ...data.text.encoding import LABELLED, Encoded, Encoder, Format
from ...data.text.source import LONGEST_SAMPLE
from ...data.text.tokenizer import find_tokenizer, length_limit
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..config.schema import Settings
from ..tasks.generating import Generation, checked_options
from .predicted_columns import Columns, OutputColumns, joined

log = get_child_logger("predict")
_INPUT_COLUMNS = ("messages", "prompt", "text", "tools")


class TextPredictor:
    def __init__(
        self, model: Any, settings: Settings, info: DataInfo, size: int, device: torch.device
    ) -> None:
        self._facts, self._data = facts, data = info.text or {}, settings.data
        if (tokenizer := find_tokenizer(settings, model, facts)) is None:
            raise UserError(
                "this run was trained on token ids, and has no tokenizer to read text with.\n"
                "Add data.tokenizer=NAME"
            )
        self._model, self._tokenizer, self._size, self._device = model, tokenizer, size, device
        length = data.max_length or facts["max_length"]
        self._form = Format.of(facts, text=data.text, target=None, max_length=length)
        self._of_lines = replace(self._form, text=None, wraps_prompts=bool(facts.get("has_chats")))
        limit = length_limit(getattr(model, "config", None), tokenizer)
        self._room = max(limit or LONGEST_SAMPLE, facts["max_length"])
        self._describe, self.generation = OutputColumns(settings, info), None
        if facts["task"] not in LABELLED:
            options = checked_options(settings.task.get("generate") or {})
            self.generation = Generation(model, tokenizer, options, facts)

    def of_file(self, source: Path) -> Iterator[Columns]:
        form, data = self._form, self._data
        if suffix_of(source) == ".txt" and len(names := as_list(data.text) or ["text"]) == 1:
            # It is a table only if the run's file was, and if it has that table's column of text.
            form = self._of_lines
            if (data.text or data.target) and suffix_of(Path(data.path or "")) == ".txt":
                with suppress(UserError):
                    read_rows(source, data, names).require(names[0])
                    form = replace(self._form, text=names[0])
        return self._of_rows(form.read(source, data), form)

    def of_objects(self, inputs: Any) -> Iterator[Columns]:
        """A text counts as a line of a .txt file, and a tuple as the cells of data.text."""
        form, names = self._form, as_list(self._data.text)
        if isinstance(inputs, list):
            if not names[1:] and all(isinstance(item, str) for item in inputs):
                form, names = self._of_lines, []
            inputs = [_as_cells(item, names or ["text"]) for item in inputs]
        return self._of_rows(rows_in_memory(inputs, self._data, names or _INPUT_COLUMNS), form)

    def _of_rows(self, file: Rows, form: Format) -> Iterator[Columns]:
        encoder, count, cut = Encoder(self._tokenizer, form), 0, 0
        for rows in in_batches(iter(file)):
            encoded = encoder.encode_inputs(rows, self._room, self._data.max_length or 0)
            # Those of like length go together, so that little is padding.
            order = np.argsort([-len(one.sequences[0]) for one in encoded], kind="stable")
            batches = np.split(order, range(self._size, len(order), self._size))
            found = joined([self._answers([encoded[n] for n in batch]) for batch in batches])
            numbers, back = np.array([row.number for row in rows]), order.argsort()
            yield {"input": numbers} | {name: column[back] for name, column in found.items()}
            count, cut = count + len(rows), cut + sum(one.is_cut for one in encoded)
        if not count:
            raise UserError(f"{file.path} has no rows.")
        for empty in () if self._data.allow_changed else encoder.empty_columns:
            refuse_lost_column(file.path, empty, count)
        if cut:
            log.info(f"{cut:,} of {count:,} inputs were cut to {form.max_length:,} tokens.")

    @torch.no_grad()
    def _answers(self, encoded: list[Encoded]) -> Columns:
        # An empty text gets its answer too, and no model takes a sample without tokens.
        blank = self._facts.get("pad_token_id", 0)
        inputs = [torch.tensor((~one.sequences[0]).tolist() or [blank]) for one in encoded]
        if self.generation:
            return {"prediction": self.generation.texts_for(self._model, inputs)}
        pairs = zip(inputs, encoded, strict=True)
        batch = Padding(blank)([{"input_ids": ids, "token_type_ids": e.types} for ids, e in pairs])
        outputs = self._model(**{k: v.to(self._device) for k, v in batch.items() if k != "labels"})
        return self._describe(outputs, len(inputs))


def _as_cells(item: Any, names: list[str]) -> Any:
    texts = [item] if isinstance(item, str) else item
    is_texts = isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)
    return dict(zip(names, texts, strict=False)) if is_texts and len(texts) == len(names) else item

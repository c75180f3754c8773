"""The samples of a tokenised file, and the collate function that pads them."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...general_util.errors import UserError
from ..batch import IGNORED
from ..tables.columns import CATEGORIES
from ..tables.labels import read_labels
from .cache import ARRAYS, Summary
from .encoding import LABELLED, SIDES, Format, ids_of

ANSWERS = "answers"
"""The key of a batch's answers as the file writes them, in UTF-8. No model gets them."""
_SHOWN_CHARACTERS, _SHOWN_STRETCHES = 400, 8


class TokenisedText:
    """Reads the folder of tokens that the cache has made of the file at `path`."""

    def __init__(self, folder: Path, summary: Summary, path: Path, form: Format) -> None:
        self.folder, self.summary, self._path, self._form = folder, summary, path, form
        self.checksum, self.highest = summary.checksum, summary.highest
        self.gives_answers = False
        self._class_numbers: np.ndarray | None = None
        self._labelled: np.ndarray | None = None
        """The places of the samples that have a label, unless all have one."""
        if form.task == "regression":
            self._keep(~np.isnan(self._arrays["targets"]))

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        sizes = self.summary.sizes
        return {
            name: np.memmap(self.folder / name, dtype, "r") if sizes[name] else np.zeros(0, dtype)
            for name, dtype in ARRAYS.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker maps the files anew, and gets no copy of them."""
        return {name: value for name, value in vars(self).items() if name != "_arrays"}

    def number_classes(self, classes: list[str]) -> None:
        labels, numbers = self.summary.labels, {name: n for n, name in enumerate(classes)}
        column = read_labels(str(self._form.target), labels, kind=CATEGORIES, known=classes)
        places = column.places_in(classes)[column.values]
        # A label that is written just as a class is that class, whatever else it may mean.
        found = np.array([numbers.get(*pair) for pair in zip(labels, places, strict=True)])
        for stray in np.flatnonzero((found < 0) & ~column.is_missing):
            raise UserError(
                f"{self._path} has the class {labels[stray][:80]!r}, which the run's training "
                "file lacks.\nCorrect those rows, or remove them."
            )
        self._class_numbers = found
        self._keep(found[self._arrays["targets"].astype(np.int64)] >= 0)

    def _keep(self, has_label: np.ndarray) -> None:
        if not has_label.any():
            raise UserError(f"no row of {self._path} has a label.\nFill {self._form.target!r} in.")
        self._labelled = None if has_label.all() else np.flatnonzero(has_label)

    def _places(self, indices: Any) -> Any:
        return indices if self._labelled is None else self._labelled[indices]

    @property
    def lengths(self) -> np.ndarray:
        return np.asarray(self._arrays["lengths"][self._places(slice(None))])

    @property
    def counted_tokens(self) -> np.ndarray:
        return np.asarray(self._arrays["counts"][self._places(slice(None))])

    def row_numbers(self, indices: Any) -> np.ndarray:
        """Each sample's row in its file. The pieces of a long row share it."""
        return np.asarray(self._arrays["rows"][self._places(indices)])

    def __len__(self) -> int:
        return self.summary.samples if self._labelled is None else len(self._labelled)

    def _stretch(self, number: int, name: str = "tokens", ends: str = "ends") -> np.ndarray:
        stops = self._arrays[ends]
        return np.array(self._arrays[name][stops[number - 1] if number else 0 : stops[number]])

    def __getitem__(self, index: int) -> dict[str, Any]:
        task, place = self._form.task, self._places(index)
        if task == "preference":
            return {side: _causal(self._stretch(2 * place + n)) for n, side in enumerate(SIDES)}
        tokens, answer = self._stretch(place), {}
        if self.gives_answers:
            answer[ANSWERS] = torch.from_numpy(self._stretch(place, "answers", "answer_ends"))
        if task == "causal_lm":
            return _causal(tokens) | answer
        sample = {"input_ids": torch.from_numpy(~tokens[tokens < 0]).long()}
        if task == "seq2seq":
            return sample | {"labels": torch.from_numpy(tokens[tokens >= 0]).long()} | answer
        target = float(self._arrays["targets"][place])
        if self._class_numbers is not None:
            target = int(self._class_numbers[int(target)])
        return sample | {"labels": torch.tensor(target)}

    def describe(self) -> str:
        found = self.summary
        line = f"{self._path}: {found.rows:,} rows give {len(self):,} samples with "
        line += f"{found.tokens:,} tokens"
        line += f", of which {found.learnt:,} are learnt." if found.learnt else "."
        left_out = found.idle_rows + found.samples - len(self)
        counts = {
            "Long rows that are split": found.split_rows,
            f"Rows that are cut to {self._form.max_length:,} tokens": found.cut_rows,
            "Rows with nothing to learn, which are left out": left_out,
        }
        return line + "".join(f" {what}: {count:,}." for what, count in counts.items() if count)

    def describe_first(self, tokenizer: Any, classes: list[str] | None) -> str:
        """On one line. Control characters are escaped, so that it cannot steer a terminal."""
        first, parts = self._stretch(self._places(0)), []
        for is_learnt, tokens in itertools.groupby(first, lambda token: token >= 0):
            text = tokenizer.decode(ids_of(np.array(list(tokens))).tolist())
            if len(text) > _SHOWN_CHARACTERS:
                text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
            text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
            parts.append(f"⟦{text}⟧" if is_learnt else text)
        shown = "".join(parts[:_SHOWN_STRETCHES]) + " …" * (len(parts) > _SHOWN_STRETCHES)
        if self._form.task in LABELLED:
            label = self[0]["labels"].item()
            shown += f" → ⟦{classes[label][:80]!r}⟧" if classes else f" → ⟦{label:g}⟧"
        return f"The first sample, with its learnt part in ⟦ ⟧: {shown}"


def _causal(tokens: np.ndarray) -> dict[str, Tensor]:
    ids, labels = ids_of(tokens), np.where(tokens < 0, IGNORED, tokens)
    return {"input_ids": torch.from_numpy(ids).long(), "labels": torch.from_numpy(labels).long()}


@dataclass(frozen=True)
class Padding:
    """Pads on the right, as far as the micro-batch's longest sample."""

    token: int
    has_masks: bool = True
    has_answers: bool = False

    def __call__(self, samples: list[Mapping[str, Any]]) -> dict[str, Any]:
        if "input_ids" not in samples[0]:
            return {side: self([sample[side] for sample in samples]) for side in samples[0]}
        ids = [torch.as_tensor(sample["input_ids"]).long() for sample in samples]
        batch = {"input_ids": pad_sequence(ids, True, self.token)}
        if self.has_masks:
            batch["attention_mask"] = pad_sequence(list(map(torch.ones_like, ids)), True)
        if self.has_answers:
            answers = [sample.get(ANSWERS, torch.zeros(0, dtype=torch.uint8)) for sample in samples]
            batch[ANSWERS] = pad_sequence(answers, True)
        labels = [torch.as_tensor(sample.get("labels", sample["input_ids"])) for sample in samples]
        if not labels[0].dim():
            return batch | {"labels": torch.stack(labels)}
        return batch | {"labels": pad_sequence([row.long() for row in labels], True, IGNORED)}

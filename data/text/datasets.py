"""Samples of tokens from mapped files, and the collate function that pads them."""

import glob
import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...general_util.errors import UserError
from ..samples import AllIndices
from .cache import ARRAYS, marks_of
from .encoding import LABELLED, SIDES, Format, ids_of

IGNORED = -100
ANSWERS = "answers"
"""The key of a batch's answers as the file writes them, in UTF-8. No model gets them."""
_SPLITS_BY_WORD = {"train": "train", "test": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)
_MAX_FILES, _PROBED_TOKENS, _HASHED_TOKENS = 1000, 2**16, 2**25
# llm.c's files begin with 256 int32, of which the first is one of these.
_HEADER_MARKS, _HEADER_BYTES = (20240520, 20240801), 1024


class _Mapping:
    """A loader's worker maps the files anew, and gets no copy of them."""

    def __getstate__(self) -> dict[str, Any]:
        mapped = ("_arrays", "row_numbers")
        return {name: value for name, value in vars(self).items() if name not in mapped}


class TokenisedText(_Mapping):
    def __init__(self, folder: Path, summary: dict[str, Any], task: str) -> None:
        self.folder, self.summary, self._task = folder, summary, task
        self.gives_answers = False
        self._class_numbers: np.ndarray | None = None
        self._labelled: np.ndarray | None = None
        """The places of the samples that have a label, unless all have one."""
        if task == "regression":
            self._keep(~np.isnan(self._arrays["targets"]))

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        sizes = self.summary["bytes"]
        return {
            name: np.memmap(self.folder / name, dtype, "r") if sizes[name] else np.zeros(0, dtype)
            for name, dtype in ARRAYS.items()
        }

    def number_classes(self, numbers: np.ndarray) -> None:
        """`numbers` has the class of each of the summary's labels, or -1 if it stands for none."""
        self._class_numbers = numbers
        self._keep(numbers[self._arrays["targets"].astype(np.int64)] >= 0)

    def _keep(self, has_label: np.ndarray) -> None:
        self._labelled = None if has_label.all() else np.flatnonzero(has_label)

    def _by_sample(self, name: str) -> np.ndarray:
        return self._arrays[name] if self._labelled is None else self._arrays[name][self._labelled]

    @property
    def lengths(self) -> np.ndarray:
        return self._by_sample("lengths")

    @property
    def counted_tokens(self) -> np.ndarray:
        return self._by_sample("counts")

    @cached_property
    def row_numbers(self) -> np.ndarray:
        """Each sample's row in its file. The pieces of a long row share it."""
        return self._by_sample("rows")

    def __len__(self) -> int:
        return int(self.summary["samples"]) if self._labelled is None else len(self._labelled)

    def _stretch(self, name: str, ends: str, number: int) -> np.ndarray:
        stops = self._arrays[ends]
        return np.array(self._arrays[name][stops[number - 1] if number else 0 : stops[number]])

    def sequence(self, number: int) -> np.ndarray:
        return self._stretch("tokens", "ends", self._place_of(number))

    def _place_of(self, index: int) -> int:
        return index if self._labelled is None else int(self._labelled[index])

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self._task == "preference":
            return {side: _causal(self.sequence(2 * index + n)) for n, side in enumerate(SIDES)}
        tokens, answer = self.sequence(index), {}
        if self.gives_answers:
            answer[ANSWERS] = torch.from_numpy(self._stretch("answers", "answer_ends", index))
        if self._task == "causal_lm":
            return _causal(tokens) | answer
        sample = {"input_ids": torch.from_numpy(~tokens[tokens < 0]).long()}
        if self._task == "seq2seq":
            return sample | {"labels": torch.from_numpy(tokens[tokens >= 0]).long()} | answer
        target = float(self._arrays["targets"][self._place_of(index)])
        if self._class_numbers is not None:
            target = int(self._class_numbers[int(target)])
        return sample | {"labels": torch.tensor(target)}


def _causal(tokens: np.ndarray) -> dict[str, Tensor]:
    pair = ids_of(tokens), np.where(tokens < 0, IGNORED, tokens)
    ids, labels = (torch.from_numpy(own).long() for own in pair)
    return {"input_ids": ids, "labels": labels}


def token_files(pattern: Path) -> list[Path]:
    """One file, those of a folder, or those that a pattern such as train_*.bin matches."""
    if pattern.is_dir():
        paths = [p for p in pattern.iterdir() if p.suffix in (".npy", ".bin") and p.name[0] != "."]
    else:
        paths = [pattern] if pattern.exists() else list(map(Path, glob.glob(str(pattern))))
    if not 0 < len(paths) <= _MAX_FILES:
        found = f"over {_MAX_FILES:,} files" if paths else "no .npy or .bin file"
        raise UserError(
            f"{pattern} names {found}.\nName a file, a folder, or a pattern such as train_*.bin."
        )
    return sorted(paths)


def split_in_name(path: Path) -> str:
    """The split that a name such as val.bin or web_test_01.npy is for, and otherwise train."""
    words = re.findall("[a-z]+", path.stem.lower())
    return next((split for word, split in _SPLITS_BY_WORD.items() if word in words), "train")


class TokenBlocks(_Mapping):
    """Flat files of ids, each cut into blocks. What is left at a file's end is not used."""

    def __init__(self, paths: Sequence[Path], dtype: str | None, length: int) -> None:
        self._files, self._dtype, self._length = tuple(paths), dtype, length
        self._marks = [marks_of(path) for path in paths]
        self._ends = np.cumsum([len(array) // length for array in self._arrays])
        self.tokens = sum(map(len, self._arrays))
        if not len(self):
            raise UserError(
                f"{paths[0]} has {len(self._arrays[0]):,} tokens, too few for a block of "
                f"{length:,}.\nLower data.max_length."
            )
        probes = [own[:: len(own) // 256 + 1] for own in self._arrays[:16]]
        probed = np.concatenate([self._arrays[0][:_PROBED_TOKENS], *probes])
        self.highest = int(probed.max())
        """Of a part of the tokens, which is enough to show a wrong type."""
        if probed.min() < 0:
            raise UserError(f"{paths[0]} has negative ids.\nCheck data.dtype.")
        self.checksum = _checksum_of(self._arrays)

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [_mapped(path, self._dtype) for path in self._files]

    def _check_unchanged(self, number: int) -> None:
        """A mapped file shows whatever is written into it. One that was only touched may stay."""
        if marks_of(self._files[number]) == self._marks[number]:
            return
        marks = [marks_of(path) for path in self._files]
        with suppress(UserError):
            if (
                _checksum_of(arrays := [_mapped(p, self._dtype) for p in self._files])
                == self.checksum
            ):
                self._marks, self._arrays = marks, arrays
                return
        changed = next(p for p, a, b in zip(self._files, marks, self._marks, strict=True) if a != b)
        raise UserError(
            f"{changed} has changed while the run was reading it.\nRestore it and resume the run, "
            "or start a new one."
        )

    @property
    def lengths(self) -> np.ndarray:
        return np.broadcast_to(self._length, len(self))

    @property
    def counted_tokens(self) -> np.ndarray:
        return np.broadcast_to(self._length - 1, len(self))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        number = int(np.searchsorted(self._ends, index, "right"))
        start = (index - (int(self._ends[number - 1]) if number else 0)) * self._length
        self._check_unchanged(number)  # Reading beyond a shortened file's end kills the process.
        block = np.array(self._arrays[number][start : start + self._length], np.int64)
        self._check_unchanged(number)
        return {"input_ids": torch.from_numpy(block), "labels": torch.tensor(block)}


def _checksum_of(arrays: list[np.ndarray]) -> str:
    """Of all ids, or of evenly spaced stretches where reading all would delay each start."""
    found, budget = hashlib.sha256(), _HASHED_TOKENS // len(arrays)
    for array in arrays:
        found.update(len(array).to_bytes(8))
        stride = _PROBED_TOKENS * -(-len(array) // budget)
        for start in range(0, len(array), stride or 1):
            found.update(array[start : start + _PROBED_TOKENS].astype(np.uint32).data)
    return found.hexdigest()[:32]


def _mapped(path: Path, dtype: str | None) -> np.ndarray:
    try:
        if path.suffix == ".npy":
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        elif path.suffix == ".bin" and dtype:
            has_header = np.isin(np.fromfile(path, np.int32, 1), _HEADER_MARKS).any()
            array = np.memmap(path, dtype, "r", _HEADER_BYTES if has_header else 0)
        elif path.suffix == ".bin":
            raise UserError(
                f"{path} does not say what type its ids have.\nAdd it, as in data.dtype=uint16."
            )
        else:
            raise UserError(f"{path} is no .npy or .bin file.\nFor text, use data=text.")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(
            f"cannot read {path} as token ids: {error}\nCheck that it is whole, and data.dtype."
        ) from error
    is_flat = isinstance(array, np.ndarray) and array.ndim == 1 and array.dtype.kind in "iu"
    if not is_flat or (dtype and array.dtype != dtype):
        raise UserError(
            f"{path} holds no flat array of {dtype or 'whole numbers'}.\nSave the ids with "
            "np.save(FILE, ids.ravel()), and leave data.dtype out."
        )
    return array


@dataclass(frozen=True)
class Padding:
    """Pads on the right, as far as the micro-batch's longest sample."""

    token: int
    has_masks: bool = True
    has_answers: bool = False

    def __call__(self, samples: list[Mapping[str, Any]]) -> dict[str, Any]:
        if "input_ids" not in samples[0]:
            return {side: self([own[side] for own in samples]) for side in samples[0]}
        ids = [torch.as_tensor(own["input_ids"]).long() for own in samples]
        batch = {"input_ids": pad_sequence(ids, True, self.token)}
        if self.has_masks:
            batch["attention_mask"] = pad_sequence(list(map(torch.ones_like, ids)), True)
        if self.has_answers:
            nothing = torch.zeros(0, dtype=torch.uint8)
            batch[ANSWERS] = pad_sequence(
                [sample.get(ANSWERS, nothing) for sample in samples], True
            )
        labels = [torch.as_tensor(own.get("labels", own["input_ids"])) for own in samples]
        if not labels[0].dim():
            return batch | {"labels": torch.stack(labels)}
        return batch | {"labels": pad_sequence([own.long() for own in labels], True, IGNORED)}


# Holding out evenly spaced samples of a corpus that is too large to list the others.


@dataclass(frozen=True)
class SpacedIndices(AllIndices):
    """`size` of `total` indices. Those from the other end of each gap are exactly the rest."""

    total: int
    from_end: bool

    def __getitem__(self, places: Any) -> Any:
        places = np.asarray(places, np.int64)
        if self.from_end:
            return -(-(places + 1) * self.total // self.size) - 1
        return places * self.total // self.size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[np.arange(self.size)], dtype)


# What the log says of a file of text.


_SHOWN_CHARACTERS, _SHOWN_STRETCHES = 400, 8


def describe_file(path: str, dataset: TokenisedText | TokenBlocks, form: Format) -> str:
    if isinstance(dataset, TokenBlocks):
        blocks = f"{len(dataset):,} blocks of {dataset.lengths[0]:,}"
        return f"{path}: {dataset.tokens:,} tokens, in {blocks}."
    found = dataset.summary
    samples = f"{len(dataset):,} samples with {found['tokens']:,} tokens"
    line = f"{path}: {found['rows']:,} rows give {samples}"
    line += f", of which {found['learnt']:,} are learnt." if found["learnt"] else "."
    counts = {
        "Long rows that are split": found["split_rows"],
        f"Rows that are cut to {form.max_length:,} tokens": found["cut_rows"],
        "Rows with nothing to learn, which are left out": found["idle_rows"]
        + found["samples"]
        - len(dataset),
    }
    return line + "".join(f" {what}: {count:,}." for what, count in counts.items() if count)


def describe_sample(
    dataset: TokenisedText, form: Format, tokenizer: Any, classes: list[str] | None
) -> str:
    """The first, on one line. Control characters are escaped, so it cannot steer a terminal."""
    tokens, parts, start = dataset.sequence(0), [], 0
    for is_learnt, group in itertools.groupby(tokens >= 0):
        stop = start + len(list(group))
        text = tokenizer.decode(ids_of(tokens[start:stop]).tolist())
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
        text = "".join(own if own.isprintable() else repr(own)[1:-1] for own in text)
        parts.append(f"⟦{text}⟧" if is_learnt else text)
        start = stop
    shown = "".join(parts[:_SHOWN_STRETCHES]) + " …" * (len(parts) > _SHOWN_STRETCHES)
    if form.task in LABELLED:
        label = dataset[0]["labels"].item()
        shown += f" → ⟦{classes[label][:80]!r}⟧" if classes else f" → ⟦{label:g}⟧"
    return f"The first sample, with its learnt part in ⟦ ⟧: {shown}"

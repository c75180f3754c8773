"""The datasets of data=text and data=tokens, and the collate function that pads their samples.

Text is tokenised once, into a cache. All ranks and runs map those tokens into their memory, as
they do with files of token ids.
"""

import glob
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...general_util import UserError, json_sha256, log
from ...trainer.config import DataSettings
from ...trainer.config.data_sources import SPELLING_KEYS
from ...trainer.runs.pinning import file_checksum
from ..batch import IGNORED
from ..cache import Cache, Entry, Files, mapped
from ..hash_samples import content_of, text_key
from ..rows import Row, suffix_of
from ..splits import names_of
from ..tables.labels import read_amounts, read_classes
from ..tables.targets import LabelFile
from .encoding import LABELLED, SIDES, Encoded, Encoder, Format, ids_of

ANSWERS = "answers"
"""The key of a batch's answers as the file writes them, in UTF-8. No model gets them."""
# The arrays of an entry in the cache. Those of the first kind give the data's checksum.
# `ends` has a number for each sequence, `types` for each token of a pair, and the others but the
# tokens and answers for each sample: `origins` three, as `keys_of_origins` takes them.
_HASHED = {"tokens": "i4", "ends": "i8", "lengths": "i4", "counts": "i4", "targets": "f8"}
_FILES = dict(_HASHED, rows="i8", origins="u8", answers="u1", answer_ends="i8", types="u1")
_VERSION, _LIBRARIES = 7, ("transformers", "tokenizers")
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 1024, 2**20
_SHOWN_TOKENS = 300
SUFFIXES = (".npy", ".bin")
SPLIT_WORDS = {"train": "train", "test": "test", "val": "val", "valid": "val", "validation": "val"}
"""The words that give a file such as val.bin or web_test_01.npy to a split. A run stores them."""
_MAX_FILES, _START, _STRETCH, _HASHED_TOKENS = 1000, 2**10, 2**16, 2**25
# llm.c's files begin with 256 int32, of which the first is one of these.
_HEADER_MARKS, _HEADER_BYTES = (20240520, 20240801), 1024


def _marks_of(path: Path) -> list[int]:
    """They differ once the file has been written to, replaced or removed."""
    with suppress(OSError):
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    return []


def tokenised(
    path: Path, options: DataSettings, encoder: Encoder, tokenizers_checksum: str
) -> "TokenisedText":
    marks, rows = _marks_of(path), encoder.form.read(path, options)
    content = file_checksum(path)

    def fill(files: Files) -> dict[str, Any]:
        log.info(f"Tokenising {path}")
        summary = _fill(files, iter(rows), encoder)
        if _marks_of(path) != marks or file_checksum(path) != content:
            raise UserError(
                f"{path} changed while it was read.\nStart again once it is complete, or train on "
                "a copy."
            )
        return summary

    layout = [suffix_of(path), *(getattr(options, key) for key in SPELLING_KEYS)]
    versions = [_VERSION, *map(version, _LIBRARIES)]
    key = [content, layout, asdict(encoder.form), tokenizers_checksum, versions]
    return TokenisedText(Cache.of(options).entry("tokens", key, _FILES, fill), path, encoder.form)


def in_batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Enough rows for the tokenizer's threads, and few enough for any memory."""
    batch, characters = [], 0
    for row in rows:
        batch.append(row)
        characters += sum(len(str(cell)) for cell in row.cells.values())
        if len(batch) == _ROWS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _fill(files: Files, rows: Iterator[Row], encoder: Encoder) -> dict[str, Any]:
    """Writes the files of a cache entry, and returns its summary."""
    form, labels = encoder.form, dict[str, int]()
    counted = Counter(read=0, split=0, cut=0, left_out=0)
    for batch in in_batches(rows):
        samples, numbers, origins = [], [], []
        for row, encoded in zip(batch, encoder.encode(batch), strict=True):
            kept = [sample for sample in encoded if _is_of_use(sample, form.task)]
            samples += kept
            numbers += [row.number] * len(kept)
            origins += _origins(form.written(row), len(kept))
            is_cut = any(sample.is_cut for sample in encoded)
            counted.update(read=1, split=len(kept) > 1, cut=is_cut, left_out=not kept)
        sequences = [tokens for sample in samples for tokens in sample.sequences]
        answers = [sample.answer.encode() for sample in samples]
        arrays: dict[str, Any] = {
            "rows": numbers,
            "origins": origins,
            "tokens": np.concatenate(sequences or [np.zeros(0)]),
            "ends": files["tokens"].tell() // 4 + np.cumsum([len(tokens) for tokens in sequences]),
            "lengths": [max(map(len, sample.sequences)) for sample in samples],
            "counts": [sum((tokens[1:] >= 0).sum() for tokens in s.sequences) for s in samples],
            "types": [kind for sample in samples for kind in sample.types],
            "answers": np.frombuffer(b"".join(answers), np.uint8),
            "answer_ends": files["answers"].tell() + np.cumsum([len(text) for text in answers]),
        }
        if form.task == "classification":
            arrays["targets"] = [labels.setdefault(s.label, len(labels)) for s in samples]
        elif form.task == "regression":
            arrays["targets"] = read_amounts(str(form.target), [s.label for s in samples])
        for name, values in arrays.items():
            files[name].write(np.asarray(values, _FILES[name]).tobytes())
    found = mapped(files, _FILES)
    checksums = [hashlib.sha256(found[name].data).hexdigest() for name in _HASHED]
    return {
        "rows": dict(counted),
        "empty_columns": encoder.empty_columns,
        "samples": len(found["rows"]),
        "tokens": len(found["tokens"]),
        "highest": int(max(found["tokens"].max(initial=0), ~found["tokens"].min(initial=0))),
        "longest": int(found["lengths"].max(initial=0)),
        "labels": list(labels),
        "kinds": sorted(encoder.kinds_met),
        "checksum": json_sha256([*checksums, *labels])[:32],
    }


def _origins(texts: list[str], pieces: int) -> list[tuple[int, int, int]]:
    """A pair counts as another cut of one of its texts, and half of all pairs take each side.

    So rows are still recognised once either column has been added or dropped.
    """
    key = text_key("".join(texts))
    origin = text_key(texts[key % len(texts)])
    return [(origin, (key - origin + n) % 2**64, pieces * len(texts)) for n in range(pieces)]


def _is_of_use(sample: Encoded, task: str) -> bool:
    """Whether there is anything to learn from it."""
    if task in LABELLED:
        return bool(sample.label) and len(sample.sequences[0]) > 0
    is_read = task != "seq2seq" or (sample.sequences[0] < 0).any()
    return bool(is_read) and all((tokens[1:] >= 0).any() for tokens in sample.sequences)


class TokenisedText:
    """Reads the tokens that the cache has made of the file at `path`."""

    def __init__(self, entry: Entry, path: Path, form: Format) -> None:
        self._entry, self.path, self._form = entry, path, form
        self.summary = SimpleNamespace(**entry.summary)
        self.checksum, self.highest = self.summary.checksum, self.summary.highest
        self.gives_answers = False
        self._targets = np.zeros(0)
        self._labelled: np.ndarray | None = None
        """The places of the samples that have a label, unless all have one."""

    def settle_labels(self, classes: list[str] | None) -> None:
        """Numbers the classes as the run does, and leaves out the samples without a label."""
        labels, targets = self.summary.labels, self._entry.arrays["targets"]
        self._targets, has_label = targets.astype(np.float32), ~np.isnan(targets)
        if classes:
            column, numbers = read_classes(labels, classes), {c: n for n, c in enumerate(classes)}
            places = column.places_in(classes)[column.values]
            # A label that is written just as a class is that class, whatever else it may mean.
            found = np.array([numbers.get(*pair) for pair in zip(labels, places, strict=True)])
            if (strays := np.flatnonzero((found < 0) & ~column.is_missing)).size:
                raise UserError(
                    f"{self.path} has the class {labels[strays[0]][:80]!r}, which the run's "
                    "training file lacks.\nCorrect those rows, or remove them."
                )
            self._targets = found[targets.astype(np.int64)].astype(np.int64)
            has_label = self._targets >= 0
        if not has_label.any():
            raise UserError(f"no row of {self.path} has a label.\nFill {self._form.target!r} in.")
        self._labelled = None if has_label.all() else np.flatnonzero(has_label)

    def take_labels(self, found: LabelFile) -> None:
        """In place of those from `settle_labels`, for targets that are read as a table's."""
        places = np.searchsorted(found.numbers[:-1], self._entry.arrays["rows"])
        self._labelled = np.flatnonzero(found.numbers[places] == self._entry.arrays["rows"])
        self._targets = found.labels.targets[places]
        self.checksum = json_sha256([self.checksum, found.checksum])[:32]

    @property
    def targets(self) -> np.ndarray:
        return self._targets[self._places(slice(None))]

    def _places(self, indices: Any) -> Any:
        return indices if self._labelled is None else self._labelled[indices]

    @property
    def lengths(self) -> np.ndarray:
        return np.asarray(self._entry.arrays["lengths"][self._places(slice(None))])

    @property
    def counted_tokens(self) -> np.ndarray:
        return np.asarray(self._entry.arrays["counts"][self._places(slice(None))])

    def row_numbers(self, indices: Any) -> np.ndarray:
        """Each sample's row in its file. The pieces of a long row share it."""
        return np.asarray(self._entry.arrays["rows"][self._places(indices)])

    def origins(self, indices: np.ndarray) -> np.ndarray:
        return self._entry.arrays["origins"].reshape(-1, 3)[self._places(indices)]

    def __len__(self) -> int:
        return int(self.summary.samples) if self._labelled is None else len(self._labelled)

    def _slice(self, number: int, name: str = "tokens", ends: str = "ends") -> np.ndarray:
        values, stops = self._entry.arrays[name], self._entry.arrays[ends]
        return np.array(values[stops[number - 1] if number else 0 : stops[number]])

    def __getitem__(self, index: int) -> dict[str, Any]:
        task, place = self._form.task, self._places(index)
        if task == "preference":
            return {side: _causal(self._slice(2 * place + n)) for n, side in enumerate(SIDES)}
        tokens, answer = self._slice(place), {}
        if self.gives_answers:
            answer[ANSWERS] = torch.from_numpy(self._slice(place, "answers", "answer_ends"))
        if task == "causal_lm":
            return _causal(tokens) | answer
        sample = {"input_ids": torch.from_numpy(~tokens[tokens < 0]).long()}
        if task == "seq2seq":
            return sample | {"labels": torch.from_numpy(tokens[tokens >= 0]).long()} | answer
        if len(self._entry.arrays["types"]):
            sample["token_type_ids"] = torch.from_numpy(self._slice(place, "types")).long()
        return sample | {"labels": torch.tensor(self._targets[place])}

    def describe(self) -> str:
        found, rows = self.summary, self.summary.rows
        return (
            f"{self.path}: {rows['read']:,} rows give {len(self):,} samples with {found.tokens:,} "
            f"tokens. Rows that are split: {rows['split']:,}, cut to {self._form.max_length:,} "
            f"tokens: {rows['cut']:,}, left out with nothing to learn: "
            f"{rows['left_out'] + found.samples - len(self):,}."
        )

    def describe_first(self, tokenizer: Any, classes: list[str] | None) -> str:
        """On one line. Control characters are escaped, so that it cannot steer a terminal."""
        first, shown = self._slice(self._places(0)), ""
        for is_learnt, tokens in itertools.groupby(first[-_SHOWN_TOKENS:], lambda one: one >= 0):
            text = tokenizer.decode(ids_of(np.array(list(tokens))).tolist())
            shown += f"⟦{text}⟧" if is_learnt else text
        if self._form.task in LABELLED:
            label = self[0]["labels"].numpy()
            shown += f" → ⟦{classes[label][:80]!r}⟧" if classes else f" → ⟦{label!s}⟧"
        shown = "… " * (len(first) > _SHOWN_TOKENS) + "".join(
            letter if letter.isprintable() else repr(letter)[1:-1] for letter in shown
        )
        return f"The first sample, with its learnt part in ⟦ ⟧: {shown}"


def _causal(tokens: np.ndarray) -> dict[str, Tensor]:
    ids, labels = ids_of(tokens), np.where(tokens < 0, IGNORED, tokens)
    return {"input_ids": torch.from_numpy(ids).long(), "labels": torch.from_numpy(labels).long()}


def token_files(path: Path) -> list[Path]:
    """One file, those of a folder, or those that a pattern such as train_*.bin matches."""
    paths = [path] if path.exists() else list(map(Path, glob.glob(str(path))))
    if path.is_dir():
        paths = [one for one in path.iterdir() if one.suffix in SUFFIXES and one.name[0] != "."]
    if not 0 < len(paths) <= _MAX_FILES:
        raise UserError(
            f"{path} names {len(paths):,} .npy or .bin files, and anyrank takes 1 to "
            f"{_MAX_FILES:,}.\nName a file, a folder, or a pattern such as train_*.bin."
        )
    return sorted(paths)


def with_held_out_files(
    files: Mapping[str, list[Path]], given: Collection[str], split_words: Mapping[str, str]
) -> dict[str, list[Path]]:
    """A folder gives each split the files that are named for it. `given` splits get no others."""

    def split_of(path: Path) -> str:
        splits = {split_words.get(word) for word in re.findall("[a-z]+", path.stem.lower())}
        return next((split for split in ("train", "test", "val") if split in splits), "train")

    trained = names_of("train", files)
    found = {
        name: [path for path in paths if split_of(path) == name.split("/")[0]] or paths
        for name, paths in files.items()
    }
    held_out = {path.resolve() for name in files if name not in trained for path in found[name]}
    for name in trained:
        # A file that is all there is to train on stays, and the check of overlap speaks of it.
        others = [path for path in files[name] if path.resolve() not in held_out] or files[name]
        found[name] = [path for path in others if split_of(path) == "train"] or others
        for path in others:
            if path not in found[name] and (split := split_of(path)) not in given:
                found.setdefault(name.replace("train", split, 1), []).append(path)
    return found


class TokenBlocks:
    """Each file is cut into blocks. What is left at its end is not used."""

    def __init__(self, paths: Sequence[Path], dtype: str | None, length: int) -> None:
        self._paths, self._dtype, self._length = tuple(paths), dtype, length
        self._marks = [_marks_of(path) for path in paths]
        self._ends = np.cumsum([len(array) // length for array in self._arrays])
        if not len(self):
            raise UserError(
                f"{paths[0]} has {len(self._arrays[0]):,} tokens, too few for a block of "
                f"{length:,}.\nLower data.max_length."
            )
        self.checksum, lowest, self.highest = _survey_of(self._arrays)
        if lowest < 0:
            raise UserError(f"{paths[0]} has negative ids.\nCheck data.dtype.")

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker maps the files anew, and gets no copy of them."""
        return {name: value for name, value in vars(self).items() if name != "_arrays"}

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [_mapped_ids(path, self._dtype) for path in self._paths]

    @property
    def lengths(self) -> np.ndarray:
        return np.broadcast_to(self._length, len(self))

    @property
    def counted_tokens(self) -> np.ndarray:
        return np.broadcast_to(self._length - 1, len(self))

    def origins(self, indices: np.ndarray) -> np.ndarray:
        """A file is known by its start, which stays when it grows or others are joined to it.

        Files that only begin alike have other blocks, so the blocks' numbers depend on more.
        """
        starts = [content_of(ids[:_START].astype(np.int64)) for ids in self._arrays]
        wholes = [content_of([len(ids), ids[:_STRETCH].astype(np.int64)]) for ids in self._arrays]
        files = np.searchsorted(self._ends, indices, "right")
        blocks = (indices - np.append(0, self._ends)[files]).astype(np.uint64)
        blocks += np.array(wholes, np.uint64)[files]
        columns = np.array(starts, np.uint64)[files], blocks, self.lengths[indices]
        return np.stack(columns, 1, dtype=np.uint64, casting="unsafe")

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        number = int(np.searchsorted(self._ends, index, "right"))
        start = (index - (int(self._ends[number - 1]) if number else 0)) * self._length
        self._check_unchanged(number)  # Reading beyond a shortened file's end kills the process.
        block = np.array(self._arrays[number][start : start + self._length], np.int64)
        self._check_unchanged(number)
        return {"input_ids": torch.from_numpy(block), "labels": torch.tensor(block)}

    def _check_unchanged(self, number: int) -> None:
        """A mapped file shows whatever is written into it. One that was only touched may stay."""
        if (marks := _marks_of(path := self._paths[number])) == self._marks[number]:
            return
        has_content = bool(marks and marks[0])  # An empty file cannot be mapped.
        arrays = [_mapped_ids(one, self._dtype) for one in self._paths] if has_content else []
        if _survey_of(arrays)[0] != self.checksum:
            raise UserError(
                f"{path} has changed while the run was reading it.\nRestore it and resume the run, "
                "or start a new one."
            )
        self._marks, self._arrays = list(map(_marks_of, self._paths)), arrays

    def describe(self) -> str:
        named = f"{self._paths[0]}" + f" and {len(self._paths) - 1:,} more" * (len(self._paths) > 1)
        return f"{named}: {len(self):,} blocks of {self._length:,} tokens."


def _survey_of(arrays: list[np.ndarray]) -> tuple[str, int, int]:
    """The checksum, the lowest and the highest id.

    They are of evenly spaced stretches where reading all would delay each start.
    """
    found, lowest, highest = hashlib.sha256(), 0, 0
    for array in arrays:
        found.update(len(array).to_bytes(8))
        stride = _STRETCH * -(-len(array) // (_HASHED_TOKENS // len(arrays)))
        for start in range(0, len(array), stride or 1):
            found.update((ids := array[start : start + _STRETCH]).astype(np.uint32).data)
            lowest, highest = min(lowest, int(ids.min())), max(highest, int(ids.max()))
    return found.hexdigest()[:32], lowest, highest


def _mapped_ids(path: Path, dtype: str | None) -> np.ndarray:
    if path.suffix != ".npy" and not (path.suffix == ".bin" and dtype):
        raise UserError(
            f"{path} is no .npy file, nor a .bin file of a known type.\nFor a .bin file, add the "
            "type of its ids, as in data.dtype=uint16. For text, use data=text."
        )
    try:
        if path.suffix == ".npy":
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        else:
            has_header = np.isin(np.fromfile(path, np.int32, 1), _HEADER_MARKS).any()
            array = np.memmap(path, str(dtype), "r", _HEADER_BYTES if has_header else 0)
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
            return {side: self([sample[side] for sample in samples]) for side in samples[0]}
        ids = [torch.as_tensor(sample["input_ids"]).long() for sample in samples]
        batch = {"input_ids": pad_sequence(ids, True, self.token)}
        if self.has_masks:
            batch["attention_mask"] = pad_sequence(list(map(torch.ones_like, ids)), True)
        if len(samples[0].get("token_type_ids", ())):
            types = [torch.as_tensor(sample["token_type_ids"]) for sample in samples]
            batch["token_type_ids"] = pad_sequence(types, True)
        if self.has_answers:
            answers = [sample.get(ANSWERS, torch.zeros(0, dtype=torch.uint8)) for sample in samples]
            batch[ANSWERS] = pad_sequence(answers, True)
        labels = [torch.as_tensor(sample.get("labels", sample["input_ids"])) for sample in samples]
        if not labels[0].dim() or labels[0].is_floating_point():
            return batch | {"labels": torch.stack(labels)}
        return batch | {"labels": pad_sequence([row.long() for row in labels], True, IGNORED)}

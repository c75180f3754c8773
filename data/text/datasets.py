"""A file of text as a dataset: tokenised once into a cache, mapped into memory, and padded."""

import itertools
import json
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...general_util.errors import UserError
from ...general_util.files import file_sha256, json_sha256, replacing, write_json
from ...general_util.logger import get_child_logger
from ...trainer.runs.pinning import file_checksum
from ..batch import IGNORED
from ..rows import FileOptions, Row, suffix_of
from ..tables.labels import read_amounts, read_classes
from .encoding import LABELLED, SIDES, Encoded, Encoder, Format, ids_of

log = get_child_logger("data")
ANSWERS = "answers"
"""The key of a batch's answers as the file writes them, in UTF-8. No model gets them."""
# The flat files of a folder in the cache. Those of the first kind give the data's checksum.
# `ends` has a number for each sequence, and all others but the tokens and answers for each sample.
_HASHED = {"tokens": "i4", "ends": "i8", "lengths": "i4", "counts": "i4", "targets": "f8"}
_FILES = _HASHED | {"rows": "i8", "answers": "u1", "answer_ends": "i8"}
_VERSION, _SUMMARY = 4, "summary.json"
MAX_CLASSES = 100_000
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 1024, 2**20
_SHOWN_CHARACTERS, _SHOWN_SPANS = 400, 8


@dataclass(frozen=True)
class Summary:
    """What a folder of tokens holds."""

    rows: dict[str, int]
    """How many were `read`, were `split`, were `cut`, and were `left_out` with nothing to learn."""
    has_text: bool
    """False if every input was empty."""
    samples: int
    tokens: int
    learnt: int
    highest: int
    longest: int
    labels: list[str]
    kinds: list[str]
    sizes: dict[str, int]
    """Of the files, in bytes."""
    checksum: str


def marks_of(path: Path) -> list[int]:
    """They differ once the file has been written to, replaced or removed."""
    with suppress(OSError):
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    return []


def tokenised(
    path: Path, options: FileOptions, encoder: Encoder, tokenizers_checksum: str, cache: Path
) -> "TokenisedText":
    """From the cache. One process fills a missing folder, and the others wait for it."""
    marks, rows = marks_of(path), encoder.form.read(path, options)
    content = file_checksum(path)
    how = [suffix_of(path), asdict(options), asdict(encoder.form), tokenizers_checksum, _VERSION]
    folder = cache / json_sha256([content, *how])[:32]
    if summary := _summary_if_whole(folder):
        return TokenisedText(folder, summary, path, encoder.form)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):  # The system releases it if its holder dies.
            if not (summary := _summary_if_whole(folder)):
                log.info(f"Tokenising {path} into {folder}")
                shutil.rmtree(folder, ignore_errors=True)
                with replacing(folder) as scratch:
                    summary = _fill(scratch, iter(rows), encoder)
                    if marks_of(path) != marks or file_checksum(path) != content:
                        raise UserError(
                            f"{path} changed while it was read.\nStart again once it is complete, "
                            "or train on a copy."
                        )
    except OSError as error:
        raise UserError(
            f"cannot write the tokens of {path} into {cache}: {error.strerror}.\n"
            "Name another folder in data.root or ANYRANK_DATA."
        ) from error
    return TokenisedText(folder, summary, path, encoder.form)


def _summary_if_whole(folder: Path) -> Summary | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = Summary(**json.loads((folder / _SUMMARY).read_text()))
        if all((folder / name).stat().st_size == summary.sizes[name] for name in _FILES):
            return summary
    return None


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


def _fill(folder: Path, rows: Iterator[Row], encoder: Encoder) -> Summary:
    folder.mkdir(exist_ok=True)
    form, labels = encoder.form, dict[str, int]()
    counted = Counter(read=0, split=0, cut=0, left_out=0)
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        for batch in in_batches(rows):
            samples, numbers = [], []
            for row, encoded in zip(batch, encoder.encode(batch), strict=True):
                kept = [sample for sample in encoded if _is_of_use(sample, form.task)]
                samples += kept
                numbers += [row.number] * len(kept)
                is_cut = any(sample.is_cut for sample in encoded)
                counted.update(read=1, split=len(kept) > 1, cut=is_cut, left_out=not kept)
            arrays = _arrays(samples, files["tokens"].tell() // 4, files["answers"].tell())
            if form.task == "classification":
                arrays["targets"] = [labels.setdefault(s.label, len(labels)) for s in samples]
            elif form.task == "regression":
                arrays["targets"] = read_amounts(str(form.target), [s.label for s in samples])
            if len(labels) > MAX_CLASSES:
                raise UserError(
                    f"{form.target!r} has over {MAX_CLASSES:,} classes by {batch[-1].place}"
                    ".\nFor amounts use task=regression, and for texts task=seq2seq or causal_lm."
                )
            for name, values in (arrays | {"rows": numbers}).items():
                files[name].write(np.asarray(values, _FILES[name]).tobytes())
    found = _mapped(folder)
    summary = Summary(
        rows=dict(counted),
        has_text=encoder.has_text,
        samples=len(found["rows"]),
        tokens=len(found["tokens"]),
        learnt=int(found["counts"].sum()),
        highest=int(max(found["tokens"].max(initial=0), ~found["tokens"].min(initial=0))),
        longest=int(found["lengths"].max(initial=0)),
        labels=list(labels),
        kinds=sorted(encoder.kinds_met),
        sizes={name: array.nbytes for name, array in found.items()},
        checksum=json_sha256([*(file_sha256(folder / name) for name in _HASHED), *labels])[:32],
    )
    write_json(folder / _SUMMARY, asdict(summary))
    return summary


def _is_of_use(sample: Encoded, task: str) -> bool:
    """Whether there is anything to learn from it."""
    if task in LABELLED:
        return bool(sample.label) and len(sample.sequences[0]) > 0
    is_read = task != "seq2seq" or (sample.sequences[0] < 0).any()
    return bool(is_read) and all((tokens[1:] >= 0).any() for tokens in sample.sequences)


def _arrays(samples: list[Encoded], first_token: int, first_byte: int) -> dict[str, Any]:
    sequences = [tokens for sample in samples for tokens in sample.sequences]
    answers = [sample.answer.encode() for sample in samples]
    return {
        "tokens": np.concatenate(sequences or [np.zeros(0)]),
        "ends": first_token + np.cumsum([len(tokens) for tokens in sequences]),
        "lengths": [max(map(len, sample.sequences)) for sample in samples],
        "counts": [sum((tokens[1:] >= 0).sum() for tokens in s.sequences) for s in samples],
        "answers": np.frombuffer(b"".join(answers), np.uint8),
        "answer_ends": first_byte + np.cumsum([len(answer) for answer in answers]),
    }


def _mapped(folder: Path) -> dict[str, np.ndarray]:
    return {
        name: np.memmap(folder / name, dtype, "r")
        if (folder / name).stat().st_size  # An empty file cannot be mapped.
        else np.zeros(0, dtype)
        for name, dtype in _FILES.items()
    }


class TokenisedText:
    """Reads the folder of tokens that the cache has made of the file at `path`."""

    def __init__(self, folder: Path, summary: Summary, path: Path, form: Format) -> None:
        self.folder, self.summary, self._path, self._form = folder, summary, path, form
        self.checksum, self.highest = summary.checksum, summary.highest
        self.gives_answers = False
        self._class_numbers: np.ndarray | None = None
        self._labelled: np.ndarray | None = None
        """The places of the samples that have a label, unless all have one."""

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return _mapped(self.folder)

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker maps the files anew, and gets no copy of them."""
        return {name: value for name, value in vars(self).items() if name != "_arrays"}

    def settle_labels(self, classes: list[str] | None) -> None:
        """Numbers the classes as the run does, and leaves out the samples without a label."""
        labels, targets = self.summary.labels, self._arrays["targets"]
        has_label = ~np.isnan(targets)
        if classes:
            column, numbers = read_classes(labels, classes), {c: n for n, c in enumerate(classes)}
            places = column.places_in(classes)[column.values]
            # A label that is written just as a class is that class, whatever else it may mean.
            found = np.array([numbers.get(*pair) for pair in zip(labels, places, strict=True)])
            if (strays := np.flatnonzero((found < 0) & ~column.is_missing)).size:
                raise UserError(
                    f"{self._path} has the class {labels[strays[0]][:80]!r}, which the run's "
                    "training file lacks.\nCorrect those rows, or remove them."
                )
            self._class_numbers, has_label = found, found[targets.astype(np.int64)] >= 0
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

    def _slice(self, number: int, name: str = "tokens", ends: str = "ends") -> np.ndarray:
        stops = self._arrays[ends]
        return np.array(self._arrays[name][stops[number - 1] if number else 0 : stops[number]])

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
        target = float(self._arrays["targets"][place])
        if self._class_numbers is not None:
            target = int(self._class_numbers[int(target)])
        return sample | {"labels": torch.tensor(target)}

    def describe(self) -> str:
        found, rows = self.summary, self.summary.rows
        left_out = rows["left_out"] + found.samples - len(self)
        counts = {
            "Long rows that are split": rows["split"],
            f"Rows that are cut to {self._form.max_length:,} tokens": rows["cut"],
            "Rows with nothing to learn, which are left out": left_out,
        }
        return (
            f"{self._path}: {rows['read']:,} rows give {len(self):,} samples with {found.tokens:,} "
            + (f"tokens, of which {found.learnt:,} are learnt." if found.learnt else "tokens.")
            + "".join(f" {what}: {count:,}." for what, count in counts.items() if count)
        )

    def describe_first(self, tokenizer: Any, classes: list[str] | None) -> str:
        """On one line. Control characters are escaped, so that it cannot steer a terminal."""
        first, parts = self._slice(self._places(0)), []
        for is_learnt, tokens in itertools.groupby(first, lambda token: token >= 0):
            text = tokenizer.decode(ids_of(np.array(list(tokens))).tolist())
            if len(text) > _SHOWN_CHARACTERS:
                text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
            text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
            parts.append(f"⟦{text}⟧" if is_learnt else text)
        shown = "".join(parts[:_SHOWN_SPANS]) + " …" * (len(parts) > _SHOWN_SPANS)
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

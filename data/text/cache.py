"""Tokenising a file once, into a folder that all ranks and runs map into their memory."""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ...general_util.errors import UserError
from ...general_util.files import (
    file_sha256,
    json_sha256,
    remove_abandoned,
    sync,
    write_json,
    write_text,
)
from ...general_util.logger import get_child_logger
from ..rows import FileOptions, Row, check_is_file, suffix_of
from ..tables.columns import NUMBERS
from ..tables.labels import read_labels
from .encoding import LABELLED, Encoded, Encoder, ids_of

log = get_child_logger("data")
_SAMPLES = {"tokens": "int32", "ends": "int64", "lengths": "int32", "counts": "int32"}
_SAMPLES |= {"targets": "float64"}
ARRAYS = _SAMPLES | {"rows": "int64", "answers": "uint8", "answer_ends": "int64"}
"""Each is a flat file. `ends` goes by sequence, and all but the tokens and answers by sample."""
MAX_CLASSES = 100_000
_VERSION, _SUMMARY = 3, "summary.json"
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 1024, 2**20
_ALWAYS_HASHED_BYTES = 2**28


@dataclass
class Summary:
    """What a folder of tokens holds."""

    rows: int = 0
    idle_rows: int = 0
    """Those with nothing to learn."""
    split_rows: int = 0
    cut_rows: int = 0
    blank_rows: int = 0
    samples: int = 0
    tokens: int = 0
    learnt: int = 0
    highest: int = 0
    longest: int = 0
    labels: list[str] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the files, in bytes."""
    checksum: str = ""


def marks_of(path: Path) -> list[int]:
    """They differ once the file has been written to, replaced or removed."""
    with suppress(OSError):
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    return []


def _content_checksum(path: Path, cache: Path) -> str:
    """That of a large file is remembered for as long as the file system shows no change."""
    if path.stat().st_size <= _ALWAYS_HASHED_BYTES:
        return file_sha256(path)
    note = cache / f"{json_sha256([str(path), *marks_of(path)])[:32]}.sha256"
    with suppress(OSError):
        return note.read_text()
    checksum = file_sha256(path)
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        write_text(note, checksum)
    return checksum


def tokenised(
    path: Path, options: FileOptions, encoder: Encoder, tokenizers_checksum: str, cache: Path
) -> tuple[Path, Summary]:
    """The folder of the file's tokens, and their summary. One process fills it, and others wait."""
    check_is_file(path)
    marks = marks_of(path)
    try:
        content = _content_checksum(path, cache)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.\nCheck its permissions.") from error
    how = [suffix_of(path), asdict(options), asdict(encoder.form), tokenizers_checksum, _VERSION]
    folder = cache / json_sha256([content, *how])[:32]
    if summary := _summary_if_whole(folder):
        return folder, summary
    scratch = cache / f".partial-{os.getpid()}-{folder.name}"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):  # The system releases it if its holder dies.
            if not (summary := _summary_if_whole(folder)):
                log.info(f"Tokenising {path} into {folder}")
                remove_abandoned(cache, folder.name)
                scratch.mkdir(exist_ok=True)
                summary = _fill(scratch, iter(encoder.form.read(path, options)), encoder)
                if marks_of(path) != marks or _content_checksum(path, cache) != content:
                    raise UserError(
                        f"{path} changed while it was read.\nStart again once it is complete, or "
                        "train on a copy."
                    )
                shutil.rmtree(folder, ignore_errors=True)
                scratch.rename(folder)
    except OSError as error:
        raise UserError(
            f"cannot write the tokens of {path} into {cache}: {error.strerror}.\n"
            "Name another folder in data.root or ANYRANK_DATA."
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return folder, summary


def _summary_if_whole(folder: Path) -> Summary | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = Summary(**json.loads((folder / _SUMMARY).read_text()))
        if all((folder / name).stat().st_size == summary.sizes[name] for name in ARRAYS):
            return summary
    return None


def in_batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Enough rows for the tokenizer's threads, and few enough for any memory."""
    while True:
        batch, characters = [], 0
        for row in itertools.islice(rows, _ROWS_AT_ONCE):
            batch.append(row)
            characters += sum(len(v if type(v) is str else str(v)) for v in row.cells.values())
            if characters > _CHARACTERS_AT_ONCE:
                break
        if not batch:
            return
        yield batch


def _fill(folder: Path, rows: Iterator[Row], encoder: Encoder) -> Summary:
    summary, form = Summary(), encoder.form
    labels, amounts = dict[str, int](), list[str]()
    checksums = {name: hashlib.sha256() for name in ARRAYS}
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in ARRAYS}

        def write(name: str, values: Any) -> None:
            content = np.asarray(values, ARRAYS[name]).tobytes()
            files[name].write(content)
            checksums[name].update(content)

        for batch in in_batches(rows):
            samples, numbers = [], []
            for row, encoded in zip(batch, encoder.encode(batch), strict=True):
                kept = [sample for sample in encoded if _is_of_use(sample, form.task)]
                samples += kept
                numbers += [row.number] * len(kept)
                summary.rows += 1
                summary.idle_rows += not kept
                summary.split_rows += len(kept) > 1
                summary.cut_rows += any(sample.is_cut for sample in encoded)
            if not samples:
                continue
            arrays = _arrays(samples, summary.tokens, files["answers"].tell())
            arrays["rows"] = numbers
            if form.task == "classification":
                arrays["targets"] = [labels.setdefault(str(s.label), len(labels)) for s in samples]
            elif form.task == "regression":
                amounts += [str(sample.label) for sample in samples]
            if len(labels) > MAX_CLASSES:
                raise UserError(
                    f"{form.target!r} has over {MAX_CLASSES:,} classes by {batch[-1].place}"
                    ".\nFor amounts use task=regression, and for texts task=seq2seq or causal_lm."
                )
            for name, values in arrays.items():
                write(name, values)
            summary.samples += len(samples)
            summary.tokens += len(arrays["tokens"])
            summary.learnt += int(sum(arrays["counts"]))
            summary.highest = max(summary.highest, int(ids_of(arrays["tokens"]).max()))
            summary.longest = max(summary.longest, *arrays["lengths"])
        if amounts:  # Only the whole column shows how its numbers are written.
            write("targets", read_labels(str(form.target), amounts, kind=NUMBERS).values)
    for name in ARRAYS:
        sync(folder / name)
        summary.sizes[name] = (folder / name).stat().st_size
    summary.labels, summary.kinds = list(labels), sorted(encoder.kinds_met)
    summary.blank_rows = encoder.blank_rows
    digests = [checksums[name].hexdigest() for name in _SAMPLES]
    summary.checksum = json_sha256([*digests, *labels])[:32]
    write_json(folder / _SUMMARY, asdict(summary))
    return summary


def _is_of_use(sample: Encoded, task: str) -> bool:
    """Whether there is anything to learn from it."""
    if task in LABELLED:
        return sample.label is not None and len(sample.sequences[0]) > 0
    is_read = task != "seq2seq" or (sample.sequences[0] < 0).any()
    return bool(is_read) and all((tokens[1:] >= 0).any() for tokens in sample.sequences)


def _arrays(samples: list[Encoded], first_token: int, first_byte: int) -> dict[str, Any]:
    sequences = [tokens for sample in samples for tokens in sample.sequences]
    answers = [sample.answer.encode() for sample in samples]
    return {
        "tokens": np.concatenate(sequences),
        "ends": first_token + np.cumsum([len(tokens) for tokens in sequences]),
        "lengths": [max(map(len, sample.sequences)) for sample in samples],
        "counts": [sum((tokens[1:] >= 0).sum() for tokens in s.sequences) for s in samples],
        "answers": np.frombuffer(b"".join(answers), np.uint8),
        "answer_ends": first_byte + np.cumsum([len(answer) for answer in answers]),
    }

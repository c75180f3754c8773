"""Tokenising a file once, into a folder that all ranks and runs map into their memory."""

import hashlib
import itertools
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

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
from ..tables.files import Dialect
from .encoding import Encoded, Encoder, ids_of
from .rows import Row, check_is_file, read_rows, suffix_of

log = get_child_logger("data")
ARRAYS = {"tokens": "int32", "ends": "int64", "lengths": "int32", "counts": "int32"}
ARRAYS |= {"targets": "float64"}
"""Each is a flat file. `ends` goes by sequence, and the last three by sample."""
MAX_CLASSES = 100_000
_VERSION, _SUMMARY = 1, "summary.json"
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 1024, 2**20
_ALWAYS_HASHED_BYTES, _MAX_WAIT_S = 2**28, 24 * 3600


def _content_checksum(path: Path, cache: Path) -> str:
    """That of a large file is remembered for as long as the file system shows no change."""
    status = path.stat()
    if status.st_size <= _ALWAYS_HASHED_BYTES:
        return file_sha256(path)
    marks = [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache / f"{json_sha256(marks)[:32]}.sha256"
    with suppress(OSError):
        return note.read_text()
    checksum = file_sha256(path)
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        write_text(note, checksum)
    return checksum


def tokenizer_checksum(tokenizer: Any) -> str:
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        rules |= {"truncation": None, "padding": None}  # Each call sets these.
    else:
        rules = [type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer("a B")["input_ids"]]
    special = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
    return json_sha256([rules, special, tokenizer.chat_template, tokenizer.truncation_side])


def tokenised(
    path: Path, dialect: Dialect, encoder: Encoder, tokenizers_checksum: str, cache: Path
) -> tuple[Path, dict[str, Any]]:
    """The folder of the file's tokens, and their summary. One process fills it, and others wait."""
    check_is_file(path)
    try:
        content = _content_checksum(path, cache)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.\nCheck its permissions.") from error
    how = [suffix_of(path), asdict(dialect), asdict(encoder.form), tokenizers_checksum, _VERSION]
    folder = cache / json_sha256([content, *how])[:32]
    if summary := _summary_if_whole(folder):
        return folder, summary
    scratch = cache / f".partial-{os.getpid()}-{folder.name}"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock", timeout=_MAX_WAIT_S):
            if not (summary := _summary_if_whole(folder)):
                log.info(f"Tokenising {path} into {folder}")
                remove_abandoned(cache, folder.name)
                scratch.mkdir(exist_ok=True)
                summary = _fill(scratch, read_rows(path, dialect, encoder.form.columns), encoder)
                shutil.rmtree(folder, ignore_errors=True)
                scratch.rename(folder)
    except Timeout as error:
        raise UserError(
            f"another process has been tokenising {path} for a day.\nEnd it, or set data.root."
        ) from error
    except OSError as error:
        raise UserError(
            f"cannot write the tokens of {path} into {cache}: {error.strerror}.\n"
            "Name another folder in data.root or ANYRANK_DATA."
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return folder, summary


def _summary_if_whole(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError):
        summary: dict[str, Any] = json.loads((folder / _SUMMARY).read_text())
        if all((folder / name).stat().st_size == summary["bytes"][name] for name in ARRAYS):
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


def _fill(folder: Path, rows: Iterator[Row], encoder: Encoder) -> dict[str, Any]:
    totals, classes = Counter[str](), dict[str, int]()
    checksums, highest, longest = {name: hashlib.sha256() for name in ARRAYS}, 0, 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in ARRAYS}
        for batch in in_batches(rows):
            encoded = encoder.encode(batch)
            kept = [own for own in encoded if _is_of_use(own, encoder)]
            totals.update(rows=len(batch), samples=len(kept), cut=sum(own.cut for own in encoded))
            totals.update(cut_rows=sum(own.cut > 0 for own in encoded))
            if not kept:
                continue
            arrays = _arrays(kept, totals["tokens"], classes)
            if len(classes) > MAX_CLASSES:
                raise UserError(
                    f"{encoder.form.target!r} has over {MAX_CLASSES:,} classes by {batch[-1].place}"
                    ".\nFor amounts use task=regression, and for texts task=seq2seq or causal_lm."
                )
            for name, values in arrays.items():
                content = np.asarray(values, ARRAYS[name]).tobytes()
                files[name].write(content)
                checksums[name].update(content)
            totals.update(tokens=len(arrays["tokens"]), learnt=int(sum(arrays["counts"])))
            highest = max(highest, int(ids_of(arrays["tokens"]).max()))
            longest = max(longest, *arrays["lengths"])
    for name in ARRAYS:
        sync(folder / name)
    summary = {
        **{
            name: totals[name]
            for name in ("rows", "samples", "tokens", "learnt", "cut", "cut_rows")
        },
        "highest": highest,
        "longest": longest,
        "classes": list(classes),
        "has_chats": encoder.has_met_chats,
        "checksum": json_sha256([*(own.hexdigest() for own in checksums.values()), *classes])[:32],
        "bytes": {name: (folder / name).stat().st_size for name in ARRAYS},
    }
    write_json(folder / _SUMMARY, summary)
    return summary


def _is_of_use(sample: Encoded, encoder: Encoder) -> bool:
    """Whether there is anything to learn from it."""
    if encoder.form.task in ("classification", "regression"):
        return sample.target is not None and len(sample.sequences[0]) > 0
    is_read = encoder.form.task != "seq2seq" or (sample.sequences[0] < 0).any()
    return bool(is_read) and all((tokens[1:] >= 0).any() for tokens in sample.sequences)


def _arrays(samples: list[Encoded], start: int, classes: dict[str, int]) -> dict[str, Any]:
    sequences = [tokens for own in samples for tokens in own.sequences]
    targets = [own.target for own in samples if own.target is not None]
    return {
        "tokens": np.concatenate(sequences),
        "ends": start + np.cumsum([len(tokens) for tokens in sequences]),
        "lengths": [max(map(len, own.sequences)) for own in samples],
        "counts": [sum((tokens[1:] >= 0).sum() for tokens in own.sequences) for own in samples],
        "targets": [classes.setdefault(t, len(classes)) if type(t) is str else t for t in targets],
    }

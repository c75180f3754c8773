"""Flat files of token ids: which split each is for, and reading them in place as blocks."""

import glob
import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...general_util.errors import UserError
from ..splits import names_of
from .datasets import marks_of

SUFFIXES = (".npy", ".bin")
SPLIT_WORDS = {"train": "train", "test": "test", "val": "val", "valid": "val", "validation": "val"}
"""The words that give a file such as val.bin or web_test_01.npy to a split. A run stores them."""
_MAX_FILES, _PROBED_TOKENS, _HASHED_TOKENS = 1000, 2**16, 2**25
# llm.c's files begin with 256 int32, of which the first is one of these.
_HEADER_MARKS, _HEADER_BYTES = (20240520, 20240801), 1024


def token_files(pattern: Path) -> list[Path]:
    """One file, those of a folder, or those that a pattern such as train_*.bin matches."""
    if pattern.is_dir():
        paths = [p for p in pattern.iterdir() if p.suffix in SUFFIXES and p.name[0] != "."]
    else:
        paths = [pattern] if pattern.exists() else list(map(Path, glob.glob(str(pattern))))
    if not 0 < len(paths) <= _MAX_FILES:
        found = f"over {_MAX_FILES:,} files" if paths else "no .npy or .bin file"
        raise UserError(
            f"{pattern} names {found}.\nName a file, a folder, or a pattern such as train_*.bin."
        )
    return sorted(paths)


def with_held_out_files(
    files: Mapping[str, list[Path]], given: Collection[str], split_words: Mapping[str, str]
) -> dict[str, list[Path]]:
    """A folder gives each split the files that are named for it. `given` splits get no others."""

    def split_of(path: Path) -> str:
        splits = {split_words.get(word) for word in re.findall("[a-z]+", path.stem.lower())}
        return next((split for split in ("train", "test", "val") if split in splits), "train")

    found, trained = dict(files), names_of("train", files)
    held_out: set[Path] = set()
    for name in files.keys() - trained:
        found[name] = [p for p in files[name] if split_of(p) == name.split("/")[0]] or files[name]
        held_out |= {path.resolve() for path in found[name]}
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
        self._marks = [marks_of(path) for path in paths]
        self._ends = np.cumsum([len(array) // length for array in self._arrays])
        if not len(self):
            raise UserError(
                f"{paths[0]} has {len(self._arrays[0]):,} tokens, too few for a block of "
                f"{length:,}.\nLower data.max_length."
            )
        probes = [array[:: len(array) // 256 + 1] for array in self._arrays[:16]]
        probed = np.concatenate([self._arrays[0][:_PROBED_TOKENS], *probes])
        if probed.min() < 0:
            raise UserError(f"{paths[0]} has negative ids.\nCheck data.dtype.")
        self.highest = int(probed.max())
        """Of a part of the tokens, which is enough to show a wrong type."""
        self.checksum = _checksum_of(self._arrays)

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [_mapped(path, self._dtype) for path in self._paths]

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker maps the files anew, and gets no copy of them."""
        return {name: value for name, value in vars(self).items() if name != "_arrays"}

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

    def _check_unchanged(self, number: int) -> None:
        """A mapped file shows whatever is written into it. One that was only touched may stay."""
        if marks_of(self._paths[number]) == self._marks[number]:
            return
        marks = [marks_of(path) for path in self._paths]
        with suppress(UserError):
            arrays = [_mapped(path, self._dtype) for path in self._paths]
            if _checksum_of(arrays) == self.checksum:
                self._marks, self._arrays = marks, arrays
                return
        changed = next(p for p, a, b in zip(self._paths, marks, self._marks, strict=True) if a != b)
        raise UserError(
            f"{changed} has changed while the run was reading it.\nRestore it and resume the run, "
            "or start a new one."
        )

    def describe(self) -> str:
        first, *others = self._paths
        named = f"{first} and {len(others):,} more" if others else first
        tokens = sum(map(len, self._arrays))
        return f"{named}: {tokens:,} tokens, in {len(self):,} blocks of {self._length:,}."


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
    if path.suffix not in SUFFIXES:
        raise UserError(f"{path} is no .npy or .bin file.\nFor text, use data=text.")
    if path.suffix == ".bin" and not dtype:
        raise UserError(
            f"{path} does not say what type its ids have.\nAdd it, as in data.dtype=uint16."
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

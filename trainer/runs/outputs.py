"""Writing a command's output without losing a run's file or one of the user's. Imports no torch."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...general_util import RunError, UserError, file_sha256, replacing
from ...general_util.distributed.failure import explain_lack_of_room
from ...general_util.files import remove_abandoned
from .run_folder import CHECKPOINTS, MANIFEST, RECORD, RECORD_COPY, RESERVED_NAMES, WEIGHTS

WRITTEN = ".anyrank-outputs"
"""Next to outputs: their checksums, which tell them from other files, and from edited ones."""
# What transformers and peft read from a model's folder.
_MODEL_FILES = re.compile(
    r"(adapter_|base_|generation_|tokenizer_)?config\.json|additional_chat_templates/.*\.jinja"
    r"|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(tokenizer|added_tokens|special_tokens_map|vocab)\.json|chat_template\.(jinja|json)"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model"
)
# peft's card and anyrank's recipes, which would describe an earlier export.
_DESCRIPTIONS = ("README.md", "columns.json", "images.json")


def check_named_file(path: Path, *inputs: Path) -> None:
    """The user has named this file, so it may be replaced, unless it belongs to a run."""
    if path.resolve() in map(Path.resolve, inputs) or (path.exists() and not path.is_file()):
        raise UserError(f"--output {path} is the input, a folder or a device.\nName another file.")
    _check_outside_runs(path)
    with _explaining_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def check_csv_file(path: Path, *inputs: Path) -> None:
    check_named_file(path, *inputs)
    if re.fullmatch(r"(?i)\.(xls\w?|ods|parquet|pq|(nd)?jsonl?|tsv|np[yz]|gz|zip)", path.suffix):
        raise UserError(f"--output is written as CSV, not as {path.suffix}.\nName a .csv file.")


def check_folder(folder: Path, *names: str) -> None:
    """anyrank names these files, so it replaces only what it has written itself."""
    for path in (folder / name for name in names):
        _check_outside_runs(path)
        if os.path.lexists(path) and not _is_unedited_output(path):
            raise UserError(
                f"{path} exists, and is not as anyrank wrote it, so it is not replaced.\n"
                "Move it away, or choose another folder with --output."
            )


def check_model_folder(folder: Path) -> None:
    """Which files a library will write is known only afterwards, but not in a run's folder."""
    if folder.is_file():
        raise UserError(f"--output {folder} is a file.\nName a folder.")
    _check_outside_runs(folder / WEIGHTS)


@contextmanager
def writing(path: Path, *, is_named: bool = False) -> Iterator[Path]:
    """As `replacing`, for an output that has been checked."""
    with _explaining_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            yield scratch
            if not is_named or any(map(_is_run, path.resolve().parents)):
                note_written(path, scratch)


@contextmanager
def writing_model_folder(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder. If the block succeeds, its files replace the model in `folder`."""
    with _explaining_errors(folder):
        (place := folder if folder.is_dir() else folder.parent).mkdir(parents=True, exist_ok=True)
        remove_abandoned(place)
        with tempfile.TemporaryDirectory(prefix=f".partial-{os.getpid()}-", dir=place) as temporary:
            yield (scratch := Path(temporary))
            names = [str(p.relative_to(scratch)) for p in sorted(scratch.rglob("*")) if p.is_file()]
            paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
            earlier = [*filter(_MODEL_FILES.fullmatch, (str(p.relative_to(folder)) for p in paths))]
            check_folder(folder, *names, *earlier)
            for name in {*earlier, *_DESCRIPTIONS} - {*names}:
                remove_earlier(folder / name)
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                note_written(folder / name, scratch / name)
                (scratch / name).replace(folder / name)


def remove_earlier(path: Path) -> None:
    """Only if it is as anyrank wrote it."""
    if _is_unedited_output(path):
        path.unlink()


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (no_room := explain_lack_of_room(error)) and not isinstance(error, RunError):
            cause = no_room[0].rpartition(": ")[2]
            raise RunError(f"cannot write {path}: {cause}\n{no_room[1]}") from error
        if isinstance(error, OSError):
            cause = error.strerror or str(error)
            raise UserError(f"cannot write {path}: {cause}.\nChoose another --output.") from error
        raise


def note_written(path: Path, content: Path) -> None:
    """Before `content` becomes `path`, so that a kill between the two leaves both files known."""
    # Appended, since two commands may write here at once.
    with (path.parent / WRITTEN).open("a", encoding="ascii") as file:
        file.write(f"{file_sha256(content)} {json.dumps(path.name)}\n")


def _is_unedited_output(path: Path) -> bool:
    if not ((listing := path.parent / WRITTEN).is_file() and path.is_file()):
        return False
    return f"{file_sha256(path)} {json.dumps(path.name)}\n".encode() in listing.read_bytes()


def _check_outside_runs(path: Path) -> None:
    """Neither the name may lie in one, nor what it links to."""
    for place in (path.parent.resolve() / path.name, path.resolve()):
        is_sweeps = place.name == "multirun.yaml" and place.exists()
        if run := place.parent if is_sweeps else next(filter(_is_run, place.parents), None):
            first = place.relative_to(run).parts[0]
            is_reserved = first in RESERVED_NAMES or re.fullmatch(r"code-[\da-f]{12}", first)
            if is_reserved or (os.path.lexists(place) and not _is_unedited_output(place)):
                raise UserError(
                    f"cannot write {path}: it is part of the run in {run}.\n"
                    "Choose another --output."
                )


def _is_run(folder: Path) -> bool:
    """Or a checkpoint that was copied out of one. Other programs have a run.json too."""
    with suppress(OSError):
        has_tensors = (folder / MANIFEST).exists() and any(folder.glob("tensors-*"))
        has_checkpoints = any((folder / CHECKPOINTS).glob(f"step-*/{MANIFEST}"))
        if has_tensors or has_checkpoints or (folder / RECORD_COPY).exists():
            return True
        return (folder / RECORD).is_file() and b'"format_version"' in (folder / RECORD).read_bytes()
    return False

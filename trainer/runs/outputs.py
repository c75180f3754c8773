"""Writing a command's output without losing a run's file or one of the user's. Imports no torch."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...general_util.distributed.failure import explain_lack_of_room
from ...general_util.errors import RunError, UserError
from ...general_util.files import file_sha256, remove_abandoned, replacing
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
_DESCRIPTIONS = {"README.md", "columns.json", "images.json"}


def check_named_file(path: Path, *inputs: Path) -> None:
    """The user has named this file, so it may be replaced, unless it belongs to a run."""
    if any(_real(path) == _real(source) for source in inputs):
        raise UserError(f"--output {path} is the input.\nName another file.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"--output {path} is a folder or a device.\nName a file.")
    _check_outside_runs(path)
    _make_writable(path.parent, path)


def check_csv_file(path: Path, *inputs: Path) -> None:
    _check_outside_runs(path)
    if re.fullmatch(r"(?i)\.(xls\w?|ods|parquet|pq|(nd)?jsonl?|tsv|np[yz]|gz|zip)", path.suffix):
        raise UserError(f"--output is written as CSV, not as {path.suffix}.\nName a .csv file.")
    check_named_file(path, *inputs)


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
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise UserError(f"--output {folder} is a file.\nName a folder.")
    _check_outside_runs(folder / WEIGHTS)
    _make_writable(folder if folder.is_dir() else folder.parent, folder)


@contextmanager
def writing(path: Path, *, is_named: bool = False) -> Iterator[Path]:
    """As `replacing`, for an output that has been checked."""
    with _explaining_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            yield scratch
            if not is_named or _run_around(path):
                note_written(path, scratch)


@contextmanager
def writing_model_folder(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder. If the block succeeds, its files replace the model in `folder`."""
    place = folder if folder.is_dir() else folder.parent
    remove_abandoned(place)
    with (
        _explaining_errors(folder),
        tempfile.TemporaryDirectory(prefix=f".partial-{os.getpid()}-", dir=place) as temporary,
    ):
        yield (scratch := Path(temporary))
        names = [str(p.relative_to(scratch)) for p in sorted(scratch.rglob("*")) if p.is_file()]
        paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
        present = [str(path.relative_to(folder)) for path in paths]
        earlier = [name for name in present if _MODEL_FILES.fullmatch(name) and name not in names]
        check_folder(folder, *names, *earlier)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            note_written(folder / name, scratch / name)
        for name in earlier:
            (folder / name).unlink()
        for name in _DESCRIPTIONS - {*names}:
            remove_earlier(folder / name)
        for name in names:
            (scratch / name).replace(folder / name)


def remove_earlier(path: Path) -> None:
    """Only if it is as anyrank wrote it."""
    if _is_unedited_output(path):
        path.unlink()


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        if no_room := explain_lack_of_room(error):
            cause = no_room[0].rpartition(": ")[2]
            raise RunError(f"cannot write {path}: {cause}\n{no_room[1]}") from error
        if isinstance(error, OSError):
            cause = error.strerror or str(error)
            raise UserError(f"cannot write {path}: {cause}.\nChoose another --output.") from error
        raise


def note_written(path: Path, content: Path) -> None:
    """Before `content` becomes `path`, so that a kill between the two leaves both files known."""
    if not _is_unedited_output(path, content):
        # Appended, since two commands may write here at once.
        with (path.parent / WRITTEN).open("a", encoding="ascii") as file:
            file.write(f"{_line_for(path, content)}\n")


def _line_for(path: Path, content: Path) -> str:
    return f"{file_sha256(content)} {json.dumps(path.name)}"


def _is_unedited_output(path: Path, content: Path | None = None) -> bool:
    """`content` is the file that is about to become `path`."""
    listing, content = path.parent / WRITTEN, content or path
    with suppress(OSError, ValueError):
        if listing.is_file() and content.is_file():
            return _line_for(path, content) in listing.read_text(encoding="ascii").splitlines()
    return False


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _check_outside_runs(path: Path) -> None:
    for place in dict.fromkeys((_real(path.parent) / path.name, _real(path))):
        if not (run := _run_around(place)):
            continue
        first = place.relative_to(run).parts[0]
        is_reserved = first in RESERVED_NAMES or re.fullmatch(r"code-[\da-f]{12}", first)
        if is_reserved or (os.path.lexists(place) and not _is_unedited_output(place)):
            raise UserError(
                f"cannot write {path}: it is part of the run in {run}.\nChoose another --output."
            )


def _run_around(path: Path) -> Path | None:
    """The run, or the checkpoint that was copied out of one, in whose folder the path lies."""
    folders = (_real(path.parent) / path.name).parents
    if path.name == "multirun.yaml" and os.path.exists(path):
        return folders[0]
    return next(filter(_is_run, folders), None)


def _is_run(folder: Path) -> bool:
    """Other programs have a run.json too, and a run's may be damaged."""
    with suppress(OSError):
        if any((folder / CHECKPOINTS).glob(f"step-*/{MANIFEST}")):
            return True
        for name in (RECORD, RECORD_COPY, MANIFEST):
            if (folder / name).is_file() and (name != MANIFEST or any(folder.glob("tensors-*"))):
                with suppress(OSError), (folder / name).open("rb") as file:
                    if b'"format_version"' in file.read(4096):
                        return True
    return False


def _make_writable(folder: Path, output: Path) -> None:
    with _explaining_errors(output):
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "Permission denied")

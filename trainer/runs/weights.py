"""Files of weights, and the one way to load them: for init_from, resuming, teachers and commands.

State of any other shape is stored without pickles, through `encode` and `checkpoint.decode`.
"""

import base64
import json
import os
import pickle
import shlex
import zipfile
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file, save, save_file
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from ...general_util import RunError, UserError, file_sha256, log, replacing
from ...general_util.distributed.world import World
from ...general_util.tensors import cpu_copy, dense_parts, is_dense, is_sparse
from .checkpoint import (
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_path,
    decode,
    newest_usable,
    open_checkpoint,
)
from .pinning import some_of
from .progress import Progress
from .run_folder import EMA_WEIGHTS, MANIFEST, STATE, WEIGHTS, resume_command
from .stored_run import StoredRun, find_run, open_run

Entry = tuple[str, Any]
Source = Path | StoredRun | Checkpoint
_EXTRA_STATE, _NESTED = "extra_state", "$nested/"
_MAX_TEXT_BYTES = 2**16  # safetensors limits the metadata to 100 MB.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_STATE_KEYS = ("task/", "state/model", "state/task")
"""What the keys begin with of the entries that using a model needs, apart from its weights."""
_LISTED = 8
_SAVE_PLAINLY = "Save the weights alone, with torch.save(model.state_dict(), FILE)."


def encode(value: Any, name: str, store: Callable[[Tensor], Any]) -> Any:
    """State that is no single tensor, such as a callback's, as JSON.

    `store` takes each tensor, and returns the JSON that `decode` will find it by.
    """
    visit = partial(encode, name=name, store=store)

    def tagged(kind: str, content: Any) -> dict[str, Any]:
        return {"$type": kind, "content": content}

    if is_sparse(value):
        layout = "sparse" if value.is_sparse else str(value.layout).removeprefix("torch.")
        layout = "coalesced" if value.is_sparse and value.is_coalesced() else layout
        return tagged(layout, visit([*dense_parts(value.detach()), list(value.shape)]))
    if isinstance(value, Tensor):
        return tagged("tensor", store(value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return tagged("array", store(torch.from_numpy(value.copy())))
    if isinstance(value, np.generic):
        return visit(value.item())
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping) and all(type(key) is str and key != "$type" for key in value):
        return {key: visit(item) for key, item in value.items()}
    if isinstance(value, Mapping):
        return tagged("dict", [[visit(key), visit(item)] for key, item in value.items()])
    if type(value) is deque:
        return tagged("deque", [visit(list(value)), value.maxlen])
    if type(value) in (list, tuple, set):
        items = [visit(item) for item in value]
        return items if type(value) is list else tagged(type(value).__name__, items)
    raise UserError(
        f"cannot save {name}: it holds a {type(value).__name__}, and a run folder holds no "
        "pickles.\nUse tensors, arrays, numbers and text, in dicts, lists, tuples and sets."
    )


def standalone(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies only what safetensors cannot take as it is: tied weights and views."""
    result, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes:
            tensor = tensor.clone()
        seen.add(tensor.untyped_storage().data_ptr())
        result[name] = tensor
    return result


def save_tensors(tensors: Mapping[str, Tensor], path: Path, **metadata: str) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(standalone(tensors), path, metadata={"format": "pt", **metadata})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)  # safetensors makes its files private, whatever the umask.


def write_weights(entries: Iterable[Entry], path: Path) -> None:
    """What is no dense tensor goes into the metadata, but for its large tensors.

    So the file's tensors are mostly the model's own.
    """
    tensors, others = dict[str, Tensor](), {}

    def store(tensor: Tensor) -> str:
        if tensor.nbytes <= _MAX_TEXT_BYTES:
            return base64.b64encode(save(standalone({"tensor": tensor}))).decode()
        tensors[key := f"{_NESTED}{len(tensors)}"] = tensor.detach().cpu()
        return key

    for key, value in entries:
        name = key.removeprefix("model/")
        if isinstance(value, Tensor) and not is_sparse(value):
            tensors[name] = value.detach().cpu()
        else:
            others[name] = encode(value, name, store)
    with replacing(path) as scratch:
        save_tensors(tensors, scratch, **({_EXTRA_STATE: json.dumps(others)} if others else {}))


def write_final_weights(
    model: nn.Module, run: Path, step: int, progress: Progress
) -> tuple[dict[str, str], dict[str, float]]:
    """From the checkpoint of `step`. Returns the files' checksums, and that step's evaluation."""
    is_last = step == progress.step  # That one has just been written or verified.
    try:
        checkpoint = open_checkpoint(checkpoint_path(run, step), verifies_tensors=not is_last)
    except DamagedCheckpoint as error:
        raise RunError(
            f"the run cannot end with its best weights, since {error}\n"
            f"End it with the last ones: {resume_command(run)} trainer.final_weights=last"
        ) from error
    files = {WEIGHTS: dict(checkpoint.entries(weights=True)), STATE: Weights(checkpoint).state()}
    if averages := dict(checkpoint.entries(weights=False, only=("ema/",))):
        # A tied weight has one average, under its first name.
        first_names = {parameter: name for name, parameter in model.named_parameters()}
        rest = {} if hasattr(model, "peft_config") else files[WEIGHTS]  # A base is stored once.
        files[EMA_WEIGHTS] = rest | {
            f"model/{name}": averages[key]
            for name, value in model.state_dict(keep_vars=True).items()
            if isinstance(value, nn.Parameter) and (key := f"ema/{first_names[value]}") in averages
        }
    names = [name for name in files if files[name] or name == WEIGHTS]
    for name in names:
        write_weights(files[name].items(), run / name)
    metrics = progress.metrics if is_last else checkpoint.progress["metrics"]
    return {name: file_sha256(run / name) for name in names}, metrics


def read_weights(path: Path) -> dict[str, Any]:
    """From a .safetensors file, or a file of torch.save. No code in it is run."""
    try:
        if path.suffix == ".safetensors":
            content: Any = read_safetensors(path)
        else:
            foreign = get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
            with safe_globals([(_Ignored, name) for name in foreign]):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        is_code = isinstance(error, pickle.UnpicklingError)
        cause = "it is not a plain state dict, and loading it could run code" if is_code else error
        raise UserError(f"cannot read weights from {path}: {cause}.\n{_SAVE_PLAINLY}") from error
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    entries = content.items() if isinstance(content, Mapping) else [(type(content).__name__, None)]
    for name, value in entries:
        if not isinstance(value, Tensor) and not str(name).endswith("_extra_state"):
            raise UserError(f"{path} is not a plain state dict: it holds {name}.\n{_SAVE_PLAINLY}")
    return dict(content)


def read_safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, framework="pt") as file:
        others = json.loads((file.metadata() or {}).get(_EXTRA_STATE, "{}"))
    tensors = load_file(path)

    def fetch(text: str) -> Tensor:
        return tensors.pop(text) if text in tensors else load(base64.b64decode(text))["tensor"]

    others = {name: decode(value, fetch) for name, value in others.items()}
    return tensors | others


class _Ignored:
    """Stands in for each class in a checkpoint's other entries, such as argparse's Namespace."""

    def __init__(self, *_: Any) -> None:
        pass

    __setstate__ = __init__


@dataclass(frozen=True)
class Weights:
    """Found and verified, but not yet read."""

    stored_in: Checkpoint | Path
    run: StoredRun | None = None
    """The finished run that the file belongs to, if any."""

    def entries(self, model: nn.Module) -> Iterator[Entry]:
        """Under the model's names. The tensors may be mappings of the files."""
        if isinstance(self.stored_in, Checkpoint):
            for key, value in self.stored_in.entries(weights=True):
                yield key.removeprefix("model/"), value
        else:
            weights, base = read_weights(self.stored_in), self.stored_in.with_name(WEIGHTS)
            lacks_base = self.stored_in.name == EMA_WEIGHTS and hasattr(model, "peft_config")
            if lacks_base and base.exists():
                base = _final_file(self.run, WEIGHTS) if self.run else base
                weights = read_weights(base) | weights
            yield from (weights if self.run else _under_model_names(weights, model)).items()

    def entries_from_rank_0(self, model: nn.Module, world: World) -> Iterator[Entry]:
        # Each is copied, since a view would be sent with all that it is a view of.
        copies = ({name: cpu_copy(value)} for name, value in self.entries(model))
        return world.broadcast_items(copies if world.rank == 0 else ())

    def all_ranks_can_map(self, world: World) -> bool:
        """Collective. A shared disk shows a file's number and times alike to all nodes."""
        stored, view = self.stored_in, None
        files = list(stored.files) if isinstance(stored, Checkpoint) else [stored]
        with suppress(OSError):
            view = tuple((s.st_ino, s.st_size, s.st_mtime_ns) for s in map(Path.stat, files))
        is_shared = set(world.gather(view)) == {view} and view is not None
        return is_shared and all(file.suffix == ".safetensors" for file in files)

    def state(self) -> dict[str, Any]:
        """What goes with the weights, by the keys of state.safetensors."""
        if isinstance(self.stored_in, Checkpoint):
            return dict(flattened(self.stored_in.entries(weights=False, only=_STATE_KEYS)))
        if (run := self.run) and (
            STATE in run.stored.checksums or (run.is_recovered and (run.path / STATE).exists())
        ):
            return read_safetensors(_final_file(run, STATE))
        return {}


def open_weights(source: Source, which: str | None = None) -> Weights:
    """`source` is a file of weights, a checkpoint or a run, or the folder of one of those.

    `which` chooses among a run's: final, ema, last, best, or a checkpoint's folder. Without it,
    a run is taken as far as it has come.
    """
    if isinstance(source, Path) and (source / MANIFEST).exists():
        return Weights(open_checkpoint(source))
    if isinstance(source, Checkpoint):
        return Weights(source)
    if isinstance(source, Path) and not source.is_dir():
        owner = find_run(source.parent)
        is_final = owner and owner.status == "finished" and source.name in owner.stored.checksums
        return Weights(_final_file(owner, source.name) if owner and is_final else source)
    run = open_run(source) if isinstance(source, Path) else source
    which = which or ("final" if run.status == "finished" else "last")
    if which == "ema" and not run.config["trainer"].get("ema"):
        raise UserError(f"{run.path} kept no average of its weights.\nThat needs trainer.ema.")
    if which in ("final", "ema"):
        return Weights(_final_file(run, WEIGHTS if which == "final" else EMA_WEIGHTS), run)
    has_chosen = run.stored.best_step or run.stored.optimized_metric  # That needs a val split.
    if which == "last" or (which == "best" and not has_chosen):
        if not (checkpoint := newest_usable(run.path, run.stored.checkpoint_step)):
            raise UserError(
                f"{run.path} has no checkpoint.\nGo on with: {resume_command(run.path)}"
            )
        log.info(f"Taking the weights of {checkpoint.path}")
        return Weights(checkpoint)
    path = checkpoint_path(run.path, run.stored.best_step or 0) if which == "best" else Path(which)
    if not (path / MANIFEST).exists():
        raise UserError(
            f"{run.path} has no checkpoint for the weights {which}.\n"
            "Give final, best, last, ema or a checkpoint's folder."
        )
    return Weights(open_checkpoint(path))


def open_weights_for_all(world: World, source: Source, which: str | None = None) -> Weights:
    """Collective: rank 0 opens them, since nodes need not share a disk."""
    return world.from_rank_0(lambda: open_weights(source, which))


def _final_file(run: StoredRun, name: str) -> Path:
    if run.status != "finished":
        raise UserError(
            f"{run.path} has not finished, so it has no final weights.\n"
            "Take its last checkpoint's with --weights last, or finish it with anyrank resume."
        )
    if not run.is_intact(name):
        raise UserError(
            f"{run.path / name} is missing or damaged.\n"
            f"Write it again from the last checkpoint with: {resume_command(run.path)}"
        )
    return run.path / name


def flattened(entries: Iterable[Entry]) -> Iterator[Entry]:
    """A checkpoint's entries as state.safetensors has them. Modes are of no use after training."""
    for key, value in entries:
        if key in ("state/model", "state/task"):
            kept = (name for name in value[0] if not name.endswith("/training"))
            yield from ((f"{key}/{name}", value[0][name]) for name in kept)
        elif key.startswith(_STATE_KEYS):
            yield key, value


def detach_from_files(model: nn.Module, keeps: Container[Tensor] = frozenset()) -> None:
    """Copy into memory what `from_pretrained` has left as mappings of its files.

    Those change when the file is overwritten, even where they have been written to since.
    """
    for part in (module for module in model.modules() if hasattr(module, "from_pretrained")):
        for tensor in filter(is_dense, (*part.parameters(), *part.buffers())):
            if tensor.is_cpu and tensor not in keeps and not tensor.untyped_storage().resizable():
                tensor.data = tensor.data.clone()


def load_weights(
    model: nn.Module,
    entries: Iterable[Entry],
    source: Path,
    skip: Sequence[str] | None = None,
    take: Callable[[Tensor, Tensor], bool] | None = None,
) -> None:
    """Fill the model one tensor at a time, strictly. `skip` is init_skip, for initial weights.

    `take` may give a parameter its value in another way than by copying, and says if it has.
    """
    if not take:
        detach_from_files(model)
    state = model.state_dict(keep_vars=True)
    plain = {id(t) for t in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(t)}
    unset = {  # The buffers that are registered as None, and filled in training.
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is None and not name.endswith(_STATISTICS)
    }
    problems, used, loaded, for_torch = dict[str, str](), set[str](), set[int](), {}

    def is_skipped(name: str) -> bool:
        matching = {pattern for pattern in skip or () if fnmatchcase(name, pattern)}
        used.update(matching)
        return bool(matching)

    waiting = {name: value for name, value in state.items() if not is_skipped(name)}
    for name, value in (entry for entry in entries if not is_skipped(entry[0])):
        if name in unset:
            owner, _, buffer = name.rpartition(".")
            setattr(model.get_submodule(owner), buffer, value.clone())
        elif name not in waiting:
            problems[name] = f"the model has no {name}"
        elif id(target := waiting.pop(name)) in plain and target.shape == value.shape:
            if skip is not None and id(target) in loaded and not target.equal(value.to(target)):
                problems[name] = f"{name} is tied to another weight here, and differs from it there"
            if is_sparse(target) and target.layout == value.layout:
                with torch.no_grad():  # A detached sparse tensor has entries of its own.
                    target.resize_as_sparse_(value).copy_(value)
            elif not (take and isinstance(target, nn.Parameter) and take(target, value)):
                target.detach().copy_(value)
            loaded.add(id(target))
        else:
            # A module may keep what it is given, and the mapped file may change later.
            for_torch[name] = cpu_copy(value)
    # Extra state, lazy layers, and modules that resize or convert what they load.
    try:
        if for_torch:
            model.load_state_dict(for_torch, strict=False)
    except RuntimeError:
        resized = {
            name: f"{name} is {list(value.shape)} there and {list(state[name].shape)} here"
            for name, value in for_torch.items()
            if id(state[name]) in plain and state[name].shape != value.shape
        }
        if not resized:
            raise
        problems |= resized
    for name, value in waiting.items():
        # Files often leave out a tied weight's second name, BatchNorm's counter and extra state.
        if id(value) not in loaded and not name.endswith(("num_batches_tracked", "_extra_state")):
            problems[name] = f"{name} is missing"
    if unused := [pattern for pattern in skip or () if pattern not in used]:
        raise UserError(
            f"init_skip has the pattern {unused[0]}, which matches no name in the model or in "
            f"{source}.\nFor a whole module, write NAME.*"
        )
    if problems:
        raise _mismatch(problems, source, skip)


def _mismatch(problems: dict[str, str], source: Path, skip: Sequence[str] | None) -> UserError:
    listed = some_of(list(problems.values()), _LISTED)
    advice = "Choose the model, and the data, that they were trained with."
    if any(".lora_" in name for name in problems):
        advice = "To change model.lora, set model.path to the run's whole huggingface export."
    patterns = dict.fromkeys(f"{n.rpartition('.')[0]}.*" if "." in n else n for n in problems)
    if skip is not None and len(patterns) <= _LISTED:
        override = f"init_skip={json.dumps([*skip, *patterns], separators=(',', ':'))}"
        advice = f"To leave these at their initial values, add {shlex.quote(override)}"
    return UserError(f"the weights in {source} do not fit the model: {listed}.\n{advice}")


def _under_model_names(weights: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Without the prefix that all names share, such as DDP's `module.` or a wrapper's `net.`."""
    names = set(model.state_dict())
    if not any("_orig_mod." in name for name in names):  # torch.compile adds it at any depth.
        weights = {name.replace("_orig_mod.", ""): value for name, value in weights.items()}
    shared = os.path.commonprefix(list(weights))  # noqa: RUF071 (these are no paths)
    cuts = [0, *(place + 1 for place, letter in enumerate(shared) if letter == ".")]
    cut = max(cuts, key=lambda cut: sum(name[cut:] in names for name in weights))
    return {name[cut:]: value for name, value in weights.items()}

"""Reading and writing a plain model's weights."""

import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ...general_util.errors import UserError
from ...general_util.files import replacing

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Copies only what safetensors cannot take as it is: tied weights and views."""
    standalone, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes:
            tensor = tensor.clone()
        seen.add(tensor.untyped_storage().data_ptr())
        standalone[name] = tensor
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(standalone, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)  # safetensors makes its files private, whatever the umask.


def write_weights(entries: Iterable[tuple[str, Any]], path: Path | None) -> None:
    """Run through the entries on every rank, and write them where there is a path."""
    tensors = {
        key.removeprefix("model/"): value.detach().cpu()
        for key, value in entries
        if path and isinstance(value, Tensor)
    }
    if path:
        with replacing(path) as scratch:
            save_tensors(tensors, scratch)


def read_weights(path: Path) -> dict[str, Tensor]:
    """From a .safetensors file, or a PyTorch state dict, which runs no code."""
    try:
        if path.suffix == ".safetensors":
            content: Any = load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is not a plain state dict, and loading it could run code.\n"
            "Save the weights alone, with torch.save(model.state_dict(), FILE)."
        ) from error
    except Exception as error:
        raise UserError(f"cannot read weights from {path}: {error}") from error
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not all(isinstance(v, Tensor) for v in content.values()):
        raise UserError(f"{path} does not map names to tensors.\nSave model.state_dict().")
    return dict(content)


def load_weights(model: nn.Module, entries: Iterable[tuple[str, Any]], source: Path) -> None:
    """Fill the model one tensor at a time, strictly."""
    waiting, problems = model.state_dict(), []
    # Buffers that are registered as None, and filled in training.
    buffers = ((p, n, b) for p, m in model.named_modules() for n, b in m._buffers.items())
    unset = {f"{path}.{name}".lstrip(".") for path, name, buffer in buffers if buffer is None}
    unset = {name for name in unset if not name.endswith(_STATISTICS)}
    for name, value in entries:
        while name not in waiting and name.startswith(_WRAPPER_PREFIXES):
            name = name.partition(".")[2]
        if name in unset:
            owner, _, buffer = name.rpartition(".")
            setattr(model.get_submodule(owner), buffer, value.clone())
        elif name not in waiting:
            problems.append(f"the model has no {name}")
        elif name.endswith("_extra_state"):
            del waiting[name]
            model.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
        elif (own := waiting.pop(name)).shape != value.shape:
            problems.append(f"{name} is {list(value.shape)} there and {list(own.shape)} here")
        else:
            own.copy_(value)
    # Older state dicts lack BatchNorm's counter, and the weights file holds tensors alone.
    optional = ("num_batches_tracked", "_extra_state")
    problems += [f"{name} is missing" for name in waiting if not name.endswith(optional)]
    if problems:
        more = f", and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise UserError(
            f"the weights in {source} do not fit the model: {'; '.join(problems[:4])}{more}.\n"
            "Choose the model, and the data, that they were trained with."
        )

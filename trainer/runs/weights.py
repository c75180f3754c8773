"""Files of weights, and state of any shape without pickles."""

import base64
import json
import pickle
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file, save, save_file
from torch import Tensor

from ...general_util.errors import UserError
from ...general_util.files import replacing
from ...general_util.tensors import dense_parts, is_sparse

_TAG = "$type"
_EXTRA_STATE, _NESTED = "extra_state", "$nested/"
_MAX_TEXT_BYTES = 2**16  # safetensors limits the metadata to 100 MB.


def encode(value: Any, name: str, store: Callable[[Tensor], Any]) -> Any:
    """State that is no single tensor, such as a callback's, as JSON.

    `store` takes each tensor, and returns the JSON that `decode` will find it by.
    """

    def tagged(kind: str, content: Any) -> dict[str, Any]:
        return {_TAG: kind, "content": content}

    def visit(value: Any) -> Any:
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
        if isinstance(value, Mapping) and all(type(key) is str and key != _TAG for key in value):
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

    return visit(value)


def decode(value: Any, fetch: Callable[[Any], Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(item, fetch) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: decode(item, fetch) for key, item in value.items()}
    kind, content = value[_TAG], value["content"]
    if kind in ("tensor", "array"):
        return fetch(content) if kind == "tensor" else fetch(content).numpy()
    if kind == "deque":
        return deque(*decode(content, fetch))
    if kind in ("sparse", "coalesced"):
        parts = decode(content, fetch)
        return torch.sparse_coo_tensor(*parts, check_invariants=True, is_coalesced=kind != "sparse")
    if kind.startswith("sparse_"):
        parts, layout = decode(content, fetch), getattr(torch, kind)
        return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=True)
    return {"dict": dict, "tuple": tuple, "set": set}[kind](decode(content, fetch))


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


def write_weights(entries: Iterable[tuple[str, Any]], path: Path | None) -> None:
    """Run through the entries on every rank, and write them where there is a path.

    What is no dense tensor goes into the metadata, but for its large tensors. So the file's
    tensors are mostly the model's own.
    """
    tensors: dict[str, Tensor] = {}
    others = {}

    def store(tensor: Tensor) -> str:
        if tensor.nbytes <= _MAX_TEXT_BYTES:
            return base64.b64encode(save(standalone({"tensor": tensor}))).decode()
        tensors[key := f"{_NESTED}{len(tensors)}"] = tensor.detach().cpu()
        return key

    for key, value in entries:
        name = key.removeprefix("model/")
        if path and isinstance(value, Tensor) and not is_sparse(value):
            tensors[name] = value.detach().cpu()
        elif path:
            others[name] = encode(value, name, store)
    if path:
        with replacing(path) as scratch:
            save_tensors(tensors, scratch, **({_EXTRA_STATE: json.dumps(others)} if others else {}))


def read_weights(path: Path) -> dict[str, Any]:
    """From a .safetensors file, or a file of torch.save. No code in it is run."""
    try:
        content = read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
    except pickle.UnpicklingError:
        content = None
    except Exception as error:
        raise UserError(f"cannot read weights from {path}: {error}") from error
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping):
        raise UserError(
            f"{path} is not a plain state dict, and loading it could run code.\n"
            "Save the weights alone, with torch.save(model.state_dict(), FILE)."
        )
    for name, value in content.items():
        if not isinstance(value, Tensor) and not str(name).endswith("_extra_state"):
            raise UserError(
                f"{path} does not map names to tensors: it has the entry {name}.\nSave "
                "model.state_dict() alone, or under the key state_dict, model or model_state_dict."
            )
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

    def __setstate__(self, _: Any) -> None:
        pass


def _read_pickle(path: Path) -> Any:
    foreign = []
    if zipfile.is_zipfile(path):
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_Ignored, name) for name in foreign]):
        return torch.load(path, map_location="cpu", weights_only=True)

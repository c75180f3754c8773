"""State that is no single tensor, such as a callback's, as JSON with its tensors set apart."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...general_util.errors import UserError
from ...general_util.tensors import dense_parts, is_sparse

_TAG = "$type"


def encode(value: Any, name: str, store: Callable[[Tensor], Any]) -> Any:
    """`store` takes each tensor, and returns the JSON that `decode` will find it by."""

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

"""Samples as one tensor of bytes, which goes to another process whole.

torch pickles a tensor slowly, and a view with all that it is a view of. So tensors of one type
and shape travel as one array, beside a pickle of the rest.
"""

import io
import pickle
from typing import Any

import torch
from torch import Tensor


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.kinds: dict[tuple[torch.dtype, torch.Size], tuple[int, list[Tensor]]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not Tensor or value.layout != torch.strided:
            return None
        if value.requires_grad or not value.is_cpu:
            return None
        number, tensors = self.kinds.setdefault((value.dtype, value.shape), (len(self.kinds), []))
        tensors.append(value)
        return number


class _Unpacker(pickle.Unpickler):
    def __init__(self, rest: bytes, stacks: list[Tensor]) -> None:
        super().__init__(io.BytesIO(rest))
        self._kinds = [iter(stack.unbind()) for stack in stacks]

    def persistent_load(self, number: int) -> Tensor:
        return next(self._kinds[number])


def pack(value: Any) -> Tensor:
    packer = _Packer(rest := io.BytesIO())
    packer.dump(value)
    stacks = [torch.stack(tensors) for _, tensors in packer.kinds.values()]
    arrays = [own if own.dtype == torch.bfloat16 else own.numpy(force=True) for own in stacks]
    content = pickle.dumps((rest.getvalue(), arrays), pickle.HIGHEST_PROTOCOL)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def unpack(packed: Tensor) -> Any:
    rest, arrays = pickle.loads(packed.numpy().data)
    return _Unpacker(rest, [torch.as_tensor(own) for own in arrays]).load()

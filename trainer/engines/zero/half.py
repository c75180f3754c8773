"""ZeRO 3 in half precision: half the bytes are gathered, and no rounded copy outlasts its layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ....general_util.tensors import tensors_in
from ..model.modules import is_product, weights_for_half


class HalfGathering:
    def __init__(self, model: nn.Module, zero: Any, dtype: torch.dtype) -> None:
        self._dtype, self._is_training = dtype, False
        # The smallest parameters stay whole in any case, and evaluation would find them rounded.
        places = [(m, n) for m, n in weights_for_half(model) if not getattr(m, n).ds_persist]
        self._parameters = {getattr(module, name) for module, name in places}
        zero.get_param_comm_dtype = lambda _: torch.float32  # That of the gradients.
        for module, name in places:
            # DeepSpeed's own linear function keeps no copy. A stored type is a class's property.
            is_known = type(module).__module__.startswith(("torch.nn.", "transformers."))
            keeps_copy = is_known and is_product(module) and not isinstance(module, nn.Linear)
            if keeps_copy and name == "weight" and not hasattr(type(module), name):
                module.register_forward_pre_hook(self._round_weight)
                module.register_forward_hook(self._free_weight, prepend=True, always_call=True)

    @contextmanager
    def training(self) -> Iterator[None]:
        was_cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # It would hold each weight's copy to the end.
        self._is_training = True
        for parameter in self._parameters:
            parameter.comm_dtype = self._dtype
        try:
            yield
        finally:
            for parameter in self._parameters:
                del parameter.comm_dtype
            self._is_training = False
            torch.set_autocast_cache_enabled(was_cached)

    def _round_weight(self, module: Any, _inputs: Any) -> None:
        is_recomputed = torch._C._current_graph_task_id() != -1
        is_rounded = torch.is_autocast_enabled(module.weight.device.type)
        if self._is_training and is_rounded and not is_recomputed:
            vars(module)["weight"] = module.weight.to(self._dtype)

    def _free_weight(self, module: Any, _inputs: Any, outputs: Any) -> None:
        """Autograd holds the copy, whose memory comes back when ZeRO has gathered the weight."""
        if (rounded := vars(module).pop("weight", None)) is None:
            return
        storage, values = rounded.untyped_storage(), rounded.data
        nbytes = storage.nbytes()

        def refill(_gradient: Tensor) -> None:
            if not storage.nbytes():
                storage.resize_(nbytes)
                values.copy_(module.weight.data)

        for output in tensors_in(outputs):
            if output.requires_grad:
                output.register_hook(refill)
        storage.resize_(0)

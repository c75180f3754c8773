"""The types that FSDP gathers weights in.

torch's MixedPrecisionPolicy fixes one type for all parameters and passes. Here evaluation, checks
and callbacks get the fp32 masters, and so do norms. Gradients are always reduced in fp32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .inputs import EngineInputs
from .model.modules import weights_for_half
from .precision import AUTOCAST_TYPES
from .task_step import TaskStep

Place = tuple[nn.Module, str]


class GatheredTypes:
    def __init__(self, step: TaskStep, inputs: EngineInputs, device: torch.device) -> None:
        """Before the model is sharded."""
        self.of_pass: torch.dtype | None = None
        """Autocast's type in the present pass through the task, or None."""
        self._device, learner = device.type, step.with_task()
        self._stored: dict[Place, torch.dtype] = {}
        for name, dtype in inputs.stored_types.items():
            path, _, own_name = name.rpartition(".")
            self._stored[learner.get_submodule(path) if path else step.model, own_name] = dtype
        is_needed = {inputs.precision, inputs.settings.trainer.eval_precision} & {*AUTOCAST_TYPES}
        self._halved = set(weights_for_half(step) if is_needed else ()) - self._stored.keys()
        self._set_aside: dict[tuple[Any, torch.dtype | None], tuple[list[Tensor], Tensor]] = {}
        step.register_forward_pre_hook(self._begin_pass)
        for module in {module for module, _ in self._halved}:
            self._keep_layers_types(module)

    def _begin_pass(self, *_: Any) -> None:
        is_on = torch.is_autocast_enabled(self._device)
        self.of_pass = torch.get_autocast_dtype(self._device) if is_on else None

    def before_forward(self, group: Any, method: Callable[..., Any], *args: Any) -> Any:
        """Surrounds `pre_forward` of one of FSDP's groups of parameters."""
        if isinstance(args[0], TaskStep):  # FSDP's hook comes first, if the root has parameters.
            self._begin_pass()
        wanted = self._types_of(group.fsdp_params)
        if wanted != [held.param_dtype for held in group.fsdp_params]:
            group.reshard()
            for held, dtype in zip(group.fsdp_params, wanted, strict=True):
                self._change_type(held, dtype)
        return method(*args)

    def _types_of(self, parameters: list[Any]) -> list[torch.dtype | None]:
        places = [(held._module_info.module, held._module_info.param_name) for held in parameters]
        types = [self._stored.get(p, self.of_pass if p in self._halved else None) for p in places]
        # FSDP converts all of a group's parameters to one type, and a stored type comes first.
        only = next((self._stored[p] for p in places if p in self._stored), self.of_pass)
        return [dtype if dtype == only else None for dtype in types]

    def _change_type(self, held: Any, dtype: torch.dtype | None) -> None:
        """FSDP reuses the tensors that it gathers into, so each type keeps its own."""
        if hasattr(held, "_unsharded_param"):
            self._set_aside[held, held.param_dtype] = held.all_gather_outputs, held._unsharded_param
            held.all_gather_outputs = []
            del held._unsharded_param
        held.param_dtype = dtype
        if (held, dtype) in self._set_aside:
            held.all_gather_outputs, held._unsharded_param = self._set_aside[held, dtype]

    def _keep_layers_types(self, module: nn.Module) -> None:
        """The layer takes and gives the types that it would with fp32 weights."""
        names = [name for name in module._parameters if (module, name) in self._halved]

        def widen_weights(*_: Any) -> None:
            if self.of_pass and not torch.is_autocast_enabled(self._device):
                for name in names:
                    vars(module)[name] = getattr(module, name).float()

        def restore_weights(*_: Any) -> None:
            for name in names:
                if name in vars(module):
                    del vars(module)[name]

        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _inputs, rows: rows.float())
        else:
            module.register_forward_pre_hook(widen_weights)
            module.register_forward_hook(restore_weights, always_call=True)

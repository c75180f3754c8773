"""A module, datasets and a loss that are passed from Python: pinning, lending and copying them.

A config names each as `<object CLASS>`, which `targets.build` looks up while they are in use.
"""

import copy
import inspect
import os
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import Dataset, IterableDataset

from ...general_util import UserError
from ...general_util.distributed.topology import detect_launcher
from ...general_util.seeding import keeping_generators
from ...general_util.tensors import digest, tensors_in
from ..config import Node, targets
from ..loop import stored_model
from ..runs import StoredRun
from ..runs.definitions import Definitions

_tied_to_original = weakref.WeakSet[nn.Module]()


def instance_of(key: str, value: Any) -> Any:
    """For one use. The model is given as its `Lender.template`.

    A run changes its task, and a stream moves on as it is read, so those are copied.
    """
    if key != "model":
        return _copied(key, value) if key == "task" or isinstance(value, IterableDataset) else value
    if value in _tied_to_original:
        raise UserError(
            "a function in the model reaches its layers by a variable, so a copy would compute "
            "with the weights of the original.\nMake that function a method, or call the module "
            "that you passed, which has the final weights."
        )
    # Stored weights replace these values. The task's trials may come first, and need some.
    return _with_weights(value, lambda like: torch.rand(like.shape).to(like.dtype)).cpu()


def _copied(key: str, value: Any, memo: dict[int, Any] | None = None) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except Exception as error:
        raise UserError(f"{key} cannot be copied: {error}\n{targets.how_to_name(key)}") from error


def _with_weights(module: nn.Module, make: Any) -> nn.Module:
    """A copy with `make(tensor)` in place of each plain tensor of the state dict."""
    memo, state = _detached(module), tensors_in(module.state_dict(keep_vars=True))
    for tensor in (tensor for tensor in state if tensor.layout == torch.strided):
        if type(tensor) is nn.Parameter:
            memo[id(tensor)] = nn.Parameter(make(tensor), tensor.requires_grad)
        elif type(tensor) is Tensor:
            memo[id(tensor)] = make(tensor)
    return _copied("model", module, memo)


def _detached(module: nn.Module) -> dict[int, Any]:
    """For deepcopy, which refuses what a forward pass or weight_norm has left in attributes."""
    held = tensors_in([list(vars(layer).values()) for layer in module.modules()])
    return {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf}


def node_of(key: str, value: Any) -> Node:
    """What stands for an object in the config. `definitions_of` pins its code."""
    kind = value if inspect.isroutine(value) else type(value)
    node = {"_target_": f"<object {kind.__module__}.{kind.__qualname__}>"}
    if key.startswith("data."):  # A dataset's attributes may be state, such as a cache.
        is_map = hasattr(value, "__getitem__") and hasattr(value, "__len__")
        is_other = isinstance(value, tuple) or hasattr(value, "ndim") or hasattr(value, "columns")
        if not isinstance(value, Dataset) and (is_other or not is_map):
            raise UserError(
                f"{key} is a {kind.__name__}.\nPass pandas DataFrames, or else datasets: a "
                "DataLoader's .dataset, or TensorDataset(inputs, targets)."
            )
        return node
    layers = dict(value.named_modules()) if isinstance(value, nn.Module) else {}
    # A hook counts by its name, since one that records has state.
    hooks = [
        (name, getattr(hook, "__qualname__", type(hook).__qualname__))
        for name, layer in layers.items()
        for hook in (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
    ]
    held = [name for name, layer in layers.items() if value.training and not layer.training]
    attributes = Definitions([], {key: (value, hooks, held)}).checksums[key][:16]
    return node | {"name": kind.__name__} | ({} if kind is value else {"attributes": attributes})


class Lender:
    """Lends a user's module to runs, each of which finds it as it was passed, and on the CPU.

    Its layers and parameters stay the same objects, since a loss or a hook may reach them by a
    variable, and would go on using the original beside a copy. All that they hold is copied.
    """

    def __init__(self, module: Any) -> None:
        if not isinstance(module, nn.Module):
            raise UserError(f"model= is a {type(module).__name__}.\nPass an nn.Module.")
        self.module = module
        self._layers = [(layer, type(layer), vars(layer)) for layer in module.modules()]
        self._parameters = [
            (p, p.data, p.requires_grad, p.grad, set(p._post_accumulate_grad_hooks or ()))
            for p in module.parameters()
            if not is_lazy(p)
        ]
        self._own = {id(part): part for part, *_ in [*self._layers, *self._parameters]}
        self.template = self._template()
        """A copy without weights, which later changes to the module do not reach."""
        if not self._own.keys().isdisjoint(Definitions([], {"model": self.template}).ids):
            _tied_to_original.add(self.template)

    def _template(self) -> nn.Module:
        return _with_weights(self.module, lambda like: torch.empty_like(like, device="meta"))

    def refuse_shared_weights(self, task: Any) -> None:
        _copied("task", task, seen := dict[int, Any]())
        if any(id(parameter) in seen for parameter, *_ in self._parameters):
            raise UserError(
                "task= holds weights of model=, and a run works on a copy of its task.\nWrite an "
                "anyrank.Task, whose step(model, batch) is given the model."
            )

    def node(self, is_exact: bool) -> Node:
        """Unless it `is_exact`, weights that chance alone has decided do not count."""
        is_unseeded = torch.initial_seed() >= 2**32  # Until it is seeded, it has 64 random bits.
        # A launcher's ranks each have a module of their own, and must start alike.
        is_by_chance = is_unseeded and not is_exact and detect_launcher(os.environ) == "none"
        layers = filter(_is_freshly_drawn, self.module.modules()) if is_by_chance else ()
        drawn = {id(parameter) for layer in layers for parameter in layer.parameters()}
        state = tensors_in(self.module.state_dict(keep_vars=True))
        weights = digest([t for t in state if not (is_lazy(t) or id(t) in drawn)])
        return node_of("model", self._template()) | {"weights": weights[:16]}

    def lend(self) -> nn.Module:
        self.take_back()
        memo = self._own | _detached(self.module)
        for layer, _, attributes in self._layers:
            layer.__dict__ = _copied("model", attributes, memo)
        for parameter, data, *_ in self._parameters:
            parameter.grad, parameter.data = None, data.to("cpu", copy=True)
        return self.module.cpu()

    def fill(self, run: StoredRun) -> None:
        device = next((data.device for _, data, *_ in self._parameters), torch.device("cpu"))
        stored_model.fill(self.module, run, "final", device)

    def take_back(self) -> None:
        for layer, kind, attributes in self._layers:
            layer.__class__, layer.__dict__ = kind, attributes
        for parameter, data, requires_grad, grad, hooks in self._parameters:
            parameter.grad, parameter.data = None, data
            parameter.requires_grad, parameter.grad = requires_grad, grad
            for added in set(parameter._post_accumulate_grad_hooks or ()) - hooks:
                del parameter._post_accumulate_grad_hooks[added]


@keeping_generators()
@torch.no_grad()
def _is_freshly_drawn(layer: Any) -> bool:
    """Whether one of torch's layers holds what its constructor drew, and nothing that was loaded.

    A tensor counts the writes to it. Those through `.data` are not counted, so the values must
    also be like the layer's own draws.
    """
    own = list(layer.parameters())
    is_plain = type(layer).__module__.startswith("torch.nn.") and not list(layer.children())
    if not (is_plain and own and hasattr(layer, "reset_parameters")) or any(map(is_lazy, own)):
        return False
    twin, draws = _copied("model", layer, _detached(layer)).cpu(), []
    values = nn.utils.parameters_to_vector(own).cpu().abs().double()
    for _ in range(count := 2 + 1000 // max(len(values), 1)):
        twin.reset_parameters()
        draws.append(nn.utils.parameters_to_vector(twin.parameters()).abs().double())
    usual = torch.cat(draws)
    return bool(
        [p._version * count for p in own] == [p._version for p in twin.parameters()]
        and not draws[0].equal(draws[1])
        and all(p.numel() == 1 or p.std() > 0 for p in own)
        and values.max() < 2 * usual.max()
        and (values.mean() / usual.mean()).log().abs() < 10 / len(values) ** 0.5
    )

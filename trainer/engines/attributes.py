"""The state that no state dict has: attributes and buffers that have changed since the start."""

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from ...general_util.errors import UserError
from ...general_util.generators import HeldGenerator, is_own_generator
from ...general_util.tensors import map_tensors, places_off_cpu, tensors_in
from ..storage.nested import encode
from .model.holders import Holders, attributes_of, holders_in, is_stored_buffer
from .model.snapshot import Kept, has_extra_state, is_dense, refill

_ON_CPU = "on_cpu"
# A model's attribute that was no tensor at first, and holds more, is a cache or kept to look at.
_MAX_NEW_VALUES = 2**16


class Attributes:
    """Its state dict has an entry HOLDER/NAME for each one that can be saved."""

    def __init__(
        self,
        holders: Holders,
        device: torch.device,
        *,
        of_model: bool = False,
        since_start: bool = True,
    ) -> None:
        """A model's state dict is saved elsewhere. For others, this has their frozen part too."""
        self._holders, self._device, self._of_model = holders, device, of_model
        self._follows_root = since_start
        self._initial: dict[str, dict[str, Kept]] = {name: {} for name in holders}
        for name, holder in holders.items() if since_start else ():
            values = self._values(holder)
            self._initial[name] = {key: Kept(values[key], copies=False) for key in values}

    def _values(self, holder: Any) -> dict[str, Any]:
        values = attributes_of(holder)
        if isinstance(holder, torch.optim.Optimizer):
            return {k: v for k, v in values.items() if k not in ("state", "param_groups")}
        if not isinstance(holder, nn.Module):
            return values
        buffers = holder._buffers
        if self._of_model:
            return values | {k: v for k, v in buffers.items() if not is_stored_buffer(holder, k)}
        parameters: dict[str, Any] = holder._parameters
        frozen = {k: p for k, p in parameters.items() if is_dense(p) and not p.requires_grad}
        return values | buffers | frozen

    def _present(self) -> Holders:
        """An attribute may have been given a new object of the same class since."""
        now = holders_in(self._holders[""]) if "" in self._holders and self._follows_root else {}
        alike = {
            name: now[name]
            for name, own in self._holders.items()
            if type(now.get(name)) is type(own)
        }
        return self._holders | alike

    def state_dict(self) -> dict[str, Any]:
        state = {
            f"{name}/{key}": value
            for name, holder in self._present().items()
            for key, value in self._changes(holder, self._initial[name]).items()
        }
        if self._device.type != "cpu":
            on_cpu = [k for k, value in state.items() if any(t.is_cpu for t in tensors_in(value))]
            state |= {_ON_CPU: on_cpu} if state else {}
        return state

    def _changes(self, holder: Any, initial: dict[str, Kept]) -> dict[str, Any]:
        values = {
            key: value
            for key, value in self._values(holder).items()
            if key not in initial
            or not initial[key].equals(Kept(value, copies=False))
            # `set_extra_state` gets its tensors on the CPU, so this is how they come back.
            or (has_extra_state(holder) and places_off_cpu(value))
        }
        sizes = {value for value in values.values() if type(value) is int}
        changes, is_whole = {}, True
        for key, value in values.items():
            if isinstance(value, Tensor) and value.grad_fn and self._of_model:
                continue  # Computed anew in each pass, as weight_norm's weight is.
            if isinstance(value, nn.Parameter) and (value.requires_grad or key not in initial):
                continue
            plain = HeldGenerator(value).state() if is_own_generator(value) else value
            was_tensor = key in initial and isinstance(initial[key].value, Tensor)
            if self._can_save(plain, was_tensor, sizes):
                changes[key] = plain
            else:
                is_whole = False
        if not self._of_model:
            return changes
        # A note that a cache is there, or that a library has set its hooks up, would be false in
        # the next process.
        known = [key for key in changes if key in initial or hasattr(type(holder), key)]
        if not is_whole or set(known) <= {"training"}:
            return {k: v for k, v in changes.items() if k == "training" or type(v) is not bool}
        return changes

    def _can_save(self, value: Any, was_tensor: bool, sizes: set[int]) -> bool:
        """`sizes` are the holder's changed numbers. A cache goes with one that may be its size."""
        tensors: list[Tensor] = []
        try:
            encode(value, "", tensors.append)
        except UserError:
            return False
        holds_weights = any(isinstance(t, nn.Parameter) and t is not value for t in tensors)
        if holds_weights or not all(map(is_dense, tensors)):
            return False
        is_small = sum(tensor.numel() for tensor in tensors) <= _MAX_NEW_VALUES
        has_its_size = any(sizes & set(tensor.shape) for tensor in tensors)
        return is_small or was_tensor or has_its_size or not self._of_model

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Entries of holders that the code has since lost are passed over."""
        holders = self._present()
        for entry, value in state.items():
            name, _, key = entry.rpartition("/")
            if entry != _ON_CPU and name in holders and not key.startswith("__"):
                device = "cpu" if entry in state.get(_ON_CPU, ()) else self._device
                own = map_tensors(lambda tensor: tensor.to(device, copy=True), value)  # noqa: B023
                self._assign(holders[name], key, own, knows_device=_ON_CPU in state)

    def _assign(self, holder: Any, key: str, value: Any, knows_device: bool) -> None:
        """In place where it can, since other objects may share the present value."""
        present = self._values(holder).get(key)
        if _is_view_of_a_parameter(present, holder):
            return  # As spectral_norm's weight is until the first pass. The parameter is loaded.
        if is_own_generator(present):
            HeldGenerator(present).set_state(value)
        elif isinstance(present, Tensor) and isinstance(value, Tensor):
            is_alike = (present.shape, present.dtype) == (value.shape, value.dtype)
            # Buffers and parameters go wherever their module goes.
            if knows_device and key in vars(holder) and present.device != value.device:
                present.data = value
            elif is_alike and present.is_contiguous():
                present.data.copy_(value)
            else:
                present.data = value.to(present.device)
        elif isinstance(present, dict | list | deque) and isinstance(value, dict | list | deque):
            refill(present, value)
        elif key in getattr(holder, "_buffers", ()):
            holder._buffers[key] = value
        else:
            vars(holder)[key] = value


def _is_view_of_a_parameter(value: Any, holder: Any) -> bool:
    if type(value) is not Tensor or not is_dense(value) or not isinstance(holder, nn.Module):
        return False
    return any(
        is_dense(own) and own.is_set_to(value)
        for own in holder.parameters(recurse=False)
        if own.device == value.device
    )

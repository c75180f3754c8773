"""Letting a task differentiate within its step under FSDP, as a gradient penalty does.

FSDP would take that for the backward pass, and free weights that the second derivative needs. Here
a layer that it passes through stays gathered, and is reduced at the end of the real backward pass.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from .roll_call import RollCall


class InnerGradients:
    def __init__(self, root: Any, units: Mapping[str, Any], roll_call: RollCall | None) -> None:
        """After the groups' other methods have been wrapped. `units` may hold the root."""
        self._root, self._roll_call = root, roll_call
        self._is_in_forward = False
        self._gathered: list[Any] = []
        for name, unit in units.items():
            state = unit._get_fsdp_state()
            if unit is not root and (group := state._fsdp_param_group):
                state._pre_backward = partial(self._before, name, group, state._pre_backward)
                group.post_backward = partial(self._after, group, group.post_backward)
                group.reshard = partial(self._reshard, group, group.reshard)
        state = root._get_fsdp_state()
        finish = state._root_post_backward_final_callback
        state._root_post_backward_final_callback = partial(self._finish, finish)
        root.register_forward_pre_hook(self._begin_forward)
        root.register_forward_hook(self._end_forward, always_call=True)

    def _begin_forward(self, _root: nn.Module, _inputs: Any) -> None:
        self._free()
        self._is_in_forward = True

    def _end_forward(self, *_: Any) -> None:
        self._is_in_forward = False

    def _before(self, name: str, group: Any, method: Callable[..., Any], gradient: Tensor) -> Any:
        if not self._is_in_forward:
            return method(gradient)
        if group not in self._gathered:
            if self._roll_call:
                self._roll_call.announce(f"for a derivative of {name}")
            self._gathered.append(group)
            group.unshard()
            group.wait_for_unshard()
        return gradient

    def _after(self, group: Any, method: Callable[[], None], *_: Any) -> None:
        if not self._is_in_forward and group not in self._gathered:
            method()

    def _reshard(self, group: Any, method: Callable[[], None]) -> None:
        if group not in self._gathered:
            method()

    def _finish(self, method: Callable[[], None]) -> None:
        self._gathered = []
        method()

    def _free(self) -> None:
        groups, self._gathered = self._gathered, []
        for group in groups:
            group.reshard()

    def release_parameters(self) -> None:
        """After passes that no backward pass has followed."""
        self._free()
        self._root.reshard()

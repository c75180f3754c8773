"""Engines that keep the whole model, or its tensor shard, on every data rank."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...data.batch import Batch
from ...general_util import compat
from ...general_util.errors import UserError
from ...general_util.seeding import derive
from ...general_util.tensors import is_sparse
from ..config.checks import uses_cuda_graphs
from ..tasks.task import Sums
from .base import Engine
from .collectives import GradientUse, broadcast_all
from .inputs import EngineInputs
from .modules import batch_norms, has_sparse_gradients
from .state import EngineState
from .update import training_only


class _FixedBuckets(DistributedDataParallel):
    """DDP with its final buckets from the first step on.

    It would regroup them after a process's first step. On three ranks or more that changes the
    order of additions, so a resumed run would round one step unlike an unbroken run.
    """

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__(module, **options)
        if not self.find_unused_parameters:  # With that option, DDP never regroups.
            self.reducer._push_all_rebuilt_params()
            self._has_rebuilt_buckets = self.reducer._rebuild_buckets()

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """DDP refuses SyncBatchNorm on a CPU, and here that runs as any other BatchNorm."""

    def _build_parameters_for_reducer(self) -> Any:
        """The last layers first, which is about the order that gradients arrive in."""
        lists = super()._build_parameters_for_reducer()  # type: ignore[misc]
        return lists if self.find_unused_parameters else tuple(items[::-1] for items in lists)


class DdpEngine(Engine):
    def _watch_gradients(self, named: dict[str, Any]) -> GradientUse | None:
        return GradientUse(named, self.world) if self.mesh.data > 1 else None

    def _place(self, inputs: EngineInputs) -> None:
        super()._place(inputs)
        if inputs.channels_last and self.world.accelerator.wants_filters_in_layout:
            for module in self.model.modules():
                if isinstance(module, nn.Conv2d):
                    module.to(memory_format=torch.channels_last)
        if uses_cuda_graphs(self.settings):
            self._step_wrappers.append(self._with_static_gradients)
        self._ddp: _FixedBuckets | None = None
        self._by_phase: dict[str | None, _FixedBuckets] = {}
        if self.mesh.data > 1:
            # A sparse buffer cannot be sent, and each rank has built the same one.
            buffers = dict(self._step.named_buffers(remove_duplicate=False))
            sparse = [name for name, buffer in buffers.items() if is_sparse(buffer)]
            _FixedBuckets._set_params_and_buffers_to_ignore_for_model(self._step, sparse)
            broadcast_all((b for b in buffers.values() if not is_sparse(b)), self.world.data_group)
            if inputs.channels_last or self.settings.phases:
                # It is about axes of length one, whose strides a layout or a penalty changes.
                warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            named = self._step.trained_parameters()
            for plan in inputs.plans:
                with training_only(plan.select(named).values(), list(named.values())):
                    self._by_phase[plan.phase] = self._reducer()
            self._step_wrappers.append(self._with_reducer)

    def _reducer(self) -> _FixedBuckets:
        """For the parameters that require gradients now."""
        return _FixedBuckets(
            self._step,
            process_group=self.world.data_group,
            **compat.ddp_buffer_options(),
            gradient_as_bucket_view=True,
            # Naming the default drops DDP's small first bucket. On a CPU, sending that one
            # early only takes the cores from the backward pass.
            bucket_cap_mb=25 if self.device.type == "cpu" else None,
            find_unused_parameters=self.settings.engine.find_unused_parameters,
        )

    def _set_gradient_sync(self, is_last: bool) -> None:
        if self.gradient_use:
            self.gradient_use.takes_one_gradient = is_last
        if self._ddp:
            self._ddp.require_backward_grad_sync = is_last  # What no_sync sets.

    def _backward(self, losses: Tensor, weight: float) -> None:
        super()._backward(losses, weight)
        use, ddp = self.gradient_use, self._ddp
        if use and ddp and use.takes_one_gradient and not ddp.find_unused_parameters:
            # DDP still waits for the parameters that this micro-batch has left out.
            arrived, use.takes_one_gradient = use.in_this_pass, False
            use.begin_pass(counts=False)
            if missing := [p for n, p in self.update.named.items() if n not in arrived]:
                sparse = {m.weight for m in self._step.modules() if has_sparse_gradients(m, False)}
                zeros = [torch.zeros_like(parameter) for parameter in missing]
                zeros = [z.to_sparse(1) if p in sparse else z for p, z in zip(missing, zeros)]  # noqa: B905
                torch.autograd.backward(missing, zeros)

    @contextmanager
    def _with_reducer(self, _batch: Batch) -> Iterator[None]:
        self._forward = self._ddp = self._by_phase[self.update.plan.phase]
        yield

    @contextmanager
    def _with_static_gradients(self, batch: Batch) -> Iterator[None]:
        """A gradient that a CUDA graph made would be overwritten by the graph's next replay."""
        if len(batch.parts) > 1:
            self.gradient_use = self.gradient_use or GradientUse(self.state.parameters, self.world)
            for parameter in self.update.parameters:
                parameter.grad = torch.zeros_like(parameter)
        yield


class DataParallelEngine(Engine):
    def _watch_gradients(self, named: dict[str, Any]) -> None:
        return None

    def _place(self, inputs: EngineInputs) -> None:
        super()._place(inputs)
        self._gpus = []
        if self.device.type == "cuda":
            others = set(range(torch.cuda.device_count())) - {self.device.index}
            self._gpus = [self.device.index, *sorted(others)]
            if others and batch_norms(self.model) and not self.settings.trainer.approximate:
                raise UserError(
                    "under engine=data_parallel, BatchNorm sees only one GPU's samples.\n"
                    "Use engine=ddp, or accept that with trainer.approximate=true."
                )
            self._step.substitute(TypedDataParallel(self.model, self._gpus), in_evaluation=True)

    def seed(self, step: int, number: int) -> None:
        super().seed(step, number)
        for gpu in self._gpus[1:]:
            torch.cuda.default_generators[gpu].manual_seed(derive(torch.initial_seed(), gpu))


class TypedDataParallel(nn.DataParallel):
    """torch's threads enter autocast without its dtype, which would turn bf16 into fp16."""

    def parallel_apply(self, replicas: Any, inputs: Any, kwargs: Any) -> list[Any]:
        typed = [in_callers_autocast(replica, "cuda") for replica in replicas]
        return super().parallel_apply(typed, inputs, kwargs)


def in_callers_autocast(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """The function under this thread's autocast settings, whichever thread calls it."""
    dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, dtype, enabled):
            return function(*args, **kwargs)

    return call


class BitwiseEngine(Engine):
    """Gives the same bits on any number of ranks.

    Each micro-batch yields its gradients as one vector, and these are added in the order of the
    micro-batches. Each rank adds up one slice, so memory grows with neither those nor the ranks.
    """

    def _wrap(self, inputs: EngineInputs) -> EngineState:
        self.loss_factor = 1
        self._sums = {u: _OrderedSum(u.parameters, self.mesh.data) for u in self.updates}
        return super()._wrap(inputs)

    def _accumulate(self, batch: Batch) -> list[Sums]:
        loss, gradient = self._loss_of(batch), self._sums[self.update]
        self.precision.scaled(gradient.vector.new_zeros(()))  # Sets the scaler up on an idle rank.
        gradient.begin()
        for part in batch.parts:
            gradient.vector.zero_()
            if not part.span.is_filler:
                with self.forward_state.micro_batch(part):
                    loss.backward(part)
            gradient.add()
        gradient.end()
        return loss.sums


class _OrderedSum:
    def __init__(self, parameters: list[nn.Parameter], ranks: int) -> None:
        sizes, self._ranks = [parameter.numel() for parameter in parameters], ranks
        slice_size = -(-sum(sizes) // ranks)
        self.vector = parameters[0].new_zeros(slice_size * ranks)
        """The parameters' gradients are views of it."""
        self._total = self.vector.new_zeros(slice_size)
        self._received = torch.empty_like(self.vector) if ranks > 1 else self.vector
        pieces = self.vector[: sum(sizes)].split(sizes)
        self._views = [(p, v.view(p.shape)) for p, v in zip(parameters, pieces, strict=True)]

    def begin(self) -> None:
        self._total.zero_()
        for parameter, view in self._views:
            parameter.grad = view

    def add(self) -> None:
        """Micro-batches are dealt out in turn, so within a round rank order is their order."""
        if self._ranks > 1:
            dist.all_to_all_single(self._received, self.vector)
        for piece in self._received.chunk(self._ranks):
            self._total.add_(piece)

    def end(self) -> None:
        if self._ranks > 1:
            dist.all_gather(list(self.vector.chunk(self._ranks)), self._total)
        else:
            self.vector.copy_(self._total)

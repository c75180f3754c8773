"""Engines that keep the whole model, or its tensor shard, on every data rank."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...data.batch import Batch
from ...general_util import UserError
from ...general_util.seeding import derive
from ...general_util.tensors import is_sparse
from ..config.checks import uses_cuda_graphs
from ..tasks.task import Sums
from .base import Engine
from .collectives import GradientUse, broadcast_all
from .inputs import EngineInputs
from .losses import loss_of
from .modules import batch_norms, has_sparse_gradients
from .state import EngineState
from .update import training_only


class _FixedBuckets(nn.parallel.DistributedDataParallel):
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
    """On one data rank, this is the plain loop."""

    _ddp: _FixedBuckets | None = None

    def _place(self, inputs: EngineInputs) -> None:
        super()._place(inputs)
        if inputs.channels_last and self.world.accelerator.wants_filters_in_layout:
            for module in self.model.modules():
                if isinstance(module, nn.Conv2d):
                    module.to(memory_format=torch.channels_last)
        self._uses_cuda_graphs = uses_cuda_graphs(self.settings)
        self._by_phase: dict[str | None, _FixedBuckets] = {}
        if self.mesh.data == 1:
            return
        # DDP would send them in each forward pass. Each rank has built the same sparse ones.
        buffers = dict(self._step.named_buffers(remove_duplicate=False))
        _FixedBuckets._set_params_and_buffers_to_ignore_for_model(self._step, list(buffers))
        broadcast_all((b for b in buffers.values() if not is_sparse(b)), self.world.data_group)
        if inputs.channels_last or self.settings.phases:
            # It is about axes of length one, whose strides a layout or a penalty changes.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        named = self._step.trained_parameters()
        for plan in inputs.plans:
            # DDP reduces the parameters that require gradients while it is made.
            with training_only(plan.select(named).values(), list(named.values())):
                self._by_phase[plan.phase] = _FixedBuckets(
                    self._step,
                    process_group=self.world.data_group,
                    gradient_as_bucket_view=True,
                    # Naming the default drops DDP's small first bucket. On a CPU, sending that
                    # one early only takes the cores from the backward pass.
                    bucket_cap_mb=25 if self.device.type == "cpu" else None,
                    find_unused_parameters=self.settings.engine.find_unused_parameters,
                )
        self.gradient_use = GradientUse(named, self.world)

    def _accumulate(self, batch: Batch) -> list[Sums]:
        if self._by_phase:
            self._forward = self._ddp = self._by_phase[self.update.plan.phase]
        # A gradient that a CUDA graph made would be overwritten by the graph's next replay.
        if self._uses_cuda_graphs and len(batch.parts) > 1:
            self.gradient_use = self.gradient_use or GradientUse(self.state.parameters, self.world)
            for parameter in self.update.parameters:
                parameter.grad = torch.zeros_like(parameter)
        return super()._accumulate(batch)

    def _set_gradient_sync(self, is_last: bool) -> None:
        if self._ddp and self.gradient_use:  # The first is what no_sync sets.
            self._ddp.require_backward_grad_sync = self.gradient_use.takes_one_gradient = is_last

    def _backward(self, terms: Tensor, weight: float) -> None:
        super()._backward(terms, weight)
        use, ddp = self.gradient_use, self._ddp
        if use and ddp and use.takes_one_gradient and not ddp.find_unused_parameters:
            # DDP still waits for the parameters that this micro-batch has left out.
            arrived, use.takes_one_gradient = use.in_this_pass, False
            use.begin_pass(counts=False)
            if missing := [p for n, p in self.update.named.items() if n not in arrived]:
                sparse = {m.weight for m in self._modules if has_sparse_gradients(m)}
                zeros = {parameter: torch.zeros_like(parameter) for parameter in missing}
                gradients = [z.to_sparse(1) if p in sparse else z for p, z in zeros.items()]
                torch.autograd.backward(missing, gradients)


class DataParallelEngine(Engine):
    """One process deals each micro-batch's rows out to all GPUs."""

    def _place(self, inputs: EngineInputs) -> None:
        super()._place(inputs)
        gpus = range(torch.cuda.device_count() if self.device.type == "cuda" else 0)
        self._other_gpus = [gpu for gpu in gpus if gpu != self.device.index]
        if self._other_gpus and batch_norms(self.model) and not self.settings.trainer.approximate:
            raise UserError(
                "under engine=data_parallel, BatchNorm sees only one GPU's samples.\n"
                "Use engine=ddp, or accept that with trainer.approximate=true."
            )
        if gpus:
            parallel = _TypedDataParallel(self.model, [self.device.index, *self._other_gpus])
            self._step.callables.update(training=parallel, evaluation=parallel)

    def seed(self, step: int, number: int) -> None:
        super().seed(step, number)
        for gpu in self._other_gpus:
            torch.cuda.default_generators[gpu].manual_seed(derive(torch.initial_seed(), gpu))


class _TypedDataParallel(nn.DataParallel):
    """torch's threads enter autocast without its dtype, which would turn bf16 into fp16."""

    def parallel_apply(self, replicas: Any, inputs: Any, kwargs: Any) -> list[Any]:
        typed = [in_callers_autocast(replica, "cuda") for replica in replicas]
        return super().parallel_apply(typed, inputs, kwargs)


def in_callers_autocast(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """The function under this thread's autocast settings, whichever thread calls it."""
    dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    return torch.autocast(device, dtype, enabled)(function)


class BitwiseEngine(Engine):
    """Gives the same bits on any number of ranks.

    Each micro-batch yields its gradients as one vector, and these are added in the order of the
    micro-batches. Each rank adds up one slice, so memory grows with neither those nor the ranks.
    """

    def _wrap(self, trained: dict[str, nn.Parameter]) -> EngineState:
        self.loss_factor, self.gradient_use = 1, GradientUse(trained, self.world)
        return super()._wrap(trained)

    def _accumulate(self, batch: Batch) -> list[Sums]:
        loss, parameters, ranks = loss_of(self, batch), self.update.parameters, self.mesh.data
        sizes = [parameter.numel() for parameter in parameters]
        total = parameters[0].new_zeros(-(-sum(sizes) // ranks))
        vector = total.repeat(ranks)
        for parameter, piece in zip(parameters, vector[: sum(sizes)].split(sizes), strict=True):
            parameter.grad = piece.view(parameter.shape)
        received = torch.empty_like(vector) if ranks > 1 else vector
        self.update.precision.scaled(total.new_zeros(()))  # Sets the scaler up on an idle rank.
        for part in batch.parts:
            vector.zero_()
            if not part.span.is_filler:
                with self.forward_state.micro_batch(part):
                    loss.backward(part)
            if ranks > 1:
                dist.all_to_all_single(received, vector)
            # Micro-batches are dealt out in turn, so within a round rank order is their order.
            for piece in received.chunk(ranks):
                total.add_(piece)
        if ranks > 1:
            dist.all_gather(list(vector.chunk(ranks)), total)
        else:
            vector.copy_(total)
        return loss.sums

"""Pipeline parallelism on torch.distributed.pipelining, also with data and tensor ranks."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, fx, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.utils._pytree import tree_any

from ...data.batch import Batch, MicroBatch, is_pair
from ...general_util import UserError, compat, log, suggestion
from ...general_util.distributed.world import fairscale_groups
from ...general_util.seeding import keeping_generators
from ...general_util.tensors import cpu_copy, in_full_precision, map_tensors, to_channels_last
from ...general_util.trial import TrialFailed, try_on_copy
from ..config import is_within
from ..runs.weights import Entry
from ..tasks.output_task import OutputTask, has_members
from ..tasks.task import Sums, read_scores
from .base import Engine
from .collectives import GradientUse, sum_all
from .inputs import EngineInputs
from .losses import CountedLoss
from .modules import count_work, has_parameters, in_eval_mode, is_container, recomputed
from .state import EngineState
from .state_tree import Holders, StateSnapshot, dotted
from .task_step import StepCall, run_on_example

_CPU = torch.device("cpu")


class PipelineState(EngineState):
    """The stages each send their part to rank 0."""

    of_others: set[str]
    """The model's entries that other stages hold."""
    group: dist.ProcessGroup
    """All ranks on gloo, for these messages alone."""

    def _whole(self, parameter: Tensor, local: Tensor) -> Tensor:
        return super()._whole(parameter, local) if local.numel() else local

    def export_weights(self) -> Iterator[Entry]:
        return self._to_rank_0(e for e in super().export_weights() if e[0] not in self.of_others)

    def whole_weights(self) -> dict[str, Any]:
        return self.world.broadcast(super().whole_weights())

    def export_optimizer(self) -> Iterator[Entry]:
        # What belongs to no parameter comes from the first stage.
        kinds = "" if self.world.mesh.pipeline_rank == 0 else ("optimizer/", "ema/", "training/")
        return self._to_rank_0(e for e in super().export_optimizer() if e[0].startswith(kinds))

    def _to_rank_0(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        mesh = self.world.mesh
        if self.world.rank == 0:
            yield from entries
            for stage in range(1, mesh.pipeline):
                yield from iter(partial(_receive, stage * mesh.tensor, self.group), None)
        elif mesh.data_rank == 0:
            for entry in itertools.chain(entries, [None]):
                if mesh.tensor_rank == 0:  # Its peers only help to gather.
                    dist.send_object_list([map_tensors(cpu_copy, entry)], 0, self.group)


def _receive(source: int, group: dist.ProcessGroup) -> Any:
    box = [None]
    dist.recv_object_list(box, source, group)
    return box[0]


class _LayerTracer(fx.Tracer):
    proxy_buffer_attributes = True  # Or what is computed from a buffer would be a constant.

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._has_trained = device, False

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not is_container(m)

    def create_arg(self, a: Any) -> Any:
        if type(a) is Tensor:  # torch would add it to the model's attributes.
            return self.create_node("call_function", lambda: a.to(self._device), (), {}, "constant")
        return super().create_arg(a)

    def create_node(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        if kind == "call_module" and self.root.training:
            layer = self.root.get_submodule(target)
            self._has_trained |= any(parameter.requires_grad for parameter in layer.parameters())
        if self._has_trained and not torch.is_grad_enabled():
            raise ValueError("it switches gradients off, for layers that `freeze` does not name")
        return super().create_node(kind, target, *args, **kwargs)


def _next_draws() -> tuple[float, ...]:
    with keeping_generators():
        return random.random(), np.random.rand(), float(torch.rand(()))


@torch.enable_grad()
def _graph_of(model: nn.Module, device: torch.device) -> fx.Graph:
    """It raises if the code between the layers does anything that a graph would not repeat."""
    for hook in (*model._forward_pre_hooks.values(), *model._forward_hooks.values()):
        if not getattr(hook, "func", hook).__module__.startswith("anyrank."):
            raise ValueError("the model itself has a hook")
    holders, draws = Holders(model), _next_draws()
    before = StateSnapshot(holders)
    graph = _LayerTracer(device).trace(model)
    after = StateSnapshot(holders)
    if _next_draws() != draws:
        raise ValueError("it draws random numbers")
    if changed := before.differences(after):
        for place in changed:
            value = after.values[place].value if place in after.values else None
            if not tree_any(lambda leaf: isinstance(leaf, fx.Proxy), value):
                raise ValueError(f"it changes {dotted(*place)}")
        # It may keep activations to look at, but the next pass must not use them.
        if str(_LayerTracer(device).trace(model)) != str(graph):
            raise ValueError(f"it keeps {dotted(*changed[0])} for its next pass")
        before.restore()
    return graph


class Trace:
    """The forward pass, as torch.fx records it with each layer as one call.

    It holds for the model's present mode and attributes. A stage can begin at any layer with
    parameters where a single tensor carries everything forward.
    """

    def __init__(self, model: nn.Module, device: torch.device = _CPU) -> None:
        try:
            self._model, self._nodes = model, list(_graph_of(model, device).nodes)
        except Exception as error:
            raise UserError(
                f"cannot follow the model's forward pass to cut it into stages: {error}.\nMake it "
                "a chain of layers, and move that and any branch on tensor values into those "
                "layers. Or use engine=fsdp."
            ) from error
        place = {node: index for index, node in enumerate(self._nodes)}
        self.cuts: dict[str, tuple[int, fx.Node]] = {}
        """By the layer that can begin a stage: its node's place, and the value that enters."""
        live: dict[fx.Node, int] = {}
        for index, node in enumerate(self._nodes):
            live = {value: last_use for value, last_use in live.items() if last_use >= index}
            name = str(node.target)
            is_layer = node.op == "call_module" and has_parameters(model.get_submodule(name))
            if is_layer and len(live) == 1:
                self.cuts.setdefault(name, (index, next(iter(live))))
            live[node] = max((place[user] for user in node.users), default=index)

    def _between(self, first: str | None, stop: str | None) -> list[fx.Node]:
        begin = self.cuts[first][0] if first else 0
        return self._nodes[begin : self.cuts[stop][0] if stop else None]

    def names_between(self, first: str | None, stop: str | None) -> list[str]:
        """The modules and attributes used from layer `first` up to layer `stop`."""
        nodes = self._between(first, stop)
        return [str(node.target) for node in nodes if node.op in ("call_module", "get_attr")]

    def stage(self, first: str | None, stop: str | None) -> Callable[[Tensor], Any]:
        graph = fx.Graph()
        copies = {self.cuts[first][1]: graph.placeholder("carried")} if first else {}
        for node in self._between(first, stop):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if stop:
            graph.output(copies[self.cuts[stop][1]])
        # Unlike a GraphModule, it reads the live model, and leaves no compiled code behind.
        interpreter = fx.Interpreter(self._model, graph=graph)
        interpreter.extra_traceback = False
        return interpreter.run


def choose_cuts(
    model: nn.Module, traces: list[Trace], work: dict[str, int], count: int, named: list[str] | None
) -> list[str]:
    """The first layer of each stage after the first."""
    layers = [name for name in traces[0].cuts if all(name in trace.cuts for trace in traces)]
    if count > len(layers):
        raise UserError(
            f"dist.pipeline_parallel={count} asks for more stages than the model's {len(layers)} "
            f"layers that can begin one.\nUse dist.pipeline_parallel={max(len(layers), 1)} or less."
        )
    if named is not None:
        for name in (name for name in named if name not in layers[1:]):
            raise UserError(f"no later stage can begin at {name}.\n{suggestion(name, layers[1:])}")
        if len(named) != count - 1 or named != sorted(set(named), key=layers.index):
            raise UserError(
                f"engine.stages must name {count - 1} different layers for {count} stages.\n"
                "Give the first layer of each stage after the first, in the order that they run."
            )
        return named
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    edges = [None, *layers[1:], None]
    groups = [traces[0].names_between(*pair) for pair in itertools.pairwise(edges)]
    # Memory and arithmetic count alike, each as a share of the whole model's.
    total_size, total_work = max(sum(sizes.values()), 1), max(work.get("", 0), 1)
    costs = [
        sum(size for name, size in sizes.items() if is_within(name, *names)) / total_size
        + sum(work.get(name, 0) for name in set(names)) / total_work
        for names in groups
    ]
    trains = [_has_trained(model, names) for names in groups]
    return [layers[index] for index in balance(costs, count, trains)]


def _has_trained(model: nn.Module, names: list[str]) -> bool:
    named = model.named_parameters(remove_duplicate=False)
    return any(p.requires_grad and is_within(name, *names) for name, p in named)


def balance(costs: list[float], parts: int, trains: list[bool]) -> list[int]:
    """Where the parts after the first begin, so that each trains, and the costliest costs least."""
    before = [0.0, *itertools.accumulate(costs)]

    def cost(start: int, stop: int) -> float:
        return before[stop] - before[start] if any(trains[start:stop]) else math.inf

    @cache
    def best(start: int, left: int) -> tuple[float, Any]:
        if left == 1:
            return cost(start, len(costs)), ()
        options = [(cut, *best(cut, left - 1)) for cut in range(start + 1, len(costs) - left + 2)]
        return min((max(cost(start, cut), rest), (cut, *cuts)) for cut, rest, cuts in options)

    return list(best(0, parts)[1])


class PipelineEngine(Engine):
    def _wrap(self, trained: dict[str, nn.Parameter]) -> EngineState:
        self.gradient_use = GradientUse(trained, self.world)
        state = PipelineState(self._step, self.updates, self.world)
        state.of_others = {f"model/{name}" for name in self._of_others}
        state.group = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
        compat.leave_uncounted(state.group)
        compat.leave_uncounted(fairscale_groups().get_pipeline_parallel_group())
        self.inference.forward, self.loss_factor = self._infer, 1
        return state

    def _place(self, inputs: EngineInputs) -> None:
        model, index, count = self.model, self.mesh.pipeline_rank, self.mesh.pipeline
        example = (whole := inputs.example()).data
        is_plain = is_pair(example) and isinstance(example[0], Tensor) and not has_members(model)
        trains_loss = any(p.requires_grad for p in inputs.task_parts.module.parameters())
        if trains_loss or not (is_plain and self.task.scores_outputs):
            raise UserError(
                "engine=pipeline needs batches of (input tensor, target), a task of (outputs, "
                "targets) and a model without members, and does not train a loss's own parameters."
                "\nUse engine=fsdp or engine=deepspeed."
            )
        self._scorer = cast(OutputTask, self.task)
        model.train()
        with in_eval_mode(model):
            evaluated = Trace(model)
        traces = [Trace(model), evaluated]
        try:
            run = partial(run_on_example, self.task, whole, stored_types=inputs.stored_types)
            work = try_on_copy(model, lambda copy: count_work(partial(run, copy)), exact=False)
            cuts = choose_cuts(model, traces, work, count, self.settings.engine.stages)
            spans = list(itertools.pairwise([None, *cuts, None]))
            # Examples of what enters each stage, and of what leaves the last.
            self._carried = try_on_copy(model, partial(_carried, spans, example[0]), exact=False)
        except TrialFailed as error:
            raise UserError(f"cannot run the model on the CPU to cut it: {error}") from error
        log.info(f"The stages after the first begin at {', '.join(cuts)}.")
        if not all(isinstance(value, Tensor) for value in self._carried):
            raise UserError("a pipeline passes single tensors.\nMake each stage take and give one.")
        if not all(_has_trained(model, traces[0].names_between(*span)) for span in spans):
            raise UserError(
                "one of the pipeline's stages has no parameter to train.\nChoose other "
                "engine.stages, lower dist.pipeline_parallel, freeze less, or use engine=fsdp."
            )
        self._split_and_recompute(inputs)
        self._keep_stage([[n for t in traces for n in t.names_between(*span)] for span in spans])
        self._step.to(self.device)
        self._span, self._stages = spans[index], dict[bool, Callable[[Tensor], Any]]()
        """By the model's mode."""
        self._outdated = {True, False}
        self._laid_out = to_channels_last if inputs.channels_last else lambda value: value
        self._is_first, self._is_last = index == 0, index == count - 1
        self._schedule = cache(self._make_schedule)

    def _keep_stage(self, names_by_stage: list[list[str]]) -> None:
        """Empty the tensors of the other stages. What no stage uses stays with the first."""
        tensors = self.model.state_dict(keep_vars=True)
        owners: dict[int, int] = {}
        for name, tensor in tensors.items():
            for stage, names in enumerate(names_by_stage):
                if is_within(name, *names) and owners.setdefault(id(tensor), stage) != stage:
                    raise UserError(
                        f"{name} is shared between two pipeline stages.\n"
                        "Choose engine.stages that keep its users together, or use engine=fsdp."
                    )
        index = self.mesh.pipeline_rank
        self._names = set(names_by_stage[index])
        self._of_others = {name for name, t in tensors.items() if owners.get(id(t), 0) != index}
        for tensor in map(tensors.get, self._of_others):
            if isinstance(tensor, Tensor):
                tensor.requires_grad_(False).data = tensor.new_empty(0)

    def _trace_stage(self) -> None:
        """Again after callbacks, and after a checkpoint is loaded: both change attributes."""
        if (mode := self.model.training) not in self._outdated:
            return
        self._outdated.remove(mode)
        trace = Trace(self.model, self.device)
        has_cuts = trace.cuts.keys() >= set(filter(None, self._span))
        new = set(trace.names_between(*self._span)) - self._names if has_cuts else set()
        if not has_cuts or any(is_within(name, *new) for name in self._of_others):
            raise UserError(
                "the model has come to call other layers than those that it was cut into stages "
                "by.\nMake that choice within one layer, or use engine=fsdp."
            )
        self._stages[mode] = trace.stage(*self._span)

    def train_step(self, batch: Batch, lr_scale: float) -> list[Sums]:
        self._trace_stage()
        return super().train_step(batch, lr_scale)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with super().evaluating():
            self._trace_stage()
            yield

    def running_callbacks(self, in_eval_mode: bool) -> Any:
        self._outdated = {True, False}
        return super().running_callbacks(in_eval_mode)

    def _accumulate(self, batch: Batch) -> list[Sums]:
        self._batch, self._loss = batch, CountedLoss(self, batch)
        cast(GradientUse, self.gradient_use).begin_pass(counts=True)
        real = [part for part in batch.parts if not part.span.is_filler]
        # A stage's shapes are fixed, so a short last micro-batch goes through on its own.
        for size, group in itertools.groupby(real, lambda part: part.size):
            parts = list(group)
            self._to_run, self._to_score = iter(parts), iter(parts)
            joined = [torch.cat([*map(self._inputs_of, parts)])] if self._is_first else []
            inputs = map(compat.pipeline_contiguous, joined)
            target = torch.empty(len(parts)) if self._is_last else None
            schedule = self._schedule(size, len(parts))
            schedule.step(*inputs, target=target, **compat.pipeline_step_options())
        if self.mesh.data > 1:
            for parameter in self._trained:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            sum_all(self.updates[0].gradients(), self.world.data_group)
        self.update.precision.scaled(torch.zeros((), device=self.device))  # Sets the scaler up.
        return self._loss.sums

    def _inputs_of(self, part: MicroBatch) -> Tensor:
        inputs, expected = part.data[0], self._carried[0].shape[1:]
        if inputs.shape[1:] != expected:
            raise UserError(
                f"engine=pipeline needs inputs of one shape, and these have {list(expected)} and "
                f"{list(inputs.shape[1:])}.\nPad all samples alike, or use engine=fsdp."
            )
        return inputs

    def _make_schedule(self, size: int, count: int) -> Any:
        index, stages = self.mesh.pipeline_rank, self.mesh.pipeline
        module: Any = nn.ModuleList([self.model])
        module.forward = self._run_next
        stage = PipelineStage(
            module,
            index,
            stages,
            self.device,
            input_args=self._blank(index, size, "meta").requires_grad_(index > 0),
            output_args=self._blank(index + 1, size, "meta").requires_grad_(),
            group=fairscale_groups().get_pipeline_parallel_group(),
        )
        is_wanted = self.settings.engine.schedule == "1f1b" and count >= stages
        kind = Schedule1F1B if is_wanted and compat.pipeline_can_interleave() else ScheduleGPipe
        return kind(stage, count, loss_fn=self._score_next, scale_grads=False)

    def _blank(self, edge: int, size: int, device: Any) -> Tensor:
        example = self._carried[edge]
        return torch.empty((size, *example.shape[1:]), dtype=example.dtype, device=device)

    def _run_next(self, value: Tensor) -> Tensor:
        """Both schedules run the forward passes in order."""
        part, value = next(self._to_run), self._laid_out(value)
        stage = self._stages[self.model.training]
        with ExitStack() as stack:
            stack.enter_context(self.forward_state.micro_batch(part))
            self.seed(self._batch.step, part.span.number)
            with self.update.precision.autocast():
                recompute = self.settings.trainer.activation_checkpointing
                output = recomputed(stage, self.model, value) if recompute else stage(value)
            if self._is_last:  # The loss, which follows at once, belongs to this pass.
                self._pass = stack.pop_all()
        return compat.pipeline_contiguous(in_full_precision(output))

    def _score_next(self, outputs: Tensor, _target: Tensor) -> Tensor:
        part = next(self._to_score)
        count = self._loss.counts[part.span.number]
        with self._pass:
            scores = read_scores(self._scorer.score(outputs, part.data), part.size, count)
        weight = self._loss.weight_of(part, scores)
        # With nothing counted, the loss's own gradient may be NaN.
        return self.update.precision.scaled((scores.loss if weight else outputs).sum() * weight)

    def _infer(self, call: StepCall) -> Any:
        part = call.part
        value, group = self._inputs_of(part), fairscale_groups().get_pipeline_parallel_group()
        if not self._is_first:
            value = self._blank(self.mesh.pipeline_rank, part.size, self.device)
            dist.recv(value, self.world.rank - self.mesh.tensor, group)
            value = self._laid_out(value)
        with self._step.in_stored_types():
            output = in_full_precision(self._stages[self.model.training](value))
        if self._is_last:
            result = self._scorer.score_in_fp32(output, part.data)
            call.scores = read_scores(result, part.size, call.count)
            return call.scores.loss
        dist.send(output.contiguous(), self.world.rank + self.mesh.tensor, group)
        return None


def _carried(spans: list[Any], inputs: Tensor, model: nn.Module) -> list[Any]:
    model.eval()
    trace, values = Trace(model), [inputs]
    for span in spans:
        values.append(trace.stage(*span)(values[-1]))
    return values

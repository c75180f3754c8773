"""Cutting a plain model into pipeline stages.

torch.fx records the model's own forward pass, treating each layer as one call. A stage can begin
at any layer with parameters where a single tensor carries everything forward.
"""

import itertools
from functools import cache
from typing import Any

from torch import fx, nn

from ....general_util.errors import UserError, suggestion
from ...config.identity import is_within
from .modules import has_parameters, is_container


class _LayerTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not is_container(m)


class Trace:
    """The forward pass in one mode: it may branch on `self.training`."""

    def __init__(self, model: nn.Module, training: bool) -> None:
        try:
            model.train(training)
            graph = _LayerTracer().trace(model)
        except Exception as error:
            raise UserError(
                f"cannot follow the model's forward pass to cut it into stages: {error}\n"
                "Make it a chain of layers, and move branches on tensor values into those layers."
            ) from error
        finally:
            model.train()
        self._nodes = list(graph.nodes)
        place = {node: index for index, node in enumerate(self._nodes)}
        self._cuts: dict[str, tuple[int, fx.Node]] = {}
        live: dict[fx.Node, int] = {}
        for index, node in enumerate(self._nodes):
            live = {value: last_use for value, last_use in live.items() if last_use >= index}
            name = str(node.target)
            is_layer = node.op == "call_module" and has_parameters(model.get_submodule(name))
            if is_layer and len(live) == 1:
                self._cuts.setdefault(name, (index, next(iter(live))))
            live[node] = max((place[user] for user in node.users), default=index)

    @property
    def layers(self) -> list[str]:
        return list(self._cuts)

    def _between(self, first: str | None, stop: str | None) -> list[fx.Node]:
        begin = self._cuts[first][0] if first else 0
        return self._nodes[begin : self._cuts[stop][0] if stop else None]

    def names_between(self, first: str | None, stop: str | None) -> list[str]:
        """The modules and attributes used from layer `first` up to layer `stop`."""
        nodes = self._between(first, stop)
        return [str(node.target) for node in nodes if node.op in ("call_module", "get_attr")]

    def stage(self, model: nn.Module, first: str | None, stop: str | None) -> nn.Module:
        graph = fx.Graph()
        copies = {self._cuts[first][1]: graph.placeholder("carried")} if first else {}
        for node in self._between(first, stop):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if stop:
            graph.output(copies[self._cuts[stop][1]])
        return fx.GraphModule(model, graph)


def choose_cuts(
    model: nn.Module, traces: list[Trace], work: dict[str, int], count: int, named: list[str] | None
) -> list[str]:
    """The first layer of each stage after the first."""
    layers = [name for name in traces[0].layers if all(name in trace.layers for trace in traces)]
    if count > len(layers):
        raise UserError(
            f"dist.pipeline_parallel={count} asks for more stages than the model's {len(layers)} "
            f"layers that can begin one.\nUse dist.pipeline_parallel={max(len(layers), 1)} or less."
        )
    if named is not None:
        for name in named:
            if name not in layers[1:]:
                raise UserError(
                    f"no later stage can begin at {name}.\n{suggestion(name, layers[1:])}"
                )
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
    return [layers[index] for index in balance(costs, count)]


def balance(costs: list[float], parts: int) -> list[int]:
    """Where the parts after the first begin, so that the costliest part costs least."""
    before = [0.0, *itertools.accumulate(costs)]

    @cache
    def best(start: int, left: int) -> tuple[float, Any]:
        if left == 1:
            return before[-1] - before[start], ()
        options = [(cut, *best(cut, left - 1)) for cut in range(start + 1, len(costs) - left + 2)]
        return min(
            (max(before[cut] - before[start], rest), (cut, *cuts)) for cut, rest, cuts in options
        )

    return list(best(0, parts)[1])

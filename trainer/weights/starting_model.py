"""The model that a run starts from, and its weights.

Under FSDP and ZeRO 3, its large parameters are private mappings of memory that a node's ranks
share: of the stored files, or of one rank's initial weights. So every rank has a whole, ordinary
model to try and to shard, and a node pays for one copy at most.
"""

import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...data.splits import DataInfo
from ...general_util.allocator import tune_allocator
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...general_util.memory_file import memory_file
from ...general_util.tensors import digest
from ..attempts.starting_weights import init_from_path
from ..config.job import Job
from ..engines.guards import is_sharded
from ..storage.checkpoint import Checkpoint
from .hollow import NeedsWeights, build_hollow, is_blank, is_large
from .huggingface import for_stored_weights
from .loading import load_weights
from .model import build_model
from .stored_weights import Weights, open_weights_for_all

log = get_child_logger("model")


class StartingModel:
    """Every method is collective. Only rank 0 is given the checkpoint to go on from."""

    def __init__(self, job: Job, world: World, checkpoint: Checkpoint | None) -> None:
        self._job, self._world, self._checkpoint = job, world, world.broadcast(checkpoint)
        self._resumes = bool(self._checkpoint and self._checkpoint.progress["step"])
        self._init_from = init_from_path(job) if job.settings.init_from else None
        source = self._checkpoint if self._resumes else self._init_from
        self._weights = open_weights_for_all(world, source) if source else None
        self._has_all_weights = self._resumes or bool(source and not job.settings.init_skip)
        self._is_mapped = bool(self._weights and self._weights.all_ranks_can_map(world))
        self._first_on_node = world.hosts.index(world.hosts[world.rank])
        self._shares = is_sharded(job.settings) and world.size > 1 and sys.platform == "linux"
        self._is_loaded = False

    def build(self, info: DataInfo, prepare: Callable[[nn.Module], None]) -> nn.Module:
        """`prepare` changes a new model before any weights are loaded into it."""
        settings = self._job.settings

        def build() -> nn.Module:
            with for_stored_weights() if self._has_all_weights else nullcontext():
                prepare(model := build_model(settings.model, info, settings.seed))
            return model

        if self._shares:
            try:
                return self._build_shared(build)
            except NeedsWeights as reason:
                log.info(f"Every rank builds the whole model in memory, since {reason}.")
        self._shares = self._is_loaded = False
        model = build()
        if any(map(is_blank, model.parameters())):
            raise UserError(
                "the model's constructor returns layers that it made in an earlier call.\n"
                "Under FSDP and ZeRO 3, it has to build new ones each time."
            )
        return model

    def load(self, model: nn.Module) -> None:
        """The checkpoint's weights or those of init_from, unless `build` has put them in."""
        job, weights = self._job, self._weights
        if self._is_loaded or not weights:
            return
        take = self._take if self._shares else None
        entries = weights.entries(model) if self._is_mapped else self._from_rank_0(weights, model)
        if self._init_from and not self._resumes:
            load_weights(model, entries, self._init_from, job.settings.init_skip or [], take)
        else:
            load_weights(model, entries, job.folder, take=take)
        self._is_loaded = True

    def other_entries(self) -> Iterator[tuple[str, Any]]:
        """All of the checkpoint but the weights."""
        if not self._checkpoint:
            return iter(())
        if self._resumes and self._is_mapped:
            return self._checkpoint.entries(weights=False)
        parts = self._checkpoint.parts(weights=False) if self._world.rank == 0 else ()
        return self._world.broadcast_items(parts)

    def _build_shared(self, build: Callable[[], nn.Module]) -> nn.Module:
        if self._has_all_weights:
            model = self._agreed(partial(build_hollow, build))
            self.load(model)
            if not any(self._world.gather(any(map(is_blank, model.parameters())))):
                return model
            log.info("One rank per node builds the whole model, since not all weights are stored.")
            self._is_loaded = False
            del model
        is_first = self._world.rank == self._first_on_node
        model = self._agreed(build if is_first else partial(build_hollow, build))
        count = sum(parameter.numel() for parameter in model.parameters())
        for parameter in filter(is_large, model.parameters()):
            parameter.data = self._shared_on_node(parameter.detach())
            tune_allocator(count)  # Returns the original's memory at once.
        if any(self._world.gather(any(map(is_blank, model.parameters())))):
            raise NeedsWeights("the ranks of a node cannot open each other's memory")
        self.load(model)
        return model

    def _agreed(self, build: Callable[[], nn.Module]) -> nn.Module:
        """Builds, and checks that all but the large weights came out the same on each node."""
        problem, summary = None, None
        try:
            model = build()
            if any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values())):
                raise NeedsWeights("it has lazy layers")
            shapes = [(n, p.shape, p.dtype, is_large(p)) for n, p in model.named_parameters()]
            summary = shapes, digest(torch.get_rng_state(), list(model.buffers()))
        except NeedsWeights as error:
            problem = str(error)
        except Exception as error:  # If it is the constructor's own, the plain build raises it.
            problem = f"building it otherwise raised {type(error).__name__}"
        problems, summaries = zip(*self._world.gather((problem, summary)), strict=True)
        if any(problems) or any(other != summary for other in summaries):
            raise NeedsWeights(next(filter(None, problems), "it differs between ranks"))
        return model

    def _take(self, parameter: Tensor, value: Tensor) -> bool:
        if not is_large(parameter):
            return False
        if value.dtype != parameter.dtype or not value.is_contiguous():
            value = self._shared_on_node(value.to(parameter.dtype).contiguous())
        parameter.data = value
        return True

    def _shared_on_node(self, tensor: Tensor) -> Tensor:
        """The values of the node's first rank. A rank that cannot map them keeps its own."""
        name, own = f"anyrank-{uuid.uuid4().hex}", -1
        if self._world.rank == self._first_on_node:
            own = memory_file(name)
            with open(own, "wb", closefd=False) as file:
                file.write(tensor.view(-1).view(torch.uint8).numpy().data)
        offers = self._world.gather((f"/proc/{os.getpid()}/fd/{own}", name))
        path, name = offers[self._first_on_node]
        with suppress(OSError, RuntimeError):
            if name in os.readlink(path):  # In another container, the path means something else.
                mapped = torch.from_file(path, False, tensor.numel(), dtype=tensor.dtype)
                tensor = mapped.view(tensor.shape)
        self._world.barrier()
        if own >= 0:
            os.close(own)
        return tensor

    def _from_rank_0(self, weights: Weights, model: nn.Module) -> Iterator[tuple[str, Any]]:
        for name, value in weights.entries_from_rank_0(model, self._world):
            yield name, self._shared_on_node(value) if self._shares and is_large(value) else value

"""The model that a run starts from, and its weights.

Under FSDP and ZeRO 3, its large parameters are private mappings of memory that a node's ranks
share: of the stored files, or of one rank's initial weights. So every rank has a whole, ordinary
model to try and to shard, and a node pays for one copy at most.
"""

import gc
import mmap
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ...data.splits import DataInfo
from ...general_util.accelerator import tune_allocator
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.files import memory_file
from ...general_util.logger import get_child_logger
from ...general_util.tensors import digest, is_dense, tensors_in
from ..config.job import Job
from ..engines.traits import traits_of
from ..runs.checkpoint import Checkpoint
from ..runs.pinning import init_from_path
from ..runs.weights import Weights, load_weights, open_weights_for_all
from .build_model import build_model
from .huggingface import for_stored_weights

log = get_child_logger("model")
_MIN_VALUES = 2**16
_OVERWRITING = ("uniform_", "normal_", "fill_", "zero_", "copy_")
_EXPORTING = ("numpy", "tolist", "__array__", "__dlpack__", "__reduce_ex__")
_blanks = weakref.WeakValueDictionary[int, mmap.mmap]()
"""By address. Pages that were never written, or were given back, read as zeros and cost nothing."""


class NeedsWeights(Exception):
    """The message says why."""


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
        is_sharded = traits_of(job.settings).shards_weights and world.size > 1
        self._shares = is_sharded and sys.platform == "linux"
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
            model = self._build_alike(partial(build_hollow, build))
            self.load(model)
            if not any(self._world.gather(any(map(is_blank, model.parameters())))):
                return model
            log.info("One rank per node builds the whole model, since not all weights are stored.")
            self._is_loaded = False
            del model
        is_first = self._world.rank == self._first_on_node
        model = self._build_alike(build if is_first else partial(build_hollow, build))
        count = sum(parameter.numel() for parameter in model.parameters())
        for parameter in filter(is_large, model.parameters()):
            parameter.data = self._shared_on_node(parameter.detach())
            tune_allocator(count)  # Returns the original's memory at once.
        if any(self._world.gather(any(map(is_blank, model.parameters())))):
            raise NeedsWeights("the ranks of a node cannot open each other's memory")
        self.load(model)
        return model

    def _build_alike(self, build: Callable[[], nn.Module]) -> nn.Module:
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
        name, descriptor = f"anyrank-{uuid.uuid4().hex}", -1
        if self._world.rank == self._first_on_node:
            descriptor = memory_file(name)
            with open(descriptor, "wb", closefd=False) as file:
                file.write(tensor.view(-1).view(torch.uint8).numpy().data)
        offers = self._world.gather((f"/proc/{os.getpid()}/fd/{descriptor}", name))
        path, name = offers[self._first_on_node]
        with suppress(OSError, RuntimeError):
            if name in os.readlink(path):  # In another container, the path means something else.
                mapped = torch.from_file(path, False, tensor.numel(), dtype=tensor.dtype)
                tensor = mapped.view(tensor.shape)
        self._world.barrier()
        if descriptor >= 0:
            os.close(descriptor)
        return tensor

    def _from_rank_0(self, weights: Weights, model: nn.Module) -> Iterator[tuple[str, Any]]:
        for name, value in weights.entries_from_rank_0(model, self._world):
            yield name, self._shared_on_node(value) if self._shares and is_large(value) else value


def is_large(tensor: Any) -> bool:
    return (
        is_dense(tensor)
        and tensor.is_cpu
        and tensor.numel() >= _MIN_VALUES
        and tensor.is_contiguous()
    )


def is_blank(tensor: Tensor) -> bool:
    return _address(tensor) in _blanks


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_dense(tensor) else 0


def _blank(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    pages = mmap.mmap(-1, shape.numel() * dtype.itemsize, mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(pages, dtype=dtype).view(shape)
    _blanks[_address(tensor)] = pages
    return tensor


def build_hollow(build: Callable[[], nn.Module]) -> nn.Module:
    """What `build` gives, but for the large parameters, which are blank.

    The meta device would skip the constructor's random draws, and so change its buffers, its other
    attributes and all that is drawn later. Here it runs on the CPU, but each large parameter's
    memory is given back once the constructor turns to another. If it reads one later, this fails.
    """
    dropper = _WeightDropper()
    adopting = register_module_parameter_registration_hook(dropper.adopt)
    with adopting, dropper, _ExportWatcher(dropper):
        model = build()
    if dropper.was_read:  # The constructor has caught the error.
        dropper.refuse()
    for parameter in filter(is_large, model.parameters()):
        parameter.data = _blank(parameter.shape, parameter.dtype)
    gc.collect()
    if dropper.made:
        raise NeedsWeights("it keeps a view or a copy of a weight outside its parameters")
    return model


class _WeightDropper(TorchDispatchMode):
    """Gives back the memory of each large parameter but the one that is being initialised."""

    def __init__(self) -> None:
        super().__init__()
        self.made = weakref.WeakSet[mmap.mmap]()
        """The memory that it has handed out, as long as any tensor uses it."""
        self.was_read, self._thread = False, threading.get_ident()
        self._intact: set[int] = set()

    def adopt(self, _module: nn.Module, _name: str, parameter: Tensor) -> None:
        is_watched = threading.get_ident() == self._thread
        if is_watched and is_large(parameter) and not is_blank(parameter):
            parameter.data = self._new(parameter.shape, parameter.dtype).copy_(parameter.detach())

    def _new(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        blank = _blank(shape, dtype)
        self.made.add(_blanks[_address(blank)])
        self._intact.discard(_address(blank))
        return blank

    def is_dropped(self, tensor: Tensor) -> bool:
        return is_blank(tensor) and _address(tensor) not in self._intact

    def refuse(self) -> None:
        self.was_read = True
        raise NeedsWeights("its constructor reads weights that it made earlier")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        used = [tensor for tensor in tensors_in([args, kwargs]) if is_blank(tensor)]
        if not used or func.is_view or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        first = args[0]
        if name in ("clone", "_to_copy") and is_large(first) and self.is_dropped(first):
            copy = func(*args, **kwargs)  # As deepcopy and `to` make. It is as unknown.
            return self._new(copy.shape, copy.dtype) if is_large(copy) else self.refuse()
        # An operation in place leaves an unknown weight unknown, and tells nothing about it.
        read = tensors_in([args[1:] if name.endswith("_") else args, kwargs])
        if any(map(self.is_dropped, read)):
            self.refuse()
        addresses = set(map(_address, used))
        self._give_back(self._intact - addresses)
        result = func(*args, **kwargs)
        overwrites = name in _OVERWRITING and is_blank(first) and first.is_contiguous()
        if overwrites and first.nbytes == first.untyped_storage().nbytes():
            self._intact.add(_address(first))
        self._give_back(addresses - self._intact)
        return result

    def _give_back(self, addresses: set[int]) -> None:
        self._intact -= addresses
        for address in addresses:
            if (pages := _blanks.get(address)) is not None:
                pages.madvise(mmap.MADV_DONTNEED)


class _ExportWatcher(TorchFunctionMode):
    """These read a tensor's memory without any operator."""

    def __init__(self, dropper: _WeightDropper) -> None:
        super().__init__()
        self._dropper = dropper

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _EXPORTING and is_blank(args[0]):
            self._dropper.refuse()
        return func(*args, **(kwargs or {}))

"""Building the model that a run starts from, and loading its weights."""

import gc
import math
import mmap
import os
import re
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode

from ...data.batch import MicroBatch
from ...data.read_samples import DatasetSamples
from ...data.splits import DataInfo, Splits
from ...general_util import RunError, UserError, log
from ...general_util.accelerator import CPU, tune_allocator
from ...general_util.distributed.world import World
from ...general_util.files import memory_file
from ...general_util.tensors import digest, is_dense, tensors_in
from ...general_util.trial import TrialFailed, try_on_copy
from ..config import Job, Node, build
from ..config.targets import is_object, offers_taken
from ..engines import traits_of
from ..engines.guards import Watching, address_of
from ..engines.task_step import run_on_example
from ..runs import Checkpoint
from ..runs.pinning import init_from_path
from ..runs.weights import detach_from_files, load_weights, open_weights_for_all
from ..tasks.packing import adapt_kernels
from ..tasks.task import TaskRunner
from ..tasks.task_parts import PREFIX
from .huggingface import check_loaded, for_stored_weights

_MIN_VALUES = 2**16
_HALF_TYPES = (torch.bfloat16, torch.float16)
_OVERWRITING = ("uniform_", "normal_", "fill_", "zero_", "copy_")
_EXPORTING = ("numpy", "tolist", "__array__", "__dlpack__", "__reduce_ex__")
_blanks = weakref.WeakValueDictionary[int, mmap.mmap]()
"""By address. Pages that were never written, or were given back, read as zeros and cost nothing."""


def offered_by(info: DataInfo) -> Node:
    shape = info.input_shape
    return {
        "input_shape": tuple(shape) if shape else None,
        "in_channels": shape[0] if shape else None,
        "in_features": math.prod(shape) if shape else None,
        "num_classes": info.num_outputs,
        "num_outputs": info.num_outputs,
        "class_names": info.classes,
        "category_sizes": (info.table or {}).get("category_sizes"),
        "knots": (info.table or {}).get("knots"),
        "table_rows": (info.sizes or {}).get("train") if info.table else None,
        "timm_config": info.timm_config,
        "vocab_size": (info.text or {}).get("vocab_size"),
        "pad_token_id": (info.text or {}).get("pad_token_id"),
    }


def filled_in(node: Node, info: DataInfo) -> Node:
    """The constructor's arguments that the config leaves open and the data supplies."""
    taken = offers_taken(node, "model", offered_by(info))
    is_torchvisions = str(node["_target_"]).startswith("torchvision.models.")
    if is_torchvisions and "num_classes" not in node and info.num_outputs:
        taken["num_classes"] = info.num_outputs  # They take it through **kwargs.
    return taken


def describe_filled_in(arguments: Node) -> str:
    listed = ", ".join(f"{name}={shorten(str(value), 200)}" for name, value in arguments.items())
    overrides = " ".join(f"+model.{name}=…" for name in arguments)
    return f"From the data, the model was given {listed}. To change that, add {overrides}"


def build_model(node: Node, info: DataInfo, seed: int) -> nn.Module:
    """The same on every rank, and the same as a script's after torch.manual_seed(seed)."""
    arguments = filled_in(node, info)  # This imports the user's module, which may draw at random.
    CPU.seed_everything(seed)
    if "num_classes" in arguments:  # `build` would pass it only if the signature names it.
        node = {"num_classes": arguments["num_classes"], **node}
    try:
        if re.fullmatch(r"transformers\.\w+\.from_pretrained", str(node["_target_"])):
            model, report = build(node | {"output_loading_info": True}, "model", **arguments)
            check_loaded(model, report, node)
        else:
            model = build(node, "model", **arguments)
    except Exception as error:
        if arguments and not isinstance(error, RunError):
            error.add_note(describe_filled_in(arguments))
        raise
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_={node['_target_']} gave no nn.Module.")
    facts = info.text or {}
    adapt_kernels(model, lengths_vary=facts.get("mean_length", 0) < facts.get("longest", 1))
    if not (is_object(node["_target_"]) and model.training):  # Its owner may hold layers still.
        model.train()  # Pretrained models come in eval mode.
    return model


def with_models_precision(splits: Splits, model: nn.Module) -> Splits:
    """float64 samples stay float64 for a model that is."""
    is_double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    return splits | {
        name: replace(split, keeps_float64=True)
        for name, split in splits.items()
        if is_double and isinstance(split, DatasetSamples)
    }


def size_lazy_layers(model: nn.Module, task: TaskRunner, example: Callable[[], MicroBatch]) -> None:
    """A copy shows what each lazy layer is given. Only those layers then see it in the model."""
    layers: Any = (pair for pair in model.named_modules() if isinstance(pair[1], LazyModuleMixin))
    lazy = {name: layer for name, layer in layers if layer.has_uninitialized_params()}
    if not lazy:
        return
    part, seen = example(), dict[str, Any]()

    def first_inputs(copy: nn.Module) -> dict[str, Any]:
        def note(name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
            seen.setdefault(name, (args, kwargs))

        for name in lazy:
            copy.get_submodule(name).register_forward_pre_hook(
                partial(note, name), with_kwargs=True
            )
        try:
            run_on_example(task, part, copy)
        except Exception:
            if len(seen) < len(lazy):
                raise
        return seen

    try:
        for name, (args, kwargs) in try_on_copy(model, first_inputs).items():
            lazy[name]._infer_parameters(lazy[name], args, kwargs)
    except TrialFailed as error:
        raise UserError(f"cannot size the model's lazy layers on the CPU: {error}") from error


class Masters:
    """Trained weights that are stored in half precision become fp32.

    The model then computes like any other. If it cannot, it sees them in their stored types.
    """

    def __init__(self, freeze: list[str] | None, earlier: Node) -> None:
        self._freeze, self._earlier = freeze or [], earlier.get("masters")
        self._types, self._buffer_types = dict[str, torch.dtype](), dict[str, torch.dtype]()
        self.kind: str | None = None
        """For `Choices.masters`."""

    def widen(self, model: nn.Module) -> None:
        """Before any stored weights are loaded, which half precision would round."""
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if any(fnmatchcase(name, pattern) for pattern in self._freeze):
                parameter.requires_grad_(False)
        self._types = _to_fp32(model)
        is_mixed = any(parameter.dtype in _HALF_TYPES for parameter in model.parameters())
        if self._types:
            self.kind = self._earlier or ("as_stored" if is_mixed else "fp32")
        if self.kind == "fp32" and not is_mixed:
            for name, buffer in model.named_buffers():
                if buffer.dtype in _HALF_TYPES:
                    self._buffer_types[name], buffer.data = buffer.dtype, buffer.data.float()

    def widen_task(self, of_task: nn.Module) -> None:
        if types := _to_fp32(of_task):
            self._types |= {f"{PREFIX}.{name}": dtype for name, dtype in types.items()}
            self.kind = "as_stored"

    def compute_as_stored(self, model: nn.Module) -> None:
        self.kind = "as_stored"
        for name, dtype in self._buffer_types.items():
            model.get_buffer(name).data = model.get_buffer(name).data.to(dtype)

    @property
    def needs_trial(self) -> bool:
        """The model's code or its data may name the half type, and then fails in fp32."""
        return self.kind == "fp32" and not self._earlier

    @property
    def stored_types(self) -> dict[str, torch.dtype]:
        return self._types if self.kind == "as_stored" else {}


def _to_fp32(model: nn.Module) -> dict[str, torch.dtype]:
    """Convert trained parameters to fp32, which keeps small updates. Returns their former types."""
    named = model.named_parameters(remove_duplicate=False)
    halves = {name: p for name, p in named if p.requires_grad and p.dtype in _HALF_TYPES}
    stored = {name: parameter.dtype for name, parameter in halves.items()}
    for parameter in halves.values():
        parameter.data = parameter.data.float()
    return stored


class NeedsWeights(Exception):
    """The message says why."""


class StartingModel:
    """Every method is collective. Only rank 0 is given the checkpoint to go on from.

    Under FSDP and ZeRO 3, the large parameters are private mappings of memory that a node's ranks
    share: of the stored files, or of one rank's initial weights. So every rank has a whole,
    ordinary model to try and to shard, and a node pays for one copy at most.
    """

    def __init__(self, job: Job, world: World, checkpoint: Checkpoint | None) -> None:
        self._job, self._world, self._checkpoint = job, world, world.broadcast(checkpoint)
        self._resumes = bool(self._checkpoint and self._checkpoint.progress["step"])
        self._init_from = (
            init_from_path(job) if job.settings.init_from and not self._resumes else None
        )
        source = self._checkpoint if self._resumes else self._init_from
        self._weights = open_weights_for_all(world, source) if source else None
        self._has_all_weights = self._resumes or bool(source and not job.settings.init_skip)
        self._is_mapped = bool(self._weights and self._weights.all_ranks_can_map(world))
        self._first_on_node = world.hosts.index(world.hosts[world.rank])
        is_sharded = traits_of(job.settings).shards_weights and world.size > 1
        self._shares = is_sharded and sys.platform == "linux"
        self._is_loaded = False

    def build(self, info: DataInfo, masters: Masters) -> nn.Module:
        settings = self._job.settings

        def build() -> nn.Module:
            with for_stored_weights() if self._has_all_weights else nullcontext():
                masters.widen(model := build_model(settings.model, info, settings.seed))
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
        if self._world.device.type == "cpu":  # Moving to a GPU makes the copy.
            detach_from_files(model)
        return model

    def load(self, model: nn.Module) -> None:
        """The checkpoint's weights or those of init_from, unless `build` has put them in."""
        job, weights = self._job, self._weights
        if self._is_loaded or not weights:
            return
        entries = (
            weights.entries(model)
            if self._is_mapped
            else weights.entries_from_rank_0(model, self._world)
        )
        skip = None if self._resumes else job.settings.init_skip or []
        load_weights(model, entries, self._init_from or job.folder, skip, self._take)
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
        draws_weights = not self._has_all_weights and self._world.rank == self._first_on_node
        try:  # All but the large weights must come out the same on each rank.
            model = build() if draws_weights else build_hollow(build)
            if any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values())):
                raise NeedsWeights("it has lazy layers")
            named = model.named_parameters()
            shapes = [(name, p.shape, p.dtype, is_worth_sharing(p)) for name, p in named]
            outcome: Any = shapes, digest(torch.get_rng_state(), list(model.buffers()))
        except Exception as error:  # If it is the constructor's own, the plain build raises it.
            outcome = str(error) if isinstance(error, NeedsWeights) else "it fails otherwise"
        outcomes = self._world.gather(outcome)
        problems = [other for other in outcomes if isinstance(other, str)]
        if problems or any(other != outcome for other in outcomes):
            raise NeedsWeights(next(iter(problems), "it differs between ranks"))
        count = sum(parameter.numel() for parameter in model.parameters())
        drawn = () if self._has_all_weights else model.parameters()
        for parameter in filter(is_worth_sharing, drawn):
            parameter.data = self._shared_on_node(parameter.detach())
            tune_allocator(count)  # Returns the original's memory at once.
        self.load(model)
        if any(self._world.gather(any(map(is_blank, model.parameters())))):
            raise NeedsWeights("some weights are not stored, or a node's ranks cannot share memory")
        # Sharding copies the large ones.
        detach_from_files(model, keeps=set(filter(is_worth_sharing, model.parameters())))
        return model

    def _take(self, parameter: Tensor, value: Tensor) -> bool:
        """Whether the parameter has become a mapping of the value, instead of a copy."""
        if not (self._shares and is_worth_sharing(parameter)):
            return False
        if not (self._is_mapped and value.dtype == parameter.dtype and value.is_contiguous()):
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


def is_worth_sharing(tensor: Any) -> bool:
    is_large = is_dense(tensor) and tensor.numel() >= _MIN_VALUES
    return is_large and tensor.is_cpu and tensor.is_contiguous()


def is_blank(tensor: Tensor) -> bool:
    return address_of(tensor) in _blanks


def _blank(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    pages = mmap.mmap(-1, shape.numel() * dtype.itemsize, mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(pages, dtype=dtype).view(shape)
    _blanks[address_of(tensor)] = pages
    return tensor


def build_hollow(build: Callable[[], nn.Module]) -> nn.Module:
    """What `build` gives, but for the large parameters, which are blank.

    The meta device would skip the constructor's random draws, and so change its buffers, its other
    attributes and all that is drawn later. Here it runs on the CPU, but each large parameter's
    memory is given back once the constructor turns to another. If it reads one later, this fails.
    """
    dropper = _WeightDropper()
    adopting = register_module_parameter_registration_hook(dropper.adopt)
    with adopting, dropper, Watching(dropper.refuse_exports):
        model = build()
    for parameter in filter(is_worth_sharing, model.parameters()):
        parameter.data = _blank(parameter.shape, parameter.dtype)
    gc.collect()
    if dropper.was_read or dropper.made:  # The constructor may have caught the first refusal.
        raise NeedsWeights("its constructor reads weights that it made earlier, or keeps copies")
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
        if is_watched and is_worth_sharing(parameter) and not is_blank(parameter):
            parameter.data = self._new(parameter.shape, parameter.dtype).copy_(parameter.detach())

    def _new(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        blank = _blank(shape, dtype)
        self.made.add(_blanks[address_of(blank)])
        self._intact.discard(address_of(blank))
        return blank

    def is_dropped(self, tensor: Tensor) -> bool:
        return is_blank(tensor) and address_of(tensor) not in self._intact

    def refuse(self) -> None:
        self.was_read = True
        raise NeedsWeights("its constructor reads weights that it made earlier")

    def refuse_exports(self, func: Any, operands: list[Any]) -> None:
        """These read a tensor's memory without any operator."""
        if getattr(func, "__name__", "") in _EXPORTING and is_blank(operands[0]):
            self.refuse()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        used = [tensor for tensor in tensors_in([args, kwargs]) if is_blank(tensor)]
        if not used or func.is_view or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        first = args[0]
        if name in ("clone", "_to_copy") and is_worth_sharing(first) and self.is_dropped(first):
            copy = func(*args, **kwargs)  # As deepcopy and `to` make. It is as unknown.
            return self._new(copy.shape, copy.dtype) if is_worth_sharing(copy) else self.refuse()
        # An operation in place leaves an unknown weight unknown, and tells nothing about it.
        read = tensors_in([args[1:] if name.endswith("_") else args, kwargs])
        if any(map(self.is_dropped, read)):
            self.refuse()
        addresses = set(map(address_of, used))
        self._give_back(self._intact - addresses)
        result = func(*args, **kwargs)
        overwrites = name in _OVERWRITING and is_blank(first) and first.is_contiguous()
        if overwrites and first.nbytes == first.untyped_storage().nbytes():
            self._intact.add(address_of(first))
        self._give_back(addresses - self._intact)
        return result

    def _give_back(self, addresses: set[int]) -> None:
        self._intact -= addresses
        for pages in filter(None, map(_blanks.get, addresses)):
            pages.madvise(mmap.MADV_DONTNEED)

"""The CPU's kernels in place of CUDA's. Under the stand-in, this is the module `standin`."""

import os
import sys
import traceback
import warnings
from collections import Counter
from functools import partial

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

counts = Counter()
"""By kind, operator and the first line outside torch. A "kernel" is an operator, a "copy" is an
asynchronous one of pinned memory, and at a "wait" the host would wait for the device."""

# Allocating, viewing and pinning stay torch's own CUDA code.
_NATIVE = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "is_pinned"),
    *("_pin_memory", "_efficientzerotensor", "_sparse_coo_tensor_with_dims_and_tensors"),
}
# The host needs a value or a size from these.
_WAITING = {
    *("_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"),
    *("unique_dim", "unique_consecutive", "repeat_interleave"),
}
_INDEXING = {"index", "_index_put_impl_"}
_PRODUCTS = {"mm", "addmm", "bmm", "convolution", "convolution_backward"}
_HALF_TYPES = (torch.bfloat16, torch.float16)
_CPU = torch.device("cpu")
_library = torch.library.Library("aten", "IMPL")


def install():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    with warnings.catch_warnings(action="ignore"):
        for full_name in names | {"convolution", "convolution_backward", "copy_"}:
            name, _, overload = full_name.partition(".")
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if name not in _NATIVE and not operator.is_view:
                run = _copy if full_name == "copy_" else partial(_run_on_host, operator, name)
                _library.impl(full_name, partial(_below_autograd, run), "CUDA", allow_override=True)
    torch.cuda._raw_device_count_nvml = lambda: int(os.environ.get("STANDIN_GPUS", 1))
    torch.backends.cudnn.enabled = False
    for attention in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{attention}_sdp")(False)
    dist.init_process_group = partial(_without_nccl, dist.init_process_group)


def _without_nccl(start, backend=None, *args, **kwargs):
    """gloo for CUDA tensors alone, so that a CPU tensor is refused as NCCL would refuse it."""
    return start("cuda:gloo" if backend == "nccl" else backend, *args, **kwargs)


def _below_autograd(function, *args, **kwargs):
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
    ):
        return function(*args, **kwargs)


def _count(kind, name):
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if "/torch/" not in file and file != __file__:
            counts[kind, name, f"{file}:{line}"] += 1
            return
    counts[kind, name, "backward"] += 1


def _on_host(tensor):
    """The same memory, seen as a CPU tensor."""
    if not tensor.is_cuda:
        return tensor
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), _CPU, own.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _copy(to, source, non_blocking=False):
    if to.is_cuda == source.is_cuda:
        _count("kernel", "copy_")
    elif to.numel():
        way, host = ("to device", source) if to.is_cuda else ("to host", to)
        _count("copy" if non_blocking and host.is_pinned() else "wait", way)
    _on_host(to).copy_(_on_host(source))
    return to


def _run_on_host(operator, name, *args, **kwargs):
    device = _checked_device(operator, name, args, kwargs)
    _count("wait" if name in _WAITING else "kernel", name)
    host_args, host_kwargs = tree_map_only(torch.Tensor, _on_host, (args, kwargs))
    arguments = operator._schema.arguments
    for output in (argument.name for argument in arguments if argument.is_out):
        if isinstance(kwargs[output], torch.Tensor) and not kwargs[output].numel():
            host_kwargs[output] = torch.empty(0, dtype=kwargs[output].dtype)  # It has to grow.
    if "device" in kwargs:
        host_kwargs["device"] = _CPU
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    given = zip(arguments, args, strict=False)
    if any(str(wanted.type) == "Tensor" and isinstance(a, int | float) for wanted, a in given):
        operator = operator.overloadpacket  # A wrapped number has arrived as a plain one.
    if draws:
        result = _drawn_as_by_cuda(operator, device, host_args, host_kwargs)
    elif name in _PRODUCTS and args[0].dtype in _HALF_TYPES and "out" not in kwargs:
        result = _in_fp32(operator, args[0].dtype, host_args, host_kwargs)
    else:
        result = operator(*host_args, **host_kwargs)
    pairs = zip(tree_leaves((host_args, host_kwargs)), tree_leaves((args, kwargs)), strict=False)
    originals = {id(on_host): original for on_host, original in pairs}
    return tree_map_only(torch.Tensor, partial(_on_device, device, originals), result)


def _checked_device(operator, name, args, kwargs):
    """CUDA's rule: all on one device, apart from CPU scalars that are only read, and indices."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    device = next((t.device for t in tensors if t.is_cuda), None) or kwargs["device"]
    strays = [t for t in tensors if t.device != device and (t.is_cuda or t.dim())]
    if operator._schema.arguments[0].is_write and args:
        strays += [written for written in tree_leaves(args[0])[:1] if not written.is_cuda]
    if name in _INDEXING and args[0].is_cuda:
        indices = [index for index in args[1] if index is not None]
        strays = [t for t in strays if not any(t is index for index in indices)]
        for index in indices:
            if index.is_cpu or index.dtype == torch.bool:
                _count("wait", f"{name} by a mask or CPU indices")
    if strays and name != "_foreach_copy_":
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {device} and "
            f"{strays[0].device} in {operator}"
        )
    return device


def _in_fp32(operator, dtype, args, kwargs):
    """As tensor cores accumulate. Most CPUs take a hundred times as long in half precision."""
    if any(isinstance(arg, torch.Tensor) and arg.dtype != dtype for arg in args):
        return operator(*args, **kwargs)  # It refuses them.
    result = operator(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), result)


def _drawn_as_by_cuda(operator, device, args, kwargs):
    """The numbers follow the seed and offset of CUDA's generator, but are not a GPU's."""
    generator = kwargs.get("generator") or torch.cuda.default_generators[device.index]
    generator.set_offset(generator.get_offset() + 4)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(
            hash((generator.initial_seed(), generator.get_offset()))
        )
        return operator(*args, **{k: v for k, v in kwargs.items() if k != "generator"})


def _on_device(device, originals, result):
    """The argument that a result stands for, or a copy from CUDA's allocator."""
    tensor = originals.get(id(result))
    if tensor is None:
        shape, strides = result.shape, result.stride()
        tensor = torch.empty_strided(shape, strides, dtype=result.dtype, device=device)
    elif tensor.data_ptr() == result.data_ptr():
        return tensor
    elif tensor.shape != result.shape:
        tensor.resize_(result.shape)
    _on_host(tensor).copy_(result)
    return tensor

"""The CPU's kernels in place of CUDA's. Under the stand-in, this is the module `standin`.

Each call first goes to CUDA's own implementation in a dry run, whose launches do nothing. That runs
the checks that CUDA makes on the host, which are often stricter than the CPU's.
"""

import ctypes
import os
import re
import sys
import threading
import traceback
import warnings
from collections import Counter
from functools import cache, partial

import torch
import torch.distributed as dist

counts = Counter()
"""By kind, operator and the first line outside torch. A "kernel" is an operator, a "copy" is an
asynchronous one of pinned memory, and at a "wait" the host would wait for the device."""

UNCHECKED = {
    "They call cuSOLVER, cuFFT or cuBLAS's solvers, whose answers steer the host": (
        r"_?linalg_(?!vector_norm|cross)|_?cholesky|geqrf|ormqr|triangular_solve|_fft_"
    ),
    "The host reads what an earlier kernel has computed": (
        r"isin\.|segment_reduce\.|repeat_interleave\."
    ),
    "It wraps a number on the device, which Python cannot be handed": r"pow\.Scalar",
}
"""The operators that have no dry run, by the reason. Nor have cuDNN, fused attention, sparse
tensors, and the Triton kernels that torch puts in the place of a few of its own."""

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
# In half precision, most CPUs take a hundred times as long over the products, and the CPU's norms
# keep their statistics in another type than CUDA's do.
_IN_FP32 = {
    *("mm", "addmm", "bmm", "convolution", "convolution_backward"),
    *("native_batch_norm", "native_batch_norm_backward"),
    *("native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm"),
}
_HALF_TYPES = (torch.bfloat16, torch.float16)
_CPU = torch.device("cpu")
_CUDA_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_library = torch.library.Library("aten", "IMPL")
_runtime = ctypes.PyDLL(os.environ["STANDIN_RUNTIME"])
_thread = threading.local()
_result_types = {}
"""By the signature of each call that has passed its dry run."""


def install():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    with warnings.catch_warnings(action="ignore"):
        for full_name in names | {"convolution", "convolution_backward", "copy_"}:
            name, _, overload = full_name.partition(".")
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if name not in _NATIVE and not operator.is_view:
                cudas = torch.library.get_kernel(operator, "CUDA")
                run = partial(_dispatch, operator, name, cudas)
                _library.impl(full_name, run, "CUDA", allow_override=True)
    torch.cuda._raw_device_count_nvml = lambda: int(os.environ.get("STANDIN_GPUS", 1))
    torch.backends.cudnn.enabled = False
    if hasattr(torch.backends.cuda, "cublas_workspace_size"):  # A dry run needs none.
        torch.backends.cuda.cublas_workspace_size(0)
        torch.backends.cuda.cublaslt_workspace_size(0)
    for attention in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{attention}_sdp")(False)
    dist.init_process_group = partial(_without_nccl, dist.init_process_group)


def _without_nccl(start, backend=None, *args, **kwargs):
    """gloo for CUDA tensors alone, so that a CPU tensor is refused as NCCL would refuse it."""
    return start("cuda:gloo" if backend == "nccl" else backend, *args, **kwargs)


def _dispatch(operator, name, cudas, *args, **kwargs):
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
    ):
        if getattr(_thread, "is_dry", False):  # CUDA's implementation calls other operators.
            if (
                operator is torch.ops.aten.nonzero.default
            ):  # Indexing by a mask needs its true size.
                return _on_device(args[0].device, {}, _on_host(args[0]).nonzero())
            return _call_cudas(operator, cudas, args, kwargs)
        if name == "copy_":
            return _copy(*args, **kwargs)
        device = _checked_device(operator, name, args, kwargs)
        signature = operator, _signature((args, kwargs)), _determinism()
        if signature not in _result_types:
            _result_types[signature] = _dry_run(operator, cudas, device, args, kwargs)
        return _run_on_host(operator, name, device, _result_types[signature], args, kwargs)


def _tensors(value):
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(function, value):
    """With each tensor replaced. torch's tree_map would take most of an operator's time."""
    if isinstance(value, list | tuple):
        items = [_mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


def _signature(value):
    """What a check on the host may depend on. Floats, such as rates, change in every step."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.shape, value.stride()
    if isinstance(value, list | tuple | dict):
        return tuple(map(_signature, value.items() if isinstance(value, dict) else value))
    return type(value), None if isinstance(value, float | torch.Generator) else value


def _determinism():
    is_wanted = torch.are_deterministic_algorithms_enabled()
    return is_wanted, torch.is_deterministic_algorithms_warn_only_enabled()


def _dry_run(operator, cudas, device, args, kwargs):
    """Raises what CUDA would raise on the host. Returns the types of its results."""
    if any(re.match(pattern, operator.__name__) for pattern in UNCHECKED.values()):
        return None
    # Nothing is written, but an output may be resized.
    outputs = [argument.name for argument in operator._schema.arguments if argument.is_out]
    kwargs = kwargs | {output: _mapped(_scratch, kwargs[output]) for output in outputs}
    generator = _generator(device, kwargs)
    offset = generator.get_offset()
    _thread.is_dry = True
    _runtime.standin_set_dry(1)
    try:
        return [result.dtype for result in _tensors(_call_cudas(operator, cudas, args, kwargs))]
    finally:
        _runtime.standin_set_dry(0)
        _thread.is_dry = False
        generator.set_offset(offset)


def _scratch(like):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)


def _call_cudas(operator, cudas, args, kwargs):
    wrapped = _wrapped_numbers(operator, args)
    args = [torch.tensor(a, device=_CPU) if n in wrapped else a for n, a in enumerate(args)]
    return cudas.call_boxed(_CUDA_KEY, *args, **kwargs)


def _wrapped_numbers(operator, args):
    """The places of the tensors that have arrived as plain numbers."""
    numbers = [place for place, arg in enumerate(args) if isinstance(arg, int | float | complex)]
    return [place for place in numbers if place in _tensor_places(operator)]


@cache
def _tensor_places(operator):
    return {
        n for n, wanted in enumerate(operator._schema.arguments) if str(wanted.type) == "Tensor"
    }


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


def _run_on_host(operator, name, device, result_types, args, kwargs):
    _count("wait" if name in _WAITING else "kernel", name)
    host_args, host_kwargs = _mapped(_on_host, (args, kwargs))
    for output in (argument.name for argument in operator._schema.arguments if argument.is_out):
        if isinstance(kwargs[output], torch.Tensor) and not kwargs[output].numel():
            host_kwargs[output] = torch.empty(0, dtype=kwargs[output].dtype)  # It has to grow.
    if "device" in kwargs:
        host_kwargs["device"] = _CPU
    kernel = operator.overloadpacket if _wrapped_numbers(operator, args) else operator
    kernel = _CUDA_ONLY.get(name, kernel)
    if name.endswith("mm") and operator._overloadname.startswith("dtype"):
        result = _product_in_type(operator.overloadpacket, *host_args, **host_kwargs)
    elif torch.Tag.nondeterministic_seeded in operator.tags:
        result = _drawn_as_by_cuda(kernel, device, host_args, host_kwargs)
    elif name in _IN_FP32 and args[0].dtype in _HALF_TYPES and "out" not in kwargs:
        result = _in_fp32(name, kernel, result_types, host_args, host_kwargs)
    else:
        result = kernel(*host_args, **host_kwargs)
    pairs = zip(_tensors((host_args, host_kwargs)), _tensors((args, kwargs)), strict=True)
    originals = {id(on_host): original for on_host, original in pairs}
    return _mapped(partial(_on_device, device, originals), result)


def _checked_device(operator, name, args, kwargs):
    """CUDA's rule: all on one device, apart from CPU scalars that are only read, and indices."""
    tensors = _tensors((args, kwargs))
    device = next((t.device for t in tensors if t.is_cuda), None) or kwargs["device"]
    strays = [t for t in tensors if t.device != device and (t.is_cuda or t.dim())]
    if operator._schema.arguments[0].is_write and args:
        strays += [written for written in _tensors(args[0])[:1] if not written.is_cuda]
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


def _in_fp32(name, kernel, result_types, args, kwargs):
    """As CUDA accumulates. The dry run has refused the types that do not go together."""
    exact, types = _mapped(torch.Tensor.float, args), iter(result_types)
    result = kernel(*exact, **kwargs)
    if name == "native_batch_norm":
        for running, updated in zip(_tensors(args[3:5]), _tensors(exact[3:5]), strict=True):
            running.copy_(updated)
    return _mapped(lambda tensor: tensor.to(next(types, tensor.dtype)), result)


def _generator(device, kwargs):
    torch.cuda.init()
    return kwargs.get("generator") or torch.cuda.default_generators[device.index or 0]


def _drawn_as_by_cuda(operator, device, args, kwargs):
    """The numbers follow the seed and offset of CUDA's generator, but are not a GPU's."""
    generator = _generator(device, kwargs)
    generator.set_offset(generator.get_offset() + 4)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(
            hash((generator.initial_seed(), generator.get_offset()))
        )
        return operator(*args, **{k: None if k == "generator" else v for k, v in kwargs.items()})


def _on_device(device, originals, result):
    """The argument that a result stands for, or a copy from CUDA's allocator."""
    tensor = originals.get(id(result))
    if tensor is None:
        shape, strides = result.shape, result.stride()
        tensor = torch.empty_strided(shape, strides, dtype=result.dtype, device=device)
    elif tensor.shape != result.shape:
        tensor.resize_(result.shape)
    elif tensor.data_ptr() == result.data_ptr():
        return tensor
    _on_host(tensor).copy_(result)
    return tensor


# The kernels that the CPU lacks. SyncBatchNorm's have the arithmetic of ATen's Normalization.cuh.


def _product_in_type(product, *args, **kwargs):
    *operands, dtype = args
    return product(*(operand.to(dtype) for operand in operands), **kwargs)


def _histc(input, *args):
    """CUDA's takes integers too, and mixtures of experts count their tokens so."""
    return torch.histc(input.double(), *args).to(input.dtype)


def _fused_rms_norm_backward(gradient, input, shape, inverse_rms, weight, wanted):
    normalised, axes = _exact(input) * inverse_rms, list(range(-len(shape), 0))
    scaled = _exact(gradient) if weight is None else _exact(gradient) * weight
    grad_input = (scaled - normalised * (scaled * normalised).mean(axes, True)) * inverse_rms
    grad_weight = (gradient * normalised).sum_to_size(shape)
    return grad_input.to(input.dtype), grad_weight.to(weight.dtype) if wanted[1] else None


def _exact(input):
    return input.to(torch.promote_types(input.dtype, torch.float32))


def _other_axes(input):
    return [0, *range(2, input.dim())]


def _per_channel(input, *vectors):
    return [vector.reshape(-1, *[1] * (input.dim() - 2)) for vector in vectors]


def _batch_norm_stats(input, eps):
    variance, mean = torch.var_mean(_exact(input), _other_axes(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _batch_norm_gather_stats_with_counts(
    _input, means, inverse_stds, running_mean, running_var, momentum, eps, counts
):
    """It merges the ranks in order, so that a first count of zero gives NaN, as on CUDA."""
    mean, squares, seen = 0, 0, 0
    for rank_mean, inverse_std, count in zip(means, inverse_stds, counts, strict=True):
        share = count / (seen + count)
        squares += (inverse_std**-2 - eps) * count + (mean - rank_mean) ** 2 * seen * share
        mean, seen = mean + (rank_mean - mean) * share, int(seen + count)
    if running_mean is not None:
        running_mean.copy_((1 - momentum) * running_mean + momentum * mean)
        running_var.copy_((1 - momentum) * running_var + momentum * squares / (seen - 1))
    return mean, (squares / seen + eps).rsqrt()


def _batch_norm_elemt(input, weight, bias, mean, inverse_std, _eps):
    scale = inverse_std if weight is None else inverse_std * weight
    mean, scale, bias = _per_channel(input, mean, scale, mean * 0 if bias is None else bias)
    return ((input - mean) * scale + bias).to(input.dtype)


def _batch_norm_backward_reduce(gradient, input, mean, inverse_std, weight, *_wanted):
    centred, axes = input - _per_channel(input, mean)[0], _other_axes(input)
    sums, products = _exact(gradient).sum(axes), (gradient * centred).sum(axes)
    dtype = mean.dtype if weight is None else weight.dtype
    return sums, products, (products * inverse_std).to(dtype), sums.to(dtype)


def _batch_norm_backward_elemt(gradient, input, mean, inverse_std, weight, sums, products, counts):
    scale, count = inverse_std if weight is None else inverse_std * weight, counts.sum()
    vectors = mean, sums / count, inverse_std**2 * products / count, scale
    mean, offset, slope, scale = _per_channel(input, *vectors)
    return ((gradient - offset - (input - mean) * slope) * scale).to(input.dtype)


_CUDA_ONLY = {
    "histc": _histc,
    "_fused_rms_norm_backward": _fused_rms_norm_backward,
    "batch_norm_stats": _batch_norm_stats,
    "batch_norm_gather_stats_with_counts": _batch_norm_gather_stats_with_counts,
    "batch_norm_elemt": _batch_norm_elemt,
    "batch_norm_backward_reduce": _batch_norm_backward_reduce,
    "batch_norm_backward_elemt": _batch_norm_backward_elemt,
}

"""BatchNorm over a batch that ranks share is BatchNorm over the whole batch. Threads are ranks."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F

from anyrank.models.batch_norm import Ranks, normalize_batch
from tests import standin

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
CHANNELS = 5


def on_threads(work, parts, fillers=()):
    """What `work` returns for each part."""
    barrier, offered = threading.Barrier(len(parts), timeout=60), {}

    def run(rank):
        def total(values):
            offered[rank] = values
            barrier.wait()
            result = sum(offered[other] for other in range(len(parts)))
            barrier.wait()
            return result

        try:
            # Otherwise all backward passes would queue on the GPU's one thread.
            with torch.autograd.set_multithreading_enabled(False):
                return work(parts[rank], Ranks(total, rank, len(parts), rank in fillers))
        except threading.BrokenBarrierError:
            return None  # Another thread's error is the one to show.
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(parts)) as pool:
        return list(pool.map(run, range(len(parts))))


def step(normalize, input, penalized=False):
    """The output, the gradients of the input, weight and bias, and the running statistics."""
    exact = {"dtype": torch.promote_types(input.dtype, torch.float32), "device": input.device}
    weight = torch.linspace(0.5, 2, CHANNELS, **exact).requires_grad_()
    bias = torch.linspace(-1, 1, CHANNELS, **exact).requires_grad_()
    running = torch.zeros(CHANNELS, **exact), torch.ones(CHANNELS, **exact)
    input = input.detach().requires_grad_()
    output = normalize(input, *running, weight, bias)
    loss = output.to(weight.dtype).sin().sum()
    if penalized:
        loss = loss + torch.autograd.grad(loss, input, create_graph=True)[0].square().sum()
    return output, *torch.autograd.grad(loss, [input, weight, bias]), *running


def shared_step(input, ranks, **options):
    return step(lambda *given: normalize_batch(*given, 0.1, 1e-5, ranks), input, **options)


def assert_is_whole_batch(results, whole, tolerance, **options):
    expected = step(lambda *given: F.batch_norm(*given, True), whole.cpu().double(), **options)
    outputs, grad_inputs, grad_weights, grad_biases, means, variances = zip(*results, strict=True)
    actual = [torch.cat(outputs), torch.cat(grad_inputs), sum(grad_weights), sum(grad_biases)]
    for value, wanted in zip([*actual, means[0], variances[-1]], expected, strict=True):
        limit = tolerance * wanted.abs().max().item()
        torch.testing.assert_close(value.cpu().double(), wanted, atol=limit, rtol=0)
    assert outputs[0].dtype == whole.dtype


def samples(*shape):
    return 3 + 2 * torch.randn(7, CHANNELS, *shape, generator=torch.Generator().manual_seed(0))


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)],
)
@pytest.mark.parametrize("layout", ["rows", "images", "channels last", "volumes", "strided"])
def test_ranks_with_no_samples_or_with_fillers_change_nothing(device, dtype, tolerance, layout):
    whole = {
        "rows": samples,
        "images": lambda: samples(4, 3),
        "channels last": lambda: samples(4, 3).contiguous(memory_format=torch.channels_last),
        "volumes": lambda: samples(2, 3, 2).contiguous(memory_format=torch.channels_last_3d),
        "strided": lambda: samples(4, 3).transpose(2, 3),
    }[layout]().to(device, dtype)
    parts = [whole[:0], whole[:4], whole[4:5], whole[5:], whole[:2] * 100]
    *real, filler = on_threads(shared_step, parts, fillers=[4])
    assert_is_whole_batch(real, whole, tolerance)
    assert torch.equal(filler[-1], real[0][-1])


@on_each_device
def test_a_gradient_penalty_passes_through_all_ranks(device):
    whole = samples(4, 3).transpose(2, 3).to(device)
    results = on_threads(lambda *given: shared_step(*given, penalized=True), whole.split(4))
    assert_is_whole_batch(results, whole, 1e-4, penalized=True)


@on_each_device
@pytest.mark.parametrize("size", [0, 1])
def test_a_layer_that_gets_too_few_values_on_all_ranks_keeps_its_statistics(device, size):
    whole = samples().to(device)
    for *_, grad_bias, mean, variance in on_threads(shared_step, [whole[:0], whole[:size]]):
        assert (mean.tolist(), variance.tolist()) == ([0] * CHANNELS, [1] * CHANNELS)
        assert grad_bias.isfinite().all()


@pytest.mark.gpu
@pytest.mark.skipif(not standin.IS_ACTIVE, reason="a real GPU counts nothing")
def test_gpus_use_sync_batch_norms_kernels_and_the_host_never_waits():
    whole, counts = samples(4, 3).cuda(), sys.modules["standin"].counts
    counts.clear()
    on_threads(shared_step, [whole[:0], whole, whole[:2]], fillers=[2])
    assert {kind for kind, *_ in counts} == {"kernel"}
    assert {name for _, name, _ in counts if "batch_norm" in name} == {
        *("batch_norm_stats", "batch_norm_gather_stats_with_counts", "batch_norm_elemt"),
        *("batch_norm_backward_reduce", "batch_norm_backward_elemt"),
    }

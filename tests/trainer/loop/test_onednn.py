"""trainer.onednn_matmul, against float64 and the plain loop."""

import itertools
import platform
from contextlib import contextmanager

import lab
import pytest
import torch
from torch.nn import functional as F

from anyrank.general_util.errors import UserError
from anyrank.trainer.loop.torch_settings import onednn_matmul
from tests.plain import ENGINES, assert_has_weights, own, plain_loop
from tests.support import run_command

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")

CPU = torch.device("cpu")
BROAD = own("broad", "Table", "trainer.onednn_matmul=true", "trainer.max_epochs=2")
BROAD += ["trainer.batch_size=41", "trainer.micro_batch_size=41"]


@contextmanager
def onednn_calls():
    calls = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield calls
    calls += [event for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]


def layouts(rows, columns):
    yield torch.randn(rows, columns)
    yield torch.randn(columns, rows).t()
    yield torch.randn(rows + 3, columns)[3:]
    yield torch.randn(rows, columns + 5)[:, 1:-4]
    yield torch.randn(2 * columns, 2 * rows)[::2, ::2].t()
    yield torch.randn(1, columns).expand(rows, -1)
    yield torch.randn(()).expand(rows, columns)
    yield torch.randn(rows, columns, dtype=torch.complex64).conj().imag  # Negated lazily.


def assert_close(actual, exact):
    torch.testing.assert_close(actual, exact.float(), atol=1e-4 * exact.abs().max().item(), rtol=0)


def plain_broad():
    def loss_of(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    return plain_loop(lab.broad, lab.Table(), loss_of, epochs=2, size=41)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1031, 515, 33), (35, 257, 2049)])
def test_products_are_right_for_any_strides(rows, depth, columns):
    torch.manual_seed(0)
    pairs = list(itertools.product(layouts(rows, depth), layouts(depth, columns)))
    bias = torch.randn(2 * columns)[::2]
    with onednn_calls() as calls, onednn_matmul(CPU):
        for left, right in pairs:
            exact, product = left.double() @ right.double(), left @ right
            assert product.is_contiguous()
            assert_close(product, exact)
            assert_close(torch.addmm(bias, left, right), exact + bias)
    assert len(calls) == 2 * len(pairs)


def test_all_other_products_are_torchs_own():
    torch.manual_seed(0)
    square = torch.randn(256, 256)

    def others():
        with torch.autocast("cpu", torch.bfloat16):
            yield F.linear(square, square, square[0])
        yield square[:40] @ square
        yield square[:0] @ square
        yield square.double() @ square.double()
        yield square.cfloat().mul(1j).conj() @ square.cfloat()
        yield torch.addmm(square, square, square)
        yield torch.addmm(square[:, :1], square, square)
        yield torch.addmm(square[0], square, square, alpha=2)
        yield torch.addmm(square[0] * torch.nan, square, square, beta=0)

    expected = list(others())
    with onednn_calls() as calls:
        with onednn_matmul(CPU):
            torch.testing.assert_close(list(others()), expected, atol=0, rtol=0)
            with pytest.raises(RuntimeError, match="cannot be multiplied"):
                square @ torch.ones(300, 256)
            with pytest.raises(RuntimeError, match="dtype"):
                torch.addmm(square[0].double(), square, square)
        square @ square  # The process has its own kernels back.
    assert not calls


def test_higher_derivatives_and_values_that_are_not_finite_pass_through():
    torch.manual_seed(0)
    tensors = [torch.randn(300, 256), torch.randn(260, 256) / 16, torch.randn(260)]

    def penalty_gradients(dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
        (slope,) = torch.autograd.grad(F.linear(*leaves).tanh().sum(), leaves[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaves)

    with onednn_matmul(CPU):
        for pair in zip(*map(penalty_gradients, (torch.float32, torch.float64)), strict=True):
            assert_close(*pair)
        tensors[0][7, 3] = torch.nan
        assert F.linear(*tensors).isnan().all(dim=1).nonzero().tolist() == [[7]]


def test_a_run_is_the_plain_loops_and_predicts_with_the_same_kernels(train, tmp_path):
    with onednn_calls() as calls:
        run = train(*BROAD)
    assert len(calls) >= 2 * 3  # Each step's forward pass, and its two gradients.
    assert_has_weights(run.path, plain_broad())
    with onednn_calls() as calls:
        run_command("predict", run.path, "test", "--output", tmp_path / "a.csv", "--device=cpu")
    assert calls


def test_where_it_has_no_effect_the_user_is_told(train, monkeypatch, capsys):
    with pytest.raises(UserError, match=r"does not combine with trainer\.compile"):
        train(*BROAD, "trainer.compile=true")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    with onednn_calls() as calls:
        train(*BROAD)
    assert not calls and "onednn_matmul has no effect here" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.extended
def test_engines_on_two_ranks_give_the_plain_loops_weights(on_ranks, tmp_path):
    jobs = {
        name: [*BROAD, *ENGINES[name], f"run_dir={tmp_path / name}"]
        for name in ("ddp", "bitwise", "fsdp", "zero3")
    }
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for name in jobs:
        assert_has_weights(tmp_path / name, plain_broad())

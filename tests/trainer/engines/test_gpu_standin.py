"""What CUDA refuses on the host fails here too, though the CPU's kernels would take it."""

import pytest
import torch
from torch.nn import functional as F

pytestmark = pytest.mark.gpu


def half_the_running_statistics(device):
    rows = torch.ones(4, 3, device=device)
    return torch.batch_norm_update_stats(rows, torch.zeros(3, device=device), None, 0.0)[0]


def product_of_integers(device):
    square = torch.ones(3, 3, dtype=torch.int64, device=device)
    return square @ square


def norm_with_wider_weights(device):
    rows, weight = torch.ones(4, 3, device=device), torch.ones(3, device=device)
    return F.layer_norm(rows.bfloat16(), [3], weight, weight)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (half_the_running_statistics, "running_var"),
        (product_of_integers, "not implemented for 'Long'"),
        (norm_with_wider_weights, "BFloat16"),
    ],
)
def test_cudas_own_checks_run(call, message):
    assert call("cpu").isfinite().all()
    for _ in range(2):  # Only what has passed is remembered.
        with pytest.raises(RuntimeError, match=message):
            call("cuda")


def test_the_checks_change_no_tensor_and_no_random_number():
    draws = []
    for _ in range(2):  # The first time, these shapes are new to the stand-in.
        torch.manual_seed(0)
        draws.append(torch.rand(7, 11, 13, device="cuda").add_(1).cumsum_(0).cpu())
    assert torch.equal(*draws)
    assert 1 <= draws[0][0].min() <= draws[0][0].max() <= 2


def test_rows_can_be_written_through_a_mask():
    rows, mask = torch.zeros(3, 2, device="cuda"), torch.tensor([True, False, True], device="cuda")
    rows[mask] = torch.ones(2, 2, device="cuda")
    assert rows.sum(1).tolist() == [2, 0, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_has_the_cpus_gradients(dtype):
    gradients = []
    for device in ("cpu", "cuda"):
        norm = torch.nn.RMSNorm(6, 1e-6, device=device, dtype=dtype)
        rows = torch.arange(48.0).sin().view(2, 4, 6).to(device, dtype).requires_grad_()
        own = torch.autograd.grad(norm(rows).exp().sum(), [rows, norm.weight])
        gradients.append([gradient.cpu().float() for gradient in own])
    limit = 1e-5 if dtype == torch.float32 else 5e-2
    torch.testing.assert_close(*gradients, atol=limit, rtol=limit)

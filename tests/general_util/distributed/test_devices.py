"""Decisions about hardware that this machine need not have."""

import socket
from types import SimpleNamespace

import psutil
import pytest
import torch

from anyrank.general_util.accelerator import (
    accelerator_of,
    find_device,
    has_kernels,
    mention_idle_gpus,
)
from anyrank.general_util.distributed.topology import Topology
from anyrank.general_util.distributed.world import gloo_interface, outward_address
from anyrank.general_util.errors import UserError

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
H100 = SimpleNamespace(name="H100", major=9, minor=0)


@pytest.fixture
def gpus(monkeypatch):
    """The list of those that torch sees."""
    present = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(present))
    monkeypatch.setattr(torch.cuda, "get_device_properties", present.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return present


@pytest.mark.parametrize(
    ("capability", "built_for", "runs"),
    [
        ((7, 0), CUDA_13, False),  # V100
        ((8, 9), CUDA_13, True),  # RTX 4090
        ((13, 0), CUDA_13, True),
        ((7, 0), CUDA_12_6, True),
        ((12, 0), CUDA_12_6, False),  # RTX 5090
        ((10, 3), ["sm_100a"], False),
        ((9, 0), ["sm_90a"], True),
        ((9, 0), [], True),
    ],
)
def test_which_gpus_a_build_runs_on(capability, built_for, runs):
    assert has_kernels(capability, built_for) == runs


def test_a_rank_takes_its_own_gpu_or_the_only_one_that_it_is_shown(gpus):
    second, crowded = Topology("slurm", 5, 8, 1, 4), Topology("torchrun", 1, 2, 1, 2)
    assert find_device("auto", second) == torch.device("cpu")
    with pytest.raises(UserError, match="no CUDA device"):
        find_device("cuda", Topology())
    gpus.append(H100)
    assert find_device("auto", second) == torch.device("cuda:0")
    assert find_device("cuda", crowded, "gloo") == torch.device("cuda:0")
    with pytest.raises(UserError, match="2 ranks and 1 GPUs"):
        find_device("auto", crowded)
    gpus += [H100] * 3
    assert find_device("auto", second) == torch.device("cuda:1")


def test_a_gpu_without_kernels_is_passed_over_or_refused(gpus, capsys):
    gpus.append(SimpleNamespace(name="V100", major=7, minor=0))
    assert find_device("auto", Topology()) == torch.device("cpu")
    assert "no kernels for GPU 0 (V100, sm_70)" in capsys.readouterr().out
    for asked, topology in (("cuda", Topology()), ("auto", Topology("torchrun", 1, 2, 0, 1))):
        with pytest.raises(UserError, match="no kernels for GPU 0"):
            find_device(asked, topology)
    gpus.append(H100)
    assert find_device("auto", Topology()) == torch.device("cuda:1")


def test_idle_gpus_are_mentioned_unless_one_was_picked(gpus, monkeypatch, capsys):
    def mention(asked, device, topology):
        mention_idle_gpus(asked, torch.device(device), topology)
        return capsys.readouterr().out

    two = Topology("torchrun", 0, 2, 0, 2)
    gpus += [H100] * 2
    assert mention("auto", "cuda", two) == ""
    gpus += [H100] * 2
    assert "dist.nproc=4" in mention("auto", "cuda", Topology())
    assert "2 of the node's 4 GPUs" in mention("cuda", "cuda", two)
    assert mention("cuda:1", "cuda", Topology()) == ""
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert "trainer.device=mps" in mention("auto", "cpu", Topology())


def test_mps_takes_one_rank_on_a_mac(gpus, monkeypatch):
    with pytest.raises(UserError, match="no Apple GPU"):
        find_device("mps", Topology())
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert find_device("mps", Topology()) == torch.device("mps")
    with pytest.raises(UserError, match="2 ranks"):
        find_device("mps", Topology("anyrank", 0, 2, 0, 2))


def test_tf32_is_as_in_plain_pytorch_unless_the_run_is_deterministic(monkeypatch):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul

    def switches(precision, deterministic):
        with accelerator_of(torch.device("cuda")).choosing_kernels(precision, deterministic):
            return cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32

    plain = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
    assert switches("fp32", deterministic=False) == (True, *plain[1:])
    assert switches("fp32", deterministic=True) == (False, False, False)
    assert switches("tf32", deterministic=True) == (False, True, True)
    assert (cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32) == plain
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert switches("bf16", deterministic=False) == (False, True, False)


def test_gloo_gets_the_interface_of_the_rendezvous_where_the_host_name_is_loopback(monkeypatch):
    interfaces = {
        "lo": ["127.0.0.1"],
        "docker0": ["172.17.0.1"],
        "eno1": ["fe80::1%eno1", "10.0.0.5"],
    }
    listed = {
        name: [SimpleNamespace(family=socket.AF_INET, address=ip) for ip in ips]
        for name, ips in interfaces.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)

    def chosen(outward, by_name):
        def resolve(*_):
            if by_name is None:
                raise socket.gaierror
            return [(None, None, None, None, (by_name, 0))]

        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        return gloo_interface(outward)

    assert chosen("10.0.0.5", "127.0.1.1") == chosen("10.0.0.5", None) == "eno1"
    assert chosen("10.0.0.5", "172.17.0.1") is None
    assert chosen(None, "127.0.1.1") is None

    remote = SimpleNamespace(getsockname=lambda: ("::ffff:10.0.0.5", 20000, 0, 0))
    with socket.create_server(("127.0.0.1", 0)) as local:
        assert outward_address([local]) is None
        assert outward_address([local, remote]) == "10.0.0.5"

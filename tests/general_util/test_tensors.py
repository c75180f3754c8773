import hashlib

import pytest
import torch

from anyrank.general_util.tensors import checksum, digest


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_hashing_reads_the_bytes_and_leaves_the_storage_resizable(shape):
    weight = torch.nn.Parameter(torch.randn(shape))
    content = str(list(shape)).encode() + weight.detach().clone().numpy().tobytes()
    assert digest(weight) == hashlib.sha256(content).hexdigest()
    assert checksum(weight) == checksum(weight.clone())
    assert weight.untyped_storage().resizable()

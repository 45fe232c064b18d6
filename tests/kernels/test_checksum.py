import pytest
import torch

pytest.importorskip("triton")

from gpt2rt_kernels import checksum
from gpt2rt_kernels.checksum import checksums


def test_a_change_shows_in_its_own_tensor_only(device, monkeypatch):
    monkeypatch.setattr(checksum, "_MAX_PARTS", 2)  # so that a program takes several blocks
    unaligned = torch.randn(8, device=device).half()[1:]
    tensors = [torch.randn(5 * 4096 + 3, device=device), torch.randn(1, device=device), unaligned]
    before = checksums(tensors)
    assert checksums([tensor.clone() for tensor in tensors]) == before
    for which, place in ((0, 0), (0, 3 * 4096), (0, -1), (1, 0), (2, -1)):
        tensors[which].view(torch.uint8)[place * tensors[which].itemsize] ^= 1
        after = checksums(tensors)
        assert [a != b for a, b in zip(after, before, strict=True)] == [i == which for i in range(3)]
        before = after


def test_order_matters(device):
    values = torch.randn(64, 64, device=device)
    assert len(set(checksums([values, values.T.contiguous(), values.flip(0), -values]))) == 4

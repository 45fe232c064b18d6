import pytest
import torch

from gpt2rt_kernels import adamw
from tests.tolerance import assert_close


def new_buffers(device):
    weights = torch.randn(3 * adamw.BLOCK, device=device) * 0.02
    return adamw.Buffers(weights, *(torch.zeros_like(weights) for _ in range(3)), weights.half())


@pytest.mark.parametrize(("clip", "betas"), [(0, (0.9, 0.999)), (20.0, (0.9, 0.95)), (1e3, (0.0, 0.99))])
def test_follows_pytorch(device, clip, betas):
    buffers, steps = new_buffers(device), torch.zeros((), device=device)
    parts = [part.double().requires_grad_() for part in buffers.weights.split(2 * adamw.BLOCK)]
    groups = [{"params": parts[:1], "weight_decay": 0.3}, {"params": parts[1:], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 0.01, betas, 1e-6)
    for size in (1.0, 0.1, 3.0, 1e-5, 1.0):
        for part, gradient in zip(parts, buffers.gradients.normal_(std=size).split(2 * adamw.BLOCK), strict=True):
            part.grad = gradient.double()
        expected_norm = torch.nn.utils.clip_grad_norm_(parts, clip or torch.inf)
        optimizer.step()
        options = {"lr": 0.01, "betas": betas, "eps": 1e-6, "weight_decay": 0.3, "clip": clip}
        assert_close(adamw.update(buffers, steps, decayed=2 * adamw.BLOCK, **options), expected_norm)
        assert_close(buffers.weights, torch.cat(parts))
        assert torch.equal(buffers.working_copy, buffers.weights.half())
        assert not buffers.gradients.any()
    assert steps == 5


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(device, poison):
    buffers, steps = new_buffers(device), torch.zeros((), device=device)
    before = [tensor.clone() for tensor in buffers]
    buffers.gradients.normal_()[5] = poison
    norm = adamw.update(buffers, steps, decayed=0, lr=0.1, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1, clip=1)
    assert not norm.isfinite()
    assert steps == 0
    assert all(map(torch.equal, buffers, before))

"""Every training kernel compiles for real cards, fits their shared memory, and uses their fast instructions."""

import pytest
import torch

from gpt2rt_kernels import functions
from tests.kernels.offline import SHARED_MEMORY, compiled

PRODUCTS = {"_linear_gelu_kernel", "_linear_slope_kernel", "_exp_logits_kernel", "_logits_kernel"}


def training_step(dtype_name, head_size, dropout):
    """One block of GPT-2 124M and its head, forward and backward. Dropout brings padding and documents with it."""
    dtype, n_head, width = getattr(torch, dtype_name), 12, 12 * head_size

    def new(*shape):
        return torch.empty(shape, device="meta", requires_grad=True)

    vector, ids = new(width), torch.empty(4, 1024, dtype=torch.long, device="meta")
    normed, stream = functions.add_layer_norm(
        new(4, 1024, width).to(dtype), new(4, 1024, width), vector, vector, 1e-5, dropout, dtype
    )
    qkv = functions.linear(normed, new(3 * width, width), new(3 * width), dtype)
    mixed = functions.attention(qkv, n_head, None, None, *[ids if dropout else None] * 2, dropout, 0.125)
    mlp = (
        vector,
        vector,
        new(4 * width, width),
        new(4 * width),
        new(width, 4 * width),
        vector,
        1e-5,
        dropout,
        "tanh",
        dtype,
    )
    update, _ = functions.layer_norm_gelu(mixed, stream, *mlp)
    functions.layer_norm_gelu(mixed[0, :8], stream[0, :8], *mlp)
    functions.logits(update, new(50257, width), dtype)
    functions.summed_cross_entropy(update.flatten(0, 1), new(50257, width), ids.flatten(), dtype).backward()


@pytest.mark.parametrize(("capability", "dropout"), [(90, 0.0), (80, 0.1)])
def test_bf16(capability, dropout):
    kernels = compiled("tests.kernels.test_compile:training_step", capability, "bfloat16", 64, dropout)
    assert {kernel.name for kernel in kernels} >= PRODUCTS
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[capability], kernel.name
        assert kernel.spilled == 0, kernel.name
        if kernel.name in PRODUCTS or "gradient" in kernel.name:
            assert kernel.uses("wgmma" if capability == 90 else "mma.sync"), kernel.name
            assert kernel.uses("cp.async.bulk.tensor" if capability == 90 else "cp.async.cg"), kernel.name

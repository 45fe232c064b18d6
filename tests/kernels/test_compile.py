"""Every training kernel compiles for real cards, fits their shared memory, and uses their fast instructions."""

import pytest
import torch

from gpt2rt_kernels import adamw, functions
from tests.kernels.offline import SHARED_MEMORY, compiled

PRODUCTS = {
    "_attention_kernel",
    "_query_gradient_kernel",
    "_key_value_gradient_kernel",
    "_linear_gelu_kernel",
    "_linear_slope_kernel",
    "_exp_logits_kernel",
}


def training_step(dtype_name, head_size, tuning):
    """A block and the head, forward and backward. `tuning` adds dropout, masks and transformers' weight layout."""
    dtype, width, dropout = getattr(torch, dtype_name), 12 * head_size, 0.1 * tuning

    def new(*shape):
        return torch.empty(shape, device="meta", requires_grad=True)

    def matrix(outputs, inputs):
        return new(inputs, outputs).T if tuning else new(outputs, inputs)

    x, vector, ids = new(4, 1024, width), new(width), torch.empty(4, 1024, dtype=torch.long, device="meta")
    mask = ids if tuning else None
    normed, stream = functions.add_layer_norm(x.to(dtype), x, vector, vector, 1e-5, dropout, dtype)
    qkv = functions.linear(normed, matrix(3 * width, width), new(3 * width), dtype)
    mixed = functions.attention(qkv, 12, None, None, mask, mask, dropout, 0.125)
    mlp = vector, vector, matrix(4 * width, width), new(4 * width), matrix(width, 4 * width), vector
    functions.layer_norm_gelu(mixed[0, :8], stream[0, :8], *mlp, 1e-5, dropout, "tanh", dtype)
    update, _ = functions.layer_norm_gelu(mixed, stream, *mlp, 1e-5, dropout, "tanh", dtype)
    functions.logits(update, new(50257, width), dtype)
    functions.summed_cross_entropy(update.flatten(0, 1), new(50257, width), ids.flatten(), dtype).backward()

    flat = torch.empty(4 * adamw.BLOCK, device="meta")
    options = {"decayed": 0, "lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1, "clip": 1.0}
    adamw.update(adamw.Buffers(flat, flat, flat, flat, flat.to(dtype)), flat.new_zeros(()), **options)


def compile_step(capability, *arguments):
    kernels = compiled("tests.kernels.test_compile:training_step", capability, *arguments)
    assert {kernel.name for kernel in kernels} >= PRODUCTS
    assert [kernel.name for kernel in kernels if kernel.shared > SHARED_MEMORY[capability]] == []
    return kernels


@pytest.mark.parametrize(("capability", "tuning"), [(90, False), (80, True)])
def test_gpt2_in_bf16(capability, tuning):
    for kernel in compile_step(capability, "bfloat16", 64, tuning):
        assert kernel.spilled <= (128 if tuning else 0), kernel.name  # bytes; both masks and dropout fill the registers
        if kernel.name in PRODUCTS:
            assert kernel.uses("wgmma" if capability == 90 else "mma.sync"), kernel.name
            assert kernel.uses("cp.async.bulk.tensor" if capability == 90 else "cp.async.cg"), kernel.name


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("dtype_name", "head_size"), [("float16", 80), ("bfloat16", 256), ("float32", 64)])
def test_other_types_and_sizes(capability, dtype_name, head_size):
    compile_step(capability, dtype_name, head_size, True)

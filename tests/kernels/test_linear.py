import pytest
import torch

from gpt2rt import ops
from gpt2rt_kernels.parameters import MasterWeight, fused_accumulation
from tests.kernels.compare import assert_matches_pytorch, launches, outputs_and_gradients, poisoned, random
from tests.tolerance import assert_close


@pytest.mark.parametrize("rows", [3, 1100])
@pytest.mark.parametrize("transposed", [False, True])
def test_linear(device, dtype, rows, transposed):
    x, bias = random(1, rows, 24, device=device, dtype=dtype), random(40, device=device, dtype=dtype)
    weight = random(40, 24, device=device, dtype=dtype)
    tensors = x, weight.T.contiguous().T if transposed else weight, bias
    result = ops.linear(*tensors, backend="triton")  # kept, since in PyTorch 2.11 its graph's nodes die with it
    assert result.grad_fn.next_functions[0][0].name() == "_LinearBackward"
    (out,), gradients = outputs_and_gradients(ops.linear, tensors, "triton")
    (expected,), expected_gradients = outputs_and_gradients(ops.linear, tensors, "torch", torch.float64)
    assert_close(out, expected, dtype)
    for actual, exact in zip(gradients, expected_gradients, strict=True):
        assert_close(actual, exact, "float32 gradient" if dtype == torch.float32 else dtype)


@pytest.mark.parametrize("rows", [3, 1100])
def test_fused_accumulation_adds_to_a_bias_gradient(device, dtype, rows):
    x, weight = (random(*shape, device=device, dtype=dtype) for shape in ((rows, 24), (40, 24)))
    bias, total = random(40, device=device, dtype=dtype), torch.ones(40, device=device, dtype=dtype)
    d_out = torch.randn(rows, 40, device=device).to(dtype)
    with fused_accumulation([MasterWeight(bias, bias.detach(), total)]), poisoned(), launches() as names:
        ops.linear(x, weight, bias, backend="triton").backward(d_out)
    assert names == ["_sum_kernel"] * 2
    assert_close(total, 1 + d_out.double().sum(0), dtype)


@pytest.mark.parametrize("vocabulary", [256, 301])
def test_logits_leave_the_accumulator_in_fp32(device, generation, vocabulary):
    x = random(2, 70, 72, device=device, dtype=torch.float16, mean=1)
    weight = random(vocabulary, 72, device=device, dtype=torch.float16, mean=-1.5)
    assert assert_matches_pytorch(ops.logits, x, weight, dtype=torch.float16) == ["_logits_kernel"]
    assert_close(ops.logits(x, weight, backend="triton"), x.double() @ weight.double().T, "float32")


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    x, weight = (torch.randn(rows, 64, device="cuda", dtype=torch.bfloat16) for rows in (43 * 1024, 50257))
    assert_close(ops.logits(x, weight, backend="triton")[-8:], x[-8:].double() @ weight.double().T, "float32")

import pytest
import torch

from gpt2rt import ops
from tests.kernels.compare import assert_matches_twin, random
from tests.tolerance import assert_close


@pytest.mark.parametrize("rows", [3, 1100])
@pytest.mark.parametrize("transposed", [False, True])
def test_linear(device, dtype, rows, transposed):
    x, bias = random(1, rows, 24, device=device, dtype=dtype), random(40, device=device, dtype=dtype)
    weight = random(40, 24, device=device, dtype=dtype)
    assert_matches_twin(ops.linear, x, weight.T.contiguous().T if transposed else weight, bias, dtype=dtype)


@pytest.mark.parametrize("vocabulary", [256, 301])
def test_logits_leave_the_accumulator_in_fp32(device, generation, vocabulary):
    x = random(2, 70, 72, device=device, dtype=torch.float16, mean=1)
    weight = random(vocabulary, 72, device=device, dtype=torch.float16, mean=-1.5)
    assert assert_matches_twin(ops.logits, x, weight, dtype=torch.float16) == ["_logits_kernel"]
    assert_close(ops.logits(x, weight, backend="triton"), x.double() @ weight.double().T, "float32")


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    x, weight = (torch.randn(rows, 64, device="cuda", dtype=torch.bfloat16) for rows in (43 * 1024, 50257))
    assert_close(ops.logits(x, weight, backend="triton")[-8:], x[-8:].double() @ weight.double().T, "float32")

"""The decode kernels compile for real cards, fit them, and overlap where they can."""

import re
from dataclasses import replace

import pytest
import torch

from gpt2rt.config import PRESETS
from gpt2rt.engine.cuda import sizes_of
from gpt2rt.weights import shapes
from gpt2rt_kernels.decode import attention, gemv, linear, packing, scoring
from gpt2rt_kernels.decode.prefill import Prefill
from gpt2rt_kernels.decode.step import Step
from tests.kernels.offline import SHARED_MEMORY, compiled

STEP = {"embed", "norm_linear", "project", "linear", "attend", "final_norm", "head", "sample"}


def generation(preset, dtype_name, batches, prefill):
    config = replace(PRESETS[preset], n_layer=1)
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes(config).items()}
    model = packing.pack(sizes_of(config), tensors.__getitem__, True, getattr(torch, dtype_name))
    cache = torch.empty(1, 2, max(batches), config.n_head, 1024, config.head_size, dtype=model.dtype, device="meta")
    for batch in batches:
        Step(model, cache, batch)()
    if prefill:
        final = model.head.new_empty(128, config.n_embd)
        Prefill(model, cache, len(final))(final)
        scoring.score(final, model.head, final.new_empty(len(final), dtype=torch.int32))
        check_the_wait()


def check_the_wait():
    """The compiler has left the wide loads of weights before the wait, and moved no store there."""
    for kernel in (gemv.norm_linear, gemv.project, linear.linear, attention.attend):
        for binary in kernel.device_caches[0][0].values():
            before, after = binary.asm["ptx"].split("griddepcontrol.wait")
            assert "launch_dependents" in before and "ld.global.v4" in before and "ld.global" in after, binary.name
            assert not re.search(r"\b(st|red|atom)\.global", before), binary.name


@pytest.mark.parametrize(
    ("capability", "case"),
    [(90, ("gpt2", "bfloat16", [1, 32], True)), (80, ("gpt2-xl", "float16", [64], False))],
    ids=["sm_90", "sm_80"],
)
def test_kernels_fit(capability, case):
    kernels = compiled("tests.kernels.decode.test_compile:generation", capability, *case)
    assert {kernel.name for kernel in kernels} >= (STEP if capability == 90 else STEP - {"norm_linear", "project"})
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[capability], kernel.name
        assert kernel.spilled == 0, kernel.name
        if kernel.name in ("linear", "head", "_attention_kernel", "_summary_kernel"):
            assert kernel.uses("mma.sync") or kernel.uses("wgmma"), kernel.name
        if kernel.name in ("norm_linear", "project", "attend"):
            assert kernel.uses("ld.global.v4"), kernel.name
            assert kernel.shared <= 4096, f"{kernel.name} sums its tiles through shared memory"

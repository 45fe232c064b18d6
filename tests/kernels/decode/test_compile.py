"""The decode kernels compile for real cards, fit them, and overlap where they can."""

import pytest

from tests.kernels.offline import compiled

MANY_ROWS = {"embed", "linear", "attend", "final_norm", "head", "sample"}
EVERY_KERNEL = MANY_ROWS | {"norm_linear", "project", "_prefill_kernel", "_summary_kernel"}

# What each must fetch while earlier kernels still run. None of this step's kernels writes these, but the last one,
# and `attend`, past the keys that it reads. Anything else that is read so early is a race.
READ_EARLY = {
    "norm_linear": [["bias", "weight"]],
    "project": [["bias", "weight"]],
    "linear": [["bias", "weight"]],
    "attend": [["keys", "records", "values"], ["bias", "keys", "records", "values", "weight"]],
    "final_norm": [["gain", "shift"]],
    "head": [["records"]],
    "sample": [["records"]],
}


@pytest.mark.parametrize(
    ("capability", "workloads", "names"),
    [
        (90, [("decoding", 1), ("decoding", 32), ("prefill",)], EVERY_KERNEL),
        (80, [("decoding", 64)], MANY_ROWS),
    ],
    ids=["sm_90", "sm_80"],
)
def test_kernels_fit(capability, workloads, names):
    model = "gpt2" if capability == 90 else "gpt2-xl"
    results = compiled(capability, *((name, model, "float16", *batch) for name, *batch in workloads))
    kernels = [kernel for result in results for kernel in result]
    assert {kernel.name for kernel in kernels} >= names
    for kernel in kernels:
        assert not kernel.faults and not kernel.spilled, kernel
        assert kernel.load_bytes == 16, kernel
        assert kernel.read_early in (READ_EARLY.get(kernel.name, [[]]) if capability == 90 else [[]]), kernel
        if kernel.name in ("linear", "head", "_prefill_kernel", "_summary_kernel"):
            assert kernel.products, kernel
        if kernel.name in ("norm_linear", "project", "attend"):
            assert kernel.shared <= 4096, f"{kernel.name} sums its tiles through shared memory"
        if capability == 90:  # room for the next kernel to start, and for the head's blocks in one wave
            assert kernel.resident >= {"head": 3, "sample": 1, "_linear_gelu_kernel": 1}.get(kernel.name, 2), kernel

"""The one table of tolerances. Errors are relative norms: |actual - expected| / |expected|."""

import numpy as np

TOLERANCE = {
    "float32": 1e-5,  # values computed in fp32 by two different routes
    "float32 gradient": 1e-4,  # gradients through an op or a small model
    "pretrained gradient": 1e-3,  # gradients through a real checkpoint, whose activations span six orders of magnitude
    "loss curve": 1e-3,  # two training runs that should take the same steps
    "float16": 3e-3,
    "bfloat16": 2e-2,
    "int8": 3e-2,
}


def _array(value):
    return np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value, dtype=np.float64)


def relative_error(actual, expected):
    actual, expected = _array(actual), _array(expected)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0))


def assert_close(actual, expected, kind="float32"):
    """`kind` is a key of the table, or a torch dtype. NaN never passes."""
    limit = TOLERANCE[str(kind).removeprefix("torch.")]
    error = relative_error(actual, expected)
    assert error <= limit, f"relative error {error:.2e} is above {limit:.0e} ({kind})"

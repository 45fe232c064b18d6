from types import SimpleNamespace

import pytest
import torch

from gpt2rt.bench import hardware, harness


@pytest.fixture
def hurry(monkeypatch):
    """One call to a sample, with no pauses and no probes of the hardware."""
    monkeypatch.setattr(harness, "MIN_SAMPLE", 1e-9)
    monkeypatch.setattr(harness, "SETTLE", 0)
    monkeypatch.setattr(hardware, "limits", lambda device: hardware.Limits(1e10, 1e11))
    if not torch.cuda.is_available():
        for module in (harness, hardware):
            monkeypatch.setattr(module, "gc", SimpleNamespace(collect=lambda: 0))

"""The dropout that the twins do themselves on a CPU. tests/test_ops.py has the rest."""

import pytest
import torch

from gpt2rt import ops, twins
from tests.tolerance import assert_close


@pytest.mark.parametrize("dropout", [0.1, 0.5, 0.9])
def test_elements_are_dropped_independently_at_the_given_rate(dropout):
    x = torch.ones(100_001, 7)
    stream = ops.add_layer_norm(x, None, x[0], x[0], dropout=dropout)[1]
    assert stream.unique().tolist() == pytest.approx([0, 1 / (1 - dropout)])
    lanes = (stream == 0).flatten()[:700_000].view(-1, 4).float()  # the four parts of a draw
    assert lanes.mean(0).tolist() == pytest.approx([dropout] * 4, abs=0.005)
    assert (lanes.T.corrcoef() - torch.eye(4)).abs().max() < 0.01


@pytest.mark.parametrize(("time", "cached"), [(1, 0), (63, 0), (130, 0), (70, 9)])
@pytest.mark.parametrize("masked", [False, True])
def test_bands_with_nothing_dropped_equal_fused_attention(monkeypatch, time, cached, masked):
    widths = []
    monkeypatch.setattr(twins, "_drop", lambda x, dropout: widths.append(x.shape[-1]) or x * (1 - dropout))
    qkv, upstream = torch.randn(2, time, 48, requires_grad=True), torch.randn(2, time, 16)
    options = {"key_mask": torch.rand(2, time + cached) < 0.5} if masked else {}
    if cached:
        options["keys"], options["values"] = torch.randn(2, 2, 2, time + cached, 8)
    banded, fused = (ops.attention(qkv, 2, dropout=dropout, **options) for dropout in (0.25, 0.0))
    assert widths == [cached + min(end, time) for end in range(64, time + 64, 64)]
    assert_close(banded, fused)
    assert_close(*(torch.autograd.grad(out, qkv, upstream)[0] for out in (banded, fused)), "float32 gradient")


def test_attention_drops_single_weights_and_follows_the_seed():
    qkv = torch.cat([torch.zeros(128, 256), torch.eye(128)], 1).expand(8, -1, -1)  # the output is then the weights
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(ops.attention(qkv, 1, dropout=0.25))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    kept, whole = results[0] > 0, ops.attention(qkv, 1)
    assert (kept.sum() / (whole > 0).sum()).item() == pytest.approx(0.75, abs=0.01)
    assert_close(results[0], whole * kept / 0.75)

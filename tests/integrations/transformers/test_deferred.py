"""With labels the logits are computed only if they are used, and then they are a tensor like any other."""

import copy
import pickle

import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch.utils._pytree import tree_flatten

from gpt2rt import ops
from tests.integrations.transformers.models import IDS, assert_same, assert_same_gradients, pair, spy


def test_a_training_step_never_computes_them(monkeypatch):
    _, model = pair()
    calls = spy(monkeypatch, ops, "logits")
    with torch.autocast("cpu", torch.bfloat16):
        output = convert_to_fp32(model(IDS, labels=IDS))
        loss, logits, _ = model(IDS, labels=IDS, return_dict=False)
    assert any(leaf.requires_grad for leaf in tree_flatten(output)[0] if isinstance(leaf, torch.Tensor))
    assert (logits.shape, logits.float().dtype, len(logits)) == ((3, 9, 301), torch.float32, 3)
    (output["loss"] + loss).backward()
    assert not calls
    logits.argmax(-1), logits.sum()
    assert calls["logits"] == 1


def test_read_after_the_optimisers_step_they_are_still_those_of_the_forward_pass():
    stock, model = pair()
    output = model(IDS, labels=IDS)
    output.loss.backward()
    torch.optim.AdamW(model.parameters(), lr=1.0, fused=True).step()
    assert_same(output.logits, stock(IDS).logits)


@pytest.mark.parametrize(
    "use",
    [
        lambda logits: torch.from_numpy(logits.numpy()),
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: pickle.loads(pickle.dumps(logits)),
        copy.deepcopy,
        lambda logits: torch.cat([logits, logits]),
        lambda logits: 1 - logits[:, -1],
        lambda logits: torch.softmax(input=logits, dim=-1),
        lambda logits: (logits.mul_(2), logits)[1],
        lambda logits: torch.from_dlpack(logits),
        lambda logits: repr(logits)[:10],
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_use_gets_the_values(use, mode, monkeypatch):
    ids, calls = IDS.repeat(1, 3), spy(monkeypatch, ops, "logits")
    with mode():
        expected, actual = (model(ids, labels=ids) for model in pair())
        assert not calls
        assert_same([actual.loss, use(actual.logits)], [expected.loss, use(expected.logits)])


def test_a_short_text_is_scored_from_its_logits_without_a_copy_of_the_head(monkeypatch):
    calls = spy(monkeypatch, ops, "logits", "linear_cross_entropy")
    with torch.no_grad():
        expected, actual = (model(IDS, labels=IDS) for model in pair())
    assert calls == {"logits": 1}
    assert_same(actual, expected)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, d_out):
        return 2 * ctx.saved_tensors[0] * d_out


def in_cpp(logits):
    with torch._C.DisableTorchFunctionSubclass():
        return logits * logits


@pytest.mark.parametrize("square", [torch.square, Square.apply, in_cpp])
def test_gradients_flow_through_them_beside_the_loss(square):
    stock, model = pair()
    for each in (stock, model):
        output = each(IDS, labels=IDS)
        with torch.no_grad():
            output.logits.argmax(-1)  # as a metric would, before the loss is made
        (output.loss + square(output.logits).mean()).backward()
    assert_same_gradients(model, stock)

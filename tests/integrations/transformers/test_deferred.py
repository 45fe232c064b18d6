"""With labels the logits are computed only if they are used, and then they are a tensor like any other."""

import copy
import pickle

import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch.utils._pytree import tree_flatten

from gpt2rt import ops
from tests.integrations.transformers.models import IDS, assert_same, assert_same_gradients, pair, spy
from tests.tolerance import assert_close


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


def test_read_after_an_edit_of_the_hidden_states_they_are_still_those_of_the_forward_pass():
    ids = IDS.repeat(1, 3)
    with torch.no_grad():
        expected, actual = (model(ids, labels=ids, output_hidden_states=True) for model in pair())
        actual.hidden_states[-1].neg_()
    assert_same(actual.logits, expected.logits)


@pytest.mark.parametrize("watch", [lambda x: x.retain_grad(), lambda x: x.register_hook(torch.neg)])
def test_watching_their_gradient_warns_that_the_loss_goes_past_them(watch):
    logits = pair()[1](IDS, labels=IDS).logits
    with pytest.warns(UserWarning, match="does not compute its loss from these logits") as caught:
        watch(logits)
    assert caught[0].filename == __file__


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
        lambda logits: (logits.unsqueeze_(0), logits.shape)[1],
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


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, d_out):
        return -d_out


def in_cpp(logits):
    with torch._C.DisableTorchFunctionSubclass():
        return logits * logits


@pytest.mark.parametrize(
    "square",
    [torch.square, Square.apply, in_cpp, lambda x: ReverseGradient.apply(x).square(), lambda x: x.mul_(2) ** 2],
)
@pytest.mark.parametrize("mode", [None, torch.no_grad, torch.inference_mode])
def test_gradients_flow_through_them_beside_the_loss(square, mode):
    stock, model = pair()
    for each in (stock, model):
        output = each(IDS, labels=IDS)
        if mode:
            with mode():
                output.logits.argmax(-1)  # as a metric would, before the loss is made
        (output.loss + square(output.logits).mean()).backward()
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("autocast", [True, False])
def test_in_16_bits_their_gradients_are_close_to_the_exact_ones(autocast):
    stock, model = pair()
    for each, narrow in ((stock, False), (model if autocast else model.bfloat16(), autocast)):
        with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
            logits = each(IDS, labels=IDS).logits
        logits.square().mean().backward()
    assert_close(model.lm_head.weight.grad, stock.lm_head.weight.grad, "bfloat16")


def test_ddp_does_not_compute_them_even_when_it_looks_for_unused_parameters(monkeypatch):
    stock, model = pair()
    calls = spy(monkeypatch, ops, "logits")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        for each in (stock, parallel):
            each(IDS, labels=IDS).loss.backward()
        assert not calls
        for each in (stock, parallel):
            each(IDS, labels=IDS).logits.square().mean().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_same_gradients(model, stock)

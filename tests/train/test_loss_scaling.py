"""Training in fp16. The overflows here are real ones, from a scale that is too large."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from gpt2rt import GPT2
from gpt2rt.train import checkpoints, loop, loss_scaling
from gpt2rt.train.loss_scaling import LossScaler
from gpt2rt.train.optimizers import StepOptions
from gpt2rt.train.options import LoopOptions
from gpt2rt.train.step import make_step
from tests.checkpoints import TINY
from tests.tolerance import assert_close
from tests.train.runs import assert_identical, call_on_two_ranks, column, flags, log, train
from tests.train.test_cuda_step import count, new_batch, new_model
from tests.train.test_recovery import stop_at
from tests.train.test_step import snapshot


@pytest.fixture
def options(data):
    return {"data": data, "n_layer": 1, "n_embd": 16, "dropout": 0.1, "steps": 12, "precision": "fp16"}


def grow_fast(patch):
    """The first scale overflows, and the one that fits soon grows until it does too."""
    patch(loss_scaling, "INIT_SCALE", 2.0**24)
    patch(loss_scaling, "GROWTH_INTERVAL", 2)


def test_the_scale_follows_pytorchs(monkeypatch):
    monkeypatch.setattr(loss_scaling, "GROWTH_INTERVAL", 3)
    ours, theirs = LossScaler(torch.device("cpu")), torch.amp.GradScaler("cpu", growth_interval=3)
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    assert ours.is_fresh()
    for finite in map(int, "0111111101101110011"):
        optimizer.zero_grad()
        theirs.scale(weight * (1 if finite else math.inf)).backward()
        theirs.step(optimizer)
        theirs.update()
        ours.update(torch.tensor(bool(finite)))
        assert ours.scale == theirs.get_scale() and not ours.is_fresh()


@pytest.mark.parametrize(("backend", "optimizer"), [("torch", "adamw"), ("torch", "muon"), ("triton", "adamw")])
def test_an_overflow_skips_the_step_and_a_scale_changes_no_gradient(device, backend, optimizer):
    model, exact = new_model(TINY, device, backend=backend), new_model(TINY, device, backend="torch")
    step = make_step(model, StepOptions(optimizer=optimizer, dtype=torch.float16, loss_scaling=True))
    expected, batches = make_step(exact, StepOptions(optimizer=optimizer)), [new_batch(1, device)]
    assert type(step).__name__ == ("CudaStep" if backend == "triton" else "TorchStep")

    step.scaler.scale.fill_(2.0**30)
    before = snapshot(model, step) | {"loss_scale": torch.tensor(2.0**29), "loss_scale_streak": torch.tensor(0.0)}
    loss, norm = step(batches, count(batches), 1e-3)
    assert loss.isfinite() and not norm.isfinite()
    torch.testing.assert_close(snapshot(model, step), before, rtol=0, atol=0, check_device=False)

    step.scaler.scale.fill_(2.0**10)
    assert_close(*(torch.stack(each(batches, count(batches), 1e-3)) for each in (step, expected)), "float16")
    names = [name for name in expected.state_dict() if name.startswith(("exp_avg.", "momentum."))]
    assert_close(*(torch.cat([each.state_dict()[n].flatten() for n in names]) for each in (step, expected)), "float16")


def test_scaling_saves_gradients_that_would_underflow(tiny_folder):
    batches = [new_batch(2, "cpu")]

    def gradient(**options):
        step = make_step(GPT2.from_pretrained(tiny_folder), StepOptions(beta1=0.0, **options))
        step(batches, 2**20, 0.0)  # as a part of a step of a million tokens
        return step.state_dict()["exp_avg.h.0.mlp.c_fc.weight"]

    assert_close(gradient(dtype=torch.float16, loss_scaling=True), gradient(), "float16")
    with pytest.raises(AssertionError, match="relative error"):
        assert_close(gradient(dtype=torch.float16), gradient(), "float16")


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(("scale", "steps"), [(2.0**24, 1), (2.0**16, 3)])
def test_a_run_finds_its_scale_and_stays_near_fp32(tmp_path, options, monkeypatch, optimizer, scale, steps):
    """The scale that is found just fits the first batch. The next may overflow, and its step is then skipped."""
    monkeypatch.setattr(loss_scaling, "INIT_SCALE", scale)
    options |= {"optimizer": optimizer, "steps": steps, "dropout": 0.0}  # a CPU draws other masks in 16 bits
    for precision in ("fp32", "fp16"):
        train(tmp_path / precision, **options | {"precision": precision})
    found = column(tmp_path / "fp16", "loss_scale")[0]
    assert 2**16 <= found < scale if scale == 2**24 else found == scale
    assert not column(tmp_path / "fp32", "loss_scale")
    assert column(tmp_path / "fp16") != column(tmp_path / "fp32")
    for name in ("loss", "grad_norm", "val_loss"):
        assert_close(column(tmp_path / "fp16", name), column(tmp_path / "fp32", name), "float16")


def test_skipped_steps_are_logged_and_resumed_exactly(tmp_path, options, monkeypatch, cli):
    grow_fast(monkeypatch.setattr)
    whole, run = tmp_path / "whole", tmp_path / "run"
    status, output, errors = cli(*flags(**options, out=whole), "--json")
    assert status == 0 and "in fp16" in errors and json.loads(output)["step"] == 12
    skipped = [record["step"] for record in log(whole) if record["grad_norm"] is None]
    scales = column(whole, "loss_scale")
    assert skipped and scales[skipped[0]] == scales[skipped[0] - 1] / 2
    state = load_file(checkpoints.locate(whole) / "rank-00000.safetensors")
    assert state["optimizer.step"] == 12 - len(skipped)

    for stops in range(2, skipped[0] + 3, 2), range(3, skipped[0] + 3, 2):
        folder = run / str(stops.start)
        for stop in stops:
            stop_at(stop, folder, **options)
        train(folder, **options)
        assert_identical(folder, whole)


def test_the_precision_may_change_on_resuming(tmp_path, options, monkeypatch):
    monkeypatch.setattr(loss_scaling, "INIT_SCALE", 2.0**24)
    stop_at(2, tmp_path, **options | {"precision": "fp32"})
    stop_at(4, tmp_path, **options)
    train(tmp_path, **options | {"precision": "fp32"})
    scaled = [record for record in log(tmp_path) if "loss_scale" in record]
    assert [record["step"] for record in scaled] == [3, 4] and scaled[0]["grad_norm"] is not None


def test_an_overflow_at_the_least_scale_stops_the_run(tmp_path, options, monkeypatch):
    def overflowing(model, *arguments):
        model.ln_f.bias.register_hook(lambda gradient: gradient * math.inf)
        return make_step(model, *arguments)

    monkeypatch.setattr(loop, "make_step", overflowing)
    with pytest.raises(ValueError, match=r"diverged at step 1.*--precision fp32"):
        train(tmp_path, **options)


def train_with_overflows(*arguments, **options):
    grow_fast(setattr)
    train(*arguments, **options)


@pytest.mark.parametrize("fsdp", [False, True])
def test_two_ranks_skip_together(tmp_path, options, fsdp):
    options |= {"dropout": 0.0}
    assert call_on_two_ranks(train_with_overflows, tmp_path, **options, fsdp=fsdp) == (0, 0)
    assert None in column(tmp_path, "grad_norm") and column(tmp_path)[-1] < column(tmp_path)[0]


@pytest.mark.parametrize(
    ("capability", "name"), [((6, 1), "fp32"), ((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 0), "bf16")]
)
def test_the_default_suits_the_card(monkeypatch, capability, name):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "The card")
    card = torch.device("cuda")
    assert loop.precision(LoopOptions(), card) == name
    assert loop.compute_dtype(LoopOptions(precision="fp32"), card) == torch.float32
    if name != "bf16":
        with pytest.raises(ValueError, match=r"The card has no bf16\. Use --precision fp16"):
            loop.precision(LoopOptions(precision="bf16"), card)

import json

import pytest
import torch

from gpt2rt import twins
from gpt2rt.bench import Inputs, Mismatch, diagnosis
from gpt2rt.bench.train import Training
from gpt2rt.config import GPT2Config


def test_a_sound_machine_passes_and_says_which_paths_it_takes(cli, device):
    status, out, _ = cli("doctor", "--json", "--device", device)
    report = json.loads(out)
    paths = {check["part"]: check["path"] for check in report["checks"] if check["ok"]}
    assert status == 0, report["checks"]
    assert all(paths[part].startswith("C++") for part in ("tokenizer", "CPU engine, fp16", "CPU engine, int8"))
    assert paths["model"].startswith("PyTorch" if device == "cpu" else "Triton")
    assert report["triton"].startswith("not used: " if device == "cpu" else "used: ")


def test_a_wrong_path_fails_by_name(cli, monkeypatch):
    monkeypatch.setattr(twins, "attention", lambda *arguments, right=twins.attention: right(*arguments) * 1.01)
    status, out, err = cli("doctor", "--device", "cpu")
    assert status == 1
    assert "FAILED" in next(line for line in out.splitlines() if line.startswith("model"))
    assert err == "gpt2rt: error: these failed their checks: model\n"


@pytest.mark.parametrize("name", diagnosis._OPS)
def test_each_kernel_is_checked_against_its_twin(name, device):
    pytest.importorskip("triton")
    assert diagnosis.check_op(name, device, torch.float32)[0] == "Triton, float32"


def test_a_kernel_that_differs_from_its_twin_fails(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(twins, "attention", lambda *arguments, right=twins.attention: right(*arguments) * 1.01)
    with pytest.raises(Mismatch, match="differs from its twin"):
        diagnosis.check_op("attention", device, torch.float32)


def test_the_fused_step_is_checked_by_what_it_does_to_the_weights(device, monkeypatch):
    adamw = pytest.importorskip("gpt2rt_kernels.adamw")
    sizes = GPT2Config(n_layer=1, n_head=1, n_embd=16, n_positions=8, vocab_size=50)
    training = Training(Inputs(sizes=sizes, random_weights=True, device=device), batch=1, length=8)
    assert diagnosis.check_step(training, torch.float32, steps=1)[0] == "Triton, float32"
    monkeypatch.setattr(adamw, "update", lambda *state, lr, right=adamw.update, **rest: right(*state, lr=0, **rest))
    with pytest.raises(Mismatch, match="differs from the general step"):
        diagnosis.check_step(training, torch.float32, steps=1)

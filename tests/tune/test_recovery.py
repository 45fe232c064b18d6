"""A run that is stopped anywhere, and repeated, ends as the undisturbed one does."""

import os
import signal

import pytest

from gpt2rt.train import loop
from gpt2rt.tune import store
from tests.tune.rows import splits

FLAGS = ("--lr", "1e-9,3e-3", "--epochs", "2", "--save-every", "3", "--baselines", "head")


@pytest.fixture
def command(tmp_path, tiny_folder):
    return "ptune", "custom", *splits(tmp_path, "label", (24, 6, 6)), *FLAGS, "--model", tiny_folder, "--device=cpu"


def fail_at(monkeypatch, owner, name, count, fault):
    calls, original = [], getattr(owner, name)

    def counted(*arguments):
        calls.append(arguments)
        if len(calls) == count:
            fault()
        return original(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


def full_disk():
    raise OSError(28, "No space left on device")


def test_resumes_to_the_same_result(cli, command, tmp_path, monkeypatch):
    expected = cli(*command, "--out", tmp_path / "whole")[1]
    out = tmp_path / "out"
    stops = [
        (loop, "learning_rate", 2, lambda: os.kill(os.getpid(), signal.SIGINT), 130),
        (loop, "learning_rate", 4, lambda: os.kill(os.getpid(), signal.SIGTERM), 143),  # in a trial's last step
        (loop, "learning_rate", 5, full_disk, 1),
        (store, "write_tensors", 1, full_disk, 1),
        (store, "save", 1, full_disk, 1),
        (loop, "learning_rate", 5, full_disk, 1),  # in the baseline
    ]
    for owner, name, count, fault, status in stops:
        with monkeypatch.context() as patch:
            fail_at(patch, owner, name, count, fault)
            assert cli(*command, "--out", out)[0] == status
    steps = fail_at(monkeypatch, loop, "learning_rate", 0, None)
    assert cli(*command, "--out", out)[:2] == (0, expected)
    assert [step for _, step in steps] == [4, 5, 6, 1, 2, 3, 4, 5, 6]
    assert store.load(out)[0] == store.load(tmp_path / "whole")[0]  # which has the model's fingerprint
    assert store.load(out)[1]["prompt/"].equal(store.load(tmp_path / "whole")[1]["prompt/"])
    assert {path.name for path in out.rglob("*.safetensors")} == {"tuned.safetensors", "model.safetensors"}

    assert cli(*command, "--out", out) == (0, expected, "")
    for change, named in ((("--seed", "1"), "--seed was [0], not [1]"), (("--train-limit", "20"), "the train data")):
        status, _, errors = cli(*command, "--out", out, *change)
        assert status == 1 and "holds a different run" in errors and named in errors

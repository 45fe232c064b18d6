import json

import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def tune(cli, tiny_folder, tmp_path):
    """Runs a command that must succeed, into `tmp_path / "out"` unless told otherwise, and gives its result."""

    def run(*arguments, out="out"):
        status, text, errors = cli(
            *arguments, "--model", tiny_folder, "--out", tmp_path / out, "--device=cpu", "--json"
        )
        assert status == 0, errors
        run.errors = errors
        return json.loads(text)

    return run

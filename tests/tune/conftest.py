import json

import pytest


@pytest.fixture(autouse=True)
def _one_thread(one_thread):
    """For every test of this folder."""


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

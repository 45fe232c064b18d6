"""A command line that is read without Typer means what it means to Typer."""

import inspect
import random
import subprocess
import sys
from importlib import import_module

import pytest
import typer

from gpt2rt import cli
from gpt2rt.cli import plain

VALUES = ["0", "1", "007", "0.5", "-1", "1e3", "1_0", "٣", "", "-", "--", "a b\nc", "é", "~/x", "--seed=1", "-h"]


@pytest.mark.parametrize("name", cli._BRIEF_COMMANDS)
def test_the_values_are_typers(name):
    function = getattr(import_module(f"gpt2rt.cli.{name}"), name)
    signature, seen = inspect.signature(function), []

    def record(**keywords):
        seen.append(keywords)

    record.__signature__, record.__annotations__ = signature, function.__annotations__
    app = typer.Typer(add_completion=False)
    app.command()(record)
    command = typer.main.get_command(app)
    options = [flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)]
    generator = random.Random(0)
    parts = [[option, *value] for option in options for value in [[], *([value] for value in VALUES)]]
    parts += [[value] for value in VALUES]
    lines = parts + [generator.choice(parts) + generator.choice(parts) for _ in range(500)] + [p * 2 for p in parts]

    defaults, read = {key: parameter.default for key, parameter in signature.parameters.items()}, set()
    for line in lines:
        if (values := plain.parse(function, line)) is not None:
            command.main(line, standalone_mode=False)
            assert {k: (v, type(v)) for k, v in (defaults | values).items()} == {
                k: (v, type(v)) for k, v in seen.pop().items()
            }, line
            read |= values.keys()
    assert read == defaults.keys()


def test_generating_imports_no_pydantic(tiny_folder):
    script = "import sys, gpt2rt.cli; sys.exit(gpt2rt.cli.main() or 'pydantic' in sys.modules)"
    line = ["generate", "a cat", "--model", tiny_folder, "--device", "cpu", "--max-new-tokens", "2"]
    subprocess.run([sys.executable, "-c", script, *line], check=True)

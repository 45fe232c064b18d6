"""The `gpt2rt` command: argument parsing and printing only.

The command `train-tokenizer` is the function `train_tokenizer` of the module `train_tokenizer`, and so on. Only the
module of the command that runs is imported, and each leaves its heavy imports to its function.
"""

import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from gpt2rt import __version__
from gpt2rt.cli import stdio

COMMANDS = (
    "generate",
    "tokenize",
    "bench",
    "doctor",
    "prepare",
    "train",
    "plot",
    "export",
    "train-tokenizer",
    "convert-nanogpt",
    "eval",
    "overlap",
    "finetune",
    "ptune",
    "predict",
)
_BRIEF_COMMANDS = ("generate", "tokenize")  # so brief that the parser's start would be much of their time


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake gets one line, or with GPT2RT_DEBUG=1 a traceback."""
    try:
        with stdio.checked_output(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report("warning", str(message))
            return _run(list(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if isinstance(error, BrokenPipeError) and error.filename in stdio.OUTPUTS.values():
            return 141  # as if by SIGPIPE: the reader, such as `head`, has all that it wants
        if os.environ.get("GPT2RT_DEBUG") == "1" or not (cause := _cause(error)):
            raise
        _report("error", cause)
        return 1


def _run(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        print(f"gpt2rt {__version__}")
        return 0

    import typer

    from gpt2rt.cli import plain

    if arguments and arguments[0] in _BRIEF_COMMANDS:
        run = getattr(import_module(f"gpt2rt.cli.{arguments[0]}"), arguments[0])
        if (keywords := plain.parse(run, arguments[1:])) is not None:
            run(**keywords)
            return 0

    app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"max_content_width": 120})
    app.callback(help="Run, train and measure GPT-2. `gpt2rt --version` prints the version.")(lambda: None)
    chosen = arguments[:1] if arguments and arguments[0] in COMMANDS else []
    for name in chosen or COMMANDS:
        function = name.replace("-", "_")
        module = import_module(f"gpt2rt.cli.{function}")
        app.command(name, cls=getattr(module, "Command", None))(getattr(module, function))

    command = typer.main.get_command(app)
    try:
        with command.make_context("gpt2rt", arguments or ["--help"], help_option_names=["-h", "--help"]) as context:
            command.invoke(context)
    except typer.Exit as done:
        return done.exit_code
    except typer.Abort:
        return 130
    except Exception as error:
        if not hasattr(error, "format_message"):  # the class of usage errors depends on Typer's version
            raise
        _report("error", f"{error.format_message()} (see `{' '.join(['gpt2rt', *chosen])} --help`)")
        return 2
    return 0


def _cause(error: Exception) -> str | None:
    """What to tell the user, or None if the fault is ours and deserves its traceback."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or "can't allocate" in str(error):
        return f"out of memory. {error}"
    if isinstance(error, ValueError | TypeError | OSError | ImportError):
        return str(error) or type(error).__name__
    return None


def _report(level: str, message: str) -> None:
    from gpt2rt.cli.common import one_line

    with suppress(OSError):  # there is nowhere else to say it
        print(f"gpt2rt: {level}: {one_line(message)}", file=sys.stderr)

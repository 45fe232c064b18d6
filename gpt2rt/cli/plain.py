"""Reading a plain command line without building Typer's parser, which imports Pydantic and takes as long as 20 tokens.

The options come from the signature that Typer reads. Help, mistakes and every rarer form are left to Typer.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

from typer.models import ArgumentInfo

_FORMS = {int: r"[0-9]{1,18}", float: r"[0-9]{1,18}(\.[0-9]+)?", str: r"(?!-).*", Path: r"(?!-).+"}


class _Parameter(NamedTuple):
    name: str
    kind: Any
    repeats: bool
    info: Any  # Typer's


def parse(command: Callable[..., None], arguments: Sequence[str]) -> dict[str, Any] | None:
    """The keywords for a command whose parameters are all optional, or None if the line is not plainly right."""
    parameters, words = _parameters(command), iter(arguments)
    values: dict[str, Any] = {}
    for word in words:
        is_option = word.startswith("-")
        if (parameter := parameters.get(word if is_option else "")) is None:
            return None
        name, kind, repeats, info = parameter
        if kind is bool:
            values[name] = True
            continue
        text = next(words, "-") if is_option else word
        if kind not in _FORMS or not re.fullmatch(_FORMS[kind], text, re.DOTALL) or (name in values and not repeats):
            return None
        value = kind(text)
        if (info.min is not None and value < info.min) or (info.max is not None and value > info.max):
            return None
        values[name] = [*values.get(name, ()), value] if repeats else value
    return values


def _parameters(command: Callable[..., None]) -> dict[str, _Parameter]:
    """By each name of an option. The positional argument has the empty name."""
    parameters = {}
    for name, parameter in inspect.signature(command).parameters.items():
        kind, info = get_args(parameter.annotation)
        kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
        repeats = get_origin(kind) is list
        declared = [flag for flag in (info.default, *(info.param_decls or ())) if isinstance(flag, str)]
        flags = [""] if isinstance(info, ArgumentInfo) else declared or [f"--{name.replace('_', '-')}"]
        for flag in flags:
            parameters[flag.partition("/")[0]] = _Parameter(name, get_args(kind)[0] if repeats else kind, repeats, info)
    return parameters

"""Data sets as data: a reader, a template and metrics for each.

Every module of this package that has a tuple `TASKS` offers those tasks, so a new one needs no entry anywhere else.
"""

import difflib
import functools
import pkgutil
import re
from importlib import import_module

from gpt2rt.tasks.task import Task, TextTask


@functools.cache
def catalogue() -> tuple[Task | TextTask, ...]:
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return tuple(task for module in modules for task in getattr(module, "TASKS", ()))


def find(name: str) -> Task | TextTask:
    """A task by its name or an alias. Letter case and punctuation do not count, so WikiText-2 is wikitext2."""
    known = {_plain(alias): task for task in catalogue() for alias in (task.name, *task.aliases)}
    if _plain(name) in known:
        return known[_plain(name)]
    near = dict.fromkeys(known[key].name for key in difflib.get_close_matches(_plain(name), known))
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    raise ValueError(f"there is no task {name!r}.{hint} `gpt2rt eval --list` shows them all")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())

"""Showing a training run as it goes: a progress bar on a terminal, and otherwise a line now and then."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from gpt2rt.cli.common import note, one_line

_LINE_SECONDS = 10


class _Status:
    """Loss and speed, as means over the last steps."""

    def __init__(self, steps: int, peak_tokens_per_second: float) -> None:
        self.steps, self.peak = steps, peak_tokens_per_second
        self.recent: deque[dict[str, Any]] = deque(maxlen=20)

    def __str__(self) -> str:
        if not self.recent:
            return "starting"
        recent = list(self.recent)
        loss, seconds, tokens = (sum(r[key] for r in recent) / len(recent) for key in ("loss", "seconds", "tokens"))
        left = timedelta(seconds=round(seconds * (self.steps - recent[-1]["step"])))
        return (
            f"step {recent[-1]['step']}/{self.steps}  loss {loss:.4f}  {tokens / seconds:,.0f} tokens/s  "
            f"utilisation {tokens / seconds / self.peak:.0%}  {left} left"
        )


@contextmanager
def watching(steps: int, peak_tokens_per_second: float) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields what the loop calls with each step's record."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    status, last_line = _Status(steps, peak_tokens_per_second), -math.inf
    columns = BarColumn(bar_width=None), TextColumn("{task.fields[status]!s}", markup=False)
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4)
    task = bar.add_task("", total=steps, status=status)
    on_terminal = sys.stderr.isatty()

    def watch(record: dict[str, Any]) -> None:
        nonlocal last_line
        status.recent.append(record)
        bar.update(task, completed=record["step"])
        _note_validation(record, "initial_", 0)
        if not on_terminal and (time.monotonic() - last_line > _LINE_SECONDS or record["step"] == steps):
            note(str(status))
            last_line = time.monotonic()
        _note_validation(record, "", record["step"])

    if on_terminal:
        with bar:
            yield watch
    else:
        yield watch


def _note_validation(record: dict[str, Any], prefix: str, step: int) -> None:
    if (loss := record.get(f"{prefix}val_loss")) is not None:
        note(f"step {step}: held-out loss {loss:.4f}, perplexity {record[f'{prefix}val_perplexity']:,.2f}")
    for line in record.get(f"{prefix}sample", "").splitlines():
        note(f"  | {one_line(line)}")

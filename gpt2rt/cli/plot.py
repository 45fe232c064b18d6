from pathlib import Path
from typing import Annotated, Literal

import typer

from gpt2rt.cli.common import Json, one_line, print_json


def plot(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs' folders, or their metrics.jsonl.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The picture: .png, .svg or .pdf.")] = Path("loss.png"),
    x: Annotated[Literal["step", "tokens", "seconds"], typer.Option("--x", help="The horizontal axis.")] = "step",
    as_json: Json = False,
) -> None:
    """Draw the training and held-out loss of one run or several."""
    from gpt2rt.train.plot import plot as draw

    draw(runs, out, x)
    if as_json:
        print_json({"out": out})
    else:
        print(one_line(str(out)))

from pathlib import Path
from typing import Annotated

import typer

from gpt2rt.cli.common import Json, one_line, print_json


def export(
    source: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The new folder for the model and its tokenizer.")],
    as_json: Json = False,
) -> None:
    """Make a model from the checkpoint of a run that has not finished."""
    from gpt2rt.train.export import export as write_model

    step = write_model(source, out)
    if as_json:
        print_json({"step": step, "model": out})
    else:
        print(one_line(f"{out}: the model after step {step}"))

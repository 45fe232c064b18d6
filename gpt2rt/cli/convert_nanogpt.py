from pathlib import Path
from typing import Annotated

import typer

from gpt2rt.cli.common import Json, one_line, print_json


def convert_nanogpt(
    checkpoint: Annotated[Path, typer.Argument(help="nanoGPT's ckpt.pt, or the folder that holds it.")],
    out: Annotated[Path, typer.Option("--out", help="The new folder for the model and its tokenizer.")],
    tokenizer: Annotated[
        str | None, typer.Option(help="A hub name or a folder. By default GPT-2's, if the model has its tokens.")
    ] = None,
    activation: Annotated[str, typer.Option(help="gelu, or gelu_new if model.py has the tanh form.")] = "gelu",
    as_json: Json = False,
) -> None:
    """Turn a nanoGPT checkpoint into a model that gpt2rt and transformers open."""
    from gpt2rt.integrations.nanogpt import convert

    config = convert(checkpoint, out, tokenizer=tokenizer, activation=activation)
    if as_json:
        print_json({"out": out, "config": config.to_dict()})
    else:
        sizes = f"{config.n_layer} layers of width {config.n_embd}, {config.vocab_size} tokens"
        print(one_line(f"Wrote {out}: {sizes}, a context of {config.n_positions}"))

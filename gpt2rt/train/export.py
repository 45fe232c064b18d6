"""From a checkpoint, however it is sharded, to a model folder that gpt2rt and transformers open."""

import shutil
import tempfile
from pathlib import Path

import torch

from gpt2rt import hub, weights
from gpt2rt.config import GPT2Config
from gpt2rt.tokenizer import Tokenizer
from gpt2rt.train import checkpoints, run


def model_files(config: GPT2Config, tokenizer: Tokenizer | None) -> dict[str, bytes]:
    """All of a model's folder but its weights. Each checkpoint carries these, and so stands alone."""
    with tempfile.TemporaryDirectory() as scratch:
        if tokenizer:
            tokenizer.save_pretrained(scratch)
        files = {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
    return files | {"config.json": config.to_json().encode()}


def export(source: Path, out: Path) -> int:
    """Write the model of a checkpoint, or of a run's latest one, whole or not at all. Returns its step."""
    checkpoint = checkpoints.locate(source)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists already. Choose another --out")
    config = GPT2Config.from_file(checkpoint / "config.json")
    tensors = {name: torch.empty(shape) for name, shape in weights.shapes(config).items()}
    step = checkpoints.load(checkpoint, {f"model.{name}": tensor for name, tensor in tensors.items()})

    out = out.resolve()
    scratch = out.with_name(f".{out.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        weights.write(scratch, config, tensors)
        for name in hub.TOKENIZER_FILES:
            if (checkpoint / name).exists():
                shutil.copyfile(checkpoint / name, scratch / name)
        run.publish(scratch, out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return step

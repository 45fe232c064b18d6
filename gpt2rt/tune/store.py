"""What is learned, on disk: tuned.safetensors, and beside it model/ if the model's own weights were trained.

The file holds `prompt/NAME`, (slots, width), for each predictor: NAME is empty, or a relation. With a head it also has
`head.weight` and `head.bias`. Its metadata has `version`, and `description`, which is `Description` as JSON.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gpt2rt.files import atomic_path
from gpt2rt.model import GPT2
from gpt2rt.tasks.columns import Columns
from gpt2rt.tokenizer import Tokenizer
from gpt2rt.train.run import TUNED
from gpt2rt.tune.encoding import Layout

VERSION = 1
PROMPT = "prompt/"


@dataclass(frozen=True, kw_only=True)
class Description:
    task: str
    columns: Columns | None
    layout: Layout
    model: str | None  # the frozen model's name or folder
    fingerprint: str  # of the model and tokenizer that the vectors belong to


def fingerprint(gpt: GPT2, tokenizer: Tokenizer) -> str:
    """Changes with any bit of the weights. Releases never change it."""
    digest = xxhash.xxh3_64(tokenizer.fingerprint.encode())
    for _, tensor in sorted(gpt.state_dict().items()):
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def save(folder: Path, description: Description, tensors: Mapping[str, Tensor]) -> None:
    write_tensors(folder / TUNED, tensors, asdict(description))


def load(folder: Path) -> tuple[Description, dict[str, Tensor]]:
    if not (path := folder / TUNED).is_file():
        cause = "Its run has not finished: repeat the command" if (folder / "run.json").exists() else "Name an --out"
        raise FileNotFoundError(f"{folder} holds no {TUNED}. {cause} of `gpt2rt finetune` or `gpt2rt ptune`")
    fields, tensors = read_tensors(path)
    try:
        columns = fields["columns"] and Columns(**_with_tuples(fields["columns"]))
        return Description(**fields | {"columns": columns, "layout": Layout(**_with_tuples(fields["layout"]))}), tensors
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its description is not valid ({error})") from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
    metadata = {"version": str(VERSION), "description": json.dumps(description)}
    with atomic_path(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None
        scratch.chmod(mode)  # safetensors makes its file private, whatever the umask


def read_tensors(path: Path, values: bool = True) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """A file's description and, with `values`, its tensors."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if (version := int(metadata["version"])) == VERSION:
                names = file.keys() if values else ()
                return dict(json.loads(metadata["description"])), {name: file.get_tensor(name) for name in names}
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is truncated, damaged or not from gpt2rt ({error})") from None
    raise ValueError(f"{path} has format version {version}, and this gpt2rt reads {VERSION}. Upgrade it")


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

"""A folder of token shards: what `prepare` wrote, or what llm.c's and nanoGPT's scripts wrote."""

import re
from dataclasses import dataclass
from pathlib import Path

from gpt2rt.data.shards import Tokens
from gpt2rt.files import read_json

VERSION = 1
MANIFEST = "dataset.json"
TOKENIZER = "tokenizer"
SCRATCH = ".partial"  # present from the start of `prepare` to its end

_HELD_OUT = {"val", "valid", "validation", "dev"}


@dataclass(frozen=True)
class Dataset:
    train: Tokens
    val: Tokens  # may be empty
    tokenizer: Path | None  # the folder of the tokenizer that made the ids, where that is known


def open_dataset(path: Path) -> Dataset:
    """Open a folder, or a single shard to train on."""
    if path.is_file():
        if path.suffix.lower() not in (".bin", ".npy"):
            raise ValueError(f"{path} is not a token shard (.bin or .npy). `gpt2rt prepare` makes shards from text")
        tokenizer = path.parent / TOKENIZER if (path.parent / MANIFEST).exists() else None
        return Dataset(Tokens([path]), Tokens([]), tokenizer)
    if not path.is_dir():
        raise FileNotFoundError(f"there is no folder {path}. `gpt2rt prepare` makes one from text")
    if (path / MANIFEST).exists():
        manifest = read_manifest(path)
        train, val = (Tokens(path / name for name in manifest["shards"][split]) for split in ("train", "val"))
        return Dataset(train, val, path / TOKENIZER)
    if (path / SCRATCH).exists():
        raise ValueError(f"`gpt2rt prepare` has not finished writing {path}")

    splits: dict[str, list[Path]] = {"train": [], "val": [], "test": []}
    for file in sorted(shard_files(path)):
        words = re.findall("[a-z]+", file.stem.lower())
        named = ["val" if word in _HELD_OUT else word for word in words if word in _HELD_OUT or word in splits]
        splits[named[-1] if named else "train"].append(file)
    if not splits["train"]:
        raise ValueError(f"{path} holds no training shards (.bin or .npy). `gpt2rt prepare` makes them from text")
    return Dataset(Tokens(splits["train"]), Tokens(splits["val"]), None)


def shard_files(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if file.suffix.lower() in (".bin", ".npy") and file.name[0] != "."]


def read_manifest(folder: Path) -> dict:
    manifest = read_json(folder / MANIFEST)
    version, shards = manifest.get("version"), manifest.get("shards")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"{folder} has format version {version}, and this gpt2rt reads up to {VERSION}. Upgrade it")
    lists = [shards.get(split) for split in ("train", "val")] if isinstance(shards, dict) else [None]
    if version != VERSION or not all(isinstance(names, list) and all(map(_is_file_name, names)) for names in lists):
        raise ValueError(f"{folder / MANIFEST} is damaged, or was not written by `gpt2rt prepare`")
    return manifest


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name

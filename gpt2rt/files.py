"""Small files: reading JSON with errors that name the file, and writing so that a crash never leaves half of one."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to. It replaces `path` if the block succeeds, and is removed if not."""
    check_replaceable(path)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def check_replaceable(path: Path) -> None:
    """A rename would put a file in the place of a pipe or a device, where the user meant to write into it."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder: name a file to write")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    stream = path.parent in (Path("/dev"), Path("/dev/fd"))  # /dev/stdout looks like the file it is redirected to
    if stream or (path.exists() and not path.is_file()):
        raise OSError(f"cannot write {path}: it must be a regular file, not a device or a pipe")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value

"""A corpus as a stream of documents. A long one comes in pieces, cut where that changes no token."""

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from gpt2rt.data.options import PrepareOptions
from gpt2rt.records import Record, is_parquet, read_records
from gpt2rt.textfiles import open_text

BLOCK = 1 << 20  # characters

_ARCHIVES = {".7z", ".bz2", ".lz4", ".rar", ".tar", ".tgz", ".zip", ".zst"}
_JSON = {".json", ".jsonl", ".ndjson"}
# No token joins a visible character to the white space after it. Line ends come first, since ftfy works by lines.
_CUTS = (re.compile(r".*\S(?=\n)", re.DOTALL), re.compile(r".*\S(?=[ \t\n])", re.DOTALL))


class Piece(NamedTuple):
    text: str
    first: bool = True  # of its document
    last: bool = True


def find_files(paths: Iterable[Path], pattern: str, skip: Callable[[Path], bool]) -> list[Path]:
    """Files as they are named; folders in the order of their names, without hidden files and those to `skip`."""
    files = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"there is no file or folder {path}")
        found = list(_walk(path, pattern, skip, ())) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"{path} holds no files" + (f" that match {pattern!r}" if pattern != "*" else ""))
        files += found
    return files


def _walk(folder: Path, pattern: str, skip: Callable[[Path], bool], above: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in above:  # a link back up
        return
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 (names sort far faster than paths)
        path = folder / name
        if name.startswith(".") or skip(path):
            continue
        if path.is_dir():
            yield from _walk(path, pattern, skip, (*above, folder.resolve()))
        elif fnmatch.fnmatch(name, pattern):
            yield path


def holds_records(path: Path, options: PrepareOptions) -> bool:
    suffix = Path(re.sub(r"\.(gz|xz)$", "", path.name.lower())).suffix
    if suffix in _ARCHIVES:
        raise ValueError(f"{path}: unpack it first. Of compressed files, only gzip and xz are read as they are")
    if suffix in (".csv", ".tsv") and options.format == "auto":
        raise ValueError(f"{path} is a table. Convert it to JSONL or Parquet, or read it whole with --format text")
    return suffix in _JSON or is_parquet(path) if options.format == "auto" else options.format == "records"


def check_formats(files: list[Path], options: PrepareOptions) -> None:
    """Refuse, before any work, the options that these files cannot honour."""
    texts = [file for file in files if not holds_records(file, options)]
    if options.drop_hosts and texts:
        raise ValueError(f"--drop-hosts needs records with a URL, but {texts[0]} is plain text")
    if options.separator and not texts:
        raise ValueError("--separator splits text files, but these files hold records, each of which is a document")
    if options.text_field != "text" and len(texts) == len(files):
        raise ValueError(f"--text-field needs records, but {texts[0]} is read as text. Give --format records")


def read_pieces(files: Iterable[Path], options: PrepareOptions, dropped: Counter[str]) -> Iterator[Piece]:
    """The documents, apart from those that `dropped` counts by their cause."""
    separator = options.separator and options.separator.replace(r"\n", "\n")
    for file in files:
        records = holds_records(file, options)
        for piece in _from_records(file, options, dropped) if records else _from_text(file, separator):
            if piece.first and piece.last and (not piece.text or piece.text.isspace()):
                dropped["empty"] += 1
            else:
                yield piece


def _from_records(path: Path, options: PrepareOptions, dropped: Counter[str]) -> Iterator[Piece]:
    hosts = {_host(host) for host in (options.drop_hosts or "").split(",") if host.strip()}
    for record in read_records(path, [options.text_field, *([options.url_field] if hosts else [])]):
        if hosts and _comes_from(record, options.url_field, hosts):
            dropped["host"] += 1
        else:
            yield Piece(record.get(options.text_field, str, type(None)) or "")


def _host(url: str) -> str:
    url = url.strip()
    return (urlsplit(url if re.match(r"([a-zA-Z][\w+.-]*:)?//", url) else f"//{url}").hostname or "").strip(".")


def _comes_from(record: Record, field: str, hosts: set[str]) -> bool:
    url = record.get(field, str, type(None)) or ""
    try:
        labels = _host(url).split(".")
    except ValueError as error:
        raise record.error(f"{url[:80]!r} is not a URL ({error})") from None
    return any(".".join(labels[start:]) in hosts for start in range(len(labels)))


def _from_text(path: Path, separator: str | None) -> Iterator[Piece]:
    def piece(text: str, last: bool) -> Piece:
        if separator:  # the line breaks around a separator are a part of it
            text = text.lstrip("\n") if first else text
            text = text.rstrip("\n") if last else text
        return Piece(text, first, last)

    rest, first, divided = "", True, False
    with open_text(path) as file:
        while block := file.read(max(BLOCK, len(rest))):  # text with nowhere to cut doubles, and so stays linear
            if "\0" * 4 in block[:4096]:
                raise ValueError(f"{path} is not text. In a folder, --include chooses the files to read")
            *documents, rest = (rest + block).split(separator) if separator else [rest + block]
            for document in documents:
                yield piece(document, last=True)
                first = divided = True
            if len(rest) >= BLOCK and (cut := _last_cut(rest, len(rest) - len(separator or ""))):
                yield piece(rest[:cut], last=False)
                rest, first = rest[cut:], False
    if not (divided and first and not rest.strip()):  # a separator may end the last document too
        yield piece(rest, last=True)


def _last_cut(text: str, end: int) -> int:
    return next((match.end() for cut in _CUTS if (match := cut.match(text, 0, end))), 0)

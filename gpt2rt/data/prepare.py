"""From a corpus to token shards, as a stream.

This thread reads and writes in order, while a pool tokenizes a few batches ahead of it. So memory does not depend on
the corpus's size, and the result does not depend on the number of threads.
"""

import errno
import hashlib
import json
import multiprocessing
import os
import shutil
import signal
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpt2rt.data.corpus import BLOCK, Piece, check_formats, find_files, read_pieces
from gpt2rt.data.dataset import MANIFEST, SCRATCH, TOKENIZER, VERSION, open_dataset, read_manifest, shard_files
from gpt2rt.data.options import PrepareOptions
from gpt2rt.data.shards import ShardWriter, Tokens
from gpt2rt.files import atomic_path
from gpt2rt.locks import exclusive
from gpt2rt.tokenizer import Tokenizer

_MOST_HELD_OUT = 10_000_000
_BATCH_PIECES = 4096
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Encoded(NamedTuple):
    pieces: list[Piece]
    ids: np.ndarray
    ends: list[int]  # of each piece's ids


def prepare(
    inputs: Iterable[Path], options: PrepareOptions, advance: Callable[[int], None] = lambda _: None
) -> dict[str, Any]:
    """Write the shards, unless the folder already has those of this very job, and return their statistics.

    `advance` is called with each amount of characters done.
    """
    out = options.out
    find = partial(find_files, pattern=options.include, skip=partial(_is_output, out=out))
    val_files = find([options.val]) if options.val else []
    held_out = {file.resolve() for file in val_files}
    files = [file for file in find(inputs) if not held_out or file.resolve() not in held_out]
    check_formats(files + val_files, options)
    tokenizer = Tokenizer.from_pretrained(options.tokenizer)
    job = _fingerprint(files, val_files, options, tokenizer)

    with exclusive(out, "another `gpt2rt prepare`"):
        in_place = Path(options.tokenizer).expanduser().resolve() == (out / TOKENIZER).resolve()
        if not options.overwrite and (done := _already_there(out, job, in_place)):
            return done
        scratch = out / SCRATCH / "new"
        ours = scratch if scratch.parent.exists() else scratch.parent  # an earlier job's warning to readers stays
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        try:
            shards, statistics = _write(files, val_files, scratch, options, tokenizer, advance)
            if not in_place:
                tokenizer.save_pretrained(scratch / TOKENIZER)
        except BaseException as error:
            shutil.rmtree(ours, ignore_errors=True)
            if isinstance(error, OSError) and error.errno in _DISK_FULL:
                raise OSError(error.errno, error.strerror, str(out)) from None
            raise
        _move_in(scratch, out, {"version": VERSION, "job": job, "shards": shards, "statistics": statistics})
    return statistics


def _is_output(path: Path, out: Path) -> bool:
    """The output may lie in an input folder, or be one."""
    ours = path.name in (MANIFEST, TOKENIZER) or path.match("train_*.bin") or path.match("val_*.bin")
    return ours and path.parent.resolve() == out.resolve()


def _fingerprint(files: list[Path], val_files: list[Path], options: PrepareOptions, tokenizer: Tokenizer) -> str:
    def stamp(file: Path) -> tuple[object, ...]:
        status = file.stat()
        return str(file.resolve()), status.st_size, status.st_mtime_ns if file.is_file() else os.urandom(8).hex()

    job = [list(map(stamp, files)), list(map(stamp, val_files)), options.decisive(), tokenizer.fingerprint]
    return hashlib.sha256(json.dumps(job).encode()).hexdigest()[:32]


def _already_there(out: Path, job: str, tokenizer_in_place: bool) -> dict[str, Any] | None:
    if (out / MANIFEST).exists() and (manifest := read_manifest(out)).get("job") == job:
        open_dataset(out)  # raises if a shard has since been damaged
        return manifest["statistics"]
    interrupted = (out / SCRATCH).exists() and not (out / MANIFEST).exists()
    other_tokenizer = (out / TOKENIZER).exists() and not tokenizer_in_place
    if not interrupted and (shard_files(out) or (out / MANIFEST).exists() or other_tokenizer):
        raise FileExistsError(f"{out} holds data from other files or options. Choose another --out, or --overwrite")
    return None


def _move_in(scratch: Path, out: Path, manifest: dict[str, Any]) -> None:
    """The manifest goes first and comes last. Without one, the scratch folder tells readers to stay away."""
    (out / MANIFEST).unlink(missing_ok=True)
    for old in (*out.glob("train_[0-9]*.bin"), *out.glob("val_[0-9]*.bin")):
        old.unlink()
    if (scratch / TOKENIZER).exists():
        shutil.rmtree(out / TOKENIZER, ignore_errors=True)
    for new in list(scratch.iterdir()):
        new.rename(out / new.name)
    with atomic_path(out / MANIFEST) as file:
        file.write_text(json.dumps(manifest, indent=2) + "\n")
    shutil.rmtree(scratch.parent)


def _write(
    files: list[Path],
    val_files: list[Path],
    folder: Path,
    options: PrepareOptions,
    tokenizer: Tokenizer,
    advance: Callable[[int], None],
) -> tuple[dict[str, list[str]], dict[str, Any]]:
    train, val = (ShardWriter(folder, name, tokenizer.n_vocab, options.shard_tokens) for name in ("train", "val"))
    dropped: Counter[str] = Counter()
    seen: set[bytes] | None = set() if options.dedupe else None
    documents = 0
    with ExitStack() as stack:
        encode = _Encoder(tokenizer, options, stack)
        for writer, sources in ((val, val_files), (train, files)):  # a document in both stays on the held-out side
            documents += _append(writer, encode(read_pieces(sources, options, dropped)), seen, dropped, advance)
    if train.length < 2:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in dropped.items())
        raise ValueError("there is no text to train on" + (f" (documents dropped: {causes})" if causes else ""))
    if not val_files:
        _hold_out_end(train, val, options.val_fraction, tokenizer.eot_token)
    shards = {"train": [path.name for path in train.finish()], "val": [path.name for path in val.finish()]}
    return shards, {
        "files": len(files) + len(val_files),
        "documents": documents,
        "train_tokens": train.length,
        "val_tokens": val.length,
        "dropped": {cause: dropped[cause] for cause in ("empty", "duplicate", "host")},
    }


class _Encoder:
    """Turns pieces into batches of ids, in order. Each document starts with the end-of-text token."""

    def __init__(self, tokenizer: Tokenizer, options: PrepareOptions, stack: ExitStack) -> None:
        self.tokenizer = tokenizer
        self.workers = options.threads or _cores()
        self.repairers = None
        if options.repair:
            _repair([])  # fails here, and clearly, if ftfy is missing
        if options.repair and self.workers > 1:  # ftfy is pure Python, so threads would take turns
            deaf = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is this process's to answer
            self.repairers = ProcessPoolExecutor(self.workers, multiprocessing.get_context("spawn"), deaf)
            stack.callback(self.repairers.shutdown, cancel_futures=True)
        self.repair = options.repair
        self.threads = ThreadPoolExecutor(self.workers, "encoder")
        stack.callback(self.threads.shutdown, cancel_futures=True)

    def __call__(self, pieces: Iterable[Piece]) -> Iterator[_Encoded]:
        coming: deque[Future[_Encoded]] = deque()
        for batch in _batches(pieces):
            coming.append(self.threads.submit(self._encode, batch))
            if len(coming) > 2 * self.workers:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()

    def _encode(self, pieces: list[Piece]) -> _Encoded:
        texts = [piece.text for piece in pieces]
        if self.repair:
            texts = self.repairers.submit(_repair, texts).result() if self.repairers else _repair(texts)
        ids, lengths = self.tokenizer.encode_documents(texts, num_threads=1)
        firsts = np.array([piece.first for piece in pieces])
        ids = np.insert(ids, (lengths.cumsum() - lengths)[firsts], self.tokenizer.eot_token)
        return _Encoded(pieces, ids, (lengths + firsts).cumsum().tolist())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _repair(texts: list[str]) -> list[str]:
    try:
        import ftfy
    except ImportError:
        raise ImportError("--repair needs `pip install 'gpt2rt[data]'`") from None
    return [ftfy.fix_text(text) for text in texts]


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= BLOCK // 2 or len(batch) == _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _append(
    writer: ShardWriter,
    batches: Iterable[_Encoded],
    seen: set[bytes] | None,
    dropped: Counter[str],
    advance: Callable[[int], None],
) -> int:
    """Write the batches and count their documents. One that turns out to be in `seen` is taken back."""
    documents, document_start, digest = 0, 0, hashlib.sha256()
    for pieces, ids, ends in batches:
        documents += sum(piece.first for piece in pieces)
        written = 0
        for piece, start, end in zip(pieces, [0, *ends], ends, strict=False) if seen is not None else ():
            if piece.first:
                document_start, digest = writer.length + start - written, hashlib.sha256()
            digest.update(ids[start:end].data)
            if piece.last and seen is not None:
                if (key := digest.digest()[:16]) in seen:
                    writer.write(ids[written:start])
                    writer.truncate(document_start)
                    written, documents = end, documents - 1
                    dropped["duplicate"] += 1
                seen.add(key)
        writer.write(ids[written:])
        advance(sum(len(piece.text) for piece in pieces))
    return documents


def _hold_out_end(train: ShardWriter, val: ShardWriter, fraction: float | None, end_of_text: int) -> None:
    """Move the corpus's end to `val`, from the start of a document if one is near."""
    tokens = Tokens(train.finish())
    count = min(len(tokens) // 20, _MOST_HELD_OUT) if fraction is None else round(len(tokens) * fraction)
    count = min(count, len(tokens) - 2)
    if count < 2:
        return
    cut = len(tokens) - count
    reach = min(count // 2, cut // 2, BLOCK // 4)
    starts = cut - reach + np.flatnonzero(tokens.read(cut - reach, 2 * reach) == end_of_text)
    if len(starts):
        cut = int(starts[np.abs(starts - cut).argmin()])
    for start in range(cut, len(tokens), BLOCK // 2):
        val.write(tokens.read(start, min(BLOCK // 2, len(tokens) - start)))
    train.truncate(cut)

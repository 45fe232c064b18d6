"""`gpt2rt prepare` as a whole command, start-up and the final flush to the disk included, on 100 MB and on 1 GB.

The corpus is the benchmarks' text, repeated, so a word cache meets few new words. The peer is the usual script:
tiktoken on all cores, JSONL in and uint16 out.
"""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from gpt2rt import Tokenizer
from gpt2rt.bench.tokenizer import tiktoken_twin
from gpt2rt.data.dataset import open_dataset

DOCUMENT = 4096  # characters, about a web page's
# Linux starts a child's peak memory at its parent's size, so a small process in between starts the command.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "gpt2rt", *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


class Corpus:
    """A text in both formats, with the ids that tiktoken gives one copy of it."""

    def __init__(self, inputs):
        self.twin = tiktoken_twin(Tokenizer.from_pretrained(inputs.model))
        text = "\n" + inputs.text.strip()  # so no token spans two copies
        documents = [text[start : start + DOCUMENT] for start in range(0, len(text), DOCUMENT)]
        documents = [document for document in documents if document.strip()]
        lines = [json.dumps({"text": document}, ensure_ascii=False) + "\n" for document in documents]
        self.content = {"txt": text.encode(), "jsonl": "".join(lines).encode()}
        self.ids = {"txt": np.array(self.twin.encode_ordinary(text)), "jsonl": self.encode(documents)}

    def encode(self, documents):
        rows = self.twin.encode_ordinary_batch(documents, num_threads=os.cpu_count())
        return np.concatenate([np.array([self.twin.eot_token, *row], np.uint16) for row in rows])

    def write(self, path, megabytes):
        content = self.content[path.suffix[1:]]
        copies = -(-megabytes * 10**6 // len(content))
        with path.open("wb") as file:
            file.writelines([content] * copies)
            file.flush()
            os.fsync(file.fileno())
        return copies

    def check(self, folder, kind, copies):
        """Every id of both splits."""
        dataset, expected = open_dataset(folder), self.ids[kind]
        skipped = int(kind == "txt")  # the one document's end-of-text token
        assert len(dataset.train) + len(dataset.val) == skipped + copies * len(expected)
        for tokens, first, offset in (
            (dataset.train, skipped, -skipped),
            (dataset.val, 0, len(dataset.train) - skipped),
        ):
            turned = np.roll(expected, -(first + offset))
            for start in range(first, len(tokens), len(turned)):
                count = min(len(turned), len(tokens) - start)
                assert np.array_equal(tokens.read(start, count), turned[:count])


@pytest.fixture(scope="module")
def corpus(inputs):
    if inputs.random_weights:
        pytest.skip("needs a model's vocabulary")
    return Corpus(inputs)


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep the gigabytes


@pytest.mark.parametrize("megabytes", [100, 1000])
@pytest.mark.parametrize("kind", ["txt", "jsonl"])
def test_prepare(benchmark, inputs, corpus, scratch, kind, megabytes):
    source, out = scratch / f"corpus.{kind}", scratch / "shards"
    copies = corpus.write(source, megabytes)
    command = [sys.executable, "-c", LAUNCHER, "prepare", source, "--out", out, "--tokenizer", inputs.model]
    benchmark.group = f"prepare, {megabytes} MB of {kind}"
    peak_bytes = int(benchmark.pedantic(subprocess.check_output, (command,)))
    corpus.check(out, kind, copies)
    benchmark.extra_info.update(amount=source.stat().st_size / 1e6, unit="MB", peak_bytes=peak_bytes)


def test_tiktoken(benchmark, corpus, scratch):
    source, out = scratch / "corpus.jsonl", scratch / "train.bin"
    copies = corpus.write(source, 100)

    def script():
        with source.open("rb") as lines, out.open("wb") as file:
            while batch := lines.readlines(1 << 22):
                file.write(corpus.encode([json.loads(line)["text"] for line in batch]).data)

    benchmark.group = "prepare, 100 MB of jsonl"
    benchmark.pedantic(script)
    corpus.check(out, "jsonl", copies)
    benchmark.extra_info.update(amount=source.stat().st_size / 1e6, unit="MB")

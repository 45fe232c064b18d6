"""Runs the Python examples of each docs/from-*.md, in order and in one namespace, as a reader would."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from gpt2rt import GPT2Config, hub, weights
from tests.checkpoints import random_tensors
from tests.integrations.test_nanogpt import checkpoint

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A working directory with a nanoGPT run, and in which "gpt2" is the real vocabulary on a small random model."""
    config, vocabulary = GPT2Config(n_layer=1, n_head=2, n_embd=16), hub.locate("gpt2", "tokenizer")
    weights.write(tmp_path / "gpt2", config, random_tensors(config))
    for name in hub.TOKENIZER_FILES:
        if (vocabulary / name).is_file():
            shutil.copyfile(vocabulary / name, tmp_path / "gpt2" / name)
    (tmp_path / "out").mkdir()
    torch.save(checkpoint(bias=False, vocab_size=50304, width=16), tmp_path / "out/ckpt.pt")
    monkeypatch.chdir(tmp_path)


@pytest.mark.hub("gpt2")
@pytest.mark.parametrize("guide", sorted(path.name for path in DOCS.glob("from-*.md")))
def test_the_examples_run(guide, workplace):
    text, namespace = (DOCS / guide).read_text(encoding="utf-8"), {"__name__": "__main__"}
    examples = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert examples
    for example in examples:
        lines_above = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback names the guide's own line
        exec(compile(lines_above + example[1], DOCS / guide, "exec"), namespace)

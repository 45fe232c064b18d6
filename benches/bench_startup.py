"""A fresh process prints 20 tokens: `gpt2rt generate`, with its packed weights cached, against transformers.

Under pytest each contender is timed by itself. `gpt2rt bench benches/bench_startup.py` interleaves them.
"""

import os
import re
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from typing import NamedTuple

from gpt2rt import hub
from gpt2rt.bench import Contender, Mismatch, Workload

PROMPT, TOKENS = "The ferry left the harbour an hour late because", 20

# Each child reports its own peak: the figure that a parent gets from wait4 starts at the parent's size.
REPORT = """
import atexit, pathlib, sys
if (status := pathlib.Path("/proc/self/status")).exists():
    atexit.register(lambda: print(status.read_text(), file=sys.stderr))
"""
GPT2RT = "import runpy; runpy.run_module('gpt2rt', run_name='__main__')"
TRANSFORMERS = """
from transformers import AutoTokenizer, GPT2LMHeadModel
folder, prompt, tokens = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(folder), GPT2LMHeadModel.from_pretrained(folder)
ids = tokenizer(prompt, return_tensors="pt")
print(tokenizer.decode(model.generate(**ids, max_new_tokens=int(tokens))[0, ids.input_ids.shape[1] :]))
"""


class Answer(NamedTuple):
    text: str
    peak: str


def workloads(inputs):
    if inputs.random_weights:
        warnings.warn("skipped: start-up is measured on a real checkpoint", stacklevel=1)
        return
    contenders = {"transformers": partial(transformers, inputs.model), "gpt2rt": partial(gpt2rt, inputs.model)}
    yield Workload(name="fresh process", amount=TOKENS, unit="tokens", contenders=contenders, check=same_text)


def transformers(model):
    hub.locate(model, "tokenizer")
    arguments = (hub.locate(model, "model"), PROMPT, TOKENS)
    return Contender(partial(run, tempfile.TemporaryDirectory(), TRANSFORMERS, *arguments), "fp32, from a folder")


def gpt2rt(model):
    arguments = ("generate", PROMPT, "--model", model, "--device", "cpu", "--max-new-tokens", TOKENS)
    return Contender(partial(run, tempfile.TemporaryDirectory(), GPT2RT, *arguments), "gpt2rt generate, fp16")


def run(cache, program, *arguments):
    """The first call, which is not timed, packs the weights and writes any bytecode that the installation lacks."""
    environment = {"GPT2RT_CACHE": cache.name, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", REPORT + program, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    peak = re.search(r"VmHWM:\s*(\d+) kB", done.stderr)
    return Answer(done.stdout.removeprefix(PROMPT).strip(), f"{int(peak[1]) / 1024:,.0f} MiB" if peak else "unknown")


def same_text(answer, expected):
    if not answer.text or answer.text != expected.text:
        raise Mismatch(f"printed {answer.text!r}, not {expected.text!r}")
    return f"the same text; peak memory {answer.peak}"


def test_startup(contest):
    contest()

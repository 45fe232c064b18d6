"""The blocks that sum up all stored timings: the README's headline, and the versions of what was timed."""

import re

from benches.report import contests
from benches.report.charts import Bars, Chart
from benches.report.markdown import machine, table, times

# What is done, against whom, the section that has it, and the result, workload and contender that it comes from.
HEADLINES = [
    ("Training in bf16", "compiled PyTorch", "on-a-gpu", "gpu/train", "train", "gpt2rt"),
    ("Generating in fp16", "compiled PyTorch", "on-a-gpu", "gpu/decode", "decode 1 x", "gpt2rt fp16"),
    ("Generating 32 texts in fp16", "compiled PyTorch", "on-a-gpu", "gpu/decode", "decode 32 x", "gpt2rt fp16"),
    ("Start-up and 20 tokens", "transformers", "generating", "cpu/startup", "", "gpt2rt"),
    ("Tokenizing English", "tiktoken", "tokenizing", "cpu/tokenizer-english", "to list$", "gpt2rt, first pass"),
    (
        "Generating in fp16",
        "transformers in fp32",
        "generating",
        "cpu/transformers-decode",
        "decode 1 x",
        "gpt2rt fp16",
    ),
    ("A patched model generating", "transformers", "generating", "cpu/patch", "generate", "patched"),
    ("Generating 8 texts in fp32", "CTranslate2", "generating", "cpu/ctranslate2", "decode 8 x", "gpt2rt fp32"),
    ("Generating in fp32", "llama.cpp", "generating", "cpu/llama-cpp", "decode.* F32", "gpt2rt"),
    ("A training step", "transformers", "training", "cpu/transformers-train", "train", "gpt2rt"),
]


def headline_chart(results):
    panels = [
        Bars(f"GPT-2 124M on {hardware}", [(f"{w}, over {p}", *ratios) for w, p, _, ratios in lines])
        for hardware, lines in _headlines(results).items()
    ]
    if panels:
        yield Chart("headline", "gpt2rt's speed over each peer", panels)


def headline(results):
    for hardware, lines in _headlines(results).items():
        rows = [
            [f"[{work}](docs/benchmarks.md#{section})", peer, times(ratios[0])] for work, peer, section, ratios in lines
        ]
        yield table([f"GPT-2 124M on {hardware}", "Peer", "gpt2rt's speed"], rows, "<<>")


def _headlines(results):
    lines = {}
    for work, peer, section, name, pattern, contender in HEADLINES:
        for contest in results.contests(name, pattern)[:1]:
            if (row := contest.row(contender)) and not row.error and contest.peer:
                # The label must be true even if the peer that it names failed, or lost to another.
                named = peer if name.startswith("cpu") or "compiled" in contest.peer.name else contest.peer.name
                line = work, named, section, contests.speed(row, contest.peer)
                lines.setdefault(machine(results.read(name)), []).append(line)
    return {hardware: sorted(found, key=lambda line: line[-1], reverse=True) for hardware, found in lines.items()}


def software(results):
    """Every version that a stored result names."""
    found = set()
    for name in results.names("?pu/*"):
        found |= {f"{library} {version}" for library, version in results.read(name)["machine"]["versions"].items()}
        paths = (row["path"] for result in results.read(name).get("results", ()) for row in result["rows"])
        found |= {match[0] for path in paths if (match := re.match(r"[\w.-]+ \d+(\.\d+)+", path))}
    yield f"Versions: {', '.join(sorted(found, key=str.lower))}."

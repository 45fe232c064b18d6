"""The runs behind the docs, and how they are taken.

Each has a process to itself, because a kernel's fault ends its process's use of the GPU.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from gpt2rt.bench import hardware, record

SIZES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")

# By the name of the file that it fills, what follows `python -m`. DATA is the user's folder of texts.
_BENCH = "gpt2rt bench"
_ANYWHERE = {
    "kernels": f"{_BENCH} benches/bench_kernels.py",
    "scheduler": f"{_BENCH} benches/bench_scheduler.py",
    "trainer": f"{_BENCH} benches/bench_trainer.py --text DATA/in_domain_train.tsv",
    "by-batch": f"{_BENCH} benches/bench_scaling.py --only 'by batch'",
    "by-length": f"{_BENCH} benches/bench_scaling.py --only 'by length'",
    **{
        f"size-{model}": f"{_BENCH} benches/bench_scaling.py --only 'by size' --random-weights --model {model}"
        for model in SIZES
    },
}
ON_CPU = {
    "reference": _BENCH,
    "transformers-decode": f"{_BENCH} benches/bench_transformers.py --only decode",
    "transformers-train": f"{_BENCH} benches/bench_transformers.py --only train",
    "patch": f"{_BENCH} benches/bench_patch.py --only generate",
    "llama-cpp": f"{_BENCH} benches/bench_llama_cpp.py",
    "ctranslate2": f"{_BENCH} benches/bench_ctranslate2.py",
    "startup": f"{_BENCH} benches/bench_startup.py",
    "tokenizer-english": f"{_BENCH} benches/bench_tokenizer.py benches/bench_gigatoken.py benches/bench_tokenizers.py "
    "--text DATA/english.txt",
    "tokenizer-languages": f"{_BENCH} tokenizer benches/bench_gigatoken.py --text DATA/udhr.txt",
    "contributions": f"{_BENCH} benches/bench_contributions.py --text DATA/english.txt",
    "prepare": f"{_BENCH} benches/bench_prepare.py --text DATA/english.txt",
    "overlap": f"{_BENCH} benches/bench_overlap.py",
    "harness": f"{_BENCH} benches/bench_harness.py --text DATA/lambada_test.jsonl",
    **{f"accuracy-{m}": f"benches.accuracy --model {m} --text DATA/wiki.test.raw" for m in ("gpt2", "distilgpt2")},
    **_ANYWHERE,
}
ON_GPU = {
    "decode": f"{_BENCH} decode",
    "train": f"{_BENCH} train",
    "contributions": f"{_BENCH} benches/bench_contributions.py",
    "sampling": f"{_BENCH} benches/bench_gpu_decoding.py",
    "transformers": f"{_BENCH} benches/bench_transformers.py",
    "patch": f"{_BENCH} benches/bench_patch.py",
    **_ANYWHERE,
    "loss-curve": "benches.loss_curve DATA/train_000000.bin",
}


def take(results, names, device, data):
    """Take the named runs, or all, and return what went wrong. A run that gives nothing leaves its old file."""
    device = hardware.select(device)
    place, runs = ("cpu", ON_CPU) if device == "cpu" else ("gpu", ON_GPU)
    if unknown := [name for name in names if name not in runs]:
        raise ValueError(f"there is no run {unknown[0]!r} on a {place.upper()}: choose from {', '.join(runs)}")
    problems = []
    for name in names or runs:
        words = arguments(runs[name], device)
        needed = [word.removeprefix("DATA/") for word in words if word.startswith("DATA/")]
        if missing := [file for file in needed if not (data and (data / file).is_file())]:
            note = f"{name}: not taken, as it needs --data with {missing[0]}"
            if names:
                problems.append(note)
            else:
                print(note, file=sys.stderr)
            continue
        words = [
            str(data.resolve() / word.removeprefix("DATA/")) if word.startswith("DATA/") else word for word in words
        ]
        if problem := _take_one(words, results.root / place / f"{name}.json", offline=place == "gpu"):
            problems.append(f"{name}: {problem}")
    return problems


def arguments(run, device):
    """A GPU gets random weights, so that it needs no network."""
    words = shlex.split(run)
    if device != "cpu" and words[0] == "gpt2rt" and "--random-weights" not in words:
        words.append("--random-weights")
    return words if words[0] == "benches.accuracy" else [*words, "--device", device]


def _take_one(words, target, *, offline):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.json")
        environment = os.environ | ({"HF_HUB_OFFLINE": "1"} if offline else {})
        command = [sys.executable, "-m", *words, "--out", out]
        status = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment).returncode
        if not out.exists():
            return "gave no result"
        store(json.loads(out.read_text()), target)
    return "failed in part; what it measured is stored" if status else None


def store(report, target):
    """Less its tracebacks, which name this machine's files."""
    for result in report.get("results", ()):
        for row in result["rows"]:
            row["traceback"] = None
    target.parent.mkdir(parents=True, exist_ok=True)
    record.write(target, report)

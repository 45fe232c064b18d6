"""The CUDA runner away from the headline shapes: other batches and lengths, and each way of sampling.

The peer is the reference in CUDA graphs, uncompiled, since Inductor takes a minute to tune each shape.
"""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest

from gpt2rt.bench.decode import SAMPLING, Generation

pytestmark = pytest.mark.gpu

SHAPES = [(1, 1), (1, 896), (2, 128), (4, 128), (8, 128), (16, 128), (32, 896), (64, 128), (128, 128), (256, 128)]
SAMPLINGS = {
    "top-k 50": {"top_k": 50},
    "top-k 50, top-p 0.95": SAMPLING,
    "top-p 0.9": {"top_p": 0.9},
    "top-k 1,000": {"top_k": 1000},
    "no cut": {},
}
FIRST_TOKEN = """
import sys, time
from gpt2rt.bench import Inputs
from gpt2rt.engine import Engine, devices
inputs = Inputs(model=sys.argv[1], device=sys.argv[2], random_weights=True)
engine = Engine(devices.choose_runner(inputs.device, "fp16")(inputs.config, inputs.tensors, ()))
start = time.perf_counter()
engine.generate(inputs.tokens(1, 128).tolist(), 1)
print(time.perf_counter() - start)
"""


def workloads(inputs):
    if not inputs.on_gpu:
        return
    for batch, prompt in SHAPES:
        generation = Generation(inputs, batch, prompt, 128)
        contenders = {
            "reference, graphed": partial(generation.graphed, compiled=False),
            "gpt2rt fp16": partial(generation.engine, "fp16"),
        }
        yield replace(generation.workload(), contenders=contenders, baseline="")

    for batch in (1, 32):
        generation = Generation(inputs, batch, 128, 128)
        contenders = {"greedy": partial(generation.engine, "fp16")}
        contenders |= {name: partial(sampled, generation, cuts) for name, cuts in SAMPLINGS.items()}
        workload = generation.workload()
        check = partial(check_sampled, generation)
        yield replace(workload, name=f"sampling {batch} x 128 + 128", contenders=contenders, check=check, baseline="")


def sampled(generation, cuts):
    return generation.engine("fp16", **{"temperature": 1.0, "seed": 0, "top_k": 0} | cuts)


def check_sampled(generation, answer, expected):
    """The reference's leading tokens bound a narrow cut. Wider ones are left to the tests of the sampler."""
    if 0 < answer.top_k <= SAMPLING["top_k"]:
        return generation.check(answer, expected)
    assert [len(row) for row in answer.tokens] == [generation.new] * generation.batch
    assert answer.tokens != expected.tokens, "the sampled text is the greedy one"
    return "lengths only"


def test_gpu_decoding(contest):
    contest()


def test_first_token(benchmark, inputs):
    """Whole fresh processes are timed. Each also reports the seconds from its weights being loaded to a token."""

    def run():
        return float(subprocess.check_output([sys.executable, "-c", FIRST_TOKEN, inputs.model, inputs.device]))

    benchmark.extra_info["first_run"] = run()  # fills Triton's cache
    benchmark.extra_info["first_token"] = benchmark.pedantic(run)
    print(benchmark.extra_info)

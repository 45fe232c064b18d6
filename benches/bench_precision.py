"""What the CPU decoder's narrow weights lose against fp32, on the first 8,192 tokens of a text. Nothing is timed.

pytest benches/bench_precision.py --model gpt2 --text wiki.test.raw
"""

import pytest
import torch

from gpt2rt.engine.cpu import CpuRunner
from gpt2rt.engine.runner import Chunk

TOKENS, PIECE = 8192, 128
MOST_DIVERGENCE, LEAST_AGREEMENT = 0.002, 0.975


def logprobs(inputs, weights):
    """A piece at a time, in windows of the model's whole context."""
    runner = CpuRunner(inputs.config, inputs.tensors, weights=weights)
    window = min(inputs.config.n_positions, TOKENS)
    runner.reserve(1, window)
    for ids in inputs.tokens(TOKENS // window, window).tolist():
        for start in range(0, window, PIECE):
            piece = ids[start : start + PIECE]
            yield torch.from_numpy(runner.logits([Chunk(0, start, piece, piece)])).log_softmax(-1)


def test_narrow_weights_keep_the_answers(inputs, capsys):
    if inputs.random_weights:
        pytest.skip("random weights have none of a trained model's outliers")
    divergences, agreements = {"fp16": [], "int8": []}, {"fp16": [], "int8": []}
    for exact, *narrow in zip(*(logprobs(inputs, weights) for weights in ("fp32", *divergences)), strict=True):
        for weights, actual in zip(divergences, narrow, strict=True):
            divergences[weights].append((exact.exp() * (exact - actual)).sum(-1))
            agreements[weights].append(exact.argmax(-1) == actual.argmax(-1))
    for weights in divergences:
        divergence, agreement = (torch.cat(values[weights]).double().mean() for values in (divergences, agreements))
        with capsys.disabled():
            print(f"\n{inputs.model}, {weights}: KL divergence {divergence:.6f}, same top token {agreement:.2%}")
        assert divergence <= MOST_DIVERGENCE
        assert agreement >= LEAST_AGREEMENT

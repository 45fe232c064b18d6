"""The least arithmetic and memory traffic that a job needs, from which its share of the hardware's limit follows."""

from gpt2rt.bench.hardware import Limits
from gpt2rt.config import GPT2Config


def forward_flops(config: GPT2Config, *, tokens: int, keys: float, logits: int) -> float:
    """For `tokens` that each see `keys` keys on average, and `logits` rows of the head. Two for each multiply-add."""
    attention = 2 * config.n_layer * config.n_embd * keys
    return 2 * (tokens * (_block_weights(config) + attention) + logits * _head_weights(config))


def training_floor(limits: Limits, config: GPT2Config, batch: int, length: int) -> float:
    """The backward pass has two products for each of the forward pass."""
    tokens = batch * length
    return limits.seconds(flops=3 * forward_flops(config, tokens=tokens, keys=length / 2, logits=tokens))


def generation_floor(
    limits: Limits, config: GPT2Config, batch: int, prompt: int, new: int, weight_bytes: int, cache_bytes: int
) -> float:
    """Each pass reads every matrix and the cache once. Products of int8 weights are not held to the floating limit."""

    def one_pass(tokens: int, keys: float) -> float:
        matrices = (_block_weights(config) + _head_weights(config)) * weight_bytes
        cache = 2 * config.n_layer * config.n_embd * batch * keys * cache_bytes
        flops = forward_flops(config, tokens=batch * tokens, keys=keys, logits=batch)
        return limits.seconds(nbytes=matrices + cache, flops=flops if weight_bytes > 1 else 0)

    return one_pass(prompt, prompt / 2) + sum(one_pass(1, prompt + step) for step in range(1, new))


def _block_weights(config: GPT2Config) -> int:
    return config.n_layer * config.n_embd * (4 * config.n_embd + 2 * config.mlp_width)


def _head_weights(config: GPT2Config) -> int:
    return config.vocab_size * config.n_embd

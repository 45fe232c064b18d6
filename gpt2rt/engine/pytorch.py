"""The runner in plain PyTorch, for any device that has none of its own.

The tokens of a call are packed end to end for the matrix products, and padded only for attention, in groups of like
length. The residual stream, the norms and the head are fp32 whatever the weights are.
"""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2rt.config import GPT2Config
from gpt2rt.engine.pytorch_sampling import choose
from gpt2rt.engine.runner import Chunk, Decoded, Row, Scored
from gpt2rt.weights import shapes

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_HEAD_ROWS = 256  # rows of logits that exist at one time


class _Group(NamedTuple):
    """Chunks that attend as one padded batch. Padding repeats a chunk's last token, so no unused cache is read."""

    queries: Tensor  # (chunks, queries): rows of the packed tokens
    keys: Tensor  # (chunks, keys): rows of the cache
    visible: Tensor  # (chunks, 1, queries, keys)


class _Layout(NamedTuple):
    positions: Tensor  # (tokens,)
    cache_rows: Tensor  # (tokens,)
    groups: list[_Group]
    unpad: Tensor  # (tokens,): each one's row among the groups' padded outputs


class TorchRunner:
    max_rows = 64
    max_steps = 8
    max_prefill = 2048

    def __init__(
        self, config: GPT2Config, tensors: Mapping[str, Any], weights: str = "fp16", device: str | torch.device = "cpu"
    ) -> None:
        if weights not in _DTYPES:
            raise ValueError(f"the PyTorch runner takes {', '.join(_DTYPES)} weights, not {weights!r}")
        self.config, self.device, self.dtype = config, torch.device(device), _DTYPES[weights]
        self.description = f"PyTorch ({self.device}), {weights} weights"
        self.token_bytes = config.n_layer * 2 * config.n_embd * self.dtype.itemsize
        self._pid = os.getpid()
        with self._inference():
            self._weights = {name: self._load(name, tensors[name]) for name in shapes(config)}
        self._head = self._weights.get("lm_head.weight", self._weights["wte.weight"])
        self.reserve(0, 0)

    def reserve(self, slots: int, length: int) -> None:
        config = self.config
        with self._inference():
            self._cache = torch.empty(0)  # the old one goes first
            shape = (config.n_layer, slots, length, 2, config.n_head, config.head_size)
            self._cache = torch.empty(shape, dtype=self.dtype, device=self.device)

    def copy(self, source: int, target: int, length: int) -> None:
        with self._inference():
            self._cache[:, target, :length] = self._cache[:, source, :length]

    def prefill(self, chunks: Sequence[Chunk]) -> Scored:
        with self._inference():
            tokens = self._tensor([token for chunk in chunks for token in chunk.tokens])
            counts = np.array([len(chunk.tokens) for chunk in chunks])
            slots, starts = np.array([(chunk.slot, chunk.start) for chunk in chunks]).T
            x = self._forward(tokens, self._layout(slots, starts, counts))

            targets = [target for chunk in chunks for target in chunk.targets]
            if not targets:
                return Scored(np.empty(0, np.float32), np.empty(0, np.int32))
            ends = zip(chunks, counts.cumsum().tolist(), strict=True)
            x = x[self._tensor([row for chunk, end in ends for row in range(end - len(chunk.targets), end)])]
            logprobs, best = [], []
            for part, wanted in zip(x.split(_HEAD_ROWS), self._tensor(targets).split(_HEAD_ROWS), strict=True):
                logits = self._logits(part)
                logprobs.append(_logprobs(logits, wanted))
                best.append(logits.argmax(-1))
            return Scored(torch.cat(logprobs).cpu().numpy(), torch.cat(best).int().cpu().numpy())

    def decode(self, rows: Sequence[Row], steps: int) -> Decoded:
        result = Decoded(np.full((steps, len(rows)), -1, np.int32), np.zeros((steps, len(rows)), np.float32))
        histories = {column: list(row.tokens) for column, row in enumerate(rows)}  # of the rows that still run
        with self._inference():
            for step in range(steps):
                columns, sequences = list(histories), list(histories.values())
                slots, starts = np.array([(rows[column].slot, len(histories[column]) - 1) for column in columns]).T
                last = self._tensor([sequence[-1] for sequence in sequences])
                logits = self._logits(self._forward(last, self._layout(slots, starts, np.ones_like(slots))))
                chosen = choose(logits, [rows[column] for column in columns], sequences)
                tokens = chosen.tolist()
                result.tokens[step, columns] = tokens
                result.logprobs[step, columns] = _logprobs(logits, chosen).cpu().numpy()
                for column, token in zip(columns, tokens, strict=True):
                    histories[column].append(token)
                    if token in rows[column].stop_tokens or step + 1 == rows[column].remaining:
                        del histories[column]
                if not histories:
                    break
        return result

    def _forward(self, tokens: Tensor, layout: _Layout) -> Tensor:
        x = self._weights["wte.weight"][tokens] + self._weights["wpe.weight"][layout.positions]  # (tokens, width)
        for layer in range(self.config.n_layer):
            qkv = self._linear(self._norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
            x = x + self._linear(self._attention(qkv, layer, layout), f"h.{layer}.attn.c_proj")
            hidden = self._linear(self._norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            x = x + self._linear(F.gelu(hidden, approximate=self.config.gelu_form), f"h.{layer}.mlp.c_proj")
        return x

    def _attention(self, qkv: Tensor, layer: int, layout: _Layout) -> Tensor:
        qkv = qkv.unflatten(1, (3, self.config.n_head, -1))  # (tokens, 3, heads, head size)
        cache = self._cache[layer].flatten(0, 1)  # (slots * length, 2, heads, head size)
        cache[layout.cache_rows] = qkv[:, 1:]
        outputs = []
        for group in layout.groups:
            q = qkv[:, 0][group.queries].transpose(1, 2)  # (chunks, heads, queries, head size)
            k, v = cache[group.keys].permute(2, 0, 3, 1, 4)  # (chunks, heads, keys, head size)
            out = F.scaled_dot_product_attention(q, k, v, group.visible, scale=self.config.attention_scale(layer))
            outputs.append(out.transpose(1, 2).reshape(-1, self.config.n_embd))
        return torch.cat(outputs)[layout.unpad]

    def _layout(self, slots: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> _Layout:
        """The indices for chunks of `counts` tokens that go into `slots` at `starts`."""
        firsts = counts.cumsum() - counts  # each chunk's first row among the packed tokens
        offsets = np.arange(counts.sum()) - firsts.repeat(counts)  # each token's place in its chunk
        origins = slots * self._cache.shape[2]
        padded_firsts, padded = np.empty_like(firsts), 0
        groups, sizes = [], np.frexp(counts)[1]  # within a group, counts differ by less than a factor of two
        for size in np.unique(sizes):
            members = np.flatnonzero(sizes == size)
            start, count = starts[members, None], counts[members, None]
            queries = np.minimum(np.arange(count.max()), count - 1)
            keys = np.arange((start + count).max())
            query_rows = self._tensor(firsts[members, None] + queries)
            key_rows = self._tensor(origins[members, None] + np.minimum(keys, start + count - 1))
            visible = self._tensor(keys) <= self._tensor(start + queries)[:, None, :, None]
            groups.append(_Group(query_rows, key_rows, visible))
            padded_firsts[members] = padded + np.arange(len(members)) * count.max()
            padded += queries.size
        positions = starts.repeat(counts) + offsets
        cache_rows, unpad = origins.repeat(counts) + positions, padded_firsts.repeat(counts) + offsets
        return _Layout(self._tensor(positions), self._tensor(cache_rows), groups, self._tensor(unpad))

    def _logits(self, x: Tensor) -> Tensor:
        return F.linear(self._norm(x, "ln_f"), self._head)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        gain, shift = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return F.layer_norm(x, gain.shape, gain, shift, self.config.layer_norm_epsilon)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x.to(self.dtype), self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _tensor(self, integers: Any) -> Tensor:
        return torch.as_tensor(integers, dtype=torch.int64, device=self.device)

    def _load(self, name: str, tensor: Any) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing here writes to it
            tensor = torch.as_tensor(tensor).detach()
        return tensor.to(self.device, self.dtype if ".c_" in name else torch.float32)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait for them for ever
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            yield


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]

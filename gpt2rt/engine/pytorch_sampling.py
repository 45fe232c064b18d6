"""The specification in `sampling`, on a batch of logits in PyTorch."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from gpt2rt.engine.runner import Row
from gpt2rt.engine.sampling import noise_key

_MASK32 = 0xFFFFFFFF


def choose(logits: Tensor, rows: Sequence[Row], histories: Sequence[list[int]]) -> Tensor:
    """`sampling.choose` on the device, for all the rows that have the same options at once."""
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        groups[row.sampling].append(index)
    chosen = torch.empty(len(rows), dtype=torch.int64, device=logits.device)
    for sampling, members in groups.items():
        scores = logits[members]  # (members, vocabulary), a copy
        if (penalty := sampling.repetition_penalty) != 1:
            longest = max(len(histories[i]) for i in members)
            seen = chosen.new_tensor([histories[i] + histories[i][:1] * (longest - len(histories[i])) for i in members])
            old = scores.gather(1, seen)
            scores.scatter_(1, seen, torch.where(old < 0, old * penalty, old / penalty))
        if sampling.temperature:
            scores = (scores - scores.amax(1, keepdim=True)) / sampling.temperature
            if 0 < sampling.top_k < scores.shape[1]:
                scores.masked_fill_(scores < scores.topk(sampling.top_k).values[:, -1:], -torch.inf)
            if sampling.top_p < 1:
                ranked = scores.sort(descending=True).values
                mass = ranked.exp().cumsum(1)
                last = (mass < sampling.top_p * mass[:, -1:]).sum(1, keepdim=True)
                scores.masked_fill_(scores < ranked.gather(1, last), -torch.inf)
            keys = [noise_key(rows[i].seed, len(histories[i])) for i in members]
            scores += _gumbel_noise(chosen.new_tensor([(key & _MASK32, key >> 32) for key in keys]), scores.shape[1])
        chosen[members] = scores.argmax(1)
    return chosen


def _gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """`sampling.gumbel_noise` for (rows, 2) key halves. PyTorch has no uint32 arithmetic, so int64 is masked."""
    bits = torch.arange(vocab_size, device=keys.device)
    for half in keys.T:
        bits = bits ^ half[:, None]
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6B & _MASK32
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 & _MASK32
        bits ^= bits >> 16
    return -torch.log(-torch.log(((bits >> 9).float() + 0.5) / 2**23))

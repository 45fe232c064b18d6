"""Engines on a model that is still in use, and so may have been trained, moved or edited since the last call.

An edit through `.data` leaves no trace but the new values, so every call reads them all once.
"""

import warnings
from collections import abc
from collections.abc import Generator, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from gpt2rt.config import GPT2Config
from gpt2rt.engine.engine import Engine
from gpt2rt.engine.inputs import Prompt, as_prompts
from gpt2rt.engine.next_logits import NextLogits
from gpt2rt.engine.runners import devices, probed
from gpt2rt.engine.runners.cpu import CpuRunner
from gpt2rt.model.gpt2 import engines
from gpt2rt.ops.cpu_kernels import openmp_fork
from gpt2rt.ops.dispatch import PRECISIONS
from gpt2rt.utils import system
from gpt2rt.utils.options import checked
from gpt2rt.weights.checkpoint import shapes
from gpt2rt.weights.settings import Settings

_PIECE_BYTES = 2**24  # what one thread hashes at a time


class LowRank(NamedTuple):
    """Adds `scale * up @ down` to the engine's copy of a matrix."""

    name: str
    down: Tensor
    up: Tensor
    scale: float


class LiveEngine(Engine):
    """Adds what an integration needs to drive another library's loops, streamers and stopping criteria."""

    def next_logits(self, rows: list[list[int]], length: int) -> NDArray[np.float32]:
        """(rows, vocabulary), as `NextLogits` describes. The caller has checked the ids and the lengths."""
        call, runner = NextLogits(rows, length), self.scheduler.runner
        threads = runner.on_openmp(openmp_fork()) if isinstance(runner, CpuRunner) else nullcontext()
        with threads, closing(self._joined(call.request)) as updates:
            for _ in updates:
                pass
        return call.result()

    def stream_tokens(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_new_tokens: int | abc.Sequence[int] = 32,
        **options: Any,
    ) -> Generator[list[int | None], None, None]:
        """For each step, the new id of each completion that `generate` would give, or None if that one has ended."""
        generation = self.plan(as_prompts(prompts), max_new_tokens, options, streaming=True)

        def steps() -> Generator[list[int | None], None, None]:
            step = 0
            with closing(self._joined(generation.request)) as updates:
                yield []  # taken below, as in `stream`
                for _ in updates:
                    if len(rows := [seq for seq in generation.sequences() if seq]) < generation.total:
                        continue
                    unfinished = [len(seq.tokens) for seq in rows if not seq.finished]
                    ready = min(unfinished) if unfinished else max((len(seq.tokens) for seq in rows), default=0)
                    while step < ready:
                        yield [seq.tokens[step] if step < len(seq.tokens) else None for seq in rows]
                        step += 1

        next(started := steps())
        return started


def engine_for(
    owner: object,
    config: GPT2Config,
    tensors: Mapping[str, Tensor],
    backend: str = "auto",
    weights: str | None = None,
    updates: abc.Sequence[LowRank] = (),
) -> LiveEngine:
    """An engine without a tokenizer on these tensors, on their device and, unless `weights` says, at their precision.

    It is kept for as long as `owner` lives, and built again when a tensor's values or place in memory have changed,
    or an update has, or on a CPU, `torch.get_num_threads()`.
    """
    tensors = _checked(config, tensors)
    device, weights = tensors["wte.weight"].device, weights or _precision(tensors)
    on_cpp = device.type == "cpu" and backend == "auto"
    threads = min(torch.get_num_threads(), system.max_threads()) if on_cpp else None
    if on_cpp and weights == "bf16":  # the C++ decoder has no bf16, whose values fp32 holds exactly
        weights = "fp32"
    factors = [factor for update in updates for factor in (update.down, update.up)]
    if factors and weights == "bf16":
        raise ValueError("bf16 weights would round away much of a merged adapter")
    if any(factor.device != device or factor.dtype not in PRECISIONS for factor in factors):
        raise ValueError("an adapter is not on the model's device, or is of a type that the engine does not take")
    if weights == "int8" and not on_cpp:
        raise ValueError(f"int8 weights need the C++ decoder, and the model is on {device}")
    on_triton = device.type == "cuda" and probed.runs_on_triton(config, device, weights, backend)
    scales = [(update.name, update.scale) for update in updates]
    key = (config, backend, weights, threads, scales, _fingerprint([*tensors.values(), *factors], on_triton))
    if (entry := engines.get(owner)) is None or entry[0] != key:
        entry = None
        forget(owner)  # the old engine's memory is free before the new one's is needed
        entry = engines[owner] = key, _build(config, _merged(tensors, updates), weights, backend, threads)
    return entry[1]


def reset_prefix_cache(owner: object) -> None:
    """That of the engine that is kept for `owner`, if there is one."""
    if entry := engines.get(owner):
        entry[1].reset_prefix_cache()


def forget(owner: object) -> None:
    """Free the engine that is kept for `owner`, if there is one."""
    engines.pop(owner, None)


def generate(
    model: Any,
    input_ids: Tensor,
    max_new_tokens: int = 32,
    *,
    attention_mask: Tensor | None = None,
    pad_token_id: int | None = None,
    **options: Any,
) -> Tensor:
    """`GPT2.generate`: each row of `input_ids`, then its new ids, then `pad_token_id` if it ended before the others.

    The other options are those of `Engine.generate`. Without a seed, sampling follows `torch.manual_seed`.
    """
    mask = None if attention_mask is None else torch.as_tensor(attention_mask)
    _check_batch(input_ids, mask)
    prompts = unpadded(input_ids, mask)
    settings = getattr(model, "_settings", Settings())
    if pad_token_id is None:
        named = [id for name in ("pad_token_id", "eos_token_id") for id in settings.token_ids(model.config, name)]
        pad_token_id = min(next((id for id in named if id >= 0), 0), model.config.vocab_size - 1)
    padding = [checked(pad_token_id, "pad_token_id", int)]
    if options.get("temperature") and options.get("seed") is None:
        options["seed"] = torch.randint(2**62, (len(prompts),), device="cpu")

    engine = engine_for(model, model.config, model.state_dict(), getattr(model, "backend", "auto"))
    engine._apply_settings(settings)
    completions = engine.generate(prompts, max_new_tokens, **options)
    if any(completion.finish_reason == "context" for completion in completions):
        warnings.warn(f"generation stopped early, at the model's context of {model.config.n_positions}", stacklevel=3)

    width = max((len(completion.token_ids) for completion in completions), default=0)
    rows = [completion.token_ids + padding * (width - len(completion.token_ids)) for completion in completions]
    new_ids = input_ids.new_tensor(rows).view(len(rows), width)
    return torch.cat([input_ids.repeat_interleave(options.get("n", 1), dim=0), new_ids], dim=1)


def unpadded(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    if mask is None:
        return ids.tolist()
    return [row[kept].tolist() for row, kept in zip(ids.cpu().numpy(), mask.cpu().bool().numpy(), strict=True)]


def _check_batch(input_ids: Tensor, mask: Tensor | None) -> None:
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        kind = input_ids.dtype if isinstance(input_ids, Tensor) else type(input_ids).__name__
        raise TypeError(f"input_ids must be a tensor of int64 or int32, not {kind}")
    if input_ids.ndim != 2:
        raise ValueError(f"input_ids must be (batch, time), not {tuple(input_ids.shape)}")
    if mask is not None and mask.shape != input_ids.shape:
        raise ValueError(f"attention_mask has shape {tuple(mask.shape)}, and input_ids {tuple(input_ids.shape)}")


def _checked(config: GPT2Config, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that the configuration calls for. Any other may stand for an adapter that would be left out."""
    expected = shapes(config)
    if extra := next((name for name in tensors if name not in expected), None):
        raise ValueError(f"the engine cannot run this model: it has {extra}, which a plain GPT-2 does not")
    for name, shape in expected.items():
        if name not in tensors:
            raise ValueError(f"the engine cannot run this model: it has no {name}")
        if (tensor := tensors[name]).shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but the model's configuration says {shape}")
        if tensor.dtype not in PRECISIONS:
            raise ValueError(f"the engine takes float32, float16 and bfloat16 weights, and {name} is {tensor.dtype}")
    places = {tensor.device for tensor in tensors.values()}
    if len(places) > 1 or torch.device("meta") in places:
        raise ValueError(f"the weights must be on one real device, and are on {', '.join(sorted(map(str, places)))}")
    return dict(tensors)


def _precision(tensors: Mapping[str, Tensor]) -> str:
    dtypes = {tensor.dtype for tensor in tensors.values()}
    return PRECISIONS[dtypes.pop()] if len(dtypes) == 1 else "fp32"


def _merged(tensors: Mapping[str, Tensor], updates: Iterable[LowRank]) -> dict[str, Tensor]:
    merged = {name: tensor.detach() for name, tensor in tensors.items()}
    for name, down, up, scale in updates:
        with torch.no_grad(), torch.autocast(down.device.type, enabled=False):  # as [in, out], which packs fastest
            merged[name] = torch.addmm(merged[name].T.float(), down.T.float(), up.T.float(), alpha=scale).T
    return merged


def _build(config: GPT2Config, tensors: dict[str, Any], weights: str, backend: str, threads: int | None) -> LiveEngine:
    """`threads` is given if the C++ decoder is to run."""
    device = tensors["wte.weight"].device
    if threads:
        tensors = {name: (x.float() if x.dtype == torch.bfloat16 else x).numpy() for name, x in tensors.items()}
    return LiveEngine(devices.choose_runner(device, weights, threads, backend)(config, tensors, ()))


def _fingerprint(tensors: list[Tensor], on_triton: bool) -> Hashable:
    """The addresses count too, since a runner may read a tensor where it lies."""
    device = tensors[0].device
    layout = tuple([(tensor.data_ptr(), tensor.stride(), tensor.dtype) for tensor in tensors])
    dense = [tensor if tensor.is_contiguous() else tensor.detach().t().contiguous() for tensor in tensors]
    if on_triton:
        from gpt2rt_kernels.checksum import checksums

        return device, layout, tuple(checksums(dense))
    if device.type != "cpu":  # the weights would take far longer to copy than to sum
        dense = [_row_and_column_sums(dense)]

    buffers: list[Any] = [tensor.detach().cpu().view(-1).view(torch.uint8).numpy() for tensor in dense]
    pieces = [data[start : start + _PIECE_BYTES] for data in buffers for start in range(0, len(data), _PIECE_BYTES)]
    if sum(map(len, buffers)) <= _PIECE_BYTES:
        return device, layout, tuple(map(xxhash.xxh3_64_intdigest, pieces))
    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as threads:  # xxhash releases the GIL
        return device, layout, tuple(threads.map(xxhash.xxh3_64_intdigest, pieces))


def _row_and_column_sums(tensors: list[Tensor]) -> Tensor:
    """Of the values' bits as integers, so a change to one value always shows, and so does a swap of two."""
    sums = []
    for tensor in tensors:
        bits = tensor.detach().view(torch.int32 if tensor.itemsize == 4 else torch.int16)
        for rows in bits.split(max(_PIECE_BYTES // bits[0].nbytes, 1)):  # a sum first copies its input as int64
            sums += [rows.sum(0), rows.sum(1)] if rows.ndim == 2 else [rows.long()]
    return torch.cat(sums)

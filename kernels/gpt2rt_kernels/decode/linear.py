"""A block's products for many rows, on tensor cores, with the norm, the GELU and the residual add inside them.

The weights are the left operand, so the batch is the tensor cores' narrow side and 8 rows fill it. A program loads the
first AHEAD tiles of its weights (for GPT-2 124M, all of them) before the previous kernel has ended.
"""

import triton
import triton.language as tl

from gpt2rt_kernels.decode import overlap, residual
from gpt2rt_kernels.layer_norm_gelu import gelu


@triton.jit
def _load_tile(
    matrix: tl.tensor,
    i: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    if SPLIT > 1:
        k = (
            start
            + tl.arange(0, SPLIT)[:, None, None] * (BLOCK_K // SPLIT)
            + tl.arange(0, BLOCK_K // SPLIT)[None, None, :]
        )
        i = i[None, :, None]
    else:
        k = start + tl.arange(0, BLOCK_K)[None, :]
        i = i[:, None]
    if K % (BLOCK_K * PARTS):
        return tl.load(matrix + i * K + k, k < K, 0.0, eviction_policy=EVICT)
    else:
        return tl.load(matrix + i * K + k, eviction_policy=EVICT)


@triton.jit
def _accumulate(acc: tl.tensor, squares: tl.tensor, w: tl.tensor, x: tl.tensor) -> tl.tuple:
    squares += tl.sum(x.to(tl.float32) * x.to(tl.float32), -1)
    return tl.dot(w, tl.trans(x), acc, input_precision="ieee"), squares


@triton.jit(do_not_specialize=["ahead"])
def linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    stream: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    eps: float,
    upcoming: tl.tensor,
    ahead: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
    AHEAD: tl.constexpr,
    PARTS: tl.constexpr,
    EVICT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Either reads the residual stream or adds to it. Grid: (rows / BLOCK_M, N / BLOCK_N, PARTS).

    Without `stream`, x is the stream's narrow copy, and out = norm(x) @ weight.T + bias, through GELU unless that is
    None. With it, stream += x @ weight.T + bias, and `out` gets the narrow copy.
    """
    overlap.release(OVERLAP)
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    DEPTH: tl.constexpr = (K + BLOCK_K * PARTS - 1) // (BLOCK_K * PARTS) * BLOCK_K
    first = tl.program_id(2) * DEPTH if PARTS > 1 else 0
    weight_rows = tl.minimum(n, N - 1)
    tiles: tuple = ()
    for i in tl.static_range(AHEAD):
        tiles += (_load_tile(weight, weight_rows, first + i * BLOCK_K, K, PARTS, BLOCK_K, SPLIT, EVICT),)
    b = tl.load(bias + n[:, None], n[:, None] < N)
    if tl.program_id(2) == 0:
        overlap.prefetch_share(upcoming, ahead, OVERLAP)
    overlap.wait(OVERLAP)

    at, inside = m[None, :] * N + n[:, None], n[:, None] < N
    if stream is not None:
        old = tl.load(stream + at, inside)
    inputs: tuple = ()
    for i in tl.static_range(AHEAD):
        inputs += (_load_tile(x, m, first + i * BLOCK_K, K, PARTS, BLOCK_K, SPLIT, ""),)
    if SPLIT > 1:
        acc, squares = tl.zeros((SPLIT, BLOCK_N, BLOCK_M), tl.float32), tl.zeros((SPLIT, BLOCK_M), tl.float32)
    else:
        acc, squares = tl.zeros((BLOCK_N, BLOCK_M), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for i in tl.static_range(AHEAD):
        acc, squares = _accumulate(acc, squares, tiles[i], inputs[i])
    for start in range(AHEAD * BLOCK_K, DEPTH, BLOCK_K):
        w = _load_tile(weight, weight_rows, first + start, K, PARTS, BLOCK_K, SPLIT, EVICT)
        acc, squares = _accumulate(acc, squares, w, _load_tile(x, m, first + start, K, PARTS, BLOCK_K, SPLIT, ""))
    if SPLIT > 1:
        acc, squares = tl.sum(acc, 0), tl.sum(squares, 0)

    if PARTS > 1:
        team = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        shared = partials + team * (PARTS * BLOCK_N * BLOCK_M)
        shared += tl.arange(0, BLOCK_N)[:, None] + tl.arange(0, BLOCK_M)[None, :] * BLOCK_N
        tl.store(shared + tl.program_id(2) * (BLOCK_N * BLOCK_M), acc)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + team, 1, sem="acq_rel") < PARTS - 1:
            return
        tl.store(arrivals + team, 0)
        acc = tl.load(shared, cache_modifier=".cg")
        for part in tl.static_range(1, PARTS):
            acc += tl.load(shared + part * (BLOCK_N * BLOCK_M), cache_modifier=".cg")

    if stream is not None:
        residual.store(stream, out, at, acc + b + old, inside)
    else:
        y = acc * tl.rsqrt(squares / K + eps * residual.NARROW_SCALE * residual.NARROW_SCALE)[None, :] + b
        if GELU is not None:
            y = gelu(y, GELU)[0]
        tl.store(out + at, y, inside)

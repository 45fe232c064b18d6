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
    RIGHT: tl.constexpr,
) -> tl.tensor:
    k = start + tl.arange(0, BLOCK_K // SPLIT)
    if RIGHT:
        i, k = i[None, :], k[:, None]
    else:
        i, k = i[:, None], k[None, :]
    if SPLIT > 1:
        i, k = i[None, :, :], k[None, :, :] + tl.arange(0, SPLIT)[:, None, None] * (BLOCK_K // SPLIT)
    if K % (BLOCK_K * PARTS):
        return tl.load(matrix + i * K + k, k < K, 0.0, eviction_policy=EVICT)
    else:
        return tl.load(matrix + i * K + k, eviction_policy=EVICT)


@triton.jit(do_not_specialize=["ahead"])
def linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    stream: tl.tensor,
    squares: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    eps: float,
    upcoming: tl.tensor,
    ahead: int,
    N: tl.constexpr,
    K: tl.constexpr,
    SHARES: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
    AHEAD: tl.constexpr,
    PARTS: tl.constexpr,
    FENCE: tl.constexpr,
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
    tiles: tl.tuple = ()
    for i in tl.static_range(AHEAD):
        tiles += (_load_tile(weight, weight_rows, first + i * BLOCK_K, K, PARTS, BLOCK_K, SPLIT, EVICT, False),)
    b = tl.load(bias + n[:, None], n[:, None] < N)
    if tl.program_id(2) == 0:
        overlap.prefetch_share(upcoming, ahead, OVERLAP)
    overlap.wait(OVERLAP)

    at, inside = m[None, :] * N + n[:, None], n[:, None] < N
    inputs: tl.tuple = ()
    for i in tl.static_range(AHEAD):
        inputs += (_load_tile(x, m, first + i * BLOCK_K, K, PARTS, BLOCK_K, SPLIT, "", True),)
    if stream is not None:
        old = tl.load(stream + at, inside)
    else:
        shares = tl.load(squares + m[:, None] * SHARES + tl.arange(0, SHARES)[None, :])
    if FENCE:
        tl.debug_barrier()
        held: tl.tuple = ()
        for i in tl.static_range(AHEAD):
            held += (tl.inline_asm_elementwise("", "=r,0", [inputs[i]], inputs[i].dtype, False, 2),)
        inputs = held
    acc = tl.zeros((SPLIT, BLOCK_N, BLOCK_M) if SPLIT > 1 else (BLOCK_N, BLOCK_M), tl.float32)
    for i in tl.static_range(AHEAD):
        if FENCE == 2 and i > 0:
            acc = tl.fma(tl.dot(tiles[i], inputs[i], input_precision="ieee"), 1.0, acc)
        else:
            acc = tl.dot(tiles[i], inputs[i], acc, input_precision="ieee")
    for start in range(AHEAD * BLOCK_K, DEPTH, BLOCK_K):
        w = _load_tile(weight, weight_rows, first + start, K, PARTS, BLOCK_K, SPLIT, EVICT, False)
        acc = tl.dot(
            w, _load_tile(x, m, first + start, K, PARTS, BLOCK_K, SPLIT, "", True), acc, input_precision="ieee"
        )
    if SPLIT > 1:
        acc = tl.sum(acc, 0)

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
        y = tl.where(inside, acc + b + old, 0.0)
        tl.store(stream + at, y, inside)
        tl.store(out + at, y * residual.NARROW_SCALE, inside)
        tl.store(squares + m * SHARES + tl.program_id(1), tl.sum(y * y, 0))
    else:
        y = acc * (tl.rsqrt(tl.sum(shares, 1) / K + eps) * (1 / residual.NARROW_SCALE))[None, :] + b
        if GELU is not None:
            y = gelu(y, GELU)[0]
        tl.store(out + at, y, inside)

"""A block's products for a few rows, where the wait between two kernels costs more than either's work.

A program holds its BLOCK_N rows of the weights in registers before the previous kernel has ended. What is left after
the wait is one read of the stream from L2 and a few dozen multiply-adds a thread, all in fp32. A row is cut into
PIECES so that one warp covers it, and its sum needs no shared memory.
"""

import triton
import triton.language as tl

from gpt2rt_kernels.decode import overlap, residual
from gpt2rt_kernels.layer_norm_gelu import gelu


@triton.jit
def _columns(PIECES: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, PIECES)[:, None] * PIECE + tl.arange(0, PIECE)[None, :]


@triton.jit
def _load_rows(
    weight: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    """This program's rows, as (PIECES, BLOCK_N, PIECE). Loading them flat is what spreads the warps over the rows."""
    i = tl.arange(0, PIECES * BLOCK_N)[:, None]
    n, k = tl.program_id(0) * BLOCK_N + i % BLOCK_N, i // BLOCK_N * PIECE + tl.arange(0, PIECE)[None, :]
    return tl.load(weight + n * K + k, (n < N) & (k < K), 0.0, eviction_policy=EVICT).reshape(PIECES, BLOCK_N, PIECE)


@triton.jit
def _load_input(x: tl.tensor, K: tl.constexpr, PIECES: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    """A vector as (PIECES, PIECE) in fp32, in an order that then reaches every warp in one trip through shared memory."""
    RUN: tl.constexpr = min(PIECE, 64)
    i = tl.arange(0, PIECE // RUN * PIECES)[:, None]
    k = i % PIECES * PIECE + i // PIECES * RUN + tl.arange(0, RUN)[None, :]
    values = residual.to_float(tl.load(x + k, k < K, 0))
    return values.reshape(PIECE // RUN, PIECES, RUN).permute(1, 0, 2).reshape(PIECES, PIECE)


@triton.jit
def _product(w: tl.tensor, x: tl.tensor, eps: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """w @ x, or given `eps`, w @ norm(x)."""
    x = tl.broadcast_to(x[:, None, :], w.shape)
    product = tl.sum(tl.sum(w.to(tl.float32) * x, 0), 1)
    if eps is not None:
        product *= tl.rsqrt(tl.sum(tl.sum(x * x, 0), 1) / K + eps)
    return product


@triton.jit(do_not_specialize=["ahead"])
def norm_linear(
    stream: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    next_stream: tl.tensor,
    eps: float,
    upcoming: tl.tensor,
    ahead: int,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EVICT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """out = norm(stream) @ weight.T + bias. Also clears `next_stream` for `mlp`. Grid: (N / BLOCK_N, rows)."""
    overlap.release(OVERLAP)
    n, row, k = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1), _columns(PIECES, PIECE)
    w, b = _load_rows(weight, N, WIDTH, BLOCK_N, PIECES, PIECE, EVICT), tl.load(bias + n, n < N)
    overlap.prefetch_share(upcoming, ahead, OVERLAP)
    overlap.wait(OVERLAP)
    y = _product(w, _load_input(stream + row * WIDTH, WIDTH, PIECES, PIECE), eps, WIDTH) + b
    if GELU is not None:
        y = gelu(y, GELU)[0]
    tl.store(out + row * N + n, y, n < N)
    if next_stream is not None:
        tl.store(next_stream + row * WIDTH + n, 0, n < WIDTH)


@triton.jit(do_not_specialize=["ahead"])
def project(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    stream: tl.tensor,
    upcoming: tl.tensor,
    ahead: int,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EVICT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """stream += x @ weight.T + bias. Grid: (WIDTH / BLOCK_N, rows)."""
    overlap.release(OVERLAP)
    n, row, k = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1), _columns(PIECES, PIECE)
    w, b = _load_rows(weight, WIDTH, K, BLOCK_N, PIECES, PIECE, EVICT), tl.load(bias + n, n < WIDTH, 0.0)
    overlap.prefetch_share(upcoming, ahead, OVERLAP)
    overlap.wait(OVERLAP)
    y = _product(w, tl.load(x + row * K + k, k < K, 0.0).to(tl.float32), None, K) + b
    tl.atomic_add(stream + row * WIDTH + n, residual.to_fixed(y), n < WIDTH, sem="relaxed")


@triton.jit(do_not_specialize=["ahead"])
def mlp(
    stream: tl.tensor,
    up: tl.tensor,
    up_bias: tl.tensor,
    down: tl.tensor,
    down_bias: tl.tensor,
    next_stream: tl.tensor,
    eps: float,
    upcoming: tl.tensor,
    ahead: int,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    GELU: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EVICT: tl.constexpr,
    OVERLAP: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    """next_stream += stream + gelu(norm(stream) @ up.T + up_bias) @ down.T + down_bias.

    A program takes BLOCK_N hidden units through both products, so the hidden layer never leaves its registers and
    the MLP is one launch. Grid: (max(HIDDEN, WIDTH) / BLOCK_N, rows).
    """
    overlap.release(OVERLAP)
    n, row, k = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1), _columns(PIECES, PIECE)
    w_up, b_up = _load_rows(up, HIDDEN, WIDTH, BLOCK_N, PIECES, PIECE, EVICT), tl.load(up_bias + n, n < HIDDEN, 0.0)
    out = tl.arange(0, PIECES * PIECE)
    if PACKED:
        i = tl.arange(0, BLOCK_N // 8 * PIECES * PIECE)[:, None]
        units = tl.program_id(0) * BLOCK_N + i // (PIECES * PIECE) * 8 + tl.arange(0, 8)[None, :]
        outputs = i % (PIECES * PIECE)
    else:
        units, outputs = n[None, :], out[:, None]
    w_down = tl.load(down + outputs * HIDDEN + units, (outputs < WIDTH) & (units < HIDDEN), 0.0, eviction_policy=EVICT)
    if PACKED:
        w_down = w_down.reshape(BLOCK_N // 8, PIECES * PIECE, 8)
    b_down = residual.to_fixed(tl.load(down_bias + n, n < WIDTH, 0.0).to(tl.float32))
    overlap.prefetch_share(upcoming, ahead, OVERLAP)
    overlap.wait(OVERLAP)
    x = _load_input(stream + row * WIDTH, WIDTH, PIECES, PIECE)
    carried = tl.load(stream + row * WIDTH + n, n < WIDTH) + b_down
    hidden = gelu(_product(w_up, x, eps, WIDTH) + b_up, GELU)[0]
    if PACKED:
        y = tl.sum(tl.sum(w_down.to(tl.float32) * hidden.reshape(BLOCK_N // 8, 1, 8), 0), 1)
    else:
        y = tl.sum(w_down.to(tl.float32) * hidden[None, :], 1)
    tl.atomic_add(next_stream + row * WIDTH + out, residual.to_fixed(y), out < WIDTH, sem="relaxed")
    tl.atomic_add(next_stream + row * WIDTH + n, carried, n < WIDTH, sem="relaxed")

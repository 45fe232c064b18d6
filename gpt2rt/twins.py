"""Each op in plain PyTorch: the path for devices without our kernels, and the oracle that the kernels are tested on.

`gpt2rt.ops` documents and checks the arguments.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100
_CHUNK_LOGITS = 2**24  # logits that the loss holds at a time
_PIECE = 96  # tokens of a packed row that attend in one call, unless a document is longer


def _draws_own_masks(x: Tensor, dropout: float) -> bool:
    """On a CPU, PyTorch's dropout costs several times the arithmetic around it, and keeps its masks as floats."""
    return dropout > 0 and x.is_cpu and x.itemsize >= 4 and x.numel() > 0 and not torch.compiler.is_compiling()


def _drop(x: Tensor, dropout: float) -> Tensor:
    """Zero each element with this probability, and leave the rest unscaled. One 64-bit draw serves four elements."""
    draws = torch.empty(-(-x.numel() // 4), dtype=torch.int64, device=x.device).random_(-(2**63), None)
    threshold = min(round(dropout * 2**16), 2**16 - 1) - 2**15
    return x * (draws.view(torch.int16)[: x.numel()].view(x.shape) >= threshold)


def _attend_in_bands(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, dropout: float, scale: float) -> Tensor:
    """PyTorch has no fused CPU attention with dropout. Each band of queries at least skips the keys that follow it."""
    n_queries, n_keys = q.shape[2], k.shape[2]
    band = max(64, -(-n_queries // 8))
    q, k, v = q.contiguous() * scale, k.contiguous(), v.contiguous() / (1 - dropout)
    bias = q.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
    pieces = []
    for start in range(0, n_queries, band):
        rows, seen = slice(start, start + band), n_keys - n_queries + start + band
        scores = q[:, :, rows] @ k[:, :, :seen].mT + bias[:, :, rows, :seen]
        pieces.append(_drop(scores.softmax(-1), dropout) @ v[:, :, :seen])
    return torch.cat(pieces, 2)


def _cuts(starts: Tensor) -> list[int]:
    """Where to cut a packed row between documents, so that its cost grows with its length and not with the square."""
    cuts = [0]
    for place in (starts == torch.arange(len(starts))).nonzero()[:, 0].tolist():
        if place - cuts[-1] >= _PIECE:
            cuts.append(place)
    return cuts


def attention(
    qkv: Tensor,
    n_head: int,
    keys: Tensor | None,
    values: Tensor | None,
    key_mask: Tensor | None,
    starts: Tensor | None,
    dropout: float,
    scale: float,
) -> Tensor:
    packed = keys is None and key_mask is None and qkv.is_cpu and not torch.compiler.is_compiling() and len(qkv) == 1
    if starts is not None and packed and len(cuts := _cuts(starts[0])) > 1:
        lengths = [end - start for start, end in pairwise([*cuts, qkv.shape[1]])]
        pieces = zip(qkv.split(lengths, 1), starts.split(lengths, 1), cuts, strict=True)
        return torch.cat([attention(x, n_head, None, None, None, s - cut, dropout, scale) for x, s, cut in pieces], 1)
    q, k, v = (part.unflatten(2, (n_head, -1)).transpose(1, 2) for part in qkv.chunk(3, 2))  # (batch, head, time, size)
    if keys is not None and values is not None:
        k, v = keys, values
    n_queries, n_keys = q.shape[2], k.shape[2]
    in_bands = _draws_own_masks(q, dropout)
    if not in_bands and key_mask is None and starts is None and (keys is None or n_queries in (1, n_keys)):
        causal = keys is None or n_queries != 1
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=bool(causal), scale=scale)
    else:
        places = torch.arange(n_keys, device=qkv.device)
        visible = (places <= places[n_keys - n_queries :, None])[None]  # (batch, query, key)
        if key_mask is not None:
            visible = visible & key_mask.bool()[:, None]
        if starts is not None:
            visible = visible & (places >= starts[:, :, None])
        blind = ~visible.any(2, keepdim=True)  # some of PyTorch's kernels give NaN for a query with no key
        attend = _attend_in_bands if in_bands else F.scaled_dot_product_attention
        out = attend(q, k, v, (visible | blind)[:, None], dropout, scale=scale)
        out = out.masked_fill(blind[:, None], 0)
    return out.transpose(1, 2).flatten(2)


def add_layer_norm(
    x: Tensor, residual: Tensor | None, gain: Tensor, shift: Tensor, eps: float, dropout: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    if _draws_own_masks(x, dropout):
        stream = _drop(x, dropout) / (1 - dropout)
    else:
        stream = F.dropout(x, dropout) if dropout else x
    if residual is not None:
        stream = residual + stream
    wide = torch.promote_types(stream.dtype, gain.dtype)
    return F.layer_norm(stream.to(wide), gain.shape, gain.to(wide), shift.to(wide), eps).to(dtype), stream


def layer_norm_gelu(
    x: Tensor,
    residual: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor | None,
    out_bias: Tensor | None,
    eps: float,
    dropout: float,
    approximate: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    normed, stream = add_layer_norm(x, residual, gain, shift, eps, dropout, dtype)
    before = F.linear(normed, weight, bias)
    if out_weight is None:
        return F.gelu(before, approximate=approximate), stream
    return F.linear(F.gelu(before, approximate=approximate), out_weight, out_bias), stream


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return F.linear(x, weight, bias)


def logits(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.to(wide), weight.to(wide))


def _loss_in_chunks(
    x: Tensor, weight: Tensor, labels: Tensor, dtype: torch.dtype, need_dx: bool, need_d_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss and its gradients (empty where not needed), from one reused buffer of logits."""
    wide = torch.promote_types(dtype, torch.float32)
    loss = x.new_zeros((), dtype=wide)
    dx = x.new_zeros(x.shape if need_dx else 0, dtype=wide)
    d_weight = x.new_zeros(weight.shape if need_d_weight else 0, dtype=wide)
    if dtype != wide:
        # A trained head gives logits near -100, where bf16 has steps of 0.5. Centring it leaves the softmax as it is.
        weight = weight.to(wide) - weight.mean(0, dtype=wide)
    weight = weight.to(dtype)

    labelled = (labels != IGNORED).nonzero()[:, 0]
    chunks = labelled.chunk(max(1, -(-len(labelled) * len(weight) // _CHUNK_LOGITS)))
    buffer = x.new_empty(len(chunks[0]), len(weight), dtype=dtype)
    for rows in chunks:
        inputs, targets = x[rows].to(dtype), labels[rows, None]
        scores = torch.mm(inputs, weight.T, out=buffer[: len(rows)]).to(wide)
        # The kernel behind `F.cross_entropy`, so that both round alike. On a CPU its long fp32 sum moves a trained
        # model's gradients by up to 0.15%, and a more exact sum here would differ from transformers by that much.
        log_probs = torch.log_softmax(scores, 1, out=scores)
        own = log_probs.gather(1, targets)
        loss -= own.sum()
        if not (need_dx or need_d_weight):
            continue
        d_scores = log_probs.exp_().scatter_add_(1, targets, torch.full_like(own, -1)).to(dtype)
        if need_dx:
            dx[rows] = (d_scores @ weight).to(wide)
        if need_d_weight and dtype == wide:
            d_weight.addmm_(d_scores.T, inputs)
        elif need_d_weight:
            d_weight += d_scores.T @ inputs
    return loss, dx, d_weight


# The number of chunks depends on the labels, so `torch.compile` gets the loop as one operator.
_loss_operator = torch.library.custom_op("gpt2rt::loss_in_chunks", _loss_in_chunks, mutates_args=())


@_loss_operator.register_fake
def _loss_shapes(
    x: Tensor, weight: Tensor, labels: Tensor, dtype: torch.dtype, need_dx: bool, need_d_weight: bool
) -> tuple[Tensor, ...]:
    shapes = (), x.shape if need_dx else (0,), weight.shape if need_d_weight else (0,)
    return tuple(x.new_empty(shape, dtype=torch.promote_types(dtype, torch.float32)) for shape in shapes)


class _SummedLoss(torch.autograd.Function):
    """The gradients are found along with the loss, while each chunk of logits exists. Backward only scales them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, dtype: torch.dtype, training: bool) -> Tensor:
        compute = _loss_operator if torch.compiler.is_compiling() else _loss_in_chunks
        ctx.needs = training and x.requires_grad, training and weight.requires_grad
        with torch.autocast(x.device.type, enabled=False):
            loss, dx, d_weight = compute(x, weight, labels, dtype, *ctx.needs)
        ctx.save_for_backward(dx, d_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # these gradients have no graph, so a derivative of them would silently lack terms
            raise RuntimeError("the fused loss has no second derivatives (create_graph=True)")
        dx, d_weight = ctx.saved_tensors
        return dx * d_loss if ctx.needs[0] else None, d_weight * d_loss if ctx.needs[1] else None, None, None, None


def summed_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensor:
    return _SummedLoss.apply(x, weight, labels, dtype, torch.is_grad_enabled())

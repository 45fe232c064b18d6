"""Each training kernel beside its PyTorch twin, forward and backward, at GPT-2 124M's sizes under bf16 autocast.

Every contender is replayed from a CUDA graph, so that the figures are the device's and not Python's.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpt2rt import ops
from gpt2rt.bench.graphed import capture
from gpt2rt.bench.harness import Contender, Mismatch, Workload

pytestmark = pytest.mark.gpu

BATCH, TIME, WIDTH, HEADS, VOCABULARY = 32, 1024, 768, 12, 50257
TOKENS = BATCH * TIME
TOLERANCE = 2e-2  # relative norm, between two results in bf16


def workloads(inputs):
    if not inputs.on_gpu:
        return
    for name, (build, peers) in KERNELS.items():
        contenders = {peer: partial(build, inputs.device, peer) for peer in (*peers, "gpt2rt")}
        yield Workload(
            name=name, amount=TOKENS, unit="tokens", contenders=contenders, check=check, device=inputs.device
        )


def test_kernel(contest):
    contest()


def check(answer, expected):
    errors = [
        float((a.float() - b.float()).norm() / b.float().norm()) for a, b in zip(answer(), expected(), strict=True)
    ]
    if not all(error <= TOLERANCE for error in errors):
        raise Mismatch(f"the relative errors of the outputs and gradients are {errors}")
    return f"outputs and gradients within {max(errors):.0e}"


def leaves(device, *specifications):
    """The same random tensors for every contender, from (shape, dtype, scale)."""
    torch.manual_seed(0)
    return [(torch.randn(shape, device=device) * k).to(dtype).requires_grad_() for shape, dtype, k in specifications]


def both_ways(op, tensors, upstream, path, *, flops=0, nbytes=0, arrange=list):
    """Its answer is a function, so that `arrange`, which brings the results to a common layout, is not timed."""
    results = []

    def work():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            outputs = op(*tensors)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        results[:] = *(out.detach() for out in outputs), *torch.autograd.grad(outputs, tensors, upstream)

    replay = capture(work, before=lambda: None)

    def run():
        replay()
        return lambda: arrange(results)

    run.keep_alive = work
    return Contender(run, path, lambda limits: limits.seconds(flops=flops, nbytes=nbytes))


def backend_of(peer):
    return "triton" if peer == "gpt2rt" else "torch"


def attention(device, peer):
    qkv, d_out = leaves(device, *(((BATCH, TIME, parts * WIDTH), torch.bfloat16, 1) for parts in (3, 1)))
    flops = 7 * TOKENS * TIME * WIDTH  # two products forward and five back, on half of the square
    if peer != "cuDNN":
        op = partial(ops.attention, n_head=HEADS, backend=backend_of(peer))
        return both_ways(op, [qkv], d_out, f"{backend_of(peer)}, packed gradient", flops=flops)

    def heads(x):
        return x.detach().unflatten(2, (HEADS, -1)).transpose(1, 2)

    def pack(results):
        out, *gradients = (result.transpose(1, 2).flatten(2) for result in results)
        return out, torch.cat(gradients, 2)

    op = partial(F.scaled_dot_product_attention, is_causal=True)
    separate = [heads(part.contiguous()).requires_grad_() for part in qkv.chunk(3, 2)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return both_ways(op, separate, heads(d_out), "SDPA on separate q, k and v", flops=flops, arrange=pack)


STREAM = [((TOKENS, WIDTH), torch.bfloat16, 1), ((TOKENS, WIDTH), torch.float32, 1)]
VECTOR = (WIDTH,), torch.float32, 1


def add_layer_norm(device, peer):
    tensors = leaves(device, *STREAM, *STREAM, VECTOR, VECTOR)
    op = partial(ops.add_layer_norm, backend=backend_of(peer))
    return both_ways(op, tensors[2:], tensors[:2], backend_of(peer), nbytes=28 * TOKENS * WIDTH)


def mlp(device, peer):
    weights = [(shape, torch.float32, 0.03) for shape in ((4 * WIDTH, WIDTH), (4 * WIDTH,), (WIDTH, 4 * WIDTH))]
    tensors = leaves(device, *STREAM, *STREAM, VECTOR, VECTOR, *weights, VECTOR)
    op = partial(ops.mlp, backend=backend_of(peer))
    return both_ways(op, tensors[2:], tensors[:2], backend_of(peer), flops=48 * TOKENS * WIDTH**2)


def loss(device, peer):
    tensors = leaves(device, STREAM[0], ((VOCABULARY, WIDTH), torch.float32, 0.05))
    labels = torch.randint(VOCABULARY, (TOKENS,), device=device)
    flops = 6 * TOKENS * WIDTH * VOCABULARY
    op = partial(ops.linear_cross_entropy, labels=labels, check_labels=False, backend=backend_of(peer))
    if peer == "gpt2rt":
        return both_ways(op, tensors, None, "triton", flops=flops)
    if peer == "twin":  # it counts the labels on the host, so it cannot be captured

        def run():
            with torch.autocast("cuda", torch.bfloat16):
                value = op(*tensors)
            results = value.detach(), *torch.autograd.grad(value, tensors)
            return lambda: results

        return Contender(run, "torch, in chunks, eager", lambda limits: limits.seconds(flops=flops))

    def whole(x, weight):
        return F.cross_entropy(F.linear(x, F.pad(weight, (0, 0, 0, -VOCABULARY % 64)))[:, :VOCABULARY], labels)

    return both_ways(whole, tensors, None, "F.cross_entropy on a padded vocabulary", flops=flops)


KERNELS = {
    "attention": (attention, ["cuDNN", "twin"]),
    "add + LayerNorm": (add_layer_norm, ["twin"]),
    "LayerNorm-GELU MLP": (mlp, ["twin"]),
    "head + loss": (loss, ["full logits", "twin"]),
}

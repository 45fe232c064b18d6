"""Formulas that several kernels share."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)  # the hardware's exponential is in base 2


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser: a bijection of 32-bit words in which every bit depends on every other."""
    bits = bits.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def softmax_step(scores: tl.tensor, scale: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Fold a tile into each row's running softmax: its weights, the factor on earlier ones, the new peak and total."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def gelu(x: tl.tensor, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope. FORM is "none" (exact), "tanh", or "fast": the hardware's tanh, good to 11 bits."""
    if FORM == "none":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        gate_slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        square = x * x
        angle = x * (0.7978845608028654 + 0.035677408136300125 * square)  # sqrt(2 / pi) * (x + 0.044715 x^3)
        if FORM == "fast":
            gate = 0.5 + 0.5 * tl.inline_asm_elementwise(
                "tanh.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1
            )
        else:
            gate = 1 / (1 + tl.exp2(angle * -2.8853900817779268))  # (1 + tanh(angle)) / 2
        gate_slope = (gate - gate * gate) * (1.5957691216057308 + 0.21406444881780073 * square)
    return x * gate, gate + x * gate_slope


@triton.jit
def in_fours(SIZE: tl.constexpr) -> tl.tensor:
    """`arange` for a kernel that moves both 16-bit and 32-bit tensors.

    A thread would take eight of the one and four of the other, and values would change hands through shared memory.
    """
    return tl.max_contiguous(tl.arange(0, SIZE), min(SIZE, 4))

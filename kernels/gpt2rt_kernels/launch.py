"""What every launcher needs: facts about the card, and a way past `torch.compile`."""

import functools
from collections.abc import Callable
from typing import NamedTuple, ParamSpec

import torch
from torch import Tensor

P = ParamSpec("P")


class Gpu(NamedTuple):
    hopper: bool  # has the tensor copy engine and 227 KB of shared memory; other cards get tiles that fit in 99 KB
    processors: int


@functools.cache
def gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(hopper=True, processors=3)  # Triton's interpreter
    card = torch.cuda.get_device_properties(device)
    return Gpu(hopper=card.major == 9, processors=card.multi_processor_count)


@torch.compiler.assume_constant_result
def processors(device: torch.device) -> int:
    return gpu(device).processors


def dot_precision(dtype: torch.dtype) -> str:
    """`tl.dot` rounds fp32 operands to tf32 unless told not to. It may do so only where PyTorch's products would.

    Otherwise it splits each operand in two and takes three tf32 products, as PyTorch's own fp32 attention does.
    """
    return "tf32x3" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"


def refuse_second_derivatives() -> None:
    """For a backward pass. Its results have no graph, so a derivative of them would silently lack terms."""
    if torch.is_grad_enabled():
        raise RuntimeError("gpt2rt's kernels have no second derivatives (create_graph=True)")


def cdiv(size: int, block: int) -> int:
    return (size + block - 1) // block


def power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()


def launcher(*outputs: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Declare a function that writes its results into the named arguments.

    It runs on the device of its first argument. `torch.compile` sees it as one opaque operator, so the choice of tiles
    inside puts no guard on a length. Eager calls skip the dispatcher.
    """

    def declare(function: Callable[P, None]) -> Callable[P, None]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> None:
            assert isinstance(args[0], Tensor)
            with torch.cuda.device_of(args[0]):
                if args[0].is_cuda:  # Triton builds descriptors before it gives a new thread a CUDA context
                    torch.cuda.set_device(args[0].get_device())
                function(*args, **kwargs)

        operator = torch.library.custom_op(f"gpt2rt::{function.__name__.lstrip('_')}", run, mutates_args=outputs)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            (operator if torch.compiler.is_compiling() else run)(*args, **kwargs)

        return call

    return declare

"""Logits that are computed only if someone uses them: a training step at 32 x 1024 would spend 6.6 GB on them.

`gpt2rt.GPT2` has a property for this. A transformers output is also a dict and a tuple, which accelerate and DDP take
apart and rebuild, so here the tensor itself is lazy. It answers for its shape and type, and any other use computes it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpt2rt import ops
from gpt2rt.backend import Backend

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "requires_grad", "grad_fn")
_METHODS = ("size", "dim", "numel", "is_floating_point", "float", "__len__")
_NEED_NO_VALUES = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES] + [getattr(Tensor, name) for name in _METHODS]
)


def deferred_logits(hidden: Tensor, weight: Tensor, backend: Backend) -> Tensor:
    """`ops.logits(hidden, weight)`, in today's modes and from a copy of today's weight: an optimiser may step first."""
    weight = weight.clone()
    device = hidden.device.type
    autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    @cache
    def values() -> Tensor:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), torch.autocast(device, *autocast):
            return ops.logits(hidden, weight, backend=backend)

    return _Head.apply(hidden, weight, values)


class DeferredLogits(Tensor):
    _values: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, lambda logits: logits._values(), (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers in C++. Autograd has been passed by now, and has recorded `_Head`."""
        args, kwargs = tree_map_only(cls, lambda logits: logits._values().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


class _Head(torch.autograd.Function):
    """Puts the stand-in into the graph, for a caller's own `autograd.Function`, which gets it and not its values."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, values: Callable[[], Tensor]) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        shape, dtype = (*hidden.shape[:-1], len(weight)), torch.promote_types(hidden.dtype, torch.float32)
        logits = Tensor._make_wrapper_subclass(DeferredLogits, shape, dtype=dtype, device=hidden.device)
        logits._values = values
        return logits

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_logits is None:
            return None, None, None
        hidden, weight = (tensor.to(d_logits.dtype) for tensor in ctx.saved_tensors)
        return (
            d_logits @ weight if ctx.needs_input_grad[0] else None,
            d_logits.flatten(0, -2).T @ hidden.flatten(0, -2) if ctx.needs_input_grad[1] else None,
            None,
        )

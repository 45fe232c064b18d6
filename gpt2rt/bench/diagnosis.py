"""What `gpt2rt doctor` finds: the path that each part takes on this machine, and a quick check of it.

The model is tiny and random and the vocabulary is learned on the spot, so nothing is downloaded.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from gpt2rt import ops, reference
from gpt2rt.backend import Backend, triton_obstacle
from gpt2rt.bench.decode import Generation
from gpt2rt.bench.harness import Mismatch
from gpt2rt.bench.inputs import Inputs
from gpt2rt.bench.train import Training
from gpt2rt.config import GPT2Config
from gpt2rt.model import GPT2
from gpt2rt.train.optimizers import StepOptions
from gpt2rt.train.step import make_step

_MODEL = GPT2Config(n_layer=2, n_head=2, n_embd=128, n_positions=128, vocab_size=1001, eos_token_id=None)
_TEXT = "I'LL say we'll  meet\n\nat the café, 12½ km on: 你好, мир \U0001f44d\r\n"
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # relative norm of the error

# Each op with a kernel of its own, and the shapes of the tensors that it is differentiated by.
_OPS: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "attention": (lambda qkv, backend: ops.attention(qkv, 2, backend=backend), [(2, 100, 384)]),
    "add_layer_norm": (
        lambda *tensors, backend: torch.stack(ops.add_layer_norm(*tensors, backend=backend)),
        [(200, 128), (200, 128), (128,), (128,)],
    ),
    "layer_norm_gelu": (ops.layer_norm_gelu, [(200, 128), (128,), (128,), (512, 128), (512,)]),
    "layer_norm_gelu, few rows": (ops.layer_norm_gelu, [(9, 128), (128,), (128,), (512, 128), (512,)]),
    "mlp": (
        lambda *tensors, backend: torch.stack(ops.mlp(*tensors, backend=backend)),
        [(200, 128), (200, 128), (128,), (128,), (512, 128), (512,), (128, 512), (128,)],
    ),
    "logits": (ops.logits, [(200, 128), (1001, 128)]),
    "linear_cross_entropy": (
        lambda x, head, backend: ops.linear_cross_entropy(x, head, torch.arange(200, device=x.device), backend=backend),
        [(200, 128), (1001, 128)],
    ),
}


class Finding(NamedTuple):
    part: str
    ok: bool
    path: str
    check: str  # what agreed, or what went wrong


def triton_status(device: str) -> str:
    """Whether the kernels are used, and why."""
    if device != "cpu":
        obstacle = triton_obstacle(torch.device(device))
    elif torch.cuda.is_available():
        obstacle = "the CPU was asked for"
    else:
        obstacle = "PyTorch sees no CUDA GPU" if torch.version.cuda else "this build of PyTorch has no CUDA support"
    return f"not used: {obstacle}" if obstacle else "used: the GPU is sm_80 or later, and Triton starts"


def findings(device: str) -> Iterator[Finding]:
    on_cpu = Inputs(sizes=_MODEL, random_weights=True)
    on_device = Inputs(sizes=_MODEL, random_weights=True, device=device)
    triton = on_device.on_gpu and not triton_obstacle(torch.device(device))

    checks: dict[str, Callable[[], tuple[str, str]]] = {"tokenizer": partial(_check_tokenizer, on_cpu.text)}
    checks |= {
        f"CPU engine, {weights}": partial(_check_engine, on_cpu, weights) for weights in ("fp32", "fp16", "int8")
    }
    if on_device.on_gpu:
        checks["GPU engine, fp16"] = partial(_check_engine, on_device, "fp16")
    if triton:
        checks |= {f"ops.{name}": partial(check_op, name, device, torch.bfloat16) for name in _OPS}
        checks["training step"] = partial(check_step, Training(on_device, batch=2, length=100), torch.bfloat16)
    checks["model"] = partial(_check_model, on_device, "Triton kernels" if triton else "PyTorch twins")
    for part, check in checks.items():
        try:
            yield Finding(part, True, *check())
        except Exception as error:  # whatever is broken is what the user came to learn
            yield Finding(part, False, "", f"{type(error).__name__}: {error}")


def check_op(name: str, device: str, dtype: torch.dtype) -> tuple[str, str]:
    """A kernel against its twin in fp32, forward and backward."""
    op, shapes = _OPS[name]
    generator = torch.Generator().manual_seed(0)
    tensors = [(torch.randn(shape, generator=generator) / 2).to(device, dtype) for shape in shapes]
    results = []
    for backend, precision in (("triton", dtype), ("torch", torch.float32)):
        leaves = [tensor.to(precision).detach().requires_grad_() for tensor in tensors]
        output = op(*leaves, backend=backend)
        upstream = torch.randn(output.shape, generator=generator.manual_seed(1)).to(dtype).to(output)
        results.append([output, *torch.autograd.grad(output, leaves, upstream)])
    return f"Triton, {str(dtype).removeprefix('torch.')}", _compare(results[0], results[1], dtype, "its twin")


def check_step(training: Training, dtype: torch.dtype, steps: int = 3) -> tuple[str, str]:
    """The fused step against the general one on the twins in fp32. On a GPU, all but the first replay a graph."""
    ids, targets = training.data()
    backends: tuple[Backend, ...] = "triton", "torch"
    results = []
    for backend, precision in zip(backends, (dtype, torch.float32), strict=True):
        model = training.load(partial(GPT2, backend=backend))
        before = parameters_to_vector(model.parameters()).detach()
        # With a small eps, AdamW follows the sign of each gradient, and so would magnify rounding.
        step = make_step(model, StepOptions(dtype=precision, eps=1.0, weight_decay=1e-3))
        for _ in range(steps):
            loss, norm = step([{"input_ids": ids, "shift_labels": targets}], targets.numel(), 0.1)
        results.append([loss, norm, parameters_to_vector(model.parameters()).detach() - before])
    return f"Triton, {str(dtype).removeprefix('torch.')}", _compare(results[0], results[1], dtype, "the general step")


def _check_tokenizer(text: str) -> tuple[str, str]:
    from gpt2rt.bench.tokenizer import tiktoken_twin
    from gpt2rt.tokenizer import Tokenizer

    text = _TEXT + text[:50_000]
    tokenizer = Tokenizer.train([text[:20_000]], 600)
    ids = tokenizer.encode_ordinary(text)
    if ids != tiktoken_twin(tokenizer).encode_ordinary(text) or tokenizer.decode(ids) != text:
        raise Mismatch("the ids are not tiktoken's, or do not decode to the text")
    return f"C++ ({tokenizer.isa})", f"{len(ids):,} ids equal to tiktoken's"


def _check_engine(inputs: Inputs, weights: str) -> tuple[str, str]:
    generation = Generation(inputs, batch=3, prompt=37, new=16)
    engine = generation.engine(weights)
    answer = engine.run()
    return engine.path, generation.check(answer, answer)


def _check_model(inputs: Inputs, path: str) -> tuple[str, str]:
    training = Training(inputs, batch=2, length=100)
    ids, targets = training.data()
    results = []
    for model in (training.load(GPT2), training.load(reference.GPT2)):
        loss = model(ids, shift_labels=targets).loss
        results.append([loss, *torch.autograd.grad(loss, [model.get_parameter(name) for name in inputs.tensors])])
    return f"{path}, float32", _compare(results[0], results[1], torch.float32, "the reference")


def _compare(actual: list[Tensor], expected: list[Tensor], dtype: torch.dtype, oracle: str) -> str:
    pairs = zip(actual, expected, strict=True)
    error = torch.stack([(a.float() - b).norm() / b.norm() for a, b in pairs]).max().item()
    if not error <= _TOLERANCE[dtype]:
        raise Mismatch(f"a result or gradient differs from {oracle} by {error:.1e}, above {_TOLERANCE[dtype]:.0e}")
    return f"result and gradients within {error:.1e} of {oracle}"

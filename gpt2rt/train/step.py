"""One optimiser step: forward and backward over the micro-batches, clipping, and the update."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gpt2rt.backend import uses_triton
from gpt2rt.train.optimizers import AdamW, Muon, StepOptions, suits_muon
from gpt2rt.train.parallel import Parallel, World, local


class Step(Protocol):
    """Owns the optimiser's state. After each call the model's own parameters are the current fp32 weights."""

    def __call__(self, batches: Sequence[Mapping[str, Tensor]], num_items: int, lr: float) -> tuple[Tensor, Tensor]:
        """Take a step, and return its loss and its gradient's norm before clipping, without waiting for them.

        Each of `batches` holds the keyword arguments of one forward pass, on the device. `num_items` counts the
        labels of the whole step, over all micro-batches and ranks. The results are fp32 scalars on the device,
        which later steps may overwrite. If the norm is not finite, neither weights nor state have changed.
        """

    def state_dict(self) -> dict[str, Tensor]:
        """The live state, in fp32: `step`, then `exp_avg.NAME` and `exp_avg_sq.NAME`, or Muon's `momentum.NAME`."""

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take over `state`, which may be the very tensors of `state_dict`, and whatever weights the model now has."""


def make_step(model: nn.Module, options: StepOptions, parallel: Parallel | None = None) -> Step:
    """The fastest step for this model, which is already on its device. Frozen parameters are left alone."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("every parameter of the model is frozen, so there is nothing to train")
    parallel = parallel or Parallel(model, World(trained[0].device))
    alone = parallel.world.size == 1 and not parallel.sharded  # DDP and FSDP2 rely on autograd's hooks to see gradients
    suited = alone and options.optimizer == "adamw" and all(parameter.dtype == torch.float32 for parameter in trained)
    if suited and uses_triton(getattr(model, "backend", "auto"), trained[0]):
        from gpt2rt.train.cuda_step import CudaStep

        return CudaStep(model, options, parallel)
    return TorchStep(model, options, parallel)


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


class TorchStep:
    """The general step: any model, device, optimiser and number of ranks."""

    def __init__(self, model: nn.Module, options: StepOptions, parallel: Parallel) -> None:
        self.options = options
        self.parallel = parallel
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        matrices = {name: p for name, p in trained.items() if options.optimizer == "muon" and suits_muon(name, p)}
        others = {name: p for name, p in trained.items() if name not in matrices}
        self.parameters = list(trained.values())
        self.optimizers: list[AdamW | Muon] = [AdamW(others, options, parallel.world.device)]
        if matrices:
            self.optimizers.append(Muon(matrices, options))
        model.zero_grad()

    def __call__(self, batches: Sequence[Mapping[str, Tensor]], num_items: int, lr: float) -> tuple[Tensor, Tensor]:
        loss = self._accumulate(batches, max(num_items, 1))
        with torch.no_grad():
            norm = self._gradient_norm()
            scale = (norm / self.options.clip).clamp(min=1.0) if self.options.clip else torch.ones_like(norm)
            for optimizer in self.optimizers:
                optimizer.update(lr, scale, norm.isfinite())
        for parameter in self.parameters:
            parameter.grad = None  # the next step's activations take their place
        return loss, norm

    def _accumulate(self, batches: Sequence[Mapping[str, Tensor]], num_items: int) -> Tensor:
        world = self.parallel.world
        total = torch.zeros((), device=world.device)
        for index, batch in enumerate(batches, start=1):
            with self.parallel.accumulating() if index < len(batches) else nullcontext():
                with autocast(world.device, self.options.dtype):
                    loss = self.parallel.loss(batch, num_items)
                (loss * world.size).backward()  # DDP and FSDP2 average the ranks' gradients, and we want their sum
            total += loss.detach()
        return world.add(total)

    def _gradient_norm(self) -> Tensor:
        for parameter in self.parameters:
            if parameter.grad is None:  # this step's batches never reached it
                parameter.grad = torch.zeros_like(parameter)
        parts = [local(parameter.grad) for parameter in self.parameters]
        if self.parallel.world.device.type == "cpu":  # one fp32 sum over the whole embedding comes out 0.3% short
            parts = [torch.linalg.vector_norm(part, dim=-1) for part in parts]
        norm = nn.utils.get_total_norm(parts)
        return self.parallel.world.add(norm.square()).sqrt() if self.parallel.sharded else norm

    def state_dict(self) -> dict[str, Tensor]:
        return {name: tensor for optimizer in self.optimizers for name, tensor in optimizer.state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            local(tensor).copy_(local(state[name]))

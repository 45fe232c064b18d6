"""One token for each row of a batch: the buffers, and the kernels in their order.

A step takes no arguments and the host reads nothing from it. Tokens, positions and sampling options are in the rows'
records, so the same launches serve every length, and a CUDA graph can replay them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpt2rt_kernels import launch
from gpt2rt_kernels.decode import attention, gemv, head, linear, residual, rows, sampler, tiling
from gpt2rt_kernels.decode.packing import Block, Linear, Model
from gpt2rt_kernels.launch import cdiv, power_of_two


class Step:
    """`cache` is (blocks, keys and values, slots, heads, length, head size). `batch` is one of `tiling.BATCHES`."""

    def __init__(self, model: Model, cache: Tensor, batch: int, tiles: Any = None) -> None:
        self._model, self._batch = model, batch
        self._tiles = tiles or tiling.choose(model, batch)
        self._overlap = launch.gpu(cache.device).hopper and not cache.is_cpu
        self._launches: list[Callable[[], object]] = []

        sizes, height = model.sizes, max(batch, 8)  # the head's tiles are at least 8 rows high
        self._blocks = cdiv(sizes.vocabulary, head.BLOCK_V.value)
        self.records = self._zeros(height, rows.WORDS.value, dtype=torch.int32)
        self.marks = self._zeros(height, self._blocks * head.BLOCK_V.value, dtype=torch.uint8)
        self.chosen = self._zeros(batch, rows.MAX_STEPS.value, 2, dtype=torch.int32)
        self._qkv, self._mixed = self._zeros(batch, 3 * sizes.width), self._zeros(batch, sizes.width)
        self._hidden = self._zeros(batch, sizes.hidden)
        self._partials = self._zeros(2**22, dtype=torch.float32)
        self._arrivals = self._zeros(2**14, dtype=torch.int32)
        self._fetched = 0
        self._shares = power_of_two(cdiv(sizes.width, 16))

        self._sample(self._few_rows(cache) if self._tiles["few"] else self._many_rows(cache))

    def __call__(self) -> None:
        for run in self._launches:
            run()

    def _few_rows(self, cache: Tensor) -> Tensor:
        """Three launches a block. Returns the stream."""
        sizes, batch, t = self._model.sizes, self._batch, self._tiles
        width, hidden = sizes.width, sizes.hidden
        stream, spare = (self._zeros(batch, width, dtype=torch.int64) for _ in range(2))
        self._embed(stream, None, None)

        def add(kernel: Any, name: str, outputs: int, inputs: int, *arguments: object) -> None:
            piece = t[name]["PIECE"]
            self._add(
                kernel,
                (cdiv(outputs, t[name]["BLOCK_N"]), batch),
                *arguments,
                PIECES=power_of_two(cdiv(inputs, piece)),
                **t[name],
            )

        for i, (block, layer, scale) in enumerate(zip(self._model.blocks, cache, sizes.scales, strict=True)):
            qkv, projection, up, down = block
            add(
                gemv.norm_linear,
                "qkv",
                3 * width,
                width,
                stream,
                *qkv[:2],
                self._qkv,
                spare,
                sizes.eps,
                *self._ahead(projection),
                3 * width,
                width,
                None,
            )
            if t["attend"]["BLOCK_N"]:
                self._attend(layer, scale, stream, projection, i)
            else:
                self._attend(layer, scale, self._mixed, None, i)
                add(
                    gemv.project,
                    "projection",
                    width,
                    width,
                    self._mixed,
                    *projection[:2],
                    stream,
                    *self._ahead(projection),
                    width,
                    width,
                )
            if t["mlp"]:
                add(
                    gemv.mlp,
                    "mlp",
                    max(hidden, width),
                    width,
                    stream,
                    *up[:2],
                    *down[:2],
                    spare,
                    sizes.eps,
                    *self._ahead(down),
                    width,
                    hidden,
                    sizes.gelu,
                )
                stream, spare = spare, stream
            else:
                add(
                    gemv.norm_linear,
                    "up",
                    hidden,
                    width,
                    stream,
                    *up[:2],
                    self._hidden,
                    None,
                    sizes.eps,
                    *self._ahead(up),
                    hidden,
                    width,
                    sizes.gelu,
                )
                add(
                    gemv.project,
                    "down",
                    width,
                    hidden,
                    self._hidden,
                    *down[:2],
                    stream,
                    *self._ahead(down),
                    width,
                    hidden,
                )
        return stream

    def _many_rows(self, cache: Tensor) -> Tensor:
        """Five launches a block. Returns the stream."""
        sizes = self._model.sizes
        stream, narrow = self._zeros(self._batch, sizes.width, dtype=torch.float32), torch.zeros_like(self._mixed)
        squares, after_attention, after_mlp = self._zeros(3, self._batch, self._shares, dtype=torch.float32)
        self._embed(stream, narrow, squares)
        for i, (block, layer, scale) in enumerate(zip(self._model.blocks, cache, sizes.scales, strict=True)):
            self._linear("qkv", narrow, block.qkv, self._qkv, squares)
            self._attend(layer, scale, self._mixed, None, i)
            self._linear("projection", self._mixed, block.projection, narrow, after_attention, stream=stream)
            self._linear("up", narrow, block.up, self._hidden, after_attention, gelu=sizes.gelu)
            self._linear("down", self._hidden, block.down, narrow, after_mlp, stream=stream)
            squares = after_mlp
        return stream

    def _embed(self, stream: Tensor, narrow: Tensor | None, squares: Tensor | None) -> None:
        model, width = self._model, self._model.sizes.width
        arguments = (
            self.records,
            model.wte,
            model.wpe,
            stream,
            narrow,
            squares,
            width,
            self._shares,
            power_of_two(width),
        )
        self._add(residual.embed, (self._batch,), *arguments, launch_pdl=False)

    def _linear(
        self,
        name: str,
        x: Tensor,
        layer: Linear,
        out: Tensor,
        squares: Tensor,
        stream: Tensor | None = None,
        gelu: str | None = None,
    ) -> None:
        tiles = dict(self._tiles[name])
        tiles["AHEAD"] = min(tiles["AHEAD"], cdiv(x.shape[1], tiles["BLOCK_K"] * tiles["PARTS"]))
        grid = self._batch // tiles["BLOCK_M"], cdiv(len(layer.weight), tiles["BLOCK_N"]), tiles["PARTS"]
        tensors = x, layer.weight, layer.bias, out, stream, squares, self._partials, self._arrivals
        self._add(
            linear.linear,
            grid,
            *tensors,
            self._model.sizes.eps,
            *self._ahead(layer),
            *layer.weight.shape,
            self._shares,
            gelu,
            **tiles,
        )

    def _attend(self, layer: Tensor, scale: float, out: Tensor, projection: Linear | None, i: int) -> None:
        tiles, (_, _, heads, length, size) = self._tiles["attend"], layer.shape
        parts = cdiv(heads * size, tiles["BLOCK_N"]) if projection else 1
        tensors = (
            self.records,
            self._qkv,
            *layer,
            self._partials,
            self._arrivals,
            out,
            *(projection[:2] if projection else (None, None)),
        )
        later = self._tiles["later"] if i + 1 < len(self._model.blocks) else 0
        grid = heads * parts, self._batch, tiles["SPLITS"]
        self._add(
            attention.attend,
            grid,
            *tensors,
            scale,
            length,
            self._tiles["own"],
            later,
            layer.numel(),
            heads,
            size,
            power_of_two(size),
            **tiles,
        )

    def _sample(self, stream: Tensor) -> None:
        model, batch, blocks, height = self._model, self._batch, self._blocks, len(self.records)
        width, vocabulary = model.sizes.width, model.sizes.vocabulary
        normed = self._zeros(height, width, dtype=model.head.dtype)
        scores = self._zeros(*self.marks.shape, dtype=torch.float32)
        summary = self._zeros(height, head.FIELDS.value, blocks, dtype=torch.float32)
        shortlists = self._zeros(batch, blocks, dtype=torch.int32)

        self._add(
            residual.final_norm,
            (batch,),
            stream,
            model.gain,
            model.shift,
            normed,
            model.sizes.eps,
            width,
            power_of_two(width),
        )
        tiles = self._tiles["head"]
        tensors = normed, model.head, self.records, self.marks, scores, summary
        self._add(head.head, (height // tiles["BLOCK_M"], blocks), *tensors, vocabulary, width, **tiles)
        tensors = self.records, scores, summary, self.marks, shortlists, self.chosen
        self._add(sampler.sample, (batch,), *tensors, vocabulary, power_of_two(blocks), **self._tiles["sample"])

    def _ahead(self, layer: Linear) -> tuple[Tensor, int]:
        """The stretch of the tape that the kernel which reads `layer` should ask L2 for."""
        tape, (near, far) = self._model.tape, self._tiles["lead"]
        if not far:
            return tape, 0
        lead = near + (far - near) * layer.place.stop // self._model.blocks[-1].down.place.stop
        start = min(max(self._fetched, layer.place.stop), len(tape)) // 128 * 128
        self._fetched = min(layer.place.stop + lead, len(tape))
        return tape[start:], max(self._fetched - start, 0)

    def _add(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: Any) -> None:
        options = {"launch_pdl": self._overlap, "OVERLAP": self._overlap} | options
        self._launches.append(partial(kernel[grid], *arguments, **options))

    def _zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._model.tape.new_zeros(shape, dtype=dtype or self._model.dtype)

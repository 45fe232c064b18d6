"""Runs a piece of work from Python once, and from a CUDA graph ever after."""

import gc
from collections.abc import Callable, Hashable

import torch


class Graphs:
    """The graphs share their scratch memory, so they must run on one stream, which cannot be the default one."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        """`work` must launch the same kernels on the same buffers whenever it comes with this key."""
        if graph := self._graphs.get(key):
            graph.replay()
            return
        work()  # which also compiles and loads its kernels, as a capture may not
        if self._pool is not None:
            self._graphs[key] = self._capture(work)

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Not `torch.cuda.graph`, which waits for the whole device and empties the allocator's cache."""
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # a collection could free another graph, which is an error during a capture
        try:
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        return graph

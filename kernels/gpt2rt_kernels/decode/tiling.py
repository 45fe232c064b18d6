"""Tile sizes."""

from typing import Any

from gpt2rt_kernels import launch
from gpt2rt_kernels.decode.packing import Model
from gpt2rt_kernels.launch import power_of_two

BATCHES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256)


def choose(model: Model, batch: int, few: bool | None = None) -> dict[str, Any]:
    sizes, tiny = model.sizes, model.tape.is_cpu
    few = batch <= 4 if few is None else few
    size = power_of_two(sizes.width // sizes.heads)
    t: dict[str, Any] = {"few": few, "own": 256, "later": 0, "lead": (0, 0)}
    e = {"EVICT": ""}
    if few:
        piece = min(256, power_of_two(sizes.width))
        t["qkv"] = dict(PIECE=piece, BLOCK_N=128 if tiny else 8, num_warps=4, **e)
        t["up"] = dict(t["qkv"])
        t["projection"] = dict(PIECE=piece, BLOCK_N=128 if tiny else 4, num_warps=4, **e)
        t["down"] = dict(PIECE=4 * piece, BLOCK_N=128 if tiny else 2, num_warps=4, **e)
        t["mlp"] = dict(PIECE=piece, BLOCK_N=128 if tiny else 16, PACKED=0, num_warps=8, **e)
        t["attend"] = dict(DEPTH=8, GROUPS=max(2048 // max(size, 64), 1), SPLITS=4, BLOCK_N=128, num_warps=8, **e)
    else:
        for name in ("qkv", "projection", "up", "down"):
            t[name] = dict(
                BLOCK_M=min(batch, 32),
                BLOCK_N=128 if tiny else 16,
                BLOCK_K=64 if tiny else 256,
                SPLIT=1,
                AHEAD=3,
                FENCE=0 if tiny else 2,
                PARTS=1,
                num_warps=4,
                **e,
            )
        t["down"]["PARTS"] = 4
        t["attend"] = dict(DEPTH=4, GROUPS=max(1024 // max(size, 64), 1), SPLITS=1, BLOCK_N=0, num_warps=4, **e)
    t["head"] = dict(BLOCK_M=min(max(batch, 8), 32), BLOCK_K=64, PREFETCH=32, num_warps=4, num_stages=4, **e)
    t["sample"] = dict(SCAN=4 if tiny else 64, num_warps=8)
    return t

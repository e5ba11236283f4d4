"""The tiles among which Inductor's autotuner chooses on ROCm."""

import math
from collections.abc import Sequence

from refimpl.reductions._engine.problem import Axis, checked_axes
from refimpl.reductions.triton import Triton

_WAVE = 64
_LONGEST_PERSISTENT = {True: 1024, False: 64}
_LARGEST_PERSISTENT_TILE = 4096
_LARGEST_RBLOCK = 2048


def rocm_tile_candidates(
    shape: Sequence[int], axis: Axis = None, *, with_161280: bool
) -> tuple[Triton, ...]:
    """The candidates under `max_autotune`, for a kernel that reduces `shape` without a split.

    pytorch#161280 was reverted before torch 2.10, and landed again for 2.11. So these are the
    heuristics of 2.10 without it, and of 2.11 with it. It adds two wide tiles to looped
    kernels, which the autotuner also weighs when a kernel has no reduction hint.

    Example:
        >>> from refimpl.reductions import rocm_tile_candidates as candidates
        >>> old, new = (candidates((4096, 2048), 0, with_161280=flag) for flag in (False, True))
        >>> [(tile.xblock, tile.rblock, tile.num_warps) for tile in new if tile not in old]
        [(1024, 8, 4), (512, 8, 4)]
    """
    axes = checked_axes(axis, len(shape))
    if not math.prod(shape):
        raise ValueError(f"an array of shape {tuple(shape)} needs no kernel")
    length = math.prod(shape[one] for one in axes)
    outputs, terms = (1 << (size - 1).bit_length() for size in (math.prod(shape) // length, length))
    is_inner = all(size == 1 for size in shape[max(axes, default=0) + 1 :])
    is_persistent = length <= _LONGEST_PERSISTENT[is_inner]

    def tile(
        x: int, r: int, warps: int | None = None, most: int = 8, hinted: bool = True
    ) -> Triton:
        x, rblock = min(x, outputs), min(r, terms)
        warps = warps or (r if is_inner and hinted else x * rblock) // 128
        warps = 1 << (min(max(warps, 1), most) - 1).bit_length()
        return Triton(x, None if is_persistent else rblock, warps, warp_size=_WAVE)

    narrow, longest = 2 * (256 // terms) if terms <= 256 else 1, min(terms, _LARGEST_RBLOCK)
    if is_persistent:
        widest = max(1, min(outputs, _LARGEST_PERSISTENT_TILE // terms))
        tiles = [tile(x, terms, most=4) for x in (1, 4, 8, 16, 32, 64, 128, 256) if x <= widest]
        tiles.append(tile(narrow, terms, hinted=False))
    else:
        sizes = (2 if terms <= 2048 else 1, longest), (64, 8), (narrow, longest), (64, 64), (8, 512)
        tiles = [*(tile(*size) for size in sizes), tile(64, 4, warps=8)]
        tiles += [tile(1024, 8, warps=4), tile(512, 8, warps=4)] if with_161280 else []
    return tuple(dict.fromkeys(tiles))

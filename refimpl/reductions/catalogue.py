"""The orders that are worth trying on a reduction of unknown origin."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator

from refimpl.reductions._engine.problem import Problem
from refimpl.reductions.exact import Exact
from refimpl.reductions.order import Order
from refimpl.reductions.rocm_tiles import rocm_tile_candidates
from refimpl.reductions.textbook import Compensated, Pairwise, Sequential
from refimpl.reductions.torch_cpu import GRAIN, TorchCPU
from refimpl.reductions.torch_gpu import H100, MI300X, TorchCUDA, TorchROCm
from refimpl.reductions.triton import Triton

_THREADS = (*range(1, 9), 10, 12, 16, 20, 24, 32, 48, 64)
_GPUS = (H100, *map(TorchCUDA, (80, 108, 114, 148)), MI300X, *map(TorchROCm, (104, 110)))
_XBLOCKS = tuple(1 << n for n in range(11))
_RBLOCKS = (None, *(1 << n for n in range(2, 12)))
_LARGEST_TILE = 1 << 13
_MOST_ITERATIONS = 256


def known_orders(problem: Problem) -> list[Order]:
    """Of GPU orders that launch alike for this problem, only the first."""
    if not problem.length * problem.outputs or problem.function == "norminf":
        return [TorchCPU()]
    threads = _THREADS if problem.length * problem.outputs >= GRAIN else (1,)
    orders: dict[Hashable, Order] = {}
    for order in (*map(TorchCPU, threads), Sequential(), Pairwise(), Compensated(), Exact()):
        orders[order] = order
    for gpu in _GPUS:
        orders.setdefault((type(gpu), gpu._launch(problem)), gpu)
    for tile in _tiles(problem):
        layout = tile._layout(tile._loads(problem), problem.length)
        orders.setdefault((tile.rblock, tile.warp_size, layout), tile)
    return list(orders.values())


def _tiles(problem: Problem) -> Iterator[Triton]:
    """The autotuner's candidates and, for what runs without compiling, all moderate tiles."""
    usual = rocm_tile_candidates(problem.shape, problem.axes, with_161280=True)
    for tile, warp_size in itertools.product(usual, (32, 64)):
        yield dataclasses.replace(tile, warp_size=warp_size)
    if problem.function not in ("sum", "mean"):
        return
    for xblock, rblock, warps, warp_size in itertools.product(
        _XBLOCKS, _RBLOCKS, (1, 2, 4, 8, 16), (32, 64)
    ):
        terms = rblock or problem.length
        is_moderate = xblock * terms <= _LARGEST_TILE and problem.length <= terms * _MOST_ITERATIONS
        if is_moderate and xblock < 2 * problem.outputs and terms < 2 * problem.length:
            yield Triton(xblock, rblock, warps, warp_size=warp_size)

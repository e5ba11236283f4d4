"""How FBGEMM's GPU kernels add up the gradients of an id that occurs many times."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from refimpl.arith import Arithmetic
from refimpl.arith.loops import running_count
from refimpl.builds import Build
from refimpl.optim import warps

SumRuns = Callable[[Array, Array], Array]

_BLOCK_THREADS = 1024


def warps_per_run(build: Build, ids: int, bags: int, widest: int) -> int:
    """How many warps share a long run. Their sums must fit in shared memory."""
    count = _BLOCK_THREADS // build.warp_size
    if build.shrinks_blocks_for_long_bags and ids // max(bags, 1) > 1:
        count //= 4
    round_size = 4 * build.warp_size
    while (
        count > 1 and 4 * count * -(-widest // round_size) * round_size >= build.shared_memory_bytes
    ):
        count //= 2
    return count


def with_long_runs(
    build: Build, ar: Arithmetic, sum_runs: SumRuns, starts: Array, ids: int, count: int
) -> Callable[[Array, Array, Array], Array]:
    """`sum_runs`, also given the runs' numbers. A run as long as a warp is cut among `count`.

    This is the order under `torch.use_deterministic_algorithms`. Otherwise, runs of over 1,024
    ids (4,096 on ROCm) are joined by atomics.
    """
    capacity, is_long = ids // build.warp_size, jnp.diff(starts) >= build.warp_size
    if not capacity:
        return lambda _, starts, ends: sum_runs(starts, ends)
    place = jnp.where(is_long, running_count(is_long) - 1, capacity)
    first, last = (
        jnp.zeros((capacity, 1), jnp.int32).at[place, 0].set(bound, mode="drop")
        for bound in (starts[:-1], starts[1:])
    )
    cuts = jnp.minimum(
        first + jnp.arange(count + 1, dtype=jnp.int32) * -((first - last) // count), last
    )
    shares = sum_runs(cuts[:, :-1].ravel(), cuts[:, 1:].ravel())
    totals = warps.by_halves(ar, shares.reshape(capacity, count, -1))

    def sum_either(runs: Array, starts: Array, ends: Array) -> Array:
        is_cut = ends - starts >= build.warp_size
        short = sum_runs(starts, jnp.where(is_cut, starts, ends))
        return jnp.where(is_cut[:, None], totals.at[place[runs]].get(mode="clip"), short)

    return sum_either

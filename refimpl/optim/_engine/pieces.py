"""A long vector's step, piece by piece, where XLA:CPU would not vectorise it whole.

If a length does not divide among its threads, XLA checks each element's index, and loads the
hyperparameters anew behind that check. One vectorised thread beats a few such threads.
"""

import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from refimpl.arith import Arithmetic, opaque_int
from refimpl.arith.xla.fences import computed_once
from refimpl.arith.xla.meshes import is_on_several_devices
from refimpl.optim._engine.rule import Inputs, Stored

Kernel = Callable[[Arithmetic, Stored, Inputs], Stored]

# Both stay in the cache, and are whole numbers of upstream's vectors: only the rest has a tail.
_SHORT_PIECE, _LONG_PIECE = 128, 4096
# XLA runs so many kernels one after another. More it schedules, at a cost for each iteration.
_MOST_KERNELS_IN_SEQUENCE = 8
_SHORTEST, _LONGEST = 2**18, 2**31 - 1
_CORES, _MOST_CORES = os.cpu_count() or 1, 4


def is_faster_in_pieces(param: Array) -> bool:
    """Only for a vector: XLA divides a matrix by rows, and vectorises each."""
    if not hasattr(lax, "fma"):
        return False  # An XLA this old converts all of a bf16 vector to update a piece of it.
    is_uneven = _CORES <= _MOST_CORES and param.size % _CORES > 0
    is_long = param.ndim == 1 and _SHORTEST <= param.size <= _LONGEST
    return is_uneven and is_long and not is_on_several_devices(param)


def in_pieces(kernel: Kernel, ar: Arithmetic, old: Stored, inputs: Inputs) -> Stored:
    """`kernel`, which must tell elements apart by nothing but their tensor's tail."""
    if not ar.is_serial or inputs.shard is not None:
        return kernel(ar, old, inputs)
    piece = _piece_length(ar, old)

    def computed(stored: Stored, start: Array, length: int) -> Stored:
        def read(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, length, allow_negative_indices=False)

        return kernel(ar, jax.tree.map(read, stored), inputs._replace(grad=read(inputs.grad)))

    def iteration(state: tuple[Stored, Array, Stored]) -> tuple[Stored, Array, Stored]:
        # Reading only after writing leaves XLA no reason to copy the whole vector each time.
        stored, start = _written(*state), state[1] + piece
        return stored, start, computed(stored, start, piece)

    size, zero = old[0].size, jnp.int32(0)
    last = lax.while_loop(
        lambda state: state[1] <= size - 2 * piece,
        iteration,
        (old, zero, computed(old, zero, piece)),
    )
    stored, start = _written(*last), last[1] + piece
    # Fused with the writes, the reads would cost copies too.
    rest = functools.partial(computed, stored, start, size % piece)
    return _written(stored, start, computed_once(rest, jax.eval_shape(rest), opaque_int(stored[0])))


def _piece_length(ar: Arithmetic, stored: Stored) -> int:
    """An iteration counts, and computes and writes each result. A rounded one also needs a read."""
    kernels = 1 + sum(2 if x.dtype == ar.dtype else 3 for x in jax.tree.leaves(stored))
    return _SHORT_PIECE if kernels <= _MOST_KERNELS_IN_SEQUENCE else _LONG_PIECE


def _written(stored: Stored, start: Array, pieces: Stored) -> Stored:
    def write(x: Array, piece: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, piece, start, 0, allow_negative_indices=False)

    return jax.tree.map(write, stored, pieces)

"""Runs on the CPU what is lowered for a TPU."""

import jax
import numpy as np

from refimpl.arith.backends import emulation


def emulated(function, *arrays):
    """`function(*arrays)` with its doubles in software. Here they may be arguments and results."""
    with jax.enable_x64(True):
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
        patterns = [x.view(np.uint64) if x.dtype == np.float64 else x for x in arrays]
        lowered = jax.jit(lambda *xs: emulation.evaluate(program, *xs)).lower(*patterns)
        assert "f64>" not in lowered.as_text()
        results = jax.tree.structure(shapes).unflatten(lowered.compile()(*patterns))
    return jax.tree.map(lambda x, like: np.asarray(x).view(like.dtype), results, shapes)

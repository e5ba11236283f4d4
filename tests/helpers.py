import json

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from parity import compare
from parity.cli import main
from parity.kernels.data import draw
from parity.trace.patterns import spread

DTYPES = ["float16", "bfloat16", "float32", "float64"]


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        found = compare.difference(np.asarray(b), np.asarray(a))
        assert found is None, f"{jax.tree_util.keystr(path)}: {found}"


def random(seed, shape, dtype="float32", kind="normal"):
    with np.errstate(over="ignore"):
        return draw(np.random.default_rng(seed), kind, shape, dtype).astype(jnp.dtype(dtype))


def cancelling(seed, shape, axes, dtype="float32"):
    """Sums over these axes are exactly zero, so only their rounding errors show."""
    pattern = random(seed, 10_007, dtype, "wide")
    return spread(pattern.view(f"int{8 * pattern.itemsize}"), shape, axes).view(pattern.dtype)


def run_steps(tx, params, gradients, **per_step):
    step, state = jax.jit(tx.step), tx.init(params)
    for grads in gradients:
        params, state = step(grads, state, params, **per_step)
    return params, state


def check_json(capsys, *arguments):
    """The exit status and the results of `parity check`."""
    status = main(["check", "--json", *map(str, arguments)])
    captured = capsys.readouterr()
    assert captured.out, captured.err
    return status, json.loads(captured.out)["results"]


def edited_copy(source, target, edit):
    """Copy a trace, after `edit(tensors, header, metadata)` has changed it."""
    with safetensors.safe_open(source, "numpy") as file:
        metadata = file.metadata()
    tensors, header = safetensors.numpy.load_file(source), json.loads(metadata["header"])
    edit(tensors, header, metadata)
    safetensors.numpy.save_file(tensors, target, metadata | {"header": json.dumps(header)})
    return target

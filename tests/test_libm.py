import ctypes
import ctypes.util
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from refimpl import arith
from refimpl.arith.libm import glibc
from tests.helpers import assert_same_bits
from tests.platforms import emulated

pytestmark = pytest.mark.skipif(not glibc._has_glibcs_pow(), reason="compares with glibc")


def from_glibc(x, y):
    name, kind = ("pow", ctypes.c_double) if x.dtype == np.float64 else ("powf", ctypes.c_float)
    function = getattr(ctypes.CDLL(ctypes.util.find_library("m")), name)
    function.argtypes, function.restype = [kind, kind], kind
    return np.array(list(map(function, x.tolist(), y.tolist())), x.dtype)


def powers(seed, dtype, count):
    """Bases and exponents: bias corrections, any bits, the edges of the range, special cases."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    special = [0, info.smallest_subnormal, info.tiny, 1e-25, 0.5, 1, 1 + info.eps, 2, 2.5, 3]
    special += [2 / info.eps - 1, 2 / info.eps, 1e25, info.max, np.inf, np.nan]
    special = np.array([*special, *np.negative(special)], dtype)
    anything = rng.integers(0, 256, (2, count * info.bits // 8), np.uint8).view(dtype)
    with np.errstate(all="ignore"):
        base = np.abs(anything[0])
        lowest = info.minexp - info.nmant - 2
        families = [
            (1 - 10 ** rng.uniform(-6, 0, count), rng.integers(1, 20_000, count)),
            (rng.uniform(0, 4, count), rng.uniform(-8, 8, count)),
            (rng.uniform(-2, 0, count), rng.integers(-50, 50, count)),
            (base, rng.uniform(lowest, info.maxexp + 1, count) / np.log2(base)),
            (base, rng.uniform(lowest, info.minexp + 1, count) / np.log2(base)),
            (1 + rng.integers(-9, 9, count) * info.eps, rng.normal(size=count) * 40 / info.eps),
            anything,
            [grid.ravel() for grid in np.meshgrid(special, special)],
        ]
        return [np.concatenate(column).astype(dtype) for column in zip(*families, strict=True)]


def flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


@functools.cache
def reference(dtype, keep, count):
    x, y = powers(0, dtype, count)
    return x, y, from_glibc(x, y) if keep else flushed(from_glibc(flushed(x), flushed(y)))


def power(keep, x, y):
    ar = arith.Precision(x.dtype, keep).portable()
    return ar.store(glibc.power(ar, ar.load(x), ar.load(y)), x.dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("version", ["default", "own", "own_with_subnormals", "on_integers"])
def test_power_is_glibcs(x64, monkeypatch, version, dtype):
    keep = version in ("own_with_subnormals", "on_integers")
    x, y, expected = reference(dtype, keep, 20_000)
    if version == "own":
        monkeypatch.setattr(glibc, "_POW", dataclasses.replace(glibc._POW, on_this_cpu=None))
    function = functools.partial(power, keep)
    actual = emulated(function, x, y) if version == "on_integers" else jax.jit(function)(x, y)
    assert_same_bits(actual, expected)


def test_a_constant_base_gives_the_same_bias_corrections(x64, monkeypatch):
    monkeypatch.setattr(glibc, "_POW", dataclasses.replace(glibc._POW, on_this_cpu=None))
    steps = np.arange(1.0, 20_000)
    actual = jax.jit(lambda steps: power(False, jnp.float64(0.999), steps))(steps)
    assert_same_bits(actual, from_glibc(np.full_like(steps, 0.999), steps))


@pytest.mark.parametrize("platform", ["cpu", "cuda", "rocm", "tpu"])
def test_only_this_cpu_uses_xlas_pow(platform):
    x, function = np.ones(3, np.float32), jax.jit(arith.kernel(0)(power), static_argnums=0)
    lowered = function.trace(False, x, x).lower(lowering_platforms=(platform,))
    assert ("stablehlo.power" in lowered.as_text()) == (platform == "cpu" and glibc._USES_XLAS_POW)
    exported = jax.export.export(function, platforms=[platform])(False, x, x)
    assert "stablehlo.power" not in exported.mlir_module()

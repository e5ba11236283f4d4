"""Inputs for the cases, as doubles that the oracle rounds."""

from typing import Any

import numpy as np

# The exponents of the smallest subnormal, the smallest normal and the largest number.
_EXPONENTS = {
    "float16": (-24, -14, 15),
    "bfloat16": (-133, -126, 127),
    "float32": (-149, -126, 127),
    "float64": (-1074, -1022, 1023),
}


def draw(rng: np.random.Generator, kind: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Values of one kind.

    - `normal`: over four decades.
    - `special`: also zeros, -0, huge values and a few infinities and NaNs.
    - `tiny`: values that are subnormal or have subnormal squares.
    - `small`: normal values whose squares and decayed averages are not.
    - `wide`: over seven decades, so that even sums of half-precision values round.
    - `offset`: of one scale, with a mean that is not zero.
    """
    lowest, normal, highest = _EXPONENTS[dtype]
    values = np.asarray(rng.standard_normal(shape) * 10 ** rng.uniform(-3, 1, shape))

    def near(*exponents: float) -> np.ndarray:
        scale = np.exp2(rng.choice(exponents, shape))
        return rng.choice([-1, 1], shape) * rng.uniform(1, 1.99, shape) * scale

    if kind == "special":
        huge = near(highest, highest // 2, highest // 2 + 4)
        choices: list[Any] = [values, 0.0, -0.0, huge, np.inf, -np.inf, np.nan]
        weights = [0.6, 0.18, 0.18, 0.025, 0.005, 0.005, 0.005]
        return np.choose(rng.choice(len(choices), shape, p=weights), choices)
    if kind == "wide":
        values = near(*range(-14, 9))
    elif kind == "offset":
        values = rng.standard_normal(shape) + 0.7
    elif kind == "tiny":
        values = near(lowest, lowest + 3, normal - 1, normal, normal + 3, normal // 2, lowest // 2)
    elif kind == "small":
        values = near(normal, normal + 1, normal + 4, normal // 2 + 4, normal // 2)
    return values


def zipf(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    """Ids of which a few are very frequent."""
    return (rng.zipf(1.3, count) - 1) % rows

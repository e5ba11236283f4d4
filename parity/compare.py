"""Compares tensors by their bits: -0 differs from +0, and any NaN equals any NaN."""

import dataclasses

import numpy as np

from parity.trace import format as fmt


@dataclasses.dataclass(frozen=True)
class Difference:
    """Attributes:
    max_ulp: `None` if a NaN stands against a number. The two zeros are 0 ULP apart.
    index, expected, actual: The first element that differs, and its bits in hex.
    """

    count: int
    max_ulp: int | None
    index: tuple[int, ...]
    expected: str
    actual: str


def digest(array: np.ndarray) -> int:
    """See `format.digest`."""
    return fmt.digest(array.dtype.name, _bits(array))


def difference(expected: np.ndarray, actual: np.ndarray) -> Difference | None:
    """How two arrays of one shape and dtype differ, if they do."""
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        raise ValueError(
            f"{expected.dtype}{list(expected.shape)} against {actual.dtype}{list(actual.shape)}"
        )
    with np.errstate(invalid="ignore"):
        expected_nan, actual_nan = np.isnan(expected), np.isnan(actual)
    differs = (_bits(expected) != _bits(actual)) & ~(expected_nan & actual_nan)
    if not differs.any():
        return None
    a, b = _rank(expected[differs]), _rank(actual[differs])
    # The distance of two doubles may not fit a signed 64-bit integer.
    distance = np.maximum(a, b).view(np.uint64) - np.minimum(a, b).view(np.uint64)
    index = tuple(int(i) for i in np.unravel_index(differs.argmax(), differs.shape))
    return Difference(
        int(differs.sum()),
        None if (expected_nan != actual_nan).any() else int(distance.max()),
        index,
        _show(expected[index]),
        _show(actual[index]),
    )


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"i{array.dtype.itemsize}")


def _rank(array: np.ndarray) -> np.ndarray:
    bits = _bits(array)
    magnitude = (bits & np.iinfo(bits.dtype).max).astype(np.int64)
    return np.where(bits < 0, -magnitude, magnitude)


def _show(value: np.generic) -> str:
    size = value.dtype.itemsize
    return f"0x{int(np.asarray(value).view(f'u{size}')):0{2 * size}x} ({float(value.item()):.9g})"

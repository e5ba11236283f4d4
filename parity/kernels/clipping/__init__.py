"""PyTorch's `clip_grad_norm_`. Each step spreads another pattern over `options["shapes"]`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.builds import CURRENT
from parity.kernels.reductions.cases import ReductionCase
from parity.kernels.spec import KernelSpec
from parity.trace.patterns import spread_floats


def _clip(dtype: str, label: str, limits: tuple[float, str], **rest: Any) -> ReductionCase:
    shapes = ((37, 11), (), (2500,), (37, 11), *rest.pop("more", ()))
    options = {"shapes": shapes, "max_norm": limits[0], "norm_type": limits[1]}
    return ReductionCase("clip_grad_norm", dtype, label, options, steps=24, period=101, **rest)


def _cases(match: str) -> Iterator[ReductionCase]:
    more = ((70_000,), (0,), (66_001,))
    yield _clip("float32", "l2", (1.0, "2"), match=match, more=more)
    yield _clip("bfloat16", "l2", (0.3, "2"), match=match)
    yield _clip("float16", "l2", (0.3, "2"), match=match)
    yield _clip("float64", "l1", (700.0, "1"), match=match, more=more)
    yield _clip("float32", "special", (5.0, "inf"), match=match, data="special")


def gradients_of(pattern: np.ndarray, arguments: dict[str, Any]) -> list[np.ndarray]:
    """Those of the step that has this pattern."""
    return [spread_floats(np.roll(pattern, i), x) for i, x in enumerate(arguments["shapes"])]


_CASES = tuple(case for build in CURRENT for case in _cases(build.name))
SPEC = KernelSpec(__name__, _CASES, samples=("torch/clip_grad_norm-float32-l2",))

"""Cases for PyTorch's reductions, eager and compiled."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.builds import CURRENT, Build
from parity.kernels.case import DTYPES, Case
from parity.trace.patterns import spread_floats

Call = dict[str, Any]

REDUCTIONS: dict[str, dict[str, float]] = {
    "sum": {},
    "mean": {},
    "var": {"correction": 1},
    "std": {"correction": 1},
    "norm": {"ord": 2},
}
"""Each one's options, with their defaults."""


@dataclasses.dataclass(frozen=True)
class ReductionCase(Case):
    """Each step spreads another pattern over the shape of every call in `options["calls"]`.

    `options["cancelling"]` chooses the second rule of `trace.patterns.spread`.
    """

    library = "torch"

    steps: int = 4
    period: int = 1021

    def runs_on(self, build: Build) -> bool:
        # A reduction takes an order, and a release has none of its own.
        return build in CURRENT or "calls" not in self.options


def terms_of(call: Call, pattern: np.ndarray, arguments: dict[str, Any]) -> np.ndarray:
    """The input of a call, at the step that has this pattern."""
    return spread_floats(pattern, call["shape"], call["axes"] if arguments["cancelling"] else None)


def options_of(call: Call) -> dict[str, float]:
    """Those that it gives. A trace has them as text, since JSON has no infinity."""
    return {name: float(call[name]) for name in ("ord", "correction") if name in call}


def _over(shape: tuple[int, ...], *axes: int, **keywords: Any) -> Call:
    """A call. Without axes, it reduces them all."""
    return {"shape": shape, "axes": axes or tuple(range(len(shape)))} | keywords


def _case(kernel: str, dtype: str, label: str, *calls: Call, **rest: Any) -> ReductionCase:
    cancelling = kernel in ("sum", "mean") and "data" not in rest
    options = {"calls": calls, "cancelling": cancelling}
    rest = {"data": "wide" if cancelling else "offset"} | rest
    return ReductionCase(kernel, dtype, label, options, **rest)


_SHORT = (_over((300, 2), 1), _over((3, 100), 0), _over((5, 0), 1))


def _on_every_device(match: str) -> Iterator[ReductionCase]:
    case = functools.partial(_case, match=match)
    for kernel in ("sum", "mean", "var"):
        yield case(kernel, "float32", "special", *_SHORT, data="special")
    orders = [_over((100, 9), 1, ord=order) for order in ("1", "2", "inf")]
    yield case("norm", "float32", "special", *orders, _over((5, 0), 1), data="special")
    yield case("sum", "float32", "tiny", _over((300, 3), 1), data="tiny")


def _on_cpu(dtype: str) -> Iterator[ReductionCase]:
    yield _case("sum", dtype, "axes", _over((9, 1117), 1), _over((3, 301, 45), 1))
    threaded = _over((1_000_003,), threads=16), _over((7, 5, 1000), 0, 2, threads=2)
    yield _case("sum", dtype, "threads", *threaded, _over((600, 70), 0, threads=4))
    yield _case("mean", dtype, "axes", _over((9, 1117), 1), _over((70_001,), threads=2))
    yield _case("var", dtype, "axes", _over((40, 70), 0), _over((70_001,), threads=4))
    yield _case("std", dtype, "axes", _over((40, 70), 1, correction=0))
    rows = _over((40, 1119), 1), _over((40, 70), 1, ord="1"), _over((70, 40), 0)
    yield _case("norm", dtype, "axes", *rows)


def _on_gpu(match: str, dtype: str) -> Iterator[ReductionCase]:
    case = functools.partial(_case, match=match)
    yield case("sum", dtype, "inner", _over((40, 1117), 1), _over((40, 77), 1))
    yield case("sum", dtype, "outer", _over((3, 1301, 44), 1), _over((7, 5, 1000), 0, 2))
    yield case("sum", dtype, "blocks", _over((1_000_003,)), _over((70_001, 18), 0))
    yield case("mean", dtype, "axes", _over((41, 1117), 1), _over((301, 45), 0))
    yield case("var", dtype, "axes", _over((40, 1117), 1), _over((70_001, 18), 0))
    yield case("std", dtype, "axes", _over((40, 77), 1, correction=0))
    rows = _over((40, 1119), 1), _over((301, 44), 0), _over((40, 70), 1, ord="1")
    yield case("norm", dtype, "axes", *rows)


def _tile(xblock: int, rblock: int | None, num_warps: int, **rest: Any) -> dict[str, Any]:
    return {"xblock": xblock, "rblock": rblock, "num_warps": num_warps} | rest


def _compiled(match: str) -> Iterator[ReductionCase]:
    case = functools.partial(_case, match=match)
    looped = _over((24, 5008), 1, tiling=_tile(2, 1024, 8))
    odd = _over((24, 1117), 1, tiling=_tile(1, 512, 4))
    outer = _over((301, 128), 0, tiling=_tile(64, 8, 4))
    wide = _over((300, 2048), 0, tiling=_tile(1024, 8, 4))
    persistent = _over((24, 768), 1, tiling=_tile(8, None, 4))
    split = _over((1_000_003,), tiling=_tile(1, 2048, 8, split=123, then=_tile(1, None, 2)))
    for dtype in ("float32", "bfloat16"):
        yield case("sum", dtype, "inductor-looped", looped, odd, outer, wide)
        yield case("sum", dtype, "inductor-persistent", persistent)
    yield case("sum", "float64", "inductor-looped", looped)
    yield case("sum", "float32", "inductor-split", split)
    yield case("mean", "float32", "inductor", odd, persistent)
    yield case("norm", "float32", "inductor", looped, persistent, outer | {"ord": "1"})
    yield case("var", "float32", "inductor-looped", looped, outer)
    yield case("var", "float32", "inductor-split", split)
    yield case("std", "float32", "inductor-persistent", persistent)


def _all() -> Iterator[ReductionCase]:
    for build in CURRENT:
        match = build.name
        yield from _on_every_device(match)
        yield _case("sum", "float32", "16M", _over((1 << 24,)), match=match)
        for dtype in DTYPES:
            yield from _on_gpu(match, dtype) if build.on_gpu else _on_cpu(dtype)
        if build.on_gpu:
            yield from _compiled(match)


REDUCTION_CASES = tuple(_all())

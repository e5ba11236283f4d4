"""Cases for `embedding_bag`."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from parity.builds import CURRENT_GPUS
from parity.kernels.case import DTYPES, Case


@dataclasses.dataclass(frozen=True)
class BagCase(Case):
    """`options` are keywords of `embedding_bag`. Each step is a call with other ids.

    Attributes:
        shape: Of the weight.
        ids: The shape of the input.
        bags: How many bags a 1-D input has. Their sizes are drawn, and some are empty.
        unused: Ids after the last offset. Upstream's backward pass cannot take them.
        pattern: `zipf`; `distinct`; or `organ-pipe`, which drives the sort into its heapsort.
    """

    library = "torch"

    steps: int = 50
    cycle: int = 50
    shape: tuple[int, int] = (23, 20)
    ids: tuple[int, ...] = (150,)
    bags: int = 10
    weighted: bool = False
    unused: int = 0
    pattern: str = "zipf"


def _bag(dtype: str, label: str, mode: str, options: Any = (), **rest: Any) -> BagCase:
    return BagCase("embedding_bag", dtype, label, {"mode": mode, **dict(options)}, **rest)


def _in_every_dtype(dtype: str) -> Iterator[BagCase]:
    yield _bag(dtype, "weighted", "sum", weighted=True, shape=(23, 87))
    shortened, live_only = {"padding_idx": 1, "max_norm": 9.0}, dtype != "float32"
    yield _bag(dtype, "mean-padding", "mean", shortened, shape=(23, 23), live_only=live_only)


_ONCE: dict[str, Any] = {"steps": 1, "cycle": 1}
_MANY_IDS: dict[str, Any] = {"shape": (2048, 1), "bags": 300, "live_only": True} | _ONCE
_LAST = {"include_last_offset": True}


def _on_gpu(match: str) -> Iterator[BagCase]:
    bag = functools.partial(_bag, match=match, steps=20, cycle=20)
    # These two add a repeated id's gradients in whatever order the threads arrive.
    distinct: dict[str, Any] = {"pattern": "distinct", "shape": (160, 5)}
    for dtype in DTYPES:
        # In bf16, the GPU has no gradient for per-sample weights.
        label, weighted = ("padded", False) if dtype == "bfloat16" else ("weighted", True)
        yield bag(dtype, label, "sum", {"padding_idx": 2}, weighted=weighted, shape=(23, 87))
        shortened = {"padding_idx": 1, "max_norm": 20.0, "scale_grad_by_freq": True}
        yield bag(dtype, "mean-shortened", "mean", shortened, shape=(13, 150))
    yield bag("float32", "max", "max", {"padding_idx": 2}, data="special", **distinct)
    yield bag("float32", "sparse", "mean", {"sparse": True}, **distinct)
    yield bag("float32", "by-frequency", "sum", {"scale_grad_by_freq": True}, weighted=True)
    yield bag("float32", "many-ids", "sum", {"max_norm": 5.0, "norm_type": 1.0}, ids=(50, 30))
    yield bag("float32", "wide-shortened", "sum", {"max_norm": 3.0}, shape=(12, 333), steps=3)
    yield bag("float32", "short-sum", "sum", _LAST, unused=20, shows_defect=True, **_ONCE)


BAG_CASES = (
    *(case for build in CURRENT_GPUS for case in _on_gpu(build.name)),
    *(case for dtype in DTYPES for case in _in_every_dtype(dtype)),
    _bag("float32", "padding", "sum", {"padding_idx": -1} | _LAST, weighted=True, live_only=True),
    _bag("float32", "max", "max", {"padding_idx": 2}, data="special"),
    _bag("bfloat16", "max", "max", ids=(10, 15), live_only=True),
    _bag("bfloat16", "mean-2d", "mean", ids=(10, 15)),
    _bag("float32", "by-frequency", "mean", {"scale_grad_by_freq": True}),
    _bag("float32", "sparse", "mean", {"sparse": True}),
    _bag("float32", "32767-ids", "sum", ids=(32767,), pattern="organ-pipe", **_MANY_IDS),
    _bag("float32", "32768-ids", "mean", ids=(32768,), **_MANY_IDS),
    _bag("float32", "short-sum", "sum", _LAST, unused=20, **_ONCE),
    _bag("float32", "short-mean", "mean", _LAST, unused=20, shows_defect=True, **_ONCE),
    _bag("float32", "short-max", "max", _LAST, unused=20, shows_defect=True, **_ONCE),
)  # fmt: skip

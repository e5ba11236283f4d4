"""`torch.optim.RMSprop`, which has no fused kernel."""

import functools
from collections.abc import Iterator
from typing import Any

from parity.kernels.optimizers import cases
from parity.kernels.optimizers.cases import SPECIAL, THREADED, TINY, DenseCase
from parity.kernels.optimizers.optimizer import Optimizer

_MOMENTUM = {"momentum": 0.9}
_CENTERED = {"centered": True, "alpha": 0.3}
_ALL = _MOMENTUM | {
    "lr": 0.03, "alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1, "centered": True, "maximize": True
}  # fmt: skip


def _cases() -> Iterator[DenseCase]:
    case = functools.partial(cases.unfused, "rmsprop")
    live = functools.partial(case, live_only=True)
    yield case("float32", "loop-long", {}, steps=200)
    yield case("float32", "foreach-all-options", _ALL, absent=(0, 5), **SPECIAL)
    yield case("float64", "foreach-centered", _CENTERED, tensor_lr=True)
    yield case("bfloat16", "loop-all-options", _ALL, **SPECIAL)
    yield case("bfloat16", "loop-one-cycle", _MOMENTUM, scheduler=cases.ONE_CYCLE)
    yield case("float16", "loop-sizes", _ALL, shapes=((31,), (32,), (33,)))
    yield live("float32", "foreach-tiny", _CENTERED | _MOMENTUM, **TINY)
    yield live("float16", "foreach-tiny", _CENTERED, tensor_lr=True, **TINY)
    yield live("float64", "loop-all-options", _ALL, **SPECIAL)
    yield live("bfloat16", "loop-threads", _ALL, **THREADED)
    yield from cases.foreach_on_gpus("rmsprop", "long", {}, steps=200, **cases.BOTH_LOOPS)
    yield from cases.foreach_on_gpus("rmsprop", "all-options", _ALL, **cases.GPU_SPECIAL)


def _variance(state: dict[str, Any], group: dict[str, Any]) -> Any:
    if not group["centered"]:
        return state["square_avg"]
    return state["square_avg"].addcmul(state["grad_avg"], state["grad_avg"], value=-1)


RMSPROP = Optimizer(
    name="RMSprop",
    scalars=("lr", "alpha", "eps", "weight_decay", "momentum"),
    flags=("centered", "maximize"),
    slots={"square_avg": None, "grad_avg": "centered", "momentum_buffer": "momentum"},
    renamed={"alpha": "decay"},
    radicand=_variance,
    has_fused=False,
    cases=tuple(_cases()),
    sample="torch/rmsprop-float32-foreach-all-options",
)

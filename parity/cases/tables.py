"""Cases for FBGEMM's row-wise optimizers."""

import dataclasses
from typing import Any

from parity.cases.case import Case


@dataclasses.dataclass(frozen=True)
class TableCase(Case):
    """`options` are those of `refimpl.rowwise_adagrad`, which has FBGEMM's names.

    Attributes:
        tables: Rows and dimension of each.
        features: The `feature_table_map`, if tables are shared.
        evaluations: The steps before which the module is called once without a backward pass.
        lookups: The ids of each step. By default they are drawn, with many duplicates.
        repair_max_counter: Let the CPU build see its counters, as the GPU build does.
    """

    library = "fbgemm"
    driver = "fbgemm_driver"

    steps: int = 50
    cycle: int = 50
    tables: tuple[tuple[int, int], ...] = ((30, 20),)
    features: tuple[int, ...] | None = None
    pooling: str = "sum"
    batch: int = 10
    evaluations: tuple[int, ...] = ()
    lookups: tuple[tuple[int, ...], ...] | None = None
    lr_factor: float = 1.0
    repair_max_counter: bool = False


def _rowwise(label: str, options: dict[str, Any], dtype: str = "float32", **rest: Any) -> TableCase:
    is_adagradw = options.get("counter_weight_decay_mode") == "adagradw"
    kernel = "adagradw" if is_adagradw else "rowwise_adagrad"
    return TableCase(kernel, dtype, label, {"learning_rate": 0.07} | options, **rest)


def _decay(mode: str, **options: Any) -> dict[str, Any]:
    return {"weight_decay_mode": mode, "weight_decay": 0.3} | options


def _counter(decay: str, **options: Any) -> dict[str, Any]:
    return _decay("counter", counter_weight_decay_mode=decay, **options)


def _cowclip(decay: str, **options: Any) -> dict[str, Any]:
    limits = {"weight_norm_coefficient": 0.11, "lower_bound": 0.3}
    return _decay("cowclip", counter_weight_decay_mode=decay, **limits, **options)


def _tail_ids(mode: str, decay: str = "none", **options: Any) -> dict[str, Any]:
    rates = {"learning_rate_mode": mode, "adjustment_ub": 0.7, "max_counter_update_freq": 7}
    unused = {"weight_decay": 0.0} if decay == "none" else {}
    return _counter(decay, **rates | unused | options)


_LONG: dict[str, Any] = {"steps": 1000, "cycle": 23}
_REPAIRED: dict[str, Any] = {"repair_max_counter": True, "evaluations": (6, 30)}
_FIRST_AND_FIFTH = ((0,), (1,), (1,), (1,), (0,))
_GPU_ONLY = "only FBGEMM's GPU kernels apply it; derived from their source"

TABLE_CASES = (
    _rowwise("long", {}, **_LONG),
    _rowwise("dimensions", {}, tables=((9, 4), (9, 8), (70, 68)), pooling="mean"),
    _rowwise("special", {}, data="special"),
    _rowwise("tiny", {}, data="tiny"),
    _rowwise("shared", {}, features=(0, 0)),
    _rowwise("plain", {}, "float16"),
    _rowwise("l2", _decay("l2"), features=(0, 0)),
    _rowwise("l2", _decay("l2"), "float16"),
    _rowwise("decouple", _decay("decouple"), pooling="none", lr_factor=0.97),
    _rowwise("counter-l2", _counter("l2", counter_halflife=9)),
    _rowwise("counter-decouple", _counter("decouple", counter_halflife=3, adjustment_iter=9)),
    _rowwise("cowclip-l2", _cowclip("l2"), data="special"),
    _rowwise("cowclip-decouple", _cowclip("decouple"), "float16"),
    _rowwise("cowclip-decouple", _cowclip("decouple", counter_halflife=11)),
    _rowwise(
        "lr-increase", _tail_ids("tail_id_lr_increase", tail_id_threshold=2.0),
        tables=((30, 20), (5, 4)), **_REPAIRED,
    ),
    _rowwise(
        "lr-decrease",
        _tail_ids("tail_id_lr_decrease", tail_id_threshold=0.1, tail_id_threshold_is_ratio=True),
        **_REPAIRED,
    ),
    _rowwise("counter-sgd", _tail_ids("counter_sgd", "l2", counter_halflife=20), **_REPAIRED),
    _rowwise("long", _counter("adagradw"), **_LONG),
    _rowwise("large", _counter("adagradw"), tables=((300, 16),), batch=64, cycle=11),
    _rowwise("special", _counter("adagradw"), data="special"),
    _rowwise("plain", _counter("adagradw"), "float16"),
    _rowwise("halflife-2", _counter("adagradw", counter_halflife=-2, adjustment_ub=0.5)),
    _rowwise("halflife0", _counter("adagradw", counter_halflife=0), evaluations=(0, 7, 8, 30)),
    _rowwise("halflife13", _counter("adagradw", counter_halflife=13), lr_factor=0.99),
    _rowwise("adjustment", _counter("adagradw", adjustment_iter=17)),
    _rowwise("steps-1-and-5", _counter("adagradw"), steps=5, lookups=_FIRST_AND_FIFTH),
    _rowwise("ignored-decay", _decay("decouple"), steps=10),
    _rowwise("ignored-max-norm", {"max_norm": 1.0}, steps=10),
    _rowwise("stale-max-counter", _tail_ids("tail_id_lr_increase"), steps=20),
    _rowwise("max-norm", {"max_norm": 1.0}, unverified=_GPU_ONLY),
    _rowwise("global-decay", _decay("decouple_global"), unverified=_GPU_ONLY),
    _rowwise("plain", {}, "bfloat16", unverified="FBGEMM has no bf16 tables on the CPU"),
)  # fmt: skip

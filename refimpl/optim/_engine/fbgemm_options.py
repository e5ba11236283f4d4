"""Checks the options of FBGEMM's row-wise optimizers."""

import dataclasses
import math
import warnings
from typing import Any

from refimpl.optim._engine.hyper import Hyperparameter, check_range, known_value
from refimpl.optim._engine.rows import RowRule
from refimpl.optim._engine.settings import Settings
from refimpl.optim._engine.transform import Adapter, Transform

OPTIONS_OF_MODE = {
    "none": ("max_norm",),
    "l2": ("max_norm",),
    "decouple": ("max_norm",),
    "decouple_global": ("max_norm", "start_iter", "lower_bound"),
    "counter": (
        "counter_weight_decay_mode",
        "counter_halflife",
        "adjustment_iter",
        "adjustment_ub",
        "learning_rate_mode",
        "tail_id_threshold",
        "tail_id_threshold_is_ratio",
        "max_counter_update_freq",
    ),
    "cowclip": (
        "counter_weight_decay_mode",
        "counter_halflife",
        "weight_norm_coefficient",
        "lower_bound",
    ),
}
COUNTER_DECAY_MODES = ("none", "l2", "decouple", "adagradw")
LEARNING_RATE_MODES = ("equal", "tail_id_lr_increase", "tail_id_lr_decrease", "counter_sgd")
_MAY_BE_NEGATIVE = ("counter_halflife", "adjustment_iter", "max_counter_update_freq")


def options_of(mode: str, options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The options that this `weight_decay_mode` reads. No other may be set."""
    for name, value in options.items():
        if name in OPTIONS_OF_MODE[mode] or not _differs(name, value, defaults[name]):
            continue
        owners = [repr(other) for other, names in OPTIONS_OF_MODE.items() if name in names]
        problem = f"{name} needs weight_decay_mode={' or '.join(owners)}, not {mode!r}"
        if isinstance(value, int | float | str):
            raise ValueError(problem)
        warnings.warn(f"{problem}, so it has no effect", stacklevel=3)
    return {name: options[name] for name in OPTIONS_OF_MODE[mode]}


def _differs(name: str, value: Any, default: Any) -> bool:
    """A traced value counts as the default: optax.inject_hyperparams makes one of each."""
    if isinstance(value, str):
        return value != default
    return callable(value) or known_value(name, value) not in (None, default)


def warn_of_ignored_decay(rule: RowRule, weight_decay: Hyperparameter) -> None:
    """FBGEMM accepts a decay in every mode, and ignores it in some."""
    if not rule.decays and _differs("weight_decay", weight_decay, 0):
        warnings.warn(
            "weight_decay has no effect in this mode, as in FBGEMM: set weight_decay_mode, "
            "and for 'counter' or 'cowclip' also counter_weight_decay_mode",
            stacklevel=4,
        )


def transform(rule: RowRule, settings: Settings, **hyperparameters: Hyperparameter) -> Transform:
    """The transform of a row-wise rule, once its hyperparameters are found to be in range."""
    for name, value in hyperparameters.items():
        check_range(-math.inf if name in _MAY_BE_NEGATIVE else 0, math.inf, **{name: value})
    warn_of_ignored_decay(rule, hyperparameters["weight_decay"])
    rule = dataclasses.replace(rule, build=settings.build)
    return Adapter(rule, settings, hyperparameters).transform()

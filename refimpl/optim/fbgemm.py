"""Checks the options of FBGEMM's row-wise optimizers."""

import dataclasses
import math
import warnings
from typing import Any

from refimpl.match import Match
from refimpl.optim.hyper import Hyperparameter, check_range, is_zero
from refimpl.optim.rows import RowRule
from refimpl.optim.settings import Settings
from refimpl.optim.transform import Transform, from_rule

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
    """The options that this `weight_decay_mode` reads. Setting another is an error."""
    for name, value in options.items():
        # optax.inject_hyperparams turns every default into an array, so only plain values count.
        is_set = isinstance(value, int | float | str) and value != defaults[name]
        if is_set and name not in OPTIONS_OF_MODE[mode]:
            owners = [repr(other) for other, names in OPTIONS_OF_MODE.items() if name in names]
            raise ValueError(f"{name} needs weight_decay_mode={' or '.join(owners)}, not {mode!r}")
    return {name: options[name] for name in OPTIONS_OF_MODE[mode]}


def transform(rule: RowRule, settings: Settings, **hyperparameters: Hyperparameter) -> Transform:
    """The transform of a row-wise rule, once its hyperparameters are found to be in range."""
    for name, value in hyperparameters.items():
        check_range(-math.inf if name in _MAY_BE_NEGATIVE else 0, math.inf, **{name: value})
    weight_decay = hyperparameters["weight_decay"]
    if not rule.decays and isinstance(weight_decay, int | float) and not is_zero(weight_decay):
        warnings.warn(
            "weight_decay has no effect in this mode, as in FBGEMM: set weight_decay_mode, "
            "and for 'counter' or 'cowclip' also counter_weight_decay_mode",
            stacklevel=3,
        )
    rule = dataclasses.replace(rule, match=Match.named(settings.match))
    return from_rule(rule, settings, **hyperparameters)

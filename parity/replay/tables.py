"""Replays FBGEMM's row-wise optimizers from ids and output gradients, with one id a bag."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import refimpl
from parity.replay.base import Family, StepFunction, Tensors, non_defaults, varying_doubles
from parity.trace.format import Options, Step
from parity.trace.reader import Part

KERNELS = ("rowwise_adagrad", "adagradw")

_SLOTS = ("momentum1", "prev_iter", "row_counter")


def _build(part: Part, keywords: dict[str, Any]) -> StepFunction:
    options = part.options
    tables = range(len(options["tables"]))

    @jax.jit
    def step_tables(
        tensors: Tensors, grads: list[Any], rows: list[Any], iteration: Any, doubles: Tensors
    ) -> Tensors:
        scalars = {k: x for k, x in (part.constants | doubles).items() if k != "iteration"}
        new: Tensors = {}
        for optimizer, members in _by_kernel(options):
            tx = refimpl.rowwise_adagrad(**optimizer | _effective(optimizer, scalars), **keywords)
            weights = {t: tensors[f"{t}/weights"] for t in members}
            state: Any = tx.init(weights)
            slots = [slot for slot in _SLOTS if getattr(state, slot) is not None]
            state = state._replace(
                iter=dict.fromkeys(members, tensors["iter"]),
                **{slot: {t: tensors[f"{t}/{slot}"] for t in members} for slot in slots},
            )
            if state.max_counter is not None:
                state = state._replace(max_counter=dict.fromkeys(members, tensors["max_counter"]))
            weights, state = tx.step(
                {t: grads[t] for t in members}, state, weights,
                rows={t: rows[t] for t in members}, iteration=iteration,
            )  # fmt: skip
            for t in members:
                new |= {f"{t}/{slot}": getattr(state, slot)[t] for slot in slots}
                new[f"{t}/weights"] = weights[t]
            if state.max_counter is not None:
                new["max_counter"] = state.max_counter[members[0]]
        return new | {"iter": jnp.asarray(iteration)}

    def take_step(tensors: Tensors, step: Step[np.ndarray]) -> Tensors:
        iteration = np.int32(step.scalars["iteration"])
        merged = [_table_gradient(options, table, step.inputs) for table in tables]
        grads, rows = map(list, zip(*merged, strict=True))
        tensors = {"iter": iteration - 1} | tensors
        return step_tables(tensors, grads, rows, iteration, varying_doubles(part, step))

    return take_step


def takes_avx2_kernel(options: Options, table: int) -> bool:
    """Whether FBGEMM's CPU build gives this table to its AVX2 kernel, which has no decay."""
    return (
        options["optimizer"]["weight_decay_mode"] in ("none", "l2", "decouple")
        and options["dtype"] == options["output_dtype"] == "float32"
        and options["pooling"] != "none"
        and options["feature_table_map"].count(table) == 1
    )


def _by_kernel(options: Options) -> list[tuple[Options, list[int]]]:
    """refimpl's options for each set of tables that sum their squares in the same order."""
    optimizer, tables = options["optimizer"], range(len(options["tables"]))
    fast = [table for table in tables if takes_avx2_kernel(options, table)]
    plain = [table for table in tables if table not in fast]
    # The plain loop without decay is the plain loop with a decoupled decay of 0.
    no_decay = {"weight_decay_mode": "decouple", "weight_decay": 0.0}
    for_fast = optimizer | options.get("avx2_optimizer", {})
    for_plain = optimizer | (no_decay if optimizer["weight_decay_mode"] == "none" else {})
    return [pair for pair in ((for_fast, fast), (for_plain, plain)) if pair[1]]


def _effective(optimizer: Options, scalars: dict[str, Any]) -> dict[str, Any]:
    modes = optimizer["weight_decay_mode"], optimizer.get("counter_weight_decay_mode")
    unused = "none" in modes or "weight_decay" in optimizer
    return scalars | ({"weight_decay": 0.0} if unused else {})


def _table_gradient(options: Options, table: int, inputs: Tensors) -> tuple[np.ndarray, np.ndarray]:
    """The gradient, with duplicates added in input order, and the rows that were looked up."""
    features = options["feature_table_map"]
    indices, offsets = inputs["indices"], inputs["offsets"]
    grad_out = inputs["grad_out"].astype(np.float32)
    if (limit := options["max_gradient"]) is not None:
        grad_out = inputs["grad_out"].clip(-limit, limit).astype(np.float32)
    bounds = offsets[:: (len(offsets) - 1) // len(features)]
    columns = np.cumsum([0, *(options["tables"][t][1] for t in features)])

    grad = np.zeros(options["tables"][table], np.float32)
    rows = np.zeros(len(grad), bool)
    for feature in np.flatnonzero(np.equal(features, table)):
        ids = slice(*bounds[feature : feature + 2])
        pooled = np.s_[:, columns[feature] : columns[feature + 1]]
        with np.errstate(all="ignore"):
            np.add.at(grad, indices[ids], grad_out[ids if options["pooling"] == "none" else pooled])
        rows[indices[ids]] = True
    return grad, rows


def _describe(part: Part) -> list[str]:
    options = part.options
    values = (
        options["optimizer"] | part.constants | dict.fromkeys(part.varying - {"iteration"}, ...)
    )
    factory = refimpl.adagradw if part.kernel == "adagradw" else refimpl.rowwise_adagrad
    words = non_defaults(factory, values)
    if part.kernel == "adagradw" and values["learning_rate_mode"] != "equal":
        words.append(f"learning_rate_mode={values['learning_rate_mode']}")
    if len(options["feature_table_map"]) > len(options["tables"]):
        words.append("shared table")
    return words + ([] if options["pooling"] == "sum" else [f"pooling={options['pooling']}"])


FAMILY = Family(_build, lambda part: [part.options["dtype"]], _describe)

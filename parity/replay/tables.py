"""Replays FBGEMM's table-batched embeddings from ids and output gradients."""

import functools
from typing import Any

import jax
import numpy as np

import refimpl
from parity.replay.base import Family, StepFunction, Tensors, non_defaults, varying_doubles
from parity.trace.format import Options, Step
from parity.trace.reader import Part

KERNELS = ("rowwise_adagrad", "adagradw", "table_sgd", "table_adagrad")

_SHARED = ("count", "iter", "max_counter")
_SMALLEST_CAPACITY = 256


def _build(part: Part, keywords: dict[str, Any]) -> StepFunction:
    options = part.options
    tables = range(len(options["tables"]))
    is_pooled = options["pooling"] != "none"

    @functools.partial(jax.jit, static_argnames=("sizes", "learns_scales"))
    def step_tables(
        tensors: Tensors, inputs: Tensors, doubles: Tensors, sizes: Any, learns_scales: bool
    ) -> Tensors:
        tbe = _module(part, part.constants | doubles, keywords)
        weights = [tensors[f"{table}/weights"] for table in tables]
        names = jax.eval_shape(lambda: tbe.optimizer_state(tbe.init(weights)))[0]
        place = {
            (t, name): name if name in _SHARED else f"{t}/{name}" for t in tables for name in names
        }
        state = tbe.init(
            weights, [{name: tensors[place[t, name]] for name in names} for t in tables]
        )

        batch, scales = (inputs["indices"], inputs["offsets"]), inputs.get("per_sample_weights")
        new = {}
        if learns_scales:
            new["output"], backward = jax.vjp(lambda x: tbe.lookup(state, *batch, x, sizes), scales)
            (new["per_sample_grad"],) = backward(inputs["grad_out"])
        else:
            new["output"] = tbe.lookup(state, *batch, scales, sizes)
        key = jax.random.key(inputs["iteration"]) if options["stochastic_rounding"] else None
        state = tbe.step(state, inputs["grad_out"], *batch, scales, sizes, key, inputs["iteration"])
        for table, slots in enumerate(tbe.optimizer_state(state)):
            new |= {place[table, name]: slot for name, slot in slots.items()}
        return new | {f"{table}/weights": x for table, x in enumerate(tbe.weights(state))}

    def take_step(tensors: Tensors, step: Step[np.ndarray]) -> Tensors:
        inputs, count = dict(step.inputs), len(step.inputs["indices"])
        sizes = (
            tuple(map(tuple, inputs.pop("batch_sizes").tolist()))
            if "batch_sizes" in inputs
            else None
        )
        # Padding to a power of two spares a compilation for each number of ids.
        spare = max(1 << (count - 1).bit_length(), _SMALLEST_CAPACITY) - count
        per_id = ["indices", "per_sample_weights", *([] if is_pooled else ["grad_out"])]
        for name in inputs.keys() & per_id:
            inputs[name] = np.pad(inputs[name], [(0, spare), (0, 0)][: inputs[name].ndim])
        inputs["indices"] = inputs["indices"].clip(-(2**31), 2**31 - 1)
        iteration = np.int32(step.scalars["iteration"])
        state = {
            name: x for name, x in tensors.items() if name not in ("output", "per_sample_grad")
        }
        new = step_tables(
            {"count": np.int32(0), "iter": iteration - 1} | state,
            inputs | {"iteration": iteration},
            varying_doubles(part, step),
            sizes,
            "per_sample_grad" in step.digests,
        )
        padded = new.keys() & ["per_sample_grad", *([] if is_pooled else ["output"])]
        return new | {name: np.asarray(new[name])[:count] for name in padded}

    return take_step


def _module(
    part: Part, scalars: dict[str, Any], keywords: dict[str, Any]
) -> refimpl.TableBatchedEmbedding:
    options, rate = part.options, scalars["learning_rate"]
    if part.kernel == "table_sgd":
        optimizer = refimpl.sgd(rate, **keywords)
    elif part.kernel == "table_adagrad":
        optimizer = refimpl.adagrad(rate, eps=scalars["eps"], **keywords)
    else:
        rule = options["optimizer"]
        decays = "none" not in (rule["weight_decay_mode"], rule.get("counter_weight_decay_mode"))
        decay = scalars["weight_decay"] if decays else 0.0
        optimizer = refimpl.rowwise_adagrad(
            rate, eps=scalars["eps"], weight_decay=decay, **rule, **keywords
        )
    return refimpl.TableBatchedEmbedding(
        options["tables"],
        optimizer=optimizer,
        feature_table_map=options["feature_table_map"],
        pooling=options["pooling"],
        output_dtype=options["output_dtype"],
        gradient_clipping=options["max_gradient"] is not None,
        max_gradient=options["max_gradient"] or 0.0,
        bounds_check="ignore" if options["bounds_check"] == "warning" else options["bounds_check"],
    )


def _describe(part: Part) -> list[str]:
    options: Options = part.options
    values = (
        options["optimizer"] | part.constants | dict.fromkeys(part.varying - {"iteration"}, ...)
    )
    factory = refimpl.adagradw if part.kernel == "adagradw" else refimpl.rowwise_adagrad
    words = non_defaults(factory, values)
    if part.kernel == "adagradw" and values["learning_rate_mode"] != "equal":
        words.append(f"learning_rate_mode={values['learning_rate_mode']}")
    usual = {"pooling": "sum", "output_dtype": "float32", "max_gradient": None}
    words += [f"{name}={options[name]}" for name in usual if options[name] != usual[name]]
    if len(options["feature_table_map"]) > len(options["tables"]):
        words.append("shared table")
    return words + [name for name in ("per_sample_weights", "batch_sizes") if part.has_input(name)]


FAMILY = Family(_build, lambda part: [part.options["dtype"]], _describe)

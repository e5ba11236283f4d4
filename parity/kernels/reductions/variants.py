"""The variants of `sum`, `mean`, `var`, `std` and `norm`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from parity.builds import CURRENT_GPUS
from parity.host import Host
from parity.identify.findings import Variant
from parity.identify.trial import Candidate, Recording, Trial
from parity.kernels.reductions.cases import options_of, terms_of
from parity.kernels.reductions.replay import order_of, sizes_of, typical_device
from parity.replay import StepFunction
from parity.trace.format import Step
from parity.trace.reader import Part
from refimpl import reductions
from refimpl.reductions._engine.on_host import on_host
from refimpl.reductions._engine.problem import Problem, checked_axes
from refimpl.reductions.catalogue import known_orders
from refimpl.reductions.functions import norm_name, reduce

_LIBRARIES = {"numpy": np, "jax.numpy": jnp}


def search(recording: Recording) -> Iterator[Trial]:
    """A trial for each call, since each may have its own threads or tiling."""
    first = recording.parts[0]
    function, dtype = first.kernel, jnp.dtype(first.options["dtype"])
    if any(part.options != first.options for part in recording.parts):
        raise ValueError("its parts have different calls")
    calls = first.options["arguments"]["calls"]
    if unclaimed := {name for _, step in recording for name in step.digests} - {
        f"{index}/output" for index in range(len(calls))
    }:
        raise ValueError(f"no call gives {min(unclaimed)}")
    for index, call in enumerate(calls):
        shape, output = tuple(call["shape"]), f"{index}/output"
        axes = checked_axes(call["axes"], len(shape))
        options = options_of(call)
        name = norm_name("ord", options.get("ord", 2)) if function == "norm" else function
        problem = Problem(name, shape, axes, dtype, correction=options.get("correction", 1.0))

        steps = [_of_call(call, output, *pair) for pair in recording]
        sizes = sizes_of(shape, axes)
        words = [f"{function} of {dtype} {sizes}", *(f"{n}={x:g}" for n, x in options.items())]
        trial = Trial(", ".join(words), [steps[:1], steps] if steps[1:] else [steps])
        for order in dict.fromkeys([*_as_called(call), *known_orders(problem)]):
            for accumulator in _accumulators(order, problem):
                variant = dataclasses.replace(problem, accumulator=accumulator)
                trial.run_both_ways(functools.partial(_ours, function, order, variant))
        for library in _LIBRARIES if problem.length else ():
            compute = functools.partial(_theirs, library, function, axes, options)
            trial.run(_candidate(Variant(f"{library}.{function}", {}), compute))
        if not trial.fits and function == "sum":
            trial.note("if you can call this sum, parity.identify.recover_sum finds its tree")
        yield trial


def _of_call(
    call: dict[str, Any], output: str, part: Part, step: Step[np.ndarray]
) -> tuple[Part, Step[np.ndarray]]:
    """The step with this call's input `x`, and only its `output`."""
    x = terms_of(call, step.inputs["pattern"], part.options["arguments"])
    after = {"output": step.after[output]} if output in step.after else {}
    inputs, digests = {"x": x}, {"output": step.digests[output]}
    return part, Step(step.number, {}, inputs, {}, digests, after)


def _as_called(call: dict[str, Any]) -> list[reductions.Order]:
    """A call's own threads or tiling, which may be too unusual for the catalogue."""
    if "tiling" not in call:
        return [reductions.TorchCPU(call["threads"])] if "threads" in call else []
    return [order_of(call, typical_device(build)) for build in CURRENT_GPUS]


def _accumulators(order: reductions.Order, problem: Problem) -> list[np.dtype | None]:
    """`None` is the order's own. Inductor's tiles are too many to compile for the others."""
    is_compiled = problem.function not in ("sum", "mean")
    if isinstance(order, reductions.Exact) or (
        is_compiled and isinstance(order, reductions.Triton)
    ):
        return [None]
    dtypes: dict[np.dtype, None] = dict.fromkeys(
        [np.dtype(np.float32), np.dtype(np.float64), problem.dtype]
    )
    return [None, *(dtype for dtype in dtypes if dtype != order._precision(problem).dtype)]


def reduced(order: reductions.Order, x: np.ndarray, problem: Problem) -> Any:
    """refimpl's result, without compiling where that is possible."""
    ar = Host(order._precision(problem).dtype, problem.keep_subnormals)
    if (result := on_host(order, ar, x, problem)) is not None:
        return result
    subnormals = "keep" if problem.keep_subnormals else "flush"
    options = problem.accumulator, subnormals, problem.correction
    return reduce(problem.function, x, problem.axes, False, order, *options)


def _ours(function: str, order: reductions.Order, problem: Problem, subnormals: str) -> Candidate:
    problem = dataclasses.replace(problem, keep_subnormals=subnormals == "keep")
    working = order._precision(problem).dtype
    named = {"order": short_name(order), "accumulator": working.name, "subnormals": subnormals}
    variant = Variant(f"refimpl.reductions.{function}", named)
    return _candidate(variant, lambda x: reduced(order, x, problem))


def _theirs(
    library: str, function: str, axes: tuple[int, ...], options: dict[str, Any], x: np.ndarray
) -> Any:
    xp = _LIBRARIES[library]
    if function == "norm":
        return xp.linalg.vector_norm(x, axis=axes, ord=options.get("ord", 2))
    keywords = {"ddof": options.get("correction", 1)} if function in ("var", "std") else {}
    return getattr(xp, function)(x, axes, **keywords)


def _candidate(variant: Variant, compute: Callable[[np.ndarray], Any]) -> Candidate:
    def build(_: Part) -> StepFunction:
        return lambda _, step: {"output": compute(step.inputs["x"])}

    return Candidate(variant, build)


def short_name(order: Any) -> str:
    """Its `repr`, without the fields that have their defaults."""
    fields = [
        f"{field.name}={short_name(value) if field.name == 'then' else value}"
        for field in dataclasses.fields(order)
        if (value := getattr(order, field.name)) != field.default
    ]
    return f"{type(order).__name__}({', '.join(fields)})"

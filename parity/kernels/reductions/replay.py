"""Replays reductions."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from parity.builds import Build, build_of
from parity.kernels.reductions.cases import Call, options_of, terms_of
from parity.replay import Replay, Slack, StepFunction
from parity.trace.reader import Part
from refimpl import reductions

WELFORD_SLACK = Slack(4, "Inductor's variance divides by way of NVIDIA's approximate reciprocal")


def _build(part: Part, keywords: dict[str, Any]) -> StepFunction:
    arguments = part.options["arguments"]
    reduce = functools.partial(reduced_as, part.kernel, part.provenance, keywords)
    return lambda _, step: {
        f"{index}/output": reduce(call, terms_of(call, step.inputs["pattern"], arguments))
        for index, call in enumerate(arguments["calls"])
    }


def reduced_as(
    kernel: str, provenance: dict[str, Any], keywords: dict[str, Any], call: Call, x: Any
) -> Any:
    """refimpl's result of a call on that device."""
    # The order says whose arithmetic it is.
    options = options_of(call) | {name: x for name, x in keywords.items() if name != "match"}
    return getattr(reductions, kernel)(x, call["axes"], order=order_of(call, provenance), **options)


def order_of(call: dict[str, Any], provenance: dict[str, Any]) -> reductions.Order:
    """The order in which this call ran on that device."""
    build = build_of(provenance)
    eager = getattr(reductions, build.order)
    if not build.on_gpu:
        return eager(call.get("threads", 1))
    if "tiling" in call:
        return _triton(call["tiling"], provenance["warp_size"])
    fields = "multiprocessors", "threads_per_multiprocessor", "warp_size"
    return eager(*(provenance[field] for field in fields))


def typical_device(build: Build) -> dict[str, Any]:
    """What `order_of` reads of a provenance."""
    gpu = dataclasses.asdict(getattr(reductions, build.gpu)) if build.gpu else {}
    return {"device": build.device} | gpu


def _triton(tiling: dict[str, Any], warp_size: int) -> reductions.Triton:
    then = _triton(tiling["then"], warp_size) if "then" in tiling else None
    fields: dict[str, Any] = tiling | {"then": then, "warp_size": warp_size}
    return reductions.Triton(**fields)


def sizes_of(shape: Sequence[int], axes: Sequence[int]) -> str:
    """The shape, with the reduced axes in brackets."""
    return "x".join(f"[{n}]" if axis in axes else str(n) for axis, n in enumerate(shape))


def _describe(part: Part) -> list[str]:
    return [sizes_of(call["shape"], call["axes"]) for call in part.options["arguments"]["calls"]]


def _slack(part: Part) -> Slack | None:
    is_compiled = all("tiling" in call for call in part.options["arguments"]["calls"])
    is_near = (
        part.options["dtype"] != "float64" and build_of(part.provenance).approximates_reciprocal
    )
    return WELFORD_SLACK if part.kernel in ("var", "std") and is_compiled and is_near else None


REPLAY = Replay(_build, _describe, slack=_slack)

"""Reductions as programs, for `parity hlo` and `parity bench`."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp

import refimpl
from parity.bench.jax_side import Timed
from parity.hlo.program import Built, Keywords, grown, shaped
from parity.kernels.reductions.cases import ReductionCase
from parity.kernels.reductions.replay import order_of, reduced_as, typical_device
from parity.kernels.reductions.workloads import Reduction
from parity.kernels.workload import Arrays


def enlarged(case: ReductionCase) -> ReductionCase:
    calls = [call | {"shape": grown(call["shape"])} for call in case.options["calls"]]
    return dataclasses.replace(case, options=case.options | {"calls": calls})


def program(case: ReductionCase, keywords: Keywords) -> Built:
    calls = case.options["calls"]
    reduce = functools.partial(reduced_as, case.kernel, typical_device(case.build), keywords)

    def step(*arrays: Any) -> Any:
        return list(map(reduce, calls, arrays))

    return step, tuple(shaped(case.dtype, *call["shape"]) for call in calls)


def benchmark(work: Reduction, inputs: Arrays, upstream: dict[str, Any]) -> Timed:
    reduce, order = getattr(refimpl.reductions, work.kernel), order_of(upstream, upstream)
    terms = work.terms(inputs).view(jnp.dtype(work.dtype))
    return Timed(lambda _, x: ((), {"output": reduce(x, work.axis, order=order)}), (), (terms,))

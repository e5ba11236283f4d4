"""`embedding_bag` and its gradients as a program, for `parity hlo` and `parity bench`."""

import dataclasses
from typing import Any

import jax

import refimpl
from parity.bench.jax_side import Timed, floats_of
from parity.builds import match_of
from parity.hlo.program import Built, Keywords, enough, grown, shaped
from parity.kernels.bags.cases import BagCase
from parity.kernels.bags.workloads import Bag
from parity.kernels.workload import Arrays


def enlarged(case: BagCase) -> BagCase:
    bags = enough(case.bags, case.shape[1])
    ids, shape = (max(bags, case.ids[0]), *case.ids[1:]), (grown(case.shape)[0], case.shape[1])
    return dataclasses.replace(case, shape=shape, bags=bags, ids=ids)


def program(case: BagCase, keywords: Keywords) -> Built:
    def step(weight: Any, scales: Any, ids: Any, offsets: Any, grad: Any) -> Any:
        def forward(weight: Any, scales: Any) -> Any:
            options = case.options | keywords
            return refimpl.embedding_bag(ids, weight, offsets, per_sample_weights=scales, **options)

        output, backward = jax.vjp(forward, weight, scales)
        return output, backward(grad)

    is_ragged, last = len(case.ids) == 1, case.options.get("include_last_offset", False)
    return step, (
        shaped(case.dtype, *case.shape),
        shaped(case.dtype, *case.ids) if case.weighted else None,
        shaped("int32", *case.ids),
        shaped("int32", case.bags + last) if is_ragged else None,
        shaped(case.dtype, case.bags if is_ragged else case.ids[0], case.shape[1]),
    )


def benchmark(work: Bag, inputs: Arrays, upstream: dict[str, Any]) -> Timed:
    def step(_: Any, weight: Any, grad_out: Any, indices: Any, offsets: Any) -> Any:
        def forward(weight: Any) -> Any:
            match = match_of(upstream)
            return refimpl.embedding_bag(indices, weight, offsets, mode=work.mode, match=match)

        output, backward = jax.vjp(forward, weight)
        return (), {"output": output, "weight_grad": backward(grad_out)[0]}

    weight = floats_of(inputs["weight"], work.dtype, (work.rows, work.dim))
    grad_out = floats_of(inputs["grad_out"], work.dtype, (work.bags, work.dim))
    return Timed(step, (), (weight, grad_out, inputs["indices"], inputs["offsets"]))

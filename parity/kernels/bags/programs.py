"""`embedding_bag` and its gradients as a program, for `parity hlo` and `parity bench`."""

import dataclasses
from typing import Any

from parity.bench.jax_side import Timed, floats_of
from parity.builds import match_of
from parity.hlo.program import Built, Keywords, enough, grown, shaped
from parity.kernels.bags.cases import BagCase
from parity.kernels.bags.replay import with_gradients
from parity.kernels.bags.workloads import Bag
from parity.kernels.workload import Arrays


def enlarged(case: BagCase) -> BagCase:
    bags = enough(case.bags, case.shape[1])
    ids, shape = (max(bags, case.ids[0]), *case.ids[1:]), (grown(case.shape)[0], case.shape[1])
    return dataclasses.replace(case, shape=shape, bags=bags, ids=ids)


def program(case: BagCase, keywords: Keywords) -> Built:
    is_ragged, last = len(case.ids) == 1, case.options.get("include_last_offset", False)
    inputs = {
        "weight": shaped(case.dtype, *case.shape),
        "per_sample_weights": shaped(case.dtype, *case.ids) if case.weighted else None,
        "input": shaped("int32", *case.ids),
        "offsets": shaped("int32", case.bags + last) if is_ragged else None,
        "grad_out": shaped(case.dtype, case.bags if is_ragged else case.ids[0], case.shape[1]),
    }
    return lambda given: with_gradients(case.options | keywords, given), (inputs,)


def benchmark(work: Bag, inputs: Arrays, upstream: dict[str, Any]) -> Timed:
    options = {"mode": work.mode, "match": match_of(upstream)}
    given = {
        "weight": floats_of(inputs["weight"], work.dtype, (work.rows, work.dim)),
        "grad_out": floats_of(inputs["grad_out"], work.dtype, (work.bags, work.dim)),
        "input": inputs["indices"],
        "offsets": inputs["offsets"],
    }
    return Timed(lambda _, given: ((), with_gradients(options, given)), (), (given,))

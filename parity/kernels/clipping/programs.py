"""Clipping as a program, for `parity hlo`."""

import dataclasses
from typing import Any

from parity.hlo.program import Built, Keywords, grown, shaped
from parity.kernels.clipping.replay import transform
from parity.kernels.reductions.cases import ReductionCase


def enlarged(case: ReductionCase) -> ReductionCase:
    shapes = tuple(map(grown, case.options["shapes"]))
    return dataclasses.replace(case, options=case.options | {"shapes": shapes})


def program(case: ReductionCase, keywords: Keywords) -> Built:
    tx = transform(case.options, keywords)

    def step(grads: list[Any]) -> Any:
        return tx.update(grads, tx.init(grads))

    return step, ([shaped(case.dtype, *shape) for shape in case.options["shapes"]],)

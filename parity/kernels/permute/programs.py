"""The permute and its gradient as a program, for `parity hlo`."""

import dataclasses
from typing import Any

import jax

import refimpl
from parity.hlo.program import Built, Keywords, enough, shaped
from parity.kernels.permute import PermuteCase


def enlarged(case: PermuteCase) -> PermuteCase:
    return dataclasses.replace(case, batch=enough(case.batch, 1))


def program(case: PermuteCase, keywords: Keywords) -> Built:
    def forward(pooled: list[Any]) -> Any:
        return refimpl.permute_multi_embedding(pooled, **case.options, **keywords)

    def step(pooled: list[Any], grads: list[Any]) -> Any:
        outputs, backward = jax.vjp(forward, pooled)
        return outputs, backward(grads)

    pooled = [shaped(case.dtype, case.batch, sum(lengths)) for lengths in case.options["lengths"]]
    return step, (pooled, jax.eval_shape(forward, pooled))

"""The permute and its gradient as a program, for `parity hlo`."""

import dataclasses

import jax

import refimpl
from parity.hlo.program import Built, Keywords, enough, shaped
from parity.kernels.permute import PermuteCase
from parity.kernels.permute.replay import with_gradients


def enlarged(case: PermuteCase) -> PermuteCase:
    return dataclasses.replace(case, batch=enough(case.batch, 1))


def program(case: PermuteCase, keywords: Keywords) -> Built:
    pooled = [shaped(case.dtype, case.batch, sum(lengths)) for lengths in case.options["lengths"]]
    grads = jax.eval_shape(lambda x: refimpl.permute_multi_embedding(x, **case.options), pooled)
    return lambda *given: with_gradients(case.options | keywords, *given), (pooled, grads)

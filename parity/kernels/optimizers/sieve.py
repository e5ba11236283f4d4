"""Searches tens of thousands of formulas: on a few elements first, and on all for those left."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from parity import compare
from parity.host import Host
from parity.identify.findings import Variant
from parity.identify.trial import (
    MEASURED_STEPS,
    Candidate,
    Recording,
    Steps,
    Trial,
    distances,
    ordinary_steps,
)
from parity.kernels.optimizers.formulas import Formulas, axes_for
from parity.kernels.optimizers.leaves import Leaf, leafwise
from parity.replay import StepFunction, Tensors
from parity.trace.format import Step
from parity.trace.reader import Part

_SAMPLES = 4, 64
_SAMPLED_AT_ONCE = 1 << 16
_ELEMENTS_AT_ONCE = 1 << 22
_FORMULAS_AT_ONCE = 64
_ENOUGH_FITS = 32
_STEPS_ONCE_ONE_FITS = 500
_CUT_SHORT = (
    "more formulas may fit, since the trace rules out few: record the state too, more steps in "
    "full, or weights that are small beside their updates"
)


def search(trial: Trial, recording: Recording, excerpt: Steps, opmaths: list[np.dtype]) -> None:
    """Adds the formulas that fit or, if nothing does, the nearest. `excerpt` has one parameter."""
    axes = axes_for(recording.parts)
    grid = np.indices([len(choices) for choices in axes.values()], np.int8).reshape(len(axes), -1).T
    # In random order, the first fits are a fair sample of all.
    grid = np.random.default_rng(0).permutation(grid)
    samples = {size: _sampled(excerpt, size) for size in _SAMPLES}

    def sifted(formulas: Formulas) -> Formulas:
        for size, steps in samples.items():
            batches = _batches(formulas, _SAMPLED_AT_ONCE // size)
            left = [_fitting(batch, steps).choices for batch in batches]
            formulas = dataclasses.replace(formulas, choices=np.concatenate([grid[:0], *left]))
        return formulas

    # Where nothing underflows, the same formulas pass with and without flushing.
    may_underflow = len(ordinary_steps(samples[_SAMPLES[-1]])) < len(samples[_SAMPLES[-1]])
    for opmath in opmaths:
        left = sifted(Formulas(Host(opmath, True), axes, grid))
        flushing = Formulas(Host(opmath, False), axes, grid if may_underflow else left.choices)
        trial.tried += len(grid) + len(flushing)
        for formulas in sifted(flushing), left:
            _confirm(trial, formulas, recording)
    for opmath in [] if trial.fits else opmaths:
        start = Formulas(Host(opmath, True), axes, np.zeros_like(grid[:1]))
        nearest = _descended(start, samples[_SAMPLES[-1]])
        trial.run(Candidate(next(_variants(nearest)), functools.partial(_alone, nearest)))


def _confirm(trial: Trial, formulas: Formulas, recording: Recording) -> None:
    """On the whole recording. Once something fits, the search for further fits is limited."""
    elements = sum(x.size for x in next(iter(recording))[1].before.values())
    at_once = min(_FORMULAS_AT_ONCE, max(1, _ELEMENTS_AT_ONCE // max(elements, 1)))
    earlier, taken = len(trial.fits), 0

    def counted() -> Steps:
        nonlocal taken
        for pair in recording:
            taken += 1
            yield pair

    for batch in _batches(formulas, at_once):
        if len(trial.fits) - earlier >= _ENOUGH_FITS or (
            trial.fits and taken >= _STEPS_ONCE_ONE_FITS
        ):
            return trial.note(_CUT_SHORT)
        trial.fits += _variants(_fitting(batch, counted()))


def _batches(formulas: Formulas, size: int) -> Iterator[Formulas]:
    return (formulas[start : start + size] for start in range(0, len(formulas), size))


def _variants(formulas: Formulas) -> Iterator[Variant]:
    ar = formulas.ar
    precision = {"opmath": ar.dtype.name, "subnormals": "keep" if ar.keep_subnormals else "flush"}
    for row in formulas.choices:
        pairs = zip(formulas.axes.items(), row, strict=True)
        yield Variant("formula", {axis: labels[i] for (axis, labels), i in pairs} | precision)


def _sampled(excerpt: Steps, size: int) -> list[tuple[Part, Step[np.ndarray]]]:
    """The elements whose gradients are largest beside their weights, which hide the least."""
    steps = list(itertools.islice(excerpt, MEASURED_STEPS))
    # A digest says nothing of a sample.
    while steps[1:] and not steps[-1][1].after:
        steps.pop()
    first = steps[0][1]
    name = next(key for key in first.before if key.endswith("/param")).removesuffix("param")
    param = first.before[f"{name}param"].ravel().astype(float)
    ratio = np.abs(np.ravel(first.inputs.get(f"{name}grad", 1)).astype(float) / param)
    chosen = np.argsort(-np.nan_to_num(ratio, posinf=0))[:size]

    def cut(tensors: Tensors) -> Tensors:
        return {
            key: x.ravel()[chosen] if key.startswith(name) and key != f"{name}step" else x
            for key, x in tensors.items()
        }

    return [
        (part, Step(s.number, s.scalars, cut(s.inputs), cut(s.before), {}, cut(s.after)))
        for part, s in steps
    ]


def _advanced(formulas: Formulas, part: Part, tensors: Tensors, step: Step[np.ndarray]) -> Tensors:
    """One step, with each tensor as rows."""
    tensors, inputs = _as_rows(step.before) or tensors, _as_rows(step.inputs)
    take_step = leafwise(part, functools.partial(formulas.update, part))
    new = take_step(tensors, dataclasses.replace(step, inputs=inputs))
    return {name: np.atleast_2d(x) for name, x in new.items()}


def _as_rows(tensors: Tensors) -> Tensors:
    return {name: x.reshape(1, -1) for name, x in tensors.items()}


def _fitting(formulas: Formulas, steps: Steps) -> Formulas:
    """Those that give every stored value and every digest."""
    tensors: Tensors = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for part, step in steps:
        shapes |= {name.rpartition("/")[0]: x.shape for name, x in _params(step.before).items()}
        tensors, fits = _advanced(formulas, part, tensors, step), np.ones(len(formulas), bool)
        for name in step.after.keys() | step.digests.keys():
            leaf, _, slot = name.rpartition("/")
            if name not in tensors:
                return formulas[:0]
            fits &= _agree(tensors[name], () if slot == "step" else shapes[leaf], name, step)
        if not fits.any():
            return formulas[:0]
        if not fits.all():
            formulas = formulas[fits]
            tensors = {name: x[fits] if len(x) > 1 else x for name, x in tensors.items()}
    return formulas


def _params(tensors: Tensors) -> Tensors:
    return {name: x for name, x in tensors.items() if name.endswith("/param")}


def _agree(
    rows: np.ndarray, shape: tuple[int, ...], name: str, step: Step[np.ndarray]
) -> np.ndarray:
    agree: Any = np.ones(len(rows), bool)
    if (expected := step.after.get(name)) is not None:
        if (expected.dtype, expected.shape) != (rows.dtype, shape):
            return ~agree
        agree = ~compare.differs(expected.reshape(1, -1), rows).any(axis=1)
    if name in step.digests:
        known: dict[bytes, bool] = {}
        for index in np.flatnonzero(agree):
            if (key := rows[index].tobytes()) not in known:
                known[key] = compare.digest(rows[index].reshape(shape)) == step.digests[name]
            agree[index] = known[key]
    return agree


def _descended(formula: Formulas, steps: Steps) -> Formulas:
    """Changes one or two choices at a time, for as long as that brings it nearer."""
    changes = [(i, c) for i, labels in enumerate(formula.axes.values()) for c in range(len(labels))]
    while True:
        rows = np.repeat(formula.choices, 1 + len(changes) * (len(changes) + 1) // 2, axis=0)
        for row, pair in zip(
            rows[1:], itertools.combinations_with_replacement(changes, 2), strict=True
        ):
            for axis, choice in pair:
                row[axis] = choice
        around = dataclasses.replace(formula, choices=rows)
        if (best := int(_distances(around, steps).argmin())) == 0:
            return formula
        formula = around[[best]]


def _distances(formulas: Formulas, steps: Steps) -> np.ndarray:
    tensors: Tensors = {}
    totals = np.zeros(len(formulas))
    for part, step in steps:
        tensors = _advanced(formulas, part, tensors, step)
        for name, expected in step.after.items():
            if name in tensors and tensors[name].dtype == expected.dtype:
                totals += distances(expected.reshape(1, -1), tensors[name]).sum(axis=1)
    return totals


def _alone(formula: Formulas, part: Part) -> StepFunction:
    def update(leaf: Leaf) -> Tensors:
        shape, stored = leaf.stored["param"].shape, _as_rows(leaf.stored)
        new = formula.update(part, leaf._replace(stored=stored, grad=leaf.grad.reshape(1, -1)))
        return {name: x.reshape(shape) for name, x in new.items()}

    return leafwise(part, update)

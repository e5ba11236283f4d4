"""One step of a case as a program. It is built from the declaration, so it needs no golden."""

import dataclasses

import jax

from parity.builds import BUILDS
from parity.hlo.program import Program
from parity.kernels import CASES, SPECS, spec_of
from parity.kernels.case import Case

ONE_PER_KERNEL = tuple(CASES[name] for spec in SPECS for name in spec.samples)


def _under(match: str, case: Case) -> Case:
    """That build's case of the same name, or else the same declaration."""
    moved = dataclasses.replace(case, match=match)
    return CASES.get(moved.name, moved)


ONE_PER_MATCH = tuple(
    _under(build.name, case)
    for build in BUILDS.values()
    for case in ONE_PER_KERNEL
    if case.runs_on(build)
)


def program_of(case: Case, large: bool = False, subnormals: str = "flush") -> Program:
    """With `large`, the arrays grow to the size from which kernels take their fast path."""
    programs = spec_of(case.kernel).load("programs")
    keywords, x64 = {"match": case.match, "subnormals": subnormals}, case.dtype == "float64"
    with jax.enable_x64(x64):
        function, arguments = programs.program(programs.enlarged(case) if large else case, keywords)
    name = case.name + "+large" * large + "+subnormals" * (subnormals == "keep")
    return Program(name, function, arguments, x64)

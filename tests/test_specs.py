"""Every family has what the commands load, and no name falls back on another kernel."""

import dataclasses
import importlib.util
import subprocess
import sys

import numpy as np
import pytest

from parity import builds, goldens
from parity.check.traces import check_trace
from parity.errors import InputError
from parity.hlo.cases import program_of
from parity.identify import identify
from parity.kernels import CASES, KERNELS, SPECS, spec_of
from parity.kernels.optimizers import formulas, leaves, replay, stock
from parity.kernels.tables.replay import factory_of
from parity.trace.format import Step
from parity.trace.reader import open_trace
from parity.trace.writer import TraceWriter
from refimpl.builds import BUILDS

JAX_SIDE = ("replay", "programs", "variants", "calls")


def first_part(name):
    return open_trace(goldens.path_of(CASES[name])).parts[0]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.package)
def test_a_family_is_whole(spec):
    def has(part):
        return importlib.util.find_spec(f"{spec.package}.{part}") is not None

    assert has("driver")
    assert (has("recorder"), has("defects")) == (bool(spec.watches), spec.has_defects)
    for part, name in zip(JAX_SIDE, ("REPLAY", "enlarged", "search", "call"), strict=True):
        assert hasattr(spec.load(part), name)
    assert hasattr(spec.load("programs"), "benchmark") == bool(spec.benchmarks)
    kernels = [kernel for kernel, family in KERNELS.items() if family is spec]
    assert sorted(CASES[name].kernel for name in spec.samples) == sorted(kernels)
    assert all(CASES[case.name] is case and case.kernel in kernels for case in spec.cases)


def test_declaring_needs_neither_library_and_replaying_no_torch():
    code = (
        "import sys; from parity.kernels import SPECS;"
        "assert not {'jax', 'refimpl', 'torch'} & set(sys.modules);"
        f"import parity.defects; [spec.load(part) for spec in SPECS for part in {JAX_SIDE}];"
        "assert 'jax' in sys.modules and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_both_packages_have_the_same_builds():
    assert list(builds.BUILDS) == list(BUILDS)
    for name, build in builds.BUILDS.items():
        ours = BUILDS[name]
        assert (build.on_gpu, build.has_unfused) == (ours.on_gpu, ours.has_unfused_rules)


def test_an_unknown_kernel_is_an_error_everywhere():
    case = CASES["torch/adam-float32-sizes"]
    part = dataclasses.replace(known := first_part(case.name), kernel="lion")
    step = next(known.steps())
    for use in [
        lambda: spec_of("lion"),
        lambda: factory_of("lion"),
        lambda: program_of(dataclasses.replace(case, kernel="lion")),
        lambda: replay.REPLAY.build(part, {})(step.before, step),
        lambda: formulas.axes_for([part]),
        lambda: leaves.leaf_of(part, 0, "0", step.before, step),
        lambda: next(stock.candidates([part])),
    ]:
        with pytest.raises(InputError, match="unknown kernel 'lion'"):
            use()


def test_a_trace_of_an_unknown_kernel_is_refused(tmp_path):
    writer = TraceWriter(path := tmp_path / "t.safetensors", "lion", {})
    writer.append({}, Step(0, {}, {"x": np.ones(1)}, {}, {"y": 1}, {}))
    writer.close()
    for use in (identify, lambda path: check_trace("t", open_trace(path))):
        with pytest.raises(InputError, match="unknown kernel 'lion'"):
            use(path)


def test_an_optimizer_without_formulas_is_not_given_adams():
    part = first_part("torch/rmsprop-float32-loop-long")
    step = next(part.steps())
    leaf = leaves.leaf_of(part, 0, "0", step.before, step)
    assert leaf.stored.keys() == {"param", "square_avg"}
    for use in (formulas.axes_for, lambda parts: next(stock.candidates(parts))):
        with pytest.raises(InputError, match="unknown kernel 'rmsprop'"):
            use([part])

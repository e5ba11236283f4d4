"""Every kernel lowers for every platform, and the audit finds nothing in it."""

import jax
import pytest

from parity.builds import MATCHES
from parity.hlo.audit import audit
from parity.hlo.cases import ONE_PER_KERNEL, ONE_PER_MATCH, program_of
from parity.hlo.program import Program, shaped
from parity.hlo.targets import build
from parity.kernels import CASES
from refimpl.reductions import Compensated, Exact, Pairwise, Sequential, sum

# CI has no time for every pair of kernel and match; `parity hlo --audit` takes them all.
TAKE_A_MATCH = {
    "cuda": ("adam", "sgd", "adagrad", "adagradw", "embedding_bag", "var", "clip_grad_norm"),
    "cuda-2.10": ("adamw", "sgd"),
    "rocm": ("adamw", "rowwise_adagrad", "sum"),
}
OF_GPUS = [case for case in ONE_PER_MATCH if case.kernel in TAKE_A_MATCH.get(case.match, ())]


def assert_clean(program, target):
    module = build(program, target)
    assert [finding for finding in audit(module) if not finding.cleared] == [], target
    return module


def name_of(case):
    return case.name


def test_the_samples_cover_every_kernel_and_match():
    covered = {(case.kernel, case.match) for case in ONE_PER_MATCH}
    assert {(case.kernel, case.match) for case in CASES.values()} <= covered
    assert {match for _, match in covered} == set(MATCHES)


@pytest.mark.full(but=["torch/adamw-*", "fbgemm/table_sgd-*", "torch/sum-*"])
@pytest.mark.parametrize("case", ONE_PER_KERNEL, ids=name_of)
def test_a_kernel_on_every_platform(case):
    program = program_of(case, large=True)
    on_cuda = assert_clean(program, "cuda")
    if build(program, "rocm").stablehlo != on_cuda.stablehlo:
        assert_clean(program, "rocm")
    for platform in ("cpu", "tpu"):
        assert_clean(program, platform)


@pytest.mark.full(but=["*/adamw-*", "cuda/sgd-*", "rocm/sum-*"])
@pytest.mark.parametrize("case", OF_GPUS, ids=name_of)
def test_a_gpu_match_on_its_own_platform(case):
    assert_clean(program_of(case), case.match.partition("-")[0])


@pytest.mark.full(but=["torch/*"])
@pytest.mark.parametrize(
    ("name", "large"),
    [
        ("torch/sgd-float32-plain", False),
        ("torch/adam-float32-all-options", True),
        ("fbgemm/table_adagrad-float32-plain", True),
    ],
)
def test_a_kernel_when_compiled(name, large):
    module = assert_clean(program_of(CASES[name], large), "local")
    if jax.default_backend() == "cpu":
        assert (" conditional(" in module.optimized) == large


@pytest.mark.parametrize(
    ("name", "subnormals"),
    [
        ("torch/sgd-bfloat16-all-options", "flush"),
        ("torch/adagrad-float16-all-options", "flush"),
        ("torch/sgd-float64-sizes", "keep"),
        ("torch/adagrad-float32-all-options", "keep"),
        ("cuda/sum-float32-inductor-persistent", "flush"),
    ],
)
def test_the_other_arithmetics(name, subnormals):
    assert_clean(program_of(CASES[name], subnormals=subnormals), "cuda")


@pytest.mark.parametrize("order", [Compensated(), Exact(), Pairwise(), Sequential()], ids=repr)
def test_the_orders_that_no_case_has(order):
    program = Program("sum", lambda x: sum(x, order=order), (shaped("float32", 100),))
    for platform in ("cuda", "tpu"):
        assert_clean(program, platform)

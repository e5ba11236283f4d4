"""PyTorch's `sum`, `mean`, `var`, `std` and `norm`."""

from parity.kernels.reductions.cases import REDUCTION_CASES
from parity.kernels.reductions.workloads import entries
from parity.kernels.spec import KernelSpec

SPEC = KernelSpec(
    __name__,
    cases=REDUCTION_CASES,
    samples=(
        "torch/sum-float32-special",
        "torch/mean-float32-special",
        "torch/var-float32-special",
        "torch/std-float32-axes",
        "torch/norm-float32-special",
    ),
    benchmarks=tuple(entries()),
)

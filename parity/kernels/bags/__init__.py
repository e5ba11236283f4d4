"""PyTorch's `embedding_bag`, forward and backward."""

from parity.kernels.bags.cases import BAG_CASES
from parity.kernels.bags.workloads import entries
from parity.kernels.spec import KernelSpec

SPEC = KernelSpec(
    __name__,
    cases=BAG_CASES,
    samples=("torch/embedding_bag-float32-weighted",),
    benchmarks=tuple(entries()),
    has_defects=True,
)

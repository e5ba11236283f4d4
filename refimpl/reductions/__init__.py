"""Reductions whose order of additions is an argument. See docs/reductions.md."""

from refimpl.reductions._engine.terms import Terms
from refimpl.reductions.comparison import compare
from refimpl.reductions.exact import Exact
from refimpl.reductions.explicit import Explicit
from refimpl.reductions.functions import mean, norm, std, sum, var
from refimpl.reductions.order import Order
from refimpl.reductions.rocm_tiles import rocm_tile_candidates
from refimpl.reductions.textbook import Compensated, Pairwise, Sequential
from refimpl.reductions.torch_cpu import TorchCPU
from refimpl.reductions.torch_gpu import H100, MI300X, TorchCUDA, TorchROCm
from refimpl.reductions.triton import Triton

__all__ = [
    "H100",
    "MI300X",
    "Compensated",
    "Exact",
    "Explicit",
    "Order",
    "Pairwise",
    "Sequential",
    "Terms",
    "TorchCPU",
    "TorchCUDA",
    "TorchROCm",
    "Triton",
    "compare",
    "mean",
    "norm",
    "rocm_tile_candidates",
    "std",
    "sum",
    "var",
]

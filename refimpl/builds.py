"""The facts in which upstream's builds differ: one record for each `match`."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Build:
    """What a kernel must know of the build whose bits it gives. The defaults are the CPU's."""

    name: str
    """The option `match`. A name without a release stands for torch 2.14.1 and FBGEMM 1.8.0."""

    on_gpu: bool = False

    warp_size: int = 32

    math_library: Literal["glibc", "libdevice", "nearest"] = "glibc"
    """Whose `pow` the kernels call. ROCm's is taken to give the nearest float."""

    hyperparameters_in_double: bool = False
    """Whether fused Adam and SGD compute in doubles wherever a hyperparameter takes part."""

    contracts_unevenly: bool = False
    """Whether fused Adam and SGD have other FMAs for some of the four elements of a thread."""

    adagrad_contracts_unevenly: bool = False

    has_unfused_rules: bool = True
    """Whether `fused=False` is reproduced."""

    adds_adjacent_lanes_first: bool = False
    """Whether FBGEMM sums a warp by neighbouring pairs, and not by halves."""

    shared_memory_bytes: int = 144 << 10
    """How much of a block's shared memory FBGEMM's backward pass allows itself."""

    shrinks_blocks_for_long_bags: bool = False
    """Whether that pass has a quarter of the threads once bags average two ids."""

    narrow_dot_rounds_first_term: bool = False
    """Whether the per-sample weights' gradient has other FMAs if a warp spans every table's row."""

    def __repr__(self) -> str:
        return f"Build({self.name!r})"


CPU = Build(name="cpu")
CUDA = Build(
    name="cuda",
    on_gpu=True,
    math_library="libdevice",
    contracts_unevenly=True,
    adagrad_contracts_unevenly=True,
    narrow_dot_rounds_first_term=True,
)
CUDA_2_10 = dataclasses.replace(
    CUDA,
    name="cuda-2.10",
    hyperparameters_in_double=True,
    contracts_unevenly=False,
    has_unfused_rules=False,
)
ROCM = Build(
    name="rocm",
    on_gpu=True,
    warp_size=64,
    math_library="nearest",
    adds_adjacent_lanes_first=True,
    shared_memory_bytes=64 << 10,
    shrinks_blocks_for_long_bags=True,
)

BUILDS = {build.name: build for build in (CPU, CUDA, CUDA_2_10, ROCM)}


def build_of(match: str) -> Build:
    """The meaning of the option `match`."""
    if not isinstance(match, str) or match not in BUILDS:
        raise ValueError(f"match must be one of {', '.join(map(repr, BUILDS))}; got {match!r}")
    return BUILDS[match]

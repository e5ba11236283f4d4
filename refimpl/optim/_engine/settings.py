"""The options that optimizers share, checked and resolved for each leaf."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from refimpl.arguments import float_dtype, keeps_subnormals
from refimpl.arith import Precision
from refimpl.builds import Build, build_of
from refimpl.optim._engine.leaves import Leaves
from refimpl.optim._engine.rule import Layout


class LeafSettings(NamedTuple):
    precision: Precision
    decays: bool
    layout: Layout


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """See "Options of all optimizers" in docs/optimizers.md."""

    match: str
    opmath: DTypeLike | None
    state_dtype: DTypeLike | None
    subnormals: str
    fused: bool = True
    mask: Any = None
    layout: Any = None
    foreach: bool | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        build_of(self.match)
        # The default is no number, since optax.inject_hyperparams would make an array of it.
        if self.threads is not None and (type(self.threads) is not int or self.threads < 1):
            raise ValueError(f"threads must be a positive integer, got {self.threads!r}")
        if self.fused and self.foreach:
            raise ValueError("foreach=True needs fused=False")
        keeps_subnormals(self.subnormals)
        float_dtype("opmath", self.opmath)
        float_dtype("state_dtype", self.state_dtype)
        if not self.fused:
            self._check_unfused()

    @property
    def build(self) -> Build:
        """The record of `match`."""
        return build_of(self.match)

    def _check_unfused(self) -> None:
        for name in ("opmath", "state_dtype"):
            if getattr(self, name) is not None:
                raise ValueError(
                    f"{name} needs fused=True: otherwise every operation rounds to the "
                    "parameter's dtype"
                )
        if not self.build.has_unfused_rules:
            raise ValueError(f"fused=False is not reproduced for match={str(self.match)!r}")
        if self.build.on_gpu and not (self.foreach is None or self.foreach):
            raise ValueError(
                f"foreach=False is not reproduced for match={str(self.match)!r}: "
                "only PyTorch's default there, foreach, is"
            )

    def state_dtype_for_init(self) -> np.dtype | None:
        """`state_dtype`, if JAX can store it."""
        dtype = float_dtype("state_dtype", self.state_dtype)
        if dtype is not None and jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ValueError("state_dtype=float64 needs jax_enable_x64 (opmath=float64 does not)")
        return dtype

    def for_leaves(self, leaves: Leaves) -> list[LeafSettings]:
        """The settings of each leaf."""
        masks = leaves.spread("mask", self.mask)
        layouts = leaves.spread("layout", self.layout, is_value=is_int_sequence)
        return [
            LeafSettings(
                self.precision(name, param.dtype),
                _decays(name, mask),
                _layout(name, layout, param.ndim),
            )
            for name, param, mask, layout in zip(
                leaves.names, leaves.arrays, masks, layouts, strict=True
            )
        ]

    def precision(self, name: str, storage: np.dtype) -> Precision:
        """The working precision for an array of this dtype."""
        dtype = float_dtype("opmath", self.opmath)
        if dtype is None:
            return Precision.of(storage, self.subnormals == "keep")
        if dtype.itemsize < 4 and dtype != storage:
            raise ValueError(
                f"opmath={dtype} does not suit {name}, which is {storage}: "
                "choose float64, float32 or the parameter's own dtype"
            )
        return Precision(dtype, self.subnormals == "keep")


def is_int_sequence(node: Any) -> bool:
    """Whether a node of an option's tree is one value: axes or ids."""
    return type(node) in (tuple, list) and all(type(item) is int for item in node)


def _decays(name: str, mask: Any) -> bool:
    if isinstance(mask, jax.core.Tracer) or jnp.ndim(True if mask is None else mask):
        raise ValueError(f"mask of {name} must be True or False, known before jit")
    return mask is None or bool(mask)


def _layout(name: str, layout: Any, ndim: int) -> Layout:
    if layout is None:
        return None
    if not is_int_sequence(layout) or sorted(layout) != list(range(ndim)):
        raise ValueError(f"layout of {name} must be a permutation of its {ndim} axes, got {layout}")
    return tuple(layout)

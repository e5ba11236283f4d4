"""Where a device's part of a leaf lies in the whole tensor, inside `shard_map`."""

import dataclasses

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from refimpl.optim._engine.leaves import Leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """A part of a tensor, with its first index along each axis that is split."""

    starts: dict[int, Array]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    whole: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def index(self, axis: int, dtype: DTypeLike) -> Array:
        """Each element's index along an axis of the whole."""
        index = lax.broadcasted_iota(dtype, self.shape, axis)
        return index + self.starts[axis].astype(dtype) if axis in self.starts else index


def mesh_axes(leaves: Leaves, specs: object) -> list[dict[int, tuple[str, ...]]]:
    """For each leaf, from the per-step keyword `specs`, the mesh axes that split each axis."""
    manual, found = jax.sharding.get_abstract_mesh().manual_axes, []
    spread = leaves.spread("specs", specs, is_value=lambda x: isinstance(x, PartitionSpec))
    for name, leaf, spec in zip(leaves.names, leaves.arrays, spread, strict=True):
        spec = PartitionSpec() if spec is None else spec
        if not isinstance(spec, PartitionSpec) or len(spec) > leaf.ndim:
            raise ValueError(
                f"specs of {name} must be a PartitionSpec of at most {leaf.ndim} axes, got {spec!r}"
            )
        axes = {i: (x,) if isinstance(x, str) else x for i, x in enumerate(spec) if x}
        if unknown := [x for names in axes.values() for x in names if x not in manual]:
            raise ValueError(
                f"specs of {name} names {unknown[0]!r}, but no shard_map maps over it; "
                "outside shard_map, sharded arrays need no specs"
            )
        found.append(axes)
    return found


def shard_of(part: Array, axes: dict[int, tuple[str, ...]]) -> Shard | None:
    """`None` if the part is the whole."""
    if not axes:
        return None
    whole = tuple(n * lax.axis_size(axes[i]) if i in axes else n for i, n in enumerate(part.shape))
    starts = {i: lax.axis_index(names) * part.shape[i] for i, names in axes.items()}
    return Shard(starts, part.shape, whole)


def gathered(part: Array, axes: dict[int, tuple[str, ...]]) -> Array:
    """The whole tensor."""
    for axis, names in axes.items():
        part = lax.all_gather(part, names, axis=axis, tiled=True, to="invarying")
    return part


def peaks(slots: dict[str, Array], names: tuple[str, ...]) -> dict[str, Array]:
    """The largest value of each slot that has rows, on any device."""
    return {name: lax.pmax(x.max(initial=0), names) for name, x in slots.items() if x.ndim}

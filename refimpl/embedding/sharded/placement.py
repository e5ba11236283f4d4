"""Which shard holds each row of sharded tables, and how tables get there and back."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from refimpl.arith import casts
from refimpl.arith.xla.meshes import whole
from refimpl.embedding import ids
from refimpl.embedding.duplicates import UNUSED
from refimpl.embedding.tables.layout import Layout

SPLIT, COPIED = True, False


class _Place(NamedTuple):
    """Row `r` of a table is in shard `owner + r // share`, at `offset + r % share`."""

    owner: int
    share: int
    offset: int


@dataclasses.dataclass(frozen=True)
class Placement:
    """A block is `(shards, rows of a shard, ...)`, and each device holds adjacent shards.

    So what is stored depends on the number of shards, and not on that of devices. A shard has
    its share of each row-wise table, and then its own tables, all in order.

    Attributes:
        owners: Each table's shard, or `None` if it is split by rows.
    """

    layout: Layout
    owners: tuple[int | None, ...]
    shards: int
    mesh: Mesh
    axes: tuple[str, ...]

    @property
    def devices(self) -> int:
        """How many divide the shards among them."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @functools.cached_property
    def _places(self) -> dict[int, _Place]:
        places = {}
        for block in self.layout.blocks:
            filled = np.zeros(self.shards, np.int64)
            for table in sorted(block, key=lambda table: self.owners[table] is not None):
                owner, rows = self.owners[table], self.layout.specs[table][0]
                share = rows if owner is not None else -(-rows // self.shards)
                places[table] = _Place(owner or 0, share, int(filled[owner or 0]))
                filled[slice(None) if owner is None else owner] += share
        return places

    def height(self, block: int) -> int:
        """The rows of a block in each shard, padding included."""
        places = (self._places[table] for table in self.layout.blocks[block])
        return max(place.offset + place.share for place in places)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of each block's weights."""
        return [
            (self.shards, self.height(block), dim)
            for block, (_, dim) in enumerate(self.layout.shapes)
        ]

    def locate(self, rows: Array) -> tuple[Array, Array]:
        """For row numbers, the device that has each, and its index in that device's block."""
        blocks = self.layout.blocks
        facts = [
            (self.layout.rows_of([table]).start, self.height(block), *self._places[table])
            for block in range(len(blocks))
            for table in blocks[block]
        ]
        columns = jnp.array(facts, jnp.int32).T
        which = jnp.searchsorted(columns[0], rows, side="right") - 1
        first, height, owner, share, offset = columns[:, which]
        shard, within = owner + (rows - first) // share, offset + (rows - first) % share
        device, nth = jnp.divmod(shard, self.shards // self.devices)
        return jnp.where(rows == UNUSED, self.devices, device), nth * height + within

    def sharding(self, is_split: bool) -> NamedSharding:
        """Along the first axis, or a copy on each device."""
        return NamedSharding(self.mesh, PartitionSpec(self.axes) if is_split else PartitionSpec())

    def on_each_device(self, function: Callable[..., Any], given: Any, results: Any) -> Any:
        """`shard_map`, with prefix trees of `SPLIT` and `COPIED` in the place of specs."""
        specs = jax.tree.map(lambda is_split: self.sharding(is_split).spec, (given, results))
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=specs[0], out_specs=specs[1], check_vma=False
        )
        return lambda *arguments: mapped(*self.put(arguments, given))

    def put(self, tree: Any, is_split: Any) -> Any:
        """`tree` on the mesh, as a prefix tree of `SPLIT` and `COPIED` says."""
        return jax.tree.map(lambda flag, x: jax.device_put(x, self.sharding(flag)), is_split, tree)

    def stack(self, arrays: Sequence[Any]) -> tuple[Array, ...]:
        """An array for each block, from one for each table."""
        spread = [self._spread(table, array) for table, array in enumerate(arrays)]
        return tuple(
            _assembled(self, block, [spread[table] for table in tables])
            for block, tables in enumerate(self.layout.blocks)
        )

    def unstack(self, stacked: Sequence[Array]) -> list[Array]:
        """The inverse of `stack`. A table is split by rows, if the devices divide them evenly."""
        blocks = {t: x for ts, x in zip(self.layout.blocks, stacked, strict=True) for t in ts}
        return [_extracted(self, table, blocks[table]) for table in range(len(blocks))]

    def _spread(self, table: int, array: Any) -> Array:
        """Padded, and split evenly. Of a NumPy array, a process reads only its own rows."""
        length = -(-len(array) // self.shards) * self.shards
        if isinstance(array, Array):
            is_even = length == len(array)
            return self.put(array, SPLIT) if is_even else _padded(self, length, array)

        def part(index: Any) -> np.ndarray:
            rows = array[index[0]]
            return np.pad(rows, _after(len(range(length)[index[0]]) - len(rows), array.ndim))

        return jax.make_array_from_callback((length, *array.shape[1:]), self.sharding(SPLIT), part)


def checked_placement(
    layout: Layout, placement: Any, shards: int | None, mesh: Mesh, axis: Any
) -> Placement:
    """From the options of `ShardedTableBatchedEmbedding`."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    axes = mesh.axis_names if axis is None else (axis,) if isinstance(axis, str) else tuple(axis)
    if not axes or not set(axes) <= set(mesh.axis_names):
        raise ValueError(f"axis must name some of the mesh's axes {mesh.axis_names}, got {axis!r}")
    devices = math.prod(mesh.shape[name] for name in axes)
    shards = devices if shards is None else operator.index(shards)
    if shards < 1 or shards % devices:
        raise ValueError(f"shards must be a multiple of the {devices} devices, got {shards}")
    result = Placement(layout, _owners(layout, placement, shards), shards, mesh, axes)
    if (padded := max(shape[0] * shape[1] for shape in result.shapes)) >= ids.LARGEST:
        raise ValueError(f"with padding, the shards have {padded} rows; the limit is 2**31 - 2")
    return result


def _owners(layout: Layout, placement: Any, shards: int) -> tuple[int | None, ...]:
    count = len(layout.specs)
    choices = [placement] * count if np.ndim(placement) == 0 else list(placement)
    if len(choices) != count or any(x not in ("row", "table", *range(shards)) for x in choices):
        raise ValueError(
            f"placement must be 'row', 'table' or a shard from 0 to {shards - 1}, or a list with "
            f"one of these for each of the {count} tables; got {placement!r}"
        )
    owners: dict[int, int] = {}
    for block in layout.blocks:
        load = np.zeros(shards, np.int64)
        # Stored states depend on this: chosen shards first, then the tallest into the emptiest.
        for table in sorted(block, key=lambda t: (choices[t] == "table", -layout.specs[t][0])):
            if choices[table] != "row":
                owners[table] = int(load.argmin() if choices[table] == "table" else choices[table])
                load[owners[table]] += layout.specs[table][0]
    return tuple(map(owners.get, range(count)))


def _after(rows: int, ndim: int) -> list[tuple[int, int]]:
    return [(0, rows)] + [(0, 0)] * (ndim - 1)


def as_integers(move: Callable[[Array], Array], x: Array) -> Array:
    """Move bits: on their way, XLA may widen a half type or flush a subnormal."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return move(x)
    return casts.from_bits(move(casts.to_bits(x)), x.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _padded(placement: Placement, length: int, array: Array) -> Array:
    pad = functools.partial(jnp.pad, pad_width=_after(length - len(array), array.ndim))
    return placement.put(as_integers(pad, whole(array)), SPLIT)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _assembled(placement: Placement, block: int, spread: list[Array]) -> Array:
    held = placement.shards // placement.devices

    def assemble(parts: list[Array]) -> Array:
        bits = [casts.to_bits(part) for part in parts]
        result = jnp.zeros((held, placement.height(block), *bits[0].shape[1:]), bits[0].dtype)
        shards = lax.axis_index(placement.axes) * held + jnp.arange(held, dtype=jnp.int32)
        for table, part in zip(placement.layout.blocks[block], bits, strict=True):
            owner, share, offset = placement._places[table]
            rows = slice(offset, offset + share)
            if placement.owners[table] is None:
                part = part.reshape(held, share, *part.shape[1:])
            else:
                # One table at a time: each passes through every device.
                part, result = lax.optimization_barrier((part, result))
                part = lax.all_gather(part, placement.axes, tiled=True)[None, :share]
                is_owner = jnp.expand_dims(shards == owner, range(1, result.ndim))
                part = jnp.where(is_owner, part, result[:, rows])
            result = result.at[:, rows].set(part)
        return casts.from_bits(result, parts[0].dtype)

    return placement.on_each_device(assemble, (SPLIT,), SPLIT)(spread)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _extracted(placement: Placement, table: int, block: Array) -> Array:
    (owner, share, offset), rows = placement._places[table], placement.layout.specs[table][0]
    held, axes = placement.shards // placement.devices, placement.axes
    is_row_wise = placement.owners[table] is None
    is_even = rows % (placement.shards if is_row_wise else placement.devices) == 0

    def extract(block: Array) -> Array:
        part = block[:, offset : offset + share]
        if is_row_wise:
            part = part.reshape(-1, *part.shape[2:])
            return part if is_even else lax.all_gather(part, axes, tiled=True)[:rows]
        part = jnp.where(lax.axis_index(axes) == owner // held, part[owner % held], 0)
        return lax.psum_scatter(part, axes, tiled=True) if is_even else lax.psum(part, axes)

    return placement.on_each_device(functools.partial(as_integers, extract), (SPLIT,), is_even)(
        block
    )

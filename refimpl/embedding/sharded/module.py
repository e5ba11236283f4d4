"""Table-batched embeddings on a mesh of devices: their arguments."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from refimpl.embedding import ids
from refimpl.embedding.sharded import exchange
from refimpl.embedding.sharded.exchange import Plan, halves
from refimpl.embedding.sharded.placement import COPIED, SPLIT, Placement, checked_placement
from refimpl.embedding.sharded.ranks import join, repeated
from refimpl.embedding.tables import bounds
from refimpl.embedding.tables.arguments import BatchSizes, checked_batch, checked_sizes
from refimpl.embedding.tables.config import Config, TableState
from refimpl.embedding.tables.layout import Batch
from refimpl.embedding.tables.module import Inputs, TableBatchedEmbedding
from refimpl.optim._engine.rule import Slots


class ShardedTableBatchedEmbedding(TableBatchedEmbedding):
    """`TableBatchedEmbedding` with tables and batch split among devices, and the same bits.

    `indices`, `offsets` and `per_sample_weights` gain a first axis of ranks, a multiple of the
    devices: each row is a batch of its own. The output has one rank's rows after another's.
    docs/sharding.md has the details.

    Args:
        axis: The mesh axes that split tables and batch. By default, all.
        placement: `"row"` splits a table by rows; `"table"` puts it whole into the emptiest
            shard, and a number into that shard. One choice for all tables, or one for each.
        shards: By default one for each device. A state fits any number of devices that
            divides this.
        options: Those of `TableBatchedEmbedding`.

    Example:
        >>> import jax, jax.numpy as jnp, refimpl
        >>> mesh = jax.make_mesh((1,), ("x",))
        >>> tbe = refimpl.ShardedTableBatchedEmbedding([(3, 1)], mesh=mesh, shards=2)
        >>> state = tbe.init([jnp.array([[1.0], [5.0], [9.0]])])
        >>> tbe.lookup(state, [[0, 1], [2, 0]], [[0, 2], [0, 1]]).tolist()
        [[6.0], [9.0]]
    """

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int]],
        *,
        mesh: Mesh,
        axis: str | Sequence[str] | None = None,
        placement: str | Sequence[str | int] = "row",
        shards: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(embedding_specs, **options)
        self._storage: Placement = checked_placement(self._layout, placement, shards, mesh, axis)

    def abstract_state(self, dtype: DTypeLike = jnp.float32) -> TableState:
        """The shapes, dtypes and shardings of the state, for Orbax to restore into."""
        tables = [jax.ShapeDtypeStruct(spec, dtype) for spec in self._layout.specs]
        state = jax.eval_shape(self.init, tables)
        return jax.tree.map(
            lambda is_split, x: x.update(sharding=self._storage.sharding(is_split)),
            jax.tree.broadcast(halves(state), state),
            state,
        )

    def check_bounds(
        self, indices: ArrayLike, offsets: ArrayLike, batch_sizes: BatchSizes = None
    ) -> bounds.BoundsReport:
        """Count `bad_ids` and `bad_offsets` of all ranks, in any bounds mode, also under `jit`."""
        return _count_bad(self._storage, *self._batch(indices, offsets, batch_sizes))

    def _fresh_slots(self, blocks: tuple[Array, ...]) -> tuple[tuple[Slots, ...], Slots]:
        def of_each_shard(blocks: tuple[Array, ...]) -> Any:
            fresh = jax.vmap(
                super(ShardedTableBatchedEmbedding, self)._fresh_slots, out_axes=(0, None)
            )
            return fresh(blocks)

        return jax.jit(self._storage.on_each_device(of_each_shard, (SPLIT,), (SPLIT, COPIED)))(
            blocks
        )

    def _placed(self, state: TableState) -> TableState:
        return self._storage.put(state, halves(state))

    def _batch(self, indices: Any, offsets: Any, sizes: BatchSizes) -> tuple[Batch, Array, Array]:
        indices, offsets = ids.as_int32("indices", indices), ids.as_int32("offsets", offsets)
        devices = self._storage.devices
        ranks = len(indices) if indices.ndim == offsets.ndim == 2 else 0
        if not ranks or ranks != len(offsets) or ranks % devices:
            raise ValueError(
                "indices and offsets must be 2-D, with a row for each rank, and the ranks a "
                f"multiple of the {devices} devices; got {indices.shape} and {offsets.shape}"
            )
        if sizes is not None:
            sizes = checked_sizes(sizes, len(self._layout.features))
            if any(row != row[:1] * ranks for row in sizes):
                raise ValueError(
                    f"batch_sizes must give a feature the same count on each of the {ranks} ranks "
                    f"(pad with empty bags), got {sizes}"
                )
            sizes = [row[:1] for row in sizes]
        indices, offsets = self._storage.put((indices, offsets), SPLIT)
        return checked_batch(self._layout, self._pooling, offsets.shape[1], sizes), indices, offsets

    def _report(self, batch: Batch, indices: Array, offsets: Array) -> None:
        bad, flat, joined = _for_report(self._storage, batch, indices, offsets)
        ids.require(bad, flat, ids.offsets_problem(indices.shape[1]))
        bounds.report(repeated(batch, len(indices)), self._bounds_check, *joined)

    def _output_shape(self, inputs: Inputs) -> tuple[int, ...]:
        rows, *columns = super()._output_shape(inputs)
        return len(inputs.indices) * rows, *columns

    def _lookup(self, state: TableState, inputs: Inputs, decay: Any) -> Array:
        config, indices, offsets, scales = inputs
        scales = self._storage.put(scales, SPLIT)
        return exchange.lookup(
            self._plan(config), len(indices), state, decay, indices, offsets, scales
        )

    def _step(
        self, state: TableState, inputs: Inputs, gradient: Array, *options: Any
    ) -> TableState:
        batch = self._storage.put((gradient, *inputs[1:]), SPLIT)
        return exchange.step(self._plan(inputs.config), self._optimizer.rule, state, batch, options)

    def _plan(self, config: Config) -> Plan:
        return Plan(
            config._replace(batch_axes=self._storage.axes), self._storage, self._bounds_check
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _for_report(placement: Placement, batch: Batch, indices: Array, offsets: Array) -> Any:
    """Copies that every process can read. Under `jit`, XLA drops them unless they are checked."""

    def copies(indices: Array, offsets: Array) -> Any:
        bad = jax.vmap(ids.bad_offsets, (0, None))(offsets, indices.shape[1])
        return bad.ravel(), offsets.ravel(), join(batch, indices, offsets)[:2]

    return placement.on_each_device(copies, (COPIED, COPIED), COPIED)(indices, offsets)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _count_bad(placement: Placement, batch: Batch, indices: Array, offsets: Array) -> Any:
    def count(indices: Array, offsets: Array) -> Any:
        counts = jax.vmap(functools.partial(bounds.count_bad, batch))(indices, offsets)
        return jax.tree.map(lambda x: jax.lax.psum(x.sum(dtype=jnp.int32), placement.axes), counts)

    return placement.on_each_device(count, (SPLIT, SPLIT), COPIED)(indices, offsets)

"""Table-batched embeddings as an NNX module."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from refimpl.arith import casts
from refimpl.embedding import ids, tables
from refimpl.embedding.sharded import ShardedTableBatchedEmbedding
from refimpl.embedding.sharded.placement import SPLIT
from refimpl.embedding.tables.arguments import checked_sizes
from refimpl.embedding.tables.bounds import refused_ids
from refimpl.embedding.tables.config import TableState
from refimpl.nn.sparse_gradient import GradientSlot, Sparse, decoded, encoded, tapped

_DAMAGED = (
    "the tables' gradient must come unchanged from one lookup to refimpl.nn.Optimizer: "
    "do not add, average or scale it, and keep its GradientSlot from penalties and other optimizers"
)


class TableVariable(nnx.Variable):
    """An array of the tables or of their optimizer's state. It is no `nnx.Param`."""


class TableBatchedEmbedding(nnx.Module):
    """Tables that `nnx.grad` and `refimpl.nn.Optimizer` train with their own fused optimizer.

    Their gradient has the size of a batch, so the module is told the largest batch that it will
    train on. Smaller ones change no bit, and evaluation takes any. See docs/flax.md.

    Args:
        tbe: A `refimpl.TableBatchedEmbedding` or `ShardedTableBatchedEmbedding`.
        state: What its `init` gave. Or pass `rngs`, for rows drawn as TorchRec does: uniformly
            within `±1 / sqrt(rows)`.
        batch_size: The most samples of one rank; or FBGEMM's `batch_sizes`, which are then fixed.
        max_ids: The most ids of one rank, padding included.
        ranks: Of sharded tables' batches. By default one for each shard.
        weighted: Whether lookups have `per_sample_weights`.

    Example:
        >>> import jax.numpy as jnp, refimpl
        >>> from flax import nnx
        >>> tbe = refimpl.TableBatchedEmbedding([(2, 1)], optimizer=refimpl.sgd(0.5))
        >>> state = tbe.init([jnp.ones((2, 1))])
        >>> model = refimpl.nn.TableBatchedEmbedding(tbe, state, batch_size=4, max_ids=8)
        >>> optimizer = refimpl.nn.Optimizer(model, refimpl.adamw(), wrt=nnx.Param)
        >>> _ = optimizer.update(model, nnx.grad(lambda m: m([1], [0, 1]).sum())(model))
        >>> tbe.weights(model.state)[0].tolist()
        [[1.0], [0.5]]
    """

    def __init__(
        self,
        tbe: tables.TableBatchedEmbedding,
        state: TableState | None = None,
        *,
        batch_size: int | Sequence[Sequence[int]],
        max_ids: int,
        ranks: int | None = None,
        weighted: bool = False,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if not isinstance(tbe, tables.TableBatchedEmbedding):
            raise TypeError(f"tbe must be a refimpl.TableBatchedEmbedding, got {tbe!r}")
        if state is None and rngs is not None:
            state = jax.jit(_drawn, static_argnums=(0, 1))(tbe, param_dtype, rngs.params())
        elif state is None:
            raise ValueError("pass the state that tbe.init gave, or rngs for new tables")
        tbe._check_state(state)
        self.tbe, self.weighted, self.batch_sizes = tbe, weighted, None
        if isinstance(batch_size, Iterable):
            self.batch_sizes = checked_sizes(batch_size, len(tbe._layout.features))
        elif operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be positive, got {batch_size}")
        if operator.index(max_ids) < 1:
            raise ValueError(f"max_ids must be positive, got {max_ids}")
        self.tables = nnx.data(jax.tree.map(TableVariable, state))
        slots = self._empty_slots(batch_size, max_ids, ranks)
        self.slots = nnx.data({name: GradientSlot(x) for name, x in slots.items()})

    @property
    def state(self) -> TableState:
        """For `tbe.weights` and `tbe.optimizer_state`."""
        return nnx.as_pure(self.tables)

    def __call__(
        self,
        indices: ArrayLike,
        offsets: ArrayLike,
        per_sample_weights: ArrayLike | None = None,
        **per_step: Any,
    ) -> Array:
        """`tbe.lookup`, with its keywords such as `iteration`. Call it once for each update."""
        if self.weighted != (per_sample_weights is not None):
            raise ValueError("per_sample_weights must be given if, and only if, weighted=True")
        out = self.tbe.lookup(
            self.state, indices, offsets, per_sample_weights, self.batch_sizes, **per_step
        )
        slots = nnx.as_pure(self.slots)
        is_damaged = jnp.any(jax.lax.stop_gradient(slots["checksum"]) != 0)
        ids.require_not(is_damaged, _DAMAGED)

        indices, offsets = ids.as_int32("indices", indices), ids.as_int32("offsets", offsets)
        is_refused = self._is_refused(indices, offsets)
        indices, offsets = self._by_rank(indices), self._by_rank(offsets)
        ends = offsets[:, 1:].reshape(len(offsets), slots["offsets"].shape[1], -1)
        ends = jnp.where(is_refused | is_damaged, -1, ends)
        scales = None
        if per_sample_weights is not None:
            scales = casts.promote_half(self._by_rank(jnp.asarray(per_sample_weights)))
            if scales.dtype != jnp.float32:
                raise TypeError(f"per_sample_weights must be at most float32, got {scales.dtype}")
        return tapped(out, slots, Sparse(None, indices, ends, scales))

    def _is_refused(self, indices: Array, offsets: Array) -> Array:
        """Whether the lookup gave NaN for this batch, under the tables' `bounds_check`."""
        # An id that the mode would tolerate anywhere becomes 0, which every table has.
        is_fatal = refused_ids(self.tbe._bounds_check, indices, jnp.ones_like(indices, bool))
        report = self.tbe.check_bounds(jnp.where(is_fatal, indices, 0), offsets, self.batch_sizes)
        return (report.bad_ids > 0) | (report.bad_offsets > 0)

    def _is_damaged(self, gradient: dict[str, Array]) -> Array:
        _, is_intact, is_unused = decoded(gradient)
        ids.require_not(is_damaged := ~(is_intact | is_unused), _DAMAGED)
        return is_damaged

    def _step(self, gradient: dict[str, Array], skip: Array | None, **per_step: Any) -> None:
        """The fused step, from the gradient of `slots`."""
        (grad_out, indices, ends, scales), is_intact, is_unused = decoded(gradient)
        is_idle = ~is_intact if skip is None else ~is_intact | skip
        offsets = jnp.pad(jnp.where(is_idle, 0, ends).reshape(len(ends), -1), ((0, 0), (1, 0)))
        batch = indices, offsets, scales
        if not self._is_sharded:
            batch = jax.tree.map(lambda x: x[0], batch)
        shape = (-1,) if self.batch_sizes else (-1, grad_out.shape[2])
        grad_out = casts.narrow(grad_out, self.tbe._output_dtype, keep_subnormals=True)

        old = self.state
        new = self.tbe.step(old, grad_out.reshape(shape), *batch, self.batch_sizes, **per_step)
        counters = {
            name: jax.tree.map(
                lambda a, b: jnp.where(is_idle, a, b), getattr(old, name), getattr(new, name)
            )
            for name in ("count", "iter", "shared")
        }
        new = dataclasses.replace(new, **counters)
        variables = jax.tree.leaves(self.tables, is_leaf=lambda x: isinstance(x, nnx.Variable))
        for variable, value in zip(variables, jax.tree.leaves(new), strict=True):
            variable.set_value(value)
        # Under jit nothing can raise, so the next lookup is NaN.
        self.slots["checksum"][...] += (~(is_intact | is_unused)).astype(jnp.float32)

    @property
    def _is_sharded(self) -> bool:
        return isinstance(self.tbe, ShardedTableBatchedEmbedding)

    def _by_rank(self, x: Array) -> Array:
        """With a first axis of ranks, which is split as that of the slots is."""
        return self.tbe._storage.put(x, SPLIT) if self._is_sharded else x[None]

    def _empty_slots(self, batch_size: Any, max_ids: int, ranks: int | None) -> dict[str, Array]:
        if ranks is not None and not self._is_sharded:
            raise ValueError("ranks needs a ShardedTableBatchedEmbedding")
        ranks = ranks or (self.tbe._storage.shards if self._is_sharded else 1)
        features, samples = len(self.tbe._layout.features), batch_size
        if self.batch_sizes:
            features, samples = 1, sum(map(sum, self.batch_sizes)) // ranks

        def example() -> dict[str, Array]:
            indices = jnp.zeros((ranks, max_ids), jnp.int32)
            batch = indices, jnp.zeros((ranks, features * samples + 1), jnp.int32)
            batch = batch if self._is_sharded else jax.tree.map(lambda x: x[0], batch)
            out = self.tbe.lookup(self.state, batch[0], batch[1], None, self.batch_sizes)
            width = 1 if self.batch_sizes else out.shape[1]
            ends = jnp.zeros((ranks, features, samples), jnp.int32)
            scales = indices.astype(jnp.float32) if self.weighted else None
            rows = out.astype(jnp.float32).reshape(ranks, -1, width)
            return encoded(Sparse(rows, indices, ends, scales))

        slots = {name: jnp.zeros(x.shape, x.dtype) for name, x in jax.eval_shape(example).items()}
        return self.tbe._storage.put(slots, SPLIT) if self._is_sharded else slots


def _drawn(tbe: tables.TableBatchedEmbedding, dtype: DTypeLike, key: Array) -> TableState:
    def table(key: Array, spec: tuple[int, int]) -> Array:
        bound = spec[0] ** -0.5
        return jax.random.uniform(key, spec, jnp.float32, -bound, bound).astype(dtype)

    specs = tbe._layout.specs
    return tbe.init(list(map(table, jax.random.split(key, len(specs)), specs)))

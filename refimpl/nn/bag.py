"""`torch.nn.EmbeddingBag` as an NNX module, and as a function for Linen."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from refimpl.arguments import keeps_subnormals
from refimpl.arith import Precision
from refimpl.arith.xla.meshes import whole
from refimpl.embedding import ids
from refimpl.embedding.bag import function
from refimpl.embedding.bag.renorm import checked_weight, renorm
from refimpl.nn.bad_batches import bags_weight, reporting

_STANDARD_NORMAL = nnx.initializers.normal(1.0)


def embedding_bag(
    input: ArrayLike,
    weight: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    include_last_offset: bool = False,
    **options: Any,
) -> Array:
    """`refimpl.embedding_bag` for a Linen module: `TrainState` skips the step of a bad batch.

    The gradient of `weight` is then infinite, where that of `refimpl.embedding_bag` is zero.
    """
    table = checked_weight(weight)
    is_bad, _ = _ids_in_use(input, offsets, include_last_offset, len(table))
    return function.embedding_bag(
        input, reporting(table, is_bad), offsets, include_last_offset=include_last_offset, **options
    )


def _ids_in_use(input: Any, offsets: Any, has_last_offset: bool, rows: int) -> tuple[Array, Array]:
    """Whether the batch is bad, and the ids that it looks up, of which a bad one has none."""
    indices = whole(ids.as_int32("input", input))
    bounds = function._bounds(indices, offsets, has_last_offset)
    is_bad, _, in_use = function._checked_bounds(rows, indices.ravel(), bounds)
    return is_bad, in_use


class EmbeddingBag(nnx.Module):
    """`torch.nn.EmbeddingBag`, whose `weight` is an ordinary parameter with a dense gradient.

    The options are those of `refimpl.embedding_bag`. As in PyTorch, `max_norm` changes `weight`,
    and the row `padding_idx` starts as zeros.

    Example:
        >>> import jax.numpy as jnp, refimpl
        >>> bag = refimpl.nn.EmbeddingBag.from_pretrained(jnp.array([[1.0], [5.0]]), mode="sum")
        >>> bag([0, 1, 1], [0, 2]).tolist()
        [[6.0], [5.0]]
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        gradient_order: str = "torch",
        match: str = "cpu",
        subnormals: str = "flush",
        param_dtype: DTypeLike = jnp.float32,
        weight_init: nnx.Initializer = _STANDARD_NORMAL,
        rngs: nnx.Rngs,
    ) -> None:
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.gradient_order = mode, gradient_order
        self.include_last_offset, self.padding_idx = include_last_offset, padding_idx
        self.match, self.subnormals = match, subnormals
        weight = weight_init(rngs.params(), (num_embeddings, embedding_dim), param_dtype)
        # A bad option is refused here, and not at the first call.
        jax.eval_shape(self._pooled, jax.ShapeDtypeStruct((1, 1), jnp.int32), weight)
        self.weight = bags_weight(weight if padding_idx is None else weight.at[padding_idx].set(0))

    @classmethod
    def from_pretrained(cls, embeddings: ArrayLike, **options: Any) -> Self:
        """With a copy of these rows as `weight`. Unlike PyTorch's, it is not frozen."""
        weight = checked_weight(embeddings)
        bag = nnx.eval_shape(lambda: cls(*weight.shape, **options, rngs=nnx.Rngs(0)))
        bag.weight = bags_weight(jnp.array(weight))
        return bag

    def __call__(
        self,
        input: ArrayLike,
        offsets: ArrayLike | None = None,
        per_sample_weights: ArrayLike | None = None,
    ) -> Array:
        """The pooled rows, as `(bags, embedding_dim)`."""
        weight = self.weight[...]
        out = self._pooled(input, weight, offsets, per_sample_weights)
        if self.max_norm is not None:
            _, rows = _ids_in_use(input, offsets, self.include_last_offset, len(weight))
            precision = Precision.of(weight.dtype, keeps_subnormals(self.subnormals))
            limit = float(self.max_norm), float(self.norm_type)
            self.weight[...] = renorm(weight, rows, *limit, precision, self.match)
        return out

    def _pooled(self, input: Any, weight: Array, offsets: Any = None, scales: Any = None) -> Array:
        return embedding_bag(
            input, weight, offsets, max_norm=self.max_norm, norm_type=self.norm_type,
            scale_grad_by_freq=self.scale_grad_by_freq, mode=self.mode, sparse=self.sparse,
            per_sample_weights=scales, include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
            gradient_order=self.gradient_order, match=self.match, subnormals=self.subnormals,
        )  # fmt: skip

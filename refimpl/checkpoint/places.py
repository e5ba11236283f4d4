"""Where each entry of a model's `state_dict()` stands in a pytree, and with which axes."""

import dataclasses
import math
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import chex
import jax
import numpy as np

from refimpl.arguments import chex_errors
from refimpl.checkpoint import layers as flax_layers
from refimpl.checkpoint.layers import Axes, Entry
from refimpl.checkpoint.tensors import as_numpy, listed, on_device
from refimpl.optim._engine.settings import is_int_sequence

Path = str | tuple[str | int, ...]
Paths = Mapping[str, Path | None] | Callable[[str], Path | None]
Transposes = Mapping[str, Axes | None] | Callable[[str], Axes | None]

_FLAX_NAMES = {
    "weight": ("kernel", "scale", "embedding"),
    "running_mean": ("mean",),
    "running_var": ("var",),
}


@dataclasses.dataclass(frozen=True)
class Place:
    """How a tensor of PyTorch's becomes a leaf.

    Attributes:
        path: The leaf's keys, joined with dots.
        shape, dtype: The tensor's.
        leaf_shape: The leaf's.
        axes: For each axis of the tensor, the axes of the leaf that it is split into.
        memory_order: The tensor's axes by falling stride, which `channels_last` changes.
        flips: The leaf's axes that run backwards. The optimizer's state does not.
    """

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    leaf_shape: tuple[int, ...]
    axes: tuple[Axes, ...]
    memory_order: Axes
    flips: Axes

    @property
    def layout(self) -> Axes | None:
        """The optimizers' option of that name."""
        layout = sum((self.axes[axis] for axis in self.memory_order), ())
        return None if list(layout) == sorted(layout) else layout

    def to_leaf(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """The parameter, or one of its state tensors, with the leaf's axes."""
        with chex_errors(f"{name} does not fit its parameter"):
            chex.assert_shape(tensor, self.shape)
        axes = sum(self.axes, ())
        split = tensor.reshape([self.leaf_shape[axis] for axis in axes])
        return split.transpose([axes.index(axis) for axis in range(len(axes))])

    def to_tensor(self, name: str, leaf: Any, flips: Axes = ()) -> np.ndarray:
        """The inverse, as a copy. Fused kernels need the state's strides to be the parameter's."""
        leaf = as_numpy(name, leaf)
        with chex_errors(f"{name} does not fit this run"):
            chex.assert_shape(leaf, self.leaf_shape)
        tensor = _flipped(leaf, flips).transpose(sum(self.axes, ())).reshape(self.shape)
        order = self.memory_order
        return tensor.transpose(order).copy().transpose([order.index(x) for x in range(len(order))])


def by_path(tree: Any) -> dict[str, Any]:
    """The leaves in JAX's order, by their keys joined with dots. A Flax variable adds no key."""
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    leaves: dict[str, Any] = {}
    for outer, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, variable)):
        for inner, leaf in jax.tree.leaves_with_path(node):
            path = jax.tree_util.keystr((*outer, *inner[1:]), simple=True, separator=".")
            if path in leaves:
                raise ValueError(f"two leaves have the path {path!r}")
            leaves[path] = leaf
    return leaves


def map_by_path(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """A tree like `tree`, of `function(path, leaf)`."""
    leaves = [function(path, leaf) for path, leaf in by_path(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def place(
    model_state: Mapping[str, Any],
    expected: Collection[str],
    like: Any,
    paths: Paths | None,
    transposes: Transposes | None,
    layers: Any,
) -> tuple[dict[str, Place], Any]:
    """The place of each entry that has one, and the parameters.

    Args:
        expected: The entries that get a leaf unasked, if there is no `like`.
    """
    chosen = _for_each("paths", paths, model_state)
    axes = _for_each("transposes", transposes, model_state)
    targets = None if like is None else by_path(like)
    keys = {
        name: _keys(chosen.get(name, name))
        for name in model_state
        if chosen.get(name, name) is not None
    }
    found = {name: _target(".".join(map(str, path)), targets) for name, path in keys.items()}
    if targets is None:
        lost = [name for name in found if name not in expected and name not in chosen]
        free = []
    else:
        lost = [name for name, path in found.items() if path not in targets]
        free = sorted(targets.keys() - set(found.values()))
    if lost:
        raise ValueError(
            f"the model's {listed(lost)} "
            + ("is not in the optimizer" if targets is None else "has no leaf in like")
            + ": give it one in paths (a tied weight, that of its twin), or None to carry it along"
            + (f". Still free: {listed(free)}" if free else "")
        )
    if free:
        raise ValueError(f"the model's state has nothing for {listed(free)} of like")

    tensors = {name: as_numpy(f"the model's {name!r}", model_state[name]) for name in found}
    entries = _entries(tensors, found, targets, axes, _layers(layers, model_state, found, targets))
    places, leaves, owners = {}, {}, {}
    for name, path in found.items():
        tensor, target = tensors[name], None if targets is None else targets[path]
        order, flips = (
            (entries[name].axes, entries[name].flips) if entries else (axes.get(name), ())
        )
        places[name] = _place(name, path, tensor, order, flips, target)
        leaf = _flipped(places[name].to_leaf(name, tensor), flips)
        if path not in leaves:
            owners[path], leaves[path] = name, on_device(f"the model's {name!r}", leaf, target)
        elif not _same_bits(np.asarray(leaves[path]), leaf):
            raise ValueError(f"{owners[path]!r} and {name!r} share the path {path!r}, but differ")
    if like is not None:
        flax_layers.check_biases(model_state, places)
        flax_layers.check_settled(entries.values())
    else:
        like = _nested({keys[name]: leaves[path] for path, name in owners.items()})
    return places, map_by_path(lambda path, _: leaves[path], like)


def _for_each(option: str, given: Any, names: Collection[str]) -> dict[str, Any]:
    if callable(given):
        return {name: given(name) for name in names}
    if unknown := [name for name in given or () if name not in names]:
        raise ValueError(f"{option} has {listed(unknown)}, which the model's state lacks")
    return dict(given or {})


def _keys(path: Path) -> tuple[str | int, ...]:
    return tuple(path.split(".") if isinstance(path, str) else path)


def _target(path: str, targets: Collection[str] | None) -> str:
    """The path itself or, if `like` lacks it, Flax's word for the same thing."""
    parent, dot, last = path.rpartition(".")
    candidates = [path, *(parent + dot + word for word in _FLAX_NAMES.get(last, ()))]
    return next((candidate for candidate in candidates if candidate in (targets or ())), path)


def _layers(
    layers: Any, names: Collection[str], found: dict[str, str], targets: Any
) -> dict[str, Any]:
    if layers is not None and targets is None:
        raise TypeError("layers needs like")
    if not flax_layers.is_model(layers):
        return _for_each("layers", layers, names)
    owners = flax_layers.owners(layers, targets)
    return {name: owners[path] for name, path in found.items()}


def _entries(
    tensors: dict[str, np.ndarray], found: dict[str, str], targets: Any, axes: Any, layers: Any
) -> dict[str, Entry]:
    entries = {
        name: Entry(
            name, tensors[name].shape, path, tuple(targets[path].shape), layers.get(name),
            name in axes, axes.get(name),
        )
        for name, path in found.items()
        if targets is not None
    }  # fmt: skip
    flax_layers.check_kinds([x for x in entries.values() if not flax_layers.is_model(x.layer)])
    return entries


def _place(name: str, path: str, tensor: np.ndarray, axes: Any, flips: Axes, target: Any) -> Place:
    ndim = (tensor if target is None else target).ndim
    if axes is not None and not (is_int_sequence(axes) and sorted(axes) == list(range(ndim))):
        raise ValueError(f"transposes of {name!r} must permute the leaf's {ndim} axes, got {axes}")
    order = tuple(range(ndim) if axes is None else axes)
    if target is None:
        leaf_shape = tuple(tensor.shape[order.index(axis)] for axis in range(ndim))
    else:
        leaf_shape = tuple(target.shape)
        if target.dtype not in (tensor.dtype, jax.dtypes.canonicalize_dtype(tensor.dtype)):
            raise TypeError(f"{name!r} is {tensor.dtype}, but {path!r} of like is {target.dtype}")
    split = _split(tensor.shape, leaf_shape, order)
    if split is None or (axes is None and leaf_shape != tensor.shape):
        raise ValueError(
            f"{name!r} has shape {tensor.shape}, but {path!r} of like has {leaf_shape}, "
            + ("with no entry in transposes" if axes is None else f"transposed by {order}")
            + (". If it is a ConvTranspose's, say so in layers" if tensor.ndim > 2 else "")
        )
    return Place(path, tensor.shape, tensor.dtype, leaf_shape, split, memory_order(tensor), flips)


def memory_order(tensor: np.ndarray) -> Axes:
    """Its axes by falling stride."""
    if tensor.flags.c_contiguous:
        return tuple(range(tensor.ndim))
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -abs(tensor.strides[axis])))


def _split(shape: Axes, leaf_shape: Axes, order: Axes) -> tuple[Axes, ...] | None:
    """Deal the leaf's axes out to the tensor's: attention heads split one axis in two."""
    if len(shape) == len(leaf_shape):
        groups = [(axis,) for axis in order]
    else:
        groups, rest = [], order
        for index, length in enumerate(shape):
            taken = len(rest) if index == len(shape) - 1 else 1
            while taken < len(rest) and math.prod(leaf_shape[x] for x in rest[:taken]) < length:
                taken += 1
            groups.append(rest[:taken])  # type: ignore[arg-type]
            rest = rest[taken:]
    lengths = tuple(math.prod(leaf_shape[axis] for axis in group) for group in groups)
    return tuple(groups) if lengths == shape and sum(groups, ()) == order else None


def _flipped(array: np.ndarray, flips: Axes) -> np.ndarray:
    return np.flip(array, flips) if flips else array


def _same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.tobytes() == second.astype(first.dtype).tobytes()


def _nested(leaves: dict[tuple[str | int, ...], Any]) -> dict[Any, Any]:
    tree: dict[Any, Any] = {}
    for keys, leaf in leaves.items():
        node = tree
        for depth, key in enumerate(keys[:-1], 1):
            if keys[:depth] in leaves:
                raise ValueError(f"the path {keys} leads through the leaf {keys[:depth]}")
            node = node.setdefault(key, {})
        node[keys[-1]] = leaf
    return tree

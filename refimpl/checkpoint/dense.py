"""A model and its `torch.optim` optimizer, from their `state_dict()`s to JAX and back."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from refimpl.checkpoint import clipping, optimizer
from refimpl.checkpoint.places import Paths, Place, Transposes, by_path, place
from refimpl.checkpoint.tensors import copied, listed


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A PyTorch run, ready to go on in JAX. `from_torch` makes it.

    Attributes:
        params: The parameters.
        tx: The transform, with groups, layouts and clipping. `None` without an optimizer.
        state: Its state, as PyTorch left it.
        carried: The model's entries whose path is `None`, as NumPy arrays. `to_torch` writes
            what this dict holds then.
    """

    params: Any
    tx: Any
    state: Any
    carried: dict[str, Any]
    _names: list[str]
    _places: dict[str, Place]
    _optimizer: optimizer.Optimizer | None
    _carried_state: dict[Any, Any]

    def to_torch(
        self, params: Any, state: Any = None, **hyperparameters: Any
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """The model's and the optimizer's `state_dict()`, with NumPy arrays for tensors.

        Args:
            state: That of `tx`, or any state that contains it. Without it, the second is `None`.
            hyperparameters: The next step's, if you have passed them to `step` as keywords.
                A schedule that `from_torch` was given is evaluated unasked.
        """
        leaves = by_path(params)
        if different := sorted(leaves.keys() ^ {place.path for place in self._places.values()}):
            raise ValueError(f"params is not the tree of this run: see {listed(different)}")
        model_state = {
            name: _tensor(self._places[name], leaves)
            if name in self._places
            else copied(name, self.carried[name])
            for name in self._names
        }
        if state is None and not hyperparameters:
            return model_state, None
        if self._optimizer is None:
            raise ValueError("this run was read without an optimizer, so it cannot write one")
        return model_state, self._optimizer.state_dict(
            state, self._carried_state, self._places, hyperparameters
        )


def from_torch(
    model_state: Mapping[str, Any],
    optimizer_state: Mapping[str, Any] | None = None,
    *,
    like: Any = None,
    paths: Paths | None = None,
    transposes: Transposes | None = None,
    layers: Any = None,
    names: Sequence[str] | None = None,
    clip: float | Mapping[str, Any] | None = None,
    count: int | None = None,
    carry: Collection[str] = (),
    **options: Any,
) -> Run:
    """Go on in JAX from a checkpoint of PyTorch's Adam, AdamW, SGD or Adagrad.

    Args:
        model_state: `model.state_dict()`, of torch, NumPy or JAX arrays. All are copied.
        optimizer_state: `optimizer.state_dict()`.
        like: A pytree that gives the parameters their structure and sharding, such as
            `nnx.state(model, nnx.Param)`. By default they are nested dicts.
        paths: A dict or function from an entry's name to its leaf: keys joined with dots, or a
            tuple of them. By default the name itself, or Flax's word for its last part.
            `None` leaves an entry out, and carries it to `to_torch`.
        transposes: A dict or function from a name to the axes that transpose its leaf into
            PyTorch's tensor. By default only a `kernel` of `like` is transposed, and not if
            PyTorch calls it so too.
        layers: Tells convolutions apart, which shapes cannot: the NNX model of `like`, or a dict
            or function from a weight's name to `"Conv"`, `"ConvTranspose"` or
            `"ConvTranspose(transpose_kernel=True)"`.
        names: The optimizer's parameters in order, group after group, if it has no `param_names`.
        clip: The `max_norm` of `refimpl.clip_grad_norm`, or a dict of its arguments, and of
            `names`: the parameters in the order that `clip_grad_norm_` got them.
        count: The index of the next step in the schedules. By default the largest `step`.
        carry: Keys of your own in the parameter groups, which the step does not read.
        options: Arguments of the optimizers, such as `match` or a scheduled `learning_rate`.
            They replace the checkpoint's. A list has an entry for each group.

    Example:
        >>> import numpy as np, refimpl.checkpoint
        >>> model = {"fc.weight": np.ones((1, 2), "float32")}
        >>> group = {"lr": 0.25, "momentum": 0.5, "dampening": 0, "weight_decay": 0}
        >>> group |= {"nesterov": False, "fused": True, "params": [0], "param_names": ["fc.weight"]}
        >>> run = refimpl.checkpoint.from_torch(model, {"state": {}, "param_groups": [group]})
        >>> model, optimizer = run.to_torch(*run.tx.step(run.params, run.state, run.params))
        >>> print(model["fc.weight"], optimizer["state"][0]["momentum_buffer"])
        [[0.75 0.75]] [[1. 1.]]
    """
    if not isinstance(model_state, Mapping):
        raise TypeError(f"model_state must be a state_dict(), got {type(model_state).__name__}")
    found, expected = None, set(model_state)
    if optimizer_state is not None:
        found = optimizer.read(optimizer_state, names, options, carry)
        expected = {member.name for member in found.members}
        if missing := sorted(expected - model_state.keys()):
            raise ValueError(f"the optimizer has {listed(missing)}, which the model's state lacks")
    else:
        given = {"names": names, "clip": clip, "count": count, "carry": carry or None}
        if unused := [*options, *(name for name, value in given.items() if value is not None)]:
            raise TypeError(f"{listed(unused)} is unknown, or needs optimizer_state")

    places, params = place(model_state, expected, like, paths, transposes, layers)
    carried = {name: copied(name, x) for name, x in model_state.items() if name not in places}
    if found is None or optimizer_state is None:
        return Run(params, None, None, carried, list(model_state), places, None, {})
    places = found.with_the_states_strides(places, optimizer_state["state"])
    clipped = None if clip is None else clipping.arguments(clip, model_state, found.names, places)
    tx = found.transform(places, clipped)
    state, rest = found.restore(tx.init(params), optimizer_state["state"], places, count)
    return Run(params, tx, state, carried, list(model_state), places, found, rest)


def _tensor(place: Place, leaves: dict[str, Any]) -> Any:
    tensor = place.to_tensor(f"params of {place.path!r}", leaves[place.path], place.flips)
    # Without x64, JAX has held an int64 buffer as int32.
    if tensor.dtype != place.dtype and not tensor.dtype.kind == place.dtype.kind == "i":
        raise TypeError(f"params of {place.path!r} is {tensor.dtype}, not {place.dtype}")
    return tensor.astype(place.dtype, copy=False)

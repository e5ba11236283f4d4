"""The installed Optax, run as people run it. XLA's rewrites are then this machine's."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from parity.errors import look_up
from parity.identify.findings import Variant
from parity.identify.trial import Candidate, uses
from parity.kernels.optimizers.formulas import written_as
from parity.kernels.optimizers.groups import leaves_of, under
from parity.kernels.optimizers.leaves import SLOTS, Leaf, treewise
from parity.replay import StepFunction, Tensors
from parity.trace.format import Options
from parity.trace.reader import Part

FIELDS = {
    "mu": "exp_avg",
    "nu": "exp_avg_sq",
    "nu_max": "max_exp_avg_sq",
    "trace": "momentum_buffer",
    "sum_of_squares": "sum",
}
"""PyTorch's names for Optax's state."""

_JIT = ("the whole step", "update alone", "none")
_INSIDE = "inside the root"
_EPS = {"adam": ("outside the root", _INSIDE), "sgd": (), "adagrad": (_INSIDE,)}
_HYPERPARAMETERS = ("floats", "injected")


def candidates(parts: list[Part]) -> Iterator[Candidate]:
    """With `add_decayed_weights` before or after the scaling, and with and without `jit`."""
    kernel = written_as(parts[0])
    has_maximum = any(group.get("amsgrad") for group in parts[0].options["groups"])
    axes: dict[str, tuple[str, ...]] = (
        {"decay": ("L2", "decoupled")} if uses(parts, "weight_decay") else {}
    )
    if eps := look_up(_EPS, kernel):
        axes["eps"] = eps
    axes |= {"jit": _JIT, "hyperparameters": _HYPERPARAMETERS}
    for choices in itertools.product(*axes.values()):
        options = dict(zip(axes, choices, strict=True))
        is_adamw = kernel == "adam" and options.get("decay") == "decoupled"
        name = "amsgrad" if has_maximum else "adamw" if is_adamw else kernel
        yield Candidate(Variant(f"optax.{name}", options), functools.partial(_build, options))


def _build(options: dict[str, str], part: Part) -> StepFunction:
    # Optax has one set of hyperparameters, and a mask for its decay.
    decays = {name: part.constants.get(f"{i}/weight_decay") != 0 for i, _, name in leaves_of(part)}
    index, group, _ = max(leaves_of(part), key=lambda leaf: decays[leaf[2]])

    def updates(stored: Tensors, grads: Tensors, arrays: Tensors, count: Any) -> Any:
        shared = [slot for slot in SLOTS if all(slot in leaf for leaf in stored.values())]
        trees = {slot: {name: stored[name][slot] for name in grads} for slot in ("param", *shared)}
        hyper, mask = under(index, part.constants | arrays), {n: decays[n] for n in grads}
        dtypes = {slot: jax.tree.leaves(tree)[0].dtype for slot, tree in trees.items()}
        tx = _transform(options, group, hyper, dtypes, mask)
        fields = {field: trees[slot] for field, slot in FIELDS.items() if slot in trees}
        counts = {"count": count} if "mu" in fields else {}
        state = optax.tree.set(tx.init(trees["param"]), **fields, **counts)
        changes, state = tx.update(grads, state, trees["param"])
        slots = {FIELDS[field]: optax.tree.get(state, field) for field in fields}
        return changes, {name: {slot: slots[slot][name] for slot in slots} for name in grads}

    compute = jax.jit(updates) if options["jit"] == _JIT[1] else updates

    def step(stored: Tensors, *rest: Any) -> Tensors:
        changes, new = compute(stored, *rest)
        params = optax.apply_updates({name: stored[name]["param"] for name in new}, changes)
        return {name: slots | {"param": params[name]} for name, slots in new.items()}

    take_step = jax.jit(step) if options["jit"] == _JIT[0] else step

    def update(leaves: dict[str, Leaf]) -> Tensors:
        first = max(leaves.values(), key=lambda leaf: leaf.group == index)
        # A schedule's values are arrays too.
        arrays = {
            key: np.asarray(x, first.stored["param"].dtype)
            for name, x in first.hyper.items()
            if (key := f"{index}/{name}") in part.varying
            or options["hyperparameters"] == "injected"
        }
        stored = {name: leaf.stored for name, leaf in leaves.items()}
        grads = {name: leaf.grad for name, leaf in leaves.items()}
        count = np.int32(max(leaf.taken for leaf in leaves.values()))
        return take_step(*jax.device_put((stored, grads, arrays, count)))

    return treewise(part, update)


def _transform(
    options: dict[str, str], group: Options, hyper: Tensors, dtypes: Tensors, mask: Tensors
) -> optax.GradientTransformation:
    if "sum" in dtypes:
        scaling = optax.scale_by_rss(eps=hyper["eps"])
    elif "momentum_buffer" in dtypes:
        scaling = optax.trace(hyper["momentum"], group["nesterov"], dtypes["momentum_buffer"])
    elif "exp_avg" in dtypes:
        scale = optax.scale_by_amsgrad if "max_exp_avg_sq" in dtypes else optax.scale_by_adam
        both = (0.0, hyper["eps"]) if options["eps"] == _INSIDE else (hyper["eps"], 0.0)
        scaling = scale(hyper["beta1"], hyper["beta2"], *both, dtypes["exp_avg"])
    else:
        scaling = optax.identity()
    decay = options.get("decay")
    decaying = optax.add_decayed_weights(hyper["weight_decay"], mask) if decay else optax.identity()
    first, second = (decaying, scaling) if decay == "L2" else (scaling, decaying)
    return optax.chain(first, second, optax.scale_by_learning_rate(hyper["lr"]))

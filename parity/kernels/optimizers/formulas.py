"""The ways in which people write Adam, SGD and Adagrad, with a choice at each line.

Many formulas are computed at once: each array has a row for each, or one row for all.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from parity.errors import look_up
from parity.host import Host
from parity.identify.trial import uses
from parity.kernels.optimizers import optimizer_named
from parity.kernels.optimizers.leaves import Leaf
from parity.replay import Tensors
from parity.trace.reader import Part

Axes = dict[str, tuple[str, ...]]
"""The choices at each line. The first is the textbook's."""

_FMA = ("none", "the state's product", "the gradient's product")
_SCALARS = ("in double", "powers in opmath", "XLA's powers in opmath", "in opmath")
_EPS = ("outside the root", "inside the root")
_DECAY = (
    "L2",
    "decoupled: p*(1 - lr*wd)",
    "decoupled: p - lr*wd*p",
    "decoupled: lr*(u + wd*p)",
    "ignored",
)
_ADAM: Axes = {
    "eps": _EPS,
    "correction": ("sqrt(v/c2)", "sqrt(v)/sqrt(c2)", "lr*sqrt(c2)", "none"),
    "m": ("b1*m + (1-b1)*g", "m + (1-b1)*(g - m)", "b1*m + (g - b1*g)"),
    "v": (
        "b2*v + (1-b2)*(g*g)",
        "b2*v + (1-b2)*g*g",
        "v + (1-b2)*(g*g - v)",
        "b2*v + (g*g - b2*(g*g))",
    ),
    "step": ("lr*(m/c1/d)", "lr*(m/c1)/d", "lr/c1*m/d", "lr/c1*(m/d)", "lr*(m/(c1*d))"),
    "by a scalar": ("divides", "multiplies by the reciprocal"),
    "scalars": _SCALARS,
    "fma": _FMA,
}
_AMSGRAD = ("max of v", "max of v/c2", "ignored")
_MOMENTUM: Axes = {
    "momentum": ("b = mu*b + g", "b = mu*b + lr*g", "b = mu*b + (1-mu)*g"),
    "first step": ("from zero", "undamped"),
    "scalars": (_SCALARS[0], _SCALARS[-1]),
    "fma": _FMA,
}
_ADAGRAD: Axes = {
    "eps": _EPS,
    "step": ("lr*g/d", "lr*(g/d)", "lr/d*g", "lr*(g*(1/d))"),
    "fma": (_FMA[0], _FMA[2]),
}


def axes_for(parts: list[Part]) -> Axes:
    """The choices that can matter under these hyperparameters."""
    axes: Axes = {"decay": _DECAY} if uses(parts, "weight_decay") else {}
    has_maximum = any(group.get("amsgrad") for part in parts for group in part.options["groups"])
    own = {
        "adam": ({"amsgrad": _AMSGRAD} if has_maximum else {}) | _ADAM,
        "sgd": _MOMENTUM if uses(parts, "momentum") else {"fma": _ADAGRAD["fma"]},
        "adagrad": _ADAGRAD,
    }
    return axes | look_up(own, written_as(parts[0]))


def written_as(part: Part) -> str:
    """Whose formulas it has. Without any it is its own name, which nothing here knows."""
    return optimizer_named(part.kernel).formulas or part.kernel


@dataclasses.dataclass(frozen=True)
class Formulas:
    """Attributes:
    choices: A row for each formula, with the number of its choice on each axis.
    """

    ar: Host
    axes: Axes
    choices: np.ndarray

    def __len__(self) -> int:
        return len(self.choices)

    def __getitem__(self, rows: Any) -> "Formulas":
        return dataclasses.replace(self, choices=self.choices[rows])

    def update(self, part: Part, leaf: Leaf) -> Tensors:
        """The new parameter and state."""
        ar, decay = self.ar, self.ar.load(leaf.hyper["weight_decay"])
        old, g = {name: ar.load(x) for name, x in leaf.stored.items()}, ar.load(leaf.grad)
        if decay:
            g = self._pick("decay", lambda: self._plus(decay, old["param"], g), lambda: g)
        nesterov = part.options["groups"][leaf.group].get("nesterov")
        sgd = functools.partial(self._sgd, nesterov=nesterov)
        rules: dict[str, Any] = {"adam": self._adam, "sgd": sgd, "adagrad": self._adagrad}
        new = look_up(rules, written_as(part))(old, g, leaf)
        return {name: ar.store(x, leaf.stored[name].dtype) for name, x in (old | new).items()}

    def _adam(self, old: Tensors, g: Any, leaf: Leaf) -> Tensors:
        ar, pick, t = self.ar, self._pick, leaf.taken + 1
        (b1, rest1, c1), (b2, rest2, c2) = (
            self._beta(leaf.hyper[b], t) for b in ("beta1", "beta2")
        )
        m0, v0, square = old["exp_avg"], old["exp_avg_sq"], ar.mul(g, g)
        m = pick(
            "m",
            lambda: self._products(b1, m0, rest1, g),
            lambda: self._plus(rest1, ar.sub(g, m0), m0),
            lambda: self._plus(b1, m0, self._plus(-b1, g, g)),
        )
        v = pick(
            "v",
            lambda: self._products(b2, v0, rest2, square),
            lambda: self._products(b2, v0, ar.mul(rest2, g), g),
            lambda: self._plus(rest2, ar.sub(square, v0), v0),
            lambda: self._plus(b2, v0, self._plus(-b2, square, square)),
        )
        new = {"exp_avg": m, "exp_avg_sq": v}
        if (peak := old.get("max_exp_avg_sq")) is not None:
            of_v, corrected = np.maximum(peak, v), np.maximum(peak, self._over(v, ar.load(c2)))
            new["max_exp_avg_sq"] = pick("amsgrad", lambda: of_v, lambda: corrected, lambda: peak)
            v = pick("amsgrad", lambda: of_v, lambda: corrected, lambda: new["exp_avg_sq"])
            c2 = np.where(self._is("amsgrad", 1), 1.0, c2)

        c1, c2 = (np.where(self._is("correction", 3), 1.0, c) for c in (c1, c2))
        root_of_c2, eps = self._scalar(np.sqrt(c2)), ar.load(leaf.hyper["eps"])
        lr = self._scalar(np.float64(leaf.hyper["lr"]))
        lr = np.where(self._is("correction", 2), self._scalar(lr * root_of_c2), lr)
        v = pick("correction", lambda: self._over(v, ar.load(c2)), lambda: v)
        root = ar.sqrt(pick("eps", lambda: v, lambda: ar.add(v, eps)))
        root = np.where(self._is("correction", 1), self._over(root, ar.load(root_of_c2)), root)
        d = pick("eps", lambda: ar.add(root, eps), lambda: root)

        size, lr, c1 = ar.load(lr / c1), ar.load(lr), ar.load(c1)
        corrected_m, one = self._over(m, c1), ar.load(1.0)
        factor = pick("step", lambda: lr, lambda: one, lambda: one, lambda: size, lambda: lr)
        numerator = pick(
            "step",
            lambda: corrected_m,
            lambda: ar.mul(lr, corrected_m),
            lambda: ar.mul(size, m),
            lambda: m,
        )
        u = ar.div(numerator, np.where(self._is("step", 4), ar.mul(c1, d), d))
        return new | {"param": self._descend(old["param"], factor, u, leaf.hyper)}

    def _sgd(self, old: Tensors, g: Any, leaf: Leaf, nesterov: bool) -> Tensors:
        ar, pick, hyper = self.ar, self._pick, leaf.hyper
        lr, one = ar.load(hyper["lr"]), ar.load(1.0)
        if not hyper["momentum"]:
            return {"param": self._descend(old["param"], lr, g, hyper)}
        mu = ar.load(hyper["momentum"])
        rest, undamped = (self._complement(hyper[name]) for name in ("momentum", "dampening"))
        share = pick("momentum", lambda: undamped, lambda: ar.mul(lr, undamped), lambda: rest)
        factor = pick("momentum", lambda: lr, lambda: one, lambda: lr)
        buffer = self._products(mu, old["momentum_buffer"], share, g)
        if not leaf.taken:
            first = np.where(self._is("momentum", 1), ar.mul(lr, g), g)
            buffer = np.where(self._is("first step", 1), first, buffer)
        u = self._products(mu, buffer, share, g) if nesterov else buffer
        return {"param": self._descend(old["param"], factor, u, hyper), "momentum_buffer": buffer}

    def _adagrad(self, old: Tensors, g: Any, leaf: Leaf) -> Tensors:
        ar, pick, hyper = self.ar, self._pick, leaf.hyper
        lr = ar.load(hyper["lr"] / (1 + leaf.taken * hyper["lr_decay"]))
        total, eps, one = self._plus(g, g, old["sum"]), ar.load(hyper["eps"]), ar.load(1.0)
        d = pick("eps", lambda: ar.add(ar.sqrt(total), eps), lambda: ar.sqrt(ar.add(total, eps)))
        factor = pick("step", lambda: one, lambda: lr, lambda: ar.div(lr, d), lambda: lr)
        u = pick(
            "step",
            lambda: ar.div(ar.mul(lr, g), d),
            lambda: ar.div(g, d),
            lambda: g,
            lambda: ar.mul(g, ar.div(one, d)),
        )
        return {"param": self._descend(old["param"], factor, u, hyper), "sum": total}

    def _descend(self, p: Any, factor: Any, u: Any, hyper: dict[str, float]) -> Any:
        """`p - factor*u`, with decoupled decay."""
        ar = self.ar
        if not hyper["weight_decay"]:
            return self._plus(-factor, u, p)
        lr, decay = (self._scalar(np.float64(hyper[name])) for name in ("lr", "weight_decay"))
        rate = self._scalar(lr * decay)
        # Beside an update that holds the learning rate already, the decay needs its own.
        inner = np.where(factor == ar.load(lr), ar.load(decay), ar.div(ar.load(rate), factor))
        u = np.where(self._is("decay", 3), self._plus(inner, p, u), u)
        shrunk = self._pick(
            "decay",
            lambda: p,
            lambda: ar.mul(p, ar.load(1 - rate)),
            lambda: self._plus(-ar.load(rate), p, p),
            lambda: p,
        )
        return self._plus(-factor, u, shrunk)

    def _beta(self, beta: float, t: int) -> tuple[Any, Any, Any]:
        """`beta` and `1 - beta` as operands, and `1 - beta**t` as a double."""
        rounded = float(self.ar.load(beta))

        def in_opmath(power: float) -> Any:
            return np.float64(self.ar.load(1 - float(self.ar.load(power))))

        return (
            self.ar.load(beta),
            self._complement(beta),
            self._pick(
                "scalars",
                lambda: np.float64(1 - beta**t),
                lambda: in_opmath(rounded**t),
                lambda: in_opmath(self.ar.xlas_power(rounded, t)),
                lambda: in_opmath(rounded**t),
            ),
        )

    def _complement(self, x: float) -> Any:
        return self.ar.load(1 - self._scalar(np.float64(x)))

    def _scalar(self, x: Any) -> Any:
        """A double, rounded for those that compute their scalars in the working precision."""
        if "scalars" not in self.axes:
            return x
        return np.where(self._is("scalars", -1), self.ar.load(x).astype(np.float64), x)

    def _over(self, x: Any, scalar: Any) -> Any:
        ar = self.ar
        return self._pick(
            "by a scalar",
            lambda: ar.div(x, scalar),
            lambda: ar.mul(x, ar.div(ar.load(1.0), scalar)),
        )

    def _plus(self, a: Any, b: Any, c: Any) -> Any:
        """`a*b + c`"""
        ar = self.ar
        return self._pick("fma", lambda: ar.add(ar.mul(a, b), c), lambda: ar.fma(a, b, c))

    def _products(self, a: Any, state: Any, b: Any, gradient: Any) -> Any:
        """`a*state + b*gradient`"""
        swaps = self._is("fma", 2)
        x, y, z, w = (
            np.where(swaps, *pair)
            for pair in ((b, a), (gradient, state), (a, b), (state, gradient))
        )
        return self._plus(x, y, self.ar.mul(z, w))

    def _is(self, axis: str, choice: int) -> np.ndarray:
        return self._column(axis) == choice % len(self.axes[axis])

    def _pick(self, axis: str, *options: Callable[[], Any]) -> Any:
        """Each formula's choice. The last option stands for all later ones too."""
        column, result = np.minimum(self._column(axis), len(options) - 1), None
        for choice in np.flatnonzero(np.bincount(column.ravel())):
            value = options[choice]()
            result = value if result is None else np.where(column == choice, value, result)
        return result

    def _column(self, axis: str) -> np.ndarray:
        return self.choices[:, list(self.axes).index(axis), None]

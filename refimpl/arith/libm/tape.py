"""Runs a long sequence of roundings as a loop over one FMA, which compiles in a moment."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refimpl.arith.base import Arithmetic
from refimpl.arith.casts import from_bits
from refimpl.arith.xla.loops import at


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A register, perhaps negated. Each operator rounds once, and adds a line to the tape.

    Attributes:
        contents: What each register starts with.
        lines: The result's register, the operands' registers, and their signs.
    """

    contents: list[float]
    lines: list[list[int]]
    register: int
    sign: int = 1

    def __neg__(self) -> "Value":
        return dataclasses.replace(self, sign=-self.sign)

    def __add__(self, other: "Value | float") -> "Value":
        return self.fma(self, 1.0, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self + -other

    def __mul__(self, other: "Value | float") -> "Value":
        return self.fma(self, other, -0.0)

    def fma(self, *operands: "Value | float") -> "Value":
        """`a * b + c`, on this value's tape."""
        values = [x if isinstance(x, Value) else self._allocate(x) for x in operands]
        result = self._allocate(0.0)
        self.lines.append([x.register for x in (result, *values)] + [x.sign for x in values])
        return result

    def _allocate(self, content: float) -> "Value":
        self.contents.append(content)
        return Value(self.contents, self.lines, len(self.contents) - 1)


def run_taped(
    ar: Arithmetic, steps: Callable[..., Sequence[Value]], operands: Sequence[Array]
) -> list[Array]:
    """`steps(*operands)`, element by element, for f32 or f64 operands."""
    contents, lines = [0.0] * len(operands), list[list[int]]()
    results = steps(*(Value(contents, lines, register) for register in range(len(operands))))
    inputs = jnp.stack(jnp.broadcast_arrays(*operands))
    table = np.array(contents[len(operands) :], ar.dtype).reshape(-1, *[1] * (inputs.ndim - 1))
    # As bits: JAX may make an argument of a large constant, and a TPU should get no doubles.
    start = from_bits(jnp.asarray(table.view(f"int{8 * table.itemsize}")), ar.dtype)
    registers = jnp.concatenate([inputs, jnp.broadcast_to(start, (len(start), *inputs.shape[1:]))])

    def execute(registers: Array, line: Array) -> tuple[Array, None]:
        values = (at(registers, line[1 + i]) for i in range(3))
        signed = (jnp.where(line[4 + i] < 0, -x, x) for i, x in enumerate(values))
        return lax.dynamic_update_index_in_dim(registers, ar.fma(*signed), line[0], 0), None

    registers = lax.scan(execute, registers, jnp.asarray(lines, jnp.int32))[0]
    return [registers[x.register] * x.sign for x in results]

"""One real fp16 table of more than 2**31 elements, against a small one. Needs about 14 GB."""

import jax
import jax.numpy as jnp
import numpy as np

import refimpl

ROWS, DIM = 654_060, 3900
# Around the row that holds element 2**31, and at both ends.
CHOSEN = np.array([0, 550_635, 550_636, 550_637, ROWS - 1])
PICKS, OFFSETS = np.array([4, 2, 4, 0, 1, 3, 2]), np.array([0, 3, 7])


def train(rows: int, places: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """The output, the chosen rows after a step, and how many rows are not zero."""
    tbe = refimpl.TableBatchedEmbedding([(rows, DIM)], optimizer=refimpl.adagradw(0.1))
    state = jax.jit(lambda x: tbe.init([jnp.zeros((rows, DIM), x.dtype).at[places].set(x)]))(values)
    out = tbe.lookup(state, places[PICKS], OFFSETS)
    state = jax.jit(tbe.step, donate_argnums=0)(state, out, places[PICKS], OFFSETS)
    table = np.asarray(tbe.weights(state)[0])
    return [np.asarray(out), table[places], table.view(np.int16).any(axis=1).sum()]


def main() -> None:
    values = np.random.default_rng(0).standard_normal((len(CHOSEN), DIM)).astype(np.float16)
    huge, small = train(ROWS, CHOSEN, values), train(len(CHOSEN), np.arange(len(CHOSEN)), values)
    same = all(a.tobytes() == b.tobytes() for a, b in zip(huge, small, strict=True))
    changed = (huge[1] != values).any(axis=1).sum()
    print(f"{ROWS * DIM} elements: {changed} rows updated; the small table's bits: {same}")


if __name__ == "__main__":
    main()

"""Lookup plus step of table-batched embeddings, beside FBGEMM."""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from table_workload import BATCH, FIRST_WEIGHT, OPTIMIZERS, TABLES, draw_batch, fingerprint
from timing import side_by_side

import refimpl


class Ours:
    def __init__(self, rows: int, dim: int, optimizer: str, ids: str) -> None:
        self.tbe = tbe = refimpl.TableBatchedEmbedding(
            [(rows, dim)] * TABLES, optimizer=refimpl.rowwise_adagrad(**OPTIMIZERS[optimizer])
        )

        def train(state: Any, indices: Any, offsets: Any, grad_out: Any) -> Any:
            out = tbe.lookup(state, indices, offsets)
            # As in a model, the gradient waits for the output.
            grad_out = jnp.where(out == out, grad_out, out)
            return tbe.step(state, grad_out, indices, offsets), out

        self.state = jax.jit(lambda x: tbe.init([jnp.full((rows, dim), x)] * TABLES))(FIRST_WEIGHT)
        self.batch = jax.device_put(draw_batch(rows, dim, ids))
        self.train: Any = jax.jit(train, donate_argnums=0).lower(self.state, *self.batch).compile()

    def __call__(self) -> None:
        self.state, _ = jax.block_until_ready(self.train(self.state, *self.batch))


def against_fbgemm(python: str, rounds: int, *workload: Any) -> str:
    ours = Ours(*workload)
    command = [python, Path(__file__).with_name("fbgemm_peer.py"), *map(str, workload)]
    peer: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def theirs() -> None:
        print(file=peer.stdin, flush=True)
        if not peer.stdout.readline():
            sys.exit(f"{python} could not run FBGEMM")

    timing = side_by_side({"fbgemm": theirs, "refimpl": ours}, rounds)
    same = peer.communicate()[0].strip() == fingerprint(ours.tbe.weights(ours.state))
    megabytes = ours.train.memory_analysis().temp_size_in_bytes / 1e6
    return f"{timing}; {megabytes:.0f} MB temporary; {'same' if same else 'DIFFERENT'} bits"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="has FBGEMM and this project")
    parser.add_argument("--dims", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    rows, rounds, dims = arguments.rows, arguments.rounds, arguments.dims

    print(f"JAX {jax.__version__}, {TABLES} tables of {rows} rows, batch {BATCH}")
    for workload in itertools.product(dims, OPTIMIZERS, ("uniform", "zipf")):
        print(*workload, against_fbgemm(arguments.python, rounds, rows, *workload), flush=True)
    for ids in ("uniform", "zipf"):
        sizes = (rows, 10 * rows)
        timing = side_by_side(
            {f"{n} rows": Ours(n, dims[0], "adagradw", ids) for n in sizes}, rounds
        )
        print(dims[0], "adagradw", ids, timing, flush=True)
    kinds = ("uniform", "one long bag")
    print(side_by_side({ids: Ours(rows, dims[0], "adagradw", ids) for ids in kinds}, rounds))


if __name__ == "__main__":
    main()

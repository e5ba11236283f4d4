"""What both sides of the table benchmark run. It needs only NumPy."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

TABLES, BATCH, FIRST_WEIGHT = 8, 2048, 0.5
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "rowwise_adagrad": {},
    "adagradw": {
        "weight_decay_mode": "counter",
        "counter_weight_decay_mode": "adagradw",
        "weight_decay": 0.01,
    },
}


def draw_batch(rows: int, dim: int, ids: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bags of 0 to 40 ids. Zipf ids have the exponent 1.15, and are scattered over the table."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 41, TABLES * BATCH)
    if ids == "one long bag":
        lengths[0] = 30_000
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    indices = rng.integers(0, rows, offsets[-1])
    if ids == "zipf":
        indices = rng.permutation(rows)[rng.zipf(1.15, offsets[-1]) % rows]
    return indices.astype(np.int32), offsets, rng.standard_normal((BATCH, TABLES * dim), np.float32)


def fingerprint(tables: Iterable[Any]) -> str:
    return " ".join(hashlib.sha256(np.asarray(table).data).hexdigest()[:8] for table in tables)

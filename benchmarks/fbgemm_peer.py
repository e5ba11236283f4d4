"""FBGEMM's side of `tables.py`: takes a step for each line of input, and answers with a line."""

import sys

import torch
from table_workload import FIRST_WEIGHT, OPTIMIZERS, TABLES, draw_batch, fingerprint

from parity.cases.tables import TableCase
from parity.oracles.fbgemm_driver import build_module

rows, dim, optimizer, ids = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
module = build_module(
    TableCase(optimizer, "float32", "", OPTIMIZERS[optimizer], tables=((rows, dim),) * TABLES)
)
for table in module.split_embedding_weights():
    table.fill_(FIRST_WEIGHT)
indices, offsets, grad_out = map(torch.as_tensor, draw_batch(rows, dim, ids))
for _ in sys.stdin:
    module(indices, offsets).backward(grad_out)
    print(flush=True)
print(fingerprint(table.numpy() for table in module.split_embedding_weights()))

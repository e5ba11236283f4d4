"""Runs a case on FBGEMM's table-batched embeddings."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

from parity.cases.data import draw
from parity.cases.tables import TableCase
from parity.oracles.fbgemm_recorder import TableRecorder


def run(case: TableCase, path: Path) -> None:
    """Record the case at `path`."""
    rng, module = case.generator(), build_module(case)
    for table in module.split_embedding_weights():
        table.copy_(torch.as_tensor(draw(rng, "normal", table.shape, case.dtype)))
    features = [case.tables[table] for table in module.feature_table_map]
    batches = [np.array(ids) for ids in case.lookups or ()] or [
        np.concatenate([(rng.zipf(1.3, case.batch) - 1) % rows for rows, _ in features])
        for _ in range(case.cycle)
    ]
    gradients: dict[int, torch.Tensor] = {}

    with TableRecorder(module, path, case.steps, case.full_every):
        for step in range(case.steps):
            turn = step % len(batches)
            indices, offsets = torch.as_tensor(batches[turn]), torch.arange(len(batches[turn]) + 1)
            if step in case.evaluations:
                with torch.no_grad():
                    module(indices, offsets)
            output = module(indices, offsets)
            if turn not in gradients:
                gradients[turn] = torch.as_tensor(draw(rng, case.data, output.shape, "float32"))
            output.backward(gradients[turn].to(output.dtype))
            module.set_learning_rate(module.get_learning_rate() * case.lr_factor)


def build_module(case: TableCase) -> Any:
    """The module on the CPU, with the case's options."""
    host = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, *host) for rows, dim in case.tables],
        feature_table_map=case.features and list(case.features),
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        weights_precision=fbgemm.SparseType.from_dtype(getattr(torch, case.dtype)),
        pooling_mode=fbgemm.PoolingMode[case.pooling.upper()],
        stochastic_rounding=False,
        **_optimizer_arguments(case.options),
    )
    if case.repair_max_counter:
        # FBGEMM takes the maximum of its device buffer, which the CPU build leaves empty.
        module.row_counter_dev = module.row_counter_host
    return module


def _optimizer_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """refimpl's flat keywords, sorted into FBGEMM's definitions."""
    rest = dict(options)
    mode = rest.pop("weight_decay_mode", "none")
    direct = ("learning_rate", "eps", "weight_decay", "max_norm")
    arguments = {name: rest.pop(name) for name in direct if name in rest}
    arguments["weight_decay_mode"] = fbgemm.WeightDecayMode[mode.upper()]
    enums = {
        "counter_weight_decay_mode": fbgemm.CounterWeightDecayMode,
        "learning_rate_mode": fbgemm.LearningRateMode,
    }
    rest |= {name: kind[rest[name].upper()] for name, kind in enums.items() if name in rest}
    if mode == "counter":
        threshold = fbgemm.TailIdThreshold(
            rest.pop("tail_id_threshold", 0), rest.pop("tail_id_threshold_is_ratio", False)
        )
        arguments["counter_based_regularization"] = fbgemm.CounterBasedRegularizationDefinition(
            tail_id_threshold=threshold, **rest
        )
    elif mode == "cowclip":
        arguments["cowclip_regularization"] = fbgemm.CowClipDefinition(**rest)
    return arguments

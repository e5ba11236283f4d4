"""Records FBGEMM's table-batched embedding module."""

import functools
import inspect
import itertools
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from parity.errors import InputError
from parity.oracles.recorder import Recorder, Tensors
from parity.trace.format import Options
from parity.trace.writer import dtype_name, frozen

_MODULE = "SplitTableBatchedEmbeddingBagsCodegen"
_SLOTS = ("momentum1", "prev_iter", "row_counter")
_COUNTER_DECAY_MODES = ("none", "l2", "decouple", "adagradw")
_LEARNING_RATE_MODES = ("equal", "tail_id_lr_increase", "tail_id_lr_decrease", "counter_sgd")


class TableRecorder(Recorder):
    """A step is a backward pass through the module, which is where FBGEMM updates its tables."""

    _self_changing = frozenset({"max_counter"})

    def _identify(self) -> tuple[str, dict[str, Any]]:
        module = self._source
        if _MODULE not in (kind.__name__ for kind in type(module).__mro__):
            raise InputError(
                f"cannot record {type(module).__name__}: pass a torch.optim optimizer, "
                f"or FBGEMM's {_MODULE}"
            )
        if module.optimizer.name != "EXACT_ROWWISE_ADAGRAD":
            raise InputError(f"cannot record {module.optimizer.name}, only EXACT_ROWWISE_ADAGRAD")
        tables = [table for table, _ in itertools.groupby(module.feature_table_map)]
        if len(tables) != len(set(tables)):
            raise InputError("features that share a table must be adjacent in feature_table_map")
        import fbgemm_gpu

        is_adagradw = self._optimizer().get("counter_weight_decay_mode") == "adagradw"
        provenance = {"fbgemm": fbgemm_gpu.__version__, "device": module.current_device.type}
        return "adagradw" if is_adagradw else "rowwise_adagrad", provenance

    def _attach(self) -> list[RemovableHandle]:
        return [self._source.register_forward_hook(self._after_forward, with_kwargs=True)]

    def _state(self) -> Tensors:
        module, tensors = self._source, {}
        tables = zip(module.split_embedding_weights(), module.split_optimizer_states(), strict=True)
        for index, (weights, slots) in enumerate(tables):
            tensors[f"{index}/weights"] = weights
            tensors |= {f"{index}/{name}": x for name, x in zip(_SLOTS, slots, strict=False)}
        if self._optimizer().get("learning_rate_mode", "equal") != "equal":
            tensors["max_counter"] = module.max_counter.reshape(())
        return tensors

    def _after_forward(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor
    ) -> None:
        if output.grad_fn is None:
            return
        call = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        for name in ("per_sample_weights", "batch_size_per_feature_per_rank"):
            if call.get(name) is not None:
                raise InputError(f"cannot record a lookup with {name}")
        if module.pooling_mode.name != "NONE" and (call["offsets"].diff() != 1).any():
            raise InputError("cannot record bags of other than one id")
        inputs = frozen({"indices": call["indices"], "offsets": call["offsets"]})
        scalars = {
            "iteration": float(module.iter_cpu),
            "eps": module.optimizer_args.eps,
            "weight_decay": module.optimizer_args.weight_decay,
        }
        output.grad_fn.register_prehook(functools.partial(self._before_backward, inputs, scalars))
        output.grad_fn.register_hook(lambda *_: self._end())

    def _before_backward(
        self, inputs: Tensors, scalars: dict[str, float], grads: tuple[torch.Tensor, ...]
    ) -> None:
        if self._is_wanted:
            # The kernel reads its learning rate from a tensor, so only now.
            scalars = scalars | {"learning_rate": self._source.get_learning_rate()}
            self._begin(self._options(), scalars, inputs | {"grad_out": grads[0]})

    def _options(self) -> Options:
        module, args = self._source, self._source.optimizer_args
        return {
            "tables": [list(table.shape) for table in module.split_embedding_weights()],
            "dtype": dtype_name(module.split_embedding_weights()[0]),
            "output_dtype": "float32" if module.output_dtype == 0 else "half",
            "feature_table_map": list(module.feature_table_map),
            "pooling": module.pooling_mode.name.lower(),
            "max_gradient": args.max_gradient if args.gradient_clipping else None,
            "optimizer": self._optimizer(),
        }

    def _optimizer(self) -> Options:
        """The keywords of `refimpl.rowwise_adagrad` that do not change from step to step."""
        module, args = self._source, self._source.optimizer_args
        mode = module.weight_decay_mode.name.lower()
        options: Options = {"weight_decay_mode": mode}
        if mode in ("counter", "cowclip"):
            options["counter_weight_decay_mode"] = _COUNTER_DECAY_MODES[args.weight_decay_mode]
            options["counter_halflife"] = args.counter_halflife
        else:
            options["max_norm"] = args.max_norm
        if mode == "counter":
            options |= {
                "adjustment_iter": args.adjustment_iter,
                "adjustment_ub": args.adjustment_ub,
                "learning_rate_mode": _LEARNING_RATE_MODES[args.learning_rate_mode + 1],
                "tail_id_threshold": args.tail_id_threshold,
                "tail_id_threshold_is_ratio": bool(args.is_tail_id_thresh_ratio),
                "max_counter_update_freq": module._max_counter_update_freq,
            }
        elif mode == "cowclip":
            options["weight_norm_coefficient"] = args.weight_norm_coefficient
            options["lower_bound"] = args.lower_bound
        elif mode == "decouple_global":
            options |= {"start_iter": module.gwd_start_iter, "lower_bound": module.gwd_lower_bound}
        return options

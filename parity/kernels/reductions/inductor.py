"""Compiles a reduction with Inductor, in a chosen tiling rather than the one it would tune."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.runtime import triton_heuristics
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

from parity.kernels.reductions.cases import Call

_SETTINGS = {"force_disable_caches": True, "compile_threads": 1, "dynamic_scale_rblock": False}


def compiled(function: Callable[..., Any], call: Call) -> Callable[[torch.Tensor], torch.Tensor]:
    """`torch.compile(function)`, with the kernels that Inductor writes for `call["tiling"]`."""
    program = None

    def run(x: torch.Tensor) -> torch.Tensor:
        nonlocal program
        if program is None:
            with _tiled(call):
                program = torch._inductor.compile(make_fx(function)(x), [x])
                return program(x)
        return program(x)

    return run


@contextlib.contextmanager
def _tiled(call: Call) -> Iterator[None]:
    first, length = call["tiling"], math.prod(call["shape"][axis] for axis in call["axes"])
    split, outputs = first.get("split", 1), math.prod(call["shape"]) // length
    stages = [first, *([first["then"]] if split > 1 else [])]
    autotune, used = triton_heuristics.cached_autotune, []

    def stage(kernel_outputs: int) -> dict[str, Any]:
        return stages[0 if kernel_outputs >= outputs * split else -1]

    class Choices(InductorChoices):
        @staticmethod
        def reduction_split_factor(*arguments: Any, **_: Any) -> int:
            return split if arguments[1] == length else 1

        @staticmethod
        def should_use_persistent_reduction(features: Any, *_: Any, **__: Any) -> bool:
            return stage(int(features.numel))["rblock"] is None

    def one_candidate(size_hints: Any, configs: Any, *args: Any, **kwargs: Any) -> Any:
        if "r0_" in size_hints:
            used.append(tile := stage(size_hints["x"]))
            blocks = {"XBLOCK": tile["xblock"]} | ({"R0_BLOCK": r} if (r := tile["rblock"]) else {})
            configs = [triton.Config(blocks, num_warps=tile["num_warps"], num_stages=1)]
        return autotune(size_hints, configs, *args, **kwargs)

    with (
        config.patch(_SETTINGS),
        V.set_choices_handler(Choices()),
        mock.patch.object(triton_heuristics, "cached_autotune", one_candidate),
    ):
        yield
    if any(tile not in used for tile in stages):
        raise RuntimeError(f"Inductor did not take the tiling {first}")

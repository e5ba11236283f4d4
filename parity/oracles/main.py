"""The oracle's process: runs cases on the real kernels, with a recorder attached."""

import importlib.util
from pathlib import Path

from parity.builds import release
from parity.oracles.process import DONE, REFUSED

_TORCH = "pip install torch==2.13.0 numpy safetensors, or name another interpreter with --python"
_ADVICE = {
    "torch": _TORCH,
    "numpy": _TORCH,
    "safetensors": _TORCH,
    "fbgemm_gpu": "pip install torch==2.13.0 fbgemm-gpu-cpu==1.8.0, or leave it out with -k torch/",
}


def main(folder: str, *names: str) -> None:
    """Record the named cases, and print a line after each. Those too new are left out."""
    needs_fbgemm = any(name.startswith("fbgemm/") for name in names)
    for module in ["torch", "numpy", "safetensors", *(["fbgemm_gpu"] if needs_fbgemm else [])]:
        if importlib.util.find_spec(module) is None:
            print(f"{REFUSED}has no {module}: {_ADVICE[module]}", flush=True)
            return
    # These need NumPy, which may have been missing.
    from parity.kernels import CASES, spec_of
    from parity.oracles.recorder import gpu_match, provenance
    from parity.trace.format import SUFFIX

    for case in map(CASES.__getitem__, names):
        if case.build.on_gpu and (found := gpu_match()) != case.match:
            has = (
                f"a torch whose GPU kernels are {found}'s" if found else "no GPU that torch can use"
            )
            print(f"{REFUSED}has {has}, and so cannot record {case.name}", flush=True)
            return
        if release(provenance()["torch"]) >= case.first_torch:
            driver = spec_of(case.kernel).load("driver")
            driver.run(case, Path(folder) / (case.name + SUFFIX))
        print(DONE, flush=True)

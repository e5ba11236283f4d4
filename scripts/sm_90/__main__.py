"""Compute the results in tests/data/sm_90_interpreted.safetensors from torch's machine code.

The calls and their inputs are read from that file. It needs cuobjdump, nvdisasm and c++filt on the
PATH. The exit status is 1 if a result differs from the stored one.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from scripts.sm_90 import launch, wheels

DATA = Path(__file__).parents[2] / "tests/data/sm_90_interpreted.safetensors"


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.sm_90", description=__doc__)
    parser.add_argument("wheels", nargs="+", type=Path, help="torch's CUDA wheels for x86 Linux")
    parser.add_argument("--out", type=Path, help="write the file anew, to this path")
    arguments = parser.parse_args()
    with safetensors.safe_open(DATA, "numpy") as file:
        metadata = file.metadata()
    calls, stored = json.loads(metadata["calls"]), safetensors.numpy.load_file(DATA)
    if absent := [str(x) for x in arguments.wheels if not (x.match("torch-*.whl") and x.is_file())]:
        parser.error(f"not a wheel of torch: {', '.join(absent)}")
    paths = {wheels.release_of(path): path for path in arguments.wheels}
    releases = {call["torch"] for call in calls}
    if missing := sorted(releases - set(paths)):
        parser.error(f"the calls also need the wheel of torch {', '.join(missing)}")
    if missing := [x for x in ("cuobjdump", "nvdisasm", "c++filt") if not shutil.which(x)]:
        parser.error(f"not on the PATH: {', '.join(missing)}")

    builds = {release: wheels.read(paths[release]) for release in releases}
    inputs = {name: x for name, x in stored.items() if "/after/" not in name}
    results = {}
    for index, call in enumerate(calls):
        results |= _results(builds[call["torch"]], call, f"{index}/", inputs)
    if arguments.out:
        safetensors.numpy.save_file(inputs | results, arguments.out, metadata)
    names = sorted((stored.keys() | results.keys()) - inputs.keys())
    differing = [x for x in names if _bytes(stored, x) != _bytes(results, x)]
    elements = sum(x.size for x in results.values())
    print(f"{len(calls)} calls, {len(names)} tensors, {elements} elements")
    print(f"these differ: {', '.join(differing)}" if differing else "all equal the stored bits")
    return int(bool(differing))


def _results(
    wheel: wheels.Wheel, call: dict[str, Any], prefix: str, inputs: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    before = {n.split("/")[-1]: x for n, x in inputs.items() if n.startswith(f"{prefix}before/")}
    draws = []
    for draw, number in enumerate(inputs[f"{prefix}step"].tolist()):
        per_step = zip(call["per_step"], inputs[f"{prefix}per_step"][draw].tolist(), strict=True)
        tensors = {name: x[draw] for name, x in before.items()}
        draws.append(launch.step(wheel, call, number, call["options"] | dict(per_step), tensors))
    return {f"{prefix}after/{n}": np.stack([x[n] for x in draws]) for n in before.keys() - {"grad"}}


def _bytes(tensors: dict[str, np.ndarray], name: str) -> bytes | None:
    return tensors[name].tobytes() if name in tensors else None


if __name__ == "__main__":
    raise SystemExit(main())

"""Takes the fused optimizers' sm_90 code out of a CUDA wheel of torch."""

import dataclasses
import re
import subprocess
import tempfile
import zipfile
from pathlib import Path

_FUNCTOR = re.compile(rb"Fused(Adam|Sgd|Adagrad)MathFunctor")


@dataclasses.dataclass(frozen=True)
class Wheel:
    """Attributes:
    listings: Each kernel's SASS, by its C++ name.
    has_large_arguments: Whether it was built with CUDA 13's 32 KB of kernel arguments.
    """

    listings: dict[str, str]
    has_large_arguments: bool


def release_of(path: Path) -> str:
    return path.name.split("-")[1].split("+")[0]


def read(path: Path) -> Wheel:
    with zipfile.ZipFile(path) as wheel, tempfile.TemporaryDirectory() as scratch:
        header = wheel.read("torch/include/ATen/native/cuda/MultiTensorApply.cuh")
        is_cuda_13 = b"'13." in re.findall(rb"cuda\b.*", wheel.read("torch/version.py"))[-1]
        library = wheel.extract("torch/lib/libtorch_cuda.so", scratch)
        _output("cuobjdump", "-xelf", "sm_90.cubin", library, cwd=scratch)
        cubins = [x for x in Path(scratch).glob("*.cubin") if _FUNCTOR.search(x.read_bytes())]
        text = "".join(_output("cuobjdump", "-sass", str(x)) for x in cubins)
    _, *parts = re.split(r"Function : (\S+)", text)
    names = _output("c++filt", *parts[::2]).replace("at::native::", "").splitlines()
    listings = dict(zip(names, parts[1::2], strict=True))
    return Wheel(listings, is_cuda_13 and b"CUDART_VERSION >= 13000" in header)


def _output(*command: str, cwd: str | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr}")
    return done.stdout

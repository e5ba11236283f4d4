"""What a trace needs of a tensor, whether NumPy's or torch's.

Recording has no NumPy dtype for bfloat16, and replaying has no torch, so neither kind can be
converted to the other. Only a torch tensor makes this module import torch.
"""

from typing import Any

import numpy as np
import safetensors.numpy

from parity.trace import format as fmt


def dtype_name(tensor: Any) -> str:
    """The dtype as NumPy and JAX spell it."""
    return str(tensor.dtype).removeprefix("torch.")


def bits_of(tensor: Any) -> np.ndarray:
    """The bit patterns, as signed integers."""
    integer = f"int{8 * tensor.dtype.itemsize}"
    if isinstance(tensor, np.ndarray | np.generic):
        return np.asarray(tensor).view(integer)
    import torch

    return tensor.detach().cpu().view(getattr(torch, integer)).numpy()


def named_bits(tensor: Any) -> tuple[str, np.ndarray]:
    """The dtype's name, and the bits."""
    return dtype_name(tensor), bits_of(tensor)


def digest(tensor: Any) -> int:
    """See `format.digest`."""
    return fmt.digest(*named_bits(tensor))


def frozen(tensors: dict[str, Any]) -> dict[str, Any]:
    """Copies of torch tensors that later steps cannot change."""
    return {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }


def serialized(tensors: dict[str, Any], metadata: dict[str, str]) -> bytes:
    """The contents of a safetensors file."""
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        return safetensors.numpy.save(tensors, metadata)
    import torch
    from safetensors.torch import save

    arrays = {name: torch.tensor(x) for name, x in tensors.items() if isinstance(x, np.ndarray)}
    return save(tensors | arrays, metadata)

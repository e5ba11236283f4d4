import jax.numpy as jnp
import numpy as np
import torch

from parity.check.traces import check_trace
from parity.trace.reader import open_trace


def to_numpy(tensor):
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()
    return np.array(bits).view(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))


def to_torch(array):
    bits = np.array(array, order="C").view(f"int{8 * array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, str(array.dtype)))


def check(path):
    return check_trace(path.name, open_trace(path))

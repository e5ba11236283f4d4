"""PyTorch's and FBGEMM's training kernels in pure JAX, bit for bit."""

from refimpl.optim.adagrad import adagrad
from refimpl.optim.adam import adam, adamw
from refimpl.optim.combine import chain, partition
from refimpl.optim.fbgemm import adagradw, rowwise_adagrad
from refimpl.optim.hyper import double, tabulated
from refimpl.optim.sgd import sgd

__all__ = [
    "adagrad",
    "adagradw",
    "adam",
    "adamw",
    "chain",
    "double",
    "partition",
    "rowwise_adagrad",
    "sgd",
    "tabulated",
]

"""`identify` and `recover_sum` on PyTorch's own kernels."""

import pytest
import torch

import parity
from parity.builds import release
from parity.identify import identify, kernels, record_reduction, recover_sum
from parity.identify.trial import Recording, Trial
from parity.trace.reader import open_trace
from tests.helpers import cancelling, edited_copy, random
from tests.live.helpers import to_numpy, to_torch

IS_FIXED = release(torch.__version__) >= (2, 14, 1)


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.full(but=["shape0-*"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((600,), "float32"), ((600,), "bfloat16"), ((77, 32), "float32")]
)
def test_the_tree_of_torch_sum(shape, dtype):
    found = recover_sum(lambda x: to_numpy(to_torch(x).sum(0)), shape, 0, dtype=dtype)
    assert found.equals == ["TorchCPU()"]


def test_a_trace_of_torch_sum(tmp_path):
    x = cancelling(0, (40, 77), [1])
    record_reduction(tmp_path / "a.safetensors", "sum", x, to_numpy(to_torch(x).sum(1)), 1)
    (found,) = identify(tmp_path / "a.safetensors")
    assert {(v.options["order"], v.options["accumulator"]) for v in found.fits} == {
        ("TorchCPU()", "float32")
    }


def test_a_garbled_buffer_that_is_not_explained_is_no_fit(tmp_path):
    def damage(tensors, header, metadata):
        tensors["digests"][-1, header["columns"]["digests"].index("0/momentum_buffer")] ^= 1

    path = edited_copy(record_bf16_sgd(tmp_path), tmp_path / "damaged.safetensors", damage)
    steps = Recording(open_trace(path))
    trial = Trial("", [steps])
    kernels.search(trial, steps.parts, kernels.Kernel("sgd", {}, {"match": "cpu"}))
    assert not trial.fits
    assert not any("every bit but" in x for x in trial.notes)


def record_bf16_sgd(folder):
    # With a tail of 8 or more, the defective kernel stays within the buffer.
    param = torch.nn.Parameter(to_torch(random(0, 47, "bfloat16")))
    optimizer = torch.optim.SGD([param], lr=0.1, momentum=0.9, dampening=0.1, fused=True)
    parity.record(optimizer, folder / "run.safetensors", steps=12)
    for seed in range(1, 13):
        param.grad = to_torch(random(seed, 47, "bfloat16"))
        optimizer.step()
    return folder / "run.safetensors"


@pytest.mark.full
def test_bf16_sgd(tmp_path):
    (found,) = identify(record_bf16_sgd(tmp_path))
    assert {v.options.get("defect") for v in found.fits} == {
        None if IS_FIXED else "sgd-skips-half-blocks"
    }
    assert "0/momentum_buffer" in found.tensors

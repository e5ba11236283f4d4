import jax.numpy as jnp
import numpy as np
import pytest

import refimpl
from refimpl import reductions
from refimpl.reductions import H100, MI300X, TorchCUDA, Triton, rocm_tile_candidates
from tests import lanes
from tests.helpers import assert_same_bits, cancelling, random


def rows_of(x, axis):
    return np.moveaxis(np.asarray(x, np.float32), axis, -1).reshape(-1, x.shape[axis])


# The launches are worked out from `setReduceConfig`: blocks, height, width and vector.
@pytest.mark.full(but=["order1-*", "order3-*", "order8-*"])
@pytest.mark.parametrize(
    ("order", "shape", "axis", "dtype", "launch"),
    [
        (H100, (40, 77), 1, "float32", (1, 1, 32, 0)),
        (H100, (5, 1117), 1, "float32", (1, 1, 128, 4)),
        (H100, (9, 1117), 1, "bfloat16", (1, 1, 64, 8)),
        (H100, (1301, 44), 0, "float32", (1, 16, 1, 0)),
        (H100, (140_001,), 0, "float32", (18, 1, 512, 4)),
        (TorchCUDA(multiprocessors=2), (140_001,), 0, "float32", (8, 1, 512, 4)),
        (H100, (20_000, 9), 0, "float32", (20, 64, 1, 0)),
        (MI300X, (40, 77), 1, "float32", (1, 1, 64, 0)),
        (MI300X, (2, 9001), 1, "float32", (1, 2, 256, 4)),
        (MI300X, (140_001,), 0, "float32", (64, 1, 512, 4)),
    ],
)
def test_eager_orders_agree_with_threads_played_out(order, shape, axis, dtype, launch):
    x = cancelling(1, shape, [axis], dtype)
    sizes = dict(zip(("blocks", "height", "width", "vector"), launch, strict=True))
    expected = [
        lanes.eager(row, i * len(row), **sizes, warp=order.warp_size, amd=order == MI300X)
        for i, row in enumerate(rows_of(x, axis))
    ]
    assert np.any(expected)
    assert_same_bits(reductions.sum(x, axis, order=order).ravel(), np.array(expected).astype(dtype))


# From the TTGIR of Triton 3.6: sizePerThread, threadsPerWarp and warpsPerCTA along the reduction.
@pytest.mark.full(but=["tile0-*", "tile5-*"])
@pytest.mark.parametrize(
    ("tile", "shape", "axis", "dtype", "sm_90", "gfx942"),
    [
        ((2, 1024, 8), (6, 5008), 1, "float32", (4, 32, 8), (4, 64, 4)),
        ((1, 512, 4), (6, 1117), 1, "float32", (1, 32, 4), (1, 64, 4)),
        ((1, 1024, 2), (6, 5008), 1, "bfloat16", (8, 32, 2), (8, 64, 2)),
        ((32, 8, 4), (50, 24), 1, "float32", (2, 4, 1), (1, 8, 1)),
        ((8, None, 4), (24, 768), 1, "float32", (4, 32, 4), (4, 64, 4)),
        ((64, 8, 4), (301, 128), 0, "float32", (1, 2, 4), (1, 2, 4)),
        ((8, 512, 8), (1100, 24), 0, "float32", (1, 16, 8), (1, 32, 8)),
        ((1, 2048, 8), (2100, 6), 0, "float32", (1, 32, 8), (1, 64, 8)),
        ((1024, 8, 4), (50, 2048), 0, "float32", (1, 1, 1), (1, 1, 1)),
    ],
)
def test_triton_orders_agree_with_threads_played_out(tile, shape, axis, dtype, sm_90, gfx942):
    x = cancelling(0, shape, [axis], dtype)
    rblock = tile[1] or 1 << (shape[axis] - 1).bit_length()
    for warp_size, layout in (32, sm_90), (64, gfx942):
        expected = np.array([lanes.triton(row, rblock, *layout) for row in rows_of(x, axis)])
        actual = reductions.sum(x, axis, order=Triton(*tile, warp_size=warp_size))
        assert expected.any()
        assert_same_bits(actual.ravel(), expected.astype(dtype))


def test_a_split_and_a_chosen_load_width_agree_with_threads_played_out():
    x = cancelling(0, (6, 5001), [1])
    order = Triton(1, 256, 2, elements_per_thread=2, split=12, then=Triton(1, None, 1))
    parts = [
        [lanes.triton(row[i : i + 417], 256, 2, 32, 2) for i in range(0, 5001, 417)] for row in x
    ]
    expected = np.array([lanes.triton(row, 16, 1, 32, 1) for row in parts])
    assert_same_bits(reductions.sum(x, 1, order=order), expected)


@pytest.mark.full
@pytest.mark.parametrize(
    "order", [H100, MI300X, Triton(2, None, 2), Triton(8, 32, 2, warp_size=64)]
)
def test_the_other_functions_differ_from_the_truth_by_rounding_only(order):
    x = random(0, (7, 301), kind="offset")
    wide = x.astype(float)
    truth = {"mean": wide.mean(1), "std": wide.std(1, ddof=1), "norm": np.linalg.norm(wide, axis=1)}
    for name, expected in truth.items():
        np.testing.assert_allclose(getattr(reductions, name)(x, 1, order=order), expected, 4e-7)


@pytest.mark.full(but=["70000"])
@pytest.mark.parametrize("size", [70_000, 66_001])
def test_clipping_takes_the_norm_that_foreach_norm_does(size):
    """Two chunks, read by vectors or one by one. The L1 norm needs no FMA."""
    grad = random(0, size, kind="wide")

    def block(threads):
        warps = [
            lanes.shuffle_down(threads[i : i + 32], [16, 8, 4, 2, 1])[0] for i in range(0, 512, 32)
        ]
        return lanes.shuffle_down(warps, [8, 4, 2, 1])[0]

    def thread(chunk, index):
        starts = [index + 512 * i if size % 4 else 4 * index + i for i in range(4)]
        return lanes.total(lanes.total(chunk[start::2048]) for start in starts)

    chunks = np.split(abs(grad), [65536])
    first, second = (block([thread(chunk, i) for i in range(512)]) for chunk in chunks)
    tx = refimpl.clip_grad_norm(1.0, norm_type=1, match="cuda")
    assert_same_bits(tx.update(grad, tx.init(grad))[1].total_norm, first + second)


@pytest.mark.full
@pytest.mark.parametrize("warp_size", [32, 64])
def test_a_looped_variance_is_welfords(warp_size):
    """A mean that is far from zero costs a sum of squares all its digits."""
    x = (1000 + np.random.default_rng(0).standard_normal((8, 3000))).astype(np.float32)
    order = Triton(2, 64, 1, warp_size=warp_size, split=8, then=Triton(warp_size=warp_size))
    np.testing.assert_allclose(
        reductions.var(x, 1, order=order), x.astype(float).var(1, ddof=1), 2e-5
    )


# What `_reduction_configs` and `_persistent_reduction_configs` give in torch 2.10 and 2.11.
@pytest.mark.parametrize(
    ("shape", "axis", "without", "added"),
    [
        ((64, 16), 0, [(1, None, 1), (4, None, 2), (8, None, 4), (16, None, 4)], []),
        ((100, 256), 1, [*((x, None, 2) for x in (1, 4, 8, 16)), (2, None, 4)], []),
        (
            (600, 5000), 1,
            [(1, 2048, 8), (64, 8, 1), (64, 64, 1), (8, 512, 4), (64, 4, 8)],
            [(1024, 8, 4), (512, 8, 4)],
        ),
        (
            (5000, 2048), 0,
            [(1, 2048, 8), (64, 8, 4), (64, 64, 8), (8, 512, 8), (64, 4, 8)],
            [(1024, 8, 4), (512, 8, 4)],
        ),
    ],
)  # fmt: skip
def test_rocms_tile_candidates(shape, axis, without, added):
    for flag, tiles in (False, without), (True, without + added):
        expected = tuple(Triton(*tile, warp_size=64) for tile in tiles)
        assert rocm_tile_candidates(shape, axis, with_161280=flag) == expected


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Triton(xblock=3), "xblock must be a power of two"),
        (lambda: Triton(rblock=0), "rblock must be a power of two"),
        (lambda: Triton(num_warps=32, warp_size=64), "2048 threads exceed a block's 1024"),
        (lambda: Triton(warp_size=16), "warp_size must be 32 or 64"),
        (lambda: Triton(2048, 1024), "exceeds Triton's 1048576 elements"),
        (lambda: Triton(xblock=1 << 16), "exceeds Triton's 1048576 elements"),
        (lambda: Triton(split=4), "split and then go together"),
        (lambda: Triton(split=4, then=Triton(warp_size=64)), "warp_size=32"),
        (lambda: Triton(split=101, then=Triton()), "cannot split 100 terms"),
        (lambda: Triton(64, 4, elements_per_thread=8), "exceeds the rblock of 4"),
        (lambda: TorchCUDA(multiprocessors=0), "multiprocessors must be a positive integer"),
    ],
)
def test_an_impossible_tiling_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        reductions.sum(jnp.ones(100), order=build())

"""The GPU's embedding kernels, against its threads played out in f32 scalars."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refimpl
from parity.kernels.data import zipf
from tests import lanes
from tests.helpers import assert_same_bits, random
from tests.meshes import mesh_of

F = np.float32
WARP = {"cuda": 32, "rocm": 64}


def fma(a, b, c):
    return (np.asarray(a, np.longdouble) * b + c).astype(F)


def fused_total(pairs, total=lanes.ZERO):
    for a, b in pairs:
        total = fma(a, b, total)
    return total


def warp_sum(values):
    return lanes.shuffle_down(values, lanes.descending(len(values)))[0]


def bags(count, rows, ids):
    rng = np.random.default_rng(0)
    offsets = np.array([0, *np.sort(rng.integers(0, ids, count - 1)), ids], np.int32)
    return zipf(rng, rows, ids).astype(np.int32), offsets, np.repeat(range(count), np.diff(offsets))


@pytest.mark.parametrize(("match", "dtype"), [("cuda", "float32"), ("rocm", "bfloat16")])
def test_a_weighted_bag_and_its_gradients(match, dtype):
    ids, offsets, bag = bags(6, 9, 150)
    weight, scales, grad = (
        random(0, (9, 70), dtype),
        random(1, 150, dtype),
        random(2, (6, 70), dtype),
    )
    options = {"mode": "sum", "padding_idx": 1, "scale_grad_by_freq": True, "match": match}
    out, backward = jax.vjp(
        lambda w, s: refimpl.embedding_bag(ids, w, offsets[:-1], per_sample_weights=s, **options),
        weight, scales,
    )  # fmt: skip
    w, s, g = (x.astype(F) for x in (weight, scales, grad))
    w[1], zeros = 0, np.zeros(70, F)
    sums = [fused_total(zip(s[bag == b], w[ids[bag == b]], strict=True), zeros) for b in range(6)]

    of_weight = np.zeros_like(w)
    for row in set(ids) - {1}:
        (found,) = np.nonzero(ids == row)
        terms = list(zip(g[bag[found]], F(1 / len(found)) * s[found], strict=True))
        of_weight[row] = lanes.total(
            fused_total(terms[i : i + 10]) for i in range(0, len(found), 10)
        )

    def lane(x, y):
        if dtype == "float32":
            return fused_total(zip(x, y, strict=True))
        return lanes.total((x * y).astype(dtype).astype(F))

    size = WARP[match]
    of_scales = [
        warp_sum([lane(g[b, i::size], w[row, i::size]) for i in range(size)])
        for b, row in zip(bag, ids, strict=True)
    ]
    expected = [np.array(x, F).astype(dtype) for x in (sums, of_weight, of_scales)]
    assert_same_bits([out, *backward(grad)], expected)


def test_a_mean_divides_each_gradient_and_does_not_sort_unstably():
    ids, offsets, bag = bags(5, 4, 60)
    weight, grad, sizes = random(0, (4, 3)), random(1, (5, 3)), np.maximum(np.diff(offsets), 1)
    out, backward = jax.vjp(
        lambda w: refimpl.embedding_bag(ids, w, offsets[:-1], match="cuda"), weight
    )
    means = [lanes.total(weight[ids[bag == b]], np.zeros(3, F)) / F(sizes[b]) for b in range(5)]
    terms = (grad / sizes.astype(F)[:, None])[bag]
    rows = [terms[ids == row] for row in range(4)]
    sums = [lanes.total(lanes.total(x[i : i + 10]) for i in range(0, len(x), 10)) for x in rows]
    assert_same_bits([out, *backward(grad)], [np.array(means), np.array(sums)])


@pytest.mark.parametrize("norm_type", [1, 2])
def test_max_norm_shortens_only_long_rows(norm_type):
    weight = random(0, (20, 150), kind="offset") * np.geomspace(1e-3, 1, 20, dtype=F)[:, None]
    norms = np.linalg.norm(weight.astype(float), norm_type, axis=1, keepdims=True)
    new = refimpl.embedding_renorm(weight, np.arange(20), 2.0, norm_type, match="cuda")
    np.testing.assert_allclose(new, weight * np.minimum(1, 2 / (norms + 1e-7)), rtol=5e-7)


def warp_dot(x, y, match, order=(1, 0, 2, 3)):
    size = WARP[match]
    x, y = (np.pad(v, (0, -len(v) % (4 * size))).reshape(-1, size, 4) for v in (x, y))

    def four(a, b):
        return fused_total([(a[i], b[i]) for i in order[1:]], a[order[0]] * b[order[0]])

    threads = [lanes.total(map(four, x[:, lane], y[:, lane])) for lane in range(size)]
    offsets = lanes.descending(size)
    return lanes.shuffle_down(threads, offsets[::-1] if match == "rocm" else offsets)[0]


@pytest.mark.full(but=["cuda-*"])
@pytest.mark.parametrize(
    ("match", "warps", "dtype"), [("cuda", 32, "float32"), ("rocm", 4, "float16")]
)
def test_a_table_step_with_long_runs(match, warps, dtype):
    ids, offsets, bag = bags(40, 30, 700)
    table, grad = random(0, (30, 300), dtype), random(1, (40, 300))
    optimizer = refimpl.rowwise_adagrad(0.1, match=match)
    tables = refimpl.TableBatchedEmbedding([(30, 300)], optimizer=optimizer, pooling="mean")
    state = tables.step(tables.init([table]), grad, ids, offsets)

    terms = (grad * (1 / np.maximum(np.diff(offsets), 1)).astype(F)[:, None])[bag]
    momentum, zeros = np.zeros(30, F), np.zeros(300, F)
    assert {count >= WARP[match] for count in np.bincount(ids)} == {True, False}
    for row in set(ids):
        run = terms[ids == row]
        share = -(-len(run) // warps) if len(run) >= WARP[match] else len(run)
        g = warp_sum([lanes.total(run[i * share : (i + 1) * share], zeros) for i in range(warps)])
        momentum[row] = warp_dot(g, g, match) / F(300)
        table[row] = table[row].astype(F) - F(0.1) / (np.sqrt(momentum[row]) + F(1e-8)) * g
    actual = tables.weights(state)[0], tables.optimizer_state(state)[0]["momentum1"]
    assert_same_bits(actual, (table, momentum))


@pytest.mark.full
@pytest.mark.parametrize(
    "build",
    [
        lambda match: refimpl.adagradw(0.1, weight_decay=0.1, counter_halflife=-2, match=match),
        lambda match: refimpl.rowwise_adagrad(
            0.1, weight_decay_mode="cowclip", weight_norm_coefficient=1.0, match=match
        ),
        lambda match: refimpl.rowwise_adagrad(
            0.1, weight_decay=0.1, weight_decay_mode="decouple_global", max_norm=9.0, match=match
        ),
        lambda match: refimpl.adagrad(0.1, eps=1e-3, match=match),
    ],
)
def test_the_other_row_updates_differ_from_the_cpus_by_rounding_only(build):
    ids, offsets, _ = bags(8, 30, 60)

    def trained(match):
        tables = refimpl.TableBatchedEmbedding([(30, 20)], optimizer=build(match))
        state = tables.init([random(0, (30, 20), kind="offset")])
        for step in range(4):
            state = tables.step(state, random(step, (8, 20)), (ids + 7 * step) % 30, offsets)
        return tables.lookup(state, ids, offsets, jnp.full(60, 0.3))

    on_gpu, on_cpu = trained("cuda"), trained("cpu")
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=1e-5, atol=1e-5)
    assert (on_gpu != on_cpu).any()


def tables_of(weights, match, optimizer=None, **options):
    optimizer = optimizer or refimpl.sgd(1.0, match=match)
    tbe = refimpl.TableBatchedEmbedding([w.shape for w in weights], optimizer=optimizer, **options)
    return tbe, tbe.init(weights)


def test_padding_does_not_count_towards_rocms_block_size():
    """Bags that average under two ids get 16 warps, however large the capacity; others get 4."""
    tbe, state = tables_of([np.zeros((1, 8), F)], "rocm")
    grad, step = random(0, (100, 8)), jax.jit(tbe.step)
    for ids, warps in [(199, 16), (200, 4)]:
        offsets = np.minimum(2 * np.arange(101), ids)
        run, share = np.repeat(grad, np.diff(offsets), axis=0), -(-ids // warps)
        shares = [lanes.total(run[i * share :][:share], np.zeros(8, F)) for i in range(warps)]
        new = step(state, grad, np.zeros(256, np.int32), offsets)
        assert_same_bits(tbe.weights(new)[0][0], -warp_sum(shares))


@pytest.mark.parametrize(("match", "expected"), [("cpu", 2), ("cuda", 4), ("rocm", 4)])
def test_the_gpus_per_sample_gradient_ignores_a_means_divisor(match, expected):
    tbe, state = tables_of([np.ones((2, 4), F)], match, pooling="mean")
    gradient = jax.grad(lambda x: tbe.lookup(state, [0, 1], [0, 2], x).sum())(jnp.ones(2))
    assert gradient.tolist() == [expected] * 2


@pytest.mark.full(but=["cuda-*"])
@pytest.mark.parametrize(("match", "dim", "width"), [("cuda", 1600, 768), ("rocm", 1600, 1536)])
def test_a_wide_per_sample_gradient_is_summed_in_parts(match, dim, width):
    table, grad, ids = random(0, (6, dim)), random(1, (1, dim)), np.arange(6)
    tbe, state = tables_of([table], match)
    (actual,) = jax.vjp(lambda x: tbe.lookup(state, ids, [0, 6], x), jnp.ones(6))[1](grad)
    parts = [slice(start, start + width) for start in range(0, dim, width)]
    expected = [lanes.total(warp_dot(row[p], grad[0, p], match) for p in parts) for row in table]
    assert_same_bits(actual, np.array(expected))
    assert expected != [warp_dot(row, grad[0], match) for row in table]


@pytest.mark.parametrize(("widest", "order"), [(128, (0, 1, 2, 3)), (132, (1, 0, 2, 3))])
def test_the_widest_table_decides_which_product_cuda_rounds(widest, order):
    """As in the sm_90 code of FBGEMM 1.8.0, for every dtype."""
    table, grad = random(0, (20, 8)), random(1, (1, 8))
    tbe, state = tables_of([table, np.ones((1, widest), F)], "cuda", feature_table_map=[0])
    _, backward = jax.vjp(lambda x: tbe.lookup(state, np.arange(20), [0, 20], x), jnp.ones(20))
    expected = [warp_dot(row, grad[0], "cuda", order) for row in table]
    assert_same_bits(backward(grad)[0], np.array(expected))


def second_kernel(table, ids, sizes, scales, warp, is_cached):
    """One feature's means in FBGEMM's v2 kernel, where a warp takes `4 * warp` columns."""
    out, ends = np.zeros((len(sizes), table.shape[1]), F), np.cumsum(sizes)
    is_small = ends[-1] <= 8 * len(sizes)
    for bag, (size, end) in enumerate(zip(sizes, ends, strict=True)):
        factors = np.ones(size, F) if scales is None else scales[end - size : end]
        terms = list(zip(factors, table[ids[end - size : end]], strict=True))
        if is_small and not is_cached and list(sizes[bag - bag % warp :][:warp]) == [1] * warp:
            out[bag] = terms[0][0] * terms[0][1]
            continue
        for start in range(0, table.shape[1], 4 * warp):
            columns, group = slice(start, start + 4 * warp), warp
            busy = len(out[bag, columns]) // 4
            if not is_small and scales is None:
                group = 8 if busy <= 8 else 16 if busy <= 16 else warp
                group = 32 if 16 < busy <= 32 and not is_cached else group
            count, zeros = warp // group, np.zeros_like(out[bag])
            total = warp_sum([fused_total(terms[i::count], zeros) for i in range(count)])
            out[bag, columns] = total[columns] / F(max(size, 1))
    return out


def wide_batch(dims):
    """Two features with long bags, and one whose first 64 bags have one id each."""
    rng = np.random.default_rng(0)
    sizes = [rng.integers(0, 22, 72), rng.integers(0, 22, 72), np.array([1] * 70 + [12, 0])]
    weights = [random(seed, (5, dim)) for seed, dim in enumerate(dims)]
    weights[2][:, 0] = -0.0
    return weights, sizes, [rng.integers(0, 5, x.sum()) for x in sizes]


@pytest.mark.full(but=["cuda-*"])
@pytest.mark.parametrize(
    ("match", "dims", "weighted", "cache"),
    [
        ("cuda", (1028, 48, 48), False, None),
        ("cuda", (1028, 48, 48), True, None),
        ("rocm", (1060, 100, 100), False, None),
        ("rocm", (1028, 100, 100), False, "float32"),
    ],
)
def test_one_table_wider_than_1024_changes_the_lookup_of_all(match, dims, weighted, cache):
    weights, sizes, ids = wide_batch(dims)
    scales = [random(9, len(x)) if weighted else None for x in ids]
    tbe, state = tables_of(weights, match, pooling="mean", cache_precision=cache)
    offsets = np.cumsum([0, *np.concatenate(sizes)])
    out = tbe.lookup(
        state, np.concatenate(ids), offsets, np.concatenate(scales) if weighted else None
    )
    features = zip(weights, ids, sizes, scales, strict=True)
    assert_same_bits(out, np.hstack([second_kernel(*x, WARP[match], cache) for x in features]))


def test_sharded_wide_tables_take_the_paths_of_the_whole_batch():
    weights, sizes, ids = wide_batch((1028, 48, 48))
    # The second rank's bags are short, and the whole batch's are long.
    sizes[0][:36], sizes[0][36:] = 14, 5
    ids[0] = np.arange(sizes[0].sum()) % 5
    by_rank, offsets = np.zeros((2, 1200), np.int32), []
    for rank, bags in enumerate((slice(36), slice(36, None))):
        own = [np.split(x, [n[:36].sum()])[rank] for x, n in zip(ids, sizes, strict=True)]
        offsets.append(np.cumsum([0, *np.concatenate([n[bags] for n in sizes])]))
        by_rank[rank, : offsets[-1][-1]] = np.concatenate(own)
    tbe = refimpl.ShardedTableBatchedEmbedding(
        [w.shape for w in weights],
        mesh=mesh_of(2),
        optimizer=refimpl.sgd(match="cuda"),
        pooling="mean",
    )
    features = zip(weights, ids, sizes, strict=True)
    expected = np.hstack([second_kernel(*x, None, 32, False) for x in features])
    assert_same_bits(tbe.lookup(tbe.init(weights), by_rank, np.array(offsets)), expected)


def last_seen_at_step_1(table, match="cuda", **options):
    optimizer = refimpl.rowwise_adagrad(
        0.5, weight_decay=0.25, weight_decay_mode="decouple_global", match=match, **options
    )
    tbe, state = tables_of([table], match, optimizer)
    slots = tbe.optimizer_state(state)[0] | {"prev_iter": np.ones(len(table), F), "iter": 2}
    return tbe, tbe.init([table], [slots])


@pytest.mark.parametrize("match", ["cpu", "rocm"])
def test_a_lookup_under_global_decay(match):
    """Powers of 7/8 and 3/4 are exact here."""
    table, scales, batch = random(0, (6, 16)), random(1, 6), (np.arange(6), [0, 6])
    tbe, state = last_seen_at_step_1(table, match)

    def pooled(factor):
        return fused_total((F(factor), row) for row in table)[None]

    assert_same_bits(tbe.lookup(state, *batch), pooled(7 / 8))
    assert (pooled(7 / 8) != lanes.total(F(7 / 8) * table)).any()
    assert_same_bits(tbe.lookup(state, *batch, iteration=5), pooled((7 / 8) ** 3))
    assert_same_bits(tbe.lookup(state, *batch, learning_rate=1.0), pooled(3 / 4))
    assert_same_bits(tbe.lookup(state, *batch, training=False), pooled(1))
    weighted = fused_total(zip(scales, F(7 / 8) * table, strict=True))
    assert_same_bits(tbe.lookup(state, *batch, scales), weighted[None])


def test_only_a_variable_batch_of_wide_tables_is_read_with_global_decay():
    tbe, state = last_seen_at_step_1(np.ones((1, 1028), F))
    assert (tbe.lookup(state, [0], [0, 1]) == 1).all()
    assert (tbe.lookup(state, [0], [0, 1], None, [[1]]) == 7 / 8).all()


def test_global_decay_of_zero_leaves_prev_iter_and_ignores_the_lower_bound():
    tbe, state = last_seen_at_step_1(np.ones((1, 4), F), "cpu", lower_bound=2.0)
    for decay, prev_iter, weight in [(0.0, 1, 1), (0.25, 3, 2 * 7 / 8)]:
        new = tbe.step(state, jnp.zeros((1, 4)), [0], [0, 1], weight_decay=decay)
        assert tbe.optimizer_state(new)[0]["prev_iter"].tolist() == [prev_iter]
        assert tbe.weights(new)[0].tolist() == [[weight] * 4]

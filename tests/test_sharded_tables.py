"""Sharded tables against unsharded ones on the joined batch, whose bits are FBGEMM's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import refimpl
from tests.helpers import assert_same_bits, random
from tests.meshes import mesh_of, sent

SPECS, FEATURES, PLACEMENT = (
    [(43, 8), (9, 4), (32, 8), (11, 8)],
    [2, 0, 1, 0, 3],
    ["row", "table", "row", 5],
)
RANKS, CAPACITY, SAMPLES = 8, 48, 3


def draw(seed, specs=SPECS, features=FEATURES, sizes=None):
    """The ranks' batches, and where each id of the joined batch is among theirs."""
    rng, sizes = np.random.default_rng(seed), sizes or [SAMPLES] * len(features)
    lengths = rng.integers(0, 4, (RANKS, sum(sizes)))
    lengths[1] = 0
    offsets = np.pad(lengths.cumsum(1), ((0, 0), (1, 0)))
    indices, edges, places = np.full((RANKS, CAPACITY), -7), np.cumsum([0, *sizes]), []
    for feature, table in enumerate(features):
        for rank in range(RANKS):
            first, end = offsets[rank, edges[feature : feature + 2]]
            indices[rank, first:end] = -rng.zipf(1.3, end - first) % specs[table][0]
            places += range(rank * CAPACITY + first, rank * CAPACITY + end)
    places += sorted(set(range(indices.size)) - set(places))
    joined = np.concatenate([part.ravel() for part in np.split(lengths, edges[1:-1], axis=1)])
    return indices, offsets, np.array(places), np.cumsum([0, *joined])


def train(tbe, weights, batches, **options):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, grad_out, indices, offsets, scales, key):
        out, backward = jax.vjp(lambda s: tbe.lookup(state, indices, offsets, s, **options), scales)
        state = tbe.step(state, grad_out, indices, offsets, scales, key=key, **options)
        return state, (out, *backward(grad_out))

    state, outputs = tbe.init(weights), []
    for number, batch in enumerate(batches):
        state, output = step(state, *batch, jax.random.key(number))
        outputs.append(jax.device_get(output))
    return outputs, jax.device_get((tbe.weights(state), tbe.optimizer_state(state)))


VARIANTS = {
    "adagradw": {"optimizer": refimpl.adagradw(0.1, weight_decay=0.1)},
    "max-counter-weighted-mean": {
        "optimizer": refimpl.rowwise_adagrad(
            weight_decay_mode="counter", learning_rate_mode="tail_id_lr_increase",
            counter_halflife=3, max_counter_update_freq=1,
        ),
        "pooling": "mean", "weighted": True,
    },
    "bf16-stochastic-variable-batch": {
        "optimizer": refimpl.adagrad(0.1), "dtype": "bfloat16", "sizes": [2, 4, 0, 3, 1],
        "bounds_check": "none",
    },
    "unpooled-global-decay": {
        "optimizer": refimpl.rowwise_adagrad(weight_decay=0.5, weight_decay_mode="decouple_global"),
        "pooling": "none", "specs": [(rows, 8) for rows, _ in SPECS],
    },
}  # fmt: skip


@functools.cache
def problem(variant):
    options = dict(VARIANTS[variant], feature_table_map=FEATURES)
    specs, sizes = options.pop("specs", SPECS), options.pop("sizes", None)
    dtype, weighted = options.pop("dtype", "float32"), options.pop("weighted", False)
    per_call = {"batch_sizes": [[size] * RANKS for size in sizes]} if sizes else {}
    is_pooled, dims = options.get("pooling") != "none", [specs[t][1] for t in FEATURES]
    shape = (RANKS * SAMPLES, sum(dims)) if is_pooled else (RANKS * CAPACITY, 8)
    shape = (RANKS * np.dot(sizes, dims),) if sizes else shape
    weights = [random(i, spec, dtype) for i, spec in enumerate(specs)]

    by_rank, joined, orders = [], [], []
    for seed in range(3):
        indices, offsets, order, all_offsets = draw(seed, specs, sizes=sizes)
        grad_out = random(seed, shape) * np.float32(10.0) ** (seed - 1)
        scales = random(seed, indices.shape) if weighted else None
        by_rank.append((grad_out, indices, offsets, scales))
        joined.append((
            grad_out if is_pooled else grad_out[order], indices.ravel()[order], all_offsets,
            scales.ravel()[order] if weighted else None,
        ))  # fmt: skip
        orders.append(np.argsort(order))
    outputs, final = train(
        refimpl.TableBatchedEmbedding(specs, **options), weights, joined, **per_call
    )
    outputs = [
        (out if is_pooled else out[back], of_scales[back].reshape(RANKS, -1) if weighted else None)
        for (out, of_scales), back in zip(outputs, orders, strict=True)
    ]
    return specs, options, weights, by_rank, per_call, (outputs, final)


@pytest.mark.full(but=["adagradw-(8,)-*"])
@pytest.mark.parametrize(
    ("variant", "mesh", "layout"),
    [
        ("adagradw", (1,), {}),
        ("adagradw", (2,), {"placement": "table", "shards": None}),
        ("adagradw", (4,), {"placement": "row", "shards": None}),
        ("adagradw", (8,), {}),
        ("max-counter-weighted-mean", (2, 2), {"explicit": True}),
        ("bf16-stochastic-variable-batch", (3, 2), {"axis": "y"}),
        ("unpooled-global-decay", (4,), {}),
    ],
    ids=str,
)
def test_sharding_changes_no_bit(variant, mesh, layout):
    specs, options, weights, batches, per_call, expected = problem(variant)
    layout = {"placement": PLACEMENT, "shards": 8} | layout
    mesh = mesh_of(*mesh, explicit=layout.pop("explicit", False))
    tbe = refimpl.ShardedTableBatchedEmbedding(specs, mesh=mesh, **layout, **options)
    assert_same_bits(train(tbe, weights, batches, **per_call), expected)


@pytest.mark.full
def test_memory_and_traffic_follow_the_batch_and_not_the_tables():
    def compiled(rows):
        specs, optimizer = [(rows, 8), (rows // 8, 8)], refimpl.rowwise_adagrad()
        tbe = refimpl.ShardedTableBatchedEmbedding(
            specs, mesh=mesh_of(4), placement=["row", "table"], optimizer=optimizer
        )

        def step(state, indices, offsets):
            return tbe.step(state, tbe.lookup(state, indices, offsets), indices, offsets)

        batch = draw(0, specs, [0, 1])[:2]
        return jax.jit(step, donate_argnums=0).lower(tbe.abstract_state(), *batch).compile()

    small, large = compiled(2**16), compiled(2**26)
    assert sent(small) == sent(large)
    assert 0 < max(sent(large)) <= RANKS * CAPACITY * 8
    memory, table = large.memory_analysis(), 2**26 * 8 * 4
    assert memory.argument_size_in_bytes < table / 2
    assert memory.temp_size_in_bytes == small.memory_analysis().temp_size_in_bytes < 2**20


def test_a_device_reads_only_its_rows_of_a_table_on_the_host():
    class Watched(np.ndarray):
        def __getitem__(self, index):
            lengths.append(len(part := np.asarray(self)[index]))
            return part

        def __array_function__(self, *_):
            raise AssertionError("the whole table was used")

    lengths, table = [], random(0, (1001, 8))
    tbe = refimpl.ShardedTableBatchedEmbedding([table.shape], mesh=mesh_of(4))
    state = tbe.init([table.view(Watched)])
    assert max(lengths) == 251
    assert {shard.data.shape for shard in state.weights[0].addressable_shards} == {(1, 251, 8)}
    assert_same_bits(tbe.weights(state), [table])


def test_a_bad_batch_on_one_rank_is_refused_on_all():
    tbe = refimpl.ShardedTableBatchedEmbedding([(6, 4)], mesh=mesh_of(2))
    state = tbe.init([random(0, (6, 4))])

    @jax.jit
    def step(indices, offsets):
        out = tbe.lookup(state, indices, offsets)
        return out, tbe.step(state, jnp.ones_like(out), indices, offsets)

    for batch, problem, counts in [
        ([[[0, 1], [2, 6]], [[0, 2], [0, 2]]], "rows of their tables: found 6", (1, 0)),
        ([[[0, 1], [2, 3]], [[0, 2], [0, 3]]], "within the 2 ids: found 3", (0, 1)),
    ]:
        batch = np.array(batch)
        out, after = step(*batch)
        assert np.isnan(out).all()
        assert_same_bits(after, state)
        assert tuple(tbe.check_bounds(*batch)) == counts
        with pytest.raises(ValueError, match=problem):
            tbe.lookup(state, *batch)
        checked = jax.jit(checkify.checkify(lambda *batch: tbe.lookup(state, *batch)))
        assert problem in checked(*batch)[0].get()


@pytest.mark.parametrize(
    ("options", "batch", "problem"),
    [
        ({"shards": 3}, None, "multiple of the 2 devices"),
        ({"axis": "z"}, None, "axis must name"),
        ({"placement": "column"}, None, "placement must be"),
        ({"placement": 2}, None, "shard from 0 to 1"),
        ({"placement": [2]}, None, "shard from 0 to 1"),
        ({}, ([0], [0, 1]), "must be 2-D"),
        ({}, ([[0]] * 3, [[0, 1]] * 3), "multiple of the 2 devices"),
        ({}, ([[0]] * 2, [[0, 1]] * 2, None, [[1, 0]]), "same count on each"),
        ({"shards": 4}, ([[0]] * 2, [[0, 1]] * 2), "other tables or shards"),
    ],
)
def test_bad_arguments_are_named(options, batch, problem):
    build = functools.partial(refimpl.ShardedTableBatchedEmbedding, [(8, 4)], mesh=mesh_of(2))
    with pytest.raises(ValueError, match=problem):
        build(**options).lookup(build().abstract_state(), *batch)

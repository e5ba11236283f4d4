"""What each platform is given, and the TPU's integer arithmetic, run on the CPU."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import refimpl
from refimpl import arith, reductions
from refimpl.arith import casts, dispatch
from refimpl.arith.backends import emulation, flushing
from refimpl.arith.xla import boundary
from tests import rational
from tests.helpers import DTYPES, assert_same_bits, check_json, random, run_steps
from tests.platforms import emulated
from tests.test_arith import compute, reference

PLATFORMS = ["tpu", "cuda", "cpu", "rocm"]


@pytest.fixture
def as_on_a_tpu(monkeypatch):
    """From its call on, kernels are lowered for the CPU as they would be for a TPU."""

    def switch():
        jax.clear_caches()
        monkeypatch.setattr(boundary, "WITHOUT_DOUBLES", "cpu")

    yield switch
    jax.clear_caches()


def lowered_for(platform, function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.full(but=["float32"])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_operations_round_once_on_integers(dtype):
    operands, expected = reference(dtype, False)
    actual = emulated(lambda *xs: compute(dtype, False, np.int32(0), xs), *operands)
    assert_same_bits(actual, expected)


@pytest.mark.full
def test_flushing_does_not_rely_on_hardware_that_flushes(monkeypatch):
    """With every f32 in software, subnormals arise as they do on a GPU."""
    monkeypatch.setattr(
        emulation, "_needs_software", lambda _, dtypes: any(t.kind == "f" for t in dtypes)
    )
    for name in ("_FMA", "_DIV", "_SQRT"):
        portable = dataclasses.replace(getattr(flushing, name), on_integers=None)
        monkeypatch.setattr(flushing, name, portable)
    operands, expected = reference("float32", False)
    actual = emulated(lambda *xs: compute("float32", False, np.int32(0), xs), *operands)
    assert_same_bits(actual, expected)


def test_software_doubles_are_ieee():
    operands, expected = reference("float64", True)

    def plain(a, b, c):
        results = {
            name: rational.OPERATIONS[name](a, b, c) for name in ("add", "sub", "mul", "div")
        }
        return results | {"sqrt": jnp.sqrt(a), "fma": arith.SCALARS.fma(a, b, c)}

    assert_same_bits(emulated(plain, *operands), expected)


def test_the_other_operations_on_software_doubles_are_numpys():
    a, b, _ = reference("float64", True)[0]
    halves = np.concatenate([np.arange(-20, 20) / 4, 2.0**52 + np.arange(-4, 4) / 2])
    a, b = np.concatenate([a, halves]), np.concatenate([b, halves[::-1]])
    whole = np.random.default_rng(0).integers(-(2**63), 2**63, 500) >> np.arange(500) % 64
    whole[:3] = -(2**63), 2**53 + 1, 2**53 + 3

    def everything(xp, a, b, whole):
        unary = [xp.abs, xp.negative, xp.floor, xp.ceil, xp.rint, xp.isfinite, xp.signbit]
        binary = [xp.fmod, xp.copysign, xp.less, xp.less_equal, xp.greater, xp.greater_equal]
        rows, bounded = a.reshape(-1, 4), xp.where(xp.abs(a) < 2.0**62, a, 0)
        # NumPy leaves the sign of these zeros open.
        unsigned = [xp.sign(a), xp.maximum(a, b), xp.minimum(a, b), rows.max(1), rows.min(1)]
        return [
            [f(a) for f in unary] + [f(a, b) for f in (*binary, xp.equal, xp.not_equal)],
            [x + 0.5 - 0.5 * (x != 0) for x in unsigned],
            [a.astype(t) for t in ("float32", "float16", bool)],
            [a.astype(t).astype("float64") for t in ("float32", "float16")],
            [bounded.astype("int64"), whole.astype("float64"), xp.arange(9, dtype="float64")],
        ]

    with np.errstate(all="ignore"):
        expected = everything(np, a, b, whole)
    assert_same_bits(emulated(functools.partial(everything, jnp), a, b, whole), expected)


def test_where_numpy_has_no_counterpart_software_doubles_are_xlas(x64):
    a = np.concatenate([reference("float64", True)[0][0], np.arange(-20, 20) / 4])
    a = np.concatenate([a, reference("float32", True)[0][0].astype(np.float64) * (1 + 2.0**-24)])

    def everything(a):
        narrowed = [lax.reduce_precision(a, *bits) for bits in ((8, 23), (8, 7), (5, 10))]
        gathered = a.at[jnp.array([1, len(a)])].get(mode="fill", fill_value=2.5)
        return narrowed, lax.round(a), a.astype("int32"), a.astype("uint32"), gathered

    assert_same_bits(emulated(everything, a), jax.jit(everything)(a))


GOLDENS = [
    "torch/adam-float32-no-momentum",
    "torch/sgd-float16-all-options",
    "torch/embedding_bag-bfloat16-mean-2d",
    "torch/sum-float32-tiny",
    "torch/clip_grad_norm-float32-special",
    "fbgemm/table_adagrad-float32-plain",
    "fbgemm/permute-bfloat16-repeats",
]


@pytest.mark.full
def test_goldens_replay_as_on_a_tpu(capsys, monkeypatch, as_on_a_tpu):
    monkeypatch.setattr("parity.check.runner.worker_count", lambda: 1)
    as_on_a_tpu()
    _, results = check_json(capsys, *(f"-k{name}" for name in GOLDENS))
    assert {r["name"]: r["verdict"] for r in results} == dict.fromkeys(GOLDENS, "exact")


@pytest.mark.full
def test_transformations_as_on_a_tpu(as_on_a_tpu):
    tx, (params, *grads) = refimpl.sgd(0.1, momentum=0.9, opmath="float64"), random(0, (3, 16))
    mesh, split = jax.make_mesh((1,), ("devices",)), PartitionSpec("devices")

    def train(params, grads):
        return tx.step(grads, tx.init(params), params)[0]

    def average(x):
        return reductions.mean(x, keepdims=True, order=reductions.Sequential())

    def everything():
        def both(params, grads):
            return train(params, grads), average(grads)

        sharded = jax.shard_map(both, mesh=mesh, in_specs=split, out_specs=split)
        placed = jax.device_put((params, grads[0]), jax.NamedSharding(mesh, split))
        with jax.set_mesh(mesh):
            on_a_mesh = jax.jit(sharded)(*placed), jax.jit(train)(*placed)
        return (
            on_a_mesh,
            jax.vmap(train, (None, 0))(params, np.stack(grads)),
            jax.jit(jax.value_and_grad(lambda x: average(x)[0]))(params),
            jax.export.export(jax.jit(train), platforms=PLATFORMS)(params, grads[0]).call(*grads),
        )

    expected = everything()
    as_on_a_tpu()
    assert "f64>" not in lowered_for("cpu", train, params, grads[0])
    assert_same_bits(everything(), expected)


def test_vmap_leaves_the_step_count_without_a_batch_axis():
    tx, (params, *grads) = refimpl.sgd(momentum=0.9), random(1, (3, 4))
    count = jax.vmap(lambda g: tx.step(g, tx.init(params), params)[1].step, out_axes=None)
    assert count(np.stack(grads)) == 1


def test_an_operation_aligns_its_batch_axes(x64):
    a, b, c = random(2, (5, 3), "float64"), random(3, 3, "float64"), random(4, (2, 5), "float64")
    expected = np.stack([arith.SCALARS.fma(a[:, i], b[i], c) for i in range(3)])
    assert_same_bits(jax.vmap(arith.SCALARS.fma, (1, 0, None))(a, b, c), expected)


def dense_step(tx, dtype="float32"):
    def run(x):
        x = x.astype(dtype)
        return tx.update(x, tx.init(x), x, grad_scale=x[0, 0])

    return run


def table_step(optimizer, dtype="float32", **options):
    def run(x):
        tbe = refimpl.TableBatchedEmbedding([x.shape], optimizer=optimizer, **options)
        state, batch = tbe.init([x.astype(dtype)]), (jnp.arange(8), jnp.array([0, 3, 8]))
        out, pullback = jax.vjp(lambda scales: tbe.lookup(state, *batch, scales), x[:, 0])
        return pullback(out), tbe.step(state, out, *batch, x[:, 0], key=jax.random.key(0))

    return run


def bag_step(**options):
    def total(x):
        return refimpl.embedding_bag(jnp.arange(8), x, jnp.array([0, 3]), **options).sum()

    return jax.value_and_grad(total)


KERNELS = {
    "adamw": dense_step(refimpl.adamw(lambda count: 1.0 / (count + 1))),
    "adam-cuda-2.10": dense_step(refimpl.adam(match="cuda-2.10"), "float16"),
    "adagrad": dense_step(refimpl.adagrad(initial_accumulator_value=0.1), "bfloat16"),
    "adamw-loop": dense_step(refimpl.adamw(np.float32(0.1), fused=False)),
    "adagrad-foreach": dense_step(refimpl.adagrad(fused=False, foreach=True), "bfloat16"),
    "rmsprop": dense_step(refimpl.rmsprop(momentum=0.9, centered=True)),
    "adagradw": dense_step(refimpl.adagradw(counter_halflife=5)),
    "clip": dense_step(refimpl.chain(refimpl.clip_grad_norm(1.0), refimpl.sgd())),
    "table-doubles": table_step(refimpl.adagrad(opmath="float64"), pooling="mean"),
    "table-decay": table_step(
        refimpl.rowwise_adagrad(weight_decay=0.1, weight_decay_mode="decouple_global"), "float16"
    ),
    "table-cuda": table_step(refimpl.adagradw(match="cuda")),
    "bag": bag_step(max_norm=1.0, norm_type=3.0),
    "bag-cuda": bag_step(match="cuda"),
    "exact-variance": lambda x: reductions.var(x, order=reductions.Exact()),
}


@pytest.mark.full(but=["adamw", "rmsprop", "bag"])
@pytest.mark.parametrize("name", KERNELS)
def test_a_tpu_gets_no_doubles_and_no_approximate_operation(name):
    text = lowered_for("tpu", KERNELS[name], np.ones((8, 4), np.float32))
    assert "f64>" not in text
    found = re.findall(r"stablehlo\.(divide|sqrt|rsqrt|power|exponential) .*f\d+>", text)
    assert found == ["divide"] * (name == "adamw"), "only the user's schedule divides"


def test_a_tpu_refuses_stored_doubles(x64):
    tx, x = refimpl.sgd(), np.ones(3)
    for function in (reductions.sum, lambda x: tx.step(x, tx.init(x), x)):
        with pytest.raises(TypeError, match="a TPU has no IEEE float64"):
            lowered_for("tpu", function, x)
        assert "f64>" in lowered_for("cuda", function, x)


@pytest.mark.parametrize(
    "function",
    [jnp.exp, jnp.sum, jnp.argmax, jax.checkpoint(lambda x: x * x)],
    ids=["exp", "sum", "argmax", "nested"],
)
def test_a_tpu_refuses_what_it_has_no_exact_version_of(function):
    def in_doubles(x):
        return function(x.astype(jnp.float64)).astype(x.dtype)

    with pytest.raises(NotImplementedError, match="no exact float64"):
        lowered_for("tpu", arith.kernel()(in_doubles), np.ones(3, np.float32))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_gpu_gets_half_casts_that_it_cannot_drop(dtype):
    def round_trip(x):
        return casts.promote_half(casts.narrow(x, dtype, keep_subnormals=False))

    x = np.concatenate([random(5, 999, kind="special"), random(6, 999, kind="wide")])
    assert "select" in lowered_for("cuda", round_trip, x)
    assert "select" not in lowered_for("cpu", round_trip, x)
    with np.errstate(over="ignore"):
        expected = x.astype(jnp.dtype(dtype)).astype(np.float32)
    assert_same_bits(jax.export.export(jax.jit(round_trip))(x).call(x), expected)


def test_an_export_for_every_platform_keeps_the_bits():
    """`call` runs the serialised StableHLO. The small leaf once went wrong beside a large one."""
    tx = refimpl.adamw()
    sizes = {"large": dispatch.NATIVE_FROM_SIZE + 3, "small": 3}
    params, *gradients = (
        {name: random(seed, size) for name, size in sizes.items()} for seed in range(4)
    )
    state, expected = tx.init(params), run_steps(tx, params, gradients)
    exported = jax.export.export(jax.jit(tx.step), platforms=PLATFORMS)(params, state, params)
    step = jax.jit(exported.call)
    for grads in gradients:
        params, state = step(grads, state, params)
    assert_same_bits((params, state), expected)

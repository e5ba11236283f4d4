"""What needs no torch: paths and errors. tests/live/test_checkpoints.py has the exact runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import refimpl
from refimpl import checkpoint
from tests.helpers import assert_same_bits, random
from tests.meshes import mesh_of

ADAMW = {
    "lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.3, "amsgrad": False,
    "fused": True, "decoupled_weight_decay": True,
}  # fmt: skip
SGD = {
    "lr": 0.5,
    "momentum": 0,
    "dampening": 0,
    "weight_decay": 0,
    "nesterov": False,
    "fused": True,
}


def saved(group=ADAMW, **more):
    """A model with one linear layer, and its optimizer after three steps."""
    model = {"fc.weight": random(0, (2, 3)), "fc.bias": random(1, 2)}
    state = {
        key: {"step": np.array(3, "float32"), "exp_avg": x / 2, "exp_avg_sq": x * x}
        for key, x in enumerate(model.values())
    }
    groups = [group | {"params": [key], "param_names": [name]} for key, name in enumerate(model)]
    return model | more, {"state": state if group is ADAMW else {}, "param_groups": groups}


def shapes(**leaves):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in leaves.items()}


def test_paths_and_transposes_build_nested_dicts():
    model, optimizer = saved()
    paths, transposes = {"fc.weight": ("layers", 0, "w")}, {"fc.weight": (1, 0)}
    run = checkpoint.from_torch(model, optimizer, paths=paths, transposes=transposes)
    expected = {"layers": {0: {"w": model["fc.weight"].T}}, "fc": {"bias": model["fc.bias"]}}
    assert_same_bits(run.params, expected)
    inner = run.state.inner_states["0"].inner_state
    assert_same_bits(inner.exp_avg["layers"][0]["w"], model["fc.weight"].T / 2)
    assert (inner.count, inner.step["layers"][0]["w"]) == (3, 3)
    np.testing.assert_equal(run.to_torch(run.params, run.state), (model, optimizer))


def test_attention_heads_split_an_axis():
    weight, like = random(0, (6, 4)), shapes(kernel=(4, 2, 3))
    run = checkpoint.from_torch({"weight": weight}, like=like, transposes={"weight": (1, 2, 0)})
    assert_same_bits(run.params["kernel"], weight.T.reshape(4, 2, 3))
    assert_same_bits(run.to_torch(run.params)[0], {"weight": weight})


@pytest.mark.parametrize(("name", "axes"), [("weight_hh_l0", (1, 0)), ("old.kernel", (0, 1))])
def test_a_square_matrix_is_transposed_into_a_kernel(name, axes):
    weight, like = random(0, (3, 3)), shapes(kernel=(3, 3))
    run = checkpoint.from_torch({name: weight}, like=like, paths={name: "kernel"})
    assert_same_bits(run.params["kernel"], weight.transpose(axes))


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"initial_lr": 0.5, "max_momentum": 0.9}, "unless you pass momentum"),
        ({"lr": np.array(0.5, "float32"), "fused": None}, "had a tensor lr"),
    ],
)
def test_a_schedule_that_is_not_the_whole_story_is_warned_of(keys, warning):
    with pytest.warns(UserWarning, match=warning):
        checkpoint.from_torch(*saved(SGD | keys), learning_rate=refimpl.tabulated([0.1]), count=0)


def test_a_sharded_table_is_never_put_on_one_device(monkeypatch):
    tbe = refimpl.ShardedTableBatchedEmbedding(
        [(9, 4)], mesh=mesh_of(2), optimizer=refimpl.adagrad()
    )
    monkeypatch.delattr("refimpl.checkpoint.fbgemm.on_device")
    table, sums = random(0, (9, 4)), random(1, (9, 4))
    state = checkpoint.from_fbgemm(tbe, [table], [{"sum": sums}], count=3)
    table[...] = 0
    restored = tbe.weights(state)[0], tbe.optimizer_state(state)[0]["momentum1"]
    assert_same_bits(restored, (random(0, (9, 4)), sums))


def test_tied_frozen_and_carried_entries():
    frozen, batches = np.array([-0.0, 1e-40], "float32"), np.array(5)
    model, optimizer = saved(SGD | {"name": "all"}, frozen=frozen, batches=batches, mask=frozen)
    model["head.weight"] = model["fc.weight"]
    paths = {"head.weight": "fc.weight", "frozen": "frozen", "batches": "batches", "mask": None}
    run = checkpoint.from_torch(model, optimizer, paths=paths, carry=["name"], clip=100.0)
    grads = jax.tree.map(jnp.ones_like, run.params) | {"frozen": jnp.full(2, 1e9)}
    written = run.to_torch(*jax.jit(run.tx.step)(grads, run.state, run.params))
    moved = {name: model[name] - 0.5 for name in ("fc.weight", "fc.bias", "head.weight")}
    assert_same_bits(written[0], model | moved)
    assert written[1] == optimizer


def test_parameters_and_state_are_sharded_as_like_is():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    like = jax.tree.map(lambda x: x.update(sharding=sharding), shapes(weight=(2, 3), bias=(2,)))
    run = checkpoint.from_torch(*saved(), like={"fc": like})
    arrays = [x for x in jax.tree.leaves((run.params, run.state)) if x.ndim]
    assert [x.addressable_shards[0].data.shape[0] for x in arrays] == [1] * 6
    np.testing.assert_equal(run.to_torch(run.params, run.state), saved())


def test_the_groups_are_written_with_the_next_steps_values():
    model, optimizer = saved(SGD | {"initial_lr": 0.5})
    with pytest.warns(UserWarning, match="had a scheduler"):
        checkpoint.from_torch(model, optimizer)
    schedule = refimpl.tabulated([0.1, 0.2, 0.3])
    with pytest.raises(ValueError, match="SGD does not count its steps"):
        checkpoint.from_torch(model, optimizer, learning_rate=schedule)
    rates = [schedule, optax.constant_schedule(0.25)]
    run = checkpoint.from_torch(model, optimizer, learning_rate=rates, count=1)
    groups = run.to_torch(run.params, run.state, weight_decay=[0.7, 0.0])[1]["param_groups"]
    assert [(x["lr"], x["weight_decay"]) for x in groups] == [(0.2, 0.7), (0.25, 0.0)]


def first_group(**changes):
    return lambda optimizer: optimizer["param_groups"][0].update(changes)


def first_state(**changes):
    return lambda optimizer: optimizer["state"][0].update(changes)


def without(key):
    return lambda optimizer: [
        x.pop(key, 0) for x in (optimizer["param_groups"][0], optimizer["state"][0])
    ]


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (first_group(lr_scale=2), {}, r"param_groups\[0\] has the unknown option 'lr_scale'"),
        (first_group(fused=None, capturable=True), {}, "capturable=True"),
        (first_group(amsgrad=True), {}, "'fc.weight' lacks 'max_exp_avg_sq'"),
        (first_group(param_names=["w"]), {}, "has 'w', which the model's state lacks"),
        (without("eps"), {}, "lacks 'eps'"),
        (without("param_names"), {}, "pass names"),
        (without("decoupled_weight_decay"), {}, "saved Adam and AdamW alike"),
        (without("exp_avg"), {}, "'fc.weight' lacks 'exp_avg'"),
        (without("step"), {}, "'fc.weight' lacks 'step'"),
        (first_state(kahan=0), {}, "has 'kahan', which Adam has not"),
        (first_state(step=2.5), {}, "'step' .* must be one whole number"),
        (first_state(exp_avg=np.ones((3, 2), "f4")), {}, r"'exp_avg' .* has shape \(3, 2\)"),
        (first_state(exp_avg=np.ones((2, 3), "f2")), {}, "is float16, .* state_dtype"),
        (lambda x: x["state"].update({7: {}}), {}, "state for 7, which is in no group"),
        (lambda x: x.update(epoch=1), {}, "must be a state_dict.*'epoch'"),
        (None, {"names": ["fc.bias"]}, "names has 1 entries for 2"),
        (None, {"names": ["fc.bias", "fc.weight"]}, "own param_names in another order"),
        (without("param_names"), {"names": ["fc.bias", "fc.weight"]}, "'fc.bias' does not fit"),
        (None, {"clip": {"max_norm": 1.0, "names": ["fc.bias"]}}, "lacks the parameter at"),
        (None, {"clip": {"max_norm": 1.0, "names": ["typo"]}}, "clip's names has 'typo'"),
        (None, {"layers": {"fc.weight": "Conv"}}, "layers needs like"),
        (None, {"momentum": 0.9}, "unknown option 'momentum': Adam has"),
        (None, {"eps": [0.1]}, "eps has 1 entries for 2 parameter groups"),
        (None, {"paths": {"typo": "x"}}, "paths has 'typo'"),
        (None, {"paths": lambda _: "x"}, "share the path 'x', but differ"),
        (None, {"paths": {"fc.bias": "fc"}}, "leads through the leaf"),
        (None, {"transposes": {"fc.bias": (1, 0)}}, "transposes of 'fc.bias'"),
        (None, {"like": {"fc": shapes(w=(2, 3), bias=(2,))}}, "'fc.weight' has no leaf.*'fc.w'"),
        (None, {"like": {"fc": shapes(weight=(2, 3), bias=(2,), x=())}}, "nothing for 'fc.x'"),
        (None, {"like": {"fc": shapes(weight=(3, 2), bias=(2,))}}, r"has shape \(2, 3\), but"),
        (None, {"like": {"fc": shapes(kernel=(2, 3), bias=(2,))}}, r"transposed by \(1, 0\)"),
        (None, {"like": {"fc": shapes(weight=(6,), bias=(2,))}}, r"has shape \(2, 3\), but"),
    ],
)
def test_what_does_not_fit_is_named(edit, options, message):
    model, optimizer = saved()
    if edit:
        edit(optimizer)
    with pytest.raises((ValueError, TypeError), match=message):
        checkpoint.from_torch(model, optimizer, **options)


def test_nothing_is_dropped_or_narrowed_silently():
    with pytest.raises(ValueError, match="'buffer' is not in the optimizer"):
        checkpoint.from_torch(*saved(buffer=np.ones(1)))
    for wide in (np.ones(1), np.array(2**40)):
        with pytest.raises(TypeError, match=r"'x' is .*64, which JAX narrows"):
            checkpoint.from_torch({"x": wide})
    with pytest.raises(TypeError, match="'x' is float16, but 'x' of like is float32"):
        checkpoint.from_torch({"x": np.ones(1, "float16")}, like=shapes(x=(1,)))
    run = checkpoint.from_torch(*saved())
    with pytest.raises(ValueError, match="not the tree of this run: see 'more'"):
        run.to_torch(run.params | {"more": jnp.ones(1)}, run.state)
    with pytest.raises(ValueError, match=r"'fc.bias' does not fit this run: .* has shape \(3,\)"):
        run.to_torch({"fc": run.params["fc"] | {"bias": jnp.ones(3)}})
    with pytest.raises(ValueError, match="state is not that of this run"):
        run.to_torch(run.params, optax.sgd(0.1).init(run.params))
    with pytest.raises(TypeError, match="unknown hyperparameter 'lr'"):
        run.to_torch(run.params, run.state, lr=0.1)


def test_torchrecs_keys_go_both_ways():
    """The keys and shapes are those of TorchRec 1.9.2 with AdagradW."""
    rows = {"users": 9, "movies": 7}
    keys = {name: f"sparse.embedding_bags.{name}.weight" for name in rows}
    model = {keys[name]: random(size, (size, 4)) for name, size in rows.items()}
    entries = {
        keys[name]: {f"{name}.iter": np.array([20])}
        | {
            f"{name}.{slot}": np.arange(size, dtype="float32") + shift
            for shift, slot in enumerate(["momentum1", "prev_iter", "row_counter"])
        }
        for name, size in rows.items()
    }
    tbe = refimpl.TableBatchedEmbedding([(9, 4), (7, 4)], optimizer=refimpl.adagradw())
    optimizer, tables = {"state": entries}, list(keys.values())
    state = checkpoint.from_torchrec(tbe, model, optimizer, tables, count=18)
    movies = tbe.optimizer_state(state)[1]
    assert (movies["count"], movies["iter"], movies["prev_iter"][6]) == (18, 20, 7)
    written = checkpoint.to_torchrec(tbe, state, optimizer, tables)
    assert_same_bits(written, (model, optimizer, 20))

    short = {key: {name: x[:1] for name, x in entry.items()} for key, entry in entries.items()}
    with pytest.raises(ValueError, match="momentum1' does not fit like"):
        checkpoint.to_torchrec(tbe, state, {"state": short}, tables)
    entries[keys["users"]]["users.iter"] = np.array([21])
    with pytest.raises(ValueError, match="'iter' must be one value for all tables, got 20, 21"):
        checkpoint.from_torchrec(tbe, model, optimizer, tables, count=18)
    with pytest.raises(ValueError, match="lacks 'typo'"):
        checkpoint.from_torchrec(tbe, model, optimizer, ["typo"], count=18)


def test_lengths_become_offsets_under_jit():
    offsets = jax.jit(checkpoint.offsets_from_lengths)
    assert offsets(np.array([[2, 0], [1, 3]])).tolist() == [0, 2, 2, 3, 6]
    assert checkpoint.offsets_from_lengths([]).tolist() == [0]
    with pytest.raises(TypeError, match="lengths must be integers"):
        checkpoint.offsets_from_lengths([0.5])

"""The state of parameters that carry Flax's sharding annotations."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import refimpl
from tests.helpers import assert_same_bits, random

AXES = "x", None
WEIGHTS = random(0, (4, 8))


@pytest.fixture
def mesh():
    return jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))


def specs_of(tree):
    return jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, P))


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (refimpl.adamw(), [P(), P(), P(*AXES), P(*AXES)]),
        (refimpl.rowwise_adagrad(), [P(), P(), P("x")]),
    ],
    ids=["dense", "row-wise"],
)
class TestSpecsFitTheState:
    def test_linen(self, tx, expected, mesh):
        params = {"w": linen.Partitioned(jnp.asarray(WEIGHTS), AXES)}
        state = jax.eval_shape(tx.init, params)
        assert specs_of(linen.get_partition_spec(state)) == expected

        shardings = linen.get_sharding((params, state), mesh)
        state = jax.jit(tx.init, out_shardings=shardings[1])(params)
        found = jax.jit(tx.step, out_shardings=shardings)(params, state, params)
        plain = linen.unbox(params)
        assert_same_bits(linen.unbox(found), tx.step(plain, tx.init(plain), plain))

    @pytest.mark.parametrize("kind", [nnx.Optimizer, refimpl.nn.Optimizer])
    def test_nnx(self, tx, expected, kind, mesh):
        with jax.set_mesh(mesh):
            model = nnx.Dict(w=nnx.Param(jnp.asarray(WEIGHTS), out_sharding=AXES))
            optimizer = kind(model, tx, wrt=nnx.Param)
            specs = nnx.get_partition_spec(nnx.state(optimizer.opt_state))
            assert sorted(specs_of(specs), key=len) == expected
            optimizer.update(model, nnx.state(model))
        assert model["w"].out_sharding == AXES
        assert (model["w"][...] != WEIGHTS).all()


def test_a_state_with_its_parameters_annotations_on_every_field_still_opens(tmp_path):
    tx, params = refimpl.adamw(), {"w": linen.Partitioned(jnp.asarray(WEIGHTS), AXES)}
    _, state = tx.step(params, tx.init(params), params)
    old = state._replace(step={"w": linen.Partitioned(state.step["w"].value, AXES)})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", old)
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(tmp_path / "old", tx.init(params)), state)
    results = (jax.tree.leaves(tx.step(params, x, params)) for x in (old, state))
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("tx", "split"),
    [
        (refimpl.adamw(amsgrad=True, mask={"w": True}), 3),
        (refimpl.sgd(), 0),
        (refimpl.rmsprop(centered=True), 2),
        (refimpl.adagradw(), 0),
        (refimpl.chain(refimpl.clip_grad_norm(1.0), refimpl.adagrad()), 1),
        (refimpl.partition({"all": refimpl.sgd(momentum=0.5)}, lambda _: {"w": "all"}), 1),
    ],
)
def test_optax_maps_over_the_fields_that_are_like_the_parameters(tx, split, mesh):
    params, sharding = {"w": jnp.asarray(WEIGHTS)}, NamedSharding(mesh, P(*AXES))
    shardings = optax.tree_map_params(
        tx,
        lambda _, sharding: sharding,
        tx.init(params),
        {"w": sharding},
        transform_non_params=lambda _: NamedSharding(mesh, P()),
    )
    state = jax.jit(tx.init, out_shardings=shardings)(params)
    is_split = [not x.is_fully_replicated for x in jax.tree.leaves(state)]
    assert is_split == [x.ndim == 2 for x in jax.tree.leaves(state)]
    assert sum(is_split) == split

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import refimpl

PARAMS = {"w": jnp.ones((3, 2)), "b": jnp.ones(2)}


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (refimpl.adam, {"learning_rate": -1}, "learning_rate must be in"),
        (refimpl.adam, {"learning_rate": float("nan")}, "learning_rate must be in"),
        (refimpl.adam, {"learning_rate": jnp.ones(2)}, "learning_rate must have one element"),
        (refimpl.adam, {"learning_rate": "0.1"}, "must be a real number"),
        (refimpl.adam, {"learning_rate": jnp.bfloat16(0.1)}, "bfloat16, too narrow"),
        (refimpl.adam, {"b1": 1.0}, r"b1 must be in \[0, 1\)"),
        (refimpl.adam, {"b1": refimpl.tabulated([1.5])}, "b1 must be in"),
        (refimpl.adamw, {"b2": refimpl.double(-0.1)}, "b2 must be in"),
        (refimpl.adamw, {"eps": -1e-8}, "eps must be in"),
        (refimpl.adamw, {"weight_decay": jnp.float32(-1)}, "weight_decay must be in"),
        (refimpl.sgd, {"momentum": -0.5}, "momentum must be in"),
        (refimpl.sgd, {"nesterov": True}, "nesterov needs"),
        (refimpl.sgd, {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "nesterov needs"),
        (refimpl.adagrad, {"lr_decay": -1}, "lr_decay must be in"),
        (refimpl.adagrad, {"initial_accumulator_value": -1}, "initial_accumulator_value"),
        (refimpl.adagrad, {"match": "tpu"}, "match must be one of 'cpu', 'cuda'"),
        (refimpl.adagrad, {"foreach": True}, "foreach=True needs fused=False"),
        (refimpl.sgd, {"fused": False, "threads": 0}, "threads must be a positive integer"),
        (refimpl.adam, {"fused": False, "opmath": "float64"}, "opmath needs fused=True"),
        (refimpl.adam, {"fused": False, "state_dtype": "float32"}, "state_dtype needs fused=True"),
        (refimpl.adamw, {"fused": False, "match": "cuda-2.10"}, "not reproduced for match"),
        (refimpl.sgd, {"fused": False, "foreach": False, "match": "cuda"}, "foreach=False is not"),
        (refimpl.adagrad, {"opmath": "int32"}, "opmath must be"),
        (refimpl.adagrad, {"state_dtype": "quad"}, "state_dtype must be"),
        (refimpl.adagrad, {"subnormals": True}, "subnormals must be"),
        (refimpl.rowwise_adagrad, {"weight_decay_mode": "L3"}, "must be one of 'none', 'l2'"),
        (refimpl.rowwise_adagrad, {"counter_halflife": 5}, "needs weight_decay_mode='counter' or"),
        (
            refimpl.rowwise_adagrad,
            {"weight_decay_mode": "counter", "max_norm": 1},
            "max_norm needs",
        ),
        (refimpl.adagradw, {"eps": -1}, "eps must be in"),
        (refimpl.rmsprop, {"decay": -1}, "decay must be in"),
        (refimpl.rmsprop, {"match": "cuda-2.10"}, "not reproduced for match"),
    ],
)
def test_bad_hyperparameters(factory, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        factory(**options)


@pytest.mark.parametrize(
    ("options", "params", "message"),
    [
        ({}, {"w": jnp.ones(2, int)}, r"params\['w'\] is int32"),
        ({}, [jnp.ones(2, complex)], r"params\[0\] is complex64"),
        ({}, {"w": "text"}, "must be an array, got str"),
        ({}, np.ones(2), "float64, which JAX narrows"),
        ({"opmath": "bfloat16"}, PARAMS, "opmath=bfloat16 does not suit"),
        ({"state_dtype": "float64"}, PARAMS, "needs jax_enable_x64"),
        ({"mask": {"w": True}}, PARAMS, r"mask has no entry for params\['b'\]"),
        ({"mask": {"w": True, "b": True, "c": True}}, PARAMS, r"mask\['c'\] matches nothing"),
        ({"mask": {"w": np.ones(3), "b": True}}, PARAMS, "must be True or False"),
        ({"layout": (1, 0)}, PARAMS, r"layout of params\['b'\] must be a permutation"),
    ],
)
def test_bad_parameters(options, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        refimpl.adam(**options).init(params)


@pytest.mark.parametrize(
    ("factory", "changes", "message"),
    [
        (refimpl.adam, {"params": None}, "params is missing"),
        (refimpl.adam, {"grads": {"w": PARAMS["w"]}}, "grads and params are different trees"),
        (refimpl.adam, {"grads": PARAMS | {"b": jnp.ones(3)}}, r"grads\['b'\] .* shape \(3,\)"),
        (refimpl.adam, {"grads": PARAMS | {"b": jnp.ones(2, int)}}, r"grads\['b'\] is int32"),
        (refimpl.adam, {"state": PARAMS}, "state must be the AdamState"),
        (refimpl.adam, {"state": refimpl.adam().init([1.0])}, "state and params are different"),
        (refimpl.adam, {"state": refimpl.adam().init({"w": 1.0, "b": 1.0})}, "exp_avg of params"),
        (lambda: refimpl.adam(amsgrad=True), {"state": refimpl.adam().init(PARAMS)}, "no max_exp"),
        (refimpl.adam, {"grad_scale": jnp.ones(2)}, "grad_scale must have one element"),
        (refimpl.adam, {"active": {"w": True}}, "active has no entry"),
        (refimpl.adam, {"learning_rate": lambda _: jnp.float16(1)}, "float16, too narrow"),
        (refimpl.sgd, {"momentum": 0.9}, "needs a buffer"),
        (refimpl.rmsprop, {"momentum": 0.9}, "needs a buffer"),
        (refimpl.adagradw, {"rows": [3]}, "holds the id 3, but there are 2 rows"),
        (refimpl.adagradw, {"rows": [-1]}, "holds the id -1"),
        (refimpl.adagradw, {"rows": np.array([2**32])}, "holds the id 4294967296"),
        (refimpl.adagradw, {"rows": np.ones(5, bool)}, r"has shape \(5,\)"),
        (refimpl.adagradw, {"rows": np.ones(2)}, "boolean mask or integer ids"),
    ],
)
@pytest.mark.parametrize("method", ["step", "update"])
def test_bad_steps(method, factory, changes, message):
    tx = factory()
    arguments = {"grads": PARAMS, "state": tx.init(PARAMS), "params": PARAMS} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(tx, method)(arguments.pop("grads"), arguments.pop("state"), **arguments)


@pytest.mark.parametrize("tx", [refimpl.adam(), refimpl.chain(optax.clip(1), refimpl.adam())])
def test_step_refuses_a_misspelt_keyword(tx):
    with pytest.raises(TypeError, match=r"step got lr=; it takes .*learning_rate"):
        tx.step(PARAMS, tx.init(PARAMS), PARAMS, lr=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: refimpl.chain(refimpl.adam(), optax.clip(1)), "must end in a refimpl optimizer"),
        (lambda: refimpl.tabulated([]), "at least one value"),
        (lambda: refimpl.tabulated([0.1, np.nan]), "nan among its values"),
        (lambda: jax.jit(refimpl.double)(0.1), "call it outside jit"),
        (
            lambda: jax.grad(lambda g: refimpl.sgd().step(g, refimpl.sgd().init(g), 1.0)[0])(1.0),
            "not differentiable",
        ),
    ],
)
def test_misuse(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_decay_without_a_mode_is_pointed_out():
    with pytest.warns(UserWarning, match="weight_decay has no effect"):
        refimpl.rowwise_adagrad(weight_decay=0.1)

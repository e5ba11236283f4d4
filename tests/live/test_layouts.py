"""A layer that `from_torch` takes gives PyTorch's outputs, and orders that files lose are found."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import linen, nnx

import parity
from refimpl.checkpoint import from_torch
from tests.helpers import assert_same_bits, random
from tests.live.helpers import to_numpy
from tests.test_docs import blocks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def abstract(layer, *arguments, **options):
    return nnx.eval_shape(lambda: layer(*arguments, **options, rngs=nnx.Rngs(0)))


def shapes(**leaves):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in leaves.items()}


def load(ours, state, **options):
    run = from_torch(state, like=nnx.state(ours, nnx.Param), **options)
    assert_same_bits(run.to_torch(run.params)[0], {k: to_numpy(x) for k, x in state.items()})
    nnx.update(ours, run.params)
    return ours


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, to_numpy(theirs), atol=1e-5)


def check_convolution(apply, theirs):
    x = torch.randn(1, theirs.in_channels, *[4] * len(theirs.kernel_size))
    assert_close(apply(to_numpy(x.movedim(1, -1))), theirs(x).movedim(1, -1))


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize(
    ("inputs", "outputs", "window"), [(4, 4, (2, 2)), (3, 2, (2, 3)), (2, 2, (3,)), (2, 2, (1, 1))]
)
def test_a_transposed_convolution(inputs, outputs, window, transpose_kernel):
    theirs = getattr(torch.nn, f"ConvTranspose{len(window)}d")(inputs, outputs, window, 2)
    options = {"padding": [(k - 1, k - 1) for k in window], "transpose_kernel": transpose_kernel}
    ours = abstract(nnx.ConvTranspose, inputs, outputs, window, 2, **options)
    check_convolution(load(ours, theirs.state_dict(), layers=ours), theirs)

    kind = "ConvTranspose(transpose_kernel=True)" if transpose_kernel else "ConvTranspose"
    like = shapes(kernel=ours.kernel.shape, bias=(outputs,))
    params = from_torch(theirs.state_dict(), like=like, layers={"weight": kind}).params
    ours = linen.ConvTranspose(outputs, window, 2, **options)
    check_convolution(lambda x: ours.apply({"params": params}, x), theirs)


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(4, 4, 1), (4, 2, 2), (4, 4, 4)])
def test_a_square_or_grouped_convolution(inputs, outputs, groups):
    theirs = torch.nn.Conv2d(inputs, outputs, 2, groups=groups)
    ours = abstract(nnx.Conv, inputs, outputs, (2, 2), padding="VALID", feature_group_count=groups)
    check_convolution(load(ours, theirs.state_dict(), layers=ours), theirs)


def test_a_convolution_of_unknown_kind_is_never_taken_in_silence():
    square, like = {"weight": random(0, (4, 4, 2, 2))}, shapes(kernel=(2, 2, 4, 4))
    with pytest.warns(UserWarning, match="fits a ConvTranspose too"):
        from_torch(square, like=like)
    with pytest.raises(ValueError, match="seems to be a ConvTranspose's"):
        from_torch(square, like={"ConvTranspose_0": like}, paths=lambda _: "ConvTranspose_0.kernel")
    with pytest.raises(ValueError, match="layers must give"):
        from_torch(square, like=like, layers={"weight": "Deconv"})
    with pytest.raises(ValueError, match="layers is not the model of like"):
        from_torch(square, like=like, layers=abstract(nnx.Embed, 2, 2))
    oblong, like = {"weight": random(0, (4, 3, 2, 2))}, shapes(kernel=(2, 2, 4, 3))
    with pytest.raises(ValueError, match="say so in layers"):
        from_torch(oblong, like=like)
    # Whoever gives the axes may have mirrored the window too.
    with pytest.warns(UserWarning, match="unless you have mirrored"):
        from_torch(oblong, like=like, transposes={"weight": (2, 3, 0, 1)})


def test_square_linear_and_embedding_layers():
    theirs = torch.nn.ModuleDict({"embed": torch.nn.Embedding(3, 3), "fc": torch.nn.Linear(3, 3)})
    ours = nnx.Dict(embed=abstract(nnx.Embed, 3, 3), fc=abstract(nnx.Linear, 3, 3))
    load(ours, theirs.state_dict())
    assert_close(ours.fc(ours.embed(jnp.arange(3))), theirs.fc(theirs.embed(torch.arange(3))))


def test_a_square_matrix_is_judged_by_its_neighbours():
    """GPT-2's `Conv1D` computes `x @ weight`."""
    state = {"attn.c_attn.weight": random(0, (2, 6)), "attn.c_proj.weight": random(1, (2, 2))}
    like = {"attn": {"c_attn": shapes(kernel=(2, 6)), "c_proj": shapes(kernel=(2, 2))}}
    with pytest.raises(ValueError, match=r"'attn.c_attn.weight' beside it is not transposed"):
        from_torch(state, like=like, transposes={"attn.c_attn.weight": None})
    params = from_torch(state, like=like, transposes=lambda _: None).params
    assert_same_bits(params["attn"]["c_proj"]["kernel"], state["attn.c_proj.weight"])

    square = {"weight": random(0, (2, 2))}
    with pytest.warns(UserWarning, match="may be the wrong way round"):
        from_torch(square, like=shapes(w=(2, 2)), paths={"weight": "w"})
    einsum = abstract(nnx.Einsum, "bi,oi->bo", (2, 2))
    with pytest.raises(ValueError, match="fits an Einsum in two ways"):
        from_torch(square, like=nnx.state(einsum), layers=einsum)


@pytest.mark.parametrize("heads", [1, 2])
def test_attention(heads):
    theirs = torch.nn.ModuleDict(
        {x: torch.nn.Linear(4, 4) for x in ("query", "key", "value", "out")}
    )
    ours, x = abstract(nnx.MultiHeadAttention, heads, 4, decode=False), torch.randn(3, 4)
    with pytest.raises(ValueError, match="no entry in transposes"):
        load(ours, theirs.state_dict())
    load(ours, theirs.state_dict(), layers=ours)
    split = (theirs[name](x).view(3, heads, -1).transpose(0, 1) for name in list(theirs)[:3])
    attended = torch.nn.functional.scaled_dot_product_attention(*split)
    assert_close(ours(to_numpy(x)), theirs.out(attended.transpose(0, 1).reshape(3, 4)))


@pytest.mark.parametrize("cell", ["LSTMCell", "RNNCell", "GRUCell"])
def test_a_recurrent_cell_keeps_both_biases_or_is_refused(cell):
    theirs, x, h = getattr(torch.nn, cell)(3, 3), torch.randn(1, 3), torch.randn(1, 3)
    kinds = {"LSTMCell": nnx.OptimizedLSTMCell, "RNNCell": nnx.SimpleCell, "GRUCell": nnx.GRUCell}
    ours, state = abstract(kinds[cell], 3, 3), theirs.state_dict()
    paths = {"weight_ih": "dense_i.kernel", "weight_hh": "dense_h.kernel"}
    paths["bias_ih"] = "dense_h.bias" if cell == "LSTMCell" else "dense_i.bias"
    with pytest.raises(ValueError, match="'bias_hh' is not zero"):
        load(ours, state, paths=paths | {"bias_hh": None})
    if cell == "GRUCell":
        theirs.bias_hh.data.zero_()
    state["bias_ih"] = state["bias_ih"] + state.pop("bias_hh")
    carry = (h, h) if cell == "LSTMCell" else h
    _, out = load(ours, state, paths=paths)(jax.tree.map(to_numpy, carry), to_numpy(x))
    assert_close(out, jax.tree.leaves(theirs(x, carry))[0])


def check_steps(model, optimizer, run, steps, **options):
    """With clipping, on the same gradients."""
    params, state, step = run.params, run.state, jax.jit(run.tx.step)
    for _ in range(steps):
        grads = {name: torch.randn_like(x) for name, x in model.named_parameters()}
        params, state = step(from_torch(grads, **options).params, state, params)
        for name, param in model.named_parameters():
            param.grad = grads[name]
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        assert_same_bits(state[0].total_norm, to_numpy(norm))
    expected = dict(model.state_dict()), optimizer.state_dict()["state"]
    written = run.to_torch(params, state)
    assert_same_bits((written[0], written[1]["state"]), jax.tree.map(to_numpy, expected))


def test_a_mirrored_kernel_trains_with_pytorchs_bits():
    """Its 54 elements leave a scalar tail, which the mirror moves."""
    theirs = torch.nn.ConvTranspose2d(3, 3, (2, 3), bias=False)
    optimizer = torch.optim.SGD(theirs.named_parameters(), 0.1, 0.9, 0.3, 0.01, fused=True)
    theirs.weight.grad = torch.randn_like(theirs.weight)
    optimizer.step()
    options = {"like": shapes(kernel=(2, 3, 3, 3)), "layers": {"weight": "ConvTranspose"}}
    run = from_torch(theirs.state_dict(), optimizer.state_dict(), clip=0.1, **options)
    check_steps(theirs, optimizer, run, 8, **options)


def stem_body_head():
    layers = [(name, torch.nn.Linear(2, 2)) for name in ("stem", "body", "head")]
    return torch.nn.Sequential(collections.OrderedDict(layers))


def through_safetensors(model, path, load=parity.load):
    safetensors.torch.save_file(model.state_dict(), path / "model.safetensors")
    return load(path / "model.safetensors")


def merged_from_two_files(path):
    state = parity.load(path)
    return {name: x for name, x in state.items() if name.startswith("stem")} | state


@pytest.mark.parametrize("read", [parity.load, safetensors.torch.load_file, merged_from_two_files])
def test_norms_are_added_in_the_optimizers_order_if_the_models_is_lost(tmp_path, read):
    model = stem_body_head()
    optimizer = torch.optim.SGD(model.named_parameters(), 0.1, fused=True)
    run = from_torch(through_safetensors(model, tmp_path, read), optimizer.state_dict(), clip=0.1)
    check_steps(model, optimizer, run, 20)


@pytest.mark.parametrize("names", [("0", "1", "2", "3"), ("stem", "body", "neck", "head")])
def test_a_sorted_state_without_biases_may_be_in_its_own_order(names):
    layers = [(name, torch.nn.Linear(2, 2, bias=False)) for name in names]
    model = torch.nn.Sequential(collections.OrderedDict(layers))
    named = list(model.named_parameters())
    # Numbers show that the optimizer's order is not the model's. Words do not.
    order = named[2:] + named[:2] if names[0] == "0" else named
    optimizer = torch.optim.SGD(order, 0.1, fused=True)
    with pytest.warns(UserWarning, match="in different orders"):
        run = from_torch(dict(sorted(model.state_dict().items())), optimizer.state_dict(), clip=0.1)
    check_steps(model, optimizer, run, 20)


def test_an_order_that_cannot_be_known_is_asked_for(tmp_path):
    model = stem_body_head()
    named, state = list(model.named_parameters()), through_safetensors(model, tmp_path)
    optimizer = torch.optim.SGD([{"params": named[::2]}, {"params": named[1::2]}], 0.1, fused=True)
    with pytest.warns(UserWarning, match="how their parameters interleave"):
        from_torch(state, optimizer.state_dict(), clip=0.1)
    backwards = torch.optim.SGD(named[::-1], 0.1, fused=True)
    with pytest.warns(UserWarning, match="in different orders"):
        from_torch(model.state_dict(), backwards.state_dict(), clip=0.1)
    run = from_torch(state, optimizer.state_dict(), clip={"max_norm": 0.1, "names": dict(named)})
    check_steps(model, optimizer, run, 20)
    # Or the order would not matter to these tests.
    alphabetical = {"max_norm": 0.1, "names": sorted(state)}
    run = from_torch(model.state_dict(), optimizer.state_dict(), clip=alphabetical)
    with pytest.raises(AssertionError):
        check_steps(model, optimizer, run, 20)


def test_the_documented_run_goes_to_jax_and_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks("checkpoints.md")[:3]:
        exec(block, names)
    assert names["optimizer"].state_dict()["state"][0]["step"] == 2
    assert_same_bits(to_numpy(names["model"].weight), names["params"]["weight"])

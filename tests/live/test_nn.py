import numpy as np
import pytest
import torch
from flax import nnx

import refimpl
from tests.helpers import assert_same_bits, random


@pytest.mark.full(but=["*max_norm*"])
@pytest.mark.parametrize(
    "options",
    [{"mode": "sum", "max_norm": 2.5, "include_last_offset": True}, {"padding_idx": 2}],
    ids=str,
)
def test_a_trained_embedding_bag_has_pytorchs_bits(options):
    ours = refimpl.nn.EmbeddingBag(11, 7, **options, rngs=nnx.Rngs(0))
    assert (not ours.weight[2].any()) == ("padding_idx" in options)
    theirs = torch.nn.EmbeddingBag(
        11, 7, _weight=torch.tensor(np.array(ours.weight[...])), **options
    )
    our_optimizer = refimpl.nn.Optimizer(ours, refimpl.adamw(0.1), wrt=nnx.Param)
    their_optimizer = torch.optim.AdamW(theirs.parameters(), 0.1, fused=True)

    @nnx.jit
    def step(bag, optimizer, ids, offsets, grad_out):
        optimizer.update(bag, nnx.grad(lambda bag: (bag(ids, offsets) * grad_out).sum())(bag))

    for seed in range(4):
        ids, offsets = np.random.default_rng(seed).integers(0, 11, 20), np.array([0, 6, 6, 20])
        out = theirs(torch.tensor(ids), torch.tensor(offsets))
        their_optimizer.zero_grad()
        out.backward(torch.tensor(grad_out := random(seed, out.shape)))
        their_optimizer.step()
        step(ours, our_optimizer, ids, offsets, grad_out)
        assert_same_bits(ours.weight[...], theirs.weight.detach().numpy())

"""Grouped key heads and rotary positions, against Llama's attention written in PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ranvier as rv
from ranvier import nn
from tests.nn.layers.harness import assert_close, normal, random_weights


def turned(x, positions, base):
    """`x` of `(batch, heads, steps, width)`, by the formula of Llama in `transformers`."""
    width = x.shape[-1]
    frequencies = 1.0 / base ** (torch.arange(0, width, 2).float() / width)
    angles = positions[..., None, :, None].float() * frequencies
    angles = torch.cat((angles, angles), dim=-1)
    swapped = torch.cat((-x[..., width // 2 :], x[..., : width // 2]), dim=-1)
    return x * angles.cos() + swapped * angles.sin()


@pytest.mark.parametrize(
    ("kv_heads", "base", "causal"),
    [(2, 10000, True), (1, None, True), (None, 50.0, False), (3, 1e6, False)],
)
def test_outputs_and_gradients_are_pytorchs(kv_heads, base, causal):
    layer = nn.MultiHeadAttention(6, kv_heads=kv_heads, rotary=base, causal=causal, name="a")
    model, x = nn.Input("x") >> layer, normal(2, 9, 24)
    weights, apply = random_weights(model, x), model.build()[1]
    params = rv.tree.map(lambda p: torch.tensor(np.array(p)), weights.params["a"])
    given = torch.tensor(x, requires_grad=True)

    def project(name, x):
        return x @ params[name]["kernel"] + params[name]["bias"]

    q, k, v = (
        project(name, given).unflatten(-1, (-1, 4)).transpose(1, 2)
        for name in ("query", "key", "value")
    )
    assert k.shape[1] == v.shape[1] == (kv_heads or 6)
    if base:
        q, k = (turned(each, torch.arange(9), base) for each in (q, k))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    wanted = project("output", mixed.transpose(1, 2).flatten(2))
    wanted.square().sum().backward()
    assert_close(apply(weights, x), wanted.detach().numpy())
    gradient = rv.grad(lambda x: rv.sum(apply(weights, x) ** 2))(rv.asarray(x))
    assert_close(gradient, given.grad.numpy())


def test_each_row_may_have_its_own_positions(backend):
    x, positions = normal(2, 3, 2, 8), np.array([[0, 1, 2], [40, 41, 42]])
    wanted = turned(torch.tensor(x).transpose(1, 2), torch.tensor(positions), 10000)
    assert_close(rv.jit(nn.functional.rotary)(x, positions), wanted.transpose(1, 2).numpy())


def test_fewer_causal_queries_have_the_last_positions():
    layer, x = nn.MultiHeadAttention(2, rotary=100, causal=True), normal(1, 6, 8)
    whole, last = nn.Input("x") >> layer, layer(nn.Input("end"), nn.Input("x"))
    weights = random_weights(whole, x)
    wanted = whole.build()[1](weights, x)[:, -2:]
    assert_close(last.build()[1](weights, {"end": x[:, -2:], "x": x}), wanted)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: nn.MultiHeadAttention(6, kv_heads=4), "a divisor of its 6 heads"),
        (lambda: nn.MultiHeadAttention(6, kv_heads=0), "positive integer"),
        (lambda: nn.MultiHeadAttention(2, rotary=True), "rotary must be a number"),
        (lambda: nn.functional.rotary(rv.ones((1, 2, 1, 3))), "cannot be 3 wide"),
        (lambda: nn.functional.rotary(rv.ones((1, 2, 1, 4)), [0, 1, 2]), "must have shape"),
        (lambda: nn.functional.rotary(rv.ones((1, 2, 1, 4)), base=0), "above 0"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(rv.Error, match=words):
        mistake()

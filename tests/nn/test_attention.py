"""Attention against PyTorch's, and its blocks on `native` against the portable definition."""

import functools
import math
import random

import numpy as np
import pytest
import torch

import ranvier as rv
from ranvier import nn
from ranvier.backends.native.compiler.schedule import schedule
from ranvier.backends.native.compiler.schedule.program import walk
from tests.backends.native.targets import TARGETS, compiled_for

attention = nn.functional.attention
WIDTH = 4


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def operands(queries, keys, heads=4, shared=2, batch=2):
    """Queries, keys, values and a cotangent of the result."""
    of_queries, of_keys = (batch, queries, heads), (batch, keys, shared)
    shapes = [(*of_queries, WIDTH), (*of_keys, WIDTH), (*of_keys, 3), (*of_queries, 3)]
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def with_gradients(q, k, v, cotangent, **options):
    result, pullback = rv.vjp(functools.partial(attention, **options), q, k, v)
    return [result, *pullback(cotangent)]


def by_pytorch(q, k, v, cotangent, mask=None, bias=None, causal=False, offset=None):
    def by_head(x):
        return x.reshape(len(x), *[1] * (4 - x.ndim), *x.shape[1:])

    added = np.zeros((len(q), q.shape[2], q.shape[1], k.shape[1]))
    added = added if bias is None else added + by_head(bias)
    added = added if mask is None else np.where(by_head(mask), added, -np.inf)
    if causal:
        first = np.reshape(k.shape[1] - q.shape[1] if offset is None else offset, (-1, 1, 1, 1))
        is_earlier = np.arange(k.shape[1]) <= first + np.arange(q.shape[1])[:, None]
        added = np.where(is_earlier, added, -np.inf)
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (q, k, v)]
    result = torch.nn.functional.scaled_dot_product_attention(
        *[x.transpose(1, 2) for x in inputs], torch.tensor(added), enable_gqa=True
    ).transpose(1, 2)
    result.backward(torch.tensor(cotangent))
    return [result.detach().numpy(), *[x.grad.numpy() for x in inputs]]


def assert_close(ours, theirs, tolerance=2e-5):
    for mine, other in zip(rv.tree.leaves(ours), rv.tree.leaves(theirs), strict=True):
        mine, other = np.asarray(mine, np.float64), np.asarray(other, np.float64)
        np.testing.assert_allclose(mine, other, rtol=tolerance, atol=tolerance, equal_nan=False)


CASES = {
    "whole blocks": (512, 512, {"causal": True}),
    "all at once": (130, 300, {}),
    "more queries than keys": (400, 5, {"causal": True}),
    "mask of keys": (7, 400, {"mask": np.arange(400) < np.array([[0], [140]])}),
    "mask by head": (140, 390, {"mask": normal(2, 4, 140, 390) > 2.4, "causal": True}),
    "bias": (1, 400, {"bias": np.where(normal(1, 400) > 1, -np.inf, normal(1, 400))}),
    "offsets": (3, 400, {"causal": True, "offset": np.array([0, 255])}),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, backend) for name in CASES for backend in ("numpy", "native")] + [("offsets", "xla")],
)
def test_results_and_gradients_match_pytorch(name, backend):
    queries, keys, options = CASES[name]
    inputs = operands(queries, keys)
    found = rv.jit(functools.partial(with_gradients, **options), backend=backend)(*inputs)
    assert_close(found, by_pytorch(*inputs, **options))


def check_padding(length, padded_length, causal, seed):
    inputs, kept = operands(padded_length, padded_length), np.ones((2, padded_length), bool)
    kept[1, length:] = False
    bare = [x[1:, :length].copy() for x in inputs]
    for x in inputs[1:3]:
        x[1, length:] = np.nan
    inputs[3][1, length:] = 0
    alone = functools.partial(with_gradients, causal=causal)

    def padded(*inputs):
        return alone(*inputs[:4], mask=inputs[4])

    expected = compiled_for(TARGETS[seed % 4], alone, *bare)(*bare)
    found = compiled_for(TARGETS[(seed + 1) % 2], padded, *inputs, kept)(*inputs, kept)
    for ours, wanted in zip(found, expected, strict=True):
        assert ours[1:, :length].tobytes() == wanted.tobytes()


@pytest.mark.parametrize(("seed", "most"), [(0, 7), (1, 384), (2, 600)])
def test_padding_and_company_change_no_bit_of_results_or_gradients(seed, most):
    length = random.Random(seed).randint(most // 2, most)
    check_padding(length, 600 if seed == 2 else 512, causal=seed > 0, seed=seed + 1)


def test_a_step_against_a_cache_has_the_bits_of_its_row():
    q, k, v, _ = operands(600, 600)
    (whole,) = compiled_for(TARGETS[1], functools.partial(attention, causal=True), q, k, v)(q, k, v)

    def both_ways(q, k, v, offset):
        mask = (rv.arange(700) <= offset)[None]
        return attention(q, k, v, causal=True, offset=offset), attention(q, k, v, mask=mask)

    caches = [np.full((2, 700, *x.shape[2:]), np.nan, np.float32) for x in (k, v)]
    step = compiled_for(TARGETS[2], both_ways, q[:, :1], *caches, np.int64(0))
    for place in range(600):
        caches[0][:, place], caches[1][:, place] = k[:, place], v[:, place]
        for found in step(q[:, place : place + 1], *caches, np.int64(place)):
            assert found.tobytes() == whole[:, place : place + 1].tobytes()


@pytest.mark.parametrize("causal", [False, True])
def test_inference_has_the_bits_of_training_and_hides_what_is_masked(causal):
    inputs, kept = operands(256, 256), np.arange(256) < np.array([[256], [100]])
    for x in inputs[1:3]:
        x[1, 100:] = np.nan
    options = {"causal": causal, "mask": kept}
    trained = rv.jit(functools.partial(with_gradients, **options), backend="native")(*inputs)[0]
    found = rv.jit(functools.partial(attention, **options), backend="native")(*inputs[:3])
    assert np.isfinite(found).all() and np.array_equal(found, trained)


def plainly(q, k, v, bias=0.0, dropout_rate=0.0, key=None):
    k, v = (rv.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    scores = rv.einsum("bqhw,bkhw->bhqk", q, k) / math.sqrt(WIDTH) + bias
    weights = nn.activations.softmax(scores)
    weights = nn.functional.dropout(key, weights, dropout_rate) if dropout_rate else weights
    return rv.einsum("bhqk,bkhw->bqhw", weights, v)


def loss(fn, **options):
    return lambda *inputs: rv.sum(rv.sin(fn(*inputs, **options)))


def dropped(fn, q, k, v):
    return rv.grad(loss(fn, dropout_rate=0.3, key=rv.random.key(1)), (0, 1, 2))(q, k, v)


def learned_bias(fn, q, k, v):
    return rv.grad(lambda bias: loss(fn, bias=bias)(q, k, v))(rv.asarray(normal(1, 4, 1, 512)))


TRANSFORMS = {
    "dropout": dropped,
    "learned bias": learned_bias,
    "vmap": lambda fn, q, k, v: rv.vmap(lambda k: rv.grad(loss(fn))(q, k, v))(rv.stack([k, -k])),
    "jvp": lambda fn, q, k, v: rv.jvp(fn, (q, k, v), (-q, k * k, v)),
    "second order": lambda fn, *xs: rv.grad(loss(rv.grad(loss(fn))), (0, 1, 2))(*xs),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_match_those_of_the_plain_formula(name):
    inputs, transformed = operands(256, 512, batch=1)[:3], TRANSFORMS[name]
    found = rv.jit(functools.partial(transformed, attention), backend="native")(*inputs)
    assert_close(found, rv.jit(functools.partial(transformed, plainly), backend="numpy")(*inputs))


def test_a_half_type_does_not_overflow_in_a_long_sum():
    q, k = np.zeros((1, 2, 1, WIDTH), np.float16), np.zeros((1, 600, 1, WIDTH), np.float16)
    found = rv.jit(with_gradients, backend="native")(q, k, k + 1000, q + 300)
    assert {x.dtype for x in found} == {rv.float16}
    assert_close([found[0], found[3]], [q + 1000, k + 1], 1e-3)


def test_memory_is_linear_in_the_length_and_the_code_does_not_grow():
    def program(length):
        x, bias = rv.Spec((1, length, 2, 16), rv.float32), rv.ones((1, length))
        fn = functools.partial(with_gradients, causal=True, mask=bias > 0)
        return schedule(rv.make_graph(fn)(x, x, x, x), 1)

    short, long = program(4096), program(4 * 4096)
    assert long.arena_size < 4 * short.arena_size < 40 << 20
    assert len(list(walk(long.body))) < 1.2 * len(list(walk(short.body)))


@pytest.mark.parametrize(
    ("shared", "options", "message"),
    [
        (3, {}, "those heads divide the queries'"),
        (2, {"offset": 1}, "needs causal=True"),
        (2, {"offset": 1.0, "causal": True}, "is an integer"),
        (2, {"offset": [1, 1, 1], "causal": True}, r"shape \(\) or \(2,\)"),
        (2, {"offset": 4, "causal": True}, "If a cache is full"),
        (2, {"offset": -1, "causal": True}, "must be from 0"),
        (2, {"dropout_rate": 1.0}, "dropout rate"),
    ],
)
def test_bad_arguments_are_named(shared, options, message):
    with pytest.raises(rv.Error, match=message):
        attention(*operands(2, 5, shared=shared)[:3], **options)

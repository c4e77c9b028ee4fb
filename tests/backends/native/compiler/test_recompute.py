"""Computing values again lowers a gradient's peak of memory, and changes no bit."""

import numpy as np

import ranvier as rv
from ranvier import nn
from ranvier.backends.native.compiler.schedule import arena, recompute, schedule
from ranvier.backends.native.compiler.schedule.views import Buffer
from ranvier.core import dtypes, tracing
from ranvier.core.spec import Spec
from tests.backends.native.random_graphs import assert_same_bits
from tests.backends.native.targets import TARGETS, compiled_for


def gradient(width, depth):
    """That of an encoder with dropout, as a function of flat tensors, and its weights."""
    model = nn.Input("ids") >> nn.Embedding(9, width)
    for _ in range(depth):
        model >>= nn.Residual(nn.MultiHeadAttention(2, dropout=0.1)) >> nn.LayerNorm()
        model >>= nn.Residual(nn.Dense(4 * width, "gelu") >> nn.Dense(width) >> nn.Dropout(0.1))
    weights = model.init(np.ones((1, 2), int))
    leaves, structure = rv.tree.flatten(weights)

    def loss(leaves, ids):
        output, _ = model.build("train")[1](structure.unflatten(leaves), ids, rv.random.key(0))
        return rv.sum(output * output)

    return (lambda ids, *leaves: rv.grad(loss)(list(leaves), ids)), leaves


def arena_size(fn, *examples):
    graph = tracing.trace(fn, [rv.asarray(x).spec for x in examples]).graph
    return schedule(graph, 2).arena_size


def test_a_large_gradient_keeps_a_quarter_less(monkeypatch):
    fn, leaves = gradient(64, 3)
    ids = np.ones((256, 64), int)
    thrifty = arena_size(fn, ids, *leaves)
    monkeypatch.setattr(recompute, "_LEAST_SAVING", 1 << 60)
    assert thrifty < 0.75 * arena_size(fn, ids, *leaves)


def test_an_update_in_place_keeps_no_activations_waiting():
    depth, x, w = 8, Spec((3072, 512), dtypes.float32), Spec((512, 512), dtypes.float32)

    def loss(weights, x):
        for each in weights:
            x = rv.tanh(x @ each)
        return rv.sum(x)

    def step(x, is_sound, *state):
        weights, means, squares = (list(state[i * depth : (i + 1) * depth]) for i in range(3))
        gradients = rv.grad(loss)(weights, x)
        means = [0.9 * m + g for m, g in zip(means, gradients, strict=True)]
        squares = [0.9 * s + g * g for s, g in zip(squares, gradients, strict=True)]
        weights = [w - m / s for w, m, s in zip(weights, means, squares, strict=True)]
        pairs = zip([*weights, *means, *squares], state, strict=True)
        return [rv.where(is_sound, new, old) for new, old in pairs]

    graph = tracing.trace(step, [x, rv.asarray(True).spec, *[w] * 3 * depth]).graph
    overwrites = [(2 + place, place) for place in range(3 * depth)]
    assert schedule(graph, 2, overwrites=overwrites).arena_size < 1.5 * depth * x.nbytes


def test_a_large_buffer_is_not_pushed_up_by_a_gap_too_small_for_it():
    early, lasting, late = (Buffer(size << 20) for size in (32, 1, 40))
    lives = arena._Lives()
    for used in ({early}, {early, lasting}, {lasting, late}):
        lives.note(used)
    assert lives.place(private=False, start=0) == 41 << 20
    assert (early.offset, lasting.offset, late.offset) == (0, 40 << 20, 0)


def test_no_bit_changes(monkeypatch):
    fn, leaves = gradient(8, 1)
    arguments = np.random.default_rng(0).integers(0, 9, (6, 19)), *leaves
    expected, size = (
        compiled_for(TARGETS[1], fn, *arguments)(*arguments),
        arena_size(fn, *arguments),
    )
    monkeypatch.setattr(recompute, "_LARGE_BYTES", 2048)
    monkeypatch.setattr(recompute, "_LEAST_SAVING", 1)
    monkeypatch.setattr(arena, "_LARGE_ARENA", 1)
    monkeypatch.setattr(arena, "_LARGE_BUFFER", 2048)
    assert arena_size(fn, *arguments) < size
    found = compiled_for(TARGETS[1], fn, *arguments)(*arguments)
    for place, pair in enumerate(zip(found, expected, strict=True)):
        assert_same_bits(*pair, f"gradient {place}")

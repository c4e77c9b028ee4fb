"""Whole training programs, large enough for regions of many stages, on many threads.

Random graphs are small, and seldom have a long region or a loop with a large body. These do. Each
must give the bits of its unfused form on one thread, and agree with the `numpy` backend.
"""

import ctypes

import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.native.compiler import compile_graph
from ranvier.backends.native.runtime import memory
from ranvier.backends.native.runtime.executable import NativeExecutable
from ranvier.backends.native.target import make_target
from ranvier.backends.numpy import NumpyBackend
from tests.backends.native.random_graphs import assert_same_bits, run

MARGIN = 1 << 16


def normalize(x):
    centred = x - rv.mean(x, axis=-1, keepdims=True)
    return centred / rv.sqrt(rv.mean(centred * centred, axis=-1, keepdims=True) + 0.1)


def descend(loss, weights, *batch):
    gradients = rv.grad(loss)(weights, *batch)
    return tuple(w - 0.01 * g for w, g in zip(weights, gradients, strict=True))


def attention(pick):
    """Intermediate results that are private to a thread, and a rematerialised block."""
    batch, length, heads, depth = pick(7, 13, 29), pick(19, 33, 47), pick(1, 3), pick(5, 11, 16)
    width = heads * depth

    def block(w, x):
        split = (normalize(x) @ w).reshape((batch, length, 3, heads, depth))
        q, k, v = rv.unstack(rv.permute_dims(split, (2, 0, 3, 1, 4)))
        mixed = rv.nn.activations.softmax(q @ k.mT / depth) @ v
        return x + rv.permute_dims(mixed, (0, 2, 1, 3)).reshape(x.shape)

    def loss(w, x):
        return rv.sum(rv.remat(block)(w, x) ** 2)

    return rv.value_and_grad(loss), [(width, 3 * width), (batch, length, width)]


def convolutions(pick):
    """Padding, groups, and windows that overlap in both the gradients."""
    batch, size, channels, groups = pick(5, 11, 19), pick(13, 17), pick(6, 18), pick(1, 2, 6)
    stride = pick(1, 2)

    def loss(weights, x):
        x = rv.tanh(rv.conv(x, weights[0], padding="same"))
        x = rv.conv(x, weights[1], strides=stride, groups=groups)
        return rv.sum(rv.window_mean(x, (1, 3, 3, 1), strides=(1, 2, 2, 1)) ** 2)

    shapes = [(3, 3, 3, channels), (3, 2, channels // groups, 12), (batch, size, size + 2, 3)]
    return lambda a, b, x: descend(loss, (a, b), x), shapes


def recurrence(pick):
    """A loop and its reverse inside a loop that updates the weights in place."""
    batch, width = pick(19, 67, 130), pick(33, 48, 77)

    def loss(weights, xs):
        def cell(state, x):
            gate, new = rv.split(rv.concat([x, state[0]], axis=1) @ weights[0], 2, axis=1)
            kept = rv.sigmoid(gate) * state[1] + new
            return (rv.tanh(kept), kept), kept

        zeros = rv.zeros((batch, width))
        return rv.mean((rv.scan(cell, (zeros, zeros), xs)[1] @ weights[1]) ** 2)

    def train(a, b, batches):
        return rv.scan(lambda weights, xs: (descend(loss, weights, xs), None), (a, b), batches)[0]

    return train, [(7 + width, 2 * width), (width, 3), (2, 5, batch, 7)]


def embeddings(pick):
    """Gathers, scatters with repeated indices, and a branch that skips an update."""
    words, width, tokens = pick(50, 331), pick(37, 64, 112), pick(401, 700, 1361)

    def loss(weights, x):
        rows = rv.take(weights[0], rv.astype(rv.abs(x) * 1e5, rv.int32) % words, axis=0)
        return rv.mean(rv.tanh(rv.cumulative_sum(rows, axis=1) @ weights[1]) ** 2)

    def step(weights, item):
        x, number = item
        weights = rv.cond(number == 1, lambda w: w, lambda w: descend(loss, w, x), weights)
        return weights, weights[1]

    def train(table, w, batches):
        return rv.scan(step, (table, w), (batches, rv.arange(3)))

    return train, [(words, width), (width, 21), (3, tokens)]


def tangled_carries(pick):
    """Carries that swap, shift, transpose, repeat as rows, and pass through an inner loop."""
    size = pick(129, 192, 257)

    def step(carry, x):
        a, b, c = carry
        inner = rv.while_loop(
            lambda state: state[0] < 2,
            lambda state: (state[0] + 1, normalize(state[1] @ c) / size + state[1].T),
            (rv.asarray(0), a),
        )[1]
        shifted = rv.concat([b[1:], x[None]]).at[3].add(inner[5])
        return (shifted, inner, rv.tanh(c + a)), (inner, inner, a)

    return lambda a, b, c, xs: rv.scan(step, (a, b, c), xs), [*[(size, size)] * 3, (3, size)]


def run_in_dirty_arena(graph, arguments, threads):
    """Run on an arena full of NaNs, and check that nothing is written beyond its planned size."""
    target = make_target(None, threads)
    entry = compile_graph(graph, target)
    assert entry.facts["is_parallel"]
    size = entry.facts["arena_size"]
    arena = memory.take_arena(size + MARGIN)
    ctypes.memset(arena.address, 0xFF, size + MARGIN)
    arena.status.value = 0
    memory.return_arena(arena)
    results = NativeExecutable(graph, target, entry)(arguments, None)
    assert ctypes.string_at(arena.address + size, MARGIN) == b"\xff" * MARGIN
    return [np.asarray(result) for result in results]


def check(program, seed, threads):
    random = np.random.default_rng(seed)
    function, shapes = program(lambda *choices: int(random.choice(choices)))
    arguments = [rv.asarray(random.normal(0, 0.2, shape).astype(np.float32)) for shape in shapes]
    graph = rv.make_graph(function)(*arguments)
    arguments = [*graph.constants, *arguments]
    unfused = run(graph, arguments, make_target(None, 1), fused=False)
    for place, result in enumerate(run_in_dirty_arena(graph, arguments, threads)):
        assert_same_bits(result, unfused[place], f"output {place}")
    # Both of those share the later stages, so only another backend can vouch for them.
    reference = NumpyBackend().compile(graph, "numpy")(arguments, None)
    for result, expected in zip(unfused, map(np.asarray, reference), strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(("seed", "threads"), [(0, 3), (1, 7), (2, 16)])
@pytest.mark.parametrize(
    "program", [attention, convolutions, recurrence, embeddings, tangled_carries]
)
def test_fusion_and_threads_change_no_bit(program, seed, threads):
    check(program, seed, threads)

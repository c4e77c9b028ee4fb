"""Random nests of control flow have the derivatives and batches of the same code written out."""

import os
import random
import types

import numpy as np
import pytest

import ranvier as rv
from tests.transforms.checks import assert_close, check_batching

PROGRAMS = int(os.environ.get("RANVIER_TEST_PROGRAMS", "30"))


def _written_out_scan(body, carry, xs, reverse):
    ys = {}
    for index in range(len(xs[0]))[:: -1 if reverse else 1]:
        carry, ys[index] = body(carry, [x[index] for x in xs])
    return carry, rv.tree.map(lambda *rows: rv.stack(rows), *[ys[i] for i in sorted(ys)])


WRITTEN_OUT = types.SimpleNamespace(
    scan=_written_out_scan,
    cond=lambda pred, if_true, if_false: if_true() if pred else if_false(),
    remat=lambda fn: fn,
)

STEPS = [
    lambda a, b: rv.tanh(a @ b),
    lambda a, b: rv.sin(a @ b.T + b[0]),
    lambda a, b: a * b,
    lambda a, b: a - b,
    lambda a, b: a,
    lambda a, b: a.T,
    lambda a, b: rv.stop_gradient(a) + rv.cos(b),
    lambda a, b: rv.broadcast_to(a[1], (2, 2)),
    lambda a, b: rv.concat([a[:1], b[1:]]),
    lambda a, b: rv.take(a, (b[0] > 0).astype(rv.int64), axis=0),
    lambda a, b: (a[:, None] @ rv.stack([b, a]))[:, 0] / 2,
    lambda a, b: rv.ones_like(a),
]


def _block(m, seed, values, count, depth):
    """`count` matrices computed from `values`, by a program that `seed` alone decides."""
    rng, values = random.Random(seed), list(values)

    def pick(count):
        return [rng.choice(values[-rng.choice([2, 99]) :]) for _ in range(count)]

    def nested(count, seed):
        scope = list(values)
        return lambda *more: _block(m, seed, scope + list(more), count, depth - 1)

    for _ in range(rng.randint(1, 4)):
        kind = rng.choice(["step"] * 3 + ["scan", "scan", "cond", "remat"] * bool(depth))
        if kind == "step":
            values.append(rng.choice(STEPS)(*pick(2)))
        elif kind == "remat":
            values += m.remat(nested(2, rng.random()))()
        elif kind == "cond":
            pred = pick(1)[0][0, 1] > 0.1
            values += m.cond(pred, nested(2, rng.random()), nested(2, rng.random()))
        else:
            size, length = rng.randint(0, 3), rng.randint(1, 3)
            inner = nested(size + 2, rng.random())

            def body(carry, x, inner=inner, size=size):
                results = inner(*x, *carry)
                return results[:size], results[size:]

            xs = [rv.stack(pick(length)) for _ in range(rng.randint(1, 2))]
            carry, ys = m.scan(body, pick(size), xs, reverse=rng.random() < 0.5)
            values += [*carry, ys[0][0], rv.mean(ys[1], axis=0)]
    return pick(count)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_program(seed):
    def program(m):
        return lambda *xs: rv.sum(rv.sin(rv.stack(_block(m, seed, xs, 3, depth=2))))

    def gradient_norm(m):
        return lambda *xs: sum(rv.sum(g * g) for g in rv.grad(program(m), argnums)(*xs))

    rng = np.random.default_rng(seed)
    argnums = tuple(rng.permutation(3)[: rng.integers(1, 4)].tolist())
    with rv.use_backend("numpy"):
        args, tangents = (tuple(map(rv.asarray, rng.uniform(-1, 1, (3, 2, 2)))) for _ in range(2))
        for transformed in (
            lambda m: rv.value_and_grad(program(m), argnums)(*args),
            lambda m: rv.jvp(program(m), args, tangents),
            lambda m: rv.grad(gradient_norm(m), argnums)(*args),
        ):
            assert_close(transformed(rv), transformed(WRITTEN_OUT))
        axes = tuple(0 if place in argnums else None for place in range(3))
        batch = [rng.uniform(-1, 1, (2, 2) if axis is None else (3, 2, 2)) for axis in axes]
        check_batching(rv.value_and_grad(program(rv)), batch, axes)

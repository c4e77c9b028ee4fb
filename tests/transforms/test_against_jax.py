"""One program, written once, gives JAX's results under each composition of transforms."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ranvier as rv
from tests.transforms.checks import assert_close

JAX = types.SimpleNamespace(
    **{name: getattr(jax, name) for name in ("jit", "grad", "value_and_grad", "jvp", "vjp")},
    **{name: getattr(jax, name) for name in ("vmap", "jacobian", "hessian", "custom_vjp", "remat")},
    **{name: getattr(jax.lax, name) for name in ("scan", "cond", "while_loop", "stop_gradient")},
    **{name: getattr(jnp, name) for name in ("sum", "tanh", "sin", "cos", "asarray", "stack")},
)


def plain(m, w, x):
    return m.sum(m.tanh(x @ w) * m.stop_gradient(x) * x)


def recurrence(m, w, x):
    def step(carry, row):
        h, count = carry
        h = m.tanh(h @ w + row * count)
        return (h, count + 1), {"h": h, "count": count}

    (h, _), ys = m.scan(step, (x[0], 1), x, reverse=True)
    return m.sum(h) + m.sum(ys["h"] * x)


def branch(m, w, x):
    return m.cond(m.sum(x) > 0, lambda x: m.sum(m.sin(x @ w)), lambda x: m.sum(x * x * x), x)


def branch_in_loop(m, w, x):
    def step(h, row):
        return m.cond(row[0] > 0, lambda: m.sin(w @ h) + row, lambda: h * row), None

    return m.sum(m.scan(m.remat(step), w[0], x)[0] ** 2)


def loop_in_loop(m, w, x):
    def outer(total, row):
        inner, _ = m.scan(lambda h, column: (m.sin(h + column @ w * row), None), row, w)
        return total + m.sum(inner), inner

    total, ys = m.scan(outer, 0.0, x)
    return total * m.sum(ys)


def custom_rule(m, w, x):
    @m.custom_vjp
    def scaled(x, w):
        return m.sin(x) * w

    def backward(saved, cotangent):
        x, w = saved
        return 2 * cotangent * w * m.cos(x), 3 * cotangent * m.sin(x)

    scaled.defvjp(lambda x, w: (m.sin(x) * w, (x, w)), backward)
    return m.sum(m.vmap(scaled, (0, None))(x, w[0]) ** 2)


def open_loop(m, w, x):
    def step(carry):
        return carry[0] + 1, m.sin(carry[1] @ w)

    return m.sum(m.while_loop(lambda carry: carry[0] < 2, step, (2 * x[0, 0], x))[1])


def _total(m, fn):
    return lambda w, xs: m.sum(m.sin(fn(w, xs)))


FORWARD = {
    "call": lambda m, f, w, xs: f(w, xs[0]),
    "vmap": lambda m, f, w, xs: m.vmap(f, (None, 0))(w, xs),
    "vmap-vmap": lambda m, f, w, xs: m.vmap(m.vmap(f, (None, 0)), (2, None), 1)(
        m.stack([w, -w], axis=2), xs
    ),
}
TANGENTS = {
    "jvp": lambda m, f, w, xs: m.jvp(f, (w, xs[0]), (w * w, xs[1])),
    "jvp-vmap": lambda m, f, w, xs: m.jvp(lambda w: m.vmap(f, (None, 0))(w, xs), (w,), (w.T,)),
}
GRADIENTS = {
    "grad-jit": lambda m, f, w, xs: m.value_and_grad(m.jit(f), (0, 1))(w, xs[0]),
    "vmap-grad": lambda m, f, w, xs: m.vmap(m.grad(f, (0, 1)), (None, 0))(w, xs),
    "grad-vmap": lambda m, f, w, xs: m.grad(_total(m, m.vmap(f, (None, 0))), (0, 1))(w, xs),
    "grad-grad": lambda m, f, w, xs: m.grad(_total(m, m.grad(m.remat(f))), (0, 1))(w, xs[1]),
    "hessian": lambda m, f, w, xs: m.hessian(f, (0, 1))(w, xs[0]),
}
COMPOSITIONS = FORWARD | TANGENTS | GRADIENTS
CASES = [
    *[
        (program, name)
        for program in (plain, recurrence, branch, branch_in_loop, loop_in_loop)
        for name in COMPOSITIONS
    ],
    *[(custom_rule, name) for name in FORWARD | GRADIENTS],
    *[(open_loop, name) for name in FORWARD | TANGENTS],
]


def _inputs():
    rng = np.random.default_rng(0)
    w, xs = rng.uniform(-1, 1, (3, 3)), rng.uniform(-1, 1, (4, 2, 3))
    assert len({x.sum() > 0 for x in xs}) == 2, "The lanes must take both branches."
    return w, xs


def _composed(m, program, name):
    return lambda w, xs: COMPOSITIONS[name](m, lambda w, x: program(m, w, x), w, xs)


@pytest.mark.parametrize(("program", "name"), CASES)
def test_composition(program, name):
    with jax.enable_x64(True):
        expected = jax.jit(_composed(JAX, program, name))(*_inputs())
    ours = _composed(rv, program, name)
    with rv.use_backend("numpy"):
        assert_close(ours(*map(rv.asarray, _inputs())), expected)
        assert_close(rv.jit(ours)(*_inputs()), expected)


@pytest.mark.parametrize(
    ("program", "name"),
    [
        (recurrence, "grad-grad"),
        (branch_in_loop, "grad-vmap"),
        (loop_in_loop, "vmap-grad"),
        (custom_rule, "grad-jit"),
        (open_loop, "jvp-vmap"),
    ],
)
def test_every_backend_compiles_the_result(program, name, backend):
    ours = _composed(rv, program, name)
    assert_close(rv.jit(ours)(*_inputs()), rv.jit(ours, backend="numpy")(*_inputs()))


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_jacobian_of_trees(mode):
    def fn(m, params, scale):
        return {"y": m.sin(params["a"] @ params["b"]) * scale, "z": [m.sum(params["b"])]}, scale

    w, xs = _inputs()
    args = {"a": xs[0], "b": w[0]}, np.float64(2)
    with jax.enable_x64(True):
        expected = jax.jacobian(lambda *xs: fn(JAX, *xs), (0, 1), has_aux=True)(*args)
    found = rv.jacobian(lambda *xs: fn(rv, *xs), (0, 1), has_aux=True, mode=mode)(*args)
    assert rv.tree.flatten(found)[1] == rv.tree.flatten(expected)[1]
    assert_close(found, expected)


def test_complex_gradients_follow_the_same_convention():
    z = np.array([1 + 2j, -0.5j], np.complex64)
    expected = jax.grad(lambda z: jnp.sum(abs(z * z + z)))(z)
    assert_close(rv.grad(lambda z: rv.sum(abs(z * z + z)))(z), expected, 1e-5)


@pytest.mark.parametrize(
    ("in_axes", "out_axes"),
    [(0, 0), (-1, -1), (({"a": 1, "b": None}, 2), (1, 0)), ([None, 0], 0), ((0, None), (0, -1))],
)
def test_vmap_axes(in_axes, out_axes):
    def fn(parts, c):
        return parts["a"].sum() * c, parts["b"].sum(axis=0)

    a, b, c = np.random.default_rng(0).random((3, 2, 2, 2), np.float32)
    args = {"a": a, "b": b}, c
    assert_close(
        rv.vmap(fn, in_axes, out_axes)(*args), jax.vmap(fn, in_axes, out_axes)(*args), 1e-6
    )

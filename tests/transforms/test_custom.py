import functools
import math

import numpy as np
import pytest

import ranvier as rv
from tests.transforms.checks import assert_close


@functools.partial(rv.custom_vjp, nondiff_argnums=(0,))
def clip_gradient(limit, x):
    return x


clip_gradient.defvjp(lambda _, x: (x, None), lambda limit, _, c: (rv.clip(c, -limit, limit),))


@rv.custom_vjp
def fast_exp(x):
    """Its derivative is declared to be twice itself."""
    return rv.exp(x)


fast_exp.defvjp(lambda x: (fast_exp(x),) * 2, lambda y, c: (2 * y * c,))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        rv.jit,
        rv.vmap,
        rv.remat,
        lambda f: lambda x: rv.scan(lambda _, row: (None, f(row)), None, x)[1],
        lambda f: rv.vmap(lambda x: rv.cond(x > 0, f, f, x)),
    ],
)
def test_the_rule_survives_other_transforms(wrap, backend):
    def loss(x):
        return wrap(lambda x: clip_gradient(1.0, x))(x) @ np.array([0.5, -3.0])

    assert rv.jit(rv.grad(loss))(np.array([1.0, -1.0])).tolist() == [0.5, -1]


def test_a_rule_that_calls_its_own_function():
    fn = fast_exp
    for expected in (2, 4, 8):
        fn = rv.grad(fn)
        assert fn(0.0).item() == expected
    assert rv.hessian(fast_exp)(0.0).item() == 4
    with pytest.raises(NotImplementedError, match="order 3"):
        rv.grad(fn)(0.0)


def test_forward_mode_transposes_a_linear_rule():
    @rv.custom_vjp
    def flip(x):
        return x[::-1]

    flip.defvjp(lambda x: (flip(x), None), lambda _, c: (3 * flip(c),))
    assert rv.jvp(flip, (rv.zeros(2),), (rv.asarray([1.0, 2.0]),))[1].tolist() == [6, 3]
    with pytest.raises(NotImplementedError, match="Use reverse mode"):
        rv.jvp(lambda x: clip_gradient(1.0, x), (1.0,), (5.0,))


def test_trees_keywords_scalars_and_none():
    @rv.custom_vjp
    def fn(params, ids, scale=0.1):
        return {"y": params["a"][ids] * scale, "ids": ids}

    def backward(scale, cotangent):
        return {"a": rv.ones(2, dtype=rv.float64) * scale * cotangent["y"], "b": None}, None, 0.0

    fn.defvjp(lambda params, ids, scale: (fn(params, ids, scale), scale), backward)
    params = {"a": np.ones(2), "b": [np.ones(1)]}
    value, slopes = rv.value_and_grad(lambda params: fn(params, ids=rv.asarray(1))["y"])(params)
    assert_close((value, slopes), [0.1, np.full(2, 0.1), np.zeros(1)], 0)


def test_a_traced_setting_may_be_closed_over():
    fn = rv.jit(rv.vmap(rv.grad(lambda x, limit: 5 * clip_gradient(limit, x)), (None, 0)))
    assert fn(1.0, rv.asarray([2.0, 9.0])).tolist() == [2, 5]


def test_a_closed_over_value_has_no_derivative():
    def outer(w):
        fn = rv.custom_vjp(lambda x: x * w)
        fn.defvjp(lambda x: (x * w, None), lambda _, c: (c * w,))
        return fn(w)

    with pytest.raises(NotImplementedError, match="closes over"):
        rv.grad(outer)(1.0)


def test_host_code_with_a_derivative(backend):
    def on_host(fn, x):
        return rv.debug.callback(fn, x, returns=x.spec)

    sine = rv.custom_vjp(lambda x: on_host(np.sin, x))
    sine.defvjp(lambda x: (sine(x), x), lambda x, c: (c * on_host(np.cos, x),))
    assert_close(rv.jit(rv.value_and_grad(sine))(np.float64(1)), [math.sin(1), math.cos(1)])

"""Each mistake gets an `rv.Error` that names the cause."""

import re

import numpy as np
import pytest

import ranvier as rv

X = np.ones(3, np.float32)


def same(x):
    return x


def pair(x, y):
    return x, y


def with_rules(fwd, bwd):
    fn = rv.custom_vjp(lambda x: rv.sum(x))
    fn.defvjp(fwd, bwd)
    return rv.grad(fn)(X)


def forward(x):
    return rv.sum(x), None


class Opaque:
    __slots__ = ()
    __hash__ = None


MISTAKES = [
    (lambda: rv.jit(X), TypeError, "jit takes a function"),
    (lambda: rv.jit(same)({"a": "text"}), TypeError, "args[0]['a'] is a str"),
    (lambda: rv.jit(same)(x=np.array([None])), TypeError, "kwargs['x'] is a ndarray of object"),
    (lambda: rv.jit(same)(len), TypeError, "static="),
    (lambda: rv.jit(same)(2**70), ValueError, "does not fit int64"),
    (lambda: rv.jit(lambda: [1, "text"])(), TypeError, "result[1] is a str"),
    (lambda: rv.jit(same, backend="nativ")(X), ValueError, "Did you mean 'native'?"),
    (lambda: rv.jit(lambda mode: 0, static="mdoe"), ValueError, "Did you mean 'mode'?"),
    (lambda: rv.jit(same, static=1), ValueError, "among the 1 positional"),
    (lambda: rv.jit(same, static=0.5), TypeError, "positions and names"),
    (lambda: rv.jit(lambda _: 0, static=0)(Opaque()), TypeError, "could not notice a change"),
    (lambda: rv.eval_shape(same, "text"), TypeError, "args[0] is a str"),
    (lambda: rv.grad(same)(X), TypeError, "not float32[3]"),
    (lambda: rv.grad(lambda x: x > 0)(1.0), TypeError, "not bool[]"),
    (lambda: rv.grad(pair)(1.0, 2.0), TypeError, "has_aux=True"),
    (lambda: rv.grad(lambda x: None)(1.0), TypeError, "not None"),
    (lambda: rv.grad(same, has_aux=True)(1.0), ValueError, "a pair (result, aux)"),
    (lambda: rv.grad(same)({"n": 2}), TypeError, "argument['n'], which is int64[]"),
    (lambda: rv.grad(same)(x=1.0), ValueError, "by position"),
    (lambda: rv.grad(pair, (0, -2))(1.0, 2.0), ValueError, "distinct"),
    (lambda: rv.grad(same, "x")(1.0), TypeError, "argnums is an integer"),
    (lambda: rv.jvp(same, X, X), TypeError, "tuples"),
    (lambda: rv.jvp(same, (X,), (X[1:],)), ValueError, "tangents[0] is float32[2]"),
    (lambda: rv.jvp(same, (X,), (np.ones(3),)), TypeError, "primals[0] is float32[3]"),
    (lambda: rv.vjp(pair, X, X)[1](X), ValueError, "result has (*, *)"),
    (lambda: rv.jacobian(same, mode="fwd"), ValueError, "forward"),
    (lambda: rv.jacobian(lambda x: x * 1j)(X), TypeError, "real floating result"),
    (lambda: rv.vmap(pair)(X, X[1:]), ValueError, "args[0] has 3 and args[1] has 2"),
    (lambda: rv.vmap(same, axis_size=2)(X), ValueError, "axis_size is 2"),
    (lambda: rv.vmap(pair)(X, y=1.0), ValueError, "axis 0 of kwargs['y']"),
    (lambda: rv.vmap(pair)(X, "text"), TypeError, "None in in_axes"),
    (lambda: rv.vmap(pair, (0,))(X, X), ValueError, "in_axes=(0,) does not match"),
    (lambda: rv.vmap(same, "0")(X), TypeError, "only integers and None"),
    (lambda: rv.vmap(same, None)(X), ValueError, "give axis_size"),
    (lambda: rv.vmap(same, 0, 1)(X), ValueError, "axis 1 of result"),
    (lambda: rv.vmap(same, 0, None)(X), ValueError, "depends on the mapped"),
    (lambda: rv.vmap(lambda x: x if x else -x)(X), TypeError, "rv.cond"),
    (lambda: rv.cond(X > 0, same, same, X), ValueError, "not bool[3]"),
    (lambda: rv.cond(True, X, X), TypeError, "without calling it"),
    (lambda: rv.cond(True, same, rv.sum, X), ValueError, "if_false() is float32[]"),
    (lambda: rv.cond(True, same, lambda x: [x], X), ValueError, "if_false() has [*]"),
    (lambda: rv.cond(True, lambda: 0.5, lambda: np.int8(1)), TypeError, "rv.astype"),
    (lambda: rv.cond(True, lambda: 300, lambda: np.int8(1)), ValueError, "300 does not fit"),
    (lambda: rv.scan(pair, 0, (X, X[1:])), ValueError, "xs[0] has 3 and xs[1] has 2"),
    (lambda: rv.scan(pair, 0, X, length=2), ValueError, "length is 2"),
    (lambda: rv.scan(pair, 0, [1, 2]), ValueError, "rv.asarray"),
    (lambda: rv.scan(pair, 0), ValueError, "give length"),
    (lambda: rv.scan(pair, 0, length=-1), ValueError, "length"),
    (lambda: rv.scan(pair, 0, length=2.5), TypeError, "length"),
    (lambda: rv.scan(lambda c, x: c + x, 0, X), ValueError, "a pair (carry, y)"),
    (lambda: rv.scan(lambda c, x: ([c], x), 0, X), ValueError, "structure [*]"),
    (lambda: rv.scan(lambda c, x: (c + X, x), 0.0, X), ValueError, "carry is float32[]"),
    (lambda: rv.scan(lambda c, x: (c + x, x), np.int32(0), X), TypeError, "carry is int32[]"),
    (lambda: rv.while_loop(lambda x: x > 0, same, X), ValueError, "test of while_loop"),
    (
        lambda: rv.grad(lambda x: rv.while_loop(lambda y: y < 0, rv.exp, x))(1.0),
        NotImplementedError,
        "rv.scan",
    ),
    (lambda: rv.custom_vjp(same)(X), ValueError, "same.defvjp(fwd, bwd)"),
    (lambda: rv.custom_vjp(same, nondiff_argnums=0), TypeError, "a tuple of positions"),
    (lambda: with_rules(rv.sum, same), ValueError, "a pair (result, residuals)"),
    (lambda: with_rules(lambda x: (x, x), same), ValueError, "fwd's result is float32[3]"),
    (lambda: with_rules(forward, lambda _, c: c), ValueError, "must return a tuple"),
    (lambda: with_rules(forward, lambda _, c: (c, c)), ValueError, "(*,), not (*, *)"),
    (lambda: with_rules(forward, lambda _, c: (c,)), ValueError, "bwd()[0] is float32[]"),
    (lambda: rv.debug.print(X), TypeError, "template first"),
    (lambda: rv.debug.print("{} {}", X), ValueError, "does not fit 1 positional"),
    (lambda: rv.debug.callback(same, X, returns=X), TypeError, "rv.Spec"),
    (
        lambda: rv.grad(lambda x: rv.debug.callback(abs, x, returns=x.spec))(1.0),
        NotImplementedError,
        "custom_vjp",
    ),
]


@pytest.mark.parametrize(("mistake", "kind", "words"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_mistake(mistake, kind, words):
    with pytest.raises(kind, match=re.escape(words)) as caught:
        mistake()
    assert isinstance(caught.value, rv.Error)
    assert rv.jit(same, backend="numpy")(1).item() == 1, "The failed trace must have ended."

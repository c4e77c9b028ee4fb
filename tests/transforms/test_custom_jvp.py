"""`custom_jvp`, against JAX's."""

import jax
import numpy as np
import pytest

import ranvier as rv

X = np.float32([0.5, -1.5, 2])


def scaled_sine(m, xp):
    """Its rule is not its true derivative, so a transform that ignores the rule shows."""
    f = m.custom_jvp(lambda n, x, y: {"out": n * xp.sin(x) * y}, nondiff_argnums=(0,))

    @f.defjvp
    def _(n, primals, tangents):
        (x, y), (dx, dy) = primals, tangents
        out = f(n, x, y)
        return out, {"out": out["out"] * dx + x * x * dy}

    return lambda x, y: f(3, x, y)["out"].sum()


def in_a_scan(m, f):
    scan = getattr(m, "lax", m).scan
    return m.grad(lambda x: scan(lambda c, y: (f(c, y), None), x, X)[0])(X[0])


USES = {
    "grad": lambda m, f: m.grad(f, (0, 1))(X, X),
    "number": lambda m, f: m.grad(lambda x: f(x, 2.0))(X),
    "jvp": lambda m, f: m.jvp(f, (X, X), (X + 1, X - 1)),
    "hessian": lambda m, f: m.hessian(f)(X, X),
    "grad of grad": lambda m, f: m.grad(m.grad(f), 1)(X[0], X[1]),
    "grad of vmap": lambda m, f: m.grad(lambda *a: m.vmap(f, (0, None))(*a).sum(), (0, 1))(X, X),
    "scan": in_a_scan,
}


def test_every_transform_uses_the_rule(backend):
    ours = rv.jit(lambda: {name: use(rv, scaled_sine(rv, rv)) for name, use in USES.items()})()
    f = scaled_sine(jax, jax.numpy)
    theirs = jax.jit(lambda: {name: use(jax, f) for name, use in USES.items()})()
    rv.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), ours, theirs)


def test_a_rule_may_loop_over_tangents_and_meet_integers():
    f = rv.custom_jvp(lambda x, n: (x, n))
    running = lambda t: rv.scan(lambda c, x: (c + x, c + x), 0.0, t)[1]  # noqa: E731
    f.defjvp(lambda primals, tangents: (primals, (running(tangents[0]), tangents[1])))
    assert rv.grad(lambda x: f(x, rv.arange(2))[0].sum())(X).tolist() == [3, 2, 1]


def test_a_rule_for_each_argument():
    f = rv.custom_jvp(lambda x, y: x * y)
    f.defjvps(lambda t, out, x, y: t * out, None)
    assert [slope.item() for slope in rv.grad(f, (0, 1))(2.0, 5.0)] == [10, 0]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (None, r"defjvp\(rule\)"),
        (lambda p, t: t[0], r"pair \(result, tangent\)"),
        (lambda p, t: (p[0], t[0][:1]), "tangent is float32.1."),
        (lambda p, t: (p[0], t), "structure"),
        (lambda p, t: (p[0], t[0] * t[0]), "linear in the tangents"),
    ],
)
def test_bad_rules(rule, message):
    f = rv.custom_jvp(lambda x: x)
    if rule:
        f.defjvp(rule)
    with pytest.raises(rv.Error, match=message):
        rv.grad(lambda x: f(x).sum())(X)

"""L-BFGS, against Optax's and SciPy's."""

import pickle

import jax
import numpy as np
import optax
import pytest
import scipy.optimize

import ranvier as rv
from ranvier import data, nn, optim, train

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4)) * [1, 1.5, 0.7, 1]
Y = (X @ [1, 0.2, -1, 0] + RNG.logistic(size=60) > 0) * 1.0
START = np.array([-1.2, 1, -1.2, 1, 0.5, 2])


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def logistic(xp):
    def loss(w):
        logits = xp.asarray(X, dtype=w.dtype) @ w[1:] + w[0]
        return xp.mean(xp.logaddexp(0, logits) - xp.asarray(Y, dtype=w.dtype) * logits)

    return loss


FIT = scipy.optimize.minimize(logistic(np), np.zeros(5), method="L-BFGS-B", tol=1e-14)


def test_rosenbrock_takes_about_as_many_steps_as_scipy_does(backend):
    options = {"jac": scipy.optimize.rosen_der, "options": {"gtol": 1e-8, "ftol": 0}}
    theirs = scipy.optimize.minimize(rosenbrock, START, method="L-BFGS-B", **options)
    found = optim.lbfgs().minimize(rosenbrock, START, tolerance=1e-8)
    assert found.converged and found.steps < 1.25 * theirs.nit
    np.testing.assert_allclose(found.params, theirs.x, 1e-7)


def path(library, scan, fn, start, steps):
    """The loop of Optax's manual."""
    optimizer = library.lbfgs()

    def step(carry, _):
        x, state = carry
        value, grad = library.value_and_grad_from_state(fn)(x, state=state)
        updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=fn)
        return (library.apply_updates(x, updates), state), x

    return np.asarray(scan(step, (start, optimizer.init(start)), None, steps)[1])


def test_optaxs_loop_takes_optaxs_path_through_a_logistic_regression():
    start = np.zeros(5, np.float32)
    ours = path(optim, rv.scan, logistic(rv), start, 40)
    theirs = path(optax, jax.lax.scan, logistic(jax.numpy), start, 40)
    np.testing.assert_allclose(ours[:6], theirs[:6], atol=1e-5)
    np.testing.assert_allclose([ours[-1], theirs[-1]], [FIT.x] * 2, atol=1e-3)


def test_the_trainer_fits_a_logistic_regression_and_resumes(tmp_path):
    model = nn.Input("x") >> nn.Dense(1, "sigmoid")
    loop = train.trainer(model, "binary_cross_entropy", optim.lbfgs(), dtype=rv.float64)
    batch = data.batches((X, Y), len(X))
    whole = loop.run(batch, epochs=50, progress=False)
    np.testing.assert_allclose(rv.tree.ravel(whole.weights.params)[0], FIT.x, atol=1e-5)
    loop.checkpoint(tmp_path).run(batch, epochs=3, progress=False)
    resumed = loop.checkpoint(tmp_path, every=50).run(batch, epochs=50, resume=True, progress=False)
    rv.tree.map(np.testing.assert_array_equal, resumed.weights, whole.weights)


@pytest.mark.parametrize(
    ("fn", "start", "end", "converged"),
    [
        (lambda x: 1e3 * x - rv.log(x), 0.5, 1e-3, True),  # The first try gives NaN.
        (lambda x: (x * 1e-6 - 5) ** 2 * 1e6, 0.0, 5e6, True),
        (lambda x: x * x, 0.0, 0, True),
        (lambda x: rv.sqrt(x), -1.0, -1, False),
        (lambda x: 2 * rv.stop_gradient(x) - x, 1.0, 1, False),  # Its gradient points uphill.
    ],
)
def test_awkward_functions(fn, start, end, converged):
    with rv.use_backend("numpy"):
        found = optim.lbfgs().minimize(fn, np.array(start))
    assert found.params.item() == pytest.approx(end, rel=1e-5)
    assert bool(found.converged) == converged and found.steps < 40


def test_many_problems_of_trees_at_once():
    def solved(target):
        fn = lambda p: rv.sum(rv.cosh(p["a"] - target)) + (p["b"] - p["a"][0]) ** 2  # noqa: E731
        return optim.lbfgs(memory_size=3).minimize(fn, {"a": rv.zeros(2), "b": 0.0}).params["b"]

    np.testing.assert_allclose(rv.vmap(solved)(rv.asarray([0.0, 1, -4])), [0, 1, -4], atol=1e-4)


def test_it_is_a_plain_value():
    optimizer = optim.lbfgs(memory_size=3)
    assert pickle.loads(pickle.dumps(optimizer)) == optimizer != optim.lbfgs()
    assert repr(optimizer) == "lbfgs(memory_size=3)"


def trained(optimizer, model=nn.Input("x") >> nn.Dense(1)):  # noqa: B008
    return train.trainer(model, "mean_squared_error", optimizer).run([(X, Y)], progress=False)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: optim.lbfgs().update(START, optim.lbfgs().init(START), START), "value_fn=fn"),
        (lambda: trained(optim.chain(optim.clip(1), optim.lbfgs())), "whole optimizer"),
        (lambda: trained(optim.MultiSteps(optim.lbfgs(), 2)), "whole optimizer"),
        (
            lambda: trained(
                optim.lbfgs(), (nn.Input("x") >> nn.Dense(1)).mixed_precision("float16")
            ),
            "half precision",
        ),
        (lambda: optim.lbfgs(memory_size=0), "memory_size"),
        (lambda: optim.lbfgs().minimize(lambda x: x, START), "shape|scalar"),
        (lambda: optim.value_and_grad_from_state(sum)(START, state={}), "state of optim.lbfgs"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(rv.Error, match=message):
        mistake()

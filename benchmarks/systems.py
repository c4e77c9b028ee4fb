"""Linear systems: factorizations and solvers over sizes, and the gradient of a Kalman filter."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.worker import Figures, best_seconds

# The matrices in a stack, and the rows of each.
SHAPES = [(1, 2), (1, 16), (1, 50), (1, 128), (1, 500), (1, 2000), (10_000, 3), (300, 40)]
FUNCTIONS = ["cholesky", "lu", "solve_triangular", "solve", "inv", "det", "slogdet"]


def operands(name: str, batch: int, rows: int, dtype: str) -> Iterator[np.ndarray]:
    """Matrices whose determinants are near 1, and for a solver one right side each."""
    generator = np.random.default_rng(0)
    stack = (batch,) if batch > 1 else ()  # SciPy takes much longer over a stack of one.
    a = generator.standard_normal((*stack, rows, rows)) * np.sqrt(np.e / rows)
    if name in ("cholesky", "solve_triangular"):
        a = np.eye(rows) + (a + a.mT) / 32
    yield a.astype(dtype)
    if "solve" in name:
        yield generator.standard_normal((*stack, rows, 1)).astype(dtype)


def by_size(contender: str, dtype: str, budget: float) -> Figures:
    """Each function at each size. LAPACK is NumPy's, or SciPy's for the two that NumPy lacks."""
    if contender == "lapack":
        import scipy.linalg

        functions = {n: getattr(np.linalg, n, None) or getattr(scipy.linalg, n) for n in FUNCTIONS}
        convert = np.asarray
    else:
        import ranvier as rv

        functions, convert = {n: rv.jit(getattr(rv.linalg, n)) for n in FUNCTIONS}, rv.asarray
    figures = {}
    for name, function in functions.items():
        for batch, rows in SHAPES:
            call = partial(function, *map(convert, operands(name, batch, rows, dtype)))
            call()
            figures[f"{name}_{batch}x{rows}x{rows}_s"] = best_seconds(call, budget / 16)
    return figures


def kalman(contender: str, budget: float) -> Figures:
    """The gradient of the likelihood of 1,000 steps, with 4 states and 4 sensors, in float64."""
    if contender == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        xp, scan, compiled = jax.numpy, jax.lax.scan, lambda f: jax.jit(jax.value_and_grad(f))
    else:
        import ranvier as rv

        xp, scan, compiled = rv, rv.scan, lambda f: rv.jit(rv.value_and_grad(f))

    def surprise(model, readings):
        move, sense, drift, noise = model

        def step(belief, reading):
            mean, spread = move @ belief[0], move @ belief[1] @ move.T + drift
            error, doubt = reading - sense @ mean, sense @ spread @ sense.T + noise
            gain = xp.linalg.solve(doubt, sense @ spread).T
            cost = error @ xp.linalg.solve(doubt, error) + xp.linalg.slogdet(doubt)[1]
            return (mean + gain @ error, spread - gain @ doubt @ gain.T), cost / 2

        start = xp.zeros(4, dtype=xp.float64), xp.eye(4, dtype=xp.float64)
        return xp.sum(scan(step, start, readings)[1])

    generator, one = np.random.default_rng(0), np.eye(4)
    move, sense = one * 0.9 + generator.normal(0, 0.03, (2, 4, 4))
    model = tuple(map(xp.asarray, (move, sense, one * 0.1, one * 0.5)))
    readings, gradient = xp.asarray(generator.standard_normal((1000, 4))), compiled(surprise)

    def call():
        value, slopes = gradient(model, readings)
        return [np.asarray(x) for x in (value, *slopes)]

    first = best_seconds(call, 0)
    turn, step = generator.standard_normal((4, 4)), 1e-6
    ahead, behind = (
        float(gradient((xp.asarray(move + s * turn), *model[1:]), readings)[0])
        for s in (step, -step)
    )
    np.testing.assert_allclose(np.sum(call()[1] * turn), (ahead - behind) / (2 * step), rtol=1e-5)
    return {"call_s": best_seconds(call, budget), "first_call_s": first}

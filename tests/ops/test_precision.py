"""Long sums do not drift, and squares neither overflow nor vanish."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import optim

MANY = 1_000_000
BACKENDS = ["numpy", "native", "xla"]


def all_at_zero():
    return rv.zeros(MANY, dtype=rv.int64)


LONG_SUMS = {
    "running": (lambda x: rv.cumulative_sum(x)[-1], (MANY,)),
    "running, complex": (lambda x: rv.real(rv.cumulative_sum(x * (1 + 1j))[-1]), (MANY,)),
    "running, backwards": (
        lambda x: rv.grad(lambda y: rv.sum(rv.cumulative_sum(y) * x))(x)[0],
        (MANY,),
    ),
    "of a transpose": (lambda x: rv.sum(x.T, axis=1)[0], (MANY, 2)),
    "of outer and last axes": (lambda x: rv.sum(x, axis=(0, 2))[0], (MANY // 2, 2, 2)),
    "of complex columns": (lambda x: rv.real(rv.sum(x * (1 + 1j), axis=0)[0]), (MANY, 2)),
    "at one index": (lambda x: rv.zeros(3).at[all_at_zero()].add(x)[0], (MANY,)),
    "of a lookup's gradient": (
        lambda x: rv.grad(lambda table: rv.sum(table[all_at_zero()] * x))(rv.zeros(3))[0],
        (MANY,),
    ),
    "by a vector": (lambda x: (rv.ones(MANY) @ x)[0], (MANY, 2)),
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_long_sums_do_not_drift(backend):
    inputs = [np.full(shape, 0.1, np.float32) for _, shape in LONG_SUMS.values()]

    def sums(inputs):
        return {name: LONG_SUMS[name][0](x) for name, x in zip(LONG_SUMS, inputs, strict=True)}

    found = rv.tree.map(float, rv.jit(sums, backend=backend)(inputs))
    assert found == pytest.approx(dict.fromkeys(LONG_SUMS, MANY / 10), rel=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_running_sum_has_the_bits_of_the_exact_one_in_double_precision(backend):
    x = np.random.default_rng(0).normal(size=5000).astype(np.float32)
    wanted = np.cumsum(x, dtype=np.float64).astype(np.float32)
    np.testing.assert_array_equal(rv.cumulative_sum(x), wanted)
    np.testing.assert_array_equal(rv.jit(rv.cumulative_sum, backend=backend)(x), wanted)


@pytest.mark.parametrize(
    ("dtype", "steps", "backend"), [("bfloat16", 400, "numpy"), ("float32", MANY, "native")]
)
def test_a_gradient_does_not_drift_over_the_steps_of_a_scan(dtype, steps, backend):
    xs = rv.full(steps, 0.1, dtype=dtype)

    def total(weight):
        return rv.scan(lambda so_far, x: (so_far + (weight * x).astype("f4"), None), 0.0, xs)[0]

    slope = rv.jit(rv.grad(total), backend=backend)(rv.ones((), dtype=dtype))
    assert float(slope) == pytest.approx(steps / 10, rel=1e-4)


def test_a_running_product_does_not_drift():
    factor = np.float32(1.000001)
    last = rv.cumulative_prod(np.full(MANY, factor))[-1]
    assert float(last) == pytest.approx(float(factor) ** MANY, rel=1e-6)


def test_more_ties_than_float16_can_count_share_the_gradient():
    shares = rv.grad(rv.max)(rv.ones(2**17, dtype=rv.float16))
    assert float(rv.sum(shares)) == 1


def test_the_gradient_of_an_angle_holds_at_any_scale():
    for unit in (1e19, 1e-25):
        slope = rv.grad(lambda x: rv.atan2(x[0], x[1]))(np.float32([3 * unit, 4 * unit]))
        np.testing.assert_allclose(slope, [0.16 / unit, -0.12 / unit], rtol=1e-6)


LENGTHS = {
    "vector": rv.linalg.vector_norm,
    "complex": lambda x: rv.linalg.vector_norm(x * 1j),
    "matrix": lambda x: rv.linalg.matrix_norm(x[None]),
    "std": lambda x: 2**0.5 * rv.std(rv.concat([x, -x])),
    "global": lambda x: optim.global_norm([x[0], x[1]]),
    "hypot": lambda x: rv.hypot(x[0], x[1]),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "units"), [("f4", [1e19, 1e-25]), ("f8", [1e200, 1e-200])])
def test_lengths_and_their_gradients_hold_at_any_scale(dtype, units, backend):
    every = rv.jit(
        lambda x: {name: rv.value_and_grad(f)(x) for name, f in LENGTHS.items()}, backend=backend
    )
    for unit in [*units, 1]:
        for name, (value, slope) in every(np.array([3 * unit, 4 * unit], dtype)).items():
            np.testing.assert_allclose(value, 5 * unit, rtol=1e-6, err_msg=name)
            np.testing.assert_allclose(slope, [0.6, 0.8], rtol=1e-6, err_msg=name)


def test_each_row_is_scaled_for_itself():
    rows = np.array([[3e300, 4e300], [3e-320, 4e-320], [0, 0], [np.inf, 1], [np.nan, 1]])
    np.testing.assert_allclose(rv.linalg.vector_norm(rows, axis=1), np.hypot(*rows.T), rtol=1e-15)


@pytest.mark.parametrize(
    "make",
    [
        lambda xp: xp.asarray(np.array([0.1])).astype(float),
        lambda xp: xp.asarray([0.1], dtype=float),
        lambda xp: xp.asarray([0.1], dtype=complex),
        lambda xp: xp.arange(0, 1, 0.1, dtype=float),
        lambda xp: xp.sum(xp.asarray([2**24, 1]), dtype=float),
        lambda xp: xp.eye(2, dtype=float),
    ],
)
def test_python_types_name_the_dtypes_that_they_do_in_numpy(make):
    np.testing.assert_array_equal(np.asarray(make(rv)), make(np), strict=True)


@pytest.mark.parametrize(
    ("name", "values"), [("var", [1e19, -1e19] * 4), ("var", [3e38] * 2), ("std", [3e38, 2e38])]
)
def test_a_spread_overflows_only_if_its_result_does(name, values):
    x = np.float32(values)
    wanted = getattr(np, name)(x.astype(np.float64))
    np.testing.assert_allclose(getattr(rv, name)(x), wanted, rtol=1e-6)

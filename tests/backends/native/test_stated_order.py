"""Sums have the very bits of the order that the manual states, worked out apart in NumPy."""

import numpy as np
import pytest

import ranvier as rv
from ranvier.core import primitives as p
from tests.backends.native import reference_sums
from tests.backends.native.random_graphs import assert_matches_numpy, assert_same_bits

GEOMETRY = p.Geometry((21, 20), (3, 2), (1, 1), ((1, 1), (1, 0)), (1, 2), 2)
SUMS = {
    "columns and rows": (lambda x: p.reduce(x, op="add", axes=(0, 2)), [(131, 2, 2100)]),
    "dot": (p.dot, [(3, 900), (900, 5)]),
    "conv": (lambda x, k: p.conv(x, k, geometry=GEOMETRY), [(1, 21, 20, 140), (3, 2, 70, 4)]),
    "kernel's gradient": (
        lambda x, y: p.conv_kernel_grad(x, y, geometry=GEOMETRY),
        [(2, 21, 20, 4), (2, 21, 19, 6)],
    ),
}


def on_native(fn, *operands):
    """The equation of `fn`, and its result."""
    (equation,) = rv.make_graph(fn)(*operands).equations
    return equation, np.asarray(rv.jit(fn, backend="native")(*operands))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_follows_the_stated_order(name, dtype):
    fn, shapes = SUMS[name]
    operands = [np.random.default_rng(shape).standard_normal(shape, dtype) for shape in shapes]
    equation, result = on_native(fn, *operands)
    assert_same_bits(result, reference_sums.in_stated_order(equation, operands), name)


def test_a_drifting_sum_passes_only_with_those_bits():
    terms = np.linspace(1, 2, 200, dtype=np.float32)
    operands = [np.ones((1, 384), np.float32), np.tile(terms, (384, 1))]
    equation, result = on_native(p.dot, *operands)
    errors = np.abs(result[0] / (384 * terms.astype(float)) - 1) / np.finfo(np.float32).eps
    assert errors.max() > 33
    assert_matches_numpy(equation, operands, [result])
    spoilt = np.where(errors == errors.max(), np.nextafter(result, np.inf), result)
    with pytest.raises(AssertionError, match="dot"):
        assert_matches_numpy(equation, operands, [spoilt])


def test_a_sum_is_not_blamed_where_numpy_drifts():
    x = np.tile(np.linspace(1, 2, 16), (4100, 1))
    equation, result = on_native(lambda x: p.reduce(x, op="add", axes=(0,)), x)
    assert np.abs(result / x.sum(0) - 1).max() > 32 * np.finfo(float).eps
    assert_matches_numpy(equation, [x], [result])

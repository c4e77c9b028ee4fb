"""Faults and callbacks on their way through XLA's loops and branches."""

import numpy as np
import pytest

import ranvier as rv
from ranvier.core import dtypes

TABLE = np.array([1, 2, 7])


@pytest.fixture(autouse=True)
def _on_xla():
    with rv.use_backend("xla"):
        yield


def in_scan(table, start):
    return rv.scan(lambda at, _: (table[at], at), start, rv.zeros(5))[0]


def in_body(table, start):
    # With the index clamped, this would never end.
    return rv.while_loop(lambda at: at > 0, lambda at: table[at], start)


def in_test(table, start):
    return rv.while_loop(lambda at: table[at] > 0, lambda at: at + 3 * at, start)


def in_branch_in_scan(table, start):
    def step(at, _):
        return rv.cond(at > 0, lambda at: table[at], lambda at: at, at), None

    return rv.scan(step, start, rv.zeros(5))[0]


@pytest.mark.parametrize("wrap", [lambda fn: fn, rv.jit])
@pytest.mark.parametrize(
    ("function", "index"), [(in_scan, 7), (in_body, 7), (in_test, 4), (in_branch_in_scan, 7)]
)
def test_a_bad_index_in_nested_graphs_raises_and_the_next_call_works(wrap, function, index):
    function = wrap(function)
    with pytest.raises(IndexError, match=f" {index} is out of range for size 3"):
        function(rv.asarray(TABLE), rv.asarray(1))
    harmless = np.array([0, 0, 0])
    with rv.use_backend("numpy"):
        expected = function(rv.asarray(harmless), rv.asarray(1)).item()
    assert function(rv.asarray(harmless), rv.asarray(1)).item() == expected


def test_the_branch_not_taken_cannot_fault():
    safe = rv.jit(lambda table, at: rv.cond(at < 3, lambda: table[at], lambda: -at))
    assert [safe(TABLE, rv.asarray(at)).item() for at in (2, 9)] == [7, -9]


def test_every_dtype_goes_through_a_callback_unchanged():
    arrays = [np.array([[0, 1 + 2.0**-40, 100]]).astype(dtype) for dtype in dtypes.ALL]
    arrays += [np.array(2**60 + 1), np.zeros((0, 2)), np.array([1 + 2j, 3 - 4j])]
    specs = [rv.Spec(x.shape, x.dtype) for x in arrays]
    seen = []
    echo = rv.jit(lambda xs: rv.debug.callback(lambda xs: seen.extend(xs) or xs, xs, returns=specs))
    for result, inside, array in zip(echo(arrays), seen, arrays, strict=True):
        np.testing.assert_array_equal(inside, array, strict=True)
        np.testing.assert_array_equal(np.asarray(result), array, strict=True)


def test_callbacks_run_in_order_and_stop_at_an_exception():
    seen = []

    def note(name, value):
        if value == 2:
            raise KeyError("two")
        seen.append(f"{name}{value}")

    @rv.jit
    def count(xs):
        def step(_, x):
            rv.debug.callback(note, "a", x)
            rv.debug.callback(note, "b", x)
            return None, None

        rv.scan(step, None, xs)

    with pytest.raises(KeyError, match="two"):
        count(np.arange(4))
    count(np.arange(3, 7))
    assert " ".join(seen) == "a0 b0 a1 b1 a3 b3 a4 b4 a5 b5 a6 b6"


def test_a_callback_may_compute_with_tensors():
    def double(x):
        return np.asarray(rv.asarray(x) * 2)

    call = rv.jit(lambda x: rv.debug.callback(double, x, returns=rv.Spec(x.shape, x.dtype)))
    assert call(TABLE).tolist() == [2, 4, 14]


def test_a_convolutions_gradients_have_the_same_bits_inside_a_loop():
    generator = np.random.default_rng(0)
    image = generator.standard_normal((8, 20, 20, 8), dtype=np.float32)
    kernel = generator.standard_normal((3, 3, 8, 16), dtype=np.float32)
    gradients = rv.grad(lambda pair: rv.sum(rv.conv(*pair) ** 2))
    in_loop = rv.jit(
        lambda pair, n: rv.while_loop(
            lambda state: state[0] < n, lambda state: (state[0] + 1, gradients(state[1])), (0, pair)
        )[1]
    )
    outside = rv.jit(gradients)((image, kernel))
    for got, expected in zip(in_loop((image, kernel), 1), outside, strict=True):
        np.testing.assert_array_equal(got, expected)

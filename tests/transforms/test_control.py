import numpy as np
import pytest

import ranvier as rv
from tests.transforms.checks import assert_close, check_batching, check_derivatives

TABLE = np.array([10.0, 20.0, 30.0])


@pytest.fixture(params=["eager", "jit"])
def run(request, backend):
    """A decorator that compiles the function, or does not."""
    return rv.jit if request.param == "jit" else lambda fn: fn


def test_scan(run):
    def fn(xs):
        forward = rv.scan(lambda total, x: (total + x["a"], [total]), 0, {"a": xs})
        backward = rv.scan(lambda total, x: (total + x, total), 0.1, xs, reverse=True)
        return forward, backward, rv.scan(lambda n, _: (2 * n, None), 1, length=4)

    expected = [60.0, np.array([0.0, 10, 30]), 60.1, np.array([50.1, 30.1, 0.1]), 16]
    assert_close(run(fn)(TABLE), expected, 1e-14)


def test_scan_of_no_rows(run):
    def fn(w, xs):
        last, ys = rv.scan(lambda h, x: (h @ w + x, h), w, xs)
        return rv.sum(last) + rv.sum(ys)

    slopes = run(rv.grad(fn, (0, 1)))(np.eye(2), np.zeros((0, 2, 2)))
    assert_close(slopes, [np.ones((2, 2)), np.zeros((0, 2, 2))])


def test_carries_that_swap_or_repeat(run):
    def fn(a, b):
        return rv.scan(lambda c, _: ((c[1], c[0], c[0]), c[2]), (a, b, a), length=3)

    assert_close(run(fn)(1, 2), [2, 1, 1, np.array([1, 1, 2])])


def test_while_loop(run):
    def collatz(n):
        def step(carry):
            n, count = carry
            return rv.cond(n % 2, lambda: 3 * n + 1, lambda: n // 2), count + 1

        return rv.while_loop(lambda carry: carry[0] != 1, step, (n, 0))[1]

    assert run(collatz)(27).item() == 111
    assert run(rv.vmap(collatz))(np.array([1, 6, 27])).tolist() == [0, 8, 111]


def test_a_python_scalar_takes_the_other_branchs_dtype(run):
    fn = run(lambda flag, x: rv.cond(flag, lambda: (0.1, 1, 2), lambda: (x, 2.5, 3)))
    assert_close(fn(True, np.float64(3)), [np.float64(0.1), np.float32(1), 2], 0)


def test_only_the_chosen_branch_runs(run):
    def lookup(i):
        return rv.cond(i < 3, lambda: rv.asarray(TABLE)[i], lambda: -1.0)

    assert run(lookup)(rv.asarray(7)).item() == -1
    mapped = run(rv.vmap(lookup))
    for lanes, expected in [
        ([7, 1, 9], [-1, 20, -1]),
        ([7, 8, 9], [-1] * 3),
        ([2, 1, 0], TABLE[::-1]),
    ]:
        assert mapped(np.array(lanes)).tolist() == list(expected)
    with pytest.raises(IndexError, match="-4"):
        mapped(np.array([7, 1, -4]))


def test_finished_lanes_raise_nothing(run):
    def tail_sum(start, table):
        def step(carry):
            return carry[0] + 1, carry[1] + table[carry[0]]

        return rv.while_loop(lambda carry: carry[0] < 3, step, (start, 0.0))[1]

    tables = np.stack([TABLE, 2 * TABLE, 3 * TABLE])
    assert run(rv.vmap(tail_sum))(np.array([99, 2, 0]), tables).tolist() == [0, 60, 180]


def test_an_unselected_loop_that_would_never_end_does_not_run(run):
    def fn(n):
        return rv.cond(n > 0, lambda: rv.while_loop(lambda k: k < 9, lambda k: 2 * k, n), lambda: n)

    assert run(rv.vmap(fn))(np.array([0, 3])).tolist() == [0, 12]


def test_an_unselected_branch_puts_no_nan_in_a_gradient(run):
    def loss(w, xs):
        return rv.sum(rv.vmap(lambda x: rv.cond(x > 0, lambda: rv.sqrt(w * x), lambda: w * x))(xs))

    slopes = run(rv.grad(loss, (0, 1)))(np.float64(1), np.array([0.0, 4.0, -3.0]))
    assert_close(slopes, [np.float64(-2), np.array([1, 0.25, 1])])


def test_a_loop_with_one_length_for_all_lanes_is_not_masked():
    def fn(x):
        return rv.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * x), (0, 1.0))

    check_batching(fn, [TABLE], (0,))
    assert "select" not in str(rv.make_graph(rv.vmap(fn))(TABLE))


def test_reverse_mode_passes_by_a_while_loop_that_it_need_not_enter():
    def fn(x):
        n, _ = rv.while_loop(lambda c: c[1] < 9, lambda c: (c[0] + 1, c[1] * x), (0.0, x))
        return x * n * rv.while_loop(lambda y: y < 4, lambda y: y * y, rv.stop_gradient(x))

    assert rv.grad(fn)(2.0).item() == 12


def test_a_carry_that_leads_nowhere_puts_no_nan_in_a_gradient():
    def fn(x):
        (total, _), _ = rv.scan(
            lambda c, _: ((c[0] + x, rv.sqrt(c[1] * x)), None), (x, x), length=2
        )
        return total

    assert rv.grad(fn)(0.0).item() == 3


def _lstm(kernel, recurrent, bias, xs):
    def step(state, x):
        i, f, g, o = rv.split(x @ kernel + state[0] @ recurrent + bias, 4, axis=1)
        c = rv.sigmoid(f) * state[1] + rv.sigmoid(i) * rv.tanh(g)
        return (rv.sigmoid(o) * rv.tanh(c), c), None

    zeros = rv.zeros((xs.shape[1], len(recurrent)), dtype=xs.dtype)
    return rv.sum(rv.scan(step, (zeros, zeros), xs)[0][0])


def _loops(fn, *args):
    return [e for e in rv.make_graph(fn)(*args).equations if e.primitive.name == "scan"]


def _names(loop):
    return [step.primitive.name for step in loop.params["body"].equations]


def test_the_backward_loop_of_an_lstm_is_lean():
    rng = np.random.default_rng(0)
    args = [rv.asarray(rng.normal(size=shape)) for shape in [(5, 12), (3, 12), 12, (7, 2, 5)]]
    check_derivatives(_lstm, args, rng, order=1)
    forward, backward = _loops(rv.grad(_lstm, (0, 1, 2)), *args)
    # Four gates, the two states and tanh(c). No weight, bias or input is stacked.
    assert [var.spec.shape for var in forward.outputs[2:]] == [(7, 2, 3)] * 7
    assert [var.spec.shape for var in backward.outputs] == [(2, 3), (2, 3), (7, 2, 12)]
    assert _names(backward).count("dot") == 1
    assert not {"reduce", "permute", "sigmoid", "tanh"} & set(_names(backward))


def test_the_gradient_of_a_table_is_scattered_once():
    def fn(table, ids):
        return rv.scan(lambda h, i: (rv.sin(h + table[i]), None), 0.0, ids)[0]

    ids = rv.asarray([2, 0, 2, 1])
    check_derivatives(fn, [rv.asarray(TABLE), ids], np.random.default_rng(0))
    assert "scatter" not in _names(_loops(rv.grad(fn), TABLE, ids)[1])


def test_rows_that_nothing_reads_are_not_computed():
    def step(c, x):
        return c + x, rv.cond(x > 15, lambda: (rv.sin(x), c), lambda: (x, -c))

    def fn(xs):
        return rv.scan(step, 1.0, xs)[1][1]

    assert rv.jit(fn)(TABLE).tolist() == [-1, 11, 31]
    assert "sin" not in str(rv.make_graph(fn)(TABLE))


def test_remat_in_a_loop_saves_only_the_carry():
    step = rv.remat(lambda h, x: (rv.sin(rv.sin(rv.sin(h * x))), None))
    forward, _ = _loops(rv.grad(lambda xs: rv.scan(step, 1.0, xs)[0]), TABLE)
    assert len(forward.outputs) == 2

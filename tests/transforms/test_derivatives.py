import math

import numpy as np
import pytest

import ranvier as rv
from tests.transforms.checks import assert_close, check_derivatives


def test_any_order():
    fn = rv.sin
    for expected in (math.cos(1), -math.sin(1), -math.cos(1), math.sin(1), math.cos(1)):
        fn = rv.grad(fn)
        assert fn(np.float64(1)).item() == pytest.approx(expected, 1e-12)


def test_nested_derivatives_are_not_confused():
    assert rv.grad(lambda x: x * rv.grad(lambda y: x + y)(1.0))(1.0).item() == 1
    assert rv.grad(lambda x: x * rv.jvp(lambda y: x * y, (x,), (1.0,))[1])(3.0).item() == 6


def test_trees_aux_and_arguments_that_pass_untouched(backend):
    def loss(name, params, *, power):
        return rv.sum(params[name] ** power), {"count": len(name), "twice": 2 * params["unused"]}

    params = {"w": np.array([1.0, 2.0]), "unused": np.ones(1, np.float16)}
    (value, aux), slopes = rv.value_and_grad(loss, -1, has_aux=True)("w", params, power=3)
    assert (value.item(), aux["count"].item(), aux["twice"].tolist()) == (9, 1, [2])
    assert_close(slopes, {"w": np.array([3.0, 12.0]), "unused": np.zeros(1, np.float16)})


def test_python_control_flow_works_without_jit(backend):
    def fn(x):
        while x < 10:
            x = x * x
        return x if int(x) % 2 else -x

    assert [rv.grad(fn)(x).item() for x in (2.0, 5.0)] == [-32, 10]
    assert rv.grad(rv.grad(fn))(2.0).item() == -48
    assert rv.jvp(fn, (5.0,), (1.0,))[1].item() == 10
    assert rv.grad(lambda x: rv.sum(x[x > 0]))(np.array([1.0, -1.0])).tolist() == [1, 0]
    with pytest.raises(TypeError, match=r"rv\.cond"):
        rv.jit(rv.grad(fn))(2.0)


each_read = pytest.mark.parametrize(
    "read", [float, complex, math.sin, np.sin, np.from_dlpack, rv.Tensor.item, rv.Tensor.tolist]
)


@each_read
def test_a_number_cannot_be_read_apart_from_its_derivative(read):
    for lossy in (
        rv.grad(lambda x: x * read(x + 1)),
        lambda x: rv.jvp(read, (x,), (x,)),
        rv.grad(lambda x: rv.grad(lambda y: y * read(x * 2))(1.0)),
    ):
        with pytest.raises(TypeError, match="lose its derivative"):
            lossy(1.0)


@each_read
def test_a_number_with_no_derivative_can_be_read(read):
    def harmless(x):
        return x * x * abs(read(rv.stop_gradient(x) + rv.floor(x) + (x > 0)))

    assert rv.grad(rv.grad(harmless))(1.0).item() == pytest.approx(2 * abs(read(rv.asarray(3.0))))


def test_integers_have_zero_derivatives():
    value, pullback = rv.vjp(lambda x, n: (x * n, n + 1), 2.0, 3)
    assert_close((value, pullback((1.0, 7))), [np.float32(6), 4, np.float32(3), 0])
    assert_close(rv.jvp(lambda x, n: (x * n, n), (2.0, 3), (1.0, 9))[1], [np.float32(3), 0])


def test_a_pullback_can_be_reused_and_transformed():
    x = np.array([1.0, 2.0])
    _, pullback, aux = rv.vjp(lambda x: (rv.exp(x), 5), x, has_aux=True)
    assert aux.item() == 5
    assert_close(rv.jit(rv.vmap(pullback))(np.eye(2)), np.diag(np.exp(x)))
    assert_close(pullback(x), x * np.exp(x))


def test_nan_from_the_unselected_side_of_where_is_as_in_jax():
    assert math.isnan(rv.grad(lambda x: rv.where(x > 0, rv.sqrt(x), 0))(0.0).item())
    assert rv.grad(lambda x: rv.where(x > 0, rv.sqrt(rv.where(x > 0, x, 1)), 0))(0.0).item() == 0


def test_no_work_is_done_for_what_has_no_gradient():
    def loss(w, frozen, x):
        return rv.sum(rv.tanh(x @ frozen) @ w)

    x = rv.Spec((3, 3), rv.float32)
    graph = rv.make_graph(rv.grad(loss))(x, x, x)
    assert [step.primitive.name for step in graph.walk()].count("dot") == 2


def test_long_graphs_need_no_recursion():
    def chain(x):
        for _ in range(3000):
            x = x + x * x
        return x

    slopes = rv.jit(rv.vmap(rv.grad(chain)), backend="numpy")(np.zeros(2))
    assert slopes.tolist() == [1, 1]


def test_remat_recomputes_behind_a_barrier():
    def layers(x):
        return rv.tanh(rv.tanh(x))

    graph = rv.make_graph(rv.value_and_grad(rv.remat(layers)))(1.0)
    names = [step.primitive.name for step in graph.equations]
    assert names.count("tanh") == 2
    assert names.index("remat") < names.index("barrier") < names.index("tanh")


def test_remat_passes_settings_as_they_are():
    fn = rv.remat(lambda x, mode, power: x**power if mode == "power" else x)
    check_derivatives(
        lambda x: fn(x, "power", power=3), [rv.asarray(np.ones(2))], np.random.default_rng(0)
    )

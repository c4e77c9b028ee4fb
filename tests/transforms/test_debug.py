import gc
import inspect
import weakref

import numpy as np
import pytest

import ranvier as rv
from ranvier.core.tracing import named_scope


def test_print_runs_on_every_call_in_order(backend, capsys):
    @rv.jit
    def fn(xs):
        rv.debug.print("{name}: {} {{}}", xs, name="all")
        rv.scan(lambda _, x: (rv.debug.print("{0:.1f} {0}", x / 2), None), None, xs)
        rv.cond(xs[0] > 1, lambda: rv.debug.print("big"), lambda: None)

    fn(np.array([1, 2]))
    fn(np.array([3, 4]))
    assert capsys.readouterr().out.splitlines() == [
        *["all: [1 2] {}", "0.5 0.5", "1.0 1.0"],
        *["all: [3 4] {}", "1.5 1.5", "2.0 2.0", "big"],
    ]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        rv.grad,
        lambda f: rv.grad(rv.remat(f)),
        lambda f: rv.grad(rv.grad(f)),
        lambda f: lambda x: rv.jvp(f, (x,), (x,)),
        lambda f: rv.grad(lambda x: rv.scan(lambda c, _: (f(c), None), x, length=1)[0]),
        lambda f: rv.grad(lambda x: rv.cond(x > 0, f, rv.sin, x)),
    ],
)
@pytest.mark.parametrize("compile", [rv.jit, lambda f: f])
def test_a_callback_happens_once_under_derivatives(transform, compile):
    seen = []

    def fn(x):
        rv.debug.callback(seen.append, x * 2)
        return x * x * x

    compile(transform(fn))(3.0)
    assert seen == [6]


def test_only_live_lanes_call_back(backend):
    seen = []

    def count_down(n):
        return rv.while_loop(
            lambda k: k > 0, lambda k: rv.debug.callback(seen.append, k) or k - 1, n
        )

    fn = rv.vmap(lambda n: rv.cond(n < 5, count_down, lambda n: n, n))
    assert rv.jit(fn)(np.array([2, 9, 0, 1])).tolist() == [0, 9, 0, 0]
    assert seen == [2, 1, 1]


def test_a_callback_owns_its_arguments_and_its_errors_reach_the_caller(backend):
    def spoil(x):
        x[:] = 0
        return {"size": x.size}

    def fn(x):
        return x, rv.debug.callback(spoil, x, returns={"size": rv.Spec((), rv.int8)})

    x, found = rv.jit(fn)(rv.ones(2))
    assert (x.tolist(), found["size"].item(), found["size"].dtype) == ([1, 1], 2, rv.int8)
    with pytest.raises(ZeroDivisionError):
        rv.jit(lambda x: rv.debug.callback(lambda x: 1 / int(x), x))(0)
    with pytest.raises(ValueError, match=r"float32\[2\], but returns is float32\[3\]"):
        rv.jit(lambda x: rv.debug.callback(abs, x, returns=rv.Spec((3,), x.dtype)))(x)


def test_compiled_code_is_shared_and_keeps_no_callback_alive(backend):
    class Log(list):
        pass

    def build(log):
        return rv.jit(lambda x: rv.debug.callback(log.append, x))

    first, second = Log(), Log()
    build(first)(1)
    compiles = rv.compile_stats().compiles
    build(second)(2)
    assert (first, second, rv.compile_stats().compiles) == ([1], [2], compiles)
    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None


def guarded_root(x):
    return rv.where(x > 0, rv.sqrt(x), 0)


def line_of(fn):
    return f"{__file__}:{inspect.getsourcelines(fn)[1] + 1}"


@pytest.mark.parametrize("compile", [rv.jit, lambda f: f])
def test_check_nans_names_the_operation_and_the_line(compile, backend):
    checked = compile(rv.debug.check_nans(rv.grad(guarded_root)))
    assert checked(4.0).item() == 0.25
    with pytest.raises(FloatingPointError) as caught:
        checked(0.0)
    assert isinstance(caught.value, rv.Error)
    assert f"{line_of(guarded_root)} (in the derivative of sqrt)" in str(caught.value)


def logarithm(x):
    return rv.log(x)


def in_loops(x):
    def body(carry, row):
        after = rv.while_loop(lambda y: y > -1, lambda y: y - 1, row)
        return carry + rv.cond(row > 1, rv.remat(logarithm), rv.sin, after), None

    return rv.scan(body, 0.0, x)[0]


jitted_logarithm = rv.jit(logarithm)


@pytest.mark.parametrize(
    "fn",
    [
        in_loops,
        rv.vmap(logarithm),
        jitted_logarithm,
        lambda x: rv.sum(guarded_root(x) + logarithm(x)),  # The NaN of sqrt is first, but harmless.
    ],
)
def test_check_nans_follows_the_nan_that_reaches_the_result(fn):
    x = rv.asarray([-1.0, 2.0])
    fn(x)
    with pytest.raises(FloatingPointError, match=r"from log\(") as caught:
        rv.debug.check_nans(fn)(x)
    assert line_of(logarithm) in str(caught.value)


def test_check_nans_names_arguments_and_layers():
    with pytest.raises(FloatingPointError, match=r"from args\[1\]\['w'\]"):
        rv.debug.check_nans(lambda _, params: params["w"] + 1)("text", {"w": np.array([np.nan])})

    def layer(x):
        with named_scope("dense_3"):
            return x / x

    with pytest.raises(FloatingPointError, match="in dense_3 at"):
        rv.debug.check_nans(layer)(0.0 * rv.ones(1))
    assert rv.debug.check_nans(guarded_root)(rv.asarray(-1.0)).item() == 0

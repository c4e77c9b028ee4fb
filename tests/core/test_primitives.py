"""Every primitive's derivative against finite differences, and its batching rule against a loop."""

import itertools
from typing import NamedTuple, get_args

import numpy as np
import pytest

import ranvier as rv
from ranvier.core import primitives as p
from ranvier.core.primitive import PRIMITIVES
from ranvier.core.primitives import control, decompositions, fourier, linalg
from ranvier.core.primitives.indexed import Write
from ranvier.core.primitives.quantized import MATRICES
from tests.transforms.checks import assert_close, check_batching, check_derivatives

pytestmark = pytest.mark.usefixtures("on_numpy")


class Case(NamedTuple):
    """`fn` applies the primitive, and `makers` give its arguments from a generator."""

    name: str
    fn: object
    makers: tuple


def attend(queries, keys):
    return rv.nn.functional.attention(queries, keys, keys * keys, causal=True)


def real(*shape, low=-2.0, high=2.0):
    return lambda rng: rng.uniform(low, high, shape)


def complex_(*shape):
    return lambda rng: rng.uniform(0.2, 0.8, shape) + 1j * rng.uniform(0.2, 0.8, shape)


def whole(*shape, high=5, low=0, dtype=np.int64):
    return lambda rng: rng.integers(low, high, shape).astype(dtype)


def flags(*shape):
    return lambda rng: rng.random(shape) < 0.5


def with_zeros(*shape):
    return lambda rng: rng.uniform(-2, 2, shape) * (rng.random(shape) < 0.6)


def square(n):
    return lambda rng: rng.uniform(-1, 1, (n, n)) + n * np.eye(n)


def case(primitive, *makers, **params):
    return Case(primitive.name, lambda *xs: primitive.bind(xs, params), makers)


def symmetric(primitive):
    return Case(primitive.name, lambda a: primitive.bind([a + a.mT], {}), (square(3),))


def convolutions(channels, filters, **settings):
    geometry = p.Geometry(**settings)
    image = real(2, *geometry.size, channels)
    kernel = real(*geometry.window, channels // geometry.groups, filters)
    output = real(2, *geometry.positions, filters)
    return [
        case(p.conv, image, kernel, geometry=geometry),
        case(p.conv_image_grad, output, kernel, geometry=geometry),
        case(p.conv_kernel_grad, image, output, geometry=geometry),
    ]


@rv.custom_vjp
def product(x, y):
    return x * y


product.defvjp(lambda x, y: (product(x, y), (x, y)), lambda saved, c: (c * saved[1], c * saved[0]))

ANY, POSITIVE, UNIT = real(2, 3), real(2, 3, low=0.5), real(2, 3, low=-0.8, high=0.8)
COMPLEX, BITS = complex_(2, 3), whole(2, 3, high=7, dtype=np.uint64)
ON_THE_LINE = (p.neg, p.abs_, p.exp, p.expm1, p.sin, p.cos, p.atan, p.sinh, p.cosh, p.tanh, p.asinh)
ON_POSITIVES = (p.sqrt, p.log, p.log1p, p.log2, p.log10)
NEAR_ZERO = (p.tan, p.asin, p.acos, p.atanh)
ARITHMETIC = (p.add, p.sub, p.mul, p.div, p.pow_)
WINDOWS = {"strides": (2, 1), "dilation": (1, 2)}

CASES = [
    *[case(f, ANY) for f in (*ON_THE_LINE, p.sigmoid, p.erf, p.erfc, p.floor, p.round_)],
    *[case(f, POSITIVE) for f in (*ON_POSITIVES, p.cbrt)],
    *[case(f, UNIT) for f in (*NEAR_ZERO, p.erfinv)],
    *[case(f, COMPLEX) for f in (*ON_THE_LINE, *ON_POSITIVES, *NEAR_ZERO, p.acosh, p.imag)],
    case(p.cbrt, real(3, high=-0.5)),
    case(p.acosh, real(3, low=1.5, high=3)),
    *[case(f, POSITIVE, POSITIVE) for f in ARITHMETIC],
    *[case(f, COMPLEX, COMPLEX) for f in ARITHMETIC],
    *[case(f, ANY, ANY) for f in (p.max_, p.min_, p.atan2, p.complex_, p.eq, p.lt, p.le)],
    case(p.rem, real(2, 3, low=-9, high=9), POSITIVE),
    *[case(f, BITS, BITS) for f in (p.and_, p.or_, p.xor, p.shift_left, p.shift_right, p.threefry)],
    case(p.not_, BITS),
    case(p.select, flags(2, 3), ANY, ANY),
    case(p.convert, ANY, dtype=rv.complex128),
    case(p.convert, COMPLEX, dtype=rv.float64),
    case(p.convert, ANY, dtype=rv.int32),
    case(p.bitcast, ANY, dtype=rv.int64),
    Case("stop_gradient", lambda x, n: x * p.stop_gradient(n * 1.5), (ANY, BITS)),
    Case("full", lambda x: x * p.filled(3, x.spec), (ANY,)),
    Case("iota", lambda x: x * p.iota(spec=rv.Spec((2, 3), rv.int32), axis=1), (ANY,)),
    case(p.broadcast, real(3, 1), shape=(2, 3, 4)),
    case(p.broadcast, real(), shape=(1, 2)),
    case(p.broadcast, real(1), shape=(0,)),
    case(p.reshape, ANY, shape=(3, 1, 2)),
    case(p.permute, real(2, 3, 4), axes=(1, 2, 0)),
    case(p.slice_, real(5, 6), start=(1, 5), step=(2, -2), shape=(2, 3)),
    case(p.slice_, real(5), start=(3,), step=(-4,), shape=(1,)),
    case(p.slice_, real(5), start=(0,), step=(1,), shape=(0,)),
    case(p.pad, ANY, widths=((1, 0, 2), (0, 2, 0)), value=7.0),
    case(p.pad, real(0, 2), widths=((1, 1, 1), (0, 0, 0)), value=7.0),
    case(p.concatenate, ANY, real(2, 0), real(2, 1), axis=1),
    case(p.split, real(2, 5), sizes=(2, 0, 3), axis=1),
    *[
        case(p.reduce, real(2, 3, 2), op=op, axes=axes)
        for op in ("add", "mul", "max", "min")
        for axes in [(1,), (0, 2), ()]
    ],
    *[case(p.reduce, real(2, 0), op=op, axes=(1,)) for op in ("add", "mul")],
    case(p.reduce, with_zeros(4, 3), op="mul", axes=(1,)),
    case(p.reduce, COMPLEX, op="mul", axes=(0,)),
    case(p.reduce, real(2, 3, 2), op="max", axes=(0, 1), first=True),
    *[case(p.cumulative, real(5, 2), op=op, axis=0) for op in ("add", "mul", "max", "min")],
    case(p.cumulative, with_zeros(2, 6), op="mul", axis=1),
    case(p.check_index, whole(4, low=-5), size=5, wrap=True, what="index"),
    case(p.gather, real(5, 2), whole(2, 4)),
    case(p.gather, real(5, 5, 2), whole(7), whole(7)),
    case(p.gather, real(5), whole()),
    *[case(p.scatter, real(5, 2), real(7, 2), whole(7), op=op) for op in get_args(Write)],
    case(p.scatter, with_zeros(5, 2), with_zeros(7, 2), whole(7, high=3), op="mul"),
    case(p.scatter, real(5, 5), real(2, 3), whole(2, 3, high=2), whole(2, 3, high=2), op="mul"),
    case(p.scatter, real(5, 5), real(2, 3), whole(2, 3, high=2), whole(2, 3, high=2), op="set"),
    case(p.scatter, real(5, 2), real(2), whole(), op="set"),
    case(p.argsort, ANY),
    case(p.top_k, ANY, k=2),
    case(p.dot, ANY, real(3, 4)),
    case(p.dot, real(2, 1, 3), real(2, 3, 2)),
    case(p.dot, COMPLEX, complex_(3, 2)),
    case(p.dot, real(2, 0), real(0, 2)),
    # Its derivative ignores the rounding, so differences cannot check it.
    Case(
        "quantized_product",
        lambda x, kernel: p.quantized_product(p.cast(x, rv.float32), kernel, geometry=MATRICES),
        (whole(2, 3), whole(3, 4, dtype=np.int8)),
    ),
    *convolutions(
        2, 3, size=(5,), window=(2,), strides=(1,), padding=((0, 0),), dilation=(1,), groups=1
    ),
    *convolutions(4, 6, size=(5, 4), window=(2, 2), padding=((1, 0), (0, 2)), groups=2, **WINDOWS),
    case(p.windows, real(5, 6), window=(3, 2), **WINDOWS),
    case(p.overlap_add, real(3, 2, 2, 4), shape=(5, 6), **WINDOWS),
    case(control.barrier, ANY, real(2)),
    Case("remat", rv.remat(lambda x, y: rv.sin(x * y)), (ANY, ANY)),
    Case("custom_vjp", product, (ANY, ANY)),
    Case("attention", attend, (real(1, 2, 2, 2), real(1, 3, 1, 2))),
    Case(
        "attention_grad",
        rv.grad(lambda q, kv: rv.sum(rv.sin(attend(q, kv)))),
        (real(1, 2, 2, 2), real(1, 3, 1, 2)),
    ),
    Case("callback", lambda x: (rv.debug.callback(np.sum, x), x * x)[1], (ANY,)),
    Case("cond", lambda c, x, y: rv.cond(c, rv.multiply, rv.atan2, x, y), (flags(), ANY, ANY)),
    Case(
        "scan",
        lambda w, h, xs: rv.scan(lambda h, x: (rv.tanh(h @ w + x), h * x), h, xs),
        (real(3, 3), ANY, real(4, 3)),
    ),
    Case("while", lambda n: rv.while_loop(lambda n: n < 9, lambda n: 2 * n + 1, n), (whole(),)),
    case(linalg.solve, square(3), real(3, 2)),
    case(linalg.triangular_solve, square(3), real(3, 2), lower=True, unit_diagonal=False),
    case(linalg.triangular_solve, square(3), real(3, 2), lower=False, unit_diagonal=True),
    Case("pinv", lambda a: linalg.pinv(a, rv.asarray(1e-9, dtype=a.dtype)), (real(4, 2),)),
    symmetric(decompositions.cholesky),
    symmetric(decompositions.eigh),
    case(decompositions.qr, real(4, 2), full=False),
    case(decompositions.svd, real(2, 4), vectors="reduced"),
    case(decompositions.svd, real(4, 2), vectors="none"),
    case(decompositions.lu, real(3, 3)),
    case(decompositions.det, square(3)),
    *[case(fourier.fft, COMPLEX, kind=kind, axis=1, length=3) for kind in ("fft", "ifft")],
    case(fourier.fft, real(4, 2), kind="rfft", axis=0, length=4),
    case(fourier.fft, COMPLEX, kind="irfft", axis=1, length=4),
]

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def test_the_table_has_every_primitive():
    built_in = {n for n, x in PRIMITIVES.items() if type(x).__module__.startswith("ranvier.core")}
    assert {case.name for case in CASES} == built_in


@each_case
def test_derivatives_to_second_order(case):
    rng = np.random.default_rng(0)
    args = [rv.asarray(make(rng)) for make in case.makers]
    assert case.name in {step.primitive.name for step in rv.make_graph(case.fn)(*args).walk()}
    check_derivatives(case.fn, args, rng)


@each_case
def test_batching_against_a_loop(case):
    rng = np.random.default_rng(1)
    for axes in itertools.product([0, None], repeat=len(case.makers)):
        if 0 in axes:
            args = [
                make(rng) if axis is None else np.stack([make(rng) for _ in range(3)])
                for make, axis in zip(case.makers, axes, strict=True)
            ]
            check_batching(case.fn, args, axes)


@each_case
def test_batching_nothing(case):
    rng = np.random.default_rng(2)
    one = [rv.asarray(make(rng)) for make in case.makers]
    results = rv.vmap(case.fn)(*[x[None][:0] for x in one])
    expected = rv.tree.map(lambda x: (0, *x.shape), case.fn(*one))
    assert rv.tree.map(lambda x: x.shape, results) == expected


@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (p.abs_, [0.0, -1.0], [0, -3]),
        (lambda x: p.max_(x, p.filled(1, x.spec)), [1.0, 2.0], [1, 3]),
        (lambda x: p.min_(x, x), [1.0, 2.0], [2, 3]),
        (lambda x: p.reduce(x, op="max", axes=(0,)), [4.0, 4.0], [2.5, 2.5]),
        (lambda x: p.reduce(x, op="max", axes=(0,), first=True), [4.0, 4.0], [5, 0]),
        (lambda x: p.pow_(x, p.filled(0, x.spec)), [0.0, 2.0], [0, 0]),
        (lambda x: p.pow_(x, p.filled(1, x.spec)), [0.0, -2.0], [2, 3]),
        (lambda x: p.pow_(p.filled(0, x.spec), x), [1.0, 2.0], [0, 0]),
        (p.stop_gradient, [1.0, 2.0], [0, 0]),
        (p.sigmoid, [-1e4, 1e4], [0, 0]),
        (p.tanh, [-1e4, 1e4], [0, 0]),
        (lambda x: p.convert(x, dtype=rv.bfloat16), [1.0, 2.0], [2, 3]),
    ],
)
def test_gradients_at_edges(fn, x, expected):
    slope = rv.grad(lambda x: rv.sum(fn(x) * rv.asarray([2.0, 3.0])))(rv.asarray(x))
    assert_close(slope, np.array(expected, np.float32))

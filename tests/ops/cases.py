"""A table of calls to every tensor function, each with an oracle from NumPy or SciPy."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal, special, stats

import ranvier as rv

_rng = np.random.default_rng(0)


class Case(NamedTuple):
    name: str
    ours: Callable
    oracle: Callable
    args: tuple
    # Whether the arguments are float64 and lie where the function has two derivatives.
    smooth: bool

    def __repr__(self):
        return self.name


def real(*shape, low=-2.0, high=2.0):
    return _rng.uniform(low, high, shape)


def whole(*shape, low=-9, high=10, dtype=np.int64):
    return _rng.integers(low, high, shape).astype(dtype)


def case(name, ours, oracle, *args, smooth=True):
    return Case(name, ours, oracle, args, smooth and any(a.dtype == np.float64 for a in args))


def both(name, call, *args, smooth=True):
    """A row whose `call(xp, *args)` means the same in Ranvier and NumPy."""
    return case(
        name, functools.partial(call, rv), functools.partial(call, np), *args, smooth=smooth
    )


def same(name, *args, oracle=None, smooth=True, **options):
    """A row that calls the function `name` of each library with the same arguments."""
    label = f"{name}-{args[0].dtype}" + "".join(f"-{k}={v}" for k, v in options.items())
    ours, theirs = getattr(rv, name), oracle or getattr(np, name)
    ours, theirs = functools.partial(ours, **options), functools.partial(theirs, **options)
    return case(label, ours, theirs, *args, smooth=smooth)


X, Y, CUBE = real(3, 5), real(5), real(2, 3, 4)
POSITIVE, UNIT = real(3, 5, low=1.1, high=4), real(3, 5, low=-0.9, high=0.9)
INTS, DIVISORS = whole(3, 5, dtype=np.int32), np.array([3, -4, 1, 7, -2], np.int8)
FLAGS, OTHER_FLAGS = X > 0, Y > 0
COMPLEX = X + 1j * UNIT
EDGES = np.array([0, -0.0, 1, -1, 0.5, -2.5, 1e-30, 3e38, np.inf, -np.inf, np.nan], np.float32)
ORDINARY = np.array([0.1, 1, -1, 6, -6, 2.5, -0.75, 1e10], np.float32)
HOLES = np.array([[2, np.nan, 1, np.nan], [3, 3, -np.inf, 0]], np.float32)

ELEMENTWISE = [
    *[same(name, X) for name in ("abs", "negative", "positive", "square", "exp", "expm1", "cbrt")],
    *[same(name, X) for name in ("sin", "cos", "atan", "sinh", "cosh", "tanh", "asinh")],
    *[same(name, POSITIVE) for name in ("sqrt", "log", "log1p", "log2", "log10", "acosh")],
    *[same(name, UNIT) for name in ("tan", "asin", "acos", "atanh", "reciprocal")],
    *[same(name, UNIT, oracle=getattr(special, name)) for name in ("erf", "erfc", "erfinv")],
    same("sigmoid", X, oracle=special.expit),
    same("rsqrt", POSITIVE, oracle=lambda x: x**-0.5),
    *[same(name, x) for name in ("floor", "ceil", "trunc", "round", "sign") for x in (X, EDGES)],
    *[same(name, INTS) for name in ("floor", "ceil", "trunc", "round", "sign", "abs", "signbit")],
    *[same(name, EDGES) for name in ("isnan", "isinf", "isfinite")],
    same("signbit", EDGES[:-1]),
    *[same(name, COMPLEX) for name in ("real", "imag", "conj", "abs", "sign", "round", "isinf")],
    *[same(name, X, Y) for name in ("add", "subtract", "multiply", "divide", "atan2", "hypot")],
    *[same(name, X, Y) for name in ("maximum", "minimum", "logaddexp", "copysign", "remainder")],
    same("logaddexp", Y, Y.copy()),
    same("floor_divide", X, Y),
    same("pow", POSITIVE, Y),
    same("pow", INTS, np.abs(DIVISORS)),
    *[both(f"power-{n}", lambda xp, x, n=n: x**n, X) for n in (0, 1, 2, 3.0, 7, 9, -1)],
    *[same(name, INTS, DIVISORS) for name in ("floor_divide", "remainder", "bitwise_xor")],
    *[same(name, ORDINARY[:, None], ORDINARY[:-1]) for name in ("floor_divide", "remainder")],
    *[same(name, EDGES[:, None], EDGES) for name in ("hypot", "logaddexp", "nextafter", "isclose")],
    *[same(name, EDGES[:, None], EDGES) for name in ("equal", "not_equal", "less", "less_equal")],
    *[same(name, EDGES[:, None], EDGES) for name in ("greater", "greater_equal")],
    same("isclose", EDGES[:, None], EDGES, equal_nan=True, atol=0.6),
    *[same(name, INTS, DIVISORS) for name in ("bitwise_and", "bitwise_or")],
    *[same(f"bitwise_{side}_shift", INTS, np.abs(DIVISORS)) for side in ("left", "right")],
    *[same("bitwise_invert", x) for x in (INTS, FLAGS)],
    *[same(f"logical_{name}", INTS, OTHER_FLAGS) for name in ("and", "or", "xor")],
    *[same(name, FLAGS, OTHER_FLAGS) for name in ("add", "multiply")],
    same("logical_not", INTS),
    same("where", FLAGS, X, Y),
    same("clip", X, min=-1, max=0.5),
    same("clip", X, Y - 1, Y + 1),
    same("clip", DIVISORS, min=-1000, max=2),
    both("operators", lambda xp, x, y: (2 - x) * y / 3 + 5 % y - abs(-x) + 1.5**y + 7 // y, X, Y),
    both("bit-operators", lambda xp, x: ((3 & x) | (x << 2)) ^ (~x >> 1) ^ (1 << abs(x)), INTS),
    both("astype", lambda xp, x: xp.astype(x * 20, xp.int8), X),
    case("bitcast", lambda x: rv.bitcast(x, rv.int32), lambda x: x.view(np.int32), ORDINARY),
]

REDUCTIONS = [
    *[same(name, CUBE) for name in ("sum", "prod", "max", "min", "mean", "var", "std", "median")],
    *[same(name, CUBE, axis=(2, 0), keepdims=True) for name in ("sum", "prod", "max", "mean")],
    *[same(name, CUBE, axis=(2, 0), keepdims=True) for name in ("std", "median")],
    *[same(name, CUBE, axis=1, correction=1) for name in ("var", "std")],
    *[same(name, COMPLEX, axis=0) for name in ("sum", "mean", "var")],
    *[same(name, x) for name in ("sum", "prod") for x in (DIVISORS, FLAGS, np.uint8([200, 100]))],
    *[same(name, HOLES, axis=1) for name in ("max", "min", "argmax", "argmin", "median")],
    *[same(name, CUBE, keepdims=True) for name in ("argmax", "argmin")],
    *[same(name, INTS % 3, axis=0) for name in ("all", "any", "count_nonzero", "argmax")],
    *[same(name, np.zeros((0, 2), np.float32), axis=0) for name in ("sum", "prod", "all", "any")],
    same("sum", X, axis=()),
    same("median", X, axis=1),
    same("allclose", X, X + 1e-9),
    same("logsumexp", CUBE, oracle=special.logsumexp, axis=(0, 2)),
    same("logsumexp", np.stack([EDGES, EDGES]), oracle=special.logsumexp, axis=0),
    *[same(name, X, axis=1) for name in ("cumulative_sum", "cumulative_prod")],
    *[same(name, DIVISORS, include_initial=True) for name in ("cumulative_sum", "cumulative_prod")],
    same("cumulative_max", X, oracle=np.maximum.accumulate, axis=1),
    same("cumulative_min", X, oracle=np.minimum.accumulate, axis=0),
    same("diff", X, n=2),
    same("diff", FLAGS, axis=0),
    both("diff-ends", lambda xp, x, y: xp.diff(x, axis=0, prepend=1.0, append=y[None]), X, Y),
    same("cov", X),
    same("cov", Y),
    same("cov", COMPLEX, rowvar=False),
    same("sort", X, axis=0),
    same("sort", HOLES),
    same("argsort", INTS % 3, stable=True),
    same("argsort", INTS % 3, descending=True, oracle=lambda x, **_: np.argsort(-x, stable=True)),
    case(
        "top_k",
        lambda x: tuple(rv.top_k(x, 2, axis=0)),
        lambda x: (-np.sort(-x, axis=0)[:2], np.argsort(-x, axis=0)[:2]),
        X,
    ),
    *[same("searchsorted", np.sort(EDGES), EDGES, side=side) for side in ("left", "right")],
    both("sorter", lambda xp, a, v: xp.searchsorted(a, v, sorter=xp.argsort(a)), DIVISORS, INTS),
]


def _scattered(x, indices, updates):
    result = x.copy()
    np.add.at(result, tuple(indices.T), updates)
    return result


def _segments(reduce, x, ids):
    return np.stack([reduce(x[ids == n], axis=0) for n in range(3)])


def _with_block(x, block, i):
    result = x.copy()
    result[:, i : i + 2, 1:3] = block
    return result


PAIRS = np.array([[1, 2], [0, -1], [1, 2]])
LAYOUT = [
    same("reshape", CUBE, shape=(4, -1)),
    same("expand_dims", X, axis=(0, -1)),
    same("squeeze", CUBE[:1, :, :1]),
    same("permute_dims", CUBE, axes=(2, 0, -2)),
    both("moveaxis", lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)), CUBE),
    same("broadcast_to", Y, shape=(2, 5)),
    both("broadcast_arrays", lambda xp, x, y: list(xp.broadcast_arrays(x, y)), X[:, :1], Y),
    *[both(f"concat-{a}", lambda xp, *x, a=a: xp.concat(x, axis=a), X, UNIT) for a in (1, None)],
    *[both(f"stack-{a}", lambda xp, *x, a=a: xp.stack(x, axis=a), X, UNIT) for a in (0, 1, 2)],
    both("stack-scalars", lambda xp, y: xp.stack([y[1], y[0]]), Y),
    both("asarray", lambda xp, y: xp.asarray([[y[1], 2.0], y[:2]]), Y),
    same("unstack", CUBE, axis=1),
    both("split", lambda xp, x: xp.split(x, 2, axis=-1) + xp.split(x, [1, -1, 9], axis=1), CUBE),
    same("flip", CUBE, axis=(0, 2)),
    same("roll", X, shift=4),
    same("roll", CUBE, shift=(-1, 6), axis=(1, 2)),
    both("tile", lambda xp, x: xp.tile(x, (2, 1, 3)), X),
    both("repeat", lambda xp, x: [xp.repeat(x, 2), xp.repeat(x, [2, 0, 1], axis=0)], X),
    same("matrix_transpose", CUBE),
    same("tril", CUBE, k=1),
    same("triu", FLAGS, k=-1),
    *[both(f"meshgrid-{i}", lambda xp, y, i=i: list(xp.meshgrid(y, y[:2], y[:3], indexing=i)), Y)
      for i in ("xy", "ij")],
    *[same("pad", X, pad_width=((1, 0), (12, 7)), mode=mode)
      for mode in ("constant", "edge", "reflect", "symmetric", "wrap")],
    same("pad", X[:2], pad_width=3, mode="reflect"),
    same("pad", INTS, pad_width=(1, 2), constant_values=7),
    both("pad-value", lambda xp, x, y: xp.pad(x, 1, constant_values=y[0]), X, Y),
    same("take", CUBE, PAIRS, axis=1),
    same("take_along_axis", CUBE, PAIRS[None], axis=2),
    *[case(f"segment_{name}", functools.partial(getattr(rv, f"segment_{name}"), count=3),
           functools.partial(_segments, getattr(np, name)), X.T, np.array([2, 0, 2, 1, 2]))
      for name in ("sum", "mean", "max", "min")],
    case("gather", rv.gather, lambda x, i: x[tuple(i.T)], CUBE, PAIRS),
    case("scatter", functools.partial(rv.scatter, op="add"), _scattered, CUBE, PAIRS, real(3, 4)),
    case(
        "dynamic_slice",
        lambda x, i: rv.dynamic_slice(x, [i, 1, i + 1], (1, 2, 2)),
        lambda x, i: x[i : i + 1, 1:3, i + 1 : i + 3],
        CUBE, np.array(1),
    ),
    case(
        "dynamic_update_slice",
        lambda x, block, i: rv.dynamic_update_slice(x, block, [0, i, 1]),
        _with_block,
        CUBE, real(2, 2, 2), np.array(1),
    ),
    case(
        "one_hot",
        lambda i: rv.one_hot(i, 3, axis=1),
        lambda i: np.eye(3, dtype=np.float32)[i].mT,
        PAIRS % 3,
    ),
    *[same(name, INTS) for name in ("zeros_like", "ones_like")],
    same("full_like", X, fill_value=2.5),
    both("zeros-ones", lambda xp: xp.zeros((2, 1), dtype=xp.int8) + xp.ones(3, dtype=xp.uint8)),
    both("full", lambda xp, y: xp.full((2, 5), y), Y),
    both("eye", lambda xp: xp.eye(3, 4, k=-1, dtype=xp.float64)),
    both("arange", lambda xp: [xp.arange(9, -3, -4), xp.arange(250, 0, -50, dtype=xp.uint8)]),
    both("arange-float", lambda xp: xp.arange(0.5, 2, 0.3, dtype=xp.float64)),
    both("linspace", lambda xp, y: xp.linspace(y, 7, 4), Y),
    both("linspace-open", lambda xp: xp.linspace(-1, 1, 5, endpoint=False, dtype=xp.float32)),
]  # fmt: skip


def _einsum(subscripts, *shapes):
    operands = [real(*shape) for shape in shapes]
    return both(f"einsum-{subscripts}", lambda xp, *x: xp.einsum(subscripts, *x), *operands)


def _window(name, fill, reducer, widths, padding, window=(2, 3), strides=(1, 2), dilation=(1, 1)):
    def oracle(x):
        reach = [(w - 1) * d + 1 for w, d in zip(window, dilation, strict=True)]
        views = sliding_window_view(np.pad(x, widths, constant_values=fill), reach)
        steps = [slice(None, None, step) for step in strides + dilation]
        return reducer(views[tuple(steps)], axis=(2, 3))

    def ours(x):
        return getattr(rv, name)(x, window, strides=strides, padding=padding, dilation=dilation)

    return case(f"{name}-{padding}", ours, oracle, real(4, 8))


def _spread(x, gaps):
    result = np.zeros([(n - 1) * gap + 1 for n, gap in zip(x.shape, gaps, strict=True)])
    result[tuple(slice(None, None, gap) for gap in gaps)] = x
    return result


def _conv(size, window, widths, strides=1, dilation=1, input_dilation=1, groups=1, padding=None):
    rank = len(size)

    def one_channel(image, taps):
        image = np.pad(_spread(image, [input_dilation] * rank), widths)
        full = signal.correlate(image, _spread(taps, [dilation] * rank), "valid", "direct")
        return full[(slice(None, None, strides),) * rank]

    def oracle(x, kernel):
        inputs, outputs = kernel.shape[-2], kernel.shape[-1]

        def plane(image, out):
            first = out // (outputs // groups) * inputs
            return sum(
                one_channel(image[..., first + i], kernel[..., i, out]) for i in range(inputs)
            )

        return np.stack([np.stack([plane(image, o) for o in range(outputs)], -1) for image in x])

    options = {"strides": strides, "dilation": dilation, "input_dilation": input_dilation}
    ours = functools.partial(rv.conv, padding=padding or widths, groups=groups, **options)
    name = f"conv-{size}-{padding or widths}-{groups}"
    return case(name, ours, oracle, real(2, *size, 2 * groups), real(*window, 2, 2 * groups))


def _conv_transpose(window, stride, before, size, **options):
    """The oracle writes each input's window into a long output, of which `size` are kept."""

    def oracle(x, kernel):
        result = np.zeros((len(x), 20, kernel.shape[1]))
        for i, tap in np.ndindex(x.shape[1], window):
            result[:, i * stride + tap] += x[:, i] @ kernel[tap].T
        return result[:, before : before + size]

    ours = functools.partial(rv.conv_transpose, strides=stride, **options)
    name = f"conv_transpose-{window}-{stride}-{options}"
    return case(name, ours, oracle, real(2, 4, 3), real(window, 2, 3))


PRODUCTS = [
    *[same("matmul", *pair) for pair in ((X, Y), (Y, X.T), (Y, Y), (INTS, DIVISORS))],
    same("matmul", real(2, 1, 3, 4), real(3, 4, 2)),
    same("vecdot", X, Y),
    same("vecdot", COMPLEX, COMPLEX[::-1], axis=0),
    same("tensordot", CUBE, real(3, 4, 2)),
    same("tensordot", CUBE, real(4, 5, 2), axes=((0, -1), (2, 0))),
    same("tensordot", X, Y, axes=0),
    _einsum("ij,jk", (2, 3), (3, 4)),
    _einsum("Ba", (2, 3)),
    _einsum("bqhd,bkhd->bhqk", (2, 3, 2, 4), (2, 5, 2, 4)),
    _einsum("ii", (3, 3)),
    _einsum("ijii->ji", (3, 2, 3, 3)),
    _einsum("...ij,...j->i...", (2, 1, 3, 4), (5, 4)),
    _einsum("ij, jk, kl, l -> i", (2, 3), (3, 4), (4, 5), (5,)),
    _einsum("ij,ij,ij->j", (2, 3), (1, 3), (2, 1)),
    _einsum("i,j,->ji", (2,), (3,), ()),
    _einsum("ijk,l->j", (2, 3, 4), (2,)),
    _window("window_sum", 0, np.sum, 0, "valid", dilation=(2, 2)),
    _window("window_max", -np.inf, np.max, ((0, 1), (0, 1)), "same"),
    _window("window_min", np.inf, np.min, ((1, 0), (2, 0)), "causal"),
    _window("window_mean", np.nan, np.nanmean, ((0, 0), (2, 1)), (0, (2, 1))),
    _window("window_mean", 0, np.mean, 0, "valid"),
    _conv((7,), (3,), [(4, 0)], dilation=2, padding="causal"),
    _conv((6, 5), (3, 3), [(0, 1), (1, 1)], strides=2, padding="same"),
    _conv((4, 3), (2, 2), [(1, 2), (0, 1)], input_dilation=2, groups=3),
    _conv((3, 4, 3), (2, 2, 1), [(0, 0)] * 3, padding="valid"),
    _conv_transpose(3, 2, 0, 9),
    _conv_transpose(2, 3, 0, 12),
    _conv_transpose(4, 2, 1, 8, padding="same"),
    _conv_transpose(1, 2, 0, 8, padding="same"),
    _conv_transpose(3, 2, 1, 8, padding=1, output_padding=1),
]

SPREAD = np.array([1e-3, 0.3, 0.8, 1.3, 2.2, 3.7, 6.1, 9.7, 10.2, 300, -0.2, -0.7, -3.4, -12.6])
KNOTS, GAPS = np.array([-1.5, -0.2, 0.1, 1, 1.7]), np.where(INTS % 3 == 0, np.nan, X)
BITS = np.array([0, 1, -1, 6, 100, -128, 127], np.int8)

SCIENCE = [
    same("lgamma", SPREAD, oracle=special.gammaln),
    same("digamma", SPREAD, oracle=special.digamma),
    same("xlogy", X, POSITIVE, oracle=special.xlogy),
    same("logit", abs(UNIT), oracle=special.logit),
    same("angle", COMPLEX, deg=True),
    case("angle-parts", lambda x, y: rv.angle(x + 1j * y), lambda x, y: np.arctan2(y, x), X, Y,
         smooth=False),
    same("bitwise_count", BITS),
    case("count_leading_zeros", rv.count_leading_zeros,
         lambda x: np.uint8([8 - int(n).bit_length() for n in x.view(np.uint8)]), BITS),
    *[same("diag", x, k=k) for x, k in [(Y, 0), (Y, -2), (Y, 1), (X, 1), (X, -7)]],
    both("tri", lambda xp: xp.tri(3, 4, -1, dtype=np.float32)),
    *[same("kron", a, b) for a, b in [(X, Y), (CUBE, X), (FLAGS, OTHER_FLAGS), (DIVISORS, INTS)]],
    both("average", lambda xp, x, w: xp.average(x, (2, 0), w, True), CUBE, real(4, 2, low=0.5)),
    both("average-whole", lambda xp, x, w: xp.average(x, weights=w, keepdims=True), X, POSITIVE),
    same("average", X, axis=0, returned=True),
    same("quantile", CUBE, q=[0, 0.3, 0.9, 1], axis=(0, 2), keepdims=True),
    both("quantile-moving", lambda xp, x, q: xp.quantile(x, q, 1), X, np.array([[0.1, 0.6]])),
    case("mode", lambda x: tuple(rv.mode(x, 1)), lambda x: tuple(stats.mode(x, 1)), INTS % 3),
    both("interp", lambda xp, x, at, y: xp.interp(x, xp.sort(at), y, right=7), X, KNOTS, Y),
    both("interp-period", lambda xp, x, at, y: xp.interp(x, at, y, period=2.9), X, KNOTS, Y),
    case("bincount", lambda x, w: rv.bincount(x, w, length=6),
         lambda x, w: np.bincount(x, w, 6), np.array([4, 0, 4, 1, 0]), Y),
    same("nan_to_num", EDGES),
    same("nan_to_num", GAPS, nan=3.0),
    *[same(name, GAPS, axis=1) for name in ("nansum", "nanmean")],
    _window("window_prod", 1, np.prod, ((0, 1), (0, 1)), "same"),
]  # fmt: skip

FAMILIES = {
    "elementwise": ELEMENTWISE,
    "reductions": REDUCTIONS,
    "layout": LAYOUT,
    "products": PRODUCTS,
    "science": SCIENCE,
}


def expected(row):
    with np.errstate(all="ignore"):
        return row.oracle(*row.args)


def assert_matches(row, results):
    """Compare the values, shapes and dtypes of `results` with the oracle's."""
    for ours, theirs in zip(rv.tree.leaves(results), rv.tree.leaves(expected(row)), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if theirs.dtype.kind in "fc":
            rtol = 4 * np.finfo(theirs.dtype).eps if theirs.dtype == np.float32 else 1e-12
            atol = 0 if theirs.dtype == np.float32 else 1e-14
            np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=row.name, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=row.name, strict=True)

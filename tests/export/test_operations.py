import numpy as np
import pytest

import ranvier as rv
from tests.export.runtime import applying, check, floats, ids, open_session, rows_of

UNARY = """abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp expm1 floor isfinite
isinf isnan log log10 log1p log2 negative reciprocal round rsqrt sigmoid sign signbit sin sinh sqrt
square tan tanh trunc"""
BINARY = """add subtract multiply divide floor_divide remainder pow maximum minimum atan2 copysign
logaddexp equal not_equal less less_equal greater greater_equal"""
WHOLE = """add subtract multiply floor_divide remainder maximum minimum less bitwise_and bitwise_or
bitwise_xor bitwise_left_shift bitwise_right_shift"""
EDGES = [0.0, -0.0, 1e-9, 0.3, -0.7, 1, -1, 2.5, -3.5, 20, np.inf, -np.inf]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", UNARY.split() + BINARY.split())
def test_elementwise_functions_at_their_edges(path, name, dtype):
    fn = getattr(rv, name)
    model = applying(fn if name in UNARY.split() else lambda x: fn(x[:, None], x[..., None]))
    check(path, model, rows_of(EDGES, dtype), batches=[3], dtype=dtype)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64])
def test_integers_wrap_round_and_divide_by_zero(path, dtype):
    def everything(x):
        pairs = {name: getattr(rv, name)(x[:, None], x[..., None]) for name in WHOLE.split()}
        totals = {"sum": rv.sum(x, axis=1, dtype=x.dtype), "max": rv.max(x, axis=1)}
        return {**pairs, **totals, "not": ~x, "neg": -x, "abs": abs(x), "sort": rv.sort(x)}

    info = np.iinfo(dtype)
    values = [0, 1, -1, 3, -7, 40, 100, info.min, info.max]
    check(path, applying(everything), rows_of(values, dtype), batches=[3])


def test_an_integer_convolution_wraps_round(path):
    model = applying(lambda x: rv.conv(x[..., None], np.full((2, 1, 1), 3, np.uint8)) // 2)
    check(path, model, rows_of([1, 50, 100], np.uint8))


def test_small_arguments_keep_their_digits(path):
    model = applying(lambda x: (rv.log1p(x) / x, rv.expm1(x) / x))
    check(path, model, rows_of([1e-20, -1e-7, 3e-5, 1e-3, -0.1], np.float32))


def count_halvings(x):
    def halve(carry):
        return carry[0] / 2, carry[1] + 1

    return rv.while_loop(lambda carry: rv.max(abs(carry[0])) > 0.1, halve, (x, rv.asarray(0)))


def running(x, **options):
    def step(total, row):
        return rv.tanh(total + row), total * 2

    return rv.scan(step, rv.zeros(x.shape[1:]), x, **options)


def with_nans(x):
    return rv.where(x > 1, np.nan, rv.where(x < -1, np.inf, rv.round(x)))


FUNCTIONS = {
    "top_k": lambda x: [
        rv.top_k(each, k).indices
        for each in (with_nans(x), -with_nans(x), x > 0, (x * 2).astype(rv.int8))
        for k in (1, 3)
    ],
    "combining": lambda x: [
        getattr(each.at[:, [0, 1, 0]], op)(each[:, :3])
        for each in (with_nans(x), (x * 50).astype(rv.int8), x > 0)
        for op in ("multiply", "max", "min")[each.dtype == rv.bool :]
    ],
    "segments": lambda x: [
        reduce(x, rv.arange(x.shape[0]) % 2, 3)
        for reduce in (rv.segment_sum, rv.segment_mean, rv.segment_max, rv.segment_min)
    ],
    "identity": lambda x: (x, x),
    "constant": lambda x: (rv.ones(3), rv.zeros_like(x), rv.arange(x.shape[0])),
    "saturating": lambda x: [(with_nans(x) * 200).astype(t) for t in (rv.int8, rv.int64, rv.bool)],
    "half": lambda x: x.astype(rv.bfloat16).astype(rv.float32) - x.astype(rv.float16),
    "booleans": lambda x: rv.where(x > 0, x < 1, (x < -1) ^ ((x < 0) <= (x < 2))),
    "reductions": lambda x: [f(x, axis=(0, 2)) for f in (rv.sum, rv.prod, rv.min, rv.max)],
    "any and all": lambda x: (rv.any(x > 1, axis=1), rv.all(x > -1, axis=2)),
    "statistics over the batch": lambda x: (x - rv.mean(x, axis=0), rv.var(x, correction=1)),
    "literals of the batch": lambda x: x * (1 / len(x)) + len(x) ** 0.5 - (len(x) - 1),
    "argmax": lambda x: (rv.argmax(x, axis=1), rv.argmin(x), rv.argmax(x, axis=0)),
    "running": lambda x: [
        f(x, axis=1) for f in (rv.cumulative_prod, rv.cumulative_max, rv.cumulative_min)
    ],
    "running sum": lambda x: (rv.cumulative_sum(x, axis=0), rv.cumulative_sum(x > 0, axis=2)),
    "sorting": lambda x: (rv.argsort(with_nans(x)), rv.sort(x, axis=0), *rv.top_k(x, 2)),
    "median": lambda x: rv.median(x, axis=1),
    "slices": lambda x: (x[::-1, 1::2, -2::-3], x[-1], x[1:], x[:, :0], rv.roll(x, 1, axis=2)),
    "indexing": lambda x: (x[:, [0, -1], [2, 1]], rv.take_along_axis(x, rv.argsort(-x), axis=2)),
    "updates": lambda x: (x.at[:, 1].set(3), x.at[:, [0, 0, 2]].add(x[:, :3]), x.at[:, ::2].add(1)),
    "padding": lambda x: [rv.pad(x, ((0, 0), (1, 2), (2, 0)), mode=m) for m in ("reflect", "edge")],
    "joining": lambda x: (rv.concat([x, x, x[:1]]), rv.stack([x, x]), *rv.split(x, 2, axis=1)),
    "batch by batch": lambda x: rv.reshape(x[:, 0] @ x[:, 1].T, (-1,)),
    "einsum": lambda x: rv.einsum("bij,bkj,k->bi", x, x, np.arange(4, dtype=np.float32)),
    "triangle": lambda x: rv.tril(x) + rv.repeat(x[:, :2], 2, axis=1),
    "windows": lambda x: (rv.window_min(x, (1, 2, 3)), rv.window_sum(x, (1, 2, 1), dilation=2)),
    "gradient": rv.grad(
        lambda x: rv.sum(rv.window_max(x, (1, 2, 3), strides=(1, 1, 2)) ** 2) + rv.sum(x[:, ::3])
    ),
    "vmap": rv.vmap(lambda x: x @ x.T),
    "remat and jit": rv.remat(rv.jit(lambda x: rv.stop_gradient(x) * 2)),
    "scan over time": lambda x: running(rv.moveaxis(x, 1, 0)),
    "scan over the batch": lambda x: running(x, reverse=True),
    "scan of no steps": lambda x: running(x[1:]),
    "while": count_halvings,
    "cond": lambda x: rv.cond(rv.sum(x) > 0, lambda x: running(x)[1], lambda x: x, x),
    "constants of any operation": lambda x: x @ rv.linalg.inv(rv.eye(6) + rv.ones((6, 6))),
    "fixed randomness": lambda x: x + rv.random.normal(rv.random.key(0), (6,)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_at_other_batch_sizes(path, name):
    check(path, applying(FUNCTIONS[name]), floats(4, 6), batches=(1, 4, 7))


def test_additions_at_one_index_are_not_lost_between_threads(path):
    model = applying(lambda x: rv.zeros((2, 64)).at[x].add(rv.ones((*x.shape, 64))))
    graph = check(path, model, ids(2, 500)).graph
    assert "ScatterND" not in {node.op_type for node in graph.node}
    labels = ids(2, 500)(100)
    (counts,) = open_session(path, threads=2).run(None, {"x": labels})
    assert (np.bincount(labels.ravel()) == counts.T).all()


@pytest.mark.parametrize("label", [-1, 3])
def test_an_index_out_of_range_is_still_an_error(path, label):
    check(path, applying(lambda x: rv.one_hot(x, 3)), ids(3))
    with pytest.raises(Exception, match="out of data bounds"):
        open_session(path).run(None, {"x": np.array([0, label])})

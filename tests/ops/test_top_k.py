"""`top_k` gives the start of a stable descending sort, however it finds that."""

import numpy as np
import pytest

import ranvier as rv

EDGES = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan], np.float32)


def rows_of(length, dtype):
    """Distinct values, few values, rare edges, only edges, and the least value throughout."""
    rng = np.random.default_rng(length)
    plain, edges = rng.normal(size=length) * 30, rng.choice(EDGES, length)
    rows = [plain, np.sort(plain), rng.integers(-1, 2, length), np.full(length, -np.inf)]
    rows += [
        np.where(rng.random(length) < 0.01, edges, plain),
        edges,
        rng.choice(EDGES[:2], length),
    ]
    x = np.stack(rows)
    return (x if rv.isdtype(dtype, "real floating") else np.nan_to_num(x).clip(-128, 127)).astype(
        dtype
    )


def wanted(x, k):
    wide = x.astype(np.float64)
    return np.lexsort((-np.nan_to_num(wide, posinf=1e300), ~np.isnan(wide)))[..., :k]


@pytest.mark.parametrize(
    ("dtype", "length", "ks"),
    [
        (rv.float32, 2501, (0, 1, 50, 2501)),
        (rv.bfloat16, 333, (7,)),
        (rv.int8, 300, (3,)),
        (rv.bool, 200, (2,)),
    ],
    ids=str,
)
def test_it_is_the_start_of_a_stable_sort(dtype, length, ks, backend):
    x = rows_of(length, dtype)
    results = rv.jit(lambda x: [rv.top_k(x, k) for k in ks])(x)
    for k, (values, indices) in zip(ks, results, strict=True):
        assert indices.tolist() == wanted(x, k).tolist()
        assert np.asarray(values).tobytes() == np.take_along_axis(x, wanted(x, k), 1).tobytes()


def test_each_row_alone_and_along_another_axis():
    x = rows_of(1500, rv.float64)
    assert [rv.top_k(row, 9).indices.tolist() for row in x] == wanted(x, 9).tolist()
    assert rv.top_k(x.T, 9, axis=0).indices.T.tolist() == wanted(x, 9).tolist()


def test_native_sorts_only_a_little():
    text = rv.jit(lambda x: rv.top_k(x, 20), backend="native").explain(rv.zeros(10_000))
    sorts = [line for line in text.splitlines() if "argsort" in line]
    assert 0 < sum(int(line.split(", ")[1].split("]")[0]) for line in sorts) < 1000

"""Reading and updating by index, against NumPy."""

import numpy as np
import pytest

import ranvier as rv

X = np.arange(120.0).reshape(2, 3, 4, 5)
MASK = X[..., 0, 0] % 40 == 0
s_ = np.s_

INDICES = [
    (), 1, -1, np.int8(1), s_[...], s_[None], s_[1, 2, 3, 4], s_[::-1], s_[..., ::-2], s_[5:],
    s_[:, 1:, None, -1], s_[-9:9, 2:0:-1, ..., 1::3], s_[[1, 0, 1]], s_[[]], s_[:, [2, -3]],
    s_[:, [0, 2], [1, 3]], s_[:, [0, 2], :, [1, 3]], s_[1, :, [1, 3]], s_[:, 1, [1, 3]],
    s_[:, [[0], [2]], [1, 3], ::-2], s_[:, [0, 1], None, [1, 2]], s_[:, :, [0, 1], ..., [1, 2]],
    s_[None, ::-1, np.array(2)], MASK, s_[MASK, 1:3], s_[MASK, [0, 1, 3]],
    s_[..., X[0, 0] > 12], True, False, s_[:, True, [0, 2]], s_[0, np.True_], s_[:, 0:0, [1]],
    np.zeros(0, bool),
]  # fmt: skip


def updated(index, values, op):
    result = X.copy()
    if op == "set":
        result[index] = values
    else:
        np.add.at(result, index, values)
    return result


def values_for(index):
    return -1 - np.arange(X[index].size, dtype=np.float64).reshape(X[index].shape)


def everything(x, index):
    place, values = x.at[index], values_for(index)
    return x[index], place.set(values), place.add(values), place.set(7), place.add(0.5)


def check(index, results):
    values = values_for(index)
    changes = (values, "set"), (values, "add"), (7, "set"), (0.5, "add")
    wanted = [X[index], *[updated(index, *change) for change in changes]]
    for ours, theirs in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(np.asarray(ours), theirs, err_msg=str(index), strict=True)


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_unjitted(index):
    check(index, everything(rv.asarray(X), index))


def test_jitted(backend):
    results = rv.jit(lambda x: [everything(x, index) for index in INDICES])(X)
    for index, result in zip(INDICES, results, strict=True):
        check(index, result)


def random_index(rng):
    def entry(size):
        bounds = [rng.choice([None, *range(-6, 7)]) for _ in range(2)]
        choices = [
            int(rng.integers(-size, size)),
            slice(*bounds, rng.choice([None, 2, -1, -3])),
            rng.integers(-size, size, [(2,), (3, 1), ()][rng.integers(3)]),
            rng.permutation(size) < 2,
        ]
        return choices[rng.integers(len(choices))]

    entries = [entry(size) for size in X.shape]
    start, stop = sorted(rng.integers(0, 5, 2))
    entries[start:stop] = [...]
    for extra in [None, True][: rng.integers(3)]:
        entries.insert(rng.integers(len(entries) + 1), extra)
    return tuple(entries)


def test_random_indices():
    rng = np.random.default_rng(0)
    for _ in range(300):
        index = random_index(rng)
        check(index, everything(rv.asarray(X), index))


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_gradients(index):
    """Each operation is linear, so its gradient's product with a change is the result's change."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=X[index].shape)
    cotangent = rng.normal(size=X.shape)
    gradient = rv.grad(lambda x: rv.sum(x[index] * values))(X)
    np.testing.assert_allclose(gradient, updated(index, values, "add") - X, atol=1e-12)
    for op in ("set", "add"):

        def loss(x, v, op=op):
            return rv.sum(getattr(x.at[index], op)(v) * cotangent)

        of_x, of_values = map(np.asarray, rv.grad(loss, (0, 1))(X, values))
        wanted = np.sum(updated(index, values, op) * cotangent)
        assert np.sum(of_x * X) + np.sum(of_values * values) == pytest.approx(wanted)


def test_traced_indices_and_masks(backend):
    def pick(x, i, rows):
        return x[i, ..., rows], x.at[x > 50].set(0), x.at[i, -1].add(x[0, 0])

    read, cleared, added = rv.jit(pick)(X, -1, np.array([4, 0], np.uint8))
    np.testing.assert_array_equal(read, X[-1, ..., [4, 0]])
    np.testing.assert_array_equal(cleared, np.where(X > 50, 0, X))
    np.testing.assert_array_equal(added, updated((-1, -1), X[0, 0], "add"))


def test_basic_indices_need_no_gather():
    graph = rv.make_graph(lambda x: x[:][...][1, ::2, None])(X)
    assert [equation.primitive.name for equation in graph.equations] == ["slice", "reshape"]


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda x: x[2], IndexError, "index 2 is out of range for size 2"),
        (lambda x: x[:, [0, -4]], IndexError, "index -4 is out of range for size 3"),
        (lambda x: x.at[:, [3]].set(0), IndexError, "index 3"),
        (lambda x: x[0, 0, 0, 0, 0], IndexError, "names 5 axes"),
        (lambda x: x[..., 0, ...], IndexError, "only one"),
        (lambda x: x[1.0], IndexError, "Cannot index with 1.0"),
        (lambda x: x["a"], IndexError, "Cannot index with 'a'"),
        (lambda x: x[x], IndexError, "float64"),
        (lambda x: x[[True]], IndexError, r"shape \(1,\) does not match"),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, "do not fit together"),
        (lambda x: x[::0], ValueError, "step"),
        (lambda x: x[:1.5], TypeError, "integers"),
        (lambda x: x.at[0].set(np.ones(3)), ValueError, r"\(3,\) in a selection of \(3, 4, 5\)"),
        (lambda x: rv.arange(3).at[0].set(0.5), TypeError, "float32 values in a tensor of int64"),
        (lambda x: x.__setitem__(0, 1), TypeError, r"t\.at\[index\]\.set"),
        (rv.jit(lambda x: x[x > 0]), TypeError, "boolean index"),
        (lambda x: rv.jit(lambda i: x[i : i + 1])(0), TypeError, "dynamic_slice"),
    ],
)
def test_bad_indices(use, error, message):
    with pytest.raises(error, match=message) as caught:
        use(rv.asarray(X))
    assert isinstance(caught.value, rv.Error)
